"""The winner, and what to tell the user about it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import cast

import numpy as np

from adapterbook.compare.arms import BASELINE, CONTROLS, FLOOR
from adapterbook.report import Estimate, title
from adapterbook.report.intervals import LEVEL
from adapterbook.runs import Record

Finals = Mapping[str, Sequence[Record]]
Span = tuple[float, float]
_Z = 1.96  # standard errors on each side of a 95% interval
_MORE = "More minutes buy more steps and seeds, which could change this."


@dataclass(frozen=True)
class Advice:
    """A recommendation in plain words, and the method that it names, if any."""

    method: str | None
    headline: str
    reasons: tuple[str, ...] = ()

    def _repr_markdown_(self) -> str:
        return " ".join([f"**{self.headline}**", *self.reasons])


def validation(record: Record) -> float:
    """Return a final run's score on validation data."""
    return record.outcome.metrics["validation"]


def complete(final: Finals) -> dict[str, Sequence[Record]]:
    """Keep the methods of which every seed finished."""
    return {name: runs for name, runs in final.items() if runs and all(r.finished for r in runs)}


def winner(final: Finals) -> str | None:
    """Name the method with the best mean on validation data. A tie goes to the simpler one."""
    means = {name: fmean(map(validation, runs)) for name, runs in complete(final).items()}
    return max(means, key=lambda name: round(means[name], 9), default=None)


def _span(values: Sequence[float], noise: float, tail: float, least: float = 0.0) -> Span:
    """Return the interval of a mean over seeds, to which the choice of rows adds a variance.

    The degrees of freedom are Satterthwaite's. The seeds' spread is taken to be ``least`` or more.
    """
    from scipy import stats

    seeds = len(values)
    between = max(stdev(values), least) ** 2 / seeds if seeds > 1 else 0.0
    freedom = (seeds - 1) * (1 + noise / between) ** 2 if between else math.inf
    half = float(stats.t.ppf(1 - tail, freedom)) * math.sqrt(between + noise)
    return fmean(values) - half, fmean(values) + half


def _marks(runs: Sequence[Record]) -> np.ndarray | None:
    """Return each test row's mean score over the seeds, if the records have that."""
    marks = [run.outcome.marks.scores for run in runs if run.outcome.marks]
    return np.mean(marks, axis=0) if len(marks) == len(runs) else None


def _noise(scores: np.ndarray) -> float:
    """Return the variance of a mean over rows. Rows that all agree could hide two that do not."""
    return max(float(scores.var()) / len(scores), 2 * (100 / len(scores)) ** 2)


def score_span(runs: Sequence[Record]) -> tuple[Estimate, Span]:
    """Return a method's test scores, and their mean's 95% interval within the metric's range."""
    scores, marks = [run.score for run in runs], _marks(runs)
    least = -100 if runs[0].outcome.metric == "pearson" else 0
    noise = (luck(runs[0], fmean(scores)) / _Z) ** 2 if marks is None else _noise(marks)
    low, high = _span(scores, noise, (1 - LEVEL) / 2)
    return Estimate(scores), (max(low, least), min(high, 100))


def lead_span(final: Finals, name: str, other: str) -> tuple[Estimate, Span]:
    """Return one method's test scores minus another's, and their mean's 95% interval.

    Scores are paired by seed and by row. A floor has one run, which stands for every seed. The
    interval is widened for the number of methods (Bonferroni). Accuracy changes by whole rows, so
    a few seeds can agree exactly by chance. Their spread is therefore taken to be at least the
    error of rounding two scores to whole rows.
    """
    ours, theirs = final[name], final[other]
    lead = Estimate(np.subtract([r.score for r in ours], [r.score for r in theirs]).tolist())
    first, second = _marks(ours), _marks(theirs)
    noise = 0.0 if first is None or second is None else _noise(first - second)
    if lead.seeds < 2 and first is None:
        return lead, (-100, 100)
    whole_rows = ours[0].outcome.metric == "accuracy"
    least = 100 / scored_rows(ours[0]) / math.sqrt(6) if whole_rows else 0.0
    return lead, _span(lead.values, noise, (1 - LEVEL) / 2 / (len(final) - 1), least)


def differences(final: Finals, other: str) -> dict[str, tuple[Estimate, Span]]:
    """Return each finished method's lead over another, if that one finished."""
    done = complete(final)
    return {name: lead_span(final, name, other) for name in done if other in done and name != other}


def phrase(name: str, run: Record) -> str:
    """Name a method within a sentence, given any of its runs."""
    if name != FLOOR:
        return "the frozen model with class means" if name in CONTROLS else title(name)
    if run.spec.training.head == "probe":
        return "the earlier model with a refitted head" if run.spec.start else "the linear probe"
    return "the earlier model" if run.spec.start else "the frozen model"


def spanned(estimate: Estimate, span: Span, form: str, words: str = "") -> str:
    """Print a mean with its interval."""
    return f"{estimate.effect:{form}} ({words}{span[0]:{form}} to {span[1]:{form}})"


def scored_rows(record: Record) -> int:
    """Count the test rows of a final run."""
    return cast(dict[str, int], record.outcome.data["rows"])["test"]


def luck(record: Record, score: float) -> float:
    """Return how far another sample of test rows could move a score, with 95% confidence."""
    if record.outcome.metric == "pearson":
        deviation = 100 * (1 - (score / 100) ** 2)
    else:  # as for a share of right answers
        deviation = math.sqrt(max(score * (100 - score), 0))
    return _Z * deviation / math.sqrt(scored_rows(record))


def advise(final: Finals) -> Advice:
    """Check the winner on validation data against the baseline and the controls, on test data."""
    done, best = complete(final), winner(final)
    if best is None:
        return Advice(None, "No method finished, so there is nothing to recommend.")
    name, baseline = phrase(best, done[best][0]), title(BASELINE)
    score, run = fmean(run.score for run in done[best]), done[best][0]
    reasons = [
        f"{name[0].upper()}{name[1:]} is best on validation data, and scores {score:.1f} on test."
    ]

    if score <= run.floor + luck(run, run.floor):
        reasons.append(f"Always giving the same answer scores {run.floor:.1f}.")
        reasons.append("Check the columns, or try more minutes or another model.")
        return Advice(None, "Nothing clearly beats a constant answer.", tuple(reasons))

    if best in CONTROLS:
        choice, headline = best, f"Nothing beats {name} at this budget, so use that."
        if BASELINE in done:
            reasons += _evidence(final, BASELINE, best)
            if _beats(final, BASELINE, best):
                choice, headline = BASELINE, f"Validation and test data disagree: use {baseline}."
        return Advice(choice, headline, (*reasons, _MORE))

    # An adapter won. It must beat the baseline, or be the baseline and beat the other adapters.
    if BASELINE not in done:
        reasons.append(f"{baseline} did not finish, so nothing could be checked against it.")
        clear = True
    elif best == BASELINE:
        rivals = [other for other in done if other not in (BASELINE, *CONTROLS)]
        clear = all(_beats(final, BASELINE, rival) for rival in rivals)
    else:
        reasons += _evidence(final, best, BASELINE)
        clear = _beats(final, best, BASELINE)
    if clear:
        choice, headline = best, f"Use {name}."
    else:
        choice, headline = BASELINE, f"No detectable difference: use {baseline}."

    # The choice must also lead the best control.
    if control := winner({other: done[other] for other in CONTROLS if other in done}):
        if not _leads(final, choice, control) and _leads(final, best, control):
            choice, headline = best, f"Use {name}, though the evidence is weak."
        reasons += _evidence(final, choice, control)
        if not _leads(final, choice, control):
            floor = phrase(control, done[control][0])
            choice, headline = control, f"Nothing detectably beats {floor}, so use that."
            reasons.append(_MORE)
    return Advice(choice, headline, tuple(reasons))


def _beats(final: Finals, name: str, other: str) -> bool:
    """Say whether the whole interval of a method's lead lies above zero."""
    _, (low, _) = lead_span(final, name, other)
    return low > 0


def _leads(final: Finals, name: str, other: str) -> bool:
    """Say whether a method beats another, or else leads it in each of three seeds or more."""
    lead, (low, _) = lead_span(final, name, other)
    return low > 0 or (lead.seeds >= 3 and min(lead.values) > 0)


def _evidence(final: Finals, name: str, other: str) -> list[str]:
    """Say how far one method leads another."""
    lead = spanned(*lead_span(final, name, other), "+z.1f", "95% interval ")
    first, second = (phrase(each, final[each][0]) for each in (name, other))
    lines = [f"In points, {first} minus {second} is {lead}."]
    if _leads(final, name, other) and not _beats(final, name, other):
        lines.append(f"It leads in all {len(final[name])} seeds, but by too little to be sure.")
    return lines
