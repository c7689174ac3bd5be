"""Heads of class means in a sequence, and baselines that adapt the top blocks alone."""

import pytest
import torch
import torch.nn.functional as F

from adapterbook.errors import InputError
from adapterbook.runs.training import kept, saved, score, train
from adapterbook.runs.training.learner import Learner
from incremental import OPTIONS
from training_specs import make, result, weights

DATA = {"tasks": 3, "classes": 6, "shots": 8, "eval_shots": 8}
TOP = {"layers_to_transform": [-1]}
ONE_BLOCK = {
    "dual_prompt": {"shared_blocks": 0},
    "pgp": {"shared_blocks": 0},
    "coda_prompt": {"blocks": 1},
    "hide_prompt": {"blocks": 1},
}


@pytest.fixture(autouse=True)
def nothing_kept():
    kept.clear()


def sequence(name, options=None, model="dinov2", **fields):
    return make(model, name, OPTIONS.get(name, {}) | (options or {}), data=DATA, **fields)


def opened(spec, folder):
    return saved.reopen(folder / "adapter"), saved.tasks_of(spec)


@pytest.mark.parametrize("name", ["frozen", "lora", "o_lora", "inf_lora", "moe_lora", "full"])
def test_an_arm_that_learns_nothing_is_class_means(name, tmp_path):
    spec, floor = sequence(name, head="anchored", lr=1e-12), sequence("class_means")
    found = []
    for each, folder in ((spec, tmp_path / "arm"), (floor, tmp_path / "floor")):
        train(each, folder)
        learner, tasks = opened(each, folder)
        found.append(F.normalize(learner.logits(learner.encode(tasks[0].validation))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["lora", "sd_lora", "o_lora"])
def test_rows_end_at_the_means_of_their_own_time_and_share_a_length(name, tmp_path):
    spec = sequence(name, head="anchored", lr=0.05)
    train(spec, tmp_path)
    learner, tasks = opened(spec, tmp_path)
    rows = learner.head.output.weight.detach()
    torch.testing.assert_close(rows.norm(dim=1), rows[0].norm().expand(6))

    def distance(task):
        features, labels = learner.head_inputs(learner.encode(task.train))
        means = torch.stack([features[labels == each].mean(dim=0) for each in labels.unique()])
        return (F.normalize(means) - F.normalize(rows[labels.unique()])).norm()

    assert distance(tasks[-1]) < 1e-5 < 1e-3 < distance(tasks[0])


@pytest.mark.parametrize("name", ["aper", "ranpac", "ease"])
def test_a_cosine_head_that_starts_at_class_means_has_little_to_learn(name, tmp_path):
    specs = (sequence(name, {"scale": 50, "from_means": each}, steps=1) for each in (False, True))
    random, means = (train(spec, tmp_path / spec.key).curves["loss"] for spec in specs)
    assert max(means) < 0.5 < max(random)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["sd_lora", "pfd", "task_arithmetic", "hide_prompt"])
def test_an_anchored_run_resumes_exactly(name, tmp_path, monkeypatch):
    spec = sequence(name, head="anchored")
    whole, real = train(spec, tmp_path / "whole"), saved.Checkpoints.save

    def save_and_die(self, history, optimizer):
        real(self, history, optimizer)
        if history.task and history.step == 2:
            raise Killed

    monkeypatch.setattr(saved, "INTERVAL", 0.0)
    monkeypatch.setattr(saved.Checkpoints, "save", save_and_die)
    with pytest.raises(Killed):
        train(spec, tmp_path / "cut")
    monkeypatch.undo()
    assert result(train(spec, tmp_path / "cut")) == result(whole)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_run_can_take_the_head_that_the_library_gives(steps, tmp_path):
    spec = sequence("sd_lora", {"head": "means"} | TOP, steps=steps)
    outcome = train(spec, tmp_path)
    assert outcome.metrics["validation"] > 80
    assert score(tmp_path / "adapter") == outcome.metrics["validation"]
    (counts,) = (value for name, value in weights(tmp_path).items() if name.endswith(".counts"))
    assert counts.tolist() == [8] * 6


@pytest.mark.parametrize(
    ("name", "model"), [*((name, "dinov2") for name in OPTIONS), ("inf_lora", "vit")]
)
def test_a_baseline_is_the_same_whether_or_not_its_stem_is_kept(name, model, tmp_path, monkeypatch):
    spec = sequence(name, TOP | ONE_BLOCK.get(name, {}), model, optimizer="sgd")
    calls, real = [], Learner.lowered
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "lowered", lambda *a: calls.append(real(*a)) or calls[-1])
        once = train(spec, tmp_path / "once")
    assert all("lower" in examples.rows[0] for examples in calls)
    assert calls
    monkeypatch.setattr(Learner, "lowered", lambda self, examples: examples)
    plain = train(spec, tmp_path / "plain")
    assert once.curves["loss"] == pytest.approx(plain.curves["loss"], rel=1e-3, abs=1e-5)
    assert once.curves["scores"] == plain.curves["scores"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (sequence("ranpac", head="anchored"), "its own head"),
        (sequence("sd_lora", {"head": "means"}, head="anchored"), "Leave one out"),
        (sequence("o_lora", {"layers_to_transform": [0]}), "adapts the top blocks"),
        (sequence("coda_prompt", TOP), "only 1 are adapted"),
    ],
)
def test_what_cannot_be_combined(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(spec, tmp_path)


@pytest.mark.parametrize("name", ["sd_lora", "pfd"])
def test_a_fixed_head_that_could_grow_has_the_rows_of_one_that_cannot(name, tmp_path):
    rows = []
    for method in ("lora", name):
        train(spec := make("dinov2", method, head="fixed", steps=1), tmp_path / spec.key)
        rows.append(saved.reopen(tmp_path / spec.key / "adapter").head.output.weight)
    torch.testing.assert_close(*rows)
