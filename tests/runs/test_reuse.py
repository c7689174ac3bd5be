"""Work that a run does only once, against runs that do it again every time."""

import json
import re

import numpy as np
import pytest
import torch
from peft import get_peft_model

import adapterbook as ab
from adapterbook.errors import InputError
from adapterbook.methods.blocks import in_blocks
from adapterbook.runs.record import Record
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Store
from adapterbook.runs.training import encoding, kept, kinds, models, saved, score, train
from adapterbook.runs.training.learner import Learner, Problem
from training_specs import make, result, weights

TOP = {"layers_to_transform": [-1]}


@pytest.fixture(autouse=True)
def nothing_kept():
    kept.clear()


def counting(monkeypatch, owner, name):
    calls, inner = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or inner(*a, **k))
    return calls


@pytest.mark.parametrize("model", ["roberta", "dinov2", "llama"])
def test_a_run_does_not_depend_on_what_its_worker_ran_before(model, tmp_path, monkeypatch):
    spec = make(model, "lora", TOP, data={"max_train": 16})
    alone = result(train(spec, tmp_path / "alone"))
    kept.clear()
    before = [
        make(model, "full", lr=1.0),
        make(model, "lora", {"init_lora_weights": "pissa"}),
        spec.but(nudge=0.1),
        spec.but(seed=1),
        spec.with_options(r=2),
    ]
    for index, other in enumerate(before):
        train(other, tmp_path / str(index))
    loads = counting(monkeypatch, kept, "load_base")
    encodings = [
        counting(monkeypatch, kind, "encode")
        for kind in (encoding.Images, encoding.Texts, encoding.Prompts)
    ]
    assert result(train(spec, tmp_path / "after")) == alone
    assert not loads
    assert not any(encodings)


def test_a_kept_model_is_loaded_again_once_its_folder_changes(tmp_path):
    base = models.load_base("tiny/roberta", "text_classification", ("a", "b"))
    folder, spec = tmp_path / "model", make("roberta", "frozen")
    base.processor.save_pretrained(folder)
    losses = []
    for _ in range(2):
        base.model.roberta.save_pretrained(folder)
        losses.append(train(spec.but(model=str(folder)), tmp_path / "run").curves["loss"])
        base.model.roberta.embeddings.word_embeddings.weight.data.neg_()
    assert losses[0] != losses[1]
    kept.clear()
    assert train(spec.but(model=str(folder)), tmp_path / "run").curves["loss"] == losses[1]


def test_what_is_kept_stays_within_its_limits(monkeypatch):
    monkeypatch.setattr(kept, "LARGEST", 6)
    monkeypatch.setattr(kept, "TOTAL", 10)
    made = []
    with kept.in_run():
        for name, size in ("a", 4), ("b", 4), ("a", 4), ("c", 4), ("big", 7), ("a", 4), ("b", 4):
            kept.get(name, lambda name=name: made.append(name), lambda _, size=size: size)
            assert kept.held() <= 10
    assert made == ["a", "b", "c", "big", "b"]


CASES = [
    *(("roberta", name) for name in ("lora", "coto", "lift", "adamss", "sd_lora", "pfd", "full")),
    *(("llama", name) for name in ("dora", "adalora", "s2ft", "wegeft", "pfd", "sapt")),
    *((model, "lora") for model in ("vit", "dinov2", "gpt2")),
    ("deberta-v2", "lift"),
]


@pytest.mark.parametrize(("model", "method"), CASES)
def test_computing_the_lower_blocks_once_changes_nothing(model, method, tmp_path, monkeypatch):
    data = {"max_train": 16} | ({"name": "generated/texts"} if model == "deberta-v2" else {})
    # Adam would magnify the rounding of a gradient that is zero.
    spec = make(model, method, TOP, data=data, optimizer="adamw" if method == "lift" else "sgd")
    passes, load = [], kept.base

    def watched(*arguments):
        base = load(*arguments)
        name = in_blocks(base.model, dict(base.model.named_parameters()), 0)[-1]
        layer = base.model.get_submodule(name.rpartition(".")[0])
        layer.register_forward_hook(lambda module, *_: passes.append(module.training))
        return base

    monkeypatch.setattr(kept, "base", watched)
    once = train(spec, tmp_path / "once")
    assert passes
    assert not any(passes)
    monkeypatch.setattr(Learner, "lowered", lambda self, examples: examples)
    plain = train(spec, tmp_path / "plain")
    assert any(passes)
    assert once.curves["loss"] == pytest.approx(plain.curves["loss"], rel=1e-4)
    assert once.metrics == pytest.approx(plain.metrics, rel=1e-4)
    assert score(tmp_path / "once" / "adapter") == once.metrics["validation"]
    assert method == "full" or not any(
        re.search(r"\.(layers?|h)\.0\.", name) for name in weights(tmp_path / "once")
    )


def test_full_fine_tuning_of_the_top_block_leaves_the_rest(tmp_path):
    train(make("llama", "full", TOP), tmp_path)
    before = models.load_base("tiny/llama", "generation").model.state_dict()
    moved = {name for name, value in weights(tmp_path).items() if not value.equal(before[name])}
    assert moved == {name for name in before if ".layers.1." in name}


@pytest.mark.parametrize("model", ["llama", "dinov2"])
def test_in_bf16_it_reads_an_adapters_lower_blocks_and_saves_no_rounded_step(model, tmp_path):
    spec = make(model, "full", TOP, precision="bf16", data={"max_train": 16}, lr=1e-4)
    outcome = train(spec, tmp_path)
    for name, value in weights(tmp_path).items():
        if found := re.search(r"\.layers?\.(\d)\.", name):
            assert value.dtype == (torch.float32 if found[1] == "1" else torch.bfloat16)
    assert json.loads((tmp_path / "adapter" / "config.json").read_text())["dtype"] == "float32"
    assert score(tmp_path / "adapter") == outcome.metrics["validation"]


@pytest.mark.parametrize("extra", [{"augment": True}, {"checkpointing": True}])
def test_crops_and_checkpoints_work_under_the_top_blocks(extra, tmp_path, monkeypatch):
    spec = make("vit", "lora", TOP, data={"max_train": 16}, **extra)
    once = train(spec, tmp_path / "once").curves["loss"]
    monkeypatch.setattr(Learner, "lowered", lambda self, examples: examples)
    assert once == pytest.approx(train(spec, tmp_path / "plain").curves["loss"], rel=1e-4)


def test_only_the_lower_blocks_lose_their_dropout(monkeypatch):
    from adapterbook.runs.training.lower import Lower

    monkeypatch.setitem(models._TINY_CONFIGS["bert"], "hidden_dropout_prob", 0.1)
    model = models.load_base("tiny/bert", "text_classification", ("a", "b")).model
    Lower.under(model, [1])
    left = {name for name, module in model.named_modules() if getattr(module, "p", 0)}
    top = "bert.encoder.layer.1"
    assert left == {f"{top}.attention.output.dropout", f"{top}.output.dropout", "dropout"}


def test_an_encoder_and_a_decoder_each_adapt_their_top_block(tmp_path):
    train(make("t5", "pfd", TOP), tmp_path)
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    blocks = {".".join(name.split(".")[:3]) for name in config["target_modules"]}
    assert blocks == {"encoder.block.1", "decoder.block.1"}


@pytest.mark.parametrize("config", [ab.LiftConfig, ab.AdaMSSConfig, ab.SDLoraConfig, ab.PFDConfig])
def test_a_config_takes_blocks_by_number(config):
    def targets(layers):
        base = models.load_base("tiny/llama", "generation").model
        model = get_peft_model(base, config(r=2, layers_to_transform=layers))
        return model.peft_config["default"].target_modules

    assert targets(0) | targets([-1]) == targets(None) == targets([0, 1])
    assert all(".layers.0." in name for name in targets(0))
    assert targets([1]) == targets(-1)
    for wrong in ([2], [-3], [], True, "top", [0.5]):
        with pytest.raises(InputError, match="layers_to_transform"):
            targets(wrong)


def test_a_stored_run_whose_blocks_peft_ignored_opens_but_is_not_reused(tmp_path):
    plain = make("roberta")
    outcome, folder = train(plain, tmp_path), tmp_path / "adapter"
    about, config = (
        json.loads((folder / f).read_text()) for f in ("run.json", "adapter_config.json")
    )
    about["spec"]["method"]["options"] = {"layers_to_transform": [1]}
    (folder / "run.json").write_text(json.dumps(about))
    (folder / "adapter_config.json").write_text(json.dumps(config | {"layers_to_transform": [1]}))
    assert score(folder) == outcome.metrics["validation"]
    spec, store = plain.with_options(layers_to_transform=[1]), Store(folder=tmp_path)
    for attention, stale in (None, True), ("sdpa", False):
        store.put(Record(spec=spec, outcome=outcome.but(attention=attention)))
        assert Checker(store).stale(spec) == stale


@pytest.mark.parametrize("seed", range(5))
def test_evaluation_batches_hold_each_row_once_within_the_budget(seed):
    widths = np.random.default_rng(seed).integers(1, 90, size=500) ** (seed % 3)
    batches = list(encoding.grouped(widths, 2000))
    assert sorted(row for batch in batches for row in batch) == list(range(500))
    assert all(len(batch) == 1 or len(batch) * widths[batch].max() <= 2000 for batch in batches)
    assert sum(len(batch) * widths[batch].max() for batch in batches) < 1.15 * widths.sum()
    assert (len(batches) == 1) == (seed % 3 == 0)


@pytest.mark.parametrize("plain_cache", [True, False])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
@torch.no_grad()
def test_rows_that_leave_their_batch_change_no_reply(model, plain_cache, monkeypatch):
    spec = make(model, "frozen", steps=0)
    learner = saved.learner_for(spec, Problem.of(tasks := saved.tasks_of(spec)))
    if not plain_cache:
        monkeypatch.setattr(kinds, "DynamicLayer", None)
    examples, tokenizer = learner.encode(tasks[0].validation), learner.encoder.tokenizer

    def erratic(_, inputs, logits):
        """Reply in letters that follow from the whole prompt, and end now and then."""
        noise = (1e2 * logits / logits.std(dim=-1, keepdim=True)).sin()
        noise[..., tokenizer.all_special_ids] = -2
        noise[..., tokenizer.eos_token_id] = 4 * (noise[..., len(tokenizer) - 1] > 0.98) - 2
        return noise

    learner.model.double()
    learner.core.get_output_embeddings().register_forward_hook(erratic)
    found, alone = learner.predict(examples, 40), []
    for row in examples.rows:
        ids = torch.tensor([row["input_ids"]])
        new = learner.model.generate(input_ids=ids, max_new_tokens=40)[0, ids.shape[1] :]
        alone.append(tokenizer.decode(new, skip_special_tokens=True).strip())
    assert found == alone
    assert min(map(len, found)) < 8 < 17 < max(map(len, found))
