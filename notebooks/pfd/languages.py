"""What the chapters on sequences of language tasks share: their runs, metrics and tables."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from adapterbook import report
from adapterbook.report import Estimate, continual
from adapterbook.runs import Lab, Record, Spec, Tuning
from adapterbook.runs.parameters import interpret

from ..sd_lora import sequences

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: What differs in the protocol between two orders of the same tasks.
ORDER = ("dataset", "fingerprint", "split_hash", "task_order", "metric")


def for_test(spec: Spec, seed: int = 0, **data: Any) -> Spec:
    """Return a final run's spec. It skips validation, which on many tasks would take long."""
    return spec.but(seed=seed, split="test", data=spec.data.but(max_validation=1, **data))


def alternating(
    lab: Lab, specs: Mapping[str, Spec], orders: Sequence[str], seeds: int | None = None
) -> dict[str, list[Record]]:
    """Do what :meth:`Lab.final` does, with each seed taking the next of some orders.

    Only the first seed of each order can be scored after every task.
    """
    count = min(seeds or lab.settings.seeds, lab.settings.seeds)
    records = lab.run(
        for_test(
            spec,
            seed,
            name=orders[seed % len(orders)],
            final_only=spec.data.final_only or seed >= len(orders),
        )
        for spec in specs.values()
        for seed in range(count)
    )
    return {label: records[at * count : (at + 1) * count] for at, label in enumerate(specs)}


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
    return report.gap(report.table(runs, ORDER), first, second, "score")


def table(runs: Runs, alone: Runs | None = None) -> pd.DataFrame:
    """Tabulate AP beside the rate and the sizes, above the floor. Orders count equally.

    Runs that were scored after every task add F.Ra and BWT, and FWT too if ``alone`` has each
    task's own runs, by its name.
    """

    def fwt(record: Record) -> float:
        order: Any = record.outcome.data["task_order"]
        single = [fmean(run.score for run in (alone or {})[name]) for name in order]
        return sequences.measure("scores", lambda scores: continual.fwt(scores, single))(record)

    frame = report.table(runs, ORDER)
    by_order = frame.groupby(["label", "dataset"])["score"]
    frame["AP"] = by_order.transform("mean").where(frame["score"].notna())
    # One row stands for each order, and a run that did not finish keeps its own.
    shown = report.means(frame[(by_order.cumcount() == 0) | frame["AP"].isna()], ["AP"])

    measures = {"F.Ra": sequences.fm, "BWT": sequences.measure("scores", continual.bwt)}
    if alone:
        measures["FWT"] = fwt
    whole = {k: [run for run in each if not run.spec.data.final_only] for k, each in runs.items()}
    if whole := {label: each for label, each in whole.items() if each}:
        over_time = report.results(whole, measures, vary=ORDER)
        shown = shown.join(report.means(over_time, columns="measure"))

    shown = shown.join(report.summary(runs, ORDER)[["rate", "trainable", "stored kB"]])
    floors = frame["floor"].dropna()
    shown.loc["Floor", "AP"] = f"{floors.iloc[0]:.1f}" if len(floors) else "-"
    return shown.fillna("-")


def on_benchmark(lab: Lab, name: str, *labels: str, rank: int | None = None) -> dict[str, Spec]:
    """Build specs on the first order of one of the settings' ``benchmarks``.

    Those that train are scored after every task. The notebook's ``rank``, if it is set, takes the
    place of a rank that the benchmark has.
    """
    about, specs = lab.extra["benchmarks"][name], {}
    data = {"name": about["orders"][0], **about.get("data", {})}
    changes = {part: about.get(part, {}) for part in ("training", "options")}
    if rank := interpret("rank", rank):
        changes["options"] = changes["options"] | {"r": rank}
    for label, spec in lab.specs(*labels, data=data).items():
        if spec.training.steps:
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
