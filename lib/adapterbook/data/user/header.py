"""Which row of a sheet holds the names of its columns."""

from collections import Counter
from itertools import zip_longest

from adapterbook.data.user import names
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_number
from adapterbook.errors import InputError

_TOP = 30  # rows of several cells among which a header may stand; a title fills only one


def find_header(rows: list[list[str]], origin: str, table: Table) -> tuple[int, list[str]]:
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
            vote = 2 * (names.plain(cell) in known) + (is_odd and own != "value")
            votes[index].append(-2 if own == "value" and not is_odd else vote or -(len(cell) > 40))
            if is_odd and usual["value"] > usual.total() / 2:  # among classes or numbers
                misfits.add(index)
        if rows[index] == list(map(str, range(len(rows[index])))):  # as pandas numbers columns
            votes[index] = [1] * len(rows[index])
    return votes, misfits
