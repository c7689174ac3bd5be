"""The winner, and what to tell the user about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from adapterbook.compare.arms import CONTROLS
from adapterbook.report import Estimate, paired, title
from adapterbook.report.intervals import LEVEL
from adapterbook.runs import Record

Finals = Mapping[str, Sequence[Record]]
_LEAST_SEEDS = 3  # two seeds can agree exactly by chance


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


def widened(difference: Estimate, comparisons: int) -> tuple[float, float] | None:
    """Return an interval that holds together with those of the other comparisons (Bonferroni)."""
    from scipy import stats

    if difference.interval is None or difference.effect is None:
        return None
    seeds = difference.seeds
    critical = stats.t.ppf(1 - (1 - LEVEL) / 2 / comparisons, seeds - 1)
    half = float(critical) * stdev(difference.values) / seeds**0.5
    return difference.effect - half, difference.effect + half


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
    first, rivals = done[best][0], max(len(final) - 1, 1)
    reasons = [
        f"{_name(best, True)} is best on validation data, and scores {test[best]:.1f} on test."
    ]

    def lead(name: str, other: str) -> Estimate:
        return paired(done[name], done[other])

    def beats(name: str, other: str) -> bool:
        """A lead must be more than one test row, and more than the seeds explain."""
        found = lead(name, other)
        low, _ = widened(found, rivals) or (0, 0)
        enough = test[name] - test[other] > 100.001 / scored_rows(first)
        return found.seeds >= _LEAST_SEEDS and low > 0 and enough

    def ahead(name: str, other: str) -> bool:
        return min(lead(name, other).values) > 0

    def tell(name: str, other: str) -> None:
        found = lead(name, other)
        low, high = widened(found, rivals) or (0, 0)
        doubt = ", which is ahead in every seed but not beyond doubt" * ahead(name, other)
        reasons.append(
            f"Against {_name(other)}, {_name(name)} scores {test[name] - test[other]:+.1f} points "
            f"({low:+.1f} to {high:+.1f} over {found.seeds} seeds)"
            f"{'' if beats(name, other) else doubt}."
        )

    def advice(method: str | None, headline: str, *more: str) -> Advice:
        return Advice(method, headline, (*reasons, *more))

    more = "A larger --minutes buys more steps and seeds, which could change this."
    if test[best] <= first.floor + luck(first, first.floor):
        guess = f"Always giving the same answer scores {first.floor:.1f}."
        hint = "Check the columns, or try a larger --minutes or another --model."
        return advice(None, "Nothing clearly beats a constant answer.", guess, hint)
    if best in CONTROLS:
        if "lora" in done:
            tell("lora", best)
        if "lora" in done and beats("lora", best):
            return advice("lora", "Validation and test data disagree: use LoRA.", more)
        return advice(best, f"Nothing beats {_name(best)}: no adapter is needed.", more)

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
