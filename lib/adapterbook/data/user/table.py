"""Rows as they were read, each with the place it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterbook.data.user.options import Options, within
from adapterbook.errors import InputError


@dataclass
class Table:
    """Columns of raw cells, with a log of how they were read.

    Attributes:
        source: The name of the data, for messages.
        places: For each row, where the user finds it, such as ``a.csv, row 2``.
        splits: For each row, the split that the user gave it, if any.
        classes: Columns that the source declares to hold classes.
        read: Facts about the format, such as the encoding.
        notes: Decisions that the user should know of.
        left_out: For each reason, a count and the first few places.
    """

    source: str
    options: Options
    columns: dict[str, list[Any]] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)
    read: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)
    _spellings: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.places)

    def add(self, cells: Iterable[tuple[str, Any]], place: str, split: str | None) -> None:
        """Append a row. Columns are matched by name, whatever its case and stray spaces."""
        row: dict[str, Any] = {}
        for name, cell in cells:
            name = " ".join(name.split())
            name = self._spellings.setdefault(name.casefold(), name)
            if name not in self.columns:
                self.columns[name] = [None] * len(self)
                within("columns", len(self.columns), self.source)
            if cell is not None and row.setdefault(name, cell) is not cell:
                raise InputError(f"{place} has {name!r} twice. Rename one.")
        for name, column in self.columns.items():
            column.append(row.get(name))
        self.places.append(place)
        self.splits.append(split)
        within("rows", len(self), self.source)

    def check_single(self, name: str) -> None:
        """Refuse a column that has several values in a row."""
        for place, cell in zip(self.places, self.columns[name], strict=True):
            if isinstance(cell, list) and len(cell) > 1:
                raise InputError(
                    f"{place} has several values in {name!r}. Labels for tokens, or several for a "
                    "row, are not supported. Keep one, join them into a text or, if each is a "
                    "whole answer, call the column 'answers'."
                )

    def leave_out(self, reason: str, place: object) -> None:
        """Count a row or a file that will not be used."""
        entry = self.left_out.setdefault(reason, {"count": 0, "first": []})
        entry["count"] += 1
        if len(entry["first"]) < 5:
            entry["first"].append(str(place))
