"""A comparison from end to end."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapterbook.compare import arms, outputs
from adapterbook.compare.plan import FILE, TUNED_TASKS, Plan, Planner, Request
from adapterbook.compare.result import Comparison, Trials
from adapterbook.data import builtin, user
from adapterbook.data.task import Task, describe, short_hash
from adapterbook.errors import InputError, unknown
from adapterbook.runs import Record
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

#: The default plan is made for about so many minutes of the default model on two cores.
MINUTES = 8
#: The same for the demonstration, and its images of each digit.
_DEMO_MINUTES, _DEMO_IMAGES = 2.5, 40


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
        minutes: Fit the steps, trials and seeds to this much time on this machine.
        methods: The methods to compare beside LoRA and the frozen model. By default, all.
        workers: Runs at a time; 0 trains in this process. By default, one a GPU or one a core.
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
    refuse_launcher()
    scale, fresh = scale or "cpu", bool(interpret("fresh", fresh))
    if scale not in SCALES:
        raise unknown("scale", scale, SCALES)
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise InputError(f"--minutes must be a number above zero, not {minutes!r}.")
    mark("scale", scale, f"Scale: {scale}.")
    name, tasks, summary = _read(data, options)
    for line in outputs.reading(summary):
        say(line)

    kind = tasks[0].kind
    if device in (None, "auto"):
        # The book's records of the demonstration were made on a CPU.
        as_in_book = data is None and scale == "cpu" and not (model or minutes or fresh)
        device = "cpu" if scale == "smoke" or as_in_book or not gpus() else "cuda"
    model, weights = _model(str(model or _default_model(tasks, scale == "smoke", out)))
    asked = {
        "data": short_hash([kind, describe(tasks)]),
        "methods": arms.choose(methods, kind, len(tasks) > 1),
        "model": model,
        "weights": weights,
        "scale": scale,
        "minutes": minutes,
        "device": device,
    }
    request = validated(Request, asked, "Bad option")
    folder = _folder(data, name, request, out, results_dir)
    store = Store.open(results_dir) if data is None else Store(folder=folder / "runs")
    session = Session.current()
    if workers is not None:
        session = session.but(workers=workers)
    elif scale == "smoke" and session.workers is None:
        session = session.but(workers=0)  # tiny runs take less time than starting a worker
    runner = Runner(store, session, fresh)

    plan = _plan(request, tasks, folder, runner, _DEMO_MINUTES if data is None else MINUTES, say)
    for line in outputs.planning(plan, summary, Path(model).name if weights else model):
        say(line)
    if plan.seconds is not None:
        say(f"Estimated time: {duration(plan.seconds)} in all. If stopped, run it again to go on.")
    with Written(folder, say) as written:
        specs = plan.prepare(tasks, written)
    while True:
        result = Comparison(name, folder, summary, plan, _train(plan, specs, len(tasks), runner))
        if session.dry_run:
            return result
        if not (lost := _lost(result, store)):
            break
        say(f"Training {len(lost)} run(s) again, whose weights are missing or damaged.")
        runner.run(lost, "Weights", weights=True)  # on another machine, the winner may change
    with Written(folder, say) as written:
        outputs.write(result, tasks, store, written)
    return result


def _train(plan: Plan, specs: Mapping[str, Spec], tasks: int, runner: Runner) -> Trials:
    """Tune each method, and run it at its best learning rate with every seed.

    A method that fails does not stop the others.
    """
    trials, first_round = Trials(), True

    def attempt(batch: list[Spec], stage: str = "Tuning") -> list[Record]:
        nonlocal first_round
        records, failed = runner.attempt(batch, stage)
        causes = {job.spec.key: job.failure() for job in failed}
        # If nothing works from the start, or the disk is full, no one method is at fault.
        nothing_works = first_round and len(failed) == len(batch)
        if nothing_works or any(cause == "disk" for _, cause in causes.values()):
            raise_for(failed, len(batch))
        first_round = False
        trials.errors |= {key: message for key, (message, _) in causes.items()}
        return records

    trained = {name: specs[name] for name in plan.rates}
    first_tasks = TUNED_TASKS if tasks > 1 else None
    trials.tuned = tune(attempt, trained, plan.rates, plan.effort.widen, first_tasks)
    chosen = {name: spec for name, spec in specs.items() if name not in trained}
    for name, tuning in trials.tuned.items():
        if tuning.best.finished or runner.session.dry_run:
            chosen[name] = tuning.spec
    seeds = range(plan.effort.seeds)
    batch = [spec.but(seed=seed, split="test") for spec in chosen.values() for seed in seeds]
    records = attempt(batch, "Final runs")
    trials.final = {name: [r for r in records if r.spec.method.name == name] for name in specs}
    return trials


def _lost(result: Comparison, store: Store) -> list[Spec]:
    """List the runs to keep whose weights are missing or damaged. The book ships no weights."""
    return [
        record.spec
        for place, record in result.saved.items()
        if store.but(book=None).locate(record.spec.key)
        and not (store.has_weights(record.spec) or result.holds(place))
    ]


def _read(data: str | Path | None, given: dict[str, Any]) -> tuple[str, list[Task], dict[str, Any]]:
    known = user.Options.__dataclass_fields__
    if wrong := [name for name in given if name not in known]:
        raise unknown("option", wrong[0], known)
    # As a notebook's parameter, a column called 2024 arrives as a number.
    given = {k: str(v) if k.endswith("column") else v for k, v in given.items() if v is not None}
    options = user.Options(**given)
    if data is not None:
        name = Path(os.path.abspath(data)).name.encode(errors="replace").decode()
        return name, *user.load(data, options)
    with TemporaryDirectory() as scratch:
        tasks, summary = user.load(_write_digits(Path(scratch)), options)
        for row in summary["head"]:
            row["image"] = Path(row["image"]).relative_to(scratch).as_posix()
    return "digits", tasks, summary


def _write_digits(folder: Path) -> Path:
    """Write some of scikit-learn's handwritten digits as class folders, and return their root."""
    root = folder / "digits"
    for row in builtin.digits().with_format("arrow")[:].to_pylist():
        (own := root / str(row["label"])).mkdir(parents=True, exist_ok=True)
        if (count := len(list(own.iterdir()))) < _DEMO_IMAGES:
            (own / f"{count:02}.bmp").write_bytes(row["image"]["bytes"])
    return root


def _default_model(tasks: list[Task], smoke: bool, out: str | Path | None) -> str:
    """Choose a model for the data, unless ``out`` has begun with the usual one for its task."""
    usual = arms.usual_model(tasks[0].kind, smoke)
    with suppress(OSError, ValueError, KeyError, TypeError):
        plan = json.loads(Path(out, FILE).expanduser().read_bytes()) if out else {}
        if plan["request"]["model"] == usual:
            return usual
    return arms.default_model(tasks, smoke)


def _model(name: str) -> tuple[str, str | None]:
    """Return a name that holds in any working directory, and a hash of a folder's weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name, None
    weights = sorted(folder.glob("*.safetensors"))
    if path := damaged(weights):
        raise InputError(f"{path} is cut short or damaged. Restore it.")
    return str(folder.resolve()), short_hash(list(map(file_hash, weights)))


def _folder(
    data: str | Path | None,
    name: str,
    request: Request,
    out: str | Path | None,
    results_dir: str | Path | None,
) -> Path:
    """Choose the output folder. Inside a folder of images, it would be read as another class."""
    source = None if data is None else Path(data).expanduser().resolve()
    if out is None:
        home = Path.cwd().resolve()
        if data is None or results_dir is not None:
            home = own_folder(book_root(), results_dir)
        elif source and home.is_relative_to(source):
            home = source.parent
        stem = re.sub(r"\W+", "-", Path(name).stem)[:40].strip("-")
        out = home / f"compare-{stem}-{short_hash(request.model_dump(mode='json'))[:6]}"
    folder = Path(out).expanduser().resolve()
    if source and source.is_dir() and folder.is_relative_to(source):
        raise InputError(f"{out} lies inside the data. Name a folder outside it with --out.")
    return folder


def _plan(
    request: Request,
    tasks: list[Task],
    folder: Path,
    runner: Runner,
    minutes: float,
    say: Callable[[str], None],
) -> Plan:
    """Return the folder's plan, or make one and store it."""
    session = runner.session
    if plan := Plan.read(folder, request):
        say("Going on with the stored plan. Finished runs are not trained again.")
        return plan
    local = session.workers != 0 and not session.slurm
    workers = len(slots(request.device, session.workers, session.processes)) if local else 1
    planner = Planner(request, tasks, workers, say)
    plan = planner.default(minutes)
    if request.minutes or not (session.dry_run or session.slurm or _recorded(plan, tasks, runner)):
        plan = planner.timed(plan)
    plan.write(folder)
    return plan


def _recorded(plan: Plan, tasks: list[Task], runner: Runner) -> bool:
    """Say whether the book holds this plan's runs, so that there is nothing to time."""
    if runner.store.book is None or runner.fresh:
        return False
    with TemporaryDirectory() as scratch:
        specs = plan.prepare(tasks, Written(Path(scratch), print))
    spec, rates = specs[arms.BASELINE], plan.rates[arms.BASELINE]
    trial = spec.but(training=spec.training.but(lr=rates[0]))
    return runner.store.locate(trial.key) is not None
