"""Gates, verdicts and Holm's correction. The statistics are checked by simulation."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from adapterbook import cli, report
from adapterbook.book import stored, verdicts
from adapterbook.errors import InputError
from adapterbook.report import Estimate
from adapterbook.report.claims import questions, rule
from adapterbook.report.intervals import holm, jackknife, p_value, row_noise
from adapterbook.runs import Lab, Record, Study
from adapterbook.runs.record import Marks
from fake_training.fake_train import outcome_of
from toy_book import CELLS, CHECKOUT, SETTINGS, spec, write_notebook

TRIALS = 2000  # which give a share near 95% a standard error of half a point


def covers(estimate):
    low, high = estimate.interval
    return low <= 0 <= high


@pytest.mark.parametrize("seeds", [3, 8])
def test_an_interval_over_seeds_covers_zero_on_null_data(seeds):
    draws = np.random.default_rng(0).normal(size=(TRIALS, seeds))
    assert np.mean([covers(Estimate(each)) for each in draws]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("seeds", "parts", "by_row"), [(4, [200], 1.5), (8, [50, 150], 1.5), (6, [200], 0.0)]
)
def test_an_interval_with_the_test_rows_noise_covers_zero_on_null_data(seeds, parts, by_row):
    """Two arms are equally good, but each finds its own rows hard, and each run has its luck."""
    random, rows = np.random.default_rng(0), sum(parts)
    weights = np.repeat([1 / size / len(parts) for size in parts], parts)
    plain, noisy = [], []
    for _ in range(TRIALS):
        skill = random.normal(0, by_row, (2, 1, rows)) + random.normal(0, 0.1, (2, seeds, 1))
        right = 100.0 * (skill + random.normal(size=(2, seeds, rows)) > 0)
        differences = right[0] - right[1]
        plain.append(covers(Estimate(differences @ weights)))
        noise = row_noise(differences, parts)
        noisy.append(covers(Estimate(differences @ weights, noise=noise, rows=rows)))
    assert np.mean(noisy) == pytest.approx(0.95, abs=0.015)
    assert (np.mean(plain) < 0.85) == bool(by_row)


@pytest.mark.parametrize(("seeds", "by_pair"), [(4, 0.0), (6, 0.5), (6, 2.0)])
def test_an_interval_over_all_pairs_of_seeds_covers_zero_on_null_data(seeds, by_pair):
    """A pair's score has each seed's luck, and some of its own, which widens the interval."""
    random, pairs = np.random.default_rng(0), np.array([*combinations(range(seeds), 2)])
    draws = random.normal(size=(TRIALS, seeds))[:, pairs].mean(axis=2)
    draws += random.normal(0, by_pair, draws.shape)
    assert 0.935 < np.mean([covers(Estimate(jackknife(each, seeds))) for each in draws]) < 0.99
    assert np.mean([covers(Estimate(each)) for each in draws]) < 0.92


def test_holm_holds_the_chance_of_any_false_verdict_to_one_in_twenty():
    draws = np.random.default_rng(0).normal(size=(TRIALS, 10, 6))
    draws[:, :3] += 5  # three claims of the ten are true
    raw = stats.ttest_1samp(draws, 0, axis=2).pvalue
    survive = np.array([holm(each) for each in raw]) < 0.05
    assert survive[:, 3:].any(axis=1).mean() == pytest.approx(0.05, abs=0.012)
    assert (raw[:, 3:] < 0.05).any(axis=1).mean() > 0.25
    assert survive[:, :3].mean() > 0.95
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(("expect", "bound"), [(">", 0), ("<", 1), ("within", 1)])
def test_a_p_value_is_small_just_where_the_verdict_is_decisive(expect, bound):
    random = np.random.default_rng(0)
    for values in random.normal(random.uniform(-2, 2, (200, 1)), 0.5, (200, 4)):
        found = Estimate(values)
        p = p_value(found.effect, found.error, found.freedom, expect, bound)
        assert (p < 0.05) == (report.verdict(found, expect, bound) != "inconclusive")


@pytest.mark.parametrize(
    ("values", "expect", "expected"),
    [
        ([-0.2, 0, 0.2], ">", "not reproduced"),
        ([-2, -1, 0], ">", "not reproduced"),
        ([-2, -1, 0], "<", "inconclusive"),
        ([0.9, 1, 1.1], ">", "supported"),
        ([0.9, 1, 1.1], "<", "contradicted"),
    ],
)
def test_a_margin_tells_a_null_from_too_few_seeds(values, expect, expected):
    assert report.verdict(Estimate(values), expect, margin=2) == expected


def runs(seeds=(0, 1, 2), split="test", protocol=2, **options):
    specs = [spec(seed, **options).but(protocol=protocol, split=split) for seed in seeds]
    return [Record(spec=each, outcome=outcome_of(each)) for each in specs]


def pilots(**options):
    return runs((1000, 1001), "validation", **options)


def test_studies_of_all_pairs_count_their_seeds():
    def fused(own, seeds=(0, 1, 2, 3)):
        listed = report.pairs({"": runs(seeds)})[""]
        studies = []
        for one, other in zip(listed[::2], listed[1::2], strict=True):
            mean = (own[one.spec.seed] + own[other.spec.seed]) / 2
            marks = Marks.of("rows", [[mean + own[4], mean - own[4]]]).model_dump(mode="json")
            study = Study(name="merging", others=(other.spec,))
            outcome = one.outcome.but(probes={"fused": mean, "marks": marks})
            studies.append(Record(spec=one.spec.but(study=study), outcome=outcome))
        return studies

    ours, theirs = fused([3, 1, 4, 8, 2]), fused([1, 1, 1, 1, 0])
    gap = report.paired(ours[::-1], theirs, "fused", test_noise="marks")
    assert gap.values == pytest.approx([2, 0, 3, 7])  # a mean over pairs is one over seeds
    assert gap.noise == pytest.approx(np.var([2, -2], ddof=1) / 2)
    for wrong in ((ours[1:], theirs[1:]), (ours, fused([1] * 5, (0, 1, 2, 4)))):
        with pytest.raises(InputError, match="one run a seed"):
            report.paired(*wrong, "fused")


def table(notebook):
    return {row["id"]: row for row in verdicts.read({Path("a.ipynb"): notebook})}


def test_a_gate_shows_its_numbers_and_a_failed_one_puts_a_claim_out_of_reach(shown):
    passed = report.gate("LoRA learns", pilots(), above=50, scale="cpu")
    failed = report.gate("Rank matters", pilots(gain=1), less=pilots(), above=1.5, scale="cpu")
    assert (
        passed.text
        == "Gate passed: LoRA learns. The mean must lie above 50, and is 80.5 (pilots: 80, 81)."
    )
    assert (passed.failed, failed.failed) == (False, True)
    assert report.gate("It finishes", pilots(limit=0), below=90, scale="cpu").failed
    assert not report.gate("LoRA learns", pilots(), above=99, scale="smoke").failed
    report.claim("coto.merging", None, ">", scale="cpu", gates=[passed, failed])
    row = table(shown)["coto.merging"]
    assert (row["verdict"], row["reason"]) == ("out of reach", failed.text)
    for wrong in (runs(), runs(split="validation"), runs((1000,), "validation", protocol=1)):
        with pytest.raises(InputError, match="pilot seeds"):
            report.gate("LoRA learns", wrong, above=50, scale="cpu")


def test_a_gate_averages_data_sets_within_each_seed():
    def elsewhere(records):
        return [r.but(spec=r.spec.but(data=r.spec.data.but(name="digits"))) for r in records]

    ours, theirs = pilots(gain=1) + elsewhere(pilots(gain=4)), pilots() + elsewhere(pilots())
    gate = report.gate("Rank matters", ours, less=theirs, above=1.5, scale="cpu")
    assert gate.text.endswith("is 2.625 (pilots: 2.5, 2.75).")


def test_only_protocol_2_gives_not_reproduced_and_only_by_a_fixed_test(shown):
    gates = [report.gate("LoRA learns", pilots(), above=50, scale="cpu")]
    new, old = (report.paired(runs(protocol=each), runs(protocol=each)) for each in (2, 1))
    report.claim("coto.merging", new, ">", scale="cpu", gates=gates)
    report.claim("coto.pruning", old, ">", scale="cpu")
    found = table(shown)
    assert (found["coto.merging"]["verdict"], found["coto.merging"]["holm"]) == (
        "not reproduced",
        True,
    )
    assert found["coto.pruning"]["verdict"] == "inconclusive"
    for estimate, given in ((new, []), (old, gates)):
        with pytest.raises(InputError, match="both gates and runs"):
            report.claim("coto.merging", estimate, ">", scale="cpu", gates=given)
    no_margin = "sd-lora.principal-components"
    for name, expect in (("coto.merging", "<"), (no_margin, ">")):
        with pytest.raises(InputError, match="Fix the test"):
            report.claim(name, new, expect, scale="cpu", gates=gates)


@pytest.mark.parametrize(
    ("name", "expect", "middle", "short"),
    [
        ("coto.merging", ">", 1, True),
        ("coto.merging", ">", 5.6, False),
        ("sd-lora.forgetting", "<", -0.5, True),
        ("sd-lora.forgetting", "<", -2, False),
    ],
)
def test_a_supported_effect_says_if_it_is_under_its_margin(shown, name, expect, middle, short):
    gates = [report.gate("LoRA learns", pilots(), above=50, scale="cpu")]
    found = Estimate([middle - 0.1, middle, middle + 0.1])
    report.claim(name, found, expect, scale="cpu", gates=gates)
    row = table(shown)[name]
    assert (row["verdict"], "short of the margin" in (row["reason"] or "")) == ("supported", short)


def test_an_arm_under_its_floor_gives_no_verdict(shown):
    gates = [report.gate("LoRA learns", pilots(), above=50, scale="cpu")]
    frame = report.results({"ours": runs(), "broken": runs(gain=-70), "weak": runs(gain=-9)})
    for name, rival in (("coto.merging", "broken"), ("coto.pruning", "weak")):
        gap = report.gap(frame, "ours", rival)
        report.claim(name, gap, ">", scale="cpu", gates=gates, frozen=runs(gain=-5))
    report.claim("coto.multi-task", gap, ">", scale="cpu", gates=gates, frozen=runs(gain=-20))
    found = table(shown)
    assert (
        found["coto.merging"]["reason"]
        == "The weaker side scores 4.0, under the 10.0 of the majority answer."
    )
    assert "75.5 of the frozen model" in found["coto.pruning"]["reason"]
    assert (found["coto.pruning"]["verdict"], found["coto.pruning"]["effect"]) == (
        "withdrawn",
        None,
    )
    assert found["coto.multi-task"]["verdict"] == "supported"


@pytest.mark.parametrize("values", [(1, 2), (1, 2, 4), (1, 2, 4, 3, 0, 2), (1, 1)])
def test_the_test_rows_noise_never_narrows_an_interval(values):
    widths = [
        np.ptp(Estimate(values, noise=noise, rows=500).interval)
        for noise in (0, *np.geomspace(1e-3, 100, 30))
    ]
    assert min(widths) == pytest.approx(widths[0])
    assert widths[-1] == pytest.approx(2 * 1.965 * 10, rel=0.01)


def test_the_test_rows_noise_comes_from_the_marks_of_runs_or_studies():
    def marked(scores):
        marks = Marks.of("rows", [scores])
        found = {"marks": marks, "probes": {"each": marks.model_dump(mode="json")}}
        return [run.but(outcome=run.outcome.but(**found)) for run in runs()]

    ours, theirs = marked([100, 100, 0, 0]), marked([0, 100, 100, 0])
    gap = report.paired(ours, theirs, test_noise=True)
    assert gap.interval == pytest.approx(
        stats.ttest_1samp([100, 0, -100, 0], 0).confidence_interval()
    )
    assert report.paired(ours, theirs, "score", test_noise="each") == gap
    both = report.average([gap, gap])
    assert (both.noise, both.rows) == (gap.noise / 2, 8)
    assert report.average([gap, gap], same_rows=True).interval == pytest.approx(gap.interval)
    with pytest.raises(InputError, match="no score for each example"):
        report.paired(runs(), runs(), test_noise=True)


def test_holm_runs_within_a_paper_and_reads_marks_without_a_p_value(shown):
    barely, clearly, hardly = ([mean - 1, mean, mean + 1] for mean in (3, 30, 0))
    tests = {"coto.merging": barely, "coto.pruning": clearly, "coto.variants": hardly}
    for name, values in (tests | {"lift.arithmetic": barely}).items():
        report.claim(name, Estimate(values), ">", scale="cpu")
    report.claim("pfd.privacy", Estimate([0.01, 0.011, 0.012]), "within", 0.05, scale="cpu")
    report.set_aside("lift.loss", "withdrawn", "Nothing learnt.", Estimate(hardly), scale="cpu")
    new = table(shown)
    assert [new[name]["holm"] for name in (*tests, "lift.arithmetic")] == [False, True, None, True]
    text = verdicts.as_text(list(new.values()))
    assert all(part in text for part in ("fails", "lift.loss: Nothing learnt.", "1 withdrawn"))
    tables = verdicts.substitutions(list(new.values()), {})
    assert "fails Holm's correction" in tables["coto_table"]
    assert "Nothing learnt." in tables["lift_table"]
    for mark in stored.marks(shown, "claim"):
        mark.pop("p", None)
    for name, old in table(shown).items():
        assert (old["p"], old["holm"]) == (pytest.approx(new[name]["p"]), new[name]["holm"])


def test_every_claim_with_a_direction_has_its_rule():
    for row in questions().values():
        assert (rule(row)[0] is None) == (row["primary_test"] == "descriptive")
    with pytest.raises(InputError, match="positive one as its margin"):
        rule({"primary_test": "a > b", "margin": "large"})


@pytest.mark.usefixtures("trained")
def test_a_failed_gate_is_published_with_its_records_and_opens_no_test(book, capfd):
    (book / "notebooks" / "toy.yml").write_text(SETTINGS.replace("cpu:", "cpu:\n  protocol: 2"))
    cells = [
        "tuned = lab.tune(lab.specs('gated'))\n"
        "gate = report.gate('It learns', lab.pilot(tuned)['gated'], above=99, scale=lab.scale)",
        "report.claim('coto.merging', None, '>', scale=lab.scale, gates=[gate])",
    ]
    write_notebook(book / "notebooks" / "toy.ipynb", [*CELLS[:2], *cells])
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", "--publish", "--workers", "0"])
    (gate,) = stored.marks(stored.read(book / "notebooks" / "toy.ipynb"), "gate")
    published = [Record.read(path).spec for path in book.glob("book/results/*.json")]
    assert set(gate["records"]) < {each.key for each in published}
    assert {each.split for each in published} == {"validation"}
    assert "1 out of reach" in verdicts.as_text(verdicts.collect())


def test_the_guides_experiment_runs_on_a_tiny_model(book, shown):
    (book / "notebooks" / "toy.yml").write_text(
        "common:\n  protocol: 2\n  model: tiny/dinov2\n"
        "  data: {name: generated/images, shots: 4, max_eval: 30}\n"
        "  training: {steps: 8, lr: 1e-2, batch_size: 8}\n  rates: [2e-2]\n"
        "  methods: {frozen: {training: {steps: 0}}}\nsmoke:\ncpu: {seeds: 2}\npaper:\n"
    )
    guide = (CHECKOUT / "book" / "reading.md").read_text(encoding="utf-8")
    names = {"lab": Lab("toy", workers=0), "report": report}
    exec(guide.partition("```python\n")[2].partition("```")[0], names)
    assert (names["gap"].seeds, names["gap"].rows) == (2, 30)
    assert [gate["state"] for gate in stored.marks(shown, "gate")] == ["passed"]
    assert len(stored.marks(shown, "claim")) == 1
