"""What a run reports, for each method and kind of task."""

import io
import re
import warnings

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModel

from adapterbook.data.loading import load
from adapterbook.data.task import Task, save_tasks
from adapterbook.errors import InputError
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.registry import METHODS, Registration
from adapterbook.runs.training import adapting, models, predict, score, time_run, train
from adapterbook.runs.training.learner import Learner
from training_specs import make, result, weights

ON_IMAGES = [name for name in METHODS if not METHODS[name].baseline and name != "sapt"]


@pytest.mark.parametrize("method", ON_IMAGES)
def test_every_method_learns_quietly_and_leaves_what_it_reports(method, tmp_path, capfd):
    spec, calls = make("dinov2", method, steps=12, batch_size=16, split="test"), []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        outcome = train(spec, tmp_path, lambda *call: calls.append(call))
    assert (*capfd.readouterr(), warned) == ("", "", [])
    assert outcome.metrics["test"] > 2 * outcome.metrics["floor_test"]
    assert calls == ([] if method == "class_means" else [(step, 12) for step in range(1, 13)])
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
    (file,) = (tmp_path / "adapter").glob("*.safetensors")
    assert outcome.sizes["stored_bytes"] == file.stat().st_size
    assert outcome.sizes["head"] == 10 * 65
    assert (outcome.sizes["trainable"] == 0) == (method in ("frozen", "class_means"))
    assert score(tmp_path / "adapter") == outcome.metrics["test"]


def test_an_image_is_predicted_alike_at_any_depth_or_turn(tmp_path):
    spec = make("dinov2", steps=12, batch_size=16)
    train(spec, tmp_path)
    plain = [row["image"].convert("L") for row in load(spec.data.name)[0].train.select(range(20))]
    deep = [Image.fromarray(np.asarray(image, dtype="uint16") * 16) for image in plain]
    exif, turned = Image.Exif(), []
    exif[0x0112] = 3
    for image in plain:
        image.rotate(180).save(file := io.BytesIO(), "PNG", exif=exif)
        turned.append(Image.open(file))
    answers = predict(tmp_path / "adapter", {"image": plain + deep + turned})
    assert len(set(answers)) > 1
    assert answers[:20] == answers[20:40] == answers[40:]


@pytest.mark.parametrize("model", ["roberta", "t5", "llama", "gpt2"])
def test_text_models_beat_their_floor(model, tmp_path):
    lr = 0.01 if model == "roberta" else 0.04
    metrics = train(make(model, steps=50, lr=lr, batch_size=16), tmp_path).metrics
    assert metrics["validation"] > metrics["floor_validation"] + 20
    assert set(metrics) == {"validation", "floor_validation"}


def test_regression_on_pairs_answers_in_the_units_of_the_data(tmp_path):
    def rows(count):
        levels = np.arange(count) % 3
        texts = {"text": ["x"] * count, "text_pair": ["abc"[level] * 9 for level in levels]}
        return Dataset.from_dict({**texts, "label": 5000.0 + 1000 * levels})

    task = Task("prices", "regression", "pearson", rows(48), rows(9), rows(6))
    data = {"name": save_tasks([task], tmp_path / "data"), "folder": str(tmp_path / "data")}
    (tmp_path / "data/0-test.parquet").unlink()  # a tuning run does not need it
    outcome = train(make("roberta", data=data, steps=40, lr=0.01), tmp_path)
    assert outcome.metrics["validation"] > 95
    answers = predict(tmp_path / "adapter", rows(3).to_dict())
    assert answers == pytest.approx([5000, 6000, 7000], abs=300)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert score(tmp_path / "adapter", folder=moved) == outcome.metrics["validation"]


def test_a_seed_fixes_the_run_and_gives_every_method_the_same_data_and_head(tmp_path, monkeypatch):
    loss, seen = Learner.loss, []

    def spy(self, net, batch):
        seen.append((batch["labels"].tolist(), self.head.output.weight[-5:].tolist()))
        return loss(self, net, batch)

    def starts(method, seed=0):
        seen.clear()
        outcome = train(make("roberta", method, data={"tasks": 2}, steps=2, seed=seed), tmp_path)
        return [labels for labels, _ in seen], [head for _, head in seen[::2]], result(outcome)

    monkeypatch.setattr(Learner, "loss", spy)
    order, heads, outcome = starts("lora")
    torch.manual_seed(123)
    assert starts("lora")[2] == outcome
    for method in ("full", "sd_lora", "pfd"):
        assert starts(method)[:2] == (order, heads)
    other = starts("lora", seed=1)
    assert other[0] != order
    assert other[1][0] != heads[0]


@pytest.mark.parametrize("method", ["frozen", "full", "lora", "sd_lora", "pfd"])
def test_a_class_sequence_keeps_old_rows_still(method, tmp_path):
    spec = make("vit", method, data={"tasks": 2, "max_eval": 20}, weight_decay=0.5)
    train(spec.but(data=spec.data.but(first_tasks=1)), tmp_path / "one")
    outcome = train(spec, tmp_path / "two")

    def head(name):
        found = sorted(weights(tmp_path / name).items())  # closed rows, then open ones
        return torch.cat([v for key, v in found if "classifier" in key and key.endswith("weight")])

    assert len(head("two")) == 10
    assert torch.equal(head("two")[:5], head("one"))
    scores, overall = outcome.curves["scores"], outcome.curves["overall"]
    assert [len(row) for row in scores] == [1, 2]
    assert overall[-1] == pytest.approx(np.mean(scores[-1]))  # the tasks have 20 rows each
    assert score(tmp_path / "two/adapter") == outcome.metrics["validation"] == overall[-1]
    assert outcome.data["task_order"] == ["classes 0-4", "classes 5-9"]


def test_class_means_do_not_depend_on_how_classes_are_cut(tmp_path):
    for tasks in (1, 5):
        data = {"classes": 10, "tasks": tasks, "max_eval": None}
        metrics = train(make("roberta", "class_means", data=data), tmp_path / str(tasks)).metrics
        assert metrics["validation"] > 80
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "5"))


def test_any_method_can_end_a_task_on_class_means(tmp_path):
    train(make("vit", "sd_lora", data={"tasks": 2}, head="means"), tmp_path)
    rows = [v for k, v in weights(tmp_path).items() if "classifier" in k and "weight" in k]
    torch.testing.assert_close(torch.cat(rows).norm(dim=1), torch.ones(10))


@pytest.mark.parametrize("method", ["lora", "lift"])
def test_a_diverged_run_says_so(method, tmp_path):
    options = {"refresh_every": 1} if method == "lift" else {}
    outcome = train(make("vit", method, options, lr=1e30, steps=9, optimizer="sgd"), tmp_path)
    assert (outcome.status, outcome.metrics) == ("diverged", {})
    assert 0 < len(outcome.curves["loss"]) < 9
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def plain_curves(tmp_path_factory):
    return train(make(), tmp_path_factory.mktemp("plain")).curves


def test_a_methods_own_numbers_become_curves(tmp_path):
    outcome = train(make("vit", "coto", {"adapter": "dora", "r": 2, "ramp": 1}), tmp_path)
    assert np.all(np.diff(outcome.curves["adapterbook/p"]) > 0)
    assert any("magnitude" in name for name in weights(tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        {"head_lr": 0.1},
        {"optimizer": "sgd"},
        {"betas": (0.5, 0.95)},
        {"weight_decay": 1.0},
        {"schedule": "cosine"},
        {"warmup": 0.5},
        {"clip": 0.01},
        {"data": {"image_size": 24}},
        {"options": {"target_modules": ["mlp"]}},
    ],
    ids=str,
)
def test_each_setting_has_an_effect(change, plain_curves, tmp_path):
    assert train(make(**change), tmp_path).curves != plain_curves


def test_a_method_registered_by_its_class_trains_a_group_at_a_multiple(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "plus", Registration(1, LoraConfig, rate_groups={"lora_B": 4.0}))
    train(make(method="plus", steps=1, lr=0.01), tmp_path)
    moved = max(up.abs().max() for name, up in weights(tmp_path).items() if "lora_B" in name)
    assert moved == pytest.approx(0.04, rel=1e-3)  # Adam's first step is its learning rate


def test_each_registered_rank_is_an_option():
    for name, method in METHODS.items():
        if method.rank:
            adapting.check(make(method=name, options={method.rank: 2}))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make("vit", "lift", {"refresh_evry": 2}), "Did you mean 'refresh_every'"),
        (make("vit", "coto", {"shedule": "sine"}), "Did you mean 'schedule'"),
        (make("vit", "coto", {"adapter": "pissa"}), "Choose from: dora, hira, lora"),
        (make("vit", "frozen", {"r": 2}), "Unknown option of frozen"),
        (make("vit", "lora", {"r": 0}), "Cannot build lora"),
        (make("vit", "lora", {"target_modules": ["qproj"]}), "Did you mean 'q_proj'"),
        (make().but(method={"name": "lora", "version": 99}), "version 99 of lora"),
        (make(probes=("prunning",)), "Did you mean 'pruning'"),
        (make(probes=("routing",)), "cannot measure this run of lora"),
        (make().but(model="tiny/vitt"), "Did you mean 'tiny/vit'"),
        (make().but(model="tiny/llama"), "cannot do image classification"),
        (make("llama").but(model="tiny/roberta"), "cannot do generation"),
        (make("llama", "class_means"), "need classes"),
        (make(data={"image_size": 4}), "one patch"),
        (make("gpt2", data={"max_answer_length": 2000}), "Lower max_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named_before_any_step(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(spec, tmp_path, lambda *_: pytest.fail("it trained"))


def test_peak_memory_is_not_that_of_earlier_work(tmp_path):
    before = train(make(), tmp_path).peak_memory_bytes
    ballast = []
    during = train(make(), tmp_path, lambda *_: ballast.append(np.ones(2**23))).peak_memory_bytes
    ballast.clear()
    assert during - 2**27 > max(before, train(make(), tmp_path).peak_memory_bytes)


def test_steps_can_be_timed():
    def speed(spec):
        return time_run(spec, tasks_of(spec)[0])

    assert speed(make("vit", "sd_lora", data={"tasks": 2}, steps=10**6)).train > 0
    assert speed(make("vit", "aper", data={"tasks": 2})).score > 0  # it needs its class means
    untrained = speed(make("llama", "frozen", steps=0))
    assert untrained.train == 0 < untrained.score


def test_pruning_and_spectrum(tmp_path):
    spec = make("vit", "lora", {"r": 2}, steps=20, lr=0.05, probes=("pruning", "spectrum"))
    outcome = train(spec, tmp_path)
    pruning = outcome.probes["pruning"]
    assert len(pruning["random"]) == len(pruning["blocks"]) + 1 == 3
    assert outcome.metrics["validation"] == pruning["random"][0] > pruning["random"][-1]
    saved = weights(tmp_path)
    for name, found in outcome.probes["spectrum"].items():
        a, b = (saved[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        expected = torch.linalg.svdvals(4 * b @ a).tolist()
        assert found["singular_values"] == pytest.approx(expected, rel=1e-3, abs=1e-4)
    sparse = train(make("vit", "lift", {"r": 1}, probes=("spectrum",)), tmp_path).probes
    assert all(0 < found["density"] < 0.3 for found in sparse["spectrum"].values())


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_routing_finds_separable_tasks(model, tmp_path):
    outcome = train(make(model, "pfd", data={"tasks": 2}, steps=8, probes=("routing",)), tmp_path)
    routing = outcome.probes["routing"]
    np.testing.assert_allclose(next(iter(routing["weights"].values())), np.eye(2), atol=0.1)
    assert set(routing) == {"weights", "uniform", "true_task"}


@pytest.mark.parametrize("name", ["t5", "llama", "gpt2", "bert"])
def test_a_model_without_dropout_trains_as_it_predicts(name):
    config = models.tiny_config(f"tiny/{name}")
    config.update({key: 0.5 for key in config.to_dict() if re.search("dropout|pdrop", key)})
    model = AutoModel.from_config(config)
    ids = torch.arange(3, 11)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    expected = model.eval()(**inputs)[0]
    assert not torch.allclose(model.train()(**inputs)[0], expected)
    models.remove_dropout(model)
    torch.testing.assert_close(model(**inputs)[0], expected)
