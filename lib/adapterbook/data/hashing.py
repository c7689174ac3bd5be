"""Hashes of data by content, so that they hold across machines and library versions."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset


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
