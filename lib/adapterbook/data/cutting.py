"""Seeded cuts of data: held-out rows, samples and sequences of classes.

NumPy's legacy generator is used throughout, because its stream is fixed across releases.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.random import RandomState

from adapterbook.data.task import Task, cells
from adapterbook.errors import InputError

Item = TypeVar("Item")
_INPUTS = ("image", "text", "text_pair")
# 3.5 and 3+5 stay apart from 35, but 3,500 is 3500.
_IGNORED = re.compile(r"(?<!\d)[\W_]|[\W_](?!\d)|,(?=\d{3}(?!\d))")
#: Two questions with the same numbers are one if they share this much of their words.
_ALIKE = 0.7


def identities(rows: Dataset) -> list[tuple[str, ...]]:
    """Key each row by its input, ignoring case, spaces and punctuation outside numbers."""
    columns = [cells(rows, name) for name in _INPUTS if name in rows.column_names]
    return [
        tuple(_IGNORED.sub("", "".join(cell.casefold().split())) for cell in row)
        for row in zip(*columns, strict=True)
    ]


def label_array(rows: Dataset) -> np.ndarray:
    """Return the ``label`` column."""
    return np.array(list(cells(rows, "label")))


def take(rows: Dataset, indices: np.ndarray) -> Dataset:
    """Keep some rows, in their present order."""
    return rows.select(np.sort(indices), keep_in_memory=True, new_fingerprint="taken")


def shuffled(items: Sequence[Item], seed: int | None) -> list[Item]:
    """Put items in the order that a seed draws. With no seed, they keep theirs."""
    if seed is None:
        return list(items)
    return [items[at] for at in RandomState(seed).permutation(len(items))]


def _ranks(strata: np.ndarray, seed: int) -> np.ndarray:
    """Give each row its place in a shuffle of its own stratum."""
    order = np.lexsort((RandomState(seed).permutation(len(strata)), strata))
    ranks = np.empty(len(strata), dtype=int)
    ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return ranks


def _spread(strata: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle rows so that every prefix holds the strata in proportion."""
    _, which, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    place = (_ranks(strata, seed) + 0.5) / sizes[which]
    return np.lexsort((RandomState(seed).permutation(len(strata)), place))


def _strata(rows: Dataset, classes: bool) -> np.ndarray:
    return label_array(rows) if classes else np.zeros(len(rows), dtype=int)


def hold_out(rows: Dataset, count: int, classes: bool, seed: int) -> tuple[Dataset, Dataset]:
    """Split off about ``count`` rows, by class. Rows with the same input stay on one side."""
    firsts: dict[tuple[str, ...], int] = {}
    group = np.array([firsts.setdefault(key, at) for at, key in enumerate(identities(rows))])
    leaders = np.unique(group).astype(int)
    wanted = round(count * len(leaders) / max(len(rows), 1))
    held = np.isin(group, leaders[_spread(_strata(rows, classes)[leaders], seed)[:wanted]])
    return take(rows, np.flatnonzero(~held)), take(rows, np.flatnonzero(held))


def among(rows: Dataset, others: Dataset) -> np.ndarray:
    """Say of each row whether its input occurs in ``others``."""
    known = set(identities(others))
    return np.array([key in known for key in identities(rows)], dtype=bool)


def unseen(rows: Dataset, seen: Dataset) -> Dataset:
    """Leave out the rows whose input occurs in ``seen``."""
    return take(rows, np.flatnonzero(~among(rows, seen)))


def _parts(text: str) -> tuple[tuple[float, ...], set[str]]:
    numbers = re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""), re.ASCII)
    return tuple(map(float, numbers)), set(re.findall(r"[^\W\d]+", text.casefold()))


def leaked(rows: Dataset, train: Dataset) -> np.ndarray:
    """Say of each question whether ``train`` holds it, word for word or nearly."""
    known: dict[tuple[float, ...], list[set[str]]] = {}
    for numbers, words in map(_parts, cells(train, "text")):
        known.setdefault(numbers, []).append(words)
    reworded = [
        any(len(words & twin) >= _ALIKE * len(words | twin) for twin in known.get(numbers, ()))
        for numbers, words in map(_parts, cells(rows, "text"))
    ]
    return among(rows, train) | np.array(reworded, dtype=bool)


def unleaked(rows: Dataset, train: Dataset) -> Dataset:
    """Leave out the questions that ``train`` holds."""
    return take(rows, np.flatnonzero(~leaked(rows, train)))


def of_each_set(rows: Dataset, count: int | None, seed: int) -> Dataset:
    """Keep at most ``count`` rows of each ``group``."""
    groups = np.unique(list(cells(rows, "group")), return_inverse=True)[1]
    return take(rows, np.flatnonzero(_ranks(groups, seed) < (count or len(rows))))


def sample(
    task: Task,
    shots: int | None,
    max_train: int | None,
    max_eval: int | None,
    seed: int,
    eval_shots: int | None = None,
    max_validation: int | None = None,
) -> Task:
    """Thin a task's splits, keeping its classes in proportion."""

    def at_most(rows: Dataset, count: int | None) -> Dataset:
        if count is None or count >= len(rows):
            return rows
        return take(rows, _spread(_strata(rows, bool(task.labels)), seed)[:count])

    def scored(rows: Dataset, count: int | None) -> Dataset:
        if "group" in rows.column_names:
            return of_each_set(rows, count, seed)
        if eval_shots is not None:
            rows = take(rows, np.flatnonzero(_ranks(label_array(rows), seed) < eval_shots))
        return at_most(rows, count)

    if (shots or eval_shots) and not task.labels:
        instead = "max_train in place of shots" if shots else "max_eval in place of eval_shots"
        raise InputError(f"{task.name} has no classes, so use {instead}.")
    train = task.train
    if shots is not None:
        labels = label_array(train)
        present, sizes = np.unique(labels, return_counts=True)
        if sizes.min() < shots:
            raise InputError(
                f"Class {task.labels[present[sizes.argmin()]]!r} of {task.name} has "
                f"{sizes.min()} training rows, fewer than shots={shots}. Lower shots."
            )
        train = take(train, np.flatnonzero(_ranks(labels, seed) < shots))
    return replace(
        task,
        train=at_most(train, max_train),
        validation=scored(task.validation, max_validation or max_eval),
        test=None if task.test is None else scored(task.test, max_eval),
        solved=None if task.solved is None else scored(task.solved, max_validation or max_eval),
    )


def by_class(task: Task, classes: int | None, tasks: int, seed: int | None) -> list[Task]:
    """Shuffle the classes as SD-LoRA's authors do, and cut the first few into tasks."""
    if not task.labels:
        raise InputError(f"{task.name} has no classes to cut. Leave out classes and tasks.")
    total = len(task.labels)
    classes = classes or total
    if not 2 * tasks <= classes <= total:
        raise InputError(
            f"Cannot cut {classes} classes into {tasks} task(s): {task.name} has {total} classes, "
            "and each task needs at least two."
        )
    order = shuffled(range(total), seed)
    names = tuple(task.labels[index] for index in order)

    def part(rows: Dataset, chunk: np.ndarray) -> Dataset:
        labels = np.argsort(order)[label_array(rows).astype(int)]
        table = rows.remove_columns("label").with_format("arrow")[:]
        table = table.append_column("label", pa.array(labels))
        renamed = Dataset(table, fingerprint="renamed")
        return take(renamed, np.flatnonzero(np.isin(labels, chunk)))

    return [
        replace(
            task,
            name=f"classes {chunk[0]}-{chunk[-1]}" if tasks > 1 else task.name,
            train=part(task.train, chunk),
            validation=part(task.validation, chunk),
            test=None if task.test is None else part(task.test, chunk),
            labels=names[: chunk[-1] + 1],
            leaked=task.leaked if chunk[0] == 0 else 0,
        )
        for chunk in np.array_split(np.arange(classes), tasks)
    ]
