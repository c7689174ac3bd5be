"""What a notebook stores for the book: gates, verdicts, and the values that its prose quotes."""

import csv
import io
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT
from adapterbook.report.intervals import Estimate, Expect, average, p_value, paired, verdict
from adapterbook.report.style import title
from adapterbook.report.tables import Measure, measured
from adapterbook.runs.files import read_text
from adapterbook.runs.places import book_root
from adapterbook.runs.record import Record
from adapterbook.runs.settings import SCALES
from adapterbook.runs.tuning import Tuning

_PREFIX = "application/papermill.record/"
_RULINGS = ("withdrawn", "by construction", "untested")
#: The words of :func:`glue_gap`: for a score, a level, an amount, and an effect.
AHEAD = ("is ahead of", "is behind", "cannot be told from")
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


def rule(row: Mapping[str, str]) -> tuple[Any, float, float | None]:
    """Return the direction, the bound and the margin that a row of ``claims.csv`` fixes."""
    try:
        bound, margin = (float(row.get(name) or 0) for name in ("bound", "margin"))
    except ValueError:
        bound = margin = math.nan
    if not (math.isfinite(bound) and 0 <= margin < math.inf):
        raise InputError(
            f"In book/claims.csv, the test {row['primary_test']!r} needs a number as its bound, "
            "and a positive one as its margin."
        )
    return row.get("expect") or None, bound, margin or None


@dataclass(frozen=True)
class Gate:
    """What :func:`gate` found. None fails in a dry run or at smoke scale, so that the rest runs."""

    text: str
    failed: bool


def gate(
    statement: str,
    runs: Sequence[Record],
    value: Measure = "score",
    *,
    less: Sequence[Record] = (),
    vary: Collection[str] = (),
    above: float = -math.inf,
    below: float = math.inf,
    scale: str,
) -> Gate:
    """Show whether a set-up is fit for a test, by a mean over pilot runs.

    Args:
        statement: What must hold, in words.
        runs: One label's records from ``Lab.pilot``, or from a study of those. Several data sets
            are averaged within each seed.
        value: What to measure in each.
        less: Another label's, whose values are subtracted seed by seed.
        vary: Parts of the protocol in which those differ on purpose.
        above: What the mean must exceed.
        below: What it must stay under.
        scale: The lab's scale.
    """
    from IPython.display import display

    records = [*runs, *less]
    specs = [spec for record in records for spec in (record.spec, *record.spec.runs)]
    if not runs or not all(spec.is_pilot for spec in specs):
        raise InputError("A gate reads validation data and pilot seeds. Give it Lab.pilot's runs.")
    limits = {"above": above, "below": below}
    needs = " and ".join(f"{side} {at:g}" for side, at in limits.items() if math.isfinite(at))
    if not needs:
        raise InputError("A gate needs a threshold. Pass above or below.")

    def on(name: str) -> Estimate:
        own, others = ([r for r in side if r.spec.data.name == name] for side in (runs, less))
        if less:
            return paired(own, others, value, vary)
        return Estimate([measured(record, value) for record in own])

    found = average(map(on, dict.fromkeys(record.spec.data.name for record in records)))
    passed = found.effect is not None and above < found.effect < below
    state = "passed" if passed else "failed"
    if scale == "smoke" or any(record.outcome.status == "untrained" for record in records):
        state = "not judged"
    each = ", ".join(f"{one:.4g}" if math.isfinite(one) else "no value" for one in found.values)
    mean = "none" if found.effect is None else f"{found.effect:.4g}"
    text = f"Gate {state}: {statement}. The mean must lie {needs}, and is {mean} (pilots: {each})."
    mark = {"format": FORMAT, "state": state, "records": [record.spec.key for record in records]}
    shown = {
        "text/markdown": text.replace(f"Gate {state}:", f"**Gate {state}:**"),
        "text/plain": text,
    }
    display(shown, raw=True, metadata={"adapterbook": {"gate": mark}})
    return Gate(text, state == "failed")


def claim(
    name: str,
    estimate: Estimate | None = None,
    expect: Expect = None,
    bound: float = 0.0,
    *,
    scale: str,
    gates: Sequence[Gate] = (),
    frozen: Sequence[Record] = (),
    caveat: str | None = None,
) -> None:
    """Show a claim's verdict, store it in the notebook, and glue it under the claim's id.

    With ``gates``, the claim is judged under protocol 2: by the direction, bound and margin in
    ``book/claims.csv``, and only if both arms reach their floor.

    Args:
        name: The claim's id in ``book/claims.csv``.
        estimate: The effect that its primary test measures. A descriptive claim needs none, and
            nor does one whose gate has failed.
        expect: The claim's direction, as for :func:`~adapterbook.report.verdict`.
        bound: Its threshold, or the width of ``"within"``.
        scale: The lab's scale. At ``smoke`` scale there is no verdict.
        gates: What :func:`gate` returned. If one has failed, the claim is out of reach.
        frozen: The frozen model's runs, whose mean score is a second floor.
        caveat: What a reader must know beside the verdict. The table of claims shows it too.
    """
    row, margin = _row(name), None
    if failed := [each.text for each in gates if each.failed]:
        return _store(name, "out of reach", None, scale, reason=" ".join(failed))
    test = row["primary_test"]
    if (test == "descriptive") != (expect is None) or (expect and not estimate):
        needs = "takes no `expect`" if test == "descriptive" else "needs an estimate and `expect`"
        raise InputError(f"The primary test of {name} is {test!r}, so it {needs}.")
    if estimate is None or expect is None:
        return _store(name, "descriptive", estimate, scale, reason=caveat)
    if estimate.protocol not in (None, 2 if gates else 1) or (frozen and not gates):
        raise InputError(f"{name} needs both gates and runs under protocol 2, or neither.")
    if gates:
        *fixed, margin = rule(row)
        if fixed != [expect, bound] or (expect != "within" and not margin):
            raise InputError(
                f"Fix the test of {name} before it runs: in book/claims.csv, it needs expect "
                f"{expect}, bound {bound:g} and, unless it is a test of 'within', a margin."
            )
        if reason := _under_floor(estimate, frozen):
            return _store(name, "withdrawn", estimate, scale, reason=reason)
    found, p = verdict(estimate, expect, bound, margin), None
    wanted = bound + (margin or 0) * (1 if expect == ">" else -1)
    if found == "not reproduced":
        bound = wanted
    elif margin and found == "supported" and verdict(estimate, expect, wanted) == "contradicted":
        caveat = f"The effect falls short of the margin of {margin:g}. {caveat or ''}".strip()
    if estimate.effect is not None and estimate.interval:
        p = p_value(estimate.effect, estimate.error, estimate.freedom, expect, bound)
    protocol = 2 if gates else 1
    return _store(
        name, found, estimate, scale, p=p, margin=margin, reason=caveat, protocol=protocol
    )


def _under_floor(estimate: Estimate, frozen: Sequence[Record]) -> str | None:
    if frozen and math.isnan(estimate.lowest) and not estimate.diverged:
        raise InputError("This estimate does not know its arms' scores. Use paired or gap.")
    floors = {"the majority answer": estimate.floor}
    if frozen:
        floors["the frozen model"] = fmean(record.score for record in frozen)
    for what, floor in floors.items():
        if estimate.lowest < floor - 1e-9:
            return f"The weaker side scores {estimate.lowest:.1f}, under the {floor:.1f} of {what}."
    return None


def set_aside(
    name: str,
    ruling: Literal["withdrawn", "by construction", "untested"],
    reason: str,
    estimate: Estimate | None = None,
    *,
    scale: str,
) -> None:
    """Show, in place of :func:`claim`, why an experiment is no evidence on a claim.

    Args:
        name: The claim's id in ``book/claims.csv``.
        ruling: ``withdrawn`` if the experiment cannot bear a verdict, ``by construction`` if it
            could not have come out otherwise, and ``untested`` if it is not the claim's test.
        reason: Why, in a sentence or two. The table of claims shows it too.
        estimate: What was measured all the same.
        scale: The lab's scale.
    """
    if ruling not in _RULINGS:
        raise unknown("ruling", ruling, _RULINGS)
    _store(name, ruling, estimate, scale, reason=reason)


def _row(name: str) -> dict[str, str]:
    known = questions()
    if name not in known:
        raise unknown("claim", name, known)
    return known[name]


def _store(name: str, found: str, estimate: Estimate | None, scale: str, **more: Any) -> None:
    from IPython.display import display

    test = _row(name)["primary_test"]
    if scale not in SCALES:
        raise unknown("scale", scale, SCALES)
    if scale == "smoke":
        display({"text/plain": f"{name}: no verdict at smoke scale."}, raw=True)
        glue(name, "untested")
        return

    text = f"**{found.capitalize()}** at {scale} scale."
    if test != "descriptive":
        text += f" Test: {test}."
    if more.get("margin"):
        text += f" Margin: {more['margin']:g}."
    if more.get("reason"):
        text += f" {more['reason']}"
    if estimate:
        text += f" {'Measured, and not counted' if found in _RULINGS else 'Measured'}: {estimate}."
        if found == "inconclusive" and estimate.detectable:
            size = estimate.format(estimate.detectable).lstrip("+")
            text += (
                f" This many {estimate.over} would detect an effect of {size} four times in five."
            )
    if found in ("withdrawn", "untested"):  # no table may pass its number off as the test's
        estimate = None
    mark = {
        "format": FORMAT,
        "id": name,
        "verdict": found,
        "scale": scale,
        **{
            key: getattr(estimate, key, None)
            for key in ("effect", "interval", "seeds", "detectable")
        },
        **{key: more[key] for key in ("p", "reason", "protocol") if more.get(key) is not None},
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


def glue_gap(key: str, gap: Estimate, words: tuple[str, str, str] = AHEAD) -> None:
    """Glue a difference as ``KEY_gap``, and as ``KEY`` words for above, below or around zero.

    If an arm scores under its floor, ``KEY_caveat`` says so.
    """
    order = ("supported", "contradicted", "inconclusive")
    glue(key, words[order.index(verdict(gap, ">"))])
    glue(f"{key}_gap", gap)
    if caveat := _under_floor(gap, ()):
        glue(f"{key}_caveat", caveat)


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
