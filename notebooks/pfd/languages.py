"""What the chapters on sequences of language tasks share: their runs, metrics and tables."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from adapterbook.data.sources import members
from adapterbook.report import continual
from adapterbook.report.intervals import Estimate
from adapterbook.report.tables import summary
from adapterbook.runs import Lab, Record, Spec, Tuning

from .. import sections
from ..sd_lora import sequences
from ..sections import Runs

#: What differs in the protocol between two orders of the same tasks.
ORDER = ("dataset", "fingerprint", "split_hash", "task_order", "metric")
bwt = sequences.measure("scores", continual.bwt)


def _for_test(spec: Spec, seed: int, **data: Any) -> Spec:
    # A final run's validation score is not used, and on many tasks it would take long.
    return spec.but(seed=seed, split="test", data=spec.data.but(max_validation=1, **data))


def alternating(
    lab: Lab, specs: Mapping[str, Spec], orders: Sequence[str], seeds: int | None = None
) -> dict[str, list[Record]]:
    """Do what :meth:`Lab.final` does, with each seed taking the next of some orders.

    Only the first seed of each order can be scored after every task.
    """
    count = min(seeds or lab.settings.seeds, lab.settings.seeds)
    records = lab.run(
        _for_test(
            spec,
            seed,
            name=orders[seed % len(orders)],
            final_only=spec.data.final_only or seed >= len(orders),
        )
        for spec in specs.values()
        for seed in range(count)
    )
    return {label: records[at * count : (at + 1) * count] for at, label in enumerate(specs)}


def apart(lab: Lab, spec: Spec) -> dict[str, list[Record]]:
    """Train on each task of a spec's sequence alone, and return the runs by the task's name."""
    tasks = members(spec.data.name)
    return lab.final({task: _for_test(spec, 0, name=task) for task in tasks}, seeds=3)


def chosen(lab: Lab, tuned: Mapping[str, Tuning]) -> dict[str, Spec]:
    """Return the specs of final runs.

    A penalty's sum grows with the tasks, so its weight is chosen on the first five's validation.
    """
    specs = {label: tuning.spec for label, tuning in tuned.items()}
    for label, spec in specs.items():
        for option, weights in lab.extra["penalties"].get(label, {}).items():
            five = spec.but(data=spec.data.but(first_tasks=5, final_only=True))
            trials = lab.run(five.with_options(**{option: weight}) for weight in weights)
            best = max(trials, key=lambda trial: np.nan_to_num(trial.score))
            specs[label] = spec.but(method=best.spec.method)
    return specs


def gap(runs: Runs, first: str, second: str) -> Estimate:
    """Estimate one label less another, where seeds may take the tasks in different orders."""
    return sections.gap(runs, first, second, ORDER)


def in_order(runs: Runs, order: str) -> dict[str, list[Record]]:
    """Keep the runs that took the tasks in one order, and the labels that have any."""
    kept = {k: [run for run in each if run.spec.data.name == order] for k, each in runs.items()}
    return {label: each for label, each in kept.items() if each}


def _by_order(records: Sequence[Record]) -> list[float]:
    orders = dict.fromkeys(run.spec.data.name for run in records)
    return [fmean(r.score for r in records if r.spec.data.name == order) for order in orders]


def table(runs: Runs, alone: Mapping[str, Sequence[Record]] | None = None) -> pd.DataFrame:
    """Tabulate AP beside the rate and the sizes, above the floor. Orders count equally.

    Runs that were scored after every task add F.Ra and BWT, and FWT too if ``alone`` has each
    task's own runs, by its name.
    """

    def fwt(record: Record) -> float:
        order: Sequence[str] = record.outcome.data["task_order"]  # type: ignore[assignment]
        single = [fmean(run.score for run in (alone or {})[name]) for name in order]
        return sequences.measure("scores", lambda scores: continual.fwt(scores, single))(record)

    whole = {k: [r for r in each if not r.spec.data.final_only] for k, each in runs.items()}
    whole = {label: each for label, each in whole.items() if each}
    measures = {"F.Ra": sequences.fm, "BWT": bwt} | ({"FWT": fwt} if alone else {})
    columns = {"AP": {label: _by_order(each) for label, each in runs.items()}}
    columns |= {name: sequences.each(whole, each) for name, each in measures.items() if whole}
    shown = sections.means(columns).join(summary(runs, ORDER)[["rate", "trainable", "stored kB"]])
    floors = [run.floor for each in runs.values() for run in each if run.outcome.metrics]
    shown.loc["Floor", "AP"] = f"{floors[0]:.1f}" if floors else "-"
    return shown.fillna("-")


def on_benchmark(lab: Lab, name: str, *labels: str) -> dict[str, Spec]:
    """Build specs on the first order of one of the settings' ``benchmarks``.

    Those that train are scored after every task.
    """
    about, specs = lab.extra["benchmarks"][name], {}
    data = {"name": about["orders"][0], **about.get("data", {})}
    for label, spec in lab.specs(*labels, data=data).items():
        if spec.training.steps:
            changes = {part: about.get(part, {}) for part in ("training", "options")}
            specs[label] = lab.spec(label, data=data | {"final_only": False}, **changes)
        else:
            specs[label] = spec
    return specs


def cut(record: Record) -> str:
    """Say how many of a run's instructions, inputs and answers were cut short."""
    data: Any = record.outcome.data
    rows = sum(count for split, count in data.get("rows", {}).items() if split != "leaked") or 1
    parts = ("instruction", "input", "answer")
    return ", ".join(f"{data.get('truncated', {}).get(p, 0) / rows:.0%} of the {p}s" for p in parts)
