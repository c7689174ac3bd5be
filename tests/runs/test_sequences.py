"""Class-incremental runs: the baselines on the training path, and what is measured of them."""

import math

import pytest
import torch

from adapterbook.errors import InputError
from adapterbook.runs import Lab, cells
from adapterbook.runs.training import adapting, saved, score, train
from adapterbook.runs.training.bench import Trained
from incremental import OPTIONS
from toy_book import CHECKOUT
from training_specs import make, result, weights

TWO = {"tasks": 2, "classes": 6, "shots": 8, "eval_shots": 4}


def sequence(name, options=None, **fields):
    options = OPTIONS.get(name, {}) | (options or {})
    return make("dinov2", name, options, **{"data": TWO, **fields})


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", OPTIONS)
def test_a_baseline_learns_resumes_and_leaves_what_it_reports(name, tmp_path, monkeypatch):
    spec = sequence(name, steps=5, lr=0.05, probes=("inference",))
    whole = train(spec, tmp_path / "whole")
    assert whole.curves["scores"][0][0] > 70
    assert whole.metrics["validation"] > whole.metrics["floor_validation"]
    assert score(tmp_path / "whole/adapter") == whole.metrics["validation"]
    twice = name.endswith("prompt") or name in ("l2p", "pgp", "aper", "ease")
    assert whole.probes["inference"]["passes"] == 1 + twice
    assert len(whole.curves["loss"]) == (5 if name in ("aper", "ranpac") else 10)
    assert whole.optimizer == "adamw"

    monkeypatch.setattr(saved, "INTERVAL", 0.0)
    real = saved.Checkpoints.save

    def save_and_die(self, history, optimizer):
        real(self, history, optimizer)
        if history.task:  # in the second task or, if that takes no steps, at its end
            raise Killed

    monkeypatch.setattr(saved.Checkpoints, "save", save_and_die)
    with pytest.raises(Killed):
        train(spec, tmp_path / "cut")
    monkeypatch.undo()
    assert result(train(spec, tmp_path / "cut")) == result(whole)
    assert all(map(torch.equal, *(weights(tmp_path / each).values() for each in ("cut", "whole"))))


@pytest.mark.parametrize("name", ["ranpac", "inf_lora", "task_arithmetic", "pgp", "hide_prompt"])
def test_bf16_and_checkpointing_follow_the_plain_run(name, tmp_path):
    spec = sequence(name, steps=2, augment=True, optimizer="sgd", probes=("inference",))
    lean = spec.but(precision="bf16", training=spec.training.but(checkpointing=True))
    plain, half = train(spec, tmp_path / "plain"), train(lean, tmp_path / "half")
    assert half.curves["loss"] != plain.curves["loss"]
    assert half.curves["loss"] == pytest.approx(plain.curves["loss"], abs=0.05)
    assert half.probes == plain.probes


def test_merged_adapters_cost_what_the_backbone_does(tmp_path):
    def flops(name):
        spec = sequence(name, steps=1, probes=("inference",))
        return train(spec, tmp_path / name).probes["inference"]["flops"]

    patches, block = 4 * 192 * 32, 5 * (4 * 32 * 32 + 2 * 32 * 64) + 2 * 5 * 5 * 32
    assert flops("sd_lora") == flops("inf_lora") == 2 * (patches + 2 * block + 64 * 6)


def test_any_number_of_tasks_share_their_rows_and_class_means(tmp_path):
    spec, rows = sequence("class_means", split="test"), []
    for count in (1, 2, 3):
        tasks = saved.tasks_of(spec.in_tasks(count))
        for split in ("train", "validation", "test"):
            parts = (getattr(task, split).with_format("arrow")[:].to_pylist() for task in tasks)
            rows.append(sorted((r["label"], r["image"]["bytes"]) for part in parts for r in part))
        train(spec.in_tasks(count), tmp_path / str(count))
    assert [len(each) for each in rows[:3]] == [48, 24, 24]
    assert rows[:3] == rows[3:6] == rows[6:]
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "3"))
    assert sequence("lora", steps=6).in_tasks(3).training.steps == 4


@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_every_method_of_the_book_takes_its_settings(scale, tmp_path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    lab = Lab("sd_lora", scale=scale, device="cpu", results_dir=tmp_path)
    rivals = [label for family in lab.extra["families"].values() for label in family]
    specs = lab.specs(*rivals, *lab.settings.methods).values()
    assert {spec.method.name for spec in specs} > set(OPTIONS)
    for spec in specs:
        adapting.check(spec)


@pytest.mark.parametrize("name", ["sd_lora", "one_direction"])
def test_magnitudes_take_their_own_rate(name, tmp_path):
    train(sequence(name, steps=2, lr=1e-4, alpha_lr=0.5), tmp_path)
    (alpha,) = (tensor for key, tensor in weights(tmp_path).items() if key.endswith("alpha"))
    assert 0.1 < (alpha - 1).abs().max() < 1


@pytest.mark.parametrize("name", ["frozen", "lora", "sd_lora", "inf_lora"])
def test_rows_that_start_at_zero_give_each_task_the_loss_of_chance(name, tmp_path):
    losses = train(sequence(name, steps=3, lr=0.05, zero_rows=True), tmp_path).curves["loss"]
    assert losses[::3] == pytest.approx([math.log(3)] * 2, abs=1e-4)
    assert losses[2] < losses[0]


@pytest.mark.parametrize(("name", "head"), [("ease", "trained"), ("lora", "means")])
def test_rows_at_zero_need_a_trained_linear_head(name, head, tmp_path):
    with pytest.raises(InputError, match="zero_rows needs"):
        train(sequence(name, head=head, zero_rows=True), tmp_path)


def test_gates_move_off_an_even_split_only_by_training(tmp_path):
    still, moved = (
        train(sequence("moe_lora", steps=n, probes=("gates",)), tmp_path / str(n)).probes["gates"]
        for n in (0, 6)
    )
    assert still["moved"] < 1e-6 < 0.01 < moved["moved"] < 2 / 3


def test_pixels_can_be_left_between_zero_and_one():
    spec = sequence("lora", data={**TWO, "normalise": False})
    tasks = saved.tasks_of(spec)
    learner = saved.learner_for(spec, saved.Problem.of(tasks))
    pixels = learner.collate(learner.encode(tasks[0].train).rows)["pixel_values"]
    assert (pixels.min(), pixels.max()) == (0, 1)


def test_task_arithmetic_is_also_measured_without_its_memory(tmp_path):
    probes = ("optima", "without_memory")
    repaired = train(sequence("task_arithmetic", {"memory_lr": 1.0}, probes=probes), tmp_path / "a")
    bare = train(sequence("task_arithmetic", {"memory": 0}), tmp_path / "b")
    assert repaired.probes["without_memory"]["score"] == bare.metrics["validation"]
    assert repaired.metrics["validation"] != bare.metrics["validation"]

    banks = saved.reopen(tmp_path / "a/adapter").model.banks.values()
    first, second = torch.cat([(b.up.all() @ b.down.all()).flatten(1) for b in banks], 1).detach()
    apart = (first - second).norm()
    expected = torch.tensor([[0, apart / first.norm()], [apart / second.norm(), 0]])
    found = torch.tensor(repaired.probes["optima"]["relative"])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sd_lora", "lora"])
def test_the_path_joins_the_ends_of_two_tasks(name, tmp_path):
    spec = sequence(name, snapshots=2)
    first, second = train(spec, tmp_path).curves["scores"]
    found = cells.of_name("path").run().path(Trained(spec, tmp_path), points=3)
    assert found["within"][0][0] == pytest.approx(first[0])
    assert [task[-1] for task in found["among_all"]] == pytest.approx(second)
    assert len(set(found["loss"][1])) == 3
    if name == "sd_lora":
        found = cells.of_name("reuse").run().reuse(Trained(spec, tmp_path))
        assert found["steps"] == [6, 8]
        assert 0 < found["size"][0] < found["size"][1]
        assert all(0.5 < residual < 1 for residual in found["residual"])


@pytest.mark.parametrize("name", ["sd_lora", "lora"])
def test_solved_heads_read_each_task_with_the_model_of_its_time(name, tmp_path):
    spec = sequence(name, snapshots=1, steps=12, lr=0.1)
    train(spec, tmp_path)
    heads = cells.of_name("heads").run().heads
    found = heads(Trained(spec, tmp_path), ridges=[0.1, 1e6], hidden=40)
    by_means = train(spec.but(training=spec.training.but(head="means")), tmp_path / "means")
    assert found["latest"]["means"] == pytest.approx(by_means.metrics["validation"])
    assert found["latest"] != found["first"] != found["both"]
    assert found["both"]["wide"][0] > found["both"]["wide"][1]


@pytest.mark.parametrize("rows", [3, 9])
def test_ridge_regression_needs_only_sums_over_the_rows(rows):
    stream = torch.Generator().manual_seed(rows)
    features, targets = (torch.randn(rows, n, generator=stream).double() for n in (5, 2))
    gram, sums = features.T @ features, features.T @ targets
    slow = [torch.linalg.solve(gram + r * gram.trace() / rows * torch.eye(5), sums) for r in (1, 4)]
    regress = cells.of_name("heads").run().regress
    torch.testing.assert_close(regress(features, targets, [1, 4]), torch.stack(slow))


def test_a_gated_run_climbs_in_every_task(tmp_path):
    curves = train(sequence("sd_lora", gated=True), tmp_path).curves
    assert curves["adapterbook/p"][:4] == curves["adapterbook/p"][4:]
    assert curves["adapterbook/p"][0] < curves["adapterbook/p"][3] == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make("vit", gated=True), "Use the method coto"),
        (make("roberta", "l2p"), "classifies images"),
        (make("vit", "ease", head="means"), "its own head"),
        (make("vit", "o_lora", {"penalti": 1}), "penalty"),
        (make("roberta", probes=("inference",)), "image classifier"),
        (make("t5", data={"eval_shots": 2}), "max_eval in place"),
    ],
)
def test_what_a_sequence_cannot_do(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(spec, tmp_path)
