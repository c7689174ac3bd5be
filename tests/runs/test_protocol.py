"""Protocol 2: what a seed draws, what a record holds, and how rates are chosen."""

from collections import Counter

import numpy as np
import pytest
import torch

from adapterbook import report
from adapterbook.data import scoring
from adapterbook.data.cutting import identities
from adapterbook.data.loading import load
from adapterbook.errors import InputError
from adapterbook.runs import Lab, Record
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.record import Marks
from adapterbook.runs.training import train
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.tuning import tune
from toy_book import SETTINGS
from training_specs import make, weights

SUMS = "generated/sums/0+generated/sums/1+generated/sums/2"


def rows(tasks, split):
    return sorted(key for task in tasks for key in identities(getattr(task, split)))


def order(tasks):
    return [(task.name, task.labels) for task in tasks]


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("generated/texts", {"shots": 3, "max_eval": 20}),
        ("generated/texts", {"classes": 6, "tasks": 3, "shots": 3, "max_eval": 5}),
        ("generated/texts", {"classes": 6, "tasks": 3, "shots": 3, "eval_shots": 2}),
        ("generated/sums", {"tasks": 3, "max_train": 6, "max_eval": 5}),
        (SUMS, {"max_train": 6, "max_eval": 5}),
    ],
)
def test_a_seed_draws_training_rows_and_order_and_no_scored_row(name, cut):
    one, other = (load(name, test=True, draw=draw, **cut) for draw in (0, 1))
    assert rows(one, "train") != rows(other, "train")
    assert len(rows(one, "train")) == len(rows(load(name, **cut), "train"))
    for split in ("validation", "test"):
        assert rows(one, split) == rows(other, split)
        assert len(rows(one, split)) == len(rows(load(name, test=True, **cut), split))
    assert (order(one) != order(other)) == (len(one) > 1)
    assert set(one[-1].labels) == set(other[-1].labels)
    assert order(load(name, draw=0, first_tasks=1, **cut)) == order(one)[:1]
    assert order(load(name, draw=0, keep_order=True, **cut)) == order(load(name, **cut))


def test_a_floor_is_fitted_on_the_training_answers():
    assert scoring.floor("accuracy", [0, 0, 0, 1]) == 75
    assert scoring.floor("accuracy", [0, 0, 0, 1], train=[1, 1, 0]) == 25
    texts = [["yes"], ["yes"], ["yes"], ["no"]]
    for metric in ("exact_match", "rouge_l"):
        assert scoring.floor(metric, texts, train=[["no"], ["no"], ["yes"]]) == 25
    asked = [scoring.Question(answer, "set") for answer in "2223"]
    assert scoring.floor("number_accuracy", asked) == 75
    assert scoring.floor("number_accuracy", asked, train=asked[3:]) == 25


@pytest.mark.parametrize("metric", ["matthews", "pearson"])
def test_the_scores_of_rows_give_a_correlation_and_its_noise(metric):
    random = np.random.default_rng(0)
    gold = random.normal(size=(300, 200))
    guesses = gold + random.normal(size=gold.shape)
    if metric == "matthews":
        gold, guesses = (gold > 0).astype(int), (guesses > 0).astype(int)
    spread = 100 * np.std([np.corrcoef(*pair)[0, 1] for pair in zip(guesses, gold, strict=True)])
    each = scoring.each_score(metric, guesses[0].tolist(), gold[0].tolist())
    assert np.mean(each) == pytest.approx(scoring.score(metric, guesses[0], gold[0]))
    assert np.std(each) / np.sqrt(200) == pytest.approx(spread, rel=0.25)


def test_marks_are_compact_and_their_damage_is_found():
    scores = (100.0 * (np.random.default_rng(0).random(3000) < 0.7)).tolist()
    marks = Marks.of("rows", [scores])
    assert list(marks.scores) == scores
    assert len(marks.packed) < 1000
    with pytest.raises(InputError, match="damaged"):
        _ = marks.but(packed=marks.packed[:100]).scores


def mean(marks):
    return np.mean(
        [part.mean() for part in np.split(np.array(marks.scores), np.cumsum(marks.parts)[:-1])]
    )


@pytest.mark.parametrize(
    ("model", "method", "data"),
    [
        ("vit", "sd_lora", {"tasks": 2, "shots": 4}),
        ("vit", "ranpac", {"tasks": 2, "shots": 4}),
        ("roberta", "lora", {"name": "generated/pairs", "max_train": 40}),
        ("t5", "pfd", {"name": SUMS, "max_train": 8, "max_eval": 6}),
        ("llama", "lora", {"name": "generated/equations", "max_train": 8, "max_eval": 4}),
        ("ddpm", "lora", {"name": "generated/object"}),
    ],
)
def test_every_kind_of_task_records_a_loss_and_each_score(model, method, data, tmp_path):
    options = {"hidden": 50} if method == "ranpac" else {}
    outcome = train(make(model, method, options, data=data, protocol=2, steps=2), tmp_path)
    assert outcome.floor_from == "training rows"
    assert 0 < outcome.metrics["validation_loss"] < np.inf
    assert mean(outcome.marks) == pytest.approx(outcome.metrics["validation"], abs=0.1)
    assert sum(outcome.marks.parts) == outcome.data["rows"]["validation"]


def test_the_loss_and_the_marks_leave_the_adapter_alone(tmp_path):
    data = {"name": SUMS, "max_train": 8, "max_eval": 4, "first_tasks": 2}
    for split in ("validation", "test"):  # only the first measures a loss
        train(make("t5", "pfd", data=data, protocol=2, steps=2, split=split), tmp_path / split)
    torch.testing.assert_close(weights(tmp_path / "validation"), weights(tmp_path / "test"))


def test_seeds_that_draw_their_data_pair_row_by_row(tmp_path):
    def run(method, seed, **data):
        data = {"tasks": 2, "shots": 4, "max_eval": 15, **data}
        spec = make("vit", method, data=data, protocol=2, split="test", seed=seed, steps=2)
        return Record(spec=spec, outcome=train(spec, tmp_path / spec.key))

    means, lora = ([run(name, seed) for seed in (0, 1)] for name in ("class_means", "lora"))
    assert lora[0].outcome.data["split_hash"] != lora[1].outcome.data["split_hash"]
    plain, noisy = (report.paired(means, lora, test_noise=each) for each in (False, True))
    assert (noisy.effect, noisy.rows, plain.rows) == (plain.effect, 30, 0)
    with pytest.raises(InputError, match="split_hash"):
        report.paired([means[0], run("class_means", 1, shots=3)], lora)
    with pytest.raises(InputError, match="scored_rows"):
        report.table([means[0], run("class_means", 1, max_eval=10)])

    bench = Trained(lora[0].spec, tmp_path / lora[0].spec.key).open()
    assert Marks(**bench.marks()) == lora[0].outcome.marks
    (path := tmp_path / f"{lora[0].spec.key}.json").write_text(lora[0].text())
    assert Record.read(path) == lora[0]


def test_a_run_scores_the_training_majority_and_protocol_1_keeps_its_floor(tmp_path):
    spec = make("t5", "frozen", data={"max_train": 1, "max_eval": 8}, steps=0, protocol=2, seed=1)
    (task,) = tasks_of(spec)
    answers, (commonest,) = list(task.validation["answer"]), task.train["answer"]
    new, old = train(spec, tmp_path / "2"), train(spec.but(protocol=1), tmp_path / "1")
    best = max(Counter(answers).values())
    assert answers.count(commonest) < best
    assert new.metrics["floor_validation"] == 100 * answers.count(commonest) / len(answers)
    assert old.metrics["floor_validation"] == 100 * best / len(answers)
    assert (old.floor_from, old.marks, len(old.metrics)) == ("scored rows", None, 2)


@pytest.fixture
def lab(book, trained):
    (book / "notebooks" / "toy.yml").write_text(SETTINGS.replace("cpu:", "cpu:\n  protocol: 2"))
    return Lab("toy", workers=0)


def test_every_arm_is_steadied_and_pilots_keep_off_the_tests_seeds(lab):
    assert {(s.training.warmup, s.training.clip) for s in lab.specs().values()} == {(0.1, 1.0)}
    assert lab.spec("lora", training={"clip": 5}).training.clip == 5
    tuned = lab.tune(lab.specs("gated"))
    pilots, final = lab.pilot(tuned)["gated"], lab.final(tuned)["gated"]
    assert pilots[0] == tuned["gated"].best
    assert [(r.spec.seed, r.spec.split) for r in pilots] == [
        (1000, "validation"),
        (1001, "validation"),
    ]
    assert [r.spec.seed for r in final] == [0, 1, 2]
    with pytest.raises(InputError, match="is a pilot's"):
        lab.spec("gated", seed=1000, split="test")
    with pytest.raises(InputError, match="protocol: 2"):
        Lab("toy", scale="smoke").pilot(tuned)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"calm": 1e-2}, 1e-2),  # by the loss, although the score peaks higher
        ({"calm": 1e-2, "limit": 0.05}, 1e-3),
        ({"calm": 1e-2, "limit": 0.5}, 1e-2),
    ],
)
def test_tuning_follows_the_loss_and_keeps_a_step_from_divergence(lab, options, rate):
    spec = lab.spec("gated", options={"peak": 0.1, **options})
    assert lab.tune(spec, [1e-4, 1e-3, 1e-2, 1e-1, 1]).rate == rate


def test_tuning_keeps_a_step_from_a_collapse_or_says_that_it_cannot(lab):
    specs, grid = {"a": lab.spec("gated", options={"cliff": 0.05})}, {"a": [1e-3, 1e-2, 1e-1]}
    tuning = tune(lab.run, specs, grid, widen=1, by="validation_loss")["a"]
    assert (tuning.collapse, tuning.rate, len(tuning.trials)) == (0.1, 1e-3, 4)
    with pytest.raises(InputError, match=r"collapses at the rate 0\.1"):
        tune(lab.run, specs, {"a": [1e-2, 1e-1]}, widen=0, by="validation_loss")
    assert tune(lab.run, specs, {"a": [1e-2, 1e-1]}, widen=0, forgets=True)["a"].rate == 1e-2
