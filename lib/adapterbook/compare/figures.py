"""A comparison's figures. They are narrow enough for a phone, and hold none of the user's text."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from adapterbook import report
from adapterbook.compare.advice import Finals, Span, complete, differences, score_span, validation
from adapterbook.compare.arms import FLOOR
from adapterbook.report.describe import describe
from adapterbook.runs import Record, Tuning


@dataclass(frozen=True)
class Picture:
    """A figure as a PNG file, and in words for readers who cannot see it."""

    heading: str
    caption: str
    png: bytes
    alt: str

    def __repr__(self) -> str:
        return self.alt

    def _repr_png_(self) -> tuple[bytes, dict[str, object]]:
        return self.png, {"width": 440}


def draw(
    runs: pd.DataFrame,
    final: Finals,
    tuned: Mapping[str, Tuning],
    metric: str,
    floors: tuple[str, str],
) -> dict[str, Picture]:
    """Draw every figure that the finished runs allow.

    Args:
        runs: The rows of ``Comparison.runs``, which include the methods that did not finish.
        final: Each method's final runs.
        tuned: Each method's trials.
        metric: The name of the score.
        floors: The names of the constant answer, and of the model as it is.
    """
    if FLOOR not in (done := complete(final)):
        return {}
    (constant, floor), example = floors, done[FLOOR][0]
    labels = runs["method"].replace(FLOOR, floor)
    runs = runs.assign(label=labels, trainable=runs["trainable"].astype(float) / 1000)
    score, sequence = f"Test {metric}", "overall" in example.outcome.curves
    levels = {constant: example.floor, floor: fmean(run.score for run in done[FLOOR])}
    stated = ", ".join(f"{name.lower()} {value:.1f}" for name, value in levels.items())
    seeds, pictures = "A dot is one seed.", {}

    def add(name: str, heading: str, caption: str, plot: Callable[..., object]) -> None:
        pictures[name] = _picture(heading, f"{caption} The floors on test data: {stated}.", plot)

    spans = {floor if name == FLOOR else name: score_span(done[name])[1] for name in done}
    plot: Callable[..., object] = partial(_intervals, runs, "test", spans, levels, score)
    add("scores", "Scores", f"{seeds} A line spans the mean's 95% interval.", plot)
    if leads := differences(final, FLOOR):
        spans = {name: span for name, (_, span) in leads.items()}
        each = {name: pd.DataFrame({"lead": lead.values}) for name, (lead, _) in leads.items()}
        label = "Points above the floor, on test data"
        plot = partial(_intervals, report.stack(each, "label"), "lead", spans, {floor: 0}, label)
        caption = f"{seeds} A line that crosses zero shows no detectable difference."
        add("differences", "Differences from the floor", caption, plot)
    against = partial(_against, runs[labels != floor], score, {floor: levels[floor]})
    plot = partial(against, "trainable", "Trainable parameters (thousands)")
    add("size", "Score against size", f"{seeds} The head is not counted.", plot)
    plot = partial(against, "train_seconds", "Training time (seconds)")
    add("time", "Score against time", f"{seeds} Times are rough, since runs share work.", plot)
    if sequence:
        plot = partial(report.plot_curves, done, "overall", xlabel="Tasks learnt", ylabel=score)
        add("sequence", "Through the sequence", "The score on all tasks so far.", plot)
    if trained := {n: each for n, each in final.items() if each and each[0].spec.training.steps}:
        steps = next(iter(trained.values()))[0].spec.training.steps
        window = max(min(steps // 8, 50), 1)
        caption = f"Averaged over {window} steps. A faint line is one seed."
        if sequence:
            caption += f" A new task starts every {steps} steps."
        plot = partial(report.plot_curves, trained, partial(_smoothed_loss, window=window))
        add("loss", "Training loss", caption, plot)
    if trained and tuned:
        caption = "Each method's final runs used its best learning rate on validation data."
        level = {} if sequence else {floor: validation(example)}
        add("tuning", "Tuning", caption, partial(_tuning, tuned, f"Validation {metric}", level))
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
    return Picture(heading, caption, file.getvalue(), f"{heading}. {describe(figure)}")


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


def _floors(levels: Mapping[str, float], ax: Axes) -> None:
    for name, level in levels.items():
        ax.axhline(level, color=report.colour(FLOOR), linestyle="--", linewidth=1, label=name)


def _against(
    runs: pd.DataFrame, ylabel: str, levels: Mapping[str, float], cost: str, xlabel: str, ax: Axes
) -> None:
    _floors(levels, ax)
    sns.scatterplot(**report.coloured(runs), x=cost, y="test", style="label", alpha=0.8, ax=ax)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.update_datalim([(0, 0)], updatey=False)  # so that costs are seen in proportion
    ax.autoscale_view()
    ax.xaxis.set_major_locator(MaxNLocator(5))


def _tuning(
    tuned: Mapping[str, Tuning], ylabel: str, levels: Mapping[str, float], ax: Axes
) -> None:
    _floors(levels, ax)
    report.plot_tuning(tuned, ax=ax).set(ylabel=ylabel)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")


def _smoothed_loss(run: Record, window: int) -> list[float]:
    losses = pd.Series(run.outcome.curves["loss"], dtype=float)
    return losses.rolling(window, min_periods=1).mean().tolist()
