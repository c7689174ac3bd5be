"""What the chapters on word problems share: their gates, their figure and their tables."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from adapterbook import report
from adapterbook.runs import Lab, Record

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
NAMES = {
    "multiarith": "MultiArith",
    "gsm8k": "GSM8K",
    "addsub": "AddSub",
    "aqua": "AQuA",
    "singleeq": "SingleEq",
    "svamp": "SVAMP",
    "mawps": "MAWPS",
    "math": "MATH",
}


def gated(lab: Lab) -> dict[str, Any]:
    """Show the set-up's two gates, and return what ``report.claim`` needs to judge under them."""
    frozen, lora, full = lab.pilot(lab.tune(lab.specs("frozen", "lora", "full"))).values()
    loss: dict[str, Any] = {"value": "answer_loss", "scale": lab.scale}
    gates = [
        report.gate("LoRA lowers the frozen model's loss", frozen, less=lora, above=0.5, **loss),
        report.gate("full fine-tuning's loss is under LoRA's", lora, less=full, above=0.01, **loss),
    ]
    floor = lab.final(lab.specs("frozen"), seeds=1)["frozen"]
    return {"scale": lab.scale, "gates": gates, "frozen": floor}


def loss_gap(runs: Runs, first: str, second: str) -> report.Estimate:
    """Estimate one label's answer loss less another's, over seeds and held-out problems."""
    return report.paired(runs[first], runs[second], "answer_loss", test_noise="answer_losses")


def colours(runs: Runs) -> dict[str, str]:
    """Give the masks that are not LIFT's own their own colours."""
    shades = {"Random": "#7a5c45", "Largest": "#555555", "Least": "#555555"}
    return {label: shades[word] for label in runs if (word := label.split()[0]) in shades}


def marks(runs: Runs) -> dict[str, dict[str, float]]:
    """Return the marks of the first run that finished, for what all runs share."""
    finished = (record for each in runs.values() for record in each if record.finished)
    return next((report.found(record, "sets") for record in finished), {})


def _unparsed(record: Record) -> float:
    return fmean(own["unparsed"] for own in report.found(record, "sets").values())


def show(runs: Runs, frozen: Sequence[Record]) -> pd.DataFrame:
    """Draw each seed's answer loss, its difference from the first label's, and its accuracy.

    Return their means, with the unparsed replies, the rates and the sizes.
    """
    frame = report.table(runs, loss="answer_loss", unparsed=_unparsed)
    first, frame["less"] = frame["label"].iloc[0], report.less_first(frame, "loss")
    _, axes = plt.subplots(1, 3, figsize=(6.8, 1.4 + 0.32 * len(runs)), sharey=True)
    look: dict[str, Any] = {"colours": colours(runs)}
    levels = {"frozen": frozen[0].score, "Majority answer": frozen[0].floor}
    report.dots(frame, "loss", xlabel="Held-out loss", ax=axes[0], **look)
    report.dots(frame, "less", xlabel="Less the top row's", ax=axes[1], **look)
    report.dots(frame, "score", xlabel="Test accuracy", levels=levels, ax=axes[2], **look)
    axes[1].axvline(0, color="#555555", linewidth=1)
    axes[2].legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    for ax in axes:
        ax.locator_params(axis="x", nbins=3)
    plt.show()

    frame["seeds"] = frame.groupby("label")["seed"].transform("size")
    forms = {"seeds": ".0f", "loss": ".3f", "less": "+.3f", "score": ".1f", "unparsed": ".0f"}
    headings = {
        "less": f"less {report.title(first)}'s",
        "score": "accuracy",
        "unparsed": "unparsed %",
    }
    shown = report.means(frame, list(forms), form=forms).rename(columns=headings)
    return shown.join(report.summary(runs)[["rate", "trainable"]])


def by_set(runs: Runs) -> pd.DataFrame:
    """Tabulate the mean accuracy on each test set, over its floor and its number of questions."""
    if not (shared := marks(runs)):
        return pd.DataFrame()
    frame = report.results(runs, {name: ("sets", name, "score") for name in shared})
    shown = report.means(frame, columns="measure")
    shown.loc["Floor"] = [f"{own['floor']:.1f}" for own in shared.values()]
    shown.loc["Questions"] = [f"{own['rows']:.0f}" for own in shared.values()]
    return shown.rename(columns=NAMES).rename_axis(columns=None)
