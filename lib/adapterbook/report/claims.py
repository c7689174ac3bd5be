"""The papers' claims: a notebook states each verdict, and ``adapterbook claims`` collects them."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT, check_format
from adapterbook.report.glue import glue
from adapterbook.report.intervals import Estimate, Expect, signed, verdict
from adapterbook.runs.files import read_text
from adapterbook.runs.places import book_root, own_folder
from adapterbook.runs.settings import SCALES

_MEASURED = ("verdict", "effect", "interval", "seeds", "detectable", "scale")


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
        **{key: getattr(estimate, key, None) for key in _MEASURED[1:-1]},
    }
    shown = {"text/markdown": text, "text/plain": text.replace("**", "")}
    display(shown, raw=True, metadata={"adapterbook": {"claim": mark}})
    glue(name, found)


def collect(results_dir: str | Path | None = None) -> list[dict[str, Any]]:
    """List every claim, with what its notebook last computed, or as ``untested``."""
    from adapterbook.book import stored

    root = book_root()
    return verdicts(stored.current(root, own_folder(root, results_dir)))


def verdicts(notebooks: Mapping[Path, Any]) -> list[dict[str, Any]]:
    """Return what :func:`collect` does, for notebooks that have been read already."""
    from adapterbook.book import stored

    blank = {**dict.fromkeys(_MEASURED), "verdict": "untested", "notebook": None}
    rows: dict[str, dict[str, Any]] = {
        name: {"id": name, **blank, **fields} for name, fields in questions().items()
    }
    for path, notebook in notebooks.items():
        for mark in stored.marks(notebook, "claim"):
            check_format(mark["format"], f"A verdict in {path}")
            if mark["id"] not in rows:
                raise InputError(f"{path}: {unknown('claim', mark['id'], rows)}")
            row = rows[mark["id"]]
            if row["notebook"]:
                raise InputError(
                    f"{mark['id']} has two verdicts, in {row['notebook']} and {path}. Keep one."
                )
            row.update({key: mark[key] for key in _MEASURED}, notebook=path.as_posix())
    return list(rows.values())


def as_text(rows: Sequence[dict[str, Any]]) -> str:
    """Lay claims out in columns, with a count of each verdict."""
    lines = [["id", "verdict", "effect", "interval", "seeds", "notebook"]]
    for row in rows:
        effect = "-" if row["effect"] is None else signed(row["effect"], row["interval"])
        interval = " to ".join(signed(end, row["interval"]) for end in row["interval"] or ()) or "-"
        rest = (str(row[key] or "-") for key in ("seeds", "notebook"))
        lines.append([row["id"], row["verdict"], effect, interval, *rest])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    counts = Counter(row["verdict"] for row in rows)
    return "\n".join([*body, "", ", ".join(f"{count} {name}" for name, count in counts.items())])
