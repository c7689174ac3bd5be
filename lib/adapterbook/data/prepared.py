"""Tasks saved in a folder under their fingerprint, so that runs can name them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from datasets.table import embed_table_storage

from adapterbook.data.hashing import digest, short_hash
from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format

PREFIX = "prepared/"
_REMEDY = "Prepare the data again."


def save(tasks: list[Task], folder: Path) -> str:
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
    return PREFIX + short_hash(entries)


def load(name: str, folder: Path, *, test: bool) -> list[Task]:
    """Read what :func:`save` wrote, checking it against the fingerprint in ``name``.

    Args:
        name: What :func:`save` returned.
        folder: Where the files lie now.
        test: Whether to open the test split.
    """
    tasks = []
    for index, entry in enumerate(_entries(name, folder / "task.json")):
        rows = {
            split: _read(folder / f"{index}-{split}.parquet", expected)
            for split, expected in entry["splits"].items()
            if test or split != "test"
        }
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
    if PREFIX + short_hash(entries) != name:
        raise InputError(f"{path.parent} holds other data than {name}. {_REMEDY}")
    return entries


def _write(rows: Dataset, path: Path) -> None:
    """Write a split with its images inside, so that the folder can be moved."""
    draft, schema = path.with_suffix(".tmp"), rows.features.arrow_schema
    with pq.ParquetWriter(draft, schema) as writer:
        for batch in rows.with_format("arrow").iter(1000):
            table = batch.cast(schema)
            writer.write_table(embed_table_storage(table) if "image" in schema.names else table)
    draft.replace(path)


def _read(path: Path, expected: str) -> Dataset:
    try:
        rows = Dataset(pq.read_table(path), fingerprint=expected)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged. {_REMEDY}") from error
    if digest(rows) != expected:
        raise InputError(f"{path} has changed since it was prepared. {_REMEDY}")
    return rows
