"""How much work a comparison does, what that costs, and the most that fits a budget."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from adapterbook.compare import arms
from adapterbook.data.cutting import sample
from adapterbook.data.task import Kind, Task, cells
from adapterbook.runs.spec import Frozen

#: Tasks of a sequence on which rates are tuned.
TUNED_TASKS = 2
#: A rough tokenizer, so that a plan can be made with no model at hand.
_TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")
_PATCH, _NATIVE = 14, 224  # pixels
_EPOCHS = 20  # past which more steps are of no use
_START = 12.0  # seconds for the workers to import their libraries, and for the report


class Effort(Frozen):
    """The size of a comparison. In a sequence, ``steps`` holds for each task."""

    seeds: int
    #: Rates tried for each method, and how many more while a best rate lies at an edge.
    trials: int
    widen: int
    steps: int
    batch_size: int
    #: The most validation rows, and the most test rows, over all tasks.
    scored: int
    tokens: int
    #: The side of an image. ``None`` is the model's own.
    pixels: int | None


def _effort(*values: int) -> Effort:
    return Effort(**dict(zip(Effort.model_fields, values, strict=True)))


SMOKE = _effort(2, 2, 0, 4, 8, 16, 32, 16)
LADDER = (
    _effort(3, 2, 0, 10, 8, 60, 32, 28),
    _effort(3, 2, 1, 15, 8, 100, 48, 28),
    _effort(3, 2, 1, 30, 8, 150, 64, 56),
    _effort(4, 2, 1, 60, 8, 300, 64, 56),
    _effort(4, 3, 1, 40, 16, 300, 64, 56),
    _effort(5, 3, 1, 100, 16, 500, 128, 112),
    _effort(6, 3, 2, 200, 16, 1000, 256, 112),
    _effort(8, 5, 2, 500, 32, 2000, 256, 224),
    _effort(10, 5, 2, 2000, 32, 5000, 512, 224),
)
PAPER = LADDER[-2]


class Speed(Frozen):
    """Seconds for a token or an image patch, in training and in scoring, and to set up a run."""

    train: float
    score: float
    setup: dict[str, float]
    workers: int


def reference(kind: Kind) -> Speed:
    """Return the default model's rough speed on two cores. It sizes the default plan everywhere."""
    train, score, setup, decomposing = {
        "image_classification": (1.4e-3, 7e-4, 1.2, 2.5),
        "generation": (2.2e-3, 1.2e-3, 1.5, 6.0),
    }.get(kind, (1e-3, 4.7e-4, 1.0, 1.2))
    costs = {name: setup + decomposing * (name in ("lift", "adamss")) for name in arms.ARMS}
    return Speed(train=train, score=score, setup=costs, workers=2)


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
        """Size up some tasks."""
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
        """Leave out of an effort what this data or model cannot use."""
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

    def seconds(self, effort: Effort, speed: Speed) -> float:
        """Estimate a whole comparison, with every trial that tuning may add."""
        trained = [name for name in self.methods if arms.trains(name, self.kind)]
        trial = [self._run(name, effort, speed, final=False) for name in trained]
        final = [self._run(name, effort, speed, final=True) for name in self.methods]
        rounds = [trial * effort.trials, *[trial] * effort.widen, final * effort.seeds]
        idle = (1 - 1 / speed.workers) / 2  # the share of a last run for which other workers wait
        busy = (max(max(runs), sum(runs) / speed.workers + idle * max(runs)) for runs in rounds)
        return _START + sum(busy)

    def _run(self, method: str, effort: Effort, speed: Speed, final: bool) -> float:
        rows = self.rows if final else self.rows[:TUNED_TASKS]
        seen, most = effort.steps * effort.batch_size, self.scored(effort)
        validation, test = ([min(row[at], most) for row in rows] for at in (1, 2))
        if method in arms.CONTROLS and self.kind != "generation":  # each row is read once
            read = sum(min(row[0], seen) for row in rows) + sum(validation) + final * sum(test)
        else:  # each task is scored again after every later one
            read = int(np.cumsum(test if final else validation).sum()) + final * sum(validation)
        trained = 0 if method in arms.CONTROLS else seen * len(rows)
        work = trained * speed.train + read * speed.score
        return speed.setup[method] + self.tokens(effort) * work

    def fit(self, ladder: Sequence[Effort], speed: Speed, seconds: float) -> Effort:
        """Take the highest rung that fits, or else the lowest, and spend what is left on steps."""
        rungs = [self.suited(rung) for rung in ladder]
        fits = [at for at, rung in enumerate(rungs) if self.seconds(rung, speed) <= seconds]
        at = max(fits, default=0)
        effort, above = rungs[at], rungs[min(at + 1, len(rungs) - 1)]
        most = self.suited(effort.but(steps=above.steps * above.batch_size // effort.batch_size))
        while (steps := 5 * math.ceil(effort.steps * 1.05 / 5)) <= most.steps:
            if self.seconds(effort.but(steps=steps), speed) > seconds:
                break
            effort = effort.but(steps=steps)
        return effort
