"""Paired differences, their intervals, and the verdicts that follow."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

import pandas as pd

from adapterbook.errors import InputError, unknown
from adapterbook.report.tables import Measure, check_protocol, mean_by, measured
from adapterbook.runs.record import Record

Verdict = Literal["supported", "contradicted", "inconclusive", "descriptive"]
Expect = Literal[">", "<", "within"] | None
LEVEL, POWER = 0.95, 0.8


def signed(value: float, interval: Sequence[float] | None) -> str:
    """Print a value with its sign, and with enough decimals to tell its interval's ends apart."""
    size = max(map(abs, interval or (value,))) or 1
    if interval and not math.isclose(*interval, rel_tol=1e-6):
        size = min(size, 10 * (interval[1] - interval[0]))
    return f"{value:+.{min(max(1, 1 - math.floor(math.log10(size))), 8)}f}"


@dataclass(frozen=True)
class Estimate:
    """The mean of one value for each seed. A NaN stands for a run that did not finish."""

    values: Sequence[float]
    #: What there is one value for, where that is not seeds.
    over: str = "seeds"
    #: What became of the runs that have no value.
    status: str = "diverged"

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(map(float, self.values)))
        if not self.values:
            raise InputError("An estimate needs at least one value.")

    @property
    def seeds(self) -> int:
        """How many values there are."""
        return len(self.values)

    @property
    def diverged(self) -> int:
        """How many seeds have no value. They are never dropped: with any, there is no effect."""
        return sum(not math.isfinite(value) for value in self.values)

    @property
    def effect(self) -> float | None:
        """The mean."""
        return None if self.diverged else fmean(self.values)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean. One seed gives none."""
        if self.effect is None or self.seeds < 2:
            return None
        half = self._critical() * self._standard_error()
        return self.effect - half, self.effect + half

    @property
    def detectable(self) -> float | None:
        """The smallest true effect that this many seeds, at this spread, detect with 80% power."""
        from scipy import optimize, stats

        if self.interval is None:
            return None
        critical = self._critical()
        shift = optimize.brentq(
            lambda shift: stats.nct.sf(critical, self.seeds - 1, shift) - POWER, 0, 2 * critical + 2
        )
        return float(shift) * self._standard_error()

    def __str__(self) -> str:
        if self.effect is None:
            return f"no estimate ({self.diverged} of {self.seeds} seeds {self.status})"
        if self.interval is None:
            return f"{self.format(self.effect)} (one seed, so no interval)"
        effect, low, high = map(self.format, (self.effect, *self.interval))
        return f"{effect} (95% interval {low} to {high}, {self.seeds} {self.over})"

    def format(self, value: float) -> str:
        """Print a signed value, with enough decimals for the size of this estimate."""
        return signed(value, self.interval)

    def _critical(self) -> float:
        from scipy import stats

        return float(stats.t.ppf((1 + LEVEL) / 2, self.seeds - 1))

    def _standard_error(self) -> float:
        return stdev(self.values) / math.sqrt(self.seeds)


def paired(
    first: Iterable[Record],
    second: Iterable[Record],
    value: Measure | None = None,
    vary: Collection[str] = (),
) -> Estimate:
    """Estimate ``first`` minus ``second``, pairing runs by seed.

    Args:
        first: One run for each seed.
        second: One run for each of the same seeds.
        value: What to measure in a finished run: a function of its record, or a path for
            :func:`found`. By default, its score.
        vary: Parts of the protocol that differ on purpose.
    """
    first, second = (sorted(side, key=lambda record: record.spec.seed) for side in (first, second))
    check_protocol([*first, *second], vary)
    seeds, others = ([record.spec.seed for record in side] for side in (first, second))
    if seeds != others or len(set(seeds)) < len(seeds):
        raise InputError(
            f"Pairing needs one run a seed on both sides, but the seeds are {seeds} and {others}."
        )

    measure = value or (lambda record: record.score)
    pairs = zip(first, second, strict=True)
    return Estimate(
        [measured(a, measure) - measured(b, measure) for a, b in pairs],
        status=_status(record.outcome.status for record in (*first, *second)),
    )


def gap(
    frame: pd.DataFrame, first: Any, second: Any, value: str = "value", *, by: str = "label"
) -> Estimate:
    """Estimate one label less another in a long frame, on the seeds that the two share.

    Several rows of one seed, such as one for each task, are averaged within that seed.

    Args:
        frame: A frame with the column ``seed``.
        first: One entry of the column ``by``.
        second: Another.
        value: The column that is compared.
        by: The column that tells the two sides apart.
    """
    known = frame[by].unique().tolist()
    for side in (first, second):
        if side not in known:
            raise unknown(by, str(side), map(str, known))
    ours, theirs = frame[frame[by] == first], frame[frame[by] == second]
    ours, theirs = (
        ours[ours["seed"].isin(theirs["seed"])],
        theirs[theirs["seed"].isin(ours["seed"])],
    )
    if ours.empty or sorted(ours["seed"]) != sorted(theirs["seed"]):
        raise InputError(
            f"Pairing needs shared seeds with equally many rows on both sides, but {first} has "
            f"{len(ours)} such rows and {second} has {len(theirs)}. Keep the rows that they share."
        )
    differences = mean_by(ours, ["seed"], value) - mean_by(theirs, ["seed"], value)
    statuses = [*ours.get("status", ()), *theirs.get("status", ())]
    return Estimate(differences.sort_index().tolist(), status=_status(statuses))


def _status(statuses: Iterable[str]) -> str:
    return " or ".join(sorted(set(statuses) - {"finished"})) or Estimate.status


def verdict(estimate: Estimate, expect: Expect, bound: float = 0.0) -> Verdict:
    """Judge a claim by where the 95% interval lies.

    Args:
        estimate: The measured effect.
        expect: ``">"`` or ``"<"`` for an effect above or below ``bound``; ``"within"`` for one no
            further than ``bound`` from zero; ``None`` for a claim with no direction.
        bound: The threshold, or the margin.
    """
    if expect is None:
        return "descriptive"
    regions = {">": (bound, math.inf), "<": (-math.inf, bound), "within": (-bound, bound)}
    if expect not in regions:
        raise unknown("expectation", expect, regions)
    if expect == "within" and bound <= 0:
        raise InputError("A test of 'within' needs a margin. Pass a bound above zero.")
    if estimate.interval is None:
        return "inconclusive"
    # Equal scores that were summed in another order differ in their last digits.
    low, high = (round(edge, 12) for edge in estimate.interval)
    start, end = regions[expect]
    if start < low and high < end:
        return "supported"
    return "contradicted" if high < start or low > end else "inconclusive"
