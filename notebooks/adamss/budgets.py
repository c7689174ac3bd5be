"""Scores over several tasks, set against the number of values that were trained."""

from collections.abc import Iterable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from adapterbook import report
from adapterbook.report.tables import Runs, mean_by
from adapterbook.runs import Record
from adapterbook.runs.tuning import Tuning

_MARKERS = "osD^v"


def mean_size(record: Record) -> float:
    """Return the values in training, averaged over the steps. AdaMSS's paper reports this."""
    peak = record.outcome.sizes.get("trainable", np.nan)
    logged = record.outcome.curves.get("adapterbook/active_values") or [peak]
    return float(np.mean([peak, *logged[:-1]]))  # type: ignore[index, misc]


def adapter_bytes(frame: pd.DataFrame) -> pd.Series:
    """Return what each run stores, less its head, which is in float32."""
    return frame["stored_bytes"] - 4 * frame["head"]


def ranks(labels: Iterable[str]) -> list[str]:
    """Pick out the labels of LoRA's ranks."""
    return [label for label in labels if label.startswith("LoRA, rank ")]


def best_lora(trials: Mapping[str, Tuning] | Mapping[str, Sequence[Record]]) -> str:
    """Name the rank with the lowest validation loss: at its tuned rate, or in its first pilot."""

    def loss(label: str) -> float:
        own = trials[label]
        record = own.best if isinstance(own, Tuning) else own[0]
        return report.found(record, "validation_loss") if record.finished else np.inf

    return min(ranks(trials), key=loss)


def clustered(record: Record) -> float:
    """Return how much more of Z a model's groups hold, over chance, than a Gaussian matrix's."""
    if not record.finished:
        return np.nan
    layers = (pd.DataFrame(report.found(record, kind)) for kind in ("pretrained", "gaussian"))
    ours, control = ((each["within"] - each["by_chance"]).mean() for each in layers)
    return float(ours - control)


def show(runs: Runs, floor: Mapping[str, Sequence[Record]]) -> pd.DataFrame:
    """Draw every seed's score, and its difference from the first label's. Return the table."""
    frame, (frozen, *_) = report.results(runs), floor["frozen"]
    frame["less"] = report.less_first(frame)
    height = 1.3 + 0.34 * frame["label"].nunique()
    _, (left, right) = plt.subplots(1, 2, figsize=(6.8, height), sharey=True)
    levels = {"frozen": frozen.score, "Majority answer": frozen.floor}
    report.dots(frame, levels=levels, xlabel="Test accuracy", ax=left)
    report.dots(frame, "less", xlabel="Less the top row, seed by seed", ax=right)
    right.axvline(0, color="#555555", linewidth=1)
    left.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, ncols=2)
    plt.show()
    shown = report.summary(runs).drop(columns=["floor", "stored kB"])
    shown["mean size"] = report.means(report.table(runs, value=mean_size), form=",.0f")["value"]
    return shown.join(shown.pop("each seed"))


def scores(tasks: Mapping[str, Mapping[str, Sequence[Record]]]) -> pd.DataFrame:
    """Return a row for each run, with its ``task``, its ``mean_size``, and its score as ``value``.

    The records come by task, and then by label.
    """
    frames = {
        name: report.table(runs, value="score", mean_size=mean_size) for name, runs in tasks.items()
    }
    return report.stack(frames, "task")


def table(frame: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the mean score on each task and over all, with the floor in the last row."""
    floors = frame.groupby("task", sort=False)["floor"].first().reset_index(name="value")
    frame = pd.concat([frame, floors.assign(label="Best constant answer")])
    return report.means(pd.concat([frame, frame.assign(task="mean")]), columns="task")


def sizes(frame: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each label's peak and mean trained values, its stored size, and its rates."""
    frame = frame.assign(peak=frame["trainable"], mean=frame["mean_size"])
    frame["adapter kB"] = adapter_bytes(frame) / 1e3
    rates = frame["lr"].map("{:g}".format).groupby(frame["label"], sort=False).unique()
    shown = report.means(frame, ["peak", "mean", "adapter kB"], form=",.0f")
    return shown.assign(rates=rates.map(", ".join).tolist())


def draw(frame: pd.DataFrame, ax: Axes, ylabel: str) -> None:
    """Draw each seed's mean score at the peak size, with a line back to the mean size.

    What trains nothing outside its head is a dashed level.
    """
    look = report.coloured(frame)
    data, shades = look["data"], pd.Series(look["palette"])
    columns = ("value", "trainable", "mean_size")
    means = pd.DataFrame({name: mean_by(data, ["label"], name) for name in columns})
    trained = means[means["trainable"] != 0]
    seeds = mean_by(data, ["label", "seed"], "value").reset_index()
    seeds = seeds.join(trained["trainable"], on="label").dropna()
    if len(seeds):
        shared = {"x": "trainable", "y": "value", "hue": "label", "palette": look["palette"]}
        sns.scatterplot(seeds, **shared, s=9, alpha=0.4, linewidth=0, legend=False, ax=ax)
        shades = shades[trained.index]
        ax.hlines(trained["value"], trained["mean_size"], trained["trainable"], shades.tolist())
        turns = shades.groupby(shades).cumcount()  # labels of one colour differ in their markers
        markers = {label: _MARKERS[turn % len(_MARKERS)] for label, turn in turns.items()}
        sns.scatterplot(trained, **shared, style="label", markers=markers, s=50, ax=ax)
    for label, level in means.drop(trained.index)["value"].items():
        ax.axhline(level, color=look["palette"][label], linestyle="--", label=label)
    ax.set(xscale="log", xlabel="Trained values, without the head", ylabel=ylabel)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def theirs(name: str, model: str) -> pd.DataFrame:
    """Return the scores and sizes that one of AdaMSS's tables gives for a model."""
    rows = report.published("adamss", name).fillna({"setting": ""})
    rows = rows[rows["model"] == model]
    setting = rows["setting"].str.replace(";", ", ").str.replace("r_k", "r")
    rows = rows.assign(
        label=(rows["method"] + " " + setting).str.strip(),
        column=rows["dataset"].where(rows["metric"] != "trainable_params", "trained values"),
    )
    wide = rows.pivot_table("value", "label", "column", sort=False)
    wide = wide.rename_axis(index=None, columns=f"Published, {model}")
    shown = wide.map(lambda value: format(value, ",.0f" if value > 100 else ".1f"), "ignore")
    return shown.fillna("-")


def their_grid(name: str) -> pd.DataFrame:
    """Return one of AdaMSS's tables that varies two settings."""
    rows = report.published("adamss", name)
    row, column = (rows["setting"].str.split(";").str[at] for at in (0, 1))
    wide = rows.assign(row=row, column=column).pivot_table("value", "row", "column", sort=False)
    return wide.rename_axis(index=None, columns=name)
