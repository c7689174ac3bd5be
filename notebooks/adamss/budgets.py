"""Scores over several tasks, set against the number of values that were trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from adapterbook.report import published
from adapterbook.report.intervals import Estimate
from adapterbook.report.style import title
from adapterbook.runs import Record

from .. import sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Records by task, and then by label.
Tasks = Mapping[str, Mapping[str, Sequence[Record]]]
_MARKERS = "osD^v"


def mean_size(record: Record) -> float:
    """Return the values in training, averaged over the steps. AdaMSS's paper reports this."""
    peak = record.outcome.sizes.get("trainable", np.nan)
    logged = record.outcome.curves.get("adapterbook/active_values") or [peak]
    return float(np.mean([peak, *logged[:-1]]))  # type: ignore[index, misc]


def gap(tasks: Tasks, first: str, second: str) -> Estimate:
    """Estimate one label's mean score over the tasks less another's, on the seeds they share."""
    return sections.mean_of(*(sections.gap(runs, first, second) for runs in tasks.values()))


def _over_tasks(tasks: Tasks) -> dict[str, np.ndarray]:
    scores = [sections.values(runs) for runs in tasks.values()]
    return {label: np.mean([each[label] for each in scores], axis=0) for label in scores[0]}


def _records(tasks: Tasks) -> dict[str, list[Record]]:
    labels = next(iter(tasks.values()))
    return {label: [r for runs in tasks.values() for r in runs[label]] for label in labels}


def table(tasks: Tasks) -> pd.DataFrame:
    """Tabulate the mean score on each task and over all, with the floor in the last row."""
    columns: dict[str, sections.Values] = {
        name: {**sections.values(runs), "Best constant answer": [_floor(runs)]}
        for name, runs in tasks.items()
    }
    floors = {"Best constant answer": [_floor(runs) for runs in tasks.values()]}
    return sections.means({**columns, "mean": {**_over_tasks(tasks), **floors}})


def _floor(runs: Mapping[str, Sequence[Record]]) -> float:
    floors = (record.floor for records in runs.values() for record in records)
    return next((floor for floor in floors if not np.isnan(floor)), np.nan)


def sizes(tasks: Tasks) -> pd.DataFrame:
    """Tabulate each label's peak and mean trained values, its stored size, and its rates."""
    records = _records(tasks)

    def stated(name: str, unit: float = 1) -> dict[str, list[float]]:
        return {
            label: [record.outcome.sizes.get(name, np.nan) / unit for record in each]
            for label, each in records.items()
        }

    means = {label: [*map(mean_size, each)] for label, each in records.items()}
    columns = {"peak": stated("trainable"), "mean": means, "stored kB": stated("stored_bytes", 1e3)}
    rates = [
        ", ".join(dict.fromkeys(f"{record.spec.training.lr:g}" for record in each))
        for each in records.values()
    ]
    return sections.means(columns, ",.0f").assign(rates=rates)


def draw(ax: Axes, tasks: Tasks, ylabel: str) -> None:
    """Draw each seed's mean score at the peak size, with a line back to the mean size.

    What trains nothing outside its head is a dashed level.
    """
    records, used = _records(tasks), list[str]()
    colours = sections.shades(records)
    for label, scores in _over_tasks(tasks).items():
        peak, shade = records[label][0].outcome.sizes.get("trainable", np.nan), colours[label]
        if peak == 0:
            ax.axhline(scores.mean(), color=shade, linestyle="--", label=title(label))
            continue
        marker = _MARKERS[used.count(shade) % len(_MARKERS)]
        used.append(shade)
        ax.plot([peak] * len(scores), scores, ".", color=shade, alpha=0.4, markersize=4)
        ax.plot([fmean(map(mean_size, records[label])), peak], [scores.mean()] * 2, color=shade)
        ax.plot(peak, scores.mean(), marker, color=shade, label=title(label))
    ax.set(xscale="log", xlabel="Trained values, without the head", ylabel=ylabel)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def theirs(name: str, model: str) -> pd.DataFrame:
    """Return the scores and sizes that one of AdaMSS's tables gives for a model."""
    rows = published("adamss", name).fillna({"setting": ""})
    rows = rows[rows["model"] == model]
    setting = rows["setting"].str.replace(";", ", ").str.replace("r_k", "r")
    rows = rows.assign(
        label=(rows["method"] + " " + setting).str.strip(),
        column=rows["dataset"].where(rows["metric"] != "trainable_params", "trained values"),
    )
    wide = rows.pivot_table("value", "label", "column", sort=False)
    wide = wide.rename_axis(index=None, columns=f"Published, {model}")
    shown = wide.map(lambda value: format(value, ",.0f" if value > 100 else ".1f"), "ignore")
    return shown.fillna("-")
