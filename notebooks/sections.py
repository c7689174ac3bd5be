"""Arrays of scores by label, for the notebooks that do not yet use long frames."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from adapterbook.report import Estimate, colour, found, paired, title
from adapterbook.runs import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: One value for each seed, by label.
Values = Mapping[str, Sequence[float] | np.ndarray]


def values(runs: Runs, *path: str | int) -> dict[str, np.ndarray]:
    """Return each record's score or, given a path, that result of its study."""
    return {
        label: np.array([found(record, *path) if path else record.score for record in records])
        for label, records in runs.items()
    }


def gap(runs: Runs, one: str, other: str, vary: Collection[str] = ()) -> Estimate:
    """Estimate one label's score less another's, on the seeds that they share."""
    count = min(len(runs[one]), len(runs[other]))
    return paired(runs[one][:count], runs[other][:count], vary=vary)


def mean_of(*estimates: Estimate) -> Estimate:
    """Average several differences within each seed."""
    return Estimate(np.mean([estimate.values for estimate in estimates], axis=0))


def means(columns: Mapping[str, Values], form: str = ".1f") -> pd.DataFrame:
    """Tabulate the mean of each label's values in each column."""

    def mean(each: Sequence[float] | np.ndarray) -> str:
        return "diverged" if np.isnan(each).any() else format(np.mean(each), form)

    cells = {
        name: {title(label): mean(each) for label, each in column.items()}
        for name, column in columns.items()
    }
    return pd.DataFrame(cells).fillna("-")


def shades(runs: Runs) -> dict[str, str]:
    """Return each label's colour."""
    return {label: colour(label, records[0].spec.method.name) for label, records in runs.items()}


def named(label: str, diverged: int) -> str:
    """Return a label's title, with the count of its runs that diverged, if any did."""
    return title(label) + (f" ({diverged} diverged)" if diverged else "")


def draw_dots(ax: Axes, rows: Values, colours: Mapping[str, str], xlabel: str) -> None:
    """Draw a row for each label, with a dot for each value and a bar at their mean."""
    for row, (label, each) in enumerate(rows.items()):
        spread = np.linspace(-0.3, 0.3, len(each) + 2)[1:-1]  # so that ties stay apart
        ax.plot(each, row + spread, "o", color=colours[label], alpha=0.7, markersize=4)
        ax.plot([np.mean(each)] * 2, [row - 0.36, row + 0.36], color=colours[label], linewidth=2)
    names = [named(label, np.isnan(each).sum()) for label, each in rows.items()]
    ax.set_yticks(range(len(rows)), names)
    ax.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    ax.grid(visible=False, axis="y")


def draw_lines(ax: Axes, x: Sequence[float], lines: Any, label: str, **look: Any) -> None:
    """Draw a faint line for each row of ``lines``, and a full one for their mean."""
    ax.plot(x, np.transpose(lines), alpha=0.2, linewidth=0.7, **look)
    ax.plot(x, np.mean(lines, axis=0), label=title(label), marker="o", markersize=3, **look)
