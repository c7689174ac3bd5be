"""CSV and TSV files as spreadsheets save them, and which row names their columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path

from adapterbook.data.user import names
from adapterbook.data.user.table import LIMITS, Table, within
from adapterbook.data.user.values import fold, is_number
from adapterbook.errors import InputError

_SAMPLE = 2_000  # rows that decide the separator and the header
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")
_TOP = 30  # rows of several cells among which a header may stand; a title fills only one
Cells = list[tuple[str, str | None]]


def read_delimited(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a delimited file's rows to the table."""
    separator, lines = find_separator(lines, table)
    if len(lines) > LIMITS["rows"]:  # count before building anything
        within("rows", sum(map(any, split_rows(lines, separator, path))) - 1, table.source)
    add_sheet(split_rows(lines, separator, path), f"{path}, row", table, split)


def find_separator(lines: list[str], table: Table) -> tuple[str, list[str]]:
    """Return the separator, and the lines with any hint of it blanked."""
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes"]))
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        separator, lines = hint[1], ["\n", *lines[1:]]
    else:
        separator = max("\t;,|", key=lambda separator: evenness(lines, separator))
    table.read |= {"format": "tsv" if separator == "\t" else "csv", "separator": separator}
    return separator, lines


def add_sheet(rows: Iterator[list[str]], origin: str, table: Table, split: str | None) -> None:
    """Add rows of cells to the table."""
    for cells, place in named_rows(rows, origin, table):
        table.add(cells, place, split)
    _drop_totals(table)


def named_rows(rows: Iterator[list[str]], origin: str, table: Table) -> Iterator[tuple[Cells, str]]:
    """Yield each row of data under its columns' names, numbered as a spreadsheet numbers it."""
    sample = list(islice(rows, _SAMPLE + (table.options.header_row or 0)))
    within("columns", max(map(len, sample), default=0), table.source)
    top = [[cell.strip() for cell in row] for row in sample]
    start, header = _find_header(top, origin, table)
    table.read["header_row"] = start if header else None
    titles = _titles(header or [""] * len(next(filter(any, top[start:]))))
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
            yield list(zip_longest(titles, row[: len(titles)])), place


def split_rows(
    lines: list[str], separator: str, path: Path, more: Iterable[str] = ()
) -> Iterator[list[str]]:
    """Cut lines into cells. Any ``more`` are read one by one, and quoted as the first ones are."""
    # Spaces after a separator may be indentation, and are skipped only if a quote follows them.
    spaced = re.compile(rf'(^|{re.escape(separator)}) +"[^"\n{re.escape(separator)}]')
    reader = csv.reader(
        chain(lines, more),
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


def loosely(lines: list[str], separator: str) -> Iterator[list[str]]:
    """Cut lines into cells, overlooking any fault."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def evenness(lines: list[str], separator: str) -> float:
    """The share of the first rows to which this separator gives one same width above 1."""
    widths = [len(r) for r in islice(loosely(lines, separator), _SAMPLE) if "".join(r).strip()]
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


def _find_header(rows: list[list[str]], origin: str, table: Table) -> tuple[int, list[str]]:
    """Give the index of the first row of data, and the header above it (``[]`` if none)."""
    if (given := table.options.header_row) is not None:
        if not any(map(any, rows[given - 1 : given] if given else rows)):
            raise InputError(f"{origin} {given} is empty. Give another --header-row.")
        return given, rows[given - 1] if given else []
    votes, misfits = _votes(rows, table)
    # Nothing below a row of plain data is the header, unless that row is a detail of an export:
    # an empty row then sets apart a header of familiar names.
    body = next((i for i in votes if max(votes[i]) <= 0), len(rows))
    familiar = [i for i in votes if min(votes[i]) >= 2 and rows.index(rows[i]) == i]
    apart = [i for i in familiar if i - 1 not in votes and i + 1 in votes]
    heads = [i for i in votes if (i < body and sum(votes[i]) > 0) or (i in apart and i in misfits)]
    # Under a lone name such as "text", the commas belong to the sentences.
    if not votes or (not heads and len(rows[0]) == 1 and names.plain(rows[0][0]) in names.KNOWN):
        raise InputError(
            f"{table.source} has one column at most. It needs a column of inputs and one of "
            "labels or answers, separated by commas, semicolons or tabs."
        )
    best = max(heads, key=lambda i: (sum(votes[i]), i if i in misfits else -i), default=min(votes))
    if not heads and not familiar and sum(votes[best]) < 0:
        return best, []
    has_rival = any(i < best and len(votes[i]) >= len(votes[best]) for i in heads)
    if not heads or (has_rival and best not in misfits and best not in apart):
        raise InputError(
            f"{origin} {best + 1}: is {', '.join(rows[best])[:80]!r} the header? Give the number "
            "of the row that names the columns as --header-row, or 0 if none does."
        )
    return best + 1, rows[best]


def _votes(rows: list[list[str]], table: Table) -> tuple[dict[int, list[int]], set[int]]:
    """Say how much each cell of the top rows is a name, and which of those rows cannot be data."""
    known = names.KNOWN | {names.plain(name) for name in table.options.columns if name}
    distinct = {tuple(map(fold, row)) for row in rows}  # a header may be repeated
    counts = [Counter(filter(None, column)) for column in zip_longest(*distinct)]

    def shape(cell: str, column: int) -> str:
        if counts[column][cell] > 1 or is_number(cell):
            return "value"
        return "long" if len(cell) > 15 else "short"

    shapes = [Counter(shape(cell, i) for cell in seen.elements()) for i, seen in enumerate(counts)]
    votes: dict[int, list[int]] = {}
    misfits = set()
    for index in [i for i, row in enumerate(rows) if sum(map(bool, row)) > 1][:_TOP]:
        votes[index] = []
        for column, cell in ((i, fold(cell)) for i, cell in enumerate(rows[index]) if fold(cell)):
            own, usual = shape(cell, column), shapes[column]
            is_odd = usual[own] < usual.total() / 5
            votes[index].append(_vote(cell, own == "value", is_odd, names.plain(cell) in known))
            if is_odd and usual["value"] > usual.total() / 2:  # among classes or numbers
                misfits.add(index)
        if rows[index] == list(map(str, range(len(rows[index])))):  # as pandas numbers columns
            votes[index] = [1] * len(rows[index])
    return votes, misfits


def _vote(cell: str, is_value: bool, is_odd: bool, is_known: bool) -> int:
    """Say how much one cell is a name. It is odd if few cells of its column have its shape."""
    if is_value and not is_odd:
        return -2
    stands_out = is_odd and not is_value
    if is_known:
        return 3 if stands_out else 2
    if stands_out:
        return 1
    return -1 if len(cell) > 40 else 0
