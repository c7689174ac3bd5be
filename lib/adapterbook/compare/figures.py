"""A comparison's figures. They are narrow enough for a phone, and hold none of the user's text."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from adapterbook import report
from adapterbook.compare.advice import Finals, Span, complete, differences, score_span
from adapterbook.compare.arms import BASELINE
from adapterbook.runs import Record, Tuning


@dataclass(frozen=True)
class Picture:
    """A figure as a PNG file."""

    heading: str
    caption: str
    png: bytes = field(repr=False)

    def _repr_png_(self) -> tuple[bytes, dict[str, object]]:
        return self.png, {"width": 440}


def draw(
    runs: pd.DataFrame, final: Finals, tuned: Mapping[str, Tuning], metric: str
) -> dict[str, Picture]:
    """Draw every figure that the finished runs allow.

    Args:
        runs: The rows of ``Comparison.runs``, which include the methods that did not finish.
        final: Each method's final runs.
        tuned: Each method's trials.
        metric: The name of the score.
    """
    done = complete(final)
    if not done:
        return {}
    runs = runs.assign(label=runs["method"], stored_kb=runs["stored_bytes"].astype(float) / 1000)
    score, example = f"Test {metric}", next(iter(done.values()))[0]
    seeds, sequence = "A dot is one seed.", "overall" in example.outcome.curves
    pictures = {}

    spans = {name: score_span(records)[1] for name, records in done.items()}
    floor = {"Best constant answer": example.floor}
    pictures["scores"] = _picture(
        "Scores",
        f"{seeds} A line spans the mean's 95% interval.",
        partial(_intervals, runs, "test", spans, floor, score),
    )
    if leads := differences(final):
        baseline = report.title(BASELINE)
        spans = {name: span for name, (_, span) in leads.items()}
        each = {name: pd.DataFrame({"lead": lead.values}) for name, (lead, _) in leads.items()}
        label = f"Points above {baseline}, on test data"
        pictures["differences"] = _picture(
            f"Differences from {baseline}",
            f"{seeds} A line that crosses zero shows no detectable difference.",
            partial(_intervals, report.stack(each, "label"), "lead", spans, {BASELINE: 0}, label),
        )
    pictures["size"] = _picture(
        "Score against size",
        f"{seeds} The file includes the head, if any.",
        partial(_against, runs, "stored_kb", "Saved file (kB)", score),
    )
    pictures["time"] = _picture(
        "Score against time",
        f"{seeds} Times are rough, because runs share a machine.",
        partial(_against, runs, "train_seconds", "Training time (seconds)", score),
    )
    if sequence:
        pictures["sequence"] = _picture(
            "Through the sequence",
            "The score on all tasks so far, after each task.",
            partial(report.plot_curves, done, "overall", xlabel="Tasks learnt", ylabel=score),
        )
    if trained := {name: final[name] for name in tuned if final[name]}:
        steps = next(iter(trained.values()))[0].spec.training.steps
        window = max(min(steps // 8, 50), 1)
        caption = "A faint line is one seed."
        if window > 1:
            caption = f"Averaged over {window} steps. {caption}"
        if sequence:
            caption += f" A new task starts every {steps} steps."
        plot = partial(report.plot_curves, trained, partial(_smoothed_loss, window=window))
        pictures["loss"] = _picture("Training loss", caption, plot)
        pictures["tuning"] = _picture(
            "Tuning",
            "Each method's final runs used its best learning rate on validation data.",
            partial(_tuning, tuned, f"Validation {metric}"),
        )
    return pictures


def _picture(heading: str, caption: str, plot: Callable[..., object]) -> Picture:
    """Call ``plot(ax=...)`` on a narrow figure, and put the legend below it."""
    with mpl.rc_context():
        report.use_style()
        figure = Figure(figsize=(4.4, 3.3))
        plot(ax=(ax := figure.subplots()))
        if legend := ax.get_legend():
            legend.remove()
            handles, names = ax.get_legend_handles_labels()
            columns = 3 if max(map(len, names)) < 12 else 2  # a name may count unfinished runs
            figure.legend(handles, names, loc="outside lower center", ncols=columns)
        figure.savefig(file := io.BytesIO(), format="png", dpi=170, metadata={"Software": None})
    return Picture(heading, caption, file.getvalue())


def _intervals(
    frame: pd.DataFrame,
    column: str,
    spans: Mapping[str, Span],
    levels: Mapping[str, float],
    xlabel: str,
    ax: Axes,
) -> None:
    report.dots(frame, column, levels=levels, xlabel=xlabel, ax=ax)
    for row, name in enumerate(frame["label"].unique()):
        if name in spans:
            ax.hlines(row, *spans[name], color=report.colour(name), linewidth=1.5)


def _against(runs: pd.DataFrame, cost: str, xlabel: str, ylabel: str, ax: Axes) -> None:
    sns.scatterplot(**report.coloured(runs), x=cost, y="test", style="label", alpha=0.8, ax=ax)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.update_datalim([(0, 0)], updatey=False)  # so that costs are seen in proportion
    ax.autoscale_view()
    ax.xaxis.set_major_locator(MaxNLocator(5))


def _tuning(tuned: Mapping[str, Tuning], ylabel: str, ax: Axes) -> None:
    report.plot_tuning(tuned, ax=ax).set(ylabel=ylabel)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")


def _smoothed_loss(run: Record, window: int) -> list[float]:
    losses = pd.Series(run.outcome.curves["loss"], dtype=float)
    return losses.rolling(window, min_periods=1).mean().tolist()
