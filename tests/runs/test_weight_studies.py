"""Runs on word problems, and the studies of LIFT's and AdaMSS's chapters."""

import math

import numpy as np
import pytest
import torch
from transformers import LlamaConfig

import adapterbook as ab
from adapterbook.data.loading import load
from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.runs import Study, cells
from adapterbook.runs.parameters import Session
from adapterbook.runs.record import Marks
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from adapterbook.runs.training import models, saved
from adapterbook.runs.training.models import load_base
from adapterbook.runs.tuning import Tuning, tune
from toy_book import record
from training_specs import make

SUITE = {"name": "generated/equations", "max_answer_length": 6}
ALL = {"r": 2, "target_modules": ["attention", "mlp"]}
TEXT = {"text": "generated/texts", "rows": 5, "length": 9}
FROZEN = make("llama", "frozen", data=SUITE, steps=0)
LORA = make("llama", "lora", ALL | {"r": 8}, data=SUITE, steps=80, batch_size=16, split="test")


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(Store(folder=tmp_path_factory.mktemp("runs")), Session(workers=0))


def found(runner, name, spec, **options):
    return runner.run([spec.but(study=Study(name=name, options=options))])[0].outcome.probes


def test_a_run_marks_each_set_and_knows_the_questions_that_it_saw(runner):
    (record,) = runner.run([LORA])
    sets = record.outcome.probes["sets"]
    assert record.score == pytest.approx(sum(marks["score"] for marks in sets.values()) / 3)
    assert (sets["choices"]["unparsed"], sets["small"]["rows"]) == (100, 6)
    assert record.outcome.data["rows"]["leaked"] == 6
    leak = found(runner, "leak", LORA)
    assert leak["shares"] == {"choices": 0, "large": 0, "small": 50}
    assert leak["seen"]["small"]["score"] > sets["small"]["score"] + 30


def test_the_answer_loss_is_the_models_own_on_rows_that_were_kept_back(runner):
    (record,) = runner.run([LORA])
    learner = saved.reopen(runner.store.adapter(LORA))
    batch = learner.collate(learner.encode(load(SUITE["name"], test=True)[0].solved).rows)
    own = learner.model(**batch).loss.item()
    assert record.outcome.metrics["answer_loss"] == pytest.approx(own, rel=1e-3)


@pytest.mark.parametrize("model", ["llama", "t5"])
@torch.no_grad()
def test_protocol_2_keeps_each_answers_loss_and_few_replies_leave_it_whole(model, runner):
    spec = make(model, "frozen", data=SUITE | {"max_replies": 1}, steps=0, protocol=2, seed=1000)
    outcome = runner.run([spec])[0].outcome
    assert outcome.probes["sets"]["small"]["rows"] == 1
    learner = saved.reopen(runner.store.adapter(spec))
    rows = learner.encode(load(SUITE["name"])[0].validation).rows
    sizes = np.array([len(row["answer"]) for row in rows])
    each = sizes * [learner.model.eval()(**learner.collate([row])).loss.item() for row in rows]
    kept = Marks.model_validate(outcome.probes["answer_losses"]).scores
    assert len(kept) > 1
    assert kept == pytest.approx(each / sizes.mean(), rel=2e-3)
    assert outcome.metrics["validation_loss"] == pytest.approx(each.sum() / sizes.sum(), rel=1e-4)


def test_word_problems_collapse_by_their_loss_and_not_by_a_few_replies():
    def trial(lr, score, loss):
        made = record(lr=lr)
        metrics = {"validation": score, "floor_validation": 0, "answer_loss": loss}
        return made.but(outcome=made.outcome.but(metrics=metrics))

    trials = trial(0.1, 50, 0.8), trial(0.2, 0, 0.7), trial(0.4, 50, 1.0), trial(0.8, 50, 1.1)
    assert Tuning(trials[0].spec, trials, "answer_loss").collapse == 0.8


def test_a_rate_can_be_chosen_by_the_answer_loss(runner):
    spec = LORA.but(training=LORA.training.but(steps=5))
    grids = {"": [1e-6, 1e-5, 1e-2]}
    tuned = {
        by: tune(runner.run, {"": spec}, grids, 0, by=by)[""] for by in ("score", "answer_loss")
    }
    assert (tuned["score"].rate, tuned["answer_loss"].rate) == (1e-5, 1e-2)  # the scores all tie
    with pytest.raises(InputError, match="tune_by"):
        tune(runner.run, {"": make("vit")}, {"": [1e-2]}, 0, by="answer_loss")


def test_beams_and_the_cue_reach_the_model(runner):
    spec = FROZEN.but(data=FROZEN.data.but(beams=3, cue="=>"))
    runner.run([spec])
    learner = saved.reopen(runner.store.adapter(spec))
    (row,) = learner.encode(load(SUITE["name"])[0].train.select([0])).rows
    assert learner.encoder.tokenizer.decode(row["input_ids"]).endswith("=>")
    calls = []
    with learner.core.register_forward_hook(lambda *call: calls.append(len(call[2].logits))):
        learner.predict(learner.encode(load(SUITE["name"])[0].train.select([0, 1])))
    assert set(calls) == {6}


@torch.no_grad()
def test_the_loss_on_plain_text_is_the_language_models(runner):
    base = load_base("tiny/llama", "generation")
    texts = list(load("generated/texts", max_train=5)[0].train["text"])
    ids = torch.tensor([each[:9] for each in base.processor(texts)["input_ids"]])
    own = base.model(ids, labels=ids).loss.item()
    assert found(runner, "forgetting", FROZEN, **TEXT)["loss"] == pytest.approx(own, rel=1e-4)
    assert found(runner, "forgetting", LORA, **TEXT)["loss"] > own + 0.1
    with pytest.raises(InputError, match="decoder-only"):
        found(runner, "forgetting", make("t5", "frozen", steps=0), **TEXT)


def test_noise_on_every_weight_or_of_no_size_is_alike_for_all_criteria(runner):
    options = {"filter_rank": 2, **TEXT}
    got = found(runner, "perturbation", FROZEN, shares=[0.1, 1], noise=0.3, draws=2, **options)
    assert got["principal"][1] == got["magnitude"][1] == got["random"][1]
    few = [draw["loss"] for name in ("principal", "magnitude", "random") for draw in got[name][0]]
    assert len({got["before"]["loss"], *few}) == 7
    still = found(runner, "perturbation", LORA, shares=[0.5], noise=0, score=True, **options)
    assert still["principal"] == still["random"] == [[still["before"]]]
    assert still["before"]["score"] == pytest.approx(runner.run([LORA])[0].score, rel=1e-4)


def test_a_filter_of_full_rank_picks_the_largest_weights(runner):
    got = found(runner, "perturbation", FROZEN, shares=[0.1], noise=0.3, filter_rank=64, **TEXT)
    assert got["principal"] == got["magnitude"] != got["random"]


def test_rank_and_overlap():
    cell = cells.of_name("update").run()
    effective_rank, eigenspace_overlap = cell.effective_rank, cell.eigenspace_overlap
    torch.manual_seed(0)
    weight = torch.randn(30, 20)
    assert effective_rank(torch.randn(30, 4) @ torch.randn(4, 20)) == 4
    assert (effective_rank(0 * weight), effective_rank(weight)) == (0, 20)
    assert eigenspace_overlap(weight, weight, 5) == pytest.approx(1, abs=1e-5)
    rising = torch.arange(1.0, 5).diag()
    assert eigenspace_overlap(rising, rising.flip(0, 1), 2) == pytest.approx(0)


def test_the_update_of_a_lora_is_dense_and_of_its_rank_and_lifts_is_neither(runner):
    lora = found(runner, "update", make("llama", "lora", ALL), every=2, directions=4)
    assert [layer["rank"] for layer in lora["layers"].values()] == [2] * 7
    assert lora["unchanged"] < 5
    lift = found(runner, "update", make("llama", "lift", {"r": 2, "refresh_every": None}))
    assert min(layer["rank"] for layer in lift["layers"].values()) > 2
    assert sum(lift["counts"]) == 2 * 2 * (2 * 64 + 2 * 48 + 3 * 96)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("full", {}),
        ("lora", ALL),
        ("lift", {"r": 2, "refresh_every": None}),
        ("lift", {"r": 2, "refresh_every": None, "target_modules": "mlp"}),
    ],
)
def test_memory_from_shapes_agrees_with_a_real_step(runner, method, options, checkpointing):
    got = found(runner, "memory", make("llama", method, options, checkpointing=checkpointing))
    batch, measured = got["batch"], got["bytes"]
    counted = ab.training_memory(
        models.tiny_config("tiny/llama"),
        method,
        r=2,
        target_modules=options.get("target_modules"),
        batch_size=batch["size"],
        length=batch["length"],
        answer_length=batch["answer_tokens"] // batch["size"],
        precision="fp32",
        checkpointing=checkpointing,
    )
    for part in ("weights", "adapter", "gradients", "optimiser"):
        assert counted[part] == pytest.approx(measured[part], rel=0.02)
    if not checkpointing:  # what is recomputed is never handed over, and so is not measured
        assert counted["activations"] == pytest.approx(measured["activations"], rel=0.2)


def test_the_training_state_of_llama_2():
    def state(method, **options):
        counted = ab.training_memory(LlamaConfig(), method, **options)
        return counted["adapter"] + counted["gradients"] + counted["optimiser"]

    assert (state("lora"), state("lift")) == (16 * 319_815_680, 20 * 319_815_680)
    assert state("lift", target_modules="mlp") == 20 * 185_597_952
    with pytest.raises(InputError, match="'lift'"):
        state("lifts")
    with pytest.raises(InputError, match="decoder-only"):
        ab.training_memory(models.tiny_config("tiny/vit"), "lora")


def test_optimiser_bytes_count_lora_pros_whole_moments_and_adamss_importance(runner):
    def values(method, options):
        return found(runner, "memory", make("vit", method, options))["bytes"]["optimiser"] / 4

    assert values("lora_pro", {"r": 2}) == 4 * 2 * 32 * 32
    base, ranked = (
        values("adamss", {"subspaces": 2, "allocation": a}) for a in (None, "importance")
    )
    assert ranked - base == 2 * 4 * (32 + 2 * 32)


def test_losses_fall_on_the_training_rows(runner):
    got = found(runner, "losses", make("vit", steps=12, snapshots=3), rows=20)
    assert got["steps"] == [4, 8, 12]
    assert math.log(10) > got["train"][0] > got["train"][2]
    assert got["unseen"] != got["train"]


def test_planted_subspaces_are_found_and_hold_all_of_z():
    describe = cells.of_name("structure").run().describe
    torch.manual_seed(0)
    order = torch.randperm(150)
    weight = torch.cat([torch.randn(30, 4) @ torch.randn(4, 64) for _ in range(5)])
    left = torch.linalg.svd(weight[order]).U[:, :20]
    about = describe(left, [0.01], 5, order // 30, torch.Generator(), pictured=True)
    assert (about["counts"], about["sizes"]) == ([5], [30] * 5)
    assert (about["within"], about["by_chance"]) == pytest.approx((1, 0.2), abs=0.05)
    assert about["heads"] == 1
    assert describe(left, [], 5, torch.arange(150) // 30, torch.Generator(), False)["heads"] < 0.4
    assert about["picture"][0][-1] == 0 < about["picture"][0][1]


def test_a_random_model_has_no_more_structure_than_the_control(runner):
    spec = make("vit", "frozen", steps=0)
    got = found(runner, "structure", spec, thresholds=[0.01], basis_rank=4, groups=3)
    assert [[layer["counts"] for layer in got[kind]] for kind in got] == [[[1], [1]]] * 2


def test_closing_gives_the_factor_that_brings_a_direction_to_length_one(runner):
    options = {"normalise": "product", "target_modules": "vit.layers.0.attention.q_proj"}
    spec = make("vit", "sd_lora", options, data={"tasks": 2})
    (gain,) = found(runner, "closing", spec)["gain"]
    update = method_of(saved.reopen(runner.store.adapter(spec)).model).first
    assert (gain * update.old_B @ update.old_A).norm() == pytest.approx(1, rel=1e-4)
