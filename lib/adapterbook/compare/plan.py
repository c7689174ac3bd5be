"""A comparison's plan: as much work as fits a budget, stored before anything is trained."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

import numpy as np

from adapterbook.compare import arms
from adapterbook.compare.arms import ARMS, BASELINE, CONTROLS
from adapterbook.data.cutting import sample
from adapterbook.data.task import Kind, Task, cells, save_tasks
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs import Data, Method, Spec, Training
from adapterbook.runs.estimate import Speed, Work, reference, scored_examples, wall_seconds
from adapterbook.runs.files import layout, validated, write_whole, writing
from adapterbook.runs.spec import Frozen
from adapterbook.runs.written import Written

FILE = "plan.json"
#: What a comparison writes in its folder, beside its plan.
WRITTEN = ("report.html", "results.csv", "load.py", "example.png", "data", "runs")
ADAPTERS = ("adapter", "recommended")
#: In a sequence, learning rates are tuned on this many tasks.
TUNED_TASKS = 2
#: A rough tokenizer, so that a plan can be made with no model at hand.
_TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")
_PATCH, _NATIVE = 14, 224  # the side of a patch and of an image, in pixels
_EPOCHS = 20  # past which more steps are of no use
_START = 12.0  # seconds for the workers to import their libraries, and for the report
_MARGIN = 1.15  # on a timing, for padding and for workers that slow each other down


class Effort(Frozen):
    """The size of a comparison. In a sequence, ``steps`` holds for each task."""

    seeds: int
    #: The learning rates that each method tries, and how many more if a best one is at an edge.
    trials: int
    widen: int
    steps: int
    batch_size: int
    #: The most validation rows, and the most test rows, over all tasks.
    scored: int
    tokens: int
    #: The side of an image. ``None`` is the model's own.
    pixels: int | None


SMOKE = Effort(seeds=2, trials=2, widen=0, steps=4, batch_size=8, scored=16, tokens=32, pixels=16)
_LEAST = Effort(seeds=3, trials=2, widen=0, steps=10, batch_size=8, scored=60, tokens=32, pixels=28)
#: How each larger effort differs from the one before it.
_RAISES = (
    {"widen": 1, "steps": 15, "scored": 100, "tokens": 48},
    {"steps": 30, "scored": 150, "tokens": 64, "pixels": 56},
    {"seeds": 4, "steps": 60, "scored": 300},
    {"trials": 3, "steps": 40, "batch_size": 16},
    {"seeds": 5, "steps": 100, "scored": 500, "tokens": 128, "pixels": 112},
    {"seeds": 6, "widen": 2, "steps": 200, "scored": 1000, "tokens": 256},
    {"seeds": 8, "trials": 5, "steps": 500, "batch_size": 32, "scored": 2000, "pixels": 224},
    {"seeds": 10, "steps": 2000, "scored": 5000, "tokens": 512},
)
#: The efforts that a budget chooses from, smallest first.
LADDER = tuple(accumulate(_RAISES, lambda below, raised: below.but(**raised), initial=_LEAST))
PAPER = LADDER[-2]


@dataclass(frozen=True)
class Machine:
    """Each method's speed for one token or image patch, and how many runs go at a time."""

    speeds: Mapping[str, Speed]
    workers: int

    @classmethod
    def reference(cls, kind: Kind) -> Self:
        """Describe the default model on two cores. This sizes the default plan on any machine."""
        plain, decomposing = reference(kind)
        slower = replace(plain, setup=plain.setup + decomposing)
        return cls({name: slower if ARMS[name].decompositions else plain for name in ARMS}, 2)

    @classmethod
    def timed(cls, specs: Mapping[str, Spec], task: Task, tokens: float, workers: int) -> Self:
        """Time the baseline on examples of so many tokens, and the methods that set up slowly."""
        from adapterbook.runs.training import time_run, time_setup

        found, scale = time_run(specs[BASELINE], task), _MARGIN / tokens
        plain = Speed(setup=found.setup, train=found.train * scale, score=found.score * scale)
        speeds = dict.fromkeys(specs, plain)
        for name, spec in specs.items():
            if times := ARMS[name].decompositions:
                with suppress(Exception):  # if the method fails, its own runs will say why
                    decomposing = max(time_setup(spec, task) - plain.setup, 0)
                    speeds[name] = replace(plain, setup=plain.setup + times * decomposing)
        return cls(speeds, workers)


@dataclass(frozen=True)
class Workload:
    """What the cost of a comparison depends on, apart from its effort and the machine."""

    kind: Kind
    methods: Sequence[str]
    #: Each task's rows for training, validation and test.
    rows: list[tuple[int, int, int]]
    #: For a sample of rows, the rough length in tokens of each part that is cut on its own.
    lengths: dict[str, np.ndarray]
    resizable: bool

    @classmethod
    def of(cls, tasks: Sequence[Task], methods: Sequence[str], resizable: bool = True) -> Self:
        """Count the rows of some tasks, and measure a sample of their texts."""
        few = [sample(task, None, max(500 // len(tasks), 10), None, 0).train for task in tasks]
        lengths = {
            name: np.array([len(_TOKEN.findall(t[:10_000])) for r in few for t in cells(r, name)])
            for name in ("instruction", "text", "text_pair", "answer")
            if name in few[0].column_names
        }
        if "text_pair" in lengths:
            lengths["text"] += lengths.pop("text_pair")
        rows = [(len(task.train), len(task.validation), len(task.test or ())) for task in tasks]
        return cls(tasks[0].kind, methods, rows, lengths, resizable)

    def suited(self, effort: Effort) -> Effort:
        """Cut the steps to what the data can use, and resize only images that allow it."""
        most = max(train for train, _, _ in self.rows) * _EPOCHS // effort.batch_size
        pixels = effort.pixels if self.resizable and not self.lengths else None
        return effort.but(steps=min(effort.steps, max(most, 30)), pixels=pixels)

    def scored(self, effort: Effort) -> int:
        """Return the most validation rows in a task, and the most test rows."""
        return max(effort.scored // len(self.rows), min(effort.scored, 20))

    def answer_tokens(self, effort: Effort) -> int:
        """Return the limit on an answer, with room for a tokenizer finer than the rough one."""
        longest = self.lengths["answer"].max() if "answer" in self.lengths else effort.tokens
        return min(effort.tokens, 2 * int(longest) + 8)

    def tokens(self, effort: Effort) -> float:
        """Return the mean size of an example, in tokens or patches."""
        if not self.lengths:
            return ((effort.pixels or _NATIVE) // _PATCH) ** 2 + 4
        return 3 + sum(np.minimum(part, effort.tokens).mean() for part in self.lengths.values())

    def seconds(self, effort: Effort, machine: Machine) -> float:
        """Estimate a whole comparison, with every trial that tuning may add."""
        trial, final = [], []
        for name in self.methods:
            speed = machine.speeds[name]
            final.append(speed.seconds(self._work(name, effort, final=True)))
            if arms.trains(name, self.kind):
                trial.append(speed.seconds(self._work(name, effort, final=False)))
        rounds = [trial * effort.trials, *[trial] * effort.widen, final * effort.seeds]
        return _START + sum(wall_seconds(runs, machine.workers) for runs in rounds)

    def _work(self, method: str, effort: Effort, final: bool) -> Work:
        """Count what one final run does, or one trial."""
        tasks = self.rows if final else self.rows[:TUNED_TASKS]
        seen, most = effort.steps * effort.batch_size, self.scored(effort)
        validation = [min(rows, most) for _, rows, _ in tasks]
        test = [min(rows, most) for _, _, rows in tasks] if final else None
        trained, scored = seen * len(tasks), scored_examples(validation, test)
        if method in CONTROLS:
            trained = 0
            if self.kind != "generation":  # the model reads each row once, and keeps its features
                train = [min(rows, seen) for rows, _, _ in tasks]
                scored = sum(train) + sum(validation) + sum(test or ())
        return Work(trained, scored, size=self.tokens(effort))

    def fit(self, ladder: Sequence[Effort], machine: Machine, seconds: float) -> Effort:
        """Take the highest rung that fits, or else the lowest, and spend what is left on steps."""
        rungs = [self.suited(rung) for rung in ladder]
        fits = [at for at, rung in enumerate(rungs) if self.seconds(rung, machine) <= seconds]
        at = max(fits, default=0)
        effort, above = rungs[at], rungs[min(at + 1, len(rungs) - 1)]
        # Steps grow by about 5% at a time, until a run sees as many examples as on the next rung.
        most = self.suited(effort.but(steps=above.steps * above.batch_size // effort.batch_size))
        while (steps := 5 * math.ceil(effort.steps * 1.05 / 5)) <= most.steps:
            if self.seconds(effort.but(steps=steps), machine) > seconds:
                break
            effort = effort.but(steps=steps)
        return effort


class Request(Frozen):
    """All that the user asked for. A folder holds the answer to one request."""

    #: A fingerprint of the rows, their splits and their tasks.
    data: str
    model: str
    #: A hash of a local model's weights.
    weights: str | None
    scale: Literal["smoke", "cpu", "paper"]
    minutes: float | None
    methods: tuple[str, ...]
    device: Literal["cpu", "cuda", "mps"]


class Plan(Frozen):
    """Every run of a comparison follows from this."""

    format: int = FORMAT
    request: Request
    effort: Effort
    #: Each method's spec, whose learning rate and seed are still to be set, and its first grid.
    specs: dict[str, Spec]
    rates: dict[str, tuple[float, ...]]
    #: The estimate, if this machine was timed.
    seconds: float | None = None

    @classmethod
    def read(cls, folder: Path, request: Request) -> Self | None:
        """Return the folder's plan, if it has one. A folder that is in other use is refused."""
        path, remedy = folder / FILE, "Name another folder with --out"
        if any(place.is_file() for place in (folder, *folder.parents)):
            raise InputError(f"{folder} is a file, or lies under one. {remedy}.")
        if not path.exists():
            if taken := [name for name in (*WRITTEN, *ADAPTERS) if (folder / name).exists()]:
                raise InputError(f"{folder / taken[0]} would be overwritten. {remedy}.")
            return None
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format"]
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged, or is not a plan. {remedy}.") from None
        check_format(version, path)
        plan = validated(cls, fields, f"{path} is damaged")
        if BASELINE not in plan.rates or not set(plan.rates) <= set(plan.specs):
            raise InputError(f"{path} is damaged. {remedy}.")
        if changed := [name for name, value in plan.request if value != getattr(request, name)]:
            was = plan.request.model_dump(mode="json", exclude={"data", "weights"})
            parts = (f"{name} (was {was[name]})" if name in was else name for name in changed)
            raise InputError(
                f"{folder} holds a comparison that differs in its {', '.join(parts)}. {remedy}, "
                "or repeat the earlier command to go on with it."
            )
        return plan

    def write(self, folder: Path) -> None:
        """Store the plan."""
        write_whole(folder / FILE, layout(self.model_dump(mode="json")) + "\n")

    def prepare(self, tasks: Sequence[Task], folder: Written) -> dict[str, Spec]:
        """Write the rows that the runs use into ``data``, and return specs that read them."""
        data, target = self.specs[BASELINE].data, folder.folder / "data"
        used = [sample(task, None, data.max_train, data.max_eval, 0) for task in tasks]
        with TemporaryDirectory(prefix=".data-", dir=folder.folder) as draft:
            with writing(target):
                data = data.but(name=save_tasks(used, Path(draft)), folder=str(target))
            for path in sorted(Path(draft).iterdir()):
                folder.put(f"data/{path.name}", path.read_bytes(), stays=False)
        return {name: spec.but(data=data) for name, spec in self.specs.items()}


class Planner:
    """Makes the plan for a request.

    Args:
        request: What was asked for.
        tasks: The data.
        workers: How many runs there will be at a time.
        say: Takes each line of the account.
    """

    def __init__(
        self, request: Request, tasks: Sequence[Task], workers: int, say: Callable[[str], None]
    ) -> None:
        self.request, self.tasks, self.workers, self.say = request, tasks, workers, say
        self.kind, self.started = tasks[0].kind, time.monotonic()
        self.traits = arms.Traits.of(request.model, tasks[0])
        self.workload = Workload.of(tasks, request.methods, self.traits.resizable)

    def default(self, minutes: float) -> Plan:
        """Plan by the data alone, for about so many minutes of the default model on two cores."""
        if self.request.scale == "cpu":
            machine = Machine.reference(self.kind)
            return self._plan(self.workload.fit(LADDER[1:], machine, 60 * minutes))
        return self._plan(self.workload.suited(SMOKE if self.request.scale == "smoke" else PAPER))

    def timed(self, plan: Plan) -> Plan:
        """Time this machine, and return the plan with its estimate, or one that fits the budget."""
        minutes, workload = self.request.minutes, self.workload
        self.say("Timing a few steps on this machine.")
        tokens = workload.tokens(plan.effort)
        machine = Machine.timed(plan.specs, self.tasks[0], tokens, self.workers)
        if minutes is None:
            return plan.but(seconds=workload.seconds(plan.effort, machine))
        ladder = (SMOKE,) if self.request.scale == "smoke" else LADDER
        spent = time.monotonic() - self.started
        effort = workload.fit(ladder, machine, 60 * minutes - spent)
        seconds = workload.seconds(effort, machine)
        if seconds + spent > 60 * minutes:
            least = math.ceil((seconds + spent) * 1.1 / 30) / 2  # half minutes, with 10% to spare
            raise InputError(
                f"The smallest comparison needs about {least:g} minutes here, and --minutes is "
                f"{minutes:g}. Give --minutes {least:g}, fewer --methods or a smaller --model."
            )
        return self._plan(effort).but(seconds=seconds)

    def _plan(self, effort: Effort) -> Plan:
        request, kind, traits = self.request, self.kind, self.traits
        data = Data(
            name=request.data,
            max_train=max(effort.steps * effort.batch_size, 2 * len(self.tasks[0].labels)),
            max_eval=self.workload.scored(effort),
            image_size=effort.pixels,
            max_length=effort.tokens,
            max_instruction_length=effort.tokens,
            max_answer_length=self.workload.answer_tokens(effort),
        )
        half = request.scale == "paper" and request.device == "cuda"
        specs, rates = {}, {}
        for name in request.methods:
            trains = arms.trains(name, kind)
            options = ARMS[name].options
            if name not in CONTROLS:
                options = {**options, "target_modules": traits.targets}
            specs[name] = Spec(
                model=request.model,
                data=data,
                method=Method(name=name, options=options),
                training=Training(
                    steps=effort.steps if trains else 0,
                    lr=1.0,
                    head_lr=arms.head_rate(name, kind, traits),
                    batch_size=effort.batch_size,
                    warmup=0.1,
                    clip=1.0,
                ),
                device=request.device,
                precision="bf16" if half else "fp32",
            )
            if trains:
                rates[name] = arms.grid(name, kind, traits, effort.trials, effort.steps)
        return Plan(request=request, effort=effort, specs=specs, rates=rates)
