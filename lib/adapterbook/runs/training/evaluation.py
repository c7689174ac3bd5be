"""Scores a learner on the tasks that it has seen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy

from adapterbook.data import scoring
from adapterbook.data.cutting import identities, of_each_set
from adapterbook.data.task import Task, short_hash
from adapterbook.methods.bridge import adapted_modules
from adapterbook.runs.record import Marks
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.learner import Learner, finite


@dataclass(frozen=True)
class Exam:
    """One split of one task, ready to be scored."""

    metric: str
    examples: Examples
    gold: list[Any]
    task: Task
    rows: Dataset
    #: The answers of the training rows, where the floor is to be fitted on those.
    train: list[Any]

    @classmethod
    def of(cls, learner: Learner, task: Task, split: str) -> "Exam":
        """Encode a split."""
        rows, most = getattr(task, split), learner.spec.data.max_replies
        if most and split == "validation" and task.metric in scoring.READERS:
            rows = of_each_set(rows, most, learner.spec.data.split_seed)
        train = scoring.gold(task.train) if learner.spec.protocol == 2 else []
        return cls(task.metric, learner.encode(rows), scoring.gold(rows), task, rows, train)


@contextmanager
def merged(model: Any) -> Iterator[None]:
    """Merge the adapters for a while. Unmerging rounds, so the weights are restored from a copy."""
    layers = [layer.get_base_layer() for layer in adapted_modules(model).values()]
    kept = [(p, p.detach().to("cpu", copy=True)) for layer in layers for p in layer.parameters()]
    model.merge_adapter()
    try:
        yield
    finally:
        model.unmerge_adapter()
        for weight, before in kept:
            weight.data.copy_(before)


@contextmanager
def fastest(learner: Learner, *, rounding: bool = False) -> Iterator[None]:
    """Merge where that is possible. In bf16 it rounds the update away, so it needs ``rounding``."""
    if learner.method.mergeable and (rounding or learner.spec.precision == "fp32"):
        with merged(learner.model):
            yield
    else:
        yield


def answer(
    learner: Learner,
    exams: Sequence[Exam],
    setting: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> list[list[Any]]:
    """Return the answers to each task, which are given within ``setting(its index)``."""
    answers = []
    for index, exam in enumerate(exams):
        with setting(index):
            answers.append(learner.predict(exam.examples))
    return answers


def evaluate(
    learner: Learner,
    exams: Sequence[Exam],
    setting: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> tuple[list[float], float]:
    """Return the score of :func:`answer` on each task, and over all of them.

    Classification pools the tasks' rows, since they share one head. Otherwise tasks count equally.
    """
    return mark(learner, exams, answer(learner, exams, setting))


def mark(
    learner: Learner, exams: Sequence[Exam], answers: Sequence[list[Any]]
) -> tuple[list[float], float]:
    """Return what :func:`evaluate` does, for answers that have been given already."""
    each = [scoring.score(e.metric, a, e.gold) for e, a in zip(exams, answers, strict=True)]
    if not learner.problem.labels:
        return each, fmean(each)
    pooled = [one for task in answers for one in task]
    return each, scoring.score(exams[0].metric, pooled, _pooled(exams))


def floor(learner: Learner, exams: Sequence[Exam]) -> float:
    """Return what :func:`evaluate` gives over all tasks for the best constant answers."""
    if learner.problem.labels:
        train = [label for exam in exams for label in exam.train]
        return scoring.floor(exams[0].metric, _pooled(exams), train)
    return fmean(scoring.floor(exam.metric, exam.gold, exam.train) for exam in exams)


def loss(learner: Learner, exams: Sequence[Exam]) -> float:
    """Return the loss over all tasks. Unlike in training, the classes of every task compete."""
    if learner.problem.labels:
        logits = finite(torch.cat([learner.logits(exam.examples) for exam in exams]))
        return cross_entropy(logits, torch.tensor(_pooled(exams))).item()
    if learner.kind == "image_generation":  # its answers are losses, under noise that is fixed
        return fmean(fmean(learner.predict(exam.examples)) for exam in exams)
    return fmean(learner.mean_loss(exam.examples) for exam in exams)


def marks(learner: Learner, exams: Sequence[Exam], answers: Sequence[list[Any]]) -> Marks:
    """Score each example. They are sorted by content, since a seed may have reordered the tasks."""
    if learner.problem.labels:
        pooled = [one for task in answers for one in task]
        scores = scoring.each_score(exams[0].metric, pooled, _pooled(exams))
    else:
        pairs = zip(exams, answers, strict=True)
        scores = [score for e, a in pairs for score in scoring.each_score(e.metric, a, e.gold)]
    names = []
    for exam in exams:
        for inputs, gold in zip(identities(exam.rows), exam.gold, strict=True):
            if learner.problem.labels:
                names.append(("", inputs, learner.problem.labels[gold]))
            else:
                names.append((exam.task.name + getattr(gold, "group", ""), inputs, str(gold)))
    parts: dict[str, list[float]] = {}
    for at in sorted(range(len(names)), key=names.__getitem__):
        parts.setdefault(names[at][0], []).append(scores[at])
    return Marks.of(short_hash(sorted(names)), list(parts.values()))


def answer_losses(learner: Any, rows: Dataset) -> tuple[float, Marks]:
    """Return the loss for each answer token, and marks for the rows whose mean it is."""
    examples = learner.encode(rows)
    parts = learner.row_losses(examples) / examples.targets().mean()
    return parts.mean().item(), Marks.of(short_hash(identities(rows)), [parts.tolist()])


def _pooled(exams: Sequence[Exam]) -> list[Any]:
    return [label for exam in exams for label in exam.gold]
