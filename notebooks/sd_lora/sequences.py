"""What the chapters on sequences of classes share: their runs, metrics and tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from adapterbook import report
from adapterbook.report import continual
from adapterbook.runs import Lab, Record, Spec, Tuning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: What differs in the protocol when the same rows are cut into another number of tasks.
CUT = ("fingerprint", "split_hash", "task_order")
#: What is measured of some methods' final runs, beside the cost of a prediction.
_PROBES = {"task_arithmetic": ["without_memory"], "moe_lora": ["gates"]}


def tune(lab: Lab, *labels: str) -> dict[str, Tuning]:
    """Choose some methods' rates, on the validation data of the first tasks."""
    return lab.tune(lab.specs(*labels, probes=["inference"]), first_tasks=lab.extra["tuned_on"])


def chosen(lab: Lab, tuned: Mapping[str, Tuning]) -> dict[str, Spec]:
    """Return the specs of final runs. O-LoRA's penalty is chosen here, on the whole sequence."""
    specs = {label: tuning.spec for label, tuning in tuned.items()}
    if "o_lora" in specs:
        trials = lab.run(specs["o_lora"].with_options(penalty=p) for p in lab.extra["penalties"])
        specs["o_lora"] = max(trials, key=lambda trial: np.nan_to_num(trial.score)).spec
    return {
        label: spec.but(probes=(*spec.probes, *_PROBES.get(spec.method.name, ())))
        for label, spec in specs.items()
    }


def elsewhere(lab: Lab, specs: Mapping[str, Spec], other: Mapping[str, Any]) -> dict[str, Tuning]:
    """Choose the rates again, for one of the settings' ``datasets``."""
    moved = {}
    for label, spec in specs.items():
        training = spec.training.but(steps=round(spec.training.steps * other.get("length", 1)))
        moved[label] = spec.but(data=spec.data.but(**other["data"]), training=training)
    return lab.tune(moved, first_tasks=lab.extra["tuned_on"])


def measure(curve: str, metric: Callable[[Any], float]) -> Callable[[Record], float]:
    """Return what applies a metric to a record's curve, and gives NaN if it has none."""

    def of(record: Record) -> float:
        known = (
            record.finished and curve in record.outcome.curves and not record.spec.data.final_only
        )
        return metric(record.outcome.curves[curve]) if known else math.nan

    return of


#: A record's AAA, FM, and forgetting of its first task. A run of one task has none.
aaa = measure("overall", fmean)
fm = measure("scores", continual.fm)
fm_first = measure("scores", lambda scores: continual.forgetting(scores)[0])
#: The three figures that these chapters report, as measures for ``report.results``.
MEASURES: dict[str, Any] = {"Acc": "score", "AAA": aaa, "FM": fm}


def table(runs: Runs, vary: Collection[str] = ()) -> pd.DataFrame:
    """Tabulate Acc, AAA and FM beside the rate, the sizes and the passes through the backbone."""
    shown = report.summary(runs, vary)
    shown = shown.rename(columns={shown.columns[0]: "Acc"}).drop(columns="floor")
    frame = report.table(runs, vary, AAA=aaa, FM=fm, passes=_passes)
    shown = shown.join(report.means(frame, ["AAA", "FM", "passes"], form={"passes": ".0f"}))
    first = ["Acc", "AAA", "FM", "stored kB", "passes"]  # a narrow page scrolls to the rest
    return shown[[*first, *shown.columns.drop(first)]]


def _passes(record: Record) -> float:
    probes: Any = record.outcome.probes
    return probes.get("inference", {}).get("passes", math.nan)


def best(runs: Runs, labels: Sequence[str]) -> str:
    """Return the label whose runs have the best mean score on validation data."""

    def validation(label: str) -> float:
        return fmean(record.outcome.metrics.get("validation", -math.inf) for record in runs[label])

    return max(labels, key=validation)


def mean_matrix(records: Sequence[Record], *path: str) -> Any:
    """Average a matrix over seeds, with NaN at the end of short rows, or for an unfinished run."""
    if not all(record.finished for record in records):
        return math.nan
    matrices = (report.found(record, *path) for record in records)
    return np.mean([pd.DataFrame(map(pd.Series, rows)) for rows in matrices], axis=0)


def plot_anytime(runs: Runs) -> Axes:
    """Draw the accuracy over all classes so far, after each task."""
    ylabel = "Test accuracy on the classes so far"
    return report.plot_curves(runs, "overall", xlabel="Tasks learnt", ylabel=ylabel)


def theirs(metric: str, *tables: str) -> pd.DataFrame:
    """Return SD-LoRA's published figures, with a row for each method."""
    rows = pd.concat(report.published("sd_lora", name) for name in tables)
    rows = rows[rows["metric"] == metric]
    wide = rows.pivot_table("value", "method", "setting", aggfunc="first", sort=False)
    wide = wide.rename_axis(index=None, columns=f"Published {metric}")
    return wide.map("{:.2f}".format, na_action="ignore").fillna("-")
