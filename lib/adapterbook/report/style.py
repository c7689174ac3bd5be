"""The look of the book's figures: one colour and one name for each method."""

from adapterbook.report.describe import describe_in_notebooks
from adapterbook.runs.registry import METHODS, Registration


def colour(label: object, method: str = "") -> str:
    """Return the colour of a label that names a method, or else that of ``method``."""
    for name, registered in METHODS.items():
        if str(label).lower() in (name, title(name).lower()):
            return registered.colour
    return colour(method) if method else Registration.colour


def title(label: str) -> str:
    """Return a method's printed name. Any other label is left as it is."""
    return (METHODS[label].title or label) if label in METHODS else label


def use_style() -> None:
    """Style all later figures, on a white ground for dark themes, and keep tables' cells whole."""
    import matplotlib as mpl
    import pandas as pd
    from cycler import cycler

    describe_in_notebooks()
    pd.set_option("display.max_colwidth", None)  # or a long list of seeds is cut short
    five = ("lora", "coto", "lift", "adamss", "sd_lora", "pfd")
    mpl.rc("figure", figsize=(6.8, 3.4), dpi=110, facecolor="white")
    mpl.rc("figure.constrained_layout", use=True)
    mpl.rc("savefig", facecolor="white", transparent=False)
    mpl.rc("font", size=10)
    mpl.rc("axes", facecolor="white", edgecolor="#555555", grid=True, axisbelow=True)
    mpl.rc("axes", titlesize=11, titlelocation="left")
    mpl.rc("axes", prop_cycle=cycler(color=[colour(method) for method in five]))
    mpl.rc("axes.spines", top=False, right=False)
    mpl.rc("grid", color="#e6e6e6", linewidth=0.8)
    mpl.rc("legend", frameon=False, fontsize=9)
