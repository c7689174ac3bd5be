"""The authors' figures, which chapters show beside ours."""

import pandas as pd

from adapterbook.errors import InputError, unknown
from adapterbook.runs.places import book_root


def published(paper: str, table: str) -> pd.DataFrame:
    """Return the rows of one of a paper's tables, from ``book/published``.

    The columns are ``model``, ``dataset``, ``method``, ``setting``, ``metric``, ``value`` and
    ``std``.
    """
    files = {path.stem: path for path in (book_root() / "book" / "published").glob("*.csv")}
    if paper not in files:
        raise unknown("paper", paper, files)
    try:
        rows = pd.read_csv(files[paper]).set_index("table")
    except (ValueError, KeyError):
        raise InputError(f"{files[paper]} is cut short or damaged. Restore it.") from None
    if table not in rows.index:
        raise unknown(f"table of {paper}", table, set(rows.index))
    return rows.loc[[table]].reset_index(drop=True)
