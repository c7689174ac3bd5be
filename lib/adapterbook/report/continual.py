"""Continual-learning metrics.

Each takes the lower triangle of scores that a sequence's record holds in ``curves["scores"]``:
``scores[t][k]`` is the score on task ``k`` after training task ``t``, for ``k <= t``.
"""

from collections.abc import Sequence
from statistics import fmean

from adapterbook.errors import InputError

Scores = Sequence[Sequence[float]]


def _check(scores: Scores, least: int = 1, per_task: Sequence[float] | None = None) -> None:
    if len(scores) < least:
        raise InputError(f"This metric needs at least {least} task(s), not {len(scores)}.")
    lengths = [len(row) for row in scores]
    if lengths != list(range(1, len(scores) + 1)):
        raise InputError(
            f"Row t must hold one score for each task so far, but rows have {lengths}."
        )
    if per_task is not None and len(per_task) != len(scores):
        raise InputError(f"There are {len(scores)} tasks, but {len(per_task)} values for them.")


def forgetting(scores: Scores) -> list[float]:
    """For each task but the last: its best score before the last task, minus its final score.

    A task that ends better than it ever was has negative forgetting.
    """
    _check(scores, least=2)
    return [max(row[k] for row in scores[k:-1]) - scores[-1][k] for k in range(len(scores) - 1)]


def fm(scores: Scores) -> float:
    """FM, which language benchmarks call F.Ra: the mean of :func:`forgetting`. Lower is better."""
    return fmean(forgetting(scores))


def bwt(scores: Scores) -> float:
    """BWT, backward transfer: the mean change in earlier tasks since each was learnt."""
    _check(scores, least=2)
    return fmean(scores[-1][k] - scores[k][k] for k in range(len(scores) - 1))


def fwt(scores: Scores, alone: Sequence[float]) -> float:
    """FWT, forward transfer: the mean gain of each task, just learnt, over training it ``alone``.

    This is the definition of the language benchmarks, and not the zero-shot one.
    """
    _check(scores, per_task=alone)
    return fmean(row[-1] - single for row, single in zip(scores, alone, strict=True))
