import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from myst_nb.core.variables import format_plain_text
from scipy import stats

from adapterbook import report
from adapterbook.book.verdicts import as_text
from adapterbook.errors import InputError
from adapterbook.report import Estimate
from adapterbook.report.describe import describe
from adapterbook.runs import Tuning
from adapterbook.runs.registry import METHODS
from toy_book import record

LORA = [record(seed) for seed in range(3)]
SHAKY = [record(0, "lift"), record(1, "lift", limit=0), record(2, "lift")]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_summary_shows_every_seed_the_floor_and_the_sizes():
    rows = report.summary([*LORA, *SHAKY])
    assert list(rows.loc["LoRA"]) == ["81.0", "80.0, 81.0, 82.0", "10.0", "0.01", "1,234", "5.7"]
    assert list(rows.loc["LIFT"])[:2] == ["-", "80.0, diverged, 82.0"]
    assert list(report.table(SHAKY)["status"]) == ["finished", "diverged", "finished"]


@pytest.mark.parametrize(
    "show",
    [report.table, report.summary, report.plot_seeds, report.plot_curves, report.plot_tuning],
)
def test_mixed_protocols_are_refused_unless_named(show):
    mixed = {"a": LORA, "b": [record(split_seed=1)]}
    with pytest.raises(InputError, match="split_hash: split-0 and split-1"):
        show(mixed)
    show(mixed, vary=["split_hash"])
    for change in ({"device": "cuda"}, {"split": "test"}, {"model": "other"}):
        with pytest.raises(InputError, match=next(iter(change))):
            show({"a": LORA, "b": [LORA[0].but(spec=LORA[0].spec.but(**change))]})


def test_differences_are_paired_by_seed_and_match_scipy():
    better = [record(seed, gain=gain) for seed, gain in ((2, 1), (0, 4), (1, 2))]
    found = report.paired(better, LORA)
    expected = stats.ttest_rel([84, 83.2, 83.2], [80, 81, 82]).confidence_interval()
    assert found.values == pytest.approx([4, 2.2, 1.2])
    assert found.interval == pytest.approx(tuple(expected))
    assert str(found) == "+2.5 (95% interval -1.1 to +6.0, 3 seeds)"
    assert str(report.Estimate([1.39, 1.40, 1.41])).startswith("+1.40 (95% interval +1.38 to +1.42")
    assert str(report.Estimate([1.4, 1.4])).startswith("+1.4 (95% interval +1.4 to +1.4,")
    with pytest.raises(InputError, match="seeds are"):
        report.paired(better[:2], LORA)


def test_a_diverged_seed_is_not_dropped():
    found = report.paired(SHAKY, LORA)
    assert (found.effect, found.seeds, found.diverged) == (None, 3, 1)
    assert report.verdict(found, ">") == "inconclusive"


@pytest.mark.parametrize("seeds", [2, 4, 10])
def test_the_detectable_effect_is_found_four_times_in_five(seeds):
    estimate = Estimate(np.arange(seeds))
    spread = np.std(estimate.values, ddof=1)
    draws = np.random.default_rng(0).normal(estimate.detectable, spread, (20_000, seeds))
    found = stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05
    assert found.mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("values", "expect", "bound", "expected"),
    [
        ([1.9, 2, 2.1], ">", 0, "supported"),
        ([1.9, 2, 2.1], "<", 0, "contradicted"),
        ([1.9, 2, 2.1], ">", 3, "contradicted"),
        ([1.9, 2, 2.1], "within", 3, "supported"),
        ([1.9, 2, 2.1], "within", 2, "inconclusive"),
        ([-1.9, -2, -2.1], "within", 1, "contradicted"),
        ([-3, 0, 3], "within", 1, "inconclusive"),
        ([0, 2, 4], ">", 0, "inconclusive"),
        ([0, 0, 0], ">", 0, "inconclusive"),
        ([0.1 + 0.2 - 0.3] * 3, ">", 0, "inconclusive"),
        ([5], ">", 0, "inconclusive"),
        ([5, 6], None, 0, "descriptive"),
    ],
)
def test_verdicts(values, expect, bound, expected):
    assert report.verdict(Estimate(values), expect, bound) == expected


def test_the_list_of_claims_prints_an_effect_at_the_size_of_its_interval():
    row = {"id": "a", "verdict": "inconclusive", "seeds": 4, "notebook": "b"}
    text = as_text([row | {"effect": 1.8e-15, "interval": [-3.63, 3.63]}])
    assert text.splitlines()[1].split()[2:6] == ["+0.0", "-3.6", "to", "+3.6"]


@pytest.mark.parametrize(
    ("value", "form", "printed"),
    [("262,144", "", "262,144"), ("+0.50", "", "+0.50"), (np.float64(0.984), ".0%", "98%")],
)
def test_the_book_prints_a_glued_value_as_it_was_given(monkeypatch, value, form, printed):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: shown.extend(data.values()))
    report.glue("key", value)
    assert format_plain_text(shown[0], form) == printed


def test_a_claim_has_no_verdict_at_smoke_scale_and_must_follow_its_test(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **rest: shown.append((data, rest)))
    report.claim("coto.merging", Estimate([2, 2.1]), ">", scale="smoke")
    assert "supported" not in str(shown).lower()
    report.claim("coto.merging", Estimate([0, 2, 4]), ">", scale="cpu")
    assert "would detect an effect of 6.5" in shown[2][0]["text/markdown"]
    with pytest.raises(InputError, match=r"Did you mean 'coto\.merging'"):
        report.claim("coto.mergin", scale="cpu")
    with pytest.raises(InputError, match="needs an estimate"):
        report.claim("coto.merging", Estimate([1, 2]), scale="cpu")


def test_each_method_keeps_a_colour_of_its_own():
    assert len({report.colour(name) for name in METHODS}) == len(METHODS)
    assert all(method.title for method in METHODS.values())
    assert report.colour("SD-LoRA") == report.colour("rank 1", "sd_lora")


def ended(run, status):
    return run.but(outcome=run.outcome.but(status=status, metrics={}, curves={}, probes={}))


def studied(run, **probes):
    return run.but(outcome=run.outcome.but(probes=probes))


def legend(ax):
    return ax.get_legend_handles_labels()[1]


def full_lines(ax):
    drawn = (line for line in ax.lines if line.get_alpha() is None and line.get_marker() != "x")
    return [list(line.get_ydata()) for line in drawn if len(line.get_ydata())]


STUDY = {
    "lora": [studied(run, low=run.spec.seed, path={"loss": [3, 2]}, at=[0, 5]) for run in LORA],
    "lift": [studied(SHAKY[0], low=9, path={"loss": [5, 4]}, at=[0, 5]), ended(SHAKY[1], "failed")],
}


def test_plots_draw_the_records():
    ax = report.plot_seeds([*LORA, *SHAKY])
    points, bar = ax.collections
    assert list(points.get_offsets()[:, 0]) == [80, 81, 82, 80, 82]
    assert len(set(points.get_offsets()[:, 1])) == 5
    assert bar.get_segments()[0][0, 0] == 81
    assert ax.lines[-1].get_xdata()[0] == 10
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["LoRA", "LIFT (1 diverged)"]
    again = report.plot_seeds([*LORA, *SHAKY]).collections[0]
    assert (again.get_offsets() == points.get_offsets()).all()

    curves = report.plot_curves([*LORA, *SHAKY])
    (mean,) = full_lines(curves)
    assert mean[0] == pytest.approx(81 / 40)
    assert legend(curves) == ["LoRA", "LIFT (1 diverged)"]
    with pytest.raises(InputError, match="Did you mean 'loss'"):
        report.plot_curves(LORA, "los")

    heat = report.plot_heatmap([[90], [80, 85]], xlabel="Task", ylabel="After", label="Accuracy")
    assert [text.get_text() for text in heat.texts] == ["90", "80", "85"]
    assert heat.collections[0].get_array().mask[0, 1]


def test_tuning_is_drawn_by_what_chose_the_rate():
    trials = [record(lr=rate) for rate in (0.001, 0.01, 0.1)]
    trials = [
        run.but(outcome=run.outcome.but(metrics=run.outcome.metrics | {"answer_loss": loss}))
        for run, loss in zip(trials, (3, 2, 4), strict=True)
    ]
    ax = report.plot_tuning({"lora": Tuning(trials[0].spec, tuple(trials), "answer_loss")})
    assert (full_lines(ax), ax.get_ylabel()) == ([[3, 2, 4]], "Validation answer loss")
    ax = report.plot_tuning([trials[0], ended(trials[1], "diverged"), trials[2]])
    assert full_lines(ax) == [[trials[0].score], [trials[2].score]]
    assert [list(line.get_xdata()) for line in ax.lines if line.get_marker() == "x"] == [[0.01]]


def test_measures_become_columns_or_rows():
    wide = report.table(STUDY, end=("path", "loss", -1), twice=lambda run: 2 * run.score)
    assert wide["end"].tolist()[:4] == [2, 2, 2, 4]
    assert wide.iloc[-1][["end", "twice"]].isna().all()
    curves = report.curves(STUDY, ("path", "loss"), x="at")
    assert curves[["x", "value"]].to_numpy()[:2].tolist() == [[0, 3], [5, 2]]
    assert curves["status"].iloc[-1] == "failed"
    assert report.curves(LORA[:1], lambda run: {7: 1.5})[["x", "value"]].iloc[0].tolist() == [
        7,
        1.5,
    ]


def test_means_keep_the_order_and_count_what_did_not_finish():
    frame = report.results(STUDY, ["score", "low"])
    theirs = pd.DataFrame({"label": ["lora"], "measure": "published", "value": 7})
    shown = report.means(pd.concat([frame, theirs]), columns="measure")
    assert (list(shown.index), list(shown)) == (["LoRA", "LIFT"], ["score", "low", "published"])
    assert shown.to_numpy().tolist() == [["81.0", "1.0", "7.0"], ["1 failed", "1 failed", "-"]]
    both = report.stack({("b", 1): frame, ("a", 2): frame}, ["task", "rank"])
    shown = report.means(both, ["value", "seed"], index=["task", "label"], form={"value": ".2f"})
    assert list(shown.loc["a", "LoRA"]) == ["41.00", "1.0"]
    assert report.means(both, index=["task", "label"], columns="measure").index[0] == ("b", "LoRA")


def test_differences_from_the_first_label_pair_seeds_and_places():
    rows = [("a", 0, 1, 1), ("a", 0, 2, 2), ("a", 1, 1, 4), ("b", 1, 1, 9), ("b", 0, 2, 5)]
    frame = pd.DataFrame([*rows, ("b", 2, 1, 7)], [3] * 6, ["label", "seed", "x", "value"])
    assert list(report.less_first(frame)) == pytest.approx([0, 0, 0, 5, 3, np.nan], nan_ok=True)


def test_a_gap_takes_the_shared_seeds_and_averages_within_each():
    def task(gain):
        return report.results({"a": [record(seed, gain=gain) for seed in (1, 0)], "b": LORA})

    frame = report.stack({"one": task(2), "two": task(4)}, "task")
    assert report.gap(frame, "a", "b").values == pytest.approx([3, 3.3])
    with pytest.raises(InputError, match="equally many rows"):
        report.gap(frame.iloc[1:], "a", "b")
    with pytest.raises(InputError, match="label"):
        report.gap(frame, "a", "c")
    assert "1 of 2 seeds failed" in str(report.gap(report.results(STUDY), "lift", "lora"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("status", ["failed", "untrained"])
def test_runs_without_results_are_called_by_their_own_word(status):
    runs = {"lora": [ended(run, status) for run in LORA]}
    name = f"LoRA (3 {status})"
    assert report.summary(runs).loc["LoRA", "each seed"] == ", ".join([status] * 3)
    assert status in str(report.paired(runs["lora"], LORA, "score"))
    assert report.plot_seeds(runs).get_yticklabels()[0].get_text() == name
    frame = report.results(runs, ["low", "high"])
    for ax in (
        report.plot_curves(runs),
        report.plot_tuning(runs),
        report.dots(frame, "measure", "value"),
        report.lines(frame, "lr", col="measure", xscale="log"),
    ):
        assert legend(ax) == [name]
        ax.figure.draw_without_rendering()
    matrices = {"lora": report.found(runs["lora"][0], "scores")}
    ax = report.heatmaps(matrices, xlabel="", ylabel="", label="Score", limits=(0, 100))
    assert ax.texts[0].get_text() == "No values"


def test_importing_it_loads_nothing_heavy():
    heavy = {"torch", "seaborn", "matplotlib", "scipy"}
    code = f"import sys, adapterbook.report; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_a_figure_is_described_by_its_kind_panels_axes_and_legend():
    frame = pd.DataFrame({"label": ["lora", "lift"] * 2, "x": [1, 10] * 2, "set": list("AABB")})
    frame["value"] = 1.0
    assert describe(report.dots(frame, xlabel="Accuracy").figure) == (
        "Dot plot. Horizontal axis: Accuracy. Vertical axis: LoRA; LIFT."
    )
    panels = report.lines(frame, col="set", xscale="log", xlabel=r"$\eta$", ylabel="Loss")
    assert describe(panels.figure) == (
        "Line plot in 2 panels. Panels: A; B. Horizontal axis: eta. Vertical axis: Loss. "
        "Legend: LoRA; LIFT."
    )
    matrix = report.plot_heatmap([[1, 2]], xlabel="Task", ylabel="After", label="Score")
    assert describe(matrix.figure) == (
        "Heat map. Horizontal axis: Task. Vertical axis: After. Colour: Score."
    )
