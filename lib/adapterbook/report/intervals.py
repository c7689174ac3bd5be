"""Paired differences, their intervals, and the verdicts that follow."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np
import pandas as pd

from adapterbook.errors import InputError, unknown
from adapterbook.report.tables import Measure, check_protocol, mean_by, measured, table
from adapterbook.runs.record import Marks, Record

Verdict = Literal["supported", "contradicted", "not reproduced", "inconclusive", "descriptive"]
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
    #: The variance that the choice of test rows adds to the mean, and how many rows there are.
    noise: float = 0.0
    rows: int = 0
    #: The protocol of the runs that were compared, the weaker arm's mean score, and its floor.
    protocol: int | None = None
    lowest: float = math.nan
    floor: float = math.nan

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
        half = critical(self.freedom) * self.error
        return self.effect - half, self.effect + half

    @property
    def detectable(self) -> float | None:
        """The smallest true effect that this many seeds, at this spread, detect with 80% power."""
        from scipy import optimize, stats

        if self.interval is None:
            return None
        edge = critical(self.freedom)
        shift = optimize.brentq(
            lambda shift: stats.nct.sf(edge, self.freedom, shift) - POWER, 0, 2 * edge + 2
        )
        return float(shift) * self.error

    def __str__(self) -> str:
        if self.effect is None:
            return f"no estimate ({self.diverged} of {self.seeds} seeds {self.status})"
        if self.interval is None:
            return f"{self.format(self.effect)} (one seed, so no interval)"
        effect, low, high = map(self.format, (self.effect, *self.interval))
        rows = f" and {self.rows:,} test rows" if self.rows else ""
        return f"{effect} (95% interval {low} to {high}, {self.seeds} {self.over}{rows})"

    @property
    def brief(self) -> str:
        """The effect and its interval alone, for a table's cell."""
        if self.effect is None or self.interval is None:
            return str(self)
        return "{} ({} to {})".format(*map(self.format, (self.effect, *self.interval)))

    def format(self, value: float) -> str:
        """Print a signed value, with enough decimals for the size of this estimate."""
        return signed(value, self.interval)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return math.hypot(stdev(self.values) / math.sqrt(self.seeds), math.sqrt(self.noise))

    @property
    def freedom(self) -> float:
        """The degrees of freedom. With the test rows' noise, they are Satterthwaite's.

        With few seeds, his can rise so fast that noise narrows the interval. They are then cut to
        where it is as wide as that of the seeds alone.
        """
        least = self.seeds - 1
        if not self.noise:
            return least
        share = self.noise / self.error**2
        found = 1 / ((1 - share) ** 2 / least + share**2 / (self.rows - 1))
        needed = critical(least) * math.sqrt(max(1 - share, 0))
        if critical(found) >= needed or found <= least:
            return found
        from scipy import optimize

        return float(optimize.brentq(lambda freedom: critical(freedom) - needed, least, found))


def critical(freedom: float) -> float:
    """Return the half-width of Student's 95% interval, in standard errors."""
    from scipy import special

    return float(special.stdtrit(freedom, (1 + LEVEL) / 2))


def row_noise(differences: np.ndarray, parts: Sequence[int]) -> float:
    """Return the variance that the choice of test rows adds to a mean over seeds and parts.

    Every seed meets the same rows, so only what the seeds have in common on a row is missing from
    the spread between seeds. That is the covariance, over rows, of two different seeds.

    Args:
        differences: One arm's scores less the other's, shape ``(seeds, rows)``.
        parts: The sizes of the consecutive test sets, which count equally.
    """
    seeds, total = len(differences), 0.0
    for part in np.split(differences, np.cumsum(parts)[:-1], axis=1):
        if seeds > 1 and part.shape[1] > 1:
            total += np.cov(part)[np.triu_indices(seeds, 1)].mean() / part.shape[1]
    return max(float(total), 0.0) / len(parts) ** 2


def paired(
    first: Iterable[Record],
    second: Iterable[Record],
    value: Measure | None = None,
    vary: Collection[str] = (),
    *,
    test_noise: bool | Measure = False,
) -> Estimate:
    """Estimate ``first`` minus ``second``, pairing runs by seed.

    Args:
        first: One run for each seed, or one study for each of :func:`pairs`.
        second: The same, for the same seeds.
        value: What to measure in a finished run: a function of its record, or a path for
            :func:`found`. By default, its score.
        vary: Parts of the protocol that differ on purpose.
        test_noise: Let the interval cover another sample of test rows too. ``True`` suits the
            scores of runs under protocol 2. For a study's ``value``, name the result in which it
            returned ``Bench.marks``.
    """
    first, second = (sorted(side, key=_seeds) for side in (first, second))
    check_protocol([*first, *second], vary)
    seeds, others = ([record.spec.seed for record in side] for side in (first, second))
    drawn = sorted({seed for record in first for seed in _seeds(record)})
    every = [*combinations(drawn, 2)]
    of_pairs = len(drawn) > 2 and all([*map(_seeds, side)] == every for side in (first, second))
    if not of_pairs and (seeds != others or len(set(seeds)) < len(seeds)):
        raise InputError(
            f"Pairing needs one run a seed on both sides, but the seeds are {seeds} and {others}."
        )

    def by_seed(values: Any) -> Any:
        return jackknife(np.asarray(values), len(drawn)) if of_pairs else values

    measure = value or (lambda record: record.score)
    pairs = zip(first, second, strict=True)
    differences = by_seed([measured(a, measure) - measured(b, measure) for a, b in pairs])
    estimate = _between(differences, *(table({"": side}, vary) for side in (first, second)))
    if not test_noise or estimate.diverged:
        return estimate
    if test_noise is True and value not in (None, "score"):
        raise InputError("A run's marks describe its score alone. Leave out value or test_noise.")
    marks = [_marks(record, test_noise) for record in (*first, *second)]
    if len({each.rows for each in marks}) > 1:
        raise InputError("These runs were scored on different rows. Leave out test_noise.")
    ours, theirs = np.split(np.array([each.scores for each in marks]), 2)
    noise = row_noise(by_seed(ours - theirs), marks[0].parts)
    return replace(estimate, noise=noise, rows=ours.shape[1])


def _seeds(record: Record) -> tuple[int, ...]:
    return tuple(run.seed for run in record.spec.runs or [record.spec])


def jackknife(values: np.ndarray, count: int) -> np.ndarray:
    """Turn a value for each pair of ``count`` seeds into one for each seed, with the same mean.

    Pairs that share a seed are not independent, but these *pseudo-values* can be treated so. A
    seed's is ``count`` times the mean over all pairs, less ``count - 1`` times that without it.
    The pairs come along the first axis, in the order of ``itertools.combinations``.
    """
    pairs = np.array([*combinations(range(count), 2)])
    without = [values[(pairs != seed).all(axis=1)].mean(axis=0) for seed in range(count)]
    return np.asarray(count * values.mean(axis=0) - (count - 1) * np.array(without))


def _marks(record: Record, where: Literal[True] | Measure) -> Marks:
    if where is not True:
        return Marks.model_validate(measured(record, where))
    if record.outcome.marks is None:
        raise InputError(
            f"Record {record.spec.key} has no score for each example. Set `protocol: 2` or, for a "
            "study, name the result that holds its marks."
        )
    return record.outcome.marks


def average(estimates: Iterable[Estimate], *, same_rows: bool = False) -> Estimate:
    """Average differences seed by seed.

    Args:
        estimates: One for each data set, each with its own test rows.
        same_rows: They share their test rows instead. Those rows' noise is then taken to move them
            all together, which is the most that it can do.
    """
    each = list(estimates)
    if (
        len({(one.seeds, one.protocol, one.rows > 0) for one in each if not one.diverged}) > 1
        or not each
    ):
        raise InputError("To be averaged, estimates need the same seeds, protocol and test_noise.")
    if missing := [one for one in each if one.diverged]:
        return missing[0]
    noise = sum(one.noise for one in each) / len(each) ** 2
    rows = sum(one.rows for one in each)
    if same_rows:
        noise, rows = fmean(math.sqrt(one.noise) for one in each) ** 2, each[0].rows
    return replace(
        each[0],
        lowest=fmean(one.lowest for one in each),
        floor=fmean(one.floor for one in each),
        values=np.mean([one.values for one in each], axis=0).tolist(),
        noise=noise,
        rows=rows,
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
    return _between(differences.sort_index().tolist(), ours, theirs)


def _between(differences: Sequence[float], *arms: pd.DataFrame) -> Estimate:
    """Make an estimate that knows what the frames of its two arms say about their runs."""
    statuses = {status for arm in arms for status in arm.get("status", ())} - {"finished"}
    estimate = Estimate(differences, status=" or ".join(sorted(statuses)) or Estimate.status)
    if estimate.diverged or not {"protocol", "score", "floor"} <= set(arms[0]):
        return estimate
    weaker = min(arms, key=lambda arm: arm["score"].mean())
    lowest, floor = weaker[["score", "floor"]].mean()
    protocol = 2 if (weaker["protocol"] == 2).all() else 1
    return replace(estimate, protocol=protocol, lowest=lowest, floor=floor)


def verdict(
    estimate: Estimate, expect: Expect, bound: float = 0.0, margin: float | None = None
) -> Verdict:
    """Judge a claim by where the 95% interval lies.

    Args:
        estimate: The measured effect.
        expect: ``">"`` or ``"<"`` for an effect above or below ``bound``; ``"within"`` for one no
            further than ``bound`` from zero; ``None`` for a claim with no direction.
        bound: The threshold, or the width of ``"within"``.
        margin: The least effect beyond ``bound`` that matters. An interval that includes
            ``bound`` and falls short of this gives ``not reproduced``.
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
    if high < start or low > end:
        return "contradicted"
    reach = {">": high - bound, "<": bound - low}.get(expect, math.inf)
    return "not reproduced" if margin and reach < margin else "inconclusive"


def p_value(effect: float, error: float, freedom: float, expect: Expect, bound: float) -> float:
    """Return the two-sided p-value against ``bound`` or, for ``"within"``, its nearer end."""
    from scipy import special

    distance = abs((abs(effect) if expect == "within" else effect) - bound)
    if not error:
        return 0.0 if round(distance, 12) else 1.0
    return float(2 * special.stdtr(freedom, -distance / error))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method. Those under 0.05 then hold together, 19 times in 20."""
    adjusted, highest = list(p_values), 0.0
    for done, at in enumerate(np.argsort(p_values)):
        highest = max(highest, (len(p_values) - done) * p_values[at])
        adjusted[at] = min(highest, 1.0)
    return adjusted
