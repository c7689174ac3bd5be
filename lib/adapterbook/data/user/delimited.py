"""CSV and TSV files, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from adapterbook.data.user import names
from adapterbook.data.user.options import LIMITS, within
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, readings
from adapterbook.errors import InputError

_SAMPLE = 300  # rows that decide the separator and the header
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")


def read_delimited(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a delimited file's rows to the table, numbered as a spreadsheet numbers them."""
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["characters in a cell"]))
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        separator, lines = hint[1], ["\n", *lines[1:]]
    else:
        separator = max("\t;,|", key=lambda separator: _evenness(lines, separator))
    quoted = separator != "\t" or _tabs_are_quoted(lines)
    if len(lines) > LIMITS["rows"]:  # count before building anything
        with suppress(csv.Error):  # named below, with its row
            filled = filter(None, csv.reader(lines, delimiter=separator))
            within("rows", sum(1 for _ in islice(filled, 1, LIMITS["rows"] + 2)), table.source)
    rows = _rows(lines, separator, quoted, path)
    sample = list(islice(rows, _SAMPLE))
    start, header = _header(sample, path)
    table.read |= {"format": "tsv" if separator == "\t" else "csv", "separator": separator}
    table.read["header_row"] = start if header else None
    for number, row in enumerate(sample[: start - bool(header)], 1):
        if any(row):
            table.leave_out("above the header", f"{path}, row {number}")

    width = len(header or sample[start])
    needed = max((i + 1 for i, name in enumerate(header) if name), default=width)
    columns: list[list[str]] = [[] for _ in range(width)]
    numbers: list[int | None] = []
    for number, row in enumerate(chain(sample[start:], rows), start + 1):
        if not any(row):
            table.leave_out("empty row", f"{path}, row {number}")
        elif row == header:
            table.leave_out("repeated header", f"{path}, row {number}")
        elif len(row) < needed or any(row[width:]):
            raise InputError(
                f"{path}, row {number} has {len(row)} field(s) where {needed} were expected: "
                f"{separator.join(row)[:80]!r}. Put a text that holds {separator!r} or a line "
                "break in double quotes, or remove the row."
            )
        else:
            for column, cell in zip(columns, row + [""] * (width - len(row)), strict=False):
                column.append(cell)
            numbers.append(number)
    if numbers and _is_total([column[-1] for column in columns], columns):
        table.leave_out("row of totals", f"{path}, row {numbers.pop()}")
        for column in columns:
            column.pop()
    titles = _titles(header or [""] * width)
    table.add(dict(zip(titles, columns, strict=True)), f"{path}, row", numbers, split)


def _rows(lines: list[str], separator: str, quoted: bool, path: Path) -> Iterator[list[str]]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    number, line = 1, 1
    try:
        for row in reader:
            yield [cell.strip() for cell in row]
            number, line = number + 1, reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number} (line {line}) cannot be read: {error}. Look for a double quote "
            'that is not closed; inside a quoted text, write one as "".'
        ) from None


def _evenness(lines: list[str], separator: str) -> float:
    """The share of the first rows to which this separator gives one same width above 1."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        widths = [len(row) for row in islice(reader, _SAMPLE) if "".join(row).strip()]
    except csv.Error:
        widths = [line.count(separator) + 1 for line in lines[:_SAMPLE]]
    counts = Counter(width for width in widths if width > 1)
    return max(counts.values(), default=0) / max(len(widths), 1)


def _tabs_are_quoted(lines: list[str]) -> bool:
    """Spreadsheets quote the fields of a TSV file; scripts often leave quotes as plain text."""
    filled = [line for line in lines if line.strip()]
    tabs = [line.count("\t") for line in filled]
    even = len(set(tabs[next((i for i, count in enumerate(tabs) if count), 0) :])) == 1
    try:
        rows = sum(1 for _ in csv.reader(filled, delimiter="\t", strict=True))
    except csv.Error:
        return not even
    return rows == len(filled) or not even


def _header(rows: list[list[str]], path: Path) -> tuple[int, list[str]]:
    """Find the index of the first row of data, and the header above it (``[]`` if none)."""
    widths = Counter(len(row) for row in rows if sum(map(bool, row)) > 1)
    if not widths:
        raise InputError(
            f"{path} has one column at most. It needs a column of inputs and one of labels or "
            "answers, separated by commas, semicolons or tabs."
        )
    width = widths.most_common(1)[0][0]
    within("columns", width, str(path))

    def is_data(index: int) -> bool:
        row = rows[index]
        others = [other for other in rows if other != row]
        return row != [str(i) for i in range(width)] and any(
            readings(cell) or sum(fold(cell) == fold(r[i]) for r in others if len(r) > i) > 1
            for i, cell in enumerate(row)
            if cell
        )

    top = [i for i, row in enumerate(rows[:30]) if sum(map(bool, row)) > 1]
    known = {i: sum(names.plain(cell) in names.KNOWN for cell in rows[i]) for i in top}
    for index in sorted(top, key=lambda i: -min(known[i], 2)):
        # One familiar word may be a row's text or label, so its row must also open the table.
        opens = index == top[0] or sum(map(bool, rows[index - 1])) < 2
        likely = known[index] and opens and len(rows[index]) >= width and not is_data(index)
        if known[index] > 1 or likely:
            return index + 1, rows[index]
    usual = Counter(sum(map(bool, row)) for row in rows if any(row)).most_common(1)[0][0]
    full = [i for i in top if sum(map(bool, rows[i])) >= usual - (not rows[i][0])]
    full = [i for i in full if not rows[i][0].endswith(":")] or top or [0]
    # Details of an export can be as wide as the table; an empty row then sets the header apart.
    apart = [i for i in full[1:8] if not any(rows[i - 1]) and not is_data(i)]
    first = apart[0] if apart and any(map(is_data, full[full.index(apart[0]) :])) else full[0]
    return (first, []) if is_data(first) else (first + 1, rows[first])


def _titles(header: list[str]) -> list[str]:
    """Name the columns that have no name, and tell apart those that share one."""
    seen: Counter[str] = Counter()
    titles = []
    for number, name in enumerate(header, 1):
        seen[fold(name)] += 1
        repeat = f" ({seen[fold(name)]})" if seen[fold(name)] > 1 else ""
        titles.append(name + repeat if name else f"column {number}")
    return titles


def _is_total(row: list[str], columns: list[list[str]]) -> bool:
    index, first = next((i, cell) for i, cell in enumerate(row) if cell)
    rest_are_sums = all(not cell or readings(cell) for cell in row[index + 1 :])
    return (
        bool(_TOTAL.fullmatch(fold(first))) and rest_are_sums and columns[index].count(first) == 1
    )
