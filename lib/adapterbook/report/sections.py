"""What the chapters' hidden cells share: reading studies, and wording and drawing differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from adapterbook.report.glue import glue
from adapterbook.report.intervals import Estimate, paired, verdict
from adapterbook.report.style import colour, title
from adapterbook.runs import Lab, Record, Tuning
from adapterbook.runs.places import book_root
from adapterbook.runs.settings import Settings, load_settings, settings_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: One value for each seed, by label.
Values = Mapping[str, Sequence[float] | np.ndarray]
#: Other words for :func:`glue_gap`: for a level, such as a loss, and for an amount.
ABOVE = ("above", "below", "not clearly above or below")
MORE = ("more than", "less than", "not clearly more or less than")


def first(runs: Runs, count: int) -> dict[str, list[Record]]:
    """Keep each label's first seeds."""
    return {label: list(records[:count]) for label, records in runs.items()}


def found(record: Record, *path: str | int) -> Any:
    """Return one result of a study, or NaN if a run that it reads has diverged."""
    if record.outcome.status == "diverged":
        return math.nan
    value: Any = record.outcome.probes
    for step in path:
        value = value[step]
    return value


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


def glue_gap(
    key: str,
    gap: Estimate,
    words: tuple[str, str, str] = ("is ahead of", "is behind", "cannot be told from"),
) -> None:
    """Glue a difference as ``KEY_gap``, and as ``KEY`` words for above, below or around zero."""
    order = ("supported", "contradicted", "inconclusive")
    glue(key, words[order.index(verdict(gap, ">"))])
    glue(f"{key}_gap", gap)


def glue_tuning(key: str, tuned: Mapping[str, Tuning | Mapping[str, Tuning]]) -> None:
    """Glue ``KEY_trials``, the rates that a method tried, and ``KEY_edges``, where the best lay.

    The tunings come by label, or by where they were made and then by label.
    """
    every = {}
    for name, each in tuned.items():
        if isinstance(each, Tuning):
            every[name] = each
        else:
            every |= {f"{title(label)} on {name}": tuning for label, tuning in each.items()}
    trained = {label: tuning for label, tuning in every.items() if tuning.base.training.steps}
    counts = sorted({len(tuning.trials) for tuning in trained.values()})
    edges = [title(label) for label, tuning in trained.items() if tuning.at_edge]
    glue(f"{key}_trials", " or ".join(map(str, counts)))
    where = f"lay at an edge of its grid for {', '.join(edges)}"
    glue(f"{key}_edges", where if edges else "never lay at an edge")


def set_up(lab: Lab, about: Callable[[Settings], Mapping[str, Any]]) -> pd.DataFrame:
    """Tabulate a description of a chapter's settings, beside that of its paper scale."""
    theirs = load_settings(settings_file(book_root(), lab.chapter), "paper")
    return pd.DataFrame({"Here": about(lab.settings), "The paper scale": about(theirs)})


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
