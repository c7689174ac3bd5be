"""Carrying out a plan, so that a method that fails loses no other."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adapterbook.compare.effort import TUNED_TASKS
from adapterbook.compare.plan import Plan
from adapterbook.runs import Record, Spec, Tuning
from adapterbook.runs.runner import Runner, raise_for
from adapterbook.runs.tuning import tune


@dataclass
class Trials:
    """Every run of a comparison.

    Attributes:
        tuned: For each method that has a rate, its runs on validation data.
        final: For each method, one run a seed. It has none if no rate gave a score.
        errors: For each run that failed, by its key, the cause.
    """

    tuned: dict[str, Tuning] = field(default_factory=dict)
    final: dict[str, list[Record]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def status(self, record: Record) -> str:
        """Say whether a run ``finished``, ``diverged`` or ``failed``."""
        return "failed" if record.spec.key in self.errors else record.outcome.status


def run(plan: Plan, specs: Mapping[str, Spec], tasks: int, runner: Runner) -> Trials:
    """Tune each method, and then run it at its best rate with every seed."""
    trials = Trials()

    def gather(batch: list[Spec], stage: str = "Tuning") -> list[Record]:
        records, failed = runner.attempt(batch, stage)
        causes = {job.spec.key: job.failure() for job in failed}
        # If nothing works, or the disk is full, the cause is not one method.
        hopeless = len(failed) == len(batch) and not started
        if hopeless or any(cause == "disk" for _, cause in causes.values()):
            raise_for(failed, len(batch))
        started.append(stage)
        trials.errors |= {key: message for key, (message, _) in causes.items()}
        # Tuning takes the runner's own stand-in for a dry run's, and would stop widening.
        return [r.but(outcome=r.outcome.but()) if r.spec.key in causes else r for r in records]

    started: list[str] = []
    trained = {name: specs[name] for name in plan.rates}
    first_tasks = TUNED_TASKS if tasks > 1 else None
    trials.tuned = tune(gather, trained, plan.rates, plan.effort.widen, first_tasks)
    chosen = {name: spec for name, spec in specs.items() if name not in trained}
    for name, tuning in trials.tuned.items():
        if tuning.best.outcome.status == "finished" or runner.session.dry_run:
            chosen[name] = tuning.spec
    seeds = range(plan.effort.seeds)
    batch = [spec.but(seed=seed, split="test") for spec in chosen.values() for seed in seeds]
    records = gather(batch, "Final runs")
    trials.final = {name: [r for r in records if r.spec.method.name == name] for name in specs}
    return trials
