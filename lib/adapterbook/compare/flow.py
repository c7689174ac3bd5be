"""A comparison from end to end."""

import json
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapterbook.compare import arms, outputs
from adapterbook.compare.arms import FLOOR
from adapterbook.compare.plan import FILE, Earlier, Plan, Planner, Request
from adapterbook.compare.result import Comparison, Trials
from adapterbook.data import builtin, user
from adapterbook.data.task import Task, describe, short_hash
from adapterbook.errors import InputError, unknown
from adapterbook.runs import Record
from adapterbook.runs.budget import TUNED_TASKS
from adapterbook.runs.estimate import duration
from adapterbook.runs.files import damaged, file_hash, validated
from adapterbook.runs.machine import gpus, refuse_launcher, slots
from adapterbook.runs.parameters import Session, check_injected, interpret, mark
from adapterbook.runs.places import book_root, own_folder
from adapterbook.runs.runner import Runner, raise_for
from adapterbook.runs.settings import SCALES
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store
from adapterbook.runs.tuning import tune
from adapterbook.runs.written import Written

#: The default budget.
MINUTES = 8
_DEMO_IMAGES = 40  # of each digit


def compare(
    data: str | Path | None,
    *,
    model: str | Path | None = None,
    scale: str | None = None,
    out: str | Path | None = None,
    minutes: float | None = None,
    methods: str | Sequence[str] | None = None,
    workers: int | None = None,
    device: str | None = None,
    fresh: bool | None = None,
    results_dir: str | Path | None = None,
    say: Callable[[str], None] = print,
    **options: Any,
) -> Comparison:
    """Compare the methods on some data, and write a report, a table and the best adapter.

    The same call goes on with a comparison that was interrupted.

    Args:
        data: A file, a folder or a hub data set. ``None`` demonstrates on handwritten digits,
            whose records the book keeps.
        model: A model's name on the hub, or its folder. By default, a small one for the task.
        scale: ``smoke``, ``cpu`` (the default) or ``paper``.
        out: The folder to write. By default, one that is named for the data and the options.
        minutes: Fit the rows, steps, seeds and trials to this much time here. By default, 8.
        methods: Any registered methods, beside LoRA and the floors. By default, the book's.
        workers: Runs at a time; 0 trains in this process. By default, one a GPU or one a core.
            Two cores train in this process.
        device: ``cpu``, ``cuda`` or ``mps``. By default, a CUDA device if there is one.
        fresh: Retrain the runs that are on record.
        results_dir: Where the default ``out`` is made, in place of the working directory. For the
            demonstration, where its records go too, in place of ``_runs``.
        say: Takes each line of the account.
        **options: How to read the data: the fields of :class:`adapterbook.data.user.Options`.

    Raises:
        InputError: If the data or an argument is faulty, ``minutes`` is too few, or ``out`` holds
            anything else that would be overwritten.
    """
    check_injected()
    job = Job.begin(scale, minutes, say)
    mark("scale", job.scale, f"Scale: {job.scale}.")
    fresh = bool(interpret("fresh", fresh))
    job.read(data, options)
    # The book's records of the demonstration were made on a CPU.
    if data is None and job.scale == "cpu" and not (model or minutes or fresh):
        device = "cpu" if device in (None, "auto") else device
    chosen = arms.choose(methods, job.tasks[0].kind, len(job.tasks) > 1)
    request = job.request(chosen, model or _begun_with(out), device)
    folder = outside(out or _default_folder(data, job.name, request, results_dir), data)
    store = Store.open(results_dir) if data is None else Store(folder=folder / "runs")
    runner = job.runner(store, request, workers, fresh)
    plan = job.plan(request, folder, runner, None if data is None else MINUTES)
    result = job.carry_out(plan, folder, runner)
    if not runner.session.dry_run:
        with Written(folder, say) as written:
            outputs.write(result, job.tasks, store, written)
    return result


@dataclass
class Job:
    """The stages that ``compare`` and ``train`` share, in their order."""

    scale: str
    minutes: float | None
    say: Callable[[str], None]
    #: Whether one model is wanted, and no comparison.
    single: bool = False
    earlier: Earlier | None = None
    name: str = "digits"
    tasks: list[Task] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def begin(cls, scale: str | None, minutes: float | None, say: Callable[[str], None]) -> "Job":
        """Refuse what is wrong whatever the data."""
        refuse_launcher()
        if (scale := scale or "cpu") not in SCALES:
            raise unknown("scale", scale, SCALES)
        is_time = isinstance(minutes, int | float) and 0 < minutes < math.inf
        if minutes is not None and not is_time:
            raise InputError(f"--minutes must be a number above zero, not {minutes!r}.")
        return cls(scale, minutes, say)

    def read(self, data: str | Path | None, given: Mapping[str, Any]) -> None:
        """Read the data, and say how it was read."""
        options = user.Options.of(given)
        if data is None:
            with TemporaryDirectory() as scratch:
                self.tasks, self.summary = user.load(_write_digits(Path(scratch)), options)
            for row in self.summary["head"]:
                row["image"] = Path(row["image"]).relative_to(scratch).as_posix()
        else:
            self.name = Path(os.path.abspath(data)).name.encode(errors="replace").decode()
            known = self.earlier.columns if self.earlier else None
            self.tasks, self.summary = user.load(data, options, test=not self.single, trained=known)
        for line in outputs.reading(self.summary):
            self.say(line)

    def request(
        self, methods: Sequence[str], model: str | Path | None, device: str | None
    ) -> Request:
        """Settle all that was asked for."""
        smoke = self.scale == "smoke"
        if device in (None, "auto"):
            device = "cpu" if smoke or not gpus() else "cuda"
        model, weights = _model(str(model or arms.default_model(self.tasks, smoke)))
        asked = {"methods": methods, "model": model, "weights": weights, "minutes": self.minutes}
        asked |= {"scale": self.scale, "device": device}
        data = short_hash([self.tasks[0].kind, describe(self.tasks)])
        return validated(Request, {"data": data, **asked}, "Bad option")

    def runner(self, store: Store, request: Request, workers: int | None, fresh: bool) -> Runner:
        """Choose where runs are trained."""
        session = Session.current()
        if workers is not None:
            session = session.but(workers=workers)
        elif session.workers is None and not session.slurm:
            # Two threads that share one pass through the frozen blocks outrun two workers.
            few = request.device == "cpu" and len(slots("cpu", None, 1)) <= 2
            if self.scale == "smoke" or (few and "OMP_NUM_THREADS" not in os.environ):
                session = session.but(workers=0)
        return Runner(store, session, fresh)

    def plan(self, request: Request, folder: Path, runner: Runner, minutes: float | None) -> Plan:
        """Return the folder's plan, or store a new one. ``minutes`` is the default budget."""
        session, say = runner.session, self.say
        if plan := Plan.read(folder, request):
            say("Going on with the stored plan. Finished runs are not trained again.")
        else:
            planner = Planner(request, self.tasks, self.single, self.earlier)
            plan = planner.fixed()
            if self.minutes or not (session.dry_run or session.slurm or self._held(plan, runner)):
                local = session.workers != 0 and not session.slurm
                workers = slots(request.device, session.workers, session.processes) if local else ()
                budget = self.minutes or (minutes if self.scale == "cpu" else None)
                plan = planner.timed(budget, planner.machine(len(workers), say), self.started)
            plan = plan.but(columns=self.summary["columns"])
            plan.write(folder)
        model = Path(request.model).name if request.weights else request.model
        for line in outputs.planning(plan, self.summary, model):
            say(line)
        if plan.seconds is not None:
            say(f"Estimated time: {duration(plan.seconds)}. If stopped, run it again to go on.")
        return plan

    def _held(self, plan: Plan, runner: Runner) -> bool:
        """Say whether the book holds this plan's runs, so that there is nothing to time."""
        if runner.store.book is None or runner.fresh:
            return False
        with TemporaryDirectory() as scratch:
            floor = plan.prepare(self.tasks, Written(Path(scratch), print))[FLOOR]
        return runner.store.locate(floor.but(split="test").key) is not None

    def carry_out(self, plan: Plan, folder: Path, runner: Runner) -> Comparison:
        """Train what is missing, until the runs to keep have their weights."""
        with Written(folder, self.say) as written:
            specs = plan.prepare(self.tasks, written)
        while True:
            trials = self._train(plan, specs, runner)
            result = Comparison(self.name, folder, self.summary, plan, trials)
            if runner.session.dry_run or not (lost := _lost(result, runner.store)):
                return result
            self.say(f"Training {len(lost)} run(s) again, whose weights are missing or damaged.")
            runner.run(lost, "Weights", weights=True)  # on another machine, the winner may change

    def _train(self, plan: Plan, specs: Mapping[str, Spec], runner: Runner) -> Trials:
        """Fit the floors. Then run each method with every seed, at its best learning rate.

        A method that fails does not stop the others.
        """
        trials, split = Trials(), "validation" if self.tasks[0].test is None else "test"

        def attempt(batch: list[Spec], stage: str = "Tuning") -> list[Record]:
            records, failed = runner.attempt(batch, stage)
            causes = {job.spec.key: job.failure() for job in failed}
            if any(cause == "disk" for _, cause in causes.values()):  # no one method is at fault
                raise_for(failed, len(batch))
            trials.errors |= {key: message for key, (message, _) in causes.items()}
            return records

        first = copy(runner)
        if plan.request.device == "cpu" and not runner.session.slurm:
            first.session = runner.session.but(workers=0)  # one run, which takes every core
        for name in [name for name in specs if name not in plan.rates]:
            (floor,) = trials.final[name] = first.run([specs[name].but(split=split)], "Floor")
            if floor.finished:
                self.say(outputs.floor_line(name, floor))
        chosen = {
            name: specs[name].but(training=specs[name].training.but(lr=rates[0]))
            for name, rates in plan.rates.items()
        }
        if plan.effort.trials > 1 and chosen:
            trained = {name: specs[name] for name in plan.rates}
            first_tasks = TUNED_TASKS if len(self.tasks) > 1 else None
            trials.tuned = tune(attempt, trained, plan.rates, plan.effort.widen, first_tasks)
            dry = runner.session.dry_run
            chosen = {name: t.spec for name, t in trials.tuned.items() if t.best.finished or dry}
        runs = [(name, seed) for name in chosen for seed in range(plan.effort.seeds)]
        records = attempt([chosen[n].but(seed=seed, split=split) for n, seed in runs], "Training")
        for name in plan.rates:
            trials.final[name] = [r for r, (n, _) in zip(records, runs, strict=True) if n == name]
        trials.final = {name: trials.final[name] for name in specs}
        return trials


def _lost(result: Comparison, store: Store) -> list[Spec]:
    """List the runs to keep whose weights are missing or damaged. The book ships no weights."""
    return [
        record.spec
        for place, record in result.saved.items()
        if store.but(book=None).locate(record.spec.key)
        and not (store.has_weights(record.spec) or result.holds(place))
    ]


def _write_digits(folder: Path) -> Path:
    """Write some of scikit-learn's handwritten digits as class folders, and return their root."""
    root = folder / "digits"
    for row in builtin.digits().with_format("arrow")[:].to_pylist():
        (own := root / str(row["label"])).mkdir(parents=True, exist_ok=True)
        if (count := len(list(own.iterdir()))) < _DEMO_IMAGES:
            (own / f"{count:02}.bmp").write_bytes(row["image"]["bytes"])
    return root


def _begun_with(out: str | Path | None) -> str | None:
    """Name the model with which a folder has begun, since the default may have changed."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        plan = json.loads(Path(out, FILE).expanduser().read_bytes()) if out else {}
        return str(plan["request"]["model"])
    return None


def _model(name: str) -> tuple[str, str | None]:
    """Return a name that holds in any working directory, and a hash of a folder's weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name, None
    weights = sorted(folder.glob("*.safetensors"))
    if path := damaged(weights):
        raise InputError(f"{path} is cut short or damaged. Restore it.")
    return str(folder.resolve()), short_hash(list(map(file_hash, weights)))


def _default_folder(
    data: str | Path | None, name: str, request: Request, results_dir: str | Path | None
) -> Path:
    home = Path.cwd().resolve()
    if data is None or results_dir is not None:
        home = own_folder(book_root(), results_dir)
    elif home.is_relative_to(source := Path(data).expanduser().resolve()):
        home = source.parent
    stem = re.sub(r"\W+", "-", Path(name).stem)[:40].strip("-")
    return home / f"compare-{stem}-{short_hash(request.model_dump(mode='json'))[:6]}"


def outside(out: str | Path, data: str | Path | None) -> Path:
    """Return the output folder. Inside a folder of images, it would be read as another class."""
    folder = Path(out).expanduser().resolve()
    source = None if data is None else Path(data).expanduser().resolve()
    if source and source.is_dir() and folder.is_relative_to(source):
        raise InputError(f"{out} lies inside the data. Name a folder outside it with --out.")
    return folder
