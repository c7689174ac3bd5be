import pytest
import torch
import transformers as tf
from peft import PeftModel
from safetensors.torch import load_file, save_file

import tiny
from adapterbook.errors import InputError
from adapterbook.methods.targets import block_of, find_heads, find_targets


@pytest.mark.parametrize(
    ("kind", "default", "attention", "mlp"),
    [
        ("vit", 4, 8, 4),
        ("dinov2", 4, 8, 4),
        ("roberta", 4, 8, 4),
        ("t5", 12, 24, 8),
        ("llama", 4, 8, 6),
        ("gpt2", 2, 4, 4),
    ],
)
def test_roles(kind, default, attention, mlp):
    model = tiny.base(kind)
    found = [find_targets(model, names) for names in (None, "attention", ["mlp"], "all-linear")]
    assert list(map(len, found)) == [default, attention, mlp, attention + mlp]
    assert set(found[0]) < set(found[1])
    assert find_heads(model) == ([] if kind in ("t5", "llama", "gpt2") else ["classifier"])


def test_names_and_patterns():
    model, name = tiny.base("llama"), "model.layers.1.self_attn.k_proj"
    for names in ([name], ["1.self_attn.k_proj"], r".*\.1\..*k_proj"):
        assert find_targets(model, names) == [name]


def test_a_head_with_a_fresh_pooler_is_found_whole():
    with torch.device("meta"):
        model = tf.DebertaV2ForSequenceClassification(tf.DebertaV2Config(num_hidden_layers=1))
    assert find_heads(model) == ["pooler", "classifier"]


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("text_model.encoder.layers.3.self_attn.q_proj", "text_model.encoder.layers.3"),
        ("decoder.block.10.layer.1.EncDecAttention.q", "decoder.block.10"),
        ("encoder.layers.2.blocks.5.attention.query", "encoder.layers.2.blocks.5"),
        (
            "up_blocks.1.attentions.0.transformer_blocks.2.attn1.to_out.0",
            "up_blocks.1.attentions.0.transformer_blocks.2",
        ),
        ("pooler.dense", ""),
    ],
)
def test_blocks(name, block):
    assert block_of(name) == block


def test_one_bad_name_is_an_error_with_a_suggestion():
    with pytest.raises(InputError, match=r"'v_prj'\. Did you mean 'v_proj'"):
        find_targets(tiny.base("llama"), ["q_proj", "v_prj"])
    with pytest.raises(InputError, match="Did you mean 'classifier'"):
        tiny.adapted("lift", "vit", modules_to_save=["clasifier"])
    with pytest.raises(InputError, match="Pass target_modules, choosing from: 0"):
        find_targets(torch.nn.Sequential(torch.nn.Linear(2, 2)))


def test_part_of_a_fused_layer_is_refused():
    with torch.device("meta"):
        grouped = tf.Phi3ForCausalLM(tf.Phi3Config(num_hidden_layers=1, num_key_value_heads=8))
    for model, fused in ((tiny.base("gpt2"), "c_attn"), (grouped, "qkv_proj")):
        for names in (["query", "value"], ["q_proj", "v_proj"]):
            with pytest.raises(InputError, match=f"Target '{fused}' to adapt them all"):
                find_targets(model, names)


def test_latent_attention_has_defaults_and_layers_that_never_run_are_no_targets():
    with torch.device("meta"):
        latent = tf.DeepseekV3Model(tf.DeepseekV3Config(num_hidden_layers=1))
        wavlm = tf.WavLMModel(tf.WavLMConfig(num_hidden_layers=1, mask_time_prob=0.0))
    assert find_targets(latent) == ["layers.0.self_attn.q_b_proj", "layers.0.self_attn.kv_b_proj"]
    with pytest.raises(InputError, match="choosing from: intermediate_dense, output_dense, proj"):
        find_targets(wavlm)


@pytest.mark.parametrize("method", tiny.CONFIGS)
def test_an_adapter_loads_after_transformers_has_renamed_its_layers(method, tmp_path):
    def as_before(text):
        text = text.replace("vit.layers.", "vit.encoder.layer.").replace("o_proj", "output.dense")
        for letter, word in zip("qkv", ("query", "key", "value"), strict=True):
            text = text.replace(f"{letter}_proj", f"attention.{word}")
        return text.replace("mlp.fc1", "intermediate.dense").replace("mlp.fc2", "output.dense")

    (model := tiny.adapted(method, "vit", tasks=2)).save_pretrained(tmp_path)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(as_before(config.read_text()))
    assert "vit.encoder.layer.0.attention.attention.query" in config.read_text()
    save_file({as_before(key): t.clone() for key, t in load_file(weights).items()}, weights)
    loaded = PeftModel.from_pretrained(tiny.base("vit"), tmp_path)
    tiny.assert_same(tiny.logits(loaded, "vit"), tiny.logits(model, "vit"))
