"""An export is a stock LoRA that gives the same outputs on a fresh base, and harms no file."""

import json
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
import transformers as tf
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import adapterbook as ab
import altered_bases
import tiny
from adapterbook.errors import InputError
from adapterbook.methods import export
from tiny import CONFIGS, logits

both = pytest.mark.parametrize("method", ["adamss", "sd_lora"])
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def exported(model, base, folder):
    ab.export_lora(model, folder)
    return PeftModel.from_pretrained(base, folder, strict_adapter_check="error")


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@both
@pytest.mark.parametrize("kind", tiny.MODELS)
def test_an_export_is_a_stock_lora_with_the_same_outputs(method, kind, tmp_path):
    model = tiny.adapted(method, kind, tasks=2, r=5, target_modules="all-linear")
    if grown := method == "sd_lora" and kind in ("vit", "dinov2", "roberta"):
        ab.next_task(tiny.disturb(model), new_classes=2)
    base = tiny.base(kind, classes=5 if grown else 3)
    base.base_model.load_state_dict(tiny.base(kind).base_model.state_dict())
    assert_close(logits(exported(model, base, tmp_path), kind), logits(model, kind), **CLOSE)
    assert config_in(tmp_path)["peft_type"] == "LORA"


@pytest.mark.parametrize(
    ("method", "task", "message"),
    [
        ("lift", None, "no LoRA form"),
        ("pfd", None, "one of this model's 2 tasks"),
        ("pfd", 2, "no task 2"),
        ("sd_lora", 0, "only PFD by task"),
    ],
)
def test_what_is_not_one_lora_is_refused(method, task, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ab.export_lora(tiny.adapted(method, "vit", tasks=2), tmp_path / "out", task)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "roberta"])
@pytest.mark.parametrize(("tasks", "task"), [(1, None), (3, 0), (3, -1)])
def test_a_task_of_pfd_answers_as_when_its_route_is_forced(kind, tasks, task, tmp_path):
    ab.export_lora(model := tiny.adapted("pfd", kind, tasks=tasks), tmp_path, task)
    with ab.routing(model, force=task):
        expected = logits(model, kind)
    plain = PeftModel.from_pretrained(tiny.base(kind), tmp_path)
    assert_close(logits(plain, kind), expected, **CLOSE)


def test_a_pfd_head_that_reads_the_mean_of_tokens_is_refused(tmp_path):
    tiny.train(model := get_peft_model(tiny.base("roberta"), ab.PFDConfig()), "roberta", 3)
    ab.next_task(model, new_classes=2)
    tiny.train(model, "roberta", 3, classes=(3, 5))
    with pytest.raises(InputError, match="mean of a text's tokens"):
        ab.export_lora(model, tmp_path, task=0)


def test_layers_of_unequal_rank_get_one_rank_and_one_alpha(tmp_path):
    model = tiny.adapted("adamss", "llama", r=5, target_modules="all-linear")
    ranks = {len(update.factors()[0]) for update in tiny.updates(model)}
    assert len(ranks) > 1
    ab.export_lora(model, tmp_path)
    config, tensors = config_in(tmp_path), load_file(tmp_path / "adapter_model.safetensors")
    assert config["rank_pattern"] == config["alpha_pattern"] == {}
    assert (
        {len(t) for key, t in tensors.items() if "lora_A" in key} == {config["r"]} == {max(ranks)}
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("merged", [False, True])
def test_biases_of_only_some_targets_load_and_merge(merged, tmp_path):
    def base():
        model = tiny.base("roberta")
        model.roberta.encoder.layer[0].attention.self.value.bias = None
        return model

    model = tiny.disturb(get_peft_model(base(), CONFIGS["adamss"]()))
    expected = logits(model, "roberta")
    if merged:
        model.merge_adapter()
    before = tiny.snapshot(model)
    stock = exported(model, base(), tmp_path)
    tiny.assert_same(tiny.snapshot(model), before)
    assert_close(logits(stock, "roberta"), expected, **CLOSE)
    assert_close(logits(stock.merge_and_unload(), "roberta"), expected, **CLOSE)


@both
@pytest.mark.parametrize("case", altered_bases.CASES)
def test_what_the_checkpoint_lacks_is_exported(method, case, tmp_path):
    (kind, targets), folder = altered_bases.CASES[case], tmp_path / "base"
    altered_bases.save(case, folder)
    config = CONFIGS[method](target_modules=targets)
    model = tiny.disturb(get_peft_model(altered_bases.load(case, folder, 0), config))
    stock = exported(model, altered_bases.load(case, folder, 1), tmp_path / "out")
    assert_close(logits(stock, kind), logits(model, kind), **CLOSE)
    assert_close(logits(stock.merge_and_unload(), kind), logits(model, kind), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_what_the_checkpoint_holds_is_not(dtype, tmp_path):
    tiny.base("llama").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)
    ab.export_lora(get_peft_model(base, CONFIGS["sd_lora"]()), tmp_path / "out")
    written = {"README.md", "adapter_config.json", "adapter_model.safetensors"}
    assert set(files(tmp_path / "out")) == written
    assert all(".lora_" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))


@both
@pytest.mark.parametrize(
    ("kind", "saved", "unfrozen"),
    [
        ("llama", ["embed_tokens", "lm_head", "input_layernorm"], ()),
        ("gpt2", ["wte"], ("bias",)),
        ("t5", None, ("shared.weight",)),
        ("vit", None, ("cls_token", "layernorm.weight", "base_layer.weight")),
    ],
)
def test_modules_trained_whole_or_in_place(method, kind, saved, unfrozen, tmp_path):
    model = get_peft_model(tiny.base(kind), CONFIGS[method](modules_to_save=saved))
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= name.endswith(unfrozen)
    expected = logits(tiny.disturb(model), kind)
    assert_close(logits(exported(model, tiny.base(kind), tmp_path), kind), expected, **CLOSE)


def test_batch_statistics_and_a_name_that_ends_another(tmp_path):
    def base():
        torch.manual_seed(0)
        inner = nn.Sequential(OrderedDict(norm=nn.BatchNorm1d(4), mix=nn.Linear(4, 4)))
        return nn.Sequential(OrderedDict(norm=nn.BatchNorm1d(4), inner=inner, out=nn.Linear(4, 3)))

    model = tiny.disturb(get_peft_model(base(), CONFIGS["sd_lora"](target_modules="^out")))
    model.train()(x := 3 + torch.randn(5, 4))
    assert_close(exported(model, base(), tmp_path).eval()(x), model.eval()(x), **CLOSE)


@both
def test_each_of_several_adapters_is_exported_alone(method, tmp_path):
    model = get_peft_model(tiny.base("roberta"), CONFIGS[method](), "first")
    model.add_adapter("second", CONFIGS[method](modules_to_save=["embeddings"], r=1))
    model.add_adapter("third", CONFIGS[method](target_modules=["key"]))
    for seed, name in enumerate(model.peft_config):
        model.set_adapter(name)
        tiny.disturb(model, seed)
    for name in model.peft_config:
        model.set_adapter(name)
        stock = exported(model, tiny.base("roberta"), tmp_path)
        assert_close(logits(stock, "roberta"), logits(model, "roberta"), **CLOSE)


@both
@pytest.mark.parametrize("name", ["A", "B", "lora_A"])
def test_an_adapter_named_like_a_tensor(method, name, tmp_path):
    model = tiny.disturb(get_peft_model(tiny.base("roberta"), CONFIGS[method](), name))
    stock = exported(model, tiny.base("roberta"), tmp_path)
    assert_close(logits(stock, "roberta"), logits(model, "roberta"), **CLOSE)


LOAD = """
import json, sys, torch, transformers, peft
base, folder = sys.argv[1:]
names = dict(enumerate(json.load(open(f"{folder}/labels.json"))))
auto = transformers.AutoModelForSequenceClassification
model = peft.PeftModel.from_pretrained(auto.from_pretrained(base, id2label=names), folder)
assert "adapterbook" not in sys.modules
print(json.dumps([names[0], names[4], model(torch.tensor([[3, 4, 5]])).logits.tolist()]))
"""


def test_a_grown_head_and_its_names_load_without_this_package(tmp_path):
    altered_bases.save("pooler", folder := tmp_path / "base")
    base = altered_bases.load("pooler", folder, 0)
    base.config.id2label = {0: "très bien", 1: "bof", 2: "nul"}
    model = tiny.disturb(get_peft_model(base, CONFIGS["sd_lora"](task_type="SEQ_CLS")))
    ab.next_task(model, new_classes=2)
    ab.export_lora(tiny.disturb(model).eval(), tmp_path / "out")
    printed = subprocess.check_output([sys.executable, "-c", LOAD, folder, tmp_path / "out"])
    *names, found = json.loads(printed)
    assert names == ["très bien", "LABEL_4"]
    assert_close(torch.tensor(found), model(torch.tensor([[3, 4, 5]])).logits, **CLOSE)


def test_only_an_earlier_export_is_replaced(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    ab.export_lora(tiny.adapted("sd_lora", "roberta"), tmp_path)
    assert "labels.json" in files(tmp_path)
    model = tiny.adapted("sd_lora", "llama")
    stock = exported(model, tiny.base("llama"), tmp_path)
    assert_close(logits(stock, "llama"), logits(model, "llama"), **CLOSE)
    assert "labels.json" not in files(tmp_path)
    assert files(tmp_path)["README.md"] == b"mine"


@pytest.mark.parametrize("present", ["adapter", "labels", "edited labels"])
def test_other_files_are_never_overwritten(present, tmp_path):
    model = tiny.adapted("sd_lora", "roberta")
    if present == "edited labels":
        ab.export_lora(model, tmp_path)
    if present == "adapter":
        model.save_pretrained(tmp_path)
    else:
        (tmp_path / "labels.json").write_text('["mine"]')
    before = files(tmp_path)
    with pytest.raises(InputError, match=r"\.json is not part of an earlier export"):
        ab.export_lora(tiny.disturb(model), tmp_path)
    assert files(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    ab.export_lora(tiny.adapted("sd_lora", "roberta"), tmp_path)
    before = files(tmp_path)
    monkeypatch.setattr(export, "save_file", full)
    with pytest.raises(InputError, match="No space left"):
        ab.export_lora(tiny.adapted("adamss", "roberta"), tmp_path)
    assert files(tmp_path) == before


def test_dequantised_layers_count_as_the_base_model_also_outside_its_blocks(tmp_path):
    size = {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.OPTConfig(vocab_size=40, word_embed_proj_dim=8, **size)  # so it projects in and out
    tf.OPTForCausalLM(config).save_pretrained(tmp_path / "base")
    four_bits = tf.BitsAndBytesConfig(load_in_4bit=True)
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=four_bits)
    (model := get_peft_model(base.dequantize(), ab.SDLoraConfig())).save_pretrained(
        tmp_path / "own"
    )
    ab.export_lora(model, tmp_path / "lora")
    for folder, mark in (("own", ".ab_update."), ("lora", ".lora_")):
        assert all(
            mark in key for key in load_file(tmp_path / folder / "adapter_model.safetensors")
        )
