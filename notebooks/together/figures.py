"""What the figures of this folder's notebooks need beyond ``adapterbook.report``."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator

from adapterbook import report
from adapterbook.report.tables import mean_by


def differences(gaps: Mapping[Any, report.Estimate], name: str | Sequence[str]) -> pd.DataFrame:
    """Return a long frame of each estimate's seeds, with the keys in the columns ``name``."""
    frames = {}
    for key, gap in gaps.items():
        status = [gap.status if math.isnan(value) else "finished" for value in gap.values]
        frames[key] = pd.DataFrame(
            {"seed": range(gap.seeds), "value": gap.values, "status": status}
        )
    return report.stack(frames, name)


def plot_costs(costs: pd.DataFrame, scores: pd.DataFrame, log: Sequence[str]) -> None:
    """Draw mean scores against mean costs, with a row for each task and a column for each measure.

    A method's line joins its budgets, of which a larger one has a larger dot. The measures named in
    ``log`` have a logarithmic axis.
    """
    keys = ["task", "budget", "label"]
    points = mean_by(costs, [*keys, "measure"], "value").reset_index(name="cost")
    points = points.join(mean_by(scores, keys, "value"), on=keys)
    tasks, measures = points["task"].unique(), points["measure"].unique()
    size = (6.8, 1.1 + 1.8 * len(tasks))
    figure, grid = plt.subplots(
        len(tasks), len(measures), figsize=size, sharey="row", squeeze=False
    )
    look = {"x": "cost", "y": "value", "hue": "label", "palette": report.palette(scores)}
    sizes = {budget: 14 + 30 * place for place, budget in enumerate(points["budget"].unique())}
    for (task, measure), part in points.dropna().groupby(["task", "measure"]):
        ax = grid[list(tasks).index(task), list(measures).index(measure)]
        sns.lineplot(part, **look, estimator=None, linewidth=1, legend=False, ax=ax)
        sns.scatterplot(part, **look, size="budget", sizes=sizes, linewidth=0, legend=False, ax=ax)
        ax.set(xlabel="", ylabel="")
        if measure in log:
            ax.set_xscale("log")
            ax.xaxis.set(
                major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(sep="")
            )
            ax.tick_params(axis="x", which="minor", labelbottom=False)
    for ax, task in zip(grid[:, 0], tasks, strict=True):
        ax.set_ylabel(f"Score, {task}")
    for ax, measure in zip(grid[-1], measures, strict=True):
        ax.set_xlabel(measure)
    shades = report.coloured(scores)["palette"]  # its names count the runs that did not finish
    handles = [Line2D([], [], color=shade, label=name) for name, shade in shades.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
