"""Tables, plots, intervals and verdicts, made from records. Nothing here trains.

:func:`table`, :func:`results` and :func:`curves` turn records into a long DataFrame, and
:func:`stack` joins such frames. :func:`dots`, :func:`lines`, :func:`means` and :func:`gap` then
draw, tabulate and compare them::

    frame = report.results(pruned, ["low", "middle", "high"], "kept")
    report.dots(frame, col="kept", xlabel="Test accuracy")
    report.means(frame, columns="kept")
    report.gap(frame, "coto", "lora")

A run that diverged, failed or is untrained stays in every frame. Plots and tables count it under
its label, and take no mean over the remaining seeds.
"""

from adapterbook.report.claims import (
    ABOVE,
    MORE,
    RAISES,
    Gate,
    claim,
    gate,
    glue,
    glue_gap,
    glue_tuning,
    set_aside,
)
from adapterbook.report.intervals import Estimate, average, gap, paired, verdict
from adapterbook.report.plots import (
    coloured,
    dots,
    heatmaps,
    lines,
    palette,
    plot_curves,
    plot_heatmap,
    plot_seeds,
    plot_tuning,
)
from adapterbook.report.style import colour, title, use_style
from adapterbook.report.tables import (
    curves,
    first,
    found,
    less_first,
    means,
    pairs,
    published,
    results,
    stack,
    summary,
    table,
)

__all__ = [
    "ABOVE",
    "MORE",
    "RAISES",
    "Estimate",
    "Gate",
    "average",
    "claim",
    "colour",
    "coloured",
    "curves",
    "dots",
    "first",
    "found",
    "gap",
    "gate",
    "glue",
    "glue_gap",
    "glue_tuning",
    "heatmaps",
    "less_first",
    "lines",
    "means",
    "paired",
    "pairs",
    "palette",
    "plot_curves",
    "plot_heatmap",
    "plot_seeds",
    "plot_tuning",
    "published",
    "results",
    "set_aside",
    "stack",
    "summary",
    "table",
    "title",
    "use_style",
    "verdict",
]
