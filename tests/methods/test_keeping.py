"""Nothing that an adapter needs is lost on its way through a file, a batch or a merge."""

import copy
import pickle

import pytest
import torch
import transformers as tf
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from tiny import CONFIGS, assert_same, logits

every_method = pytest.mark.parametrize("method", CONFIGS)


@every_method
@pytest.mark.parametrize(
    "name", ["A", "B", "alpha", "shape", "indices", "open_weight", "names", "counts"]
)
def test_an_adapter_named_like_a_tensor_spoils_no_file(method, name, tmp_path):
    model = tiny.adapted(method, "roberta")
    expected = {"": logits(model, "roberta")}
    model.add_adapter(name, CONFIGS[method]())
    model.set_adapter(name)
    expected[name] = logits(tiny.disturb(model, seed=5), "roberta")
    model.save_pretrained(tmp_path)
    for folder, wanted in expected.items():
        loaded = PeftModel.from_pretrained(tiny.base("roberta"), tmp_path / folder)
        assert_same(logits(loaded, "roberta"), wanted)


@pytest.mark.parametrize("name", ["weight", "keys", "v1.0"])
def test_a_name_that_peft_would_take_for_a_part_of_a_layer_is_refused(name):
    with pytest.raises(InputError, match="cannot name an adapter"):
        get_peft_model(tiny.base("roberta"), CONFIGS["lift"](), name)


@every_method
@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_each_row_of_a_batch_gets_the_adapter_named_for_it(method, kind):
    model = tiny.adapted(method, kind, tasks=2, task_type=tiny.TASK_TYPES[kind])
    alone = {"default": logits(model, kind), "__base__": logits(tiny.base(kind), kind)}
    if method != "pfd":
        model.add_adapter("other", CONFIGS[method](task_type=tiny.TASK_TYPES[kind]))
        model.set_adapter("other")
        alone["other"] = logits(tiny.disturb(model, seed=5), kind)
    names = [*alone, *alone][:4]
    mixed = model.eval()(**tiny.batch(kind, seed=99), adapter_names=names).logits
    expected = torch.stack([alone[name][row] for row, name in enumerate(names)])
    assert_close(mixed, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="Unknown adapter"):
        model(**tiny.batch(kind), adapter_names=["defualt"] * 4)


@every_method
def test_a_pooler_that_the_checkpoint_lacks_is_saved_and_not_trained(method, tmp_path):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.BertConfig(vocab_size=tiny.VOCAB, intermediate_size=24, num_labels=3, **size)
    tf.BertForMaskedLM(config).save_pretrained(tmp_path / "base")

    def load():
        return tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")

    tiny.train(model := get_peft_model(load(), CONFIGS[method]()), "roberta", 3)
    assert not any("pooler" in name for name in tiny.trainable(model))
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(load(), tmp_path / "adapter")
    assert_same(logits(loaded, "roberta"), logits(model, "roberta"))
    if method != "pfd":
        loaded.merge_and_unload().save_pretrained(tmp_path / "base")
        assert_close(logits(load(), "roberta"), logits(model, "roberta"))


@every_method
def test_a_head_on_a_bf16_base_trains_in_float32(method):
    model = get_peft_model(tiny.base("roberta").bfloat16(), CONFIGS[method]())
    before = tiny.snapshot(model)
    ab.attach(model, optimizer := tiny.adamw(model, lr=1e-5), 2)
    tiny.train(model, "roberta", 2, optimizer)
    head = {name: p for name, p in tiny.trainable(model).items() if "classifier" in name}
    assert len(head) == 4
    assert all(p.dtype == torch.float32 and (p != before[name]).all() for name, p in head.items())


@pytest.mark.parametrize("method", ["lift", "pfd"])
def test_values_that_hold_for_one_base_refuse_its_sibling_but_not_its_rounding(method, tmp_path):
    tiny.adapted(method, "llama").save_pretrained(tmp_path)
    PeftModel.from_pretrained(tiny.base("llama").bfloat16(), tmp_path)
    with pytest.raises(InputError, match="weights differ"):
        PeftModel.from_pretrained(tiny.disturb(tiny.base("llama"), size=0.005), tmp_path)


@every_method
def test_a_missing_head_or_a_cut_config_is_refused_by_name(method, tmp_path):
    tiny.adapted(method, "vit").save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    kept = {k: v.clone() for k, v in load_file(file).items() if not k.endswith("bias")}
    save_file(kept, file)
    with pytest.raises(InputError, match=r"adapter_model.safetensors does not fit.*lacks"):
        PeftModel.from_pretrained(tiny.base("vit"), tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "AD')
    with pytest.raises(InputError, match=r"adapter_config.json is cut short"):
        PeftModel.from_pretrained(tiny.base("vit"), tmp_path)


@pytest.mark.parametrize(
    "config", [ab.LiftConfig(target_modules="mlp"), ab.SDLoraConfig(target_modules="all-linear")]
)
def test_fused_experts_are_not_left_out_in_silence(config):
    size = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    base = tf.MixtralForCausalLM(tf.MixtralConfig(**size, **heads))
    with pytest.raises(InputError, match="experts in one tensor"):
        get_peft_model(base, config)
    assert (
        len(adapted_modules(get_peft_model(base, ab.LiftConfig(r=1, target_modules="attention"))))
        == 4
    )


@every_method
@pytest.mark.parametrize("block", [0, 1])  # the first holds SD-LoRA's magnitudes
def test_an_adapter_loads_on_a_base_that_is_partly_on_disk(method, block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes a copy of the offloaded weights under this folder
    tiny.base("llama").save_pretrained(tmp_path / "base")
    (model := tiny.adapted(method, "llama", tasks=2)).save_pretrained(tmp_path / "adapter")
    parts = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    places = dict.fromkeys([*parts, f"model.layers.{1 - block}"], "cpu")
    places[f"model.layers.{block}"] = "disk"
    base = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", device_map=places, offload_folder=tmp_path / "first"
    )
    places = {f"base_model.model.{name}": place for name, place in places.items()}
    loaded = PeftModel.from_pretrained(
        base, tmp_path / "adapter", device_map=places, offload_folder=tmp_path / "second"
    )
    assert_close(logits(loaded, "llama"), logits(model, "llama"), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="without offloading"):
        ab.export_lora(loaded, tmp_path / "lora")


@pytest.mark.parametrize("from_root", [False, True])
def test_a_base_on_disk_is_refused_where_peft_would_overwrite_it(from_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.base("llama").save_pretrained("base")
    tiny.adapted("lift", "llama").save_pretrained("adapter")
    before, places = (tmp_path / "base/model.safetensors").read_bytes(), {"model": "disk"}
    base = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base" if from_root else "base",
        device_map=places | {"lm_head": "cpu"},
        offload_folder="first",
    )
    monkeypatch.chdir(tmp_path.anchor if from_root else tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        PeftModel.from_pretrained(base, tmp_path / "adapter", offload_folder=tmp_path / "second")
    assert (tmp_path / "base/model.safetensors").read_bytes() == before


@every_method
@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_a_model_can_be_sent_to_another_process(method, kind):
    tiny.train(model := tiny.adapted(method, kind, tasks=2), kind, 2)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same(logits(twin, kind), logits(model, kind))


@every_method
def test_a_target_whose_name_ends_another_modules_leaves_that_alone(method):
    base = torch.nn.ModuleDict({"out": torch.nn.Linear(8, 12)})
    base["inner"] = torch.nn.ModuleDict({"out": torch.nn.Linear(8, 12)})
    model = get_peft_model(base, CONFIGS[method](target_modules="^out"))
    (layer,) = adapted_modules(model).values()
    assert (layer.in_features, layer.out_features) == (8, 12)
    assert layer is base["out"]


@every_method
def test_positions_that_were_drawn_for_another_image_size_are_saved(method, tmp_path):
    tiny.base("vit").save_pretrained(tmp_path / "base")
    pixels, options = torch.randn(2, 3, 12, 12), {"image_size": 12, "ignore_mismatched_sizes": True}

    def load():
        return tf.AutoModelForImageClassification.from_pretrained(tmp_path / "base", **options)

    model = tiny.disturb(get_peft_model(load(), CONFIGS[method]())).eval()
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(load(), tmp_path / "adapter")
    assert_same(loaded(pixel_values=pixels).logits, model(pixel_values=pixels).logits)
