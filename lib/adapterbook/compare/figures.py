"""A comparison's figures. They are narrow enough for a phone, and hold none of the user's text."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from adapterbook.compare.advice import Finals, Span, complete, differences, score_span
from adapterbook.report import Estimate, colour, plot_curves, plot_tuning, title, use_style
from adapterbook.runs import Record, Tuning

_GREY = "#555555"


@dataclass(frozen=True)
class Picture:
    """A figure as a PNG file."""

    heading: str
    caption: str
    png: bytes = field(repr=False)

    def _repr_png_(self) -> tuple[bytes, dict[str, object]]:
        return self.png, {"width": 440}


def draw(tuned: Mapping[str, Tuning], final: Finals, metric: str) -> dict[str, Picture]:
    """Draw every figure that the finished runs allow."""
    found = {}
    with mpl.rc_context():
        use_style()
        for name, heading, caption, draw in _figures(tuned, final, metric):
            figure = Figure(figsize=(4.4, 3.3))
            draw(ax := figure.subplots())
            if legend := ax.get_legend():
                legend.remove()
            if ax.get_legend_handles_labels()[0]:
                figure.legend(loc="outside lower center", ncols=3, columnspacing=1.2)
            figure.savefig(file := io.BytesIO(), format="png", dpi=170, metadata={"Software": None})
            found[name] = Picture(heading, caption, file.getvalue())
    return found


def _figures(
    tuned: Mapping[str, Tuning], final: Finals, metric: str
) -> Iterator[tuple[str, str, str, Callable[[Axes], object]]]:
    done, score = complete(final), f"Test {metric}"
    if not done:
        return
    scores = {name: Estimate([run.score for run in runs]) for name, runs in done.items()}

    def draw_scores(ax: Axes) -> None:
        _intervals(ax, {name: score_span(runs) for name, runs in done.items()}, score)
        floor = next(iter(done.values()))[0].floor
        ax.axvline(floor, color=_GREY, linestyle="--", linewidth=1, label="Best constant answer")

    def draw_differences(ax: Axes) -> None:
        _intervals(ax, differences(final), "Points above LoRA, on test data")
        ax.axvline(0, color=colour("lora"), linewidth=1)

    def against(label: str, cost: Callable[[Record], float]) -> Callable[[Axes], None]:
        def draw(ax: Axes) -> None:
            for (name, runs), marker in zip(done.items(), "osD^v", strict=False):
                costs, shade = [cost(run) for run in runs], colour(name)
                ax.plot(costs, scores[name].values, ".", color=shade, alpha=0.5)
                middle = fmean(costs), fmean(scores[name].values)
                ax.plot(*middle, marker, color=shade, ms=8, alpha=0.85, label=title(name))
            ax.set(xlabel=label, ylabel=score)
            ax.update_datalim([(0, fmean(scores[name].values))])
            ax.xaxis.set_major_locator(MaxNLocator(5))

        return draw

    seeds = "A dot is one seed."
    yield "scores", "Scores", f"{seeds} A line spans the mean's 95% interval.", draw_scores
    if differences(final):
        caption = f"{seeds} A line that crosses zero shows no detectable difference."
        yield "differences", "Differences from LoRA", caption, draw_differences
    size = against("Saved file (kB)", lambda run: run.outcome.sizes["stored_bytes"] / 1000)
    yield "size", "Score against size", f"{seeds} The file includes the head, if any.", size
    time = against("Training time (seconds)", lambda run: run.outcome.train_seconds)
    yield (
        "time",
        "Score against time",
        f"{seeds} Times are rough: runs share a machine.",
        time,
    )

    tasks = "overall" in next(iter(done.values()))[0].outcome.curves
    if tasks:
        labels = {"xlabel": "Tasks learnt", "ylabel": score}
        yield (
            "sequence",
            "Through the sequence",
            "The score on all tasks so far, after each task.",
            lambda ax: plot_curves(done, "overall", ax=ax).set(**labels),
        )
    if trained := {name: runs for name, runs in done.items() if runs[0].spec.training.steps}:
        steps = next(iter(trained.values()))[0].spec.training.steps
        width = max(min(steps // 8, 50), 1)

        def smooth(run: Record) -> list[float | None]:
            losses = np.array(run.outcome.curves["loss"], dtype=float)
            return [losses[max(at - width + 1, 0) : at + 1].mean() for at in range(len(losses))]

        caption = f"Averaged over {width} steps. " * (width > 1) + "A faint line is one seed."
        caption += f" A new task starts every {steps} steps." * bool(tasks)
        yield "loss", "Training loss", caption, lambda ax: plot_curves(trained, smooth, ax=ax)
    if tuned := {name: t for name, t in tuned.items() if final[name]}:
        caption = "Each method's best rate, on validation data, was used for its final runs."

        def draw_tuning(ax: Axes) -> None:
            plot_tuning(tuned, ax=ax).set(ylabel=f"Validation {metric}")
            ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            ax.xaxis.set_major_formatter("{x:g}")
            ax.xaxis.set_minor_formatter("")

        yield "tuning", "Tuning", caption, draw_tuning


def _intervals(ax: Axes, rows: dict[str, tuple[Estimate, Span]], label: str) -> None:
    for row, (name, (estimate, span)) in enumerate(rows.items()):
        shade, mean = colour(name), fmean(estimate.values)
        below = row + np.linspace(0.12, 0.32, estimate.seeds)  # so that ties stay apart
        ax.plot(estimate.values, below, "o", color=shade, alpha=0.7, markersize=4)
        ax.plot(span, [row, row], color=shade, linewidth=2)
        ax.plot(mean, row, "|", color=shade, markersize=12, markeredgewidth=2)
    ax.set_yticks(range(len(rows)), list(map(title, rows)))
    ax.set(xlabel=label, ylim=(len(rows) - 0.4, -0.5))
    ax.grid(visible=False, axis="y")
