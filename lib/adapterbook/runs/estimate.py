"""What runs cost, in set-up, training and scoring. Importing this loads no torch.

A run's time is its :class:`Work` at some :class:`Speed`. The speed comes from the record of a like
run, or from a short timing on this machine (``training.time_run``).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import Self

from adapterbook.data.sources import members
from adapterbook.data.task import Task
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.machine import gpus
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store


def duration(seconds: float) -> str:
    """Put a time in the unit that suits it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def total_steps(spec: Spec) -> int:
    """Count a run's optimiser steps, over all the tasks that it learns."""
    return 0 if spec.study else spec.training.steps * task_count(spec)


def task_count(spec: Spec) -> int:
    """Count the tasks that a run learns."""
    tasks = max(spec.data.tasks, len(members(spec.data.name)))
    return min(spec.data.first_tasks or tasks, tasks)


def ranks_for(spec: Spec, processes: int) -> int:
    """Return how many of some processes a run can use: each needs a row of every step."""
    return min(processes, spec.training.batch_size) if total_steps(spec) else 1


@dataclass(frozen=True)
class Needs:
    """A run's bytes at their peak: on each of its devices, and in main memory over all ranks."""

    device: int
    host: int


@dataclass(frozen=True)
class Work:
    """How many examples a run trains on, repeats included, and how many it scores."""

    trained: int
    scored: int
    #: The size of an example, as a multiple of the size that the speed was stated for.
    size: float = 1.0


@dataclass(frozen=True)
class Speed:
    """The seconds needed to set a run up, to train on one example, and to score one."""

    setup: float
    train: float
    score: float

    @classmethod
    def of(cls, record: Record) -> Self:
        """Read a finished run's speed. A record counts its scoring as part of its set-up."""
        outcome, trained = record.outcome, max(_trained(record.spec), 1)
        setup = outcome.seconds - outcome.train_seconds
        return cls(setup=setup, train=outcome.train_seconds / trained, score=0.0)

    def seconds(self, work: Work) -> float:
        """Return the time of one run."""
        return self.setup + work.size * (work.trained * self.train + work.scored * self.score)


def scored_examples(validation: Sequence[int], test: Sequence[int] | None = None) -> int:
    """Count what a run scores, given each task's rows. Only a final run has test rows.

    After each task, a run scores all tasks so far. A final run does that on the test rows, and
    scores the validation rows once at its end.
    """
    if test is None:
        return sum(accumulate(validation))
    return sum(accumulate(test)) + sum(validation)


def wall_seconds(runs: Sequence[float], workers: int) -> float:
    """Return how long some workers need for runs that take these times."""
    idle = (1 - 1 / workers) / 2  # the share of the last run for which the other workers wait
    return max(max(runs), sum(runs) / workers + idle * max(runs))


Timer = Callable[[Spec, Task], Speed]


def estimate(specs: Sequence[Spec], store: Store, timer: Timer | None = None) -> list[float | str]:
    """Return the seconds that each run should take, or why that is not known.

    The time comes from records of like runs. Where there are none, it comes from the ``timer``.
    """
    recorded: dict[str, list[Record]] = {}
    for record in map(Record.read, store.paths() if specs else ()):
        if record.finished:
            recorded.setdefault(_alike(record.spec), []).append(record)
    timings: dict[tuple[str, bool], tuple[Speed, int] | str] = {}
    costs: list[float | str] = []
    for spec in specs:
        key, trained = _alike(spec), _trained(spec)
        like = [run for run in recorded.get(key, ()) if _trained(run.spec) or not trained]
        if like:
            costs.append(median(Speed.of(run).seconds(Work(trained, scored=0)) for run in like))
        elif spec.study or not timer:
            costs.append("no like run is on record")
        else:
            case = key, trained > 0  # a run of no steps tells nothing about the time of a step
            if case not in timings:
                timings[case] = _time(spec, timer)
            timing = timings[case]
            costs.append(timing if isinstance(timing, str) else _seconds(spec, *timing))
    return costs


def _trained(spec: Spec) -> int:
    return total_steps(spec) * spec.training.batch_size


def _alike(spec: Spec) -> str:
    """Name what decides a run's speed, whatever its learning rate, seed and split."""
    training = spec.training.but(lr=1.0, head_lr=None, alpha_lr=None, steps=1)
    study = spec.study and spec.study.but(others=())
    return spec.but(training=training, seed=0, split="validation", probes=(), study=study).key


def _time(spec: Spec, timer: Timer) -> tuple[Speed, int] | str:
    """Return a run's speed on its first task and that task's validation rows, or the obstacle."""
    if spec.device == "cuda" and not gpus():
        return "there is no GPU here to time it on"
    try:
        (task,) = tasks_of(spec.but(split="validation", data=spec.data.but(first_tasks=1)))
        return timer(spec, task), len(task.validation)
    except Exception as error:  # a listing is still of use without this run's model or data
        return " ".join(str(error).split()) or type(error).__name__


def _seconds(spec: Spec, speed: Speed, rows: int) -> float:
    """Price a run as though every task had this many validation rows, and as many test rows."""
    tasks = task_count(spec)
    splits = [rows * tasks] if spec.data.final_only else [rows] * tasks
    scored = scored_examples(splits, splits if spec.split == "test" else None)
    return speed.seconds(Work(_trained(spec), scored))
