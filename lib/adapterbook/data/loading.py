"""Data sets by name."""

import re
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
from datasets import Dataset, concatenate_datasets

from adapterbook.data import builtin, cutting, scoring
from adapterbook.data.fetching import class_folders, task_rows
from adapterbook.data.sources import (
    ALIASES,
    BESIDE_NOTEBOOKS,
    ORDERS,
    SOURCES,
    SUITES,
    VARIABLE,
    Source,
    Suite,
    local_folder,
    members,
)
from adapterbook.data.task import PREPARED, Kind, Task, cells, load_tasks
from adapterbook.errors import InputError, unknown

_BUILTIN: dict[str, Callable[[], Dataset]] = {
    "digits": builtin.digits,
    "generated/images": builtin.images,
    "generated/pairs": builtin.pairs,
    "generated/texts": builtin.texts,
}
_SUMS, _VIEWS = "generated/sums", "digits/views"
_MAX_VALIDATION = 2000
_MOST_HELD = 500  # rows of a suite's training set, for each split that is held out


def load(
    name: str,
    *,
    test: bool = False,
    folder: str | None = None,
    whole: bool = False,
    classes: int | None = None,
    shots: int | None = None,
    max_train: int | None = None,
    max_eval: int | None = None,
    max_validation: int | None = None,
    eval_shots: int | None = None,
    tasks: int = 1,
    first_tasks: int | None = None,
    split_seed: int = 0,
    order_seed: int = 0,
    draw: int | None = None,
    keep_order: bool = False,
) -> list[Task]:
    """Load a data set as one task, or as several to be learnt in turn.

    A fifth of the training rows, at most 2,000, are held out for validation. Test rows whose input
    also occurs in the training source are left out and counted.

    Args:
        name: A built-in set, one in :mod:`adapterbook.data.sources`, a folder of class folders
            under ``ADAPTERBOOK_DATA``, or what :func:`adapterbook.data.task.save_tasks` returned.
            Names of tasks that are answered in text may be joined by ``+``.
        test: Whether to open the test split. Nothing else depends on this.
        folder: Where prepared data lies.
        whole: Read every row of a named set, unchecked, in place of the book's sample of it.
        classes: How many classes to keep.
        shots: Training rows for each class.
        max_train: The most training rows in a task.
        max_eval: The most validation rows in a task, and the most rows of each test set.
        max_validation: The most validation rows, in place of ``max_eval``.
        eval_shots: The most validation rows of each class, and the most test rows. With it, these
            and ``shots`` are the same rows whatever ``tasks`` is.
        tasks: How many tasks to cut the classes into.
        first_tasks: How many tasks of a sequence to keep.
        split_seed: Decides the validation rows and every sample.
        order_seed: Decides the order of the classes.
        draw: Draws the training rows and the order of a sequence, and moves no validation or test
            row. A published order, prepared tasks and the views of the digits keep their order.
        keep_order: Let ``draw`` leave any order as it is.
    """
    order = None if keep_order or name in ORDERS else draw
    if name.startswith(PREPARED):
        if folder is None:
            raise InputError(f"Say in which folder {name} was prepared.")
        found = load_tasks(name, Path(folder), test=test)
    elif name == _SUMS:
        found = [_sums(index, test, split_seed) for index in cutting.shuffled(range(tasks), order)]
        tasks = 1
    elif name == _VIEWS:
        if tasks > len(builtin.VIEWS):
            raise InputError(f"{name} has {len(builtin.VIEWS)} views, one a task. Lower tasks.")
        found = [_view(index, test, split_seed) for index in range(tasks)[:first_tasks]]
        tasks = 1
    else:
        names = [name] if "+" in name and local_folder(name) else members(name)
        names = cutting.shuffled(names, order)
        found = [_named(each, test, split_seed, whole) for each in names[:first_tasks]]
        if len(names) > 1 and {task.kind for task in found} != {"generation"}:
            raise InputError(
                f"Only tasks whose answers are text can be joined by +, unlike {name}."
            )
    if (classes or tasks > 1) and len(found) > 1:
        raise InputError(f"{name} is a sequence already. Shorten it with first_tasks.")
    if draw is not None:
        # The scored rows of all tasks are chosen before the classes are dealt out.
        if classes or tasks > 1:
            found = cutting.by_class(found[0], classes, 1, order_seed)
        most, held = (count and count * tasks for count in (max_eval, max_validation))
        found = [cutting.sample(t, None, None, most, split_seed, eval_shots, held) for t in found]
        if tasks > 1:
            found = cutting.by_class(found[0], None, tasks, order)
        return [cutting.sample(task, shots, max_train, None, draw) for task in found[:first_tasks]]
    if eval_shots:
        found = [cutting.sample(t, shots, None, None, split_seed, eval_shots) for t in found]
    if classes or tasks > 1:
        found = cutting.by_class(found[0], classes, tasks, order_seed)
    return [
        cutting.sample(task, shots, max_train, max_eval, split_seed, max_validation=max_validation)
        for task in found[:first_tasks]
    ]


def _named(name: str, test: bool, seed: int, whole: bool) -> Task:
    if name in SOURCES:
        return _benchmark(name, SOURCES[name], test, seed, whole)
    if re.fullmatch(rf"{_SUMS}/\d+", name):
        return replace(_sums(int(name.rpartition("/")[2]), test, seed), name=name)
    if name in SUITES:
        return _suite(name, test, seed, whole)
    for module, pattern in BESIDE_NOTEBOOKS.items():
        if re.fullmatch(pattern, name):
            return import_module(module).load(name, test, seed, whole)
    if name in _BUILTIN:
        labels = tuple(map(str, range(builtin.CLASSES)))
        return _unsplit(name, _BUILTIN[name](), labels, test, seed)
    if folder := local_folder(name):
        return _image_folder(name, folder, test, seed)
    known = [*_BUILTIN, _SUMS, _VIEWS, *ORDERS, *SOURCES, *ALIASES, *SUITES]
    error = unknown("data set", name, known)
    raise InputError(f"{error} Or set {VARIABLE} to a folder that holds {name}/CLASS/IMAGE.")


def _image_folder(name: str, folder: Path, test: bool, seed: int) -> Task:
    has_train = (folder / "train").is_dir()
    rows, labels = class_folders(folder / "train" if has_train else folder)
    if not (has_train and (folder / "test").is_dir()):
        return _unsplit(name, rows, labels, test, seed)
    held = class_folders(folder / "test", labels)[0] if test else None
    return _task(name, "image_classification", "accuracy", rows, held, labels, seed)


def _sums(index: int, test: bool, seed: int) -> Task:
    return _unsplit(f"sum plus {index}", builtin.sums(index), (), test, seed)


def _view(index: int, test: bool, seed: int) -> Task:
    seen = builtin.VIEWS[: index + 1]
    labels = tuple(f"{view} {digit}" for view in seen for digit in range(builtin.CLASSES))
    return _unsplit(seen[-1], builtin.digits(index), labels, test, seed)


def _unsplit(name: str, rows: Dataset, labels: tuple[str, ...], test: bool, seed: int) -> Task:
    """Cut a test split where the source has none. No seed moves it, so none can tune on it."""
    train, held = cutting.hold_out(rows, len(rows) // 5, bool(labels), seed=0)
    kind: Kind = "generation"
    if labels:
        kind = "image_classification" if "image" in rows.column_names else "text_classification"
    metric = "accuracy" if labels else "exact_match"
    return _task(name, kind, metric, train, held if test else None, labels, seed)


def _task(
    name: str,
    kind: Kind,
    metric: str,
    rows: Dataset,
    test: Dataset | None,
    labels: tuple[str, ...],
    seed: int,
) -> Task:
    count = min(len(rows) // 5, _MAX_VALIDATION)
    train, validation = cutting.hold_out(rows, count, bool(labels), seed)
    if test is None:
        return Task(name, kind, metric, train, validation, None, labels)
    clean = cutting.unseen(test, rows)
    return Task(name, kind, metric, train, validation, clean, labels, len(test) - len(clean))


def _benchmark(name: str, source: Source, test: bool, seed: int, whole: bool) -> Task:
    if test and not source.test:
        raise InputError(f"{name} has no test split. Score it on validation data.")
    if not test and not source.train:
        raise InputError(f"{name} is a test set, with no rows to train or tune on.")
    train = task_rows(name, source, source.train, whole) if source.train else None
    held = task_rows(name, source, source.test, whole) if test and source.test else None
    if train is None:
        assert held is not None
        train = held.select([])
    labels: tuple[str, ...] = ()
    if source.kind.endswith("classification"):
        names = getattr(train.features["label"], "names", None)
        labels = tuple(names or map(str, range(cutting.label_array(train).max() + 1)))
    return _task(name, source.kind, source.metric, train, held, labels[: source.classes], seed)


def _problems(suite: Suite, name: str, split: str, whole: bool) -> Dataset:
    if name in SOURCES:
        rows = task_rows(name, SOURCES[name], split, whole)
    else:
        rows = builtin.problems(name, split)
    if name in suite.chains:
        rows = _as_chains(rows)
    if not suite.instruction:
        return rows
    return rows.add_column("instruction", [suite.instruction] * len(rows), new_fingerprint="told")


def _as_chains(rows: Dataset) -> Dataset:
    """Keep only the calculator's steps of each solution, and only the rows that they solve."""
    chains = list(map(scoring.chain, cells(rows, "answer")))
    rows = Dataset.from_dict(rows.to_dict() | {"answer": chains})
    return cutting.take(rows, np.flatnonzero([bool(chain) for chain in chains]))


def _training_set(suite: Suite, whole: bool) -> Dataset:
    return concatenate_datasets([_problems(suite, each, "train", whole) for each in suite.train])


def questions(name: str, whole: bool = False) -> tuple[Dataset, Dataset]:
    """Return a suite's whole training set, and all its test questions, leaked or not."""
    suite = SUITES[name]
    tests = [_problems(suite, each, "test", whole) for each in suite.tests]
    return _training_set(suite, whole), concatenate_datasets(tests)


def _suite(name: str, test: bool, seed: int, whole: bool) -> Task:
    """Load a suite. A tenth of the training set, at most 500 rows, is kept back as ``solved``.

    The usual training sets hold most of some test sets. Such questions are left out of the test.
    """
    suite = SUITES[name]
    if test:
        source, asked = questions(name, whole)
    else:
        source, asked = _training_set(suite, whole), None
    count = min(len(source) // 10, _MOST_HELD)
    rest, solved = cutting.hold_out(source, count, False, seed=0)  # no seed moves it
    train, validation = cutting.hold_out(rest, count, False, seed)
    validation, solved = cutting.unleaked(validation, train), cutting.unleaked(solved, rest)
    if asked is None:
        return Task(name, "generation", suite.metric, train, validation, None)
    clean = cutting.unleaked(asked, source)
    left_out = len(asked) - len(clean)
    return Task(name, "generation", suite.metric, train, validation, clean, (), left_out, solved)
