"""Rows as they were read, each with the place it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adapterbook.data.user.options import within
from adapterbook.errors import InputError

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass
class Table:
    """Columns of raw cells, with a log of how they were read.

    Attributes:
        source: The name of the data, for messages.
        origins: For each row, its file and the word for a row there, such as ``a.csv, row``.
        numbers: For each row, its number in that file; ``None`` if the file is the row.
        splits: For each row, the split that the user gave it, if any.
        classes: Columns that the source declares to hold classes.
        read: Facts about the format, such as the encoding.
        notes: Decisions that the user should know of.
        left_out: For each reason, a count and the first few places.
    """

    source: str
    columns: dict[str, list[Any]] = field(default_factory=dict)
    origins: list[str] = field(default_factory=list)
    numbers: list[int | None] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)
    read: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.origins)

    def add(
        self,
        columns: dict[str, list[Any]],
        origin: str,
        numbers: Sequence[int | None],
        split: str | None = None,
    ) -> None:
        """Append rows. Columns are matched by name, whatever its case and stray spaces."""
        before = len(self)
        within("rows", before + len(numbers), self.source)
        known = {name.casefold(): name for name in self.columns}
        for raw, cells in columns.items():
            name = " ".join(raw.split())
            name = known.setdefault(name.casefold(), name)
            if name not in self.columns:
                self.columns[name] = [None] * before
            column = self.columns[name]
            if len(column) == before:
                column.extend(cells)
                continue
            for row, cell in enumerate(cells):  # records that spell one key in two ways
                if column[before + row] is None:
                    column[before + row] = cell
                elif cell is not None:
                    raise InputError(f"{origin} {numbers[row]} has {name!r} twice. Rename one.")
        within("columns", len(self.columns), self.source)
        self.origins += [origin] * len(numbers)
        self.numbers += numbers
        self.splits += [split] * len(numbers)
        for column in self.columns.values():
            column.extend([None] * (len(self) - len(column)))

    def where(self, row: int) -> str:
        """Name a row as the user would find it."""
        number = self.numbers[row]
        return self.origins[row] if number is None else f"{self.origins[row]} {number}"

    def leave_out(self, reason: str, where: str) -> None:
        """Count a row or a file that will not be used."""
        entry = self.left_out.setdefault(reason, {"count": 0, "first": []})
        entry["count"] += 1
        if len(entry["first"]) < 5:
            entry["first"].append(where)
