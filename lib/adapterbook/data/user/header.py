"""Which row of a sheet holds the names of its columns."""

from collections import Counter
from itertools import zip_longest

from adapterbook.data.user import names
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_number
from adapterbook.errors import InputError

_TOP = 30  # rows among which a header may stand
_SURE = 5  # votes that two familiar names earn


def find_header(rows: list[list[str]], origin: str, table: Table) -> tuple[int, list[str]]:
    """Give the index of the first row of data, and the header above it (``[]`` if none)."""
    if (given := table.options.header_row) is not None:
        if given > len(rows) or (given and not any(rows[given - 1])):
            raise InputError(f"{origin} {given} is empty. Give another --header-row.")
        return given, rows[given - 1] if given else []
    votes = _votes(rows, table)
    if not votes:
        raise InputError(
            f"{table.source} has one column at most. It needs a column of inputs and one of "
            "labels or answers, separated by commas, semicolons or tabs."
        )
    scores = {index: sum(cells) for index, cells in votes.items()}
    data = next((index for index, score in scores.items() if score <= 0), _TOP)
    sure = [i for i in scores if scores[i] >= _SURE and min(votes[i]) > 0]
    # Details of an export may look like data. An empty row then sets the header apart.
    found = [i for i in scores if i < data or i in sure or (scores[i] > 1 and i - 1 not in scores)]
    best = max(found, key=lambda i: (scores[i], rows.index(rows[i])), default=data)
    if scores[best] < 0:
        return best, []
    has_rival = best - 1 in found and len(votes[best - 1]) >= len(votes[best]) and best not in sure
    if scores[best] == 0 or has_rival:
        raise InputError(
            f"{origin} {best + 1}: is {', '.join(rows[best])[:80]!r} the header? Give the number "
            "of the row that names the columns as --header-row, or 0 if none does."
        )
    return best + 1, rows[best]


def _votes(rows: list[list[str]], table: Table) -> dict[int, list[int]]:
    """For each filled cell of the top rows, say how much it is a name rather than a value."""
    known = names.KNOWN | {names.plain(name) for name in table.options.columns if name}
    distinct = {tuple(map(fold, row)) for row in rows if any(row)}  # a header may be repeated
    counts = [Counter(filter(None, column)) for column in zip_longest(*distinct)]

    def shape(cell: str, column: int) -> str:
        if is_number(cell):
            return "number"
        return "class" if counts[column][cell] > 1 else "long" if len(cell) > 15 else "short"

    shapes = [Counter(shape(cell, i) for cell in seen.elements()) for i, seen in enumerate(counts)]

    def vote(cell: str, column: int) -> int:
        own = shape(cell, column)
        is_odd = shapes[column][own] < shapes[column].total() / 5
        if counts[column][cell] > 1 or (own == "number" and not is_odd):
            return -2
        if names.plain(cell) in known:
            return 2 + is_odd
        return 1 if is_odd else -1 if len(cell) > 40 else 0

    votes = {}
    for index, row in enumerate(rows[:_TOP]):
        cells = [vote(cell, column) for column, cell in enumerate(map(fold, row)) if cell]
        if len(cells) > 1:  # a title fills one cell
            is_numbering = row == [str(column) for column in range(len(row))]  # as pandas writes
            votes[index] = [1] * len(row) if is_numbering else cells
    return votes
