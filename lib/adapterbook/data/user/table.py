"""Rows as they were read, each with the place it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterbook.data.user.faults import within
from adapterbook.data.user.options import Options
from adapterbook.errors import InputError


@dataclass
class Table:
    """Columns of raw cells, with a log of how they were read."""

    source: str
    options: Options
    columns: dict[str, list[Any]] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)  # of each row, such as "a.csv, row 2"
    splits: list[str | None] = field(default_factory=list)  # of each row, if the user gave one
    classes: set[str] = field(default_factory=set)  # columns that the source declares as such
    read: dict[str, Any] = field(default_factory=dict)  # facts about the format
    notes: list[str] = field(default_factory=list)  # decisions that the user should know of
    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)
    _spellings: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.places)

    def add(self, cells: Iterable[tuple[str, Any]], place: str, split: str | None) -> None:
        """Append a row. Columns are matched by name, whatever its case and stray spaces."""
        row: dict[str, Any] = {}
        for name, cell in cells:
            if name not in self.columns:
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
        within("rows", len(self.places), self.source)

    def leave_out(self, reason: str, place: object) -> None:
        """Count a row or a file that will not be used, and name the first few."""
        entry = self.left_out.setdefault(reason, {"count": 0, "first": []})
        entry["count"] += 1
        if len(entry["first"]) < 5:
            entry["first"].append(str(place))
