"""Plots of long frames and of records. Each draws on ``ax``, or on a new figure, and returns axes.

Seaborn drops NaN without a word. So the means are taken here, and a label counts its unfinished
runs. Seaborn and Matplotlib load when a plot is drawn, which keeps this package quick to import.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from adapterbook.errors import InputError
from adapterbook.report.style import colour, title, use_style
from adapterbook.report.tables import Runs, curves, grouped, mean_by, table, unfinished
from adapterbook.runs.record import Record
from adapterbook.runs.tuning import Tuning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 6.8  # inches, the width of the book's page
_MARKERS = "oXsD^v"
_DASHES = ("", (4, 1.5), (1, 1), (3, 1.25, 1, 1.25), (7, 2), (1, 3))


def palette(frame: pd.DataFrame, hue: str = "label") -> dict[Any, str]:
    """Return a colour for each entry of a column: that of the method it names, or of its runs."""
    rows = frame.drop_duplicates(hue).to_dict("records")
    return {row[hue]: colour(row[hue], row.get("method", "")) for row in rows}


def coloured(
    frame: pd.DataFrame, hue: str = "label", colours: Mapping[Any, str] | None = None
) -> dict[str, Any]:
    """Return ``data``, ``hue``, ``hue_order`` and ``palette`` for any seaborn plot.

    The labels become titles that count their unfinished runs, as in
    ``sns.scatterplot(**coloured(frame), x="trainable", y="score")``. ``colours`` replaces some of
    the :func:`palette`.
    """
    names, shades = _names(frame, hue), palette(frame, hue) | dict(colours or {})
    return {
        "data": frame.assign(**{hue: frame[hue].map(names.get)}),
        "hue": hue,
        "hue_order": list(names.values()),
        "palette": {name: shades[label] for label, name in names.items()},
    }


def _names(frame: pd.DataFrame, column: str) -> dict[Any, str]:
    """Return the printed name of each entry of a column, with the count of its unfinished runs."""
    names = {}
    for label, part in frame.groupby(column, sort=False):
        note = unfinished(part)
        names[label] = f"{title(label)} ({note})" if note else str(title(label))
    return names


def _variants(shades: Mapping[str, str], looks: Sequence[Any]) -> dict[str, Any]:
    """Give the labels that share a colour different markers or dashes."""
    used: Counter[str] = Counter()
    chosen = {}
    for name, shade in shades.items():
        chosen[name] = looks[used[shade] % len(looks)]
        used[shade] += 1
    return chosen


def _grid(
    count: int, wrap: int | None, height: float, width: float = _WIDTH, **shared: Any
) -> list[Axes]:
    """Make a figure of some panels, ``wrap`` to a row."""
    import matplotlib.pyplot as plt

    use_style()
    columns = min(wrap or count, count)
    rows = math.ceil(count / columns)
    _, grid = plt.subplots(rows, columns, figsize=(width, rows * height), squeeze=False, **shared)
    for spare in grid.flat[count:]:
        spare.remove()
    return list(grid.flat[:count])


def _panels(
    frame: pd.DataFrame, col: str | list[str] | None, ax: Axes | None, **grid: Any
) -> list[tuple[Axes, pd.DataFrame]]:
    """Cut a frame by ``col``, and give each part titled axes."""
    if col is None:
        return [(ax or _grid(1, **grid)[0], frame)]
    if ax is not None:
        raise InputError("Panels need a figure of their own. Pass col or ax, and not both.")
    parts = list(frame.groupby([col] if isinstance(col, str) else col, sort=False))
    panels = []
    for panel, (keys, part) in zip(_grid(len(parts), **grid), parts, strict=True):
        panel.set_title(", ".join(str(title(key)) for key in keys), fontsize=10)
        panels.append((panel, part))
    return panels


def _draw_levels(
    draw: Callable[..., Any], levels: Mapping[str, float] | None, colours: Mapping[Any, str] | None
) -> None:
    for (label, level), dashes in zip((levels or {}).items(), cycle(("--", ":", "-."))):
        shade = (colours or {}).get(label, colour(label))
        draw(level, color=shade, linestyle=dashes, linewidth=1, label=title(label))


def _finish(axes: Sequence[Axes], settings: Mapping[str, Any], beside: bool) -> Axes:
    """Label the outer axes, and add one legend: beside or above one panel, or below several."""
    for ax in axes:
        ax.set(**settings)
    first = axes[0]
    handles, names = first.get_legend_handles_labels()
    if len(axes) > 1:
        for ax in axes:
            place: Any = ax.get_subplotspec()
            if not place.is_first_col():
                ax.set_ylabel("")
            if place.num1 + place.get_gridspec().ncols < len(axes):
                ax.set_xlabel("")
            else:
                ax.tick_params(labelbottom=True)
        if names:
            first.figure.legend(handles, names, loc="outside lower center", ncols=3, handlelength=3)
    elif names and beside:
        first.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=3)
    elif names:
        first.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, ncols=3)
    return first


def dots(
    frame: pd.DataFrame,
    x: str = "value",
    y: str = "label",
    *,
    hue: str = "label",
    col: str | list[str] | None = None,
    wrap: int | None = None,
    share: bool | str = True,
    levels: Mapping[str, float] | None = None,
    colours: Mapping[Any, str] | None = None,
    height: float | None = None,
    ax: Axes | None = None,
    **settings: Any,
) -> Axes:
    """Draw a strip plot, with a dot for each row and a bar at each mean. Return the first panel.

    A label counts its unfinished runs, and a strip that lacks a value has no bar.

    Args:
        frame: A long frame.
        x: The column of values.
        y: The column of categories. If ``x`` holds text, the two swap and the strips stand upright.
        hue: The column that gives the colours. If it is not the categories, each category has a
            strip for each colour, and there is a legend.
        col: The column, or columns, with a panel for each entry.
        wrap: The most panels in a row.
        share: Whether the panels share the axis of values: ``True``, ``False`` or ``"row"``.
        levels: Values to mark with a dashed line, by label, such as ``{"frozen": 71.2}``.
        colours: Colours by label, in place of the :func:`palette`'s.
        height: The height of a row of panels, in inches.
        ax: The axes to draw on, if there is no ``col``.
        **settings: What ``Axes.set`` takes, such as ``xlabel`` or ``xlim``.
    """
    import seaborn as sns

    upright = pd.api.types.is_string_dtype(frame[x])
    value, category = (y, x) if upright else (x, y)
    along, across = ("y", "x") if upright else ("x", "y")
    look = coloured(frame.reset_index(drop=True), hue, colours)
    data, shades = look.pop("data"), look["palette"]
    dodged = hue != category
    markers = _variants(shades, _MARKERS) if dodged else dict.fromkeys(shades, "o")

    # Each strip has a lane, across which its dots lie in order, so that ties stay apart.
    places, categories = pd.factorize(data[category])
    lanes = len(shades) if dodged else 1
    lane = 0.8 / lanes
    data["_lane"] = places.astype(float)
    if dodged:
        data["_lane"] += lane * (pd.factorize(data[hue])[0] - (lanes - 1) / 2)
    height = height or (3.2 if upright else 0.9 + len(categories) * (0.2 + 0.14 * lanes))
    shared = {f"share{along}": share, f"share{across}": True}
    panels = _panels(data, col, ax, wrap=wrap, height=height, **shared)
    for panel, part in panels:
        strips = part.groupby("_lane")
        spread = (strips.cumcount() + 1) / (strips[value].transform("size") + 1) - 0.5
        points = part.assign(_place=part["_lane"] + 0.75 * lane * spread).dropna(subset=value)
        if len(points):
            marks = {"style": hue, "markers": markers, "s": 20, "alpha": 0.7, "linewidth": 0}
            where = {along: value, across: "_place"}
            sns.scatterplot(points, **where, **look, **marks, legend=False, ax=panel)
        bar = panel.hlines if upright else panel.vlines
        for (name, middle), mean in mean_by(part, [hue, "_lane"], value).dropna().items():
            bar(mean, middle - 0.45 * lane, middle + 0.45 * lane, color=shades[name], linewidth=2)
        if dodged:
            for name, shade in shades.items():
                panel.plot([], [], markers[name], color=shade, markersize=5, label=name)
        _draw_levels(panel.axhline if upright else panel.axvline, levels, colours)
        axis = panel.xaxis if upright else panel.yaxis
        axis.set_ticks(range(len(categories)), [str(title(each)) for each in categories])
        axis.grid(visible=False)
    ends = (-0.5, len(categories) - 0.5)
    usual = {
        f"{along}label": value,
        f"{across}label": "",
        f"{across}lim": ends if upright else ends[::-1],
    }
    return _finish([panel for panel, _ in panels], usual | settings, beside=dodged and not upright)


def lines(
    frame: pd.DataFrame,
    x: str = "x",
    y: str = "value",
    *,
    hue: str = "label",
    col: str | list[str] | None = None,
    wrap: int | None = None,
    share: bool | str = True,
    levels: Mapping[str, float] | None = None,
    colours: Mapping[Any, str] | None = None,
    height: float = 3.2,
    ax: Axes | None = None,
    **settings: Any,
) -> Axes:
    """Draw a faint line for each seed and a full one for their mean. Return the first panel.

    A label counts its unfinished runs. A point that lacks a value has no mean, and has a cross at
    the foot of the plot. A label with an unfinished curve has no mean at all. Labels that share a
    colour differ in their dashes.

    Args:
        frame: A long frame. Without the column ``seed``, it gives only the full lines.
        x: The column of places.
        y: The column of values.
        hue: The column with a line for each entry.
        col: The column, or columns, with a panel for each entry.
        wrap: The most panels in a row.
        share: Whether the panels share the axis of values: ``True``, ``False`` or ``"row"``.
        levels: Values to mark with a dashed line, by label, such as ``{"frozen": 71.2}``.
        colours: Colours by label, in place of the :func:`palette`'s.
        height: The height of a row of panels, in inches.
        ax: The axes to draw on, if there is no ``col``.
        **settings: What ``Axes.set`` takes, such as ``xlabel`` or ``xscale``.
    """
    import seaborn as sns

    look = coloured(frame.reset_index(drop=True), hue, colours)
    data, shades = look.pop("data"), look["palette"]
    dashes = _variants(shades, _DASHES)
    look |= {"x": x, "y": y, "style": hue, "dashes": dashes, "estimator": None, "legend": False}

    def draw(ax: Axes, part: pd.DataFrame, keys: list[str], **marks: Any) -> None:
        points = mean_by(part, [*keys, x], y).sort_index().reset_index()
        # A new piece begins after each NaN, or seaborn would draw across it.
        points["_piece"] = points.groupby(keys).ngroup() + points[y].isna().cumsum()
        if points[y].notna().any():
            sns.lineplot(points.dropna(subset=y), units="_piece", **look, **marks, ax=ax)

    panels = _panels(data, col, ax, wrap=wrap, height=height, sharey=share)
    for panel, part in panels:
        few = part.groupby(hue)[x].nunique().max() <= 20
        marks: dict[str, Any] = {
            "marker": "o" if few else "",
            "markersize": 3.5,
            "markeredgewidth": 0,
        }
        if "seed" in part:
            draw(panel, part, [hue, "seed"], alpha=0.25, linewidth=0.8)
        cut_short = part.loc[part[x].isna(), hue]
        draw(panel, part[~part[hue].isin(cut_short)], [hue], **marks)
        for name, lost in part[part[y].isna() & part[x].notna()].groupby(hue):
            foot = panel.get_xaxis_transform()
            panel.plot(lost[x], [0.03] * len(lost), "x", color=shades[name], transform=foot)
        for name, shade in shades.items():
            panel.plot([], [], color=shade, dashes=dashes[name], label=name, **marks)
        _draw_levels(panel.axhline, levels, colours)
        if (part[x].dropna() % 1 == 0).all():
            panel.locator_params(axis="x", integer=True)
    usual = {"xlabel": x, "ylabel": y}
    return _finish([panel for panel, _ in panels], usual | settings, beside=True)


def _score_name(groups: dict[str, list[Record]], metric: str | None = None) -> str:
    record = next(iter(groups.values()))[0]
    return f"{record.spec.split.capitalize()} {(metric or record.outcome.metric).replace('_', ' ')}"


def plot_seeds(runs: Runs, *, vary: Collection[str] = (), ax: Axes | None = None) -> Axes:
    """Draw a dot for each seed's score, a bar at each mean, and the floor as a dashed line."""
    groups = grouped(runs)
    frame = table(groups, vary)
    floors = frame["floor"].dropna().unique()
    xlabel = f"{_score_name(groups)} (a dot for each seed, a bar at the mean)"
    name = "Best constant answer"
    if len(floors) and (frame["protocol"] == 2).all():  # each seed fits its own
        name, floors = "Majority answer", np.array([frame["floor"].mean()])
    levels = {name: floors[0]} if len(floors) else {}
    ax = dots(frame, "score", levels=levels, xlabel=xlabel, ax=ax)
    for floor in floors[1:]:
        ax.axvline(floor, color=colour(""), linestyle="--", linewidth=1)
    return ax


def plot_curves(
    runs: Runs,
    curve: str | Callable[[Record], Sequence[float | None]] = "loss",
    *,
    x: Sequence[float] | None = None,
    xlabel: str = "Step",
    ylabel: str = "Training loss",
    vary: Collection[str] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw a faint line for each seed, and a full one for their mean.

    Args:
        runs: Records by label.
        curve: The name of a record's curve or probe, or a function that gives a record's values.
        x: Where the values lie. By default, at 1, 2, 3 and so on.
        xlabel: The horizontal axis's label.
        ylabel: The vertical axis's label.
        vary: Parts of the protocol that differ on purpose.
        ax: The axes to draw on.
    """
    frame = curves(runs, curve, None if x is None else list(x), vary=vary)
    return lines(frame, xlabel=xlabel, ylabel=ylabel, ax=ax)


def plot_tuning(runs: Runs, *, vary: Collection[str] = (), ax: Axes | None = None) -> Axes:
    """Draw what each method's learning rate was chosen by, a score or a loss, against that rate.

    A cross marks a trial that did not finish. A method that takes no steps is a dashed level.
    """
    given = runs.values() if isinstance(runs, Mapping) else ()
    criteria = {each.by for each in given if isinstance(each, Tuning)} or {"score"}
    if len(criteria) > 1:
        raise InputError(f"These rates were chosen by {sorted(criteria)}. Plot them apart.")
    (by,) = criteria
    groups = grouped(runs)
    frame = table(groups, vary, value=by)
    level = (frame["steps"] == 0) & frame["value"].notna()
    ax = lines(
        frame[~level],
        "lr",
        levels=mean_by(frame[level], ["label"], "value").to_dict(),
        colours=palette(frame),
        xscale="log",
        xlabel="Learning rate",
        ylabel=_score_name(groups, None if by == "score" else by.removeprefix("validation_")),
        ax=ax,
    )
    if frame["lr"].max() > 10 * frame["lr"].min():  # a label at every tick would collide
        from matplotlib.ticker import LogLocator

        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
    return ax


def plot_heatmap(
    rows: Sequence[Sequence[float]] | np.ndarray,
    *,
    xlabel: str,
    ylabel: str,
    label: str,
    xticks: Sequence[object] | None = None,
    yticks: Sequence[object] | None = None,
    limits: tuple[float, float] | None = None,
    form: str = ".0f",
    ax: Axes | None = None,
) -> Axes:
    """Draw a matrix, with its values written in if it is small. Short rows end in blanks.

    Args:
        rows: The values, such as a sequence's ``curves["scores"]``.
        xlabel: What the columns are.
        ylabel: What the rows are.
        label: What the values are. With an empty label there is no colour bar.
        xticks: The columns' names. By default they count from 1.
        yticks: The rows' names.
        limits: The values at the ends of the colour scale.
        form: The format of the written values.
        ax: The axes to draw on.
    """
    import seaborn as sns

    ax = ax or _grid(1, None, height=3.6, width=5.2)[0]
    matrix = pd.DataFrame([dict(enumerate(row)) for row in rows], dtype=float)
    height, width = matrix.shape
    matrix.index = range(1, height + 1) if yticks is None else list(yticks)[:height]
    matrix.columns = range(1, width + 1) if xticks is None else list(xticks)[:width]
    if matrix.isna().all(axis=None):
        ax.text(0.5, 0.5, "No values", ha="center", va="center", transform=ax.transAxes)
        limits = limits or (0, 1)
    low, high = limits or (None, None)
    sns.heatmap(
        matrix,
        vmin=low,
        vmax=high,
        cmap="Blues",
        annot=bool(form) and max(height, width) <= 12,
        fmt=form,
        cbar=bool(label),
        cbar_kws={"label": label},
        xticklabels=math.ceil(width / 15),
        yticklabels=math.ceil(height / 15),
        ax=ax,
    )
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.tick_params(axis="y", rotation=0)
    ax.grid(visible=False)
    return ax


def heatmaps(
    matrices: Mapping[str, Any],
    *,
    label: str,
    limits: tuple[float, float],
    wrap: int | None = None,
    height: float = 2.4,
    **each: Any,
) -> Axes:
    """Draw several matrices with one colour bar, and return the first panel.

    Args:
        matrices: Matrices by title. The NaN of a run that did not finish gives an empty panel.
        label: What the values are.
        limits: The values at the ends of the colour scale.
        wrap: The most panels in a row.
        height: The height of a row of panels, in inches.
        **each: What :func:`plot_heatmap` takes. With ``form=""``, no values are written in.
    """
    axes = _grid(len(matrices), wrap, height)
    for ax, (name, rows) in zip(axes, matrices.items(), strict=True):
        plot_heatmap(
            [[math.nan]] if isinstance(rows, float) else rows,
            label="",
            limits=limits,
            ax=ax,
            **each,
        )
        ax.set_title(title(name), fontsize=10)
        place: Any = ax.get_subplotspec()
        ax.tick_params(labelleft=place.is_first_col(), labelsize=8)
    axes[0].figure.colorbar(axes[0].collections[0], ax=axes, label=label)
    return _finish(axes, {}, beside=False)
