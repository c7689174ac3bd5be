"""What the sections on sequences of language tasks share: their gate, runs and tables."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from adapterbook import report
from adapterbook.data.sources import members
from adapterbook.report import Estimate, continual
from adapterbook.runs import Lab, Record, Spec, Tuning
from adapterbook.runs.record import Marks

from ..sd_lora import sequences

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: The methods that are tuned together, so that each has as many trials.
METHODS = ("pfd", "Sequential LoRA", "Replay", "SAPT, supervised")
#: O-LoRA under each weight of its penalty.
O_LORAS = ("o_lora_adapter", "O-LoRA, 0.05", "O-LoRA, 0.005")
#: The points by which a pilot must beat the majority answer, to have learnt.
CLEAR = 15


def tune(lab: Lab, *labels: str) -> dict[str, Tuning]:
    """Choose some methods' rates, by default the chapter's, on the validation data of two tasks.

    A rate just below a fall in score is allowed. Here such a fall is forgetting, not divergence,
    and to keep clear of it would deny the rivals their best rate.
    """
    return lab.tune(lab.specs(*labels or (*METHODS, *O_LORAS)), first_tasks=2, forgets=True)


def final(
    lab: Lab, specs: Mapping[str, Spec], seeds: int | None = None, **data: Any
) -> dict[str, list[Record]]:
    """Do as :meth:`Lab.final`, but skip validation, which on many tasks would take long."""
    return lab.final(
        {k: spec.but(data=spec.data.but(max_validation=1, **data)) for k, spec in specs.items()},
        seeds,
    )


def throughout(
    lab: Lab, specs: Mapping[str, Spec], seeds: int | None = None
) -> dict[str, list[Record]]:
    """Do as :func:`final`, and score all tasks so far after each one."""
    return final(lab, specs, seeds, final_only=False)


def lone(lab: Lab, pfd: Spec) -> dict[str, Spec]:
    """Return a plain LoRA for each task, by its name, that is trained as one of PFD's blocks is."""
    lora = lab.spec("Sequential LoRA").but(training=pfd.training)
    return {name: lora.but(data=lora.data.but(name=name)) for name in members(pfd.data.name)}


def over_floor(record: Record) -> float:
    """Return a run's lead over the majority answer."""
    return record.score - record.floor


def gated(lab: Lab, *labels: str) -> tuple[Spec, dict[str, Any]]:
    """Show the gate, after :func:`tune`. Return PFD's spec, and arguments for a claim."""
    pfd = tune(lab, *labels)["pfd"].spec
    pilots = lab.pilot(lone(lab, pfd))
    task = min(pilots, key=lambda name: np.nan_to_num(fmean(map(over_floor, pilots[name]))))
    words = f"a lone LoRA beats the majority answer on its worst task, {task.rpartition('/')[2]}"
    gate = report.gate(words, pilots[task], over_floor, above=CLEAR, scale=lab.scale)
    frozen = final(lab, lab.specs("frozen"), seeds=1)["frozen"]
    return pfd, {"scale": lab.scale, "gates": [gate], "frozen": frozen}


def rescored(record: Record, marks: Any) -> Record:
    """Return a run as it would be with the marks that a study gave it, to be reported alike."""
    if not isinstance(marks, dict):  # the study did not finish, so the run's own score must go
        status = "failed" if record.finished else record.outcome.status
        return record.but(outcome=record.outcome.but(status=status, metrics={}, marks=None))
    found = Marks(**marks)
    parts = np.split(np.array(found.scores), np.cumsum(found.parts)[:-1])
    metrics = record.outcome.metrics | {record.spec.split: fmean(map(np.mean, parts))}
    return record.but(outcome=record.outcome.but(metrics=metrics, marks=found))


def rerouted(
    lab: Lab, runs: Sequence[Record], variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, list[Record]]:
    """Test PFD's trained blocks under each of some other routers."""
    studies = lab.study("routes", {"": runs}, variants=variants, marks=True)[""]
    return {
        label: [rescored(study, report.found(study, "marks", label)) for study in studies]
        for label in variants
    }


def show(runs: Runs, frozen: Sequence[Record], ceiling: Any = None, **look: Any) -> None:
    """Draw each seed's AP, over the floors and under the mean of a ceiling."""
    frame = report.table(runs)
    # Each seed's training rows have their own majority.
    levels = {"frozen": frozen[0].score, "Majority answer": frame.groupby("seed")["floor"].first()}
    if ceiling is not None:
        levels["A LoRA for each task"] = ceiling
    levels = {name: float(np.mean(level)) for name, level in levels.items()}
    report.dots(frame, "score", levels=levels, xlabel="AP", **look)
    plt.show()


def with_label(alone: Runs) -> np.ndarray:
    """Return each seed's mean score when every task has a LoRA of its own."""
    return np.mean([[run.score for run in each] for each in alone.values()], axis=0)


def near_floor(name: str, estimate: Estimate) -> str | None:
    """Say so, if the weaker side of a difference hardly beats the majority answer."""
    if not estimate.lowest < estimate.floor + 5:
        return None
    return f"{name} scores {estimate.lowest:.1f}, and the majority answer {estimate.floor:.1f}."


gap, learnt = sequences.gap, sequences.learnt


def table(runs: Runs, alone: Runs | None = None) -> pd.DataFrame:
    """Tabulate AP beside the rate and the sizes, above the floor.

    Runs that were scored after every task add F.Ra and BWT, and FWT too if ``alone`` has each
    task's own runs, by its name.
    """

    def fwt(record: Record) -> float:
        order: Any = record.outcome.data["task_order"]
        single = [(alone or {})[name][record.spec.seed].score for name in order]
        return sequences.measure("scores", lambda scores: continual.fwt(scores, single))(record)

    summary = report.summary(runs)
    shown = summary.iloc[:, :2].set_axis(["AP", "each seed"], axis=1)
    measures = {"F.Ra": sequences.fm, "BWT": sequences.measure("scores", continual.bwt)}
    if alone:
        measures["FWT"] = fwt
    whole = {k: each for k, each in runs.items() if not each[0].spec.data.final_only}
    if whole:
        shown = shown.join(report.means(report.results(whole, measures), columns="measure"))
    shown = shown.join(summary[["rate", "stored kB"]])
    shown.loc["Majority answer", "AP"] = summary["floor"].iloc[0]
    return shown.fillna("-")


def cut(record: Record) -> str:
    """Say how many of a run's instructions, inputs and answers were cut short."""
    data: Any = record.outcome.data
    rows = sum(count for split, count in data.get("rows", {}).items() if split != "leaked") or 1
    parts = ("instruction", "input", "answer")
    return ", ".join(f"{data.get('truncated', {}).get(p, 0) / rows:.0%} of the {p}s" for p in parts)
