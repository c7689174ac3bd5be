import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
from myst_nb.core.variables import format_plain_text
from scipy import stats

from adapterbook import report
from adapterbook.errors import InputError
from adapterbook.report import Estimate
from adapterbook.report.claims import as_text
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


def test_plots_draw_the_records():
    ax = report.plot_seeds([*LORA, *SHAKY])
    assert list(ax.lines[0].get_xdata()) == [80, 81, 82]
    assert ax.lines[-1].get_xdata()[0] == 10
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["LoRA", "LIFT (1 diverged)"]
    curves = report.plot_curves([*LORA, *SHAKY])
    assert curves.lines[3].get_ydata()[0] == pytest.approx(81 / 40)
    heat = report.plot_heatmap([[90], [80, 85]], xlabel="Task", ylabel="After", label="Accuracy")
    assert [text.get_text() for text in heat.texts] == ["90", "80", "85"]
    assert math.isnan(heat.images[0].get_array().data[0, 1])
