"""The winner, and what to tell the user about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from adapterbook.compare.arms import CONTROLS
from adapterbook.report import Estimate, paired, title
from adapterbook.report.intervals import LEVEL
from adapterbook.runs import Record

Finals = Mapping[str, Sequence[Record]]
Span = tuple[float, float]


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
    done = {
        name: {run.outcome.status for run in runs} == {"finished"} for name, runs in final.items()
    }
    return {name: final[name] for name in final if done[name]}


def winner(final: Finals) -> str | None:
    """Name the method with the best mean on validation data. A tie goes to the simpler one."""
    means = {name: fmean(map(validation, runs)) for name, runs in complete(final).items()}
    return max(means, key=lambda name: round(means[name], 9), default=None)


def score_span(runs: Sequence[Record]) -> tuple[Estimate, Span]:
    """Return a method's test scores, and their mean's 95% interval within the metric's range."""
    scores, least = (
        Estimate([run.score for run in runs]),
        -100 * (runs[0].outcome.metric == "pearson"),
    )
    low, high = scores.interval or (least, 100)
    return scores, (max(low, least), min(high, 100))


def lead_span(final: Finals, name: str, other: str) -> tuple[Estimate, Span]:
    """Return one method's test scores minus another's, and their mean's 95% interval.

    The interval holds together with those of the other methods (Bonferroni). Accuracy moves a row
    at a time, so a few seeds can agree exactly by chance: their spread counts as at least that of
    such rounding.
    """
    from scipy import stats

    lead, run = paired(final[name], final[other]), final[name][0]
    if lead.seeds < 2:
        return lead, (-100, 100)
    rounding = 100 / scored_rows(run) / 6**0.5 * (run.outcome.metric == "accuracy")
    critical = float(stats.t.ppf(1 - (1 - LEVEL) / 2 / (len(final) - 1), lead.seeds - 1))
    half = critical * max(stdev(lead.values), rounding) / lead.seeds**0.5
    return lead, (fmean(lead.values) - half, fmean(lead.values) + half)


def spanned(estimate: Estimate, span: Span, form: str, words: str = "") -> str:
    """Print a mean with its interval."""
    return f"{estimate.effect:{form}} ({words}{span[0]:{form}} to {span[1]:{form}})"


def scored_rows(record: Record) -> int:
    """Count the test rows of a final run."""
    rows = record.outcome.data["rows"]
    assert isinstance(rows, dict)
    return int(str(rows["test"]))


def luck(record: Record, score: float) -> float:
    """Return how far other test rows could move a score: 95%, as for a share of right answers."""
    if record.outcome.metric == "pearson":
        return 196 * (1 - (score / 100) ** 2) / scored_rows(record) ** 0.5
    return 1.96 * (max(score * (100 - score), 0) / scored_rows(record)) ** 0.5


def advise(final: Finals) -> Advice:
    """Check the winner on validation data against LoRA and the frozen model, on test data."""
    done, best = complete(final), winner(final)
    if best is None:
        return Advice(None, "No method finished, so there is nothing to recommend.")
    test = {name: fmean(run.score for run in runs) for name, runs in done.items()}
    first = done[best][0]
    reasons = [
        f"{_name(best, True)} is best on validation data, and scores {test[best]:.1f} on test."
    ]

    def beats(name: str, other: str) -> bool:
        return lead_span(final, name, other)[1][0] > 0

    def ahead(name: str, other: str) -> bool:
        return min(lead_span(final, name, other)[0].values) > 0

    def tell(name: str, other: str) -> None:
        lead = spanned(*lead_span(final, name, other), "+z.1f", "95% interval ")
        reasons.append(f"In points, {_name(name)} minus {_name(other)} is {lead}.")
        if ahead(name, other) and not beats(name, other):
            reasons.append(
                f"It leads in all {len(done[name])} seeds, but they are too few to be sure."
            )

    def advice(method: str | None, headline: str, *more: str) -> Advice:
        return Advice(method, headline, (*reasons, *more))

    more = "More minutes buy more steps and seeds, which could change this."
    if test[best] <= first.floor + luck(first, first.floor):
        guess = f"Always giving the same answer scores {first.floor:.1f}."
        hint = "Check the columns, or try more minutes or another model."
        return advice(None, "Nothing clearly beats a constant answer.", guess, hint)
    if best in CONTROLS:
        if "lora" in done:
            tell("lora", best)
        if "lora" in done and beats("lora", best):
            return advice("lora", "Validation and test data disagree: use LoRA.", more)
        return advice(best, f"Nothing beats {_name(best)} at this budget.", more)

    choice, headline = best, f"Use {title(best)}."
    if "lora" not in done:
        reasons.append("LoRA did not finish, so nothing could be checked against it.")
    elif best != "lora":
        tell(best, "lora")
        if not beats(best, "lora"):
            choice, headline = "lora", "No detectable difference: use LoRA."
    elif not all(beats("lora", name) for name in done if name not in ("lora", *CONTROLS)):
        headline = "No detectable difference: use LoRA."
    if control := winner({name: done[name] for name in CONTROLS if name in done}):
        if not ahead(choice, control) and ahead(best, control):
            choice, headline = best, f"Use {title(best)}, though the evidence is weak."
        tell(choice, control)
        if not ahead(choice, control):
            return advice(control, f"Nothing detectably beats {_name(control)}.", more)
    return advice(choice, headline)


def _name(method: str, first: bool = False) -> str:
    names = {"frozen": "the frozen model", "class_means": "the frozen model with class means"}
    name = names.get(method, title(method))
    return name[0].upper() + name[1:] if first else name
