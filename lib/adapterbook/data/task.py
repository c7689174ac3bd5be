"""The one form in which all data reaches training, with its hashes and its files.

Data is hashed by content, so that a hash holds across machines and library versions. Reading a
record imports this module, so it loads ``datasets`` and ``pyarrow`` only where it needs them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format

if TYPE_CHECKING:
    from datasets import Dataset

Kind = Literal[
    "image_classification", "text_classification", "regression", "generation", "image_generation"
]
#: How the name of saved tasks begins. Their fingerprint follows.
PREPARED = "prepared/"
_REMEDY = "Prepare the data again."


@dataclass(frozen=True)
class Task:
    """One task. A data set is a list of these: one, or several to be learnt in turn.

    Splits have these columns:

    * image classification: ``image``, ``label`` (an index into ``labels``);
    * text classification: ``text``, perhaps ``text_pair``, ``label``;
    * regression: ``text``, perhaps ``text_pair``, ``label`` (a float);
    * generation: ``text``, ``answer``, perhaps ``instruction`` and ``references``, and
      for word problems ``group``, the set that a row comes from;
    * image generation: ``image``, ``text`` (its prompt).

    In a sequence, ``labels`` names every class seen so far, so each task's list extends the one
    before it. A task either adds classes and uses only those, or adds none.
    """

    name: str
    kind: Kind
    metric: str
    train: Dataset
    validation: Dataset
    test: Dataset | None  # None for a tuning run, which must not see it
    labels: tuple[str, ...] = ()
    leaked: int = 0  # test rows left out because the training data holds them too
    solved: Dataset | None = None  # rows with worked answers, for a loss; closed like ``test``


def short_hash(value: object) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def image_bytes(cell: dict[str, Any]) -> bytes:
    """Return the encoded image in an undecoded cell, which holds either it or its path."""
    return cell["bytes"] or Path(cell["path"]).read_bytes()


def cells(rows: Dataset, column: str) -> Iterator[Any]:
    """Yield a column's values, with an image's hash in place of the image."""
    for batch in rows.select_columns(column).with_format("arrow").iter(1000):
        for cell in batch[column].to_pylist():
            yield hashlib.sha256(image_bytes(cell)).hexdigest() if column == "image" else cell


def digest(rows: Dataset) -> str:
    """Hash every row of a split, in order."""
    state = hashlib.sha256()
    for column in sorted(rows.column_names):
        state.update(column.encode())
        for cell in cells(rows, column):
            state.update(json.dumps(cell).encode() + b"\n")
    return state.hexdigest()[:16]


def describe(tasks: list[Task]) -> dict[str, Any]:
    """Say which data a run saw.

    ``fingerprint`` covers every row that was read. ``split_hash`` leaves the test rows out, so a
    tuning run and a final run under one protocol share it.
    """
    seen = [[task.labels, digest(task.train), digest(task.validation)] for task in tasks]
    tests = [task.test for task in tasks if task.test is not None]
    solved = [task.solved for task in tasks if task.solved is not None]
    rows = {
        "train": sum(len(task.train) for task in tasks),
        "validation": sum(len(task.validation) for task in tasks),
    }
    if tests:
        rows |= {"test": sum(map(len, tests)), "leaked": sum(task.leaked for task in tasks)}
    return {
        "fingerprint": short_hash([seen, [digest(rows) for rows in tests + solved]]),
        "split_hash": short_hash(seen),
        "task_order": [task.name for task in tasks],
        "rows": rows,
    }


def save_tasks(tasks: list[Task], folder: Path) -> str:
    """Write ``tasks`` to ``folder``, and return the name by which a run asks for them."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for index, task in enumerate(tasks):
        splits = {"train": task.train, "validation": task.validation, "test": task.test}
        digests = {}
        for split, rows in splits.items():
            if rows is not None:
                digests[split] = digest(rows)
                _write(rows, folder / f"{index}-{split}.parquet")
        about = {"name": task.name, "kind": task.kind, "metric": task.metric}
        entries.append({**about, "labels": list(task.labels), "splits": digests})
    draft = folder / "task.json.tmp"
    draft.write_text(json.dumps({"format": FORMAT, "tasks": entries}, indent=1), encoding="utf-8")
    draft.replace(folder / "task.json")
    return PREPARED + short_hash(entries)


def load_tasks(name: str, folder: Path, *, test: bool) -> list[Task]:
    """Read what :func:`save_tasks` wrote, checking it against the fingerprint in ``name``.

    Args:
        name: What :func:`save_tasks` returned.
        folder: Where the files lie now.
        test: Whether to open the test split.
    """
    tasks = []
    for index, entry in enumerate(_entries(name, folder / "task.json")):
        rows = {}
        for split, expected in entry["splits"].items():
            if test or split != "test":
                path = folder / f"{index}-{split}.parquet"
                rows[split] = read_split(path, _REMEDY)
                if digest(rows[split]) != expected:
                    raise InputError(f"{path} has changed since it was prepared. {_REMEDY}")
        about = entry["name"], entry["kind"], entry["metric"]
        splits = rows["train"], rows["validation"], rows.get("test")
        tasks.append(Task(*about, *splits, labels=tuple(entry["labels"])))
    return tasks


def _entries(name: str, path: Path) -> list[dict[str, Any]]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        check_format(stored["format"], path)
        entries = stored["tasks"]
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}, which describes {name}. {_REMEDY}") from error
    if PREPARED + short_hash(entries) != name:
        raise InputError(f"{path.parent} holds other data than {name}. {_REMEDY}")
    return entries


def _write(rows: Dataset, path: Path) -> None:
    """Write a split with its images inside, so that the folder can be moved."""
    import pyarrow.parquet as pq
    from datasets.table import embed_table_storage

    draft, schema = path.with_suffix(".tmp"), rows.features.arrow_schema
    with pq.ParquetWriter(draft, schema) as writer:
        for batch in rows.with_format("arrow").iter(1000):
            table = batch.cast(schema)
            writer.write_table(embed_table_storage(table) if "image" in schema.names else table)
    draft.replace(path)


def read_split(path: Path, remedy: str) -> Dataset:
    """Read a Parquet file into memory, or say that it is damaged and what to do."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets import Dataset

    try:
        return Dataset(pq.read_table(path), fingerprint=short_hash(str(path)))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged. {remedy}") from error
