"""General plots. Each draws on ``ax``, or on a new figure, and returns the axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from adapterbook.errors import unknown
from adapterbook.report import sections
from adapterbook.report.style import title, use_style
from adapterbook.report.tables import Runs, check_protocol, grouped, table
from adapterbook.runs import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = ("-", "--", ":", "-.")


def _axes(ax: Axes | None, **figure: Any) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    use_style()
    return plt.subplots(**figure)[1]


def _looks(groups: dict[str, list[Record]]) -> dict[str, dict[str, Any]]:
    """Give each label its method's colour, and variants of one method different dashes."""
    used: Counter[str] = Counter()
    looks = {}
    for label, shade in sections.shades(groups).items():
        looks[label] = {"color": shade, "linestyle": _DASHES[used[shade] % len(_DASHES)]}
        used[shade] += 1
    return looks


def _score_name(groups: dict[str, list[Record]]) -> str:
    record = next(iter(groups.values()))[0]
    return f"{record.spec.split.capitalize()} {record.outcome.metric.replace('_', ' ')}"


def _legend(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot_seeds(runs: Runs, *, vary: Collection[str] = (), ax: Axes | None = None) -> Axes:
    """Draw a dot for each seed's score, a bar at each mean, and the floor as a dashed line."""
    groups = grouped(runs)
    frame, ax = table(groups, vary), _axes(ax, figsize=(6.8, 1.1 + 0.38 * len(groups)))
    xlabel = f"{_score_name(groups)} (a dot for each seed, a bar at the mean)"
    sections.draw_dots(ax, sections.values(groups), sections.shades(groups), xlabel)
    for index, floor in enumerate(frame["floor"].dropna().unique()):
        name = "_" if index else "Best constant answer"
        ax.axvline(floor, color="#555555", linestyle="--", linewidth=1, label=name)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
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
    from matplotlib.ticker import MaxNLocator

    def values(record: Record) -> Any:
        known = {**record.outcome.probes, **record.outcome.curves}
        if record.outcome.status == "diverged":
            return known.get(curve, []) if isinstance(curve, str) else []
        if callable(curve):
            return curve(record)
        if curve not in known:
            raise unknown("curve", curve, known)
        return known[curve]

    groups = grouped(runs)
    check_protocol((record for group in groups.values() for record in group), vary)
    ax = _axes(ax)
    for label, look in _looks(groups).items():
        lines = _padded([values(record) for record in groups[label]])
        places = np.arange(1, lines.shape[1] + 1) if x is None else x[: lines.shape[1]]
        diverged = sum(record.outcome.status == "diverged" for record in groups[label])
        if not lines.size and not diverged:
            continue
        name = sections.named(label, diverged)
        ax.plot(places, lines.T, alpha=0.25, linewidth=0.8, **look)
        marker = "o" if len(places) <= 20 else None
        ax.plot(places, lines.mean(axis=0), label=name, marker=marker, markersize=4, **look)
    if x is None:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    _legend(ax)
    return ax


def plot_tuning(runs: Runs, *, vary: Collection[str] = (), ax: Axes | None = None) -> Axes:
    """Draw each method's score against its learning rate. A cross marks a diverged trial."""
    groups = grouped(runs)
    frame, ax = table(groups, vary), _axes(ax)
    for label, look in _looks(groups).items():
        part = frame[frame["label"] == label].sort_values("lr")
        if not part["steps"].any():
            ax.axhline(part["score"].mean(), label=title(label), **look)
            continue
        ax.plot(part["lr"], part["score"], marker="o", markersize=4, label=title(label), **look)
        lost = part.loc[part["status"] == "diverged", "lr"]
        foot = ax.get_xaxis_transform()
        ax.plot(lost, [0.03] * len(lost), "x", color=look["color"], transform=foot)
    if (frame["status"] == "diverged").any():
        ax.plot([], [], "x", color="#555555", label="Diverged")
    ax.set(xscale="log", xlabel="Learning rate", ylabel=_score_name(groups))
    _legend(ax)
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
        label: What the values are.
        xticks: The columns' names. By default they count from 1.
        yticks: The rows' names.
        limits: The values at the ends of the colour scale.
        form: The format of the written values.
        ax: The axes to draw on.
    """
    matrix, ax = _padded(rows), _axes(ax, figsize=(5.2, 3.6))
    low, high = limits or (None, None)
    image = ax.imshow(matrix, cmap="Blues", vmin=low, vmax=high, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=label)
    for axis, names, count in zip(
        (ax.yaxis, ax.xaxis), (yticks, xticks), matrix.shape, strict=True
    ):
        places = range(0, count, -(-count // 15))
        axis.set_ticks(places, [str(i + 1 if names is None else names[i]) for i in places])
    if max(matrix.shape) <= 12:
        shades = np.asarray(image.norm(np.ma.masked_invalid(matrix)))
        for (row, column), value in np.ndenumerate(matrix):
            if np.isfinite(value):
                ink = "white" if shades[row, column] > 0.6 else "black"
                ax.text(column, row, format(value, form), ha="center", va="center", color=ink)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.grid(visible=False)
    return ax


def _padded(rows: Any) -> np.ndarray:
    """Stack rows of unequal length, with NaN for what is absent."""
    width = max(map(len, rows))
    return np.array([[*row, *[None] * (width - len(row))] for row in rows], dtype=float)
