"""Tables, plots, intervals and verdicts."""

from adapterbook.report.claims import claim
from adapterbook.report.glue import glue
from adapterbook.report.intervals import Estimate, paired, verdict
from adapterbook.report.plots import plot_curves, plot_heatmap, plot_seeds, plot_tuning
from adapterbook.report.published import published
from adapterbook.report.style import colour, title, use_style
from adapterbook.report.tables import summary, table

__all__ = [
    "Estimate",
    "claim",
    "colour",
    "glue",
    "paired",
    "plot_curves",
    "plot_heatmap",
    "plot_seeds",
    "plot_tuning",
    "published",
    "summary",
    "table",
    "title",
    "use_style",
    "verdict",
]
