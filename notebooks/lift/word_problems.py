"""What the chapters on word problems share: their tables."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import pandas as pd

from adapterbook import report
from adapterbook.runs import Record

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: A final run's answer loss is taken for each answer token, on rows that nothing else has read.
MEASURES = {"Mean accuracy over the sets": "score", "Answer loss (lower is better)": "answer_loss"}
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


def marks(runs: Runs) -> dict[str, dict[str, float]]:
    """Return the marks of the first run that finished, for what all runs share."""
    finished = (record for each in runs.values() for record in each if record.finished)
    return next((report.found(record, "sets") for record in finished), {})


def _unparsed(record: Record) -> float:
    return fmean(own["unparsed"] for own in report.found(record, "sets").values())


def table(runs: Runs) -> pd.DataFrame:
    """Tabulate accuracy beside the answer loss, the unparsed replies, the rate and the sizes.

    The last row is the floor, which the best constant answer to each set would score.
    """
    frame = report.results(runs, {"accuracy": "score", "unparsed %": _unparsed})
    shown, summary = report.means(frame, columns="measure"), report.summary(runs)
    losses = report.means(report.results(runs, ["answer_loss"]), form=".3f")
    shown.insert(1, "answer loss", losses["value"])
    shown = shown.join(summary[["rate", "trainable", "stored kB"]])
    shown.loc["Floor", "accuracy"] = next((text for text in summary["floor"] if text != "-"), "-")
    return shown.fillna("-")


def by_set(runs: Runs) -> pd.DataFrame:
    """Tabulate the mean accuracy on each test set, over its floor and its number of questions."""
    if not (shared := marks(runs)):
        return pd.DataFrame()
    frame = report.results(runs, {name: ("sets", name, "score") for name in shared})
    shown = report.means(frame, columns="measure")
    shown.loc["Floor"] = [f"{own['floor']:.1f}" for own in shared.values()]
    shown.loc["Questions"] = [f"{own['rows']:.0f}" for own in shared.values()]
    return shown.rename(columns=NAMES).rename_axis(columns=None)
