"""How much work fits a budget. It goes to rows first, then to steps, then to seeds and rates."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from adapterbook.data.cutting import sample
from adapterbook.data.task import Kind, Task, cells
from adapterbook.runs.estimate import Speed, scored_examples, wall_seconds
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen

#: In a sequence, learning rates are tuned on this many tasks.
TUNED_TASKS = 2
#: A rough tokenizer, so that a plan can be made with no model at hand.
_TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")
_PATCH, _NATIVE = 14, 224  # the side of a patch and of an image, in pixels
#: Limits on a text's tokens and an image's side. Rows are sampled before the last is taken.
_SIZES = ((512, 224), (256, 168), (128, 112), (64, 56))
#: What a budget buys, in this order, once the steps are enough.
_EXTRAS: tuple[Mapping[str, int | None], ...] = (
    *({"seeds": 2}, {"seeds": 3}, {"blocks": None}, {"trials": 3}),
    *({"seeds": 5}, {"widen": 1}, {"seeds": 8}),
)
#: The most rows of a task that are trained on, and that are scored in each split.
_MOST_ROWS, _MOST_SCORED = 200_000, 5_000
_LEAST_STEPS, _EPOCHS, _MOST_EPOCHS = 20, 3, 10
_READING = 0.6  # the most of a budget that goes to the floors and to scoring
_FITTING = 1e-5  # seconds of a probe's fit, for each row and class
_CACHED_BYTES = 2**29  # of the lower blocks' output, which a worker keeps
_END = 15.0  # seconds for the workers to start, and for the report


class Effort(Frozen):
    """The size of a comparison. Steps and rows hold for each task of a sequence."""

    seeds: int = 1
    #: The learning rates that each method tries, and how many more if a best one is at an edge.
    trials: int = 1
    widen: int = 0
    steps: int = _LEAST_STEPS
    batch_size: int = 16
    #: The most training rows, and the most rows of each other split.
    rows: int = _MOST_ROWS
    scored: int = _MOST_SCORED
    tokens: int = 128
    #: The side of an image. ``None`` is the model's own.
    pixels: int | None = None
    #: How many of the model's top blocks are adapted. ``None`` is all.
    blocks: int | None = None


SMOKE = Effort(seeds=2, trials=2, steps=4, batch_size=8, rows=32, scored=16, tokens=32, pixels=16)
DEMO = Effort(seeds=3, steps=50, pixels=56, blocks=3)
PAPER = Effort(seeds=8, trials=5, widen=2, steps=500, batch_size=32, tokens=256, pixels=224)


@dataclass(frozen=True)
class Shape:
    """A model's blocks, their width, and whether it reads images of any size."""

    depth: int = 12
    width: int = 384
    resizable: bool = True


@dataclass(frozen=True)
class Machine:
    """Each method's speed for one token or image patch, and how many runs go at a time."""

    speeds: Mapping[str, Speed]
    workers: int


@dataclass(frozen=True)
class Workload:
    """What the cost of a comparison depends on, apart from its effort and the machine."""

    kind: Kind
    #: Each task's rows for training, validation and test.
    rows: list[tuple[int, int, int]]
    #: For a sample of rows, the rough length in tokens of each part that is cut on its own.
    lengths: dict[str, np.ndarray]
    classes: int
    shape: Shape
    #: Whether one model is wanted, so that more seeds are of no use.
    single: bool = False
    #: The fields of the effort that an earlier model has settled.
    settled: Mapping[str, int | None] | None = None

    @classmethod
    def of(cls, tasks: Sequence[Task], shape: Shape, single: bool) -> Self:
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
        return cls(tasks[0].kind, rows, lengths, len(tasks[-1].labels), shape, single)

    def suited(self, effort: Effort) -> Effort:
        """Resize only images that allow it, and keep what an earlier model has settled."""
        pixels = effort.pixels if self.shape.resizable and not self.lengths else None
        blocks = effort.blocks if (effort.blocks or 0) < self.shape.depth else None
        fixed = {"seeds": 1} if self.single else {}
        return effort.but(**{"pixels": pixels, "blocks": blocks, **fixed, **(self.settled or {})})

    def answer_tokens(self, effort: Effort) -> int:
        """Return the limit on an answer, with room for a tokenizer finer than the rough one."""
        longest = self.lengths["answer"].max() if "answer" in self.lengths else effort.tokens
        return min(effort.tokens, 2 * int(longest) + 8)

    def tokens(self, effort: Effort) -> float:
        """Return the mean size of an example, in tokens or patches."""
        if not self.lengths:
            return ((effort.pixels or _NATIVE) // _PATCH) ** 2 + 1
        return 3 + sum(np.minimum(part, effort.tokens).mean() for part in self.lengths.values())

    def steps(self, effort: Effort, epochs: int = _EPOCHS) -> int:
        """Return the steps of so many epochs. Three, within limits, are taken to be enough."""
        rows = min(max(train for train, _, _ in self.rows), effort.rows)
        least = min(100, max(_MOST_EPOCHS * rows // effort.batch_size, _LEAST_STEPS))
        return max(least, epochs * min(rows // effort.batch_size, 400))

    def seconds(self, effort: Effort, machine: Machine) -> float:
        """Estimate a whole comparison, with every trial that tuning may add."""
        size, tasks = self.tokens(effort), len(self.rows)
        train = sum(min(rows, effort.rows) for rows, _, _ in self.rows)
        validation, test = ([min(row[at], effort.scored) for row in self.rows] for at in (1, 2))
        scored = scored_examples(validation, test if any(test) else None)
        probed = 0 if self.kind == "generation" else train
        fitting = _FITTING * probed * self.classes
        # A run reads its training rows again to set its head, or to sketch their features.
        extends = tasks > 1 or self.settled is not None
        again = 2 if extends else int(self.single or self.kind == "regression")
        share = (effort.blocks or self.shape.depth) / self.shape.depth
        trained = effort.steps * effort.batch_size * tasks
        floors, runs, lower = 0.0, [], 0.0
        for name, speed in machine.speeds.items():
            whole = size * speed.score * (probed + scored)
            if METHODS[name].trains in ("head", "means"):
                floors += speed.setup + whole + fitting
                continue
            work = size * share * (trained * speed.train + (again * probed + scored) * speed.score)
            runs.append(speed.setup + work + 2 * fitting * extends)
            # Each worker runs the lower blocks once for the final runs, and once for tuning.
            lower = (1 - share) * whole * ((effort.trials > 1) + (machine.workers > 1))
        trial = [run * min(TUNED_TASKS / tasks, 1) for run in runs]
        rounds = [trial * effort.trials, *[trial] * effort.widen] if effort.trials > 1 else []
        rounds.append(runs * effort.seeds)
        training = sum(wall_seconds(each, machine.workers) for each in rounds if each)
        return _END + floors + lower + training

    def fit(self, machine: Machine, seconds: float) -> Effort:
        """Return the best effort that fits, or else the least."""

        def fits(effort: Effort) -> bool:
            return self.seconds(effort, machine) <= seconds

        def with_steps(effort: Effort, most: int) -> Effort:
            while effort.steps < most:
                if not fits(more := effort.but(steps=min(math.ceil(effort.steps * 1.05), most))):
                    break
                effort = more
            return effort

        effort = self._read(machine, seconds)
        effort = with_steps(effort, self.steps(effort))
        if effort.steps < self.steps(effort):
            return effort
        for change in _EXTRAS:
            if not fits(more := self.suited(effort.but(**change))):
                break
            effort = more
        epoch = max(train for train, _, _ in self.rows) // effort.batch_size
        return with_steps(effort, max(_EPOCHS * epoch, self.steps(effort, _MOST_EPOCHS)))

    def _read(self, machine: Machine, seconds: float) -> Effort:
        """Choose how many rows are read and at what size, while leaving time for training."""
        train, *held = map(max, zip(*self.rows, strict=True))
        writes, least = self.kind == "generation", max(2 * self.classes, 32)
        whole = Effort(
            batch_size=8 if writes else 32 if train > 4000 else 16,
            rows=min(train, _MOST_ROWS),
            scored=min(max(held), _MOST_SCORED),
        )
        most = max(whole.rows, 3 * whole.scored)

        def leaves_time(effort: Effort) -> bool:
            reading = self.seconds(effort.but(steps=0), machine)
            return reading <= _READING * seconds and self.seconds(effort, machine) <= seconds

        for tokens, pixels in _SIZES:
            effort, count = self._topmost(whole.but(tokens=tokens, pixels=pixels)), most
            while not leaves_time(effort) and count > least:
                count = int(0.9 * count)  # with no probe to fit, more training rows cost nothing
                rows, scored = whole.rows if writes else min(count, whole.rows), max(count // 3, 20)
                effort = self._topmost(effort.but(rows=rows, scored=min(scored, whole.scored)))
            plenty = count >= max(500, 10 * self.classes) and tokens <= _SIZES[-2][0]
            # Large images come after enough steps and seeds, or more minutes would buy only pixels.
            ample = self.suited(effort.but(steps=self.steps(effort), seeds=3))
            if (effort.pixels or 0) > _SIZES[-2][1] and self.seconds(ample, machine) > seconds:
                continue
            if plenty or (count == most and leaves_time(effort)):
                break
        return effort

    def _topmost(self, effort: Effort) -> Effort:
        """Adapt only the top quarter of the blocks, if the others' output can be kept."""
        limits = effort.rows, effort.scored, effort.scored
        rows = sum(sum(map(min, task, limits)) for task in self.rows)
        kept = rows * self.tokens(effort) * self.shape.width * 4 <= _CACHED_BYTES
        blocks = self.shape.depth // 4 if kept and self.kind != "generation" else None
        return self.suited(effort.but(blocks=blocks or None))

    def is_enough(self, effort: Effort) -> bool:
        """Say whether runs are long enough, and repeated often enough, to tell methods apart."""
        return effort.steps >= self.steps(effort) and effort.seeds >= 3

    def enough(self, machine: Machine, minutes: float) -> int:
        """Return a budget, above this one, that is enough."""
        while True:
            minutes = math.ceil(1.2 * minutes)
            # The next timing may be a little faster or slower.
            if all(self.is_enough(self.fit(machine, s * minutes)) for s in (54, 60, 66)):
                return minutes
