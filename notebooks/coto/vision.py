"""What CoTo's sections on images share: their gates, their rivals, and three views of a run."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from adapterbook import report
from adapterbook.runs import Lab, Record, Spec
from adapterbook.runs.tuning import Tuning

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: Each view's title, and the name of its result.
VIEWS = {"Alone": "score", "Every other block kept": "every_other", "Two runs fused": "fused"}
#: Each rival, and the method whose rate it takes.
RIVALS = {
    "No dropout": "lora",
    "Dropout falling to 0": "lora",
    "Dropout falling to 0.25": "lora",
    "stochastic_depth": "coto",
}
#: Our labels for the rows of the authors' Table r3.
PUBLISHED = {
    "Dropout": "lora",
    "LoRA-CoTo": "coto",
    "Vanilla LoRA": "No dropout",
    "Progressive Dropout": "Dropout falling to 0.25",
    "Stochastic Depth": "stochastic_depth",
}


def training_loss(record: Record, start: float = 0.9, end: float = 1.0) -> float:
    """Return the mean training loss between two shares of a run's steps."""
    losses = np.array(record.outcome.curves.get("loss") or [np.nan], dtype=float)
    first = int(start * len(losses))
    return float(losses[first : max(int(end * len(losses)), first + 1)].mean())


def halfway_loss(record: Record) -> float:
    """Return the training loss where CoTo's chance passes a half, three eighths into a run."""
    return training_loss(record, 0.35, 0.4)


def fits(lab: Lab, pilots: Sequence[Record]) -> report.Gate:
    """Show the gate that CoTo's runs are long enough."""
    words = "CoTo's training loss is low by the time that each block is on half of the time"
    return report.gate(words, pilots, halfway_loss, below=0.2, scale=lab.scale)


def dip(runs: Sequence[Record]) -> Callable[[Record], float]:
    """Return the measure of what a pair of these runs loses by being fused."""
    alone = {record.spec: record.score for record in runs}
    return lambda pair: fmean(alone[run] for run in pair.spec.runs) - report.found(pair, "fused")


def gated(lab: Lab) -> tuple[dict[str, Tuning], dict[str, Any]]:
    """Tune LoRA and CoTo, and show the gates. Return the tunings, and arguments for a claim."""
    tuned = lab.tune(lab.specs("lora", "coto"))
    coto = lab.pilot({"coto": tuned["coto"]})["coto"]
    lora = lab.pilot({"lora": tuned["lora"]}, seeds=3)
    words = "two LoRAs lose points of accuracy when they are fused"
    gates = [
        fits(lab, coto),
        report.gate(words, fused(lab, lora)["lora"], dip(lora["lora"]), above=8, scale=lab.scale),
    ]
    frozen = lab.final(lab.specs("frozen"))["frozen"]
    return tuned, {"scale": lab.scale, "gates": gates, "frozen": frozen}


def at_rate(lab: Lab, label: str, tuning: Tuning, **changes: Any) -> Spec:
    """Build an entry's spec at the rate of some tuning."""
    spec = lab.spec(label, **changes)
    return spec.but(training=spec.training.but(lr=tuning.rate))


def rivals(lab: Lab, tuned: Mapping[str, Tuning]) -> dict[str, list[Record]]:
    """Run the rivals that the settings name, each at the rate of the method nearest to it."""
    specs = {label: at_rate(lab, label, tuned[RIVALS[label]]) for label in lab.extra["rivals"]}
    return lab.final(specs, seeds=lab.extra["rival_seeds"])


def swept(lab: Lab) -> list[float]:
    """Return the rates at which both methods are tested."""
    rates = lab.settings.rates
    return sorted([rate for rate in rates if rate not in lab.extra["unswept"]] or rates)


def sweep(lab: Lab) -> dict[float, dict[str, list[Record]]]:
    """Run LoRA and CoTo at each of those rates."""
    return {
        rate: lab.final(lab.specs("lora", "coto", training={"lr": rate}), lab.extra["side_seeds"])
        for rate in swept(lab)
    }


def fused(lab: Lab, runs: Runs) -> dict[str, list[Record]]:
    """Fuse every pair of each label's runs."""
    merges = {"fused": {"method": "fusion"}}
    return lab.study("merging", report.pairs(runs), together=2, merges=merges, marks=True)


def halved(lab: Lab, runs: Runs) -> dict[str, list[Record]]:
    """Prune each run to every other block."""
    return lab.study("pruning", runs, keep=["every_other"], marks=True)


def views(lab: Lab, runs: Runs) -> dict[str, Runs]:
    """Return the records of each of the views, under the name of its result."""
    return {"score": runs, "every_other": halved(lab, runs), "fused": fused(lab, runs)}


def lead(records: Runs, result: str, first: str = "coto", second: str = "lora") -> report.Estimate:
    """Estimate one label's accuracy less another's, over seeds and test images."""
    noise = True if result == "score" else ("marks", result)
    return report.paired(records[first], records[second], result, test_noise=noise)


def at_equal_rates(lab: Lab, result: str) -> report.Estimate:
    """Estimate CoTo's lead in one of the views, on average over the :func:`sweep`."""
    view = {"every_other": halved, "fused": fused}.get(result, lambda _, runs: runs)
    leads = (lead(view(lab, runs), result) for runs in sweep(lab).values())
    return report.average(leads, same_rows=True)


def rates_caveat(lab: Lab, tuned: Mapping[str, Tuning], result: str) -> str | None:
    """Say what is left of a lead when LoRA and CoTo share their rates, unless they do already."""
    if (ratio := tuned["coto"].rate / tuned["lora"].rate) == 1:
        return None
    return (
        f"CoTo's tuned rate is {ratio:.3g} times LoRA's. At equal rates, on "
        f"{lab.settings.data.name}, its lead over LoRA is {at_equal_rates(lab, result)}."
    )


def numbered(frame: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Number the pairs in place of their first seeds, so that a plot draws each by itself."""
    return frame.assign(seed=frame.groupby(["label", *keys], sort=False).cumcount())


def scores(seen: Mapping[str, Runs]) -> pd.DataFrame:
    """Return a row for each run or pair of :func:`views`, with its ``view`` and ``value``."""
    parts = [report.results(seen[name], {title: name}, "view") for title, name in VIEWS.items()]
    return numbered(pd.concat(parts, ignore_index=True), "view")


def floors(frozen: Sequence[Record]) -> dict[str, float]:
    """Return the levels that a figure of accuracy shows."""
    return {
        "frozen": fmean(record.score for record in frozen),
        "Majority answer": fmean(record.floor for record in frozen),
    }
