"""A user's own data: from a file, a folder or a hub data set to tasks."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from adapterbook.data.task import Task
from adapterbook.data.user.examples import Examples, Part, clean, cut
from adapterbook.data.user.infer import infer
from adapterbook.data.user.names import SPLITS
from adapterbook.data.user.sources import read_source
from adapterbook.data.user.table import LIMITS, Options

__all__ = ["LIMITS", "Options", "inspect", "load"]


def inspect(source: str | Path, options: Options | None = None) -> dict[str, Any]:
    """Say how a file, a folder or a hub data set is read, in a summary that JSON can hold.

    Raises:
        InputError: Wherever ``load`` would: the data is faulty, ambiguous or past ``LIMITS``.
    """
    return _read(source, options or Options())[2]


def load(
    source: str | Path,
    options: Options | None = None,
    *,
    test: bool = True,
    trained: dict[str, str] | None = None,
) -> tuple[list[Task], dict[str, Any]]:
    """Read data as tasks, and return the summary of ``inspect`` beside them.

    Args:
        source: A file, a folder or a hub data set.
        options: How to read it.
        test: Whether to hold out test rows where the user has given none.
        trained: If the data adds to what a model has learnt, that model's columns by role. Such
            data may have a single class.
    """
    examples, parts, summary = _read(source, options or Options(), test, trained)
    metric = {"regression": "pearson", "generation": "rouge_l"}.get(examples.kind, "accuracy")
    tasks = []
    for part in parts:
        splits = {split: _dataset(examples, part, split) for split in SPLITS}
        if not all(each.rows["test"] for each in parts):
            splits["test"] = None
        tasks.append(Task(part.name, examples.kind, metric, labels=part.labels, **splits))
    return tasks, summary


def _read(
    source: str | Path, options: Options, test: bool = True, trained: dict[str, str] | None = None
) -> tuple[Examples, list[Part], dict[str, Any]]:
    table = read_source(source, options)
    kind, roles = infer(table, trained or {})
    examples = clean(table, kind, roles)
    parts = cut(examples, test, more=bool(trained))

    def counts(rows: Iterable[int]) -> dict[str, int]:
        found = Counter(examples.fields["label"][row] for row in rows if examples.has_classes)
        return {label: found[label] for label in parts[-1].labels if found[label]}

    shown = {role: table.places if role == "image" else at for role, at in examples.fields.items()}
    sequence = [
        {
            "name": part.name,
            "splits": {split: len(rows) for split, rows in part.rows.items()},
            "labels": counts(row for rows in part.rows.values() for row in rows),
        }
        for part in parts
    ]
    summary = {
        "task": kind,
        "columns": roles,
        "rows": len(examples.keys),
        "labels": counts(examples.keys),
        "head": [{role: at[row] for role, at in shown.items()} for row in islice(examples.keys, 5)],
        "splits": {split: sum(len(part.rows[split]) for part in parts) for split in SPLITS},
        "sequence": sequence if len(parts) > 1 else [],
        "duplicates": len(examples.keys) - len(set(examples.keys.values())),
        "left_out": table.left_out,
        "ignored_columns": [name for name in table.columns if name not in roles.values()],
        "read": table.read,
        "notes": table.notes,
    }
    return examples, parts, summary


def _dataset(examples: Examples, part: Part, split: str) -> Any:
    import datasets

    rows = part.rows[split]
    columns = {role: [cells[row] for row in rows] for role, cells in examples.fields.items()}
    features: dict[str, Any] = dict.fromkeys(columns, datasets.Value("string"))
    if examples.has_classes:
        index = {label: number for number, label in enumerate(part.labels)}
        columns["label"] = [index[label] for label in columns["label"]]
    if "label" in columns:
        features["label"] = datasets.Value("int64" if examples.has_classes else "float64")
    if "references" in columns:
        features["references"] = datasets.List(datasets.Value("string"))
    if "image" in columns:
        columns["image"] = [{"bytes": image, "path": None} for image in columns["image"]]
        features["image"] = datasets.Image()
    return datasets.Dataset.from_dict(columns, features=datasets.Features(features))
