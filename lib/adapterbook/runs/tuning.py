"""Choosing learning rates on validation data, with equal trials for every method."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from adapterbook.errors import InputError
from adapterbook.runs.record import Record
from adapterbook.runs.spec import FIRST_PILOT, Spec

#: A collapse loses half of the lead over the floor, and at least this many points.
_COLLAPSE = 5.0
#: On word problems, whose few replies give a noisy score, it multiplies the answer loss by this.
_RISE = 1.5


@dataclass(frozen=True)
class Tuning:
    """A spec as it was given, and its trials in order of rate."""

    base: Spec
    trials: tuple[Record, ...]
    by: str = "score"
    #: The ratio of one grid step. With it, a rate must lie further than that below a collapse.
    step: float | None = None

    def __post_init__(self) -> None:
        for trial in self.trials:
            self.merit(trial)  # raises if the trial has no such metric

    def merit(self, trial: Record) -> float:
        """Return a trial's validation score or, if rates are chosen by a loss, its negative."""
        if self.by == "score" or not trial.finished:
            return trial.score
        if self.by not in trial.outcome.metrics:
            raise InputError(f"{trial.spec.data.name} gives no {self.by}. Set tune_by to score.")
        return -trial.outcome.metrics[self.by]

    @property
    def collapse(self) -> float:
        """The lowest rate that diverged, or scored far under a lower one. Infinite if none did."""
        peak, least = -math.inf, math.inf
        for trial in self.trials:
            fell = peak - trial.score > max((peak - trial.floor) / 2, _COLLAPSE)
            if loss := trial.outcome.metrics.get("answer_loss"):
                fell, least = loss > _RISE * least, min(least, loss)
            if fell or trial.outcome.status == "diverged":
                return trial.spec.training.lr
            peak = max(peak, trial.score)
        return math.inf

    def allows(self, trial: Record) -> bool:
        """Say whether a trial may be chosen."""
        if math.isnan(trial.score):
            return False
        # The tenth allows for rates that were rounded.
        return self.step is None or 1.1 * self.step * trial.spec.training.lr < self.collapse

    @property
    def best(self) -> Record:
        """The allowed trial with the most merit, or the lowest. Ties go to the grid's middle."""
        trials, middle = self.trials, (len(self.trials) - 1) / 2
        allowed = [i for i, trial in enumerate(trials) if self.allows(trial)]
        index = max(allowed, key=lambda i: (self.merit(trials[i]), -abs(i - middle)), default=0)
        return trials[index]

    @property
    def spec(self) -> Spec:
        """The spec as it was given, at the best rate."""
        return self.base.but(training=self.base.training.but(lr=self.rate))

    @property
    def rate(self) -> float:
        """The best rate."""
        return self.best.spec.training.lr

    @property
    def at_edge(self) -> bool:
        """Whether the best rate is the lowest or the highest of several."""
        return len(self.trials) > 1 and any(self.best is self.trials[end] for end in (0, -1))

    def next_rate(self) -> float:
        """Step past an edge by the grid's ratio, or else halve the widest gap beside the best."""
        rates = [trial.spec.training.lr for trial in self.trials]
        index = rates.index(self.rate)
        if self.at_edge:
            ratio = _grid_step(rates)
            rate = self.rate * ratio if index else self.rate / ratio
        else:
            sides = self.trials[index - 1], self.trials[index + 1]
            gaps = [round(abs(math.log(side.spec.training.lr / self.rate)), 1) for side in sides]
            upper = (gaps[1], self.merit(sides[1])) > (gaps[0], self.merit(sides[0]))
            rate = math.sqrt(self.rate * sides[upper].spec.training.lr)
        return float(f"{rate:.3g}")  # short, and the same on every machine


def _grid_step(rates: Sequence[float]) -> float:
    """Return the widest ratio between neighbours among some rates, which are in order."""
    return max(high / low for low, high in pairwise(rates))


def tune(
    run: Callable[[list[Spec]], list[Record]],
    specs: Mapping[str, Spec],
    grids: Mapping[str, Sequence[float]],
    widen: int,
    first_tasks: int | None = None,
    always: bool = False,
    by: str = "score",
    forgets: bool = False,
) -> dict[str, Tuning]:
    """Try each spec on its grid of rates, on validation data alone.

    While any method's best rate lies at an edge, every method gets one more trial, up to ``widen``
    times. A spec with no steps has no rate to choose, and is scored once. Under protocol 2, trials
    take the first pilot seed, and the rate one grid step below a collapse is passed over.

    Args:
        run: Turns specs into records. Each round is one call, so that methods share the workers.
        specs: One spec for each label.
        grids: The rates for each label.
        widen: The most trials to add for each method.
        first_tasks: In a sequence, stop each trial after this many tasks.
        always: Add those trials wherever the best rates lie.
        by: ``score``, or the name of a loss among the trials' metrics.
        forgets: Choose among all trials. A collapse then only guides where further ones go.
    """

    def trial(spec: Spec, rate: float) -> Spec:
        data = spec.data.but(first_tasks=first_tasks) if first_tasks else spec.data
        seed = FIRST_PILOT if spec.protocol == 2 else spec.seed
        return spec.but(
            split="validation", seed=seed, data=data, training=spec.training.but(lr=rate)
        )

    trained = [label for label, spec in specs.items() if spec.training.steps]
    wanted = {
        label: sorted(set(grids[label])) if label in trained else [spec.training.lr]
        for label, spec in specs.items()
    }
    counts = {label: len(wanted[label]) for label in trained}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise InputError(
            f"Every method needs the same number of rates, at least one, but they have {counts}. "
            "Set `rates` in the settings."
        )
    steps = {
        label: _grid_step(rates)
        for label, rates in wanted.items()
        if specs[label].protocol == 2 and len(rates) > 1
    }
    trials: dict[str, dict[float, Record]] = {label: {} for label in specs}
    for _ in range(widen + 1):
        pairs = [(label, rate) for label, rates in wanted.items() for rate in rates]
        batch = [trial(specs[label], rate) for label, rate in pairs]
        records = run(batch)
        for (label, rate), record in zip(pairs, records, strict=True):
            trials[label][rate] = record
        tuned = {
            label: Tuning(
                specs[label], tuple(found[rate] for rate in sorted(found)), by, steps.get(label)
            )
            for label, found in trials.items()
        }
        if any(record.outcome.status == "untrained" for record in records):
            return tuned  # a dry run cannot know the next rates
        refine = always and min(counts.values(), default=0) > 1
        if not (refine or any(tuning.at_edge for tuning in tuned.values())):
            break
        wanted = {label: [tuned[label].next_rate()] for label in trained}
    if forgets:
        return {label: replace(tuning, step=None) for label, tuning in tuned.items()}
    for label in steps:
        if not tuned[label].allows(tuned[label].best):
            raise InputError(
                f"{label} collapses at the rate {tuned[label].collapse:g}, and no trial lies more "
                "than a grid step below that. Lower its `rates`, or raise `widen`."
            )
    return tuned
