"""The rows that the book uses of each data set, and how they are picked from any copy of it.

``rows/NAME.json`` holds a short hash of each row, in order, and names the public files that hold
those rows. It holds no data.
"""

import base64
import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from adapterbook.data.task import short_hash
from adapterbook.errors import OtherRowsError
from adapterbook.formats import check_format

FOLDER = Path(__file__).with_name("rows")
#: A row's values, in the order of its set's columns. An image is the bytes of its file.
Row = tuple[Any, ...]
JPEG = b"\xff\xd8"


@dataclass(frozen=True)
class Sample:
    """What ``rows/NAME.json`` says of a data set."""

    name: str
    columns: list[str]
    #: For each split: its public ``files``, and what :func:`describe` says of its rows.
    splits: dict[str, dict[str, Any]]
    #: Which of ``copies.READERS`` reads the files. None, if no public file holds the rows.
    reader: str | None = None
    labels: Sequence[str] = ()
    #: Whether the book uses every row of the set.
    complete: bool = False
    #: Whether images are stored again as BMP, so that no fingerprint depends on an encoder.
    uncompressed: bool = False

    def is_exactly(self, split: str, rows: list[Row]) -> bool:
        """Say whether these are the book's rows, byte for byte. No image is decoded."""
        expected = self.splits[split]
        return len(rows) == expected["count"] and _column_hashes(rows) == expected["columns"]

    def pick(self, split: str, parts: Iterable[list[Row]], place: str) -> list[Row]:
        """Return a split's rows in the book's order, reading no more ``parts`` than that needs."""
        wanted = " ".join(self.splits[split]["rows"]).split()
        found: dict[str, Row] = {}
        first = None
        for rows in parts:
            if self.is_exactly(split, rows):
                return rows
            first = rows if first is None else first
            found = {row_hash(row): row for row in rows} | found
            if found.keys() >= set(wanted):
                return [found[key] for key in wanted]
        missing = [at for at, key in enumerate(wanted) if key not in found]
        problem = (
            f"{place} lacks {len(missing):,} of the {len(wanted):,} {split} rows that the book "
            f"uses of {self.name}, first its row {missing[0]} (counted from 0)."
        )
        if first and len(first) == len(wanted):
            hashes = zip(_column_hashes(first), self.splits[split]["columns"], strict=True)
            changed = [self.columns[at] for at, (now, was) in enumerate(hashes) if now != was]
            problem += f" The columns that differ: {', '.join(changed)}."
        raise OtherRowsError(problem)


def find(name: str) -> Sample | None:
    """Return the list of a set's rows, if the book has one."""
    path = FOLDER / f"{name}.json"
    return _read(name, path) if path.is_file() else None


def is_private(name: str) -> bool:
    """Say whether no public file holds the book's rows of a set, or of the set that it is from."""
    sample = find(name) or find(name.partition("/")[0])
    return bool(sample and not sample.reader)


@cache
def _read(name: str, path: Path) -> Sample:
    stored = json.loads(path.read_bytes())
    check_format(stored.pop("format"), path)
    return Sample(name, **stored)


def describe(rows: list[Row]) -> dict[str, Any]:
    """Return what a list stores of one split."""
    hashes = [row_hash(row) for row in rows]
    lines = [" ".join(hashes[at : at + 100]) for at in range(0, len(hashes), 100)]
    return {"count": len(rows), "columns": _column_hashes(rows), "rows": lines}


def row_hash(row: Row) -> str:
    """Hash a row's decoded content to 48 bits."""
    content = json.dumps([_decoded(value) for value in row]).encode()
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()[:6]).decode()


def _decoded(value: Any) -> Any:
    if isinstance(value, float):  # Parquet files hold scores in single precision
        return float(np.float32(value))
    if not isinstance(value, bytes):
        return value
    if value.startswith(JPEG):  # decoders of JPEG may round differently
        return _stored(value)
    try:
        image = Image.open(io.BytesIO(value)).convert("RGB")
    except (OSError, ValueError, SyntaxError):  # a damaged picture matches no row
        return None
    return [image.size, _stored(image.tobytes())]


def _stored(value: Any) -> Any:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else _decoded(value)


def _column_hashes(rows: list[Row]) -> list[str]:
    return [short_hash([_stored(value) for value in column]) for column in zip(*rows, strict=True)]
