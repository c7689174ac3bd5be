"""A figure in words, for readers who cannot see it. The book takes these as alt text."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.text import Text


def describe(figure: Figure) -> str:
    """Name a figure's kind of plot, its panels, what its axes measure, and what it compares."""
    bars = [ax for ax in figure.axes if ax.get_label() == "<colorbar>"]
    panels = [ax for ax in figure.axes if ax not in bars]
    legends = filter(None, [*figure.legends, *(ax.get_legend() for ax in panels)])
    parts = {
        "Title": [figure.get_suptitle()],
        "Panels" if len(panels) > 1 else "Heading": [
            ax.get_title(side) for ax in panels for side in ("left", "center")
        ],
        "Horizontal axis": [figure.get_supxlabel(), *(w for p in panels for w in _words(p.xaxis))],
        "Vertical axis": [figure.get_supylabel(), *(w for p in panels for w in _words(p.yaxis))],
        "Colour": [ax.get_ylabel() or ax.get_xlabel() for ax in bars],
        "Labels": _names(text for ax in panels for text in ax.texts),
        "Legend": [text.get_text() for legend in legends for text in legend.get_texts()],
    }
    kinds = _listed(map(_kind, panels), " and ").capitalize() or "An empty figure"
    opening = f"{kinds} in {len(panels)} panels." if len(panels) > 1 else f"{kinds}."
    rest = [f"{name}: {_listed(words)}." for name, words in parts.items() if any(words)]
    return " ".join([opening, *rest])


def describe_in_notebooks() -> None:
    """Store that description as a figure's plain text, in place of its size in pixels."""
    from matplotlib.figure import FigureBase

    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        # The inline backend, when it starts, removes whatever is registered for Figure itself.
        bundles = shell.display_formatter.mimebundle_formatter
        bundles.for_type(FigureBase, lambda figure: {"text/plain": describe(figure.figure)})


def _kind(ax: Axes) -> str:
    from matplotlib.collections import PathCollection, QuadMesh
    from matplotlib.container import BarContainer

    marks = {type(each) for each in ax.collections}
    if any(len(image.get_shape()) == 3 for image in ax.images):
        return "pictures"
    if ax.images or QuadMesh in marks:
        return "heat map"
    if any(isinstance(each, BarContainer) for each in ax.containers):
        return "bar chart"
    if PathCollection in marks or all(line.get_linestyle() == "None" for line in ax.lines):
        return "dot plot" if marks or ax.lines else ""
    return "line plot"


def _words(axis: Axis) -> list[str]:
    """Return an axis's label, and those of its ticks that are names."""
    return [axis.get_label_text(), *_names(axis.get_ticklabels())]


def _names(texts: Iterable[Text]) -> list[str]:
    """Return the texts that are more than numbers."""
    shown = (text.get_text().replace(r"\mathdefault", "").replace(r"\times", "") for text in texts)
    return [text for text in shown if re.search(r"[A-Za-z]{2}", text)]


def _listed(words: Iterable[str], between: str = "; ") -> str:
    plain = (" ".join(re.sub(r"[$\\{}]", "", word).split()) for word in words)
    return between.join(dict.fromkeys(filter(None, plain)))
