"""Rows without labels, read one at a time, for a trained model to answer."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from adapterbook.data.sources import walk
from adapterbook.data.task import Kind
from adapterbook.data.user import delimited, names, records, sources
from adapterbook.data.user.examples import inputs_of
from adapterbook.data.user.infer import infer_inputs
from adapterbook.data.user.table import Options, Table, explained
from adapterbook.data.user.values import fold, prepare_image
from adapterbook.errors import InputError

_HEAD = 2_000  # the lines or rows that decide how a file is read
_BLOCK = 2**20  # the bytes that decide its encoding
_NO_SEPARATOR = "\x1f"


class Row(NamedTuple):
    """A row as the user wrote it, its cells by column, and where it stands."""

    record: dict[str, Any]
    cells: dict[str, Any]
    place: str


class Stream:
    """A file or a folder of images. Opening it reads it through once, so a fault shows early.

    Args:
        source: Its path.
        options: How to read it.
        kind: The model's kind of task.
        trained: The names that the model's columns had in training, by role, if they are known.

    Attributes:
        count: How many rows it has.
        names: Their keys or columns, in order.
        roles: The column of each input.
        table: Its first rows, and the notes on how it was read.
    """

    def __init__(
        self, source: str | Path, options: Options, kind: Kind, trained: dict[str, str]
    ) -> None:
        self.path, self.kind = Path(os.path.expanduser(source)), kind
        if not self.path.exists():
            raise sources.missing(self.path)
        given = [*options.columns, *map(trained.get, names.INPUTS)]
        self._known = {fold(name) for name in given if name}
        self.table, self.count = Table(str(source), options), 0
        self.names: dict[str, None] = {}
        for row in self._rows(self.table):
            self.count += 1
            self.names |= dict.fromkeys(row.record)
            if self.count <= _HEAD:
                self.table.add(row.cells.items(), row.place, None)
        if not self.count:
            raise InputError(f"{source} has no rows of data, and no images.")
        self.roles = infer_inputs(self.table, kind, trained)
        if "image" in self.roles:
            deque(self.batches(1), maxlen=0)

    def batches(self, size: int) -> Iterator[tuple[list[Row], dict[str, list[Any]]]]:
        """Yield rows in order, with their inputs prepared as they were for training."""
        rows = self._rows(Table(self.table.source, self.table.options))
        while batch := list(islice(rows, size)):
            # A key may differ in case or spacing from row to row.
            folded = [{fold(name): cell for name, cell in row.cells.items()} for row in batch]
            cells = {role: [row.get(fold(n)) for row in folded] for role, n in self.roles.items()}
            if "image" in cells:
                cells["image"] = list(map(self._image, cells["image"], batch))
            else:
                cells.setdefault("text", [""] * len(batch))  # an instruction may stand alone
            yield batch, inputs_of(cells, self.kind)

    def _image(self, cell: Any, row: Row) -> bytes | None:
        if not cell:
            return None
        if isinstance(cell, bytes):
            return prepare_image(cell, row.place)[0]
        if not isinstance(cell, Path):
            cell = str(cell).strip().replace("\\", "/")
        return prepare_image(self.path.parent / cell, f"{row.place}: {cell}")[0]

    def _rows(self, table: Table) -> Iterator[Row]:
        path = self.path
        if path.is_dir() or path.suffix.lower() in names.IMAGE_SUFFIXES:
            yield from self._images(table)
            return
        found = _parquet(path) if sources.is_parquet(path) else self._text(table)
        for record, place in found:
            # A chat loses its last answer only if it did so in training, and became "prompt".
            keys = set(map(fold, record)) if isinstance(record, dict) else set()
            whole = self.kind != "generation" or bool(self._known & keys - {"prompt"})
            yield Row(record, records.cells_of(record, place, None, whole), place)

    def _images(self, table: Table) -> Iterator[Row]:
        if self.kind != "image_classification":
            raise InputError(
                f"The model reads texts. Name a file of them, in place of {self.path}."
            )
        root = self.path if self.path.is_dir() else self.path.parent
        for file in walk(root) if self.path.is_dir() else [self.path]:
            if file.suffix.lower() in names.IMAGE_SUFFIXES:
                name = file.relative_to(root).as_posix()
                yield Row({"image": name}, {"image": file.absolute()}, str(root))
            else:
                table.leave_out("not an image", file)

    def _text(self, table: Table) -> Iterator[tuple[Any, str]]:
        path, lines = self.path, _lines(self.path, table)
        head = list(islice(lines, _HEAD))
        if not any(map(str.strip, head)):
            return
        if not sources.is_json(path, next(filter(str.strip, head))):
            yield from self._sheet(head, lines, table)
            return
        plain = ("\n" if line.startswith("//") else line for line in chain(head, lines))
        if records.is_json_lines([line for line in head if not line.startswith("//")], path):
            filled = ((number, line) for number, line in enumerate(plain, 1) if line.strip())
            found = ((records.parse(line, path, n), f"{path}, line {n}") for n, line in filled)
        else:  # one document, which has to be parsed whole
            value = records.parse("".join(plain), path, 1)
            alone = isinstance(value, dict) and not self._known.isdisjoint(
                fold(key) for key, cell in value.items() if isinstance(cell, str)
            )
            alone |= isinstance(value, dict) and any(map(records.is_chat, value.values()))
            listed = [value] if alone else records.records_in(value, f"{path}, record")
            found = ((record, f"{path}, record {n}") for n, record in enumerate(listed, 1))
        for record, place in found:
            yield {"text": record} if isinstance(record, str) else record, place

    def _sheet(self, head: list[str], more: Iterable[str], table: Table) -> Iterator[Any]:
        """Read delimited text. Unlike training data, it may have a single column."""
        separator, head = delimited.find_separator(head, table)
        given, header = table.options.header_row, None
        for each in (separator, _NO_SEPARATOR):
            if header is None:
                separator, header = each, self._header(head, each, given)
        if header is None and _has_columns(head, table.read["separator"]):
            separator, header = table.read["separator"], given
            if self.path.suffix.lower() == ".txt" and separator != "\t":
                separator = _NO_SEPARATOR
        if separator == _NO_SEPARATOR and header is None:
            header = self._lone_header(head) if given is None else given
        table.options = replace(table.options, header_row=header)
        if separator == _NO_SEPARATOR and self.path.suffix.lower() != ".csv":
            rows = ([line.rstrip("\n")] for line in chain(head, more))  # quotes are text too
        else:
            rows = (row for row in delimited.split_rows(head, separator, self.path, more))
        try:
            for cells, place in delimited.named_rows(rows, f"{self.path}, row", table):
                yield dict(cells), place
        finally:
            table.options = replace(table.options, header_row=given)

    def _header(self, head: list[str], separator: str, given: int | None) -> int | None:
        """Find the row that names a column of the model's, beside others if they are separated.

        Below a row that is as full, such a word may be a value, as ``question`` is under ``type``.
        A single column may have its name below titles, if an empty row sets them apart.
        """
        above, is_lone = 0, separator == _NO_SEPARATOR
        for number, row in enumerate(islice(delimited.loosely(head, separator), given or 30), 1):
            filled = sum(bool(cell.strip()) for cell in row)
            may_be = number == given if given else filled > above
            if may_be and (len(row) > 1 or is_lone) and self._known & set(map(fold, row)):
                return number
            if not (row and row[0].startswith("#")):  # a comment is no row of data
                above = filled if is_lone else max(above, filled)
        return None

    def _lone_header(self, head: list[str]) -> int:
        """Say whether a single column starts with its name."""
        number, first = next((n, line.strip()) for n, line in enumerate(head, 1) if line.strip())
        words = names.words(first)
        if len(words) <= 2 and not (names.TEXTS | {"image", "path", "file"}).isdisjoint(words):
            return number
        if len(words) > 3 or first.lower().endswith(names.IMAGE_SUFFIXES):
            return 0
        raise InputError(
            f"{self.path}, row {number}: is {first!r} the header? Give --header-row {number} if "
            "so, or else --header-row 0."
        )


def _has_columns(head: list[str], separator: str) -> bool:
    """Whether nearly all rows split alike or, as below titles, most do and one holds names."""
    split = (row for row in islice(delimited.loosely(head, separator), 30) if len(row) > 1)
    named = any(names.plain(cell) in names.KNOWN for row in split for cell in row)
    return delimited.evenness(head, separator) > (0.5 if named else 0.8)


def _parquet(path: Path) -> Iterator[tuple[Any, str]]:
    import pyarrow.parquet as pq

    with (
        explained(f"{path} is not a sound Parquet file", "Export it again."),
        pq.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file,
    ):
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from ((row, f"{path}, row {number}") for number, row in enumerate(rows, 1))


def _lines(path: Path, table: Table) -> Iterator[str]:
    """Decode a file as its first block that is not plain ASCII suggests."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(_BLOCK), b"")
        first = next(blocks, b"")
        sample = next((block for block in chain([first], blocks) if not block.isascii()), first)
    encoding = sources.encoding_of(sample, path, table)
    try:
        with path.open(encoding=encoding) as text:
            start = text.readline().lstrip("\ufeff")
            is_fenced = start.startswith("```")
            for line in chain([start], text):
                yield "\n" if is_fenced and line.startswith("```") else line.rstrip("\x1a")
    except UnicodeError:
        raise InputError(
            f"{path} is not valid {encoding}. Save it as UTF-8, or give --encoding."
        ) from None
