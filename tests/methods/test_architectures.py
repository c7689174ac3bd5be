"""The default configs on models that are not built like BERT, ViT or Llama."""

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError

SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 2, "initializer_range": 0.2}
TEXT = {"vocab_size": tiny.VOCAB + 1, "pad_token_id": 0, **SIZE}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def deberta_v3():
    positions = {"relative_attention": True, "share_att_key": True, "position_buckets": 4}
    config = tf.DebertaV2Config(
        pos_att_type=["p2c", "c2p"], pooler_hidden_size=16, num_labels=3, **positions, **TEXT
    )
    return tf.DebertaV2ForSequenceClassification(config)


def swin():
    stages = {"depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "initializer_range": 0.2}
    config = tf.SwinConfig(image_size=8, patch_size=1, embed_dim=16, num_labels=3, **stages)
    return tf.SwinForImageClassification(config)


def wav2vec2(**options):
    front = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [4, 3]}
    front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    front |= {"feat_extract_norm": "layer", "mask_time_prob": 0.0, "classifier_proj_size": 8}
    config = tf.Wav2Vec2Config(num_labels=3, **front, **SIZE, **options)
    return tf.Wav2Vec2ForSequenceClassification(config)


def llava():
    eye, text = tf.CLIPVisionConfig(image_size=8, patch_size=8, **SIZE), tf.LlamaConfig(**TEXT)
    config = tf.LlavaConfig(vision_config=eye, text_config=text, image_token_index=tiny.VOCAB)
    return tf.LlavaForConditionalGeneration(config)


def qwen2_moe():
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = tf.Qwen2MoeConfig(
        shared_expert_intermediate_size=8, num_key_value_heads=2, **experts, **TEXT
    )
    return tf.Qwen2MoeForCausalLM(config)


def build(kind):
    torch.manual_seed(0)
    return kind().eval()


def batch(kind, task):
    like = {deberta_v3: "roberta", swin: "vit", wav2vec2: "roberta"}.get(kind, "llama")
    inputs = tiny.batch(like, seed=task, task=task)
    if kind is wav2vec2:
        inputs["attention_mask"] = inputs["attention_mask"].repeat_interleave(8, dim=1)
        tone = (torch.arange(72) * (task + 1) + inputs.pop("input_ids")[:, :1]).sin()
        inputs["input_values"] = tone * inputs["attention_mask"]
    if kind is llava:
        inputs["input_ids"][:, 0] = tiny.VOCAB
        inputs["pixel_values"] = tiny.batch("vit")["pixel_values"]
    return inputs


def train(model, kind, task=0, steps=4):
    ab.attach(model, optimizer := tiny.adamw(model, lr=0.003), steps)
    for _ in range(steps):
        model.train()(**batch(kind, task)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


every_kind = pytest.mark.parametrize("kind", [deberta_v3, swin, wav2vec2, llava, qwen2_moe])


@every_kind
@pytest.mark.parametrize("config", [ab.LiftConfig, ab.AdaMSSConfig, ab.SDLoraConfig, ab.PFDConfig])
def test_a_default_config_trains_and_loads_again(kind, config, tmp_path):
    model, inputs = get_peft_model(build(kind), config()), batch(kind, 0)
    start = {name: p.clone() for name, p in tiny.trainable(model).items() if "ab_update" in name}
    before = model(**inputs).loss
    train(model, kind).save_pretrained(tmp_path)
    assert model(**inputs).loss < before
    assert any(not torch.equal(model.get_parameter(name), p) for name, p in start.items())
    loaded = PeftModel.from_pretrained(build(kind), tmp_path)
    assert_close(loaded(**inputs).logits, model(**inputs).logits, **CLOSE)


@every_kind
def test_pfd_answers_each_example_of_a_mixed_batch_as_it_would_alone(kind):
    model = get_peft_model(build(kind), ab.PFDConfig(lora_alpha=4, top_k=2))
    for task in range(2):
        if task:
            ab.next_task(model)
        ab.fit_means(tiny.disturb(model, seed=task), [batch(kind, task)])
    first, second = batch(kind, 0), batch(kind, 1)
    mixed = {name: torch.cat([first[name][:2], second[name][:2]]) for name in first}
    together, weights = model.eval()(**mixed).logits, ab.task_weights(model, mixed)
    assert weights.argmax(1).tolist() == [0, 0, 1, 1]
    for row in range(4):
        alone = {name: value[row : row + 1] for name, value in mixed.items()}
        if kind is wav2vec2:
            length = alone.pop("attention_mask").sum()
            alone["input_values"] = alone["input_values"][:, :length]
        assert_close(model(**alone).logits[0], together[row], **CLOSE)


def test_a_task_on_deberta_is_a_lora_on_its_positions_too():
    targets, inputs = ["query_proj", "key_proj", "value_proj"], batch(deberta_v3, 0)
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    lora = get_peft_model(build(deberta_v3), config).eval()
    model = get_peft_model(build(deberta_v3), ab.PFDConfig(target_modules=targets))
    for name, update in zip(lora.targeted_module_names, tiny.updates(model), strict=True):
        layer = lora.get_base_model().get_submodule(name)
        update.A.data, update.B.data = layer.lora_A.default.weight, layer.lora_B.default.weight / 4
    assert_close(model.eval()(**inputs).logits, lora(**inputs).logits, **CLOSE)


def test_pfd_routes_flattened_tokens():
    torch.manual_seed(0)
    base = tf.OPTForCausalLM(tf.OPTConfig(ffn_dim=24, word_embed_proj_dim=16, **TEXT))
    model = tiny.disturb(get_peft_model(base, ab.PFDConfig(target_modules="mlp", top_k=2)))
    ab.fit_means(model, [tiny.batch("llama", task=0)])
    ab.next_task(model)
    ab.fit_means(model, [tiny.batch("llama", task=1)])
    inputs = tiny.batch("llama")
    alone = [
        model.eval()(**{k: v[row, None] for k, v in inputs.items()}).logits for row in range(4)
    ]
    assert_close(model(**inputs).logits, torch.cat(alone), **CLOSE)


def longformer():
    return tf.LongformerModel(tf.LongformerConfig(attention_window=4, **TEXT))


@pytest.mark.parametrize(
    ("kind", "options", "remedy"),
    [
        (llava, {"target_modules": ["q_proj"]}, "vision_tower.*Leave target_modules out"),
        (wav2vec2, {"layers": [0]}, "layerdrop=0"),
        (longformer, {}, "Use SDLoraConfig"),
    ],
)
def test_what_pfd_cannot_route_is_refused_before_any_batch(kind, options, remedy):
    with pytest.raises(InputError, match=remedy):
        get_peft_model(build(kind), ab.PFDConfig(**options))
