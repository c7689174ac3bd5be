"""Every benchmark runs, with its check that both sides agree. Nothing here is about speed."""

import pytest

from adapterbook.errors import InputError
from adapterbook.notebooks import costs
from benchmarks.__main__ import BENCHMARKS
from benchmarks.harness import Bench, agree, disturb, lora
from toy_book import CHECKOUT


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_runs_on_tiny_models(name):
    measurements = list(BENCHMARKS[name](Bench(smoke=True)))
    assert measurements
    assert all(samples for found in measurements for samples in found.samples.values())


def test_models_that_differ_do_not_pass_as_equal():
    bench = Bench(smoke=True)
    base = bench.model("smollm")
    with pytest.raises(AssertionError):
        agree(bench.batch(base, 2), base, disturb(disturb(lora(bench.model("smollm"), 8))))


def test_arms_take_turns_and_warm_up_untimed():
    calls = []
    samples = Bench().race({name: lambda name=name: calls.append(name) for name in "ab"}, 2)
    assert "".join(calls) == "ba" + "ab" + "ba"
    assert [len(seconds) for seconds in samples.values()] == [2, 2]


def test_own_measurements_come_before_the_books_and_damage_is_named(tmp_path, monkeypatch):
    own, book = tmp_path / "own", tmp_path / "book"
    monkeypatch.setattr(costs, "folders", lambda: (own, book))
    for folder, slow in ((book, [9, 4, 1]), (own, [9, 6, 1])):
        found = costs.Measurement(name="step", setting="", samples={"slow": slow, "fast": [2]})
        costs.Benchmark.of("x", [found]).write(folder)
        assert costs.Benchmark.read("x")["step"].ratio("slow", "fast") == slow[1] / 2
    (own / "x.json").write_text("{")
    with pytest.raises(InputError, match=r"x\.json is damaged"):
        costs.Benchmark.read("x")


def test_the_guide_shows_the_recorded_accuracies_on_new_classes():
    def recorded(name):
        path = costs.folders()[1] / f"classes_{name}.json"
        samples = costs.Benchmark.model_validate_json(path.read_bytes())["accuracy"].samples
        return {arm: f"{value:.1f}" for arm, (value,) in samples.items()}

    guide = (CHECKOUT / "book" / "your-model.md").read_text(encoding="utf-8")
    for method in ("sd_lora", "pfd"):
        cells = (", ".join(recorded(f"{kind}_{method}").values()) for kind in ("text", "images"))
        assert f"| {' | '.join(cells)} |" in guide
    for arm in ("first token, cosine", "mean of tokens, cosine", "head's input, whitened"):
        assert f"| {recorded('text_frozen')[arm]} | {recorded('images_frozen')[arm]} |" in guide
