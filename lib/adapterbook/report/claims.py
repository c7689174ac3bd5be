"""What a notebook stores for the book: its verdicts, and the values that its prose quotes."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT
from adapterbook.report.intervals import Estimate, Expect, verdict
from adapterbook.report.style import title
from adapterbook.runs.files import read_text
from adapterbook.runs.places import book_root
from adapterbook.runs.settings import SCALES
from adapterbook.runs.tuning import Tuning

_PREFIX = "application/papermill.record/"
#: Other words for :func:`glue_gap`: for a level, an amount, and an effect.
ABOVE = ("above", "below", "not clearly above or below")
MORE = ("more than", "less than", "not clearly more or less than")
RAISES = ("raises", "lowers", "has no clear effect on")


def questions() -> dict[str, dict[str, str]]:
    """Return each claim's question, primary test and published effect, by id."""
    path = book_root() / "book" / "claims.csv"
    rows = list(csv.DictReader(io.StringIO(read_text(path))))
    if not rows or any("id" not in row or None in (*row, *row.values()) for row in rows):
        raise InputError(f"{path} is cut short or damaged. Restore it.")
    return {row.pop("id"): row for row in rows}


def claim(
    name: str,
    estimate: Estimate | None = None,
    expect: Expect = None,
    bound: float = 0.0,
    *,
    scale: str,
) -> None:
    """Show a claim's verdict, store it in the notebook, and glue it under the claim's id.

    Args:
        name: The claim's id in ``book/claims.csv``.
        estimate: The effect that its primary test measures. A descriptive claim needs none.
        expect: The claim's direction, as for :func:`~adapterbook.report.verdict`.
        bound: Its threshold or margin.
        scale: The lab's scale. At ``smoke`` scale there is no verdict.
    """
    from IPython.display import display

    known = questions()
    if name not in known:
        raise unknown("claim", name, known)
    if scale not in SCALES:
        raise unknown("scale", scale, SCALES)
    test = known[name]["primary_test"]
    if (test == "descriptive") != (expect is None) or (expect and not estimate):
        needs = "takes no `expect`" if test == "descriptive" else "needs an estimate and `expect`"
        raise InputError(f"The primary test of {name} is {test!r}, so it {needs}.")
    found = verdict(estimate, expect, bound) if estimate else "descriptive"
    if scale == "smoke":
        display({"text/plain": f"{name}: no verdict at smoke scale."}, raw=True)
        glue(name, "untested")
        return

    text = f"**{found.capitalize()}** at {scale} scale."
    if expect:
        text += f" Test: {test}."
    if estimate:
        text += f" Measured: {estimate}."
        if found == "inconclusive" and estimate.detectable:
            size = estimate.format(estimate.detectable).lstrip("+")
            text += (
                f" This many {estimate.over} would detect an effect of {size} four times in five."
            )
    mark = {
        "format": FORMAT,
        "id": name,
        "verdict": found,
        "scale": scale,
        **{
            key: getattr(estimate, key, None)
            for key in ("effect", "interval", "seeds", "detectable")
        },
    }
    shown = {"text/markdown": text, "text/plain": text.replace("**", "")}
    display(shown, raw=True, metadata={"adapterbook": {"claim": mark}})
    glue(name, found)


def glue(key: str, value: Any) -> None:
    """Store a value unseen, for prose to quote as ``{glue:text}`key:.1f```.

    This writes what ``myst_nb.glue`` does, and needs only IPython.
    """
    from IPython.display import display

    if hasattr(value, "item"):  # a NumPy scalar would be stored as np.float64(...)
        value = value.item()
    metadata = {"scrapbook": {"name": key, "mime_prefix": _PREFIX}}
    # The book reads this as a literal if it can, so a bare 262,144 would print as a tuple.
    text = repr(value) if isinstance(value, str) else str(value)
    display({f"{_PREFIX}text/plain": text}, raw=True, metadata=metadata)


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
