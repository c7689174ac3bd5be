"""CSV and TSV files, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path

from adapterbook.data.user.faults import LIMITS, within
from adapterbook.data.user.header import find_header
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_number
from adapterbook.errors import InputError

_SAMPLE = 2_000  # rows that decide the separator and the header
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")


def read_delimited(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a delimited file's rows to the table."""
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes"]))
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        separator, lines = hint[1], ["\n", *lines[1:]]
    else:
        separator = max("\t;,|", key=lambda separator: _evenness(lines, separator))
    table.read |= {"format": "tsv" if separator == "\t" else "csv", "separator": separator}
    if len(lines) > LIMITS["rows"]:  # count before building anything
        within("rows", sum(map(any, _rows(lines, separator, path))) - 1, table.source)
    add_sheet(_rows(lines, separator, path), f"{path}, row", table, split)


def add_sheet(rows: Iterator[list[str]], origin: str, table: Table, split: str | None) -> None:
    """Add rows of cells to the table, numbered as a spreadsheet numbers them."""
    sample = list(islice(rows, _SAMPLE + (table.options.header_row or 0)))
    within("columns", max(map(len, sample), default=0), table.source)
    top = [[cell.strip() for cell in row] for row in sample]
    start, header = find_header(top, origin, table)
    table.read["header_row"] = start if header else None
    titles = _titles(header or [""] * len(top[start]))
    needed = max((i + 1 for i, name in enumerate(header) if name), default=len(titles))
    for number, row in enumerate(chain(sample, rows), 1):
        place, bare = f"{origin} {number}", [cell.strip() for cell in row]
        if number <= start:
            if any(bare) and (number < start or not header):
                table.leave_out("above the header", place)
        elif not any(bare):
            table.leave_out("empty row", place)
        elif bare == header:
            table.leave_out("repeated header", place)
        elif len(row) < needed or any(bare[len(titles) :]):
            raise InputError(
                f"{place} has {len(row)} field(s) where {needed} were expected: {str(row)[:80]}. "
                "Put a text that holds the separator or a line break in double quotes, remove "
                "the row, or give --header-row."
            )
        else:
            table.add(zip_longest(titles, row[: len(titles)]), place, split)
    _drop_totals(table)


def _rows(lines: list[str], separator: str, path: Path) -> Iterator[list[str]]:
    # Spaces after a separator may be indentation, and are skipped only if a quote follows them.
    spaced = re.compile(rf'(^|{re.escape(separator)}) +"[^"\n{re.escape(separator)}]')
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if separator == "\t" and _is_unquoted(lines) else csv.QUOTE_MINIMAL,
        skipinitialspace=any(spaced.search(line) for line in lines if ' "' in line),
        strict=True,
    )
    number, line = 1, 1
    try:
        for row in reader:
            yield row
            number, line = number + 1, reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number} (line {line}) cannot be read: {error}. Look for a double quote "
            'that is not closed; inside a quoted text, write one as "".'
        ) from None


def _evenness(lines: list[str], separator: str) -> float:
    """The share of the first rows to which this separator gives one same width above 1."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    widths = [len(row) for row in islice(reader, _SAMPLE) if "".join(row).strip()]
    counts = Counter(width for width in widths if width > 1)
    return max(counts.values(), default=0) / max(len(widths), 1)


def _is_unquoted(lines: list[str]) -> bool:
    """Spreadsheets quote the fields of a TSV file; scripts often leave quotes as plain text."""
    tabs = [line.count("\t") for line in lines if line.strip()]
    if len(set(dropwhile(lambda count: not count, tabs))) > 1:
        return False
    try:
        cells = {cell for row in csv.reader(lines, delimiter="\t", strict=True) for cell in row}
    except csv.Error:
        return True
    # Two stray quotes swallow the rows between them, whose values other rows have too.
    swallowed = (part for cell in cells if "\n" in cell for part in re.split("[\t\n]", cell))
    return not cells.isdisjoint(filter(None, swallowed))


def _titles(header: list[str]) -> list[str]:
    """Name the columns that have no name, and tell apart those that share one."""
    seen: Counter[str] = Counter()
    titles = []
    for number, name in enumerate(header, 1):
        seen[fold(name)] += 1
        repeat = f" ({seen[fold(name)]})" if seen[fold(name)] > 1 else ""
        titles.append(name + repeat if name else f"column {number}")
    return titles


def _drop_totals(table: Table) -> None:
    filled = [column for column in table.columns.values() if (column[-1] or "").strip()]
    if not filled or not _TOTAL.fullmatch(fold(word := filled[0][-1])):
        return
    if filled[0].count(word) == 1 and all(is_number(column[-1]) for column in filled[1:]):
        table.leave_out("row of totals", table.places[-1])
        for cells in (*table.columns.values(), table.places, table.splits):
            cells.pop()
