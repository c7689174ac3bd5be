"""Rows as they were read, the options by which they are read, and the limits on their size."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from adapterbook.errors import InputError, unknown

LIMITS = {
    "bytes": 2_000_000_000,
    "rows": 5_000_000,
    "lines": 30_000_000,
    "columns": 2_000,
    "characters in a cell": 1_000_000,
    "classes": 10_000,
    "tasks": 200,
    "images": 200_000,
    "pixels": 150_000_000,
    "bytes of reduced images": 4_000_000_000,
}
_TASKS = ("text_classification", "regression", "image_classification", "generation")


def within(limit: str, size: int, where: str) -> None:
    """Refuse a size that is past the named limit."""
    if size > LIMITS[limit]:
        raise InputError(f"{where} is past the limit of {LIMITS[limit]:,} {limit}. Use less data.")


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Turn a library's failure into a message. Decoders and clients raise many unrelated types."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = re.sub(r" <_io.*?>", "", " ".join(str(error).split()))[:400]
        raise InputError(f"{problem} ({reason}). {remedy}") from error


@dataclass(frozen=True, kw_only=True)
class Options:
    """Overrides. Whatever is left out is inferred. Each field has a flag of the same name.

    Attributes:
        task: ``text_classification``, ``regression``, ``image_classification`` or ``generation``.
        text_column: The input: a text, a prompt or an image.
        pair_column: The second text of a pair.
        label_column: The class, the number or the answer.
        task_column: Makes a sequence, with one task for each of this column's values.
        tasks: Makes a sequence, by dealing the classes into this many tasks.
        header_row: The row that names the columns, counted from 1; 0 if there is none.
        decimal: The decimal mark of numbers written as text, ``.`` or ``,``.
        encoding: The encoding of a text file.
        seed: Decides the splits, and which classes go to which task.
    """

    task: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    task_column: str | None = None
    tasks: int | None = None
    header_row: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.task is not None:
            object.__setattr__(self, "task", self.task.lower().replace("-", "_"))
            if self.task not in _TASKS:
                raise unknown("task", self.task, _TASKS)
        if self.tasks is not None and self.task_column is not None:
            raise InputError("Give either --tasks or --task-column, not both.")
        if self.tasks is not None and not 1 <= self.tasks <= LIMITS["tasks"]:
            raise InputError(f"--tasks must be from 1 to {LIMITS['tasks']}, not {self.tasks}.")
        if (self.header_row or 0) < 0:
            raise InputError(f"--header-row must be 0 or more, not {self.header_row}.")
        if len(named := [c.strip().lower() for c in self.columns if c]) > len(set(named)):
            raise InputError(f"One column is given two roles: {', '.join(named)}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise unknown("encoding", self.encoding, ["utf-8", "utf-16", "cp1252"]) from None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Take the keywords of a call, in which ``None`` stands for one that is left out."""
        if wrong := [name for name in given if name not in cls.__dataclass_fields__]:
            raise unknown("option", wrong[0], cls.__dataclass_fields__)
        # As a notebook's parameter, a column called 2024 arrives as a number.
        known = {name: value for name, value in given.items() if value is not None}
        known.update({name: str(known[name]) for name in known if name.endswith("column")})
        return cls(**known)

    @property
    def columns(self) -> tuple[str | None, ...]:
        """The names given for the text, its pair, the label and the task."""
        return self.text_column, self.pair_column, self.label_column, self.task_column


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
