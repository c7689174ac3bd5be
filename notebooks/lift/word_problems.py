"""What the chapters on word problems share: their tables."""

import numpy as np
import pandas as pd

from adapterbook.report.tables import summary
from adapterbook.runs import Record

from .. import sections
from ..sections import Runs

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


def answer_loss(record: Record) -> float:
    """Return the loss for each answer token: in a final run, on rows that nothing else has read."""
    return record.outcome.metrics.get("answer_loss", np.nan)


def marks(runs: Runs) -> dict[str, dict[str, float]]:
    """Return the marks of the first run that finished, for what all runs share."""
    every = (record.outcome.probes.get("sets") for each in runs.values() for record in each)
    return next(filter(None, every), {})  # type: ignore[arg-type]


def table(runs: Runs) -> pd.DataFrame:
    """Tabulate accuracy beside the answer loss, the unparsed replies, the rate and the sizes.

    The last row is the floor, which the best constant answer to each set would score.
    """
    shown = summary(runs).drop(columns="each seed")
    floor = next((text for text in shown.pop("floor") if text != "-"), "-")
    shown = shown.rename(columns={shown.columns[0]: "accuracy"})
    each = [sections.values(runs, "sets", name, "unparsed") for name in marks(runs)]
    unparsed = {
        label: np.mean([one[label] for one in each] or [np.full(1, np.nan)], axis=0)
        for label in runs
    }
    losses = {label: [*map(answer_loss, records)] for label, records in runs.items()}
    shown.insert(1, "answer loss", sections.means({"": losses}, ".3f")[""])
    shown.insert(2, "unparsed %", sections.means({"": unparsed})[""])
    shown.loc["Floor", "accuracy"] = floor
    return shown.fillna("-")


def by_set(runs: Runs) -> pd.DataFrame:
    """Tabulate the mean accuracy on each test set, over its floor and its number of questions."""
    shared = marks(runs)
    columns: dict[str, sections.Values] = {
        NAMES.get(name, name): {
            **sections.values(runs, "sets", name, "score"),
            "Floor": [own["floor"]],
        }
        for name, own in shared.items()
    }
    counts = {NAMES.get(name, name): {"Questions": [own["rows"]]} for name, own in shared.items()}
    return pd.concat([sections.means(columns), sections.means(counts, ".0f")]).fillna("-")
