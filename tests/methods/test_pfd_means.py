"""What PFD's means hold, what they give away, and what may be joined to them."""

import gc
import weakref

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.pfd import similarity
from adapterbook.methods.pfd.tasks import routing
from tiny import assert_same, logits


@pytest.mark.parametrize("stray", ["no backward", "cleared", "not finite", "no gradient"])
def test_means_come_only_from_examples_that_were_trained_on(stray):
    def trained(with_stray):
        model, bad = tiny.adapted("pfd", "vit", tasks=2), tiny.batch("vit", seed=7)
        optimizer = tiny.train(model, "vit", 1)
        if stray == "not finite":
            bad["pixel_values"][0, 0, 0, 0] = torch.nan
        with torch.set_grad_enabled(stray != "no gradient"):
            loss = model(**bad).loss if with_stray else None
        if with_stray and stray in ("cleared", "not finite"):
            loss.backward()
            optimizer.zero_grad()
        logits(model, "vit")
        tiny.train(model, "vit", 3, optimizer, start=1)
        return [update.state_dict() for update in tiny.updates(model)]

    assert_same(trained(True), trained(False))


def test_a_value_that_is_not_finite_never_reaches_the_means():
    model, batch = tiny.adapted("pfd", "vit"), tiny.batch("vit")
    ab.fit_means(model, [{name: tensor[1:] for name, tensor in batch.items()}])
    expected = [update.means.clone() for update in tiny.updates(model)]
    batch["pixel_values"][0] = torch.nan
    ab.fit_means(model, [batch])
    assert_close([update.means for update in tiny.updates(model)], expected)


def test_images_need_no_noise_and_leave_no_copy_of_their_means_in_the_optimiser():
    noisy, exact = (tiny.adapted("pfd", "vit", tasks=2, noise=noise) for noise in (1, 0))
    optimizer = tiny.train(noisy, "vit", 3)
    tiny.train(exact, "vit", 3)
    assert_same(noisy.state_dict(), exact.state_dict())
    assert not optimizer.param_groups[0]["adapterbook"]["memory"]["pfd"]


def writer():
    torch.manual_seed(0)
    size = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2}
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=30000, num_hidden_layers=1, **size)).eval()


def prompts(task, count=2, seed=0):
    """Four tokens that a task's prompts share, and four of each prompt's own."""
    own = torch.randint(
        100, 30000, (count, 4), generator=torch.Generator().manual_seed(seed + task)
    )
    return torch.cat([torch.arange(4).expand(count, 4) + 4 * task, own], dim=1)


@torch.no_grad()
def read_back(folder, count):
    """Find the tokens whose first features best explain the stored means, one at a time."""
    base, stored = writer(), load_file(folder / "adapter_model.safetensors")
    block = base.model.layers[0]
    inputs = block.input_layernorm(base.model.embed_tokens.weight)
    atoms = torch.cat([block.self_attn.q_proj(inputs), block.self_attn.v_proj(inputs)], dim=1)
    rest = mean = torch.cat([stored[key][0] for key in sorted(stored) if key.endswith(".means")])
    chosen = []
    for _ in range(count):
        chosen.append(int((atoms @ rest / atoms.norm(dim=1)).argmax()))
        rest = mean - torch.linalg.lstsq(atoms[chosen].T, mean).solution @ atoms[chosen]
    return set(chosen)


@pytest.mark.parametrize("way", ["fit_means", "many epochs"])
@pytest.mark.parametrize(("options", "found"), [({"noise": 0}, range(8, 9)), ({}, range(2))])
def test_prompts_cannot_be_read_back_by_default(way, options, found, tmp_path):
    model, ids = get_peft_model(writer(), ab.PFDConfig(**options)), prompts(0)
    if way == "fit_means":
        ab.fit_means(model, [{"input_ids": ids}])
    optimizer = tiny.adamw(model.train())
    for _ in range(20 * (way == "many epochs")):
        model(input_ids=ids, prompt_mask=torch.ones_like(ids)).logits.mean().backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    assert len(read_back(tmp_path, 16) & set(ids[:, 4:].flatten().tolist())) in found


@pytest.mark.parametrize("kind", ["l2", "cosine", "dot"])
def test_a_task_of_few_prompts_is_still_found_beside_one_of_many(kind):
    model = get_peft_model(writer(), ab.PFDConfig(similarity=kind))
    ab.fit_means(model, [{"input_ids": prompts(0, 3)}])
    ab.next_task(model)
    ab.fit_means(model, [{"input_ids": prompts(1, 200)}])
    for task in range(2):
        with routing(model) as calls:
            model.eval()(input_ids=prompts(task, 50, seed=9))
        assert torch.stack(list(calls[0].values()))[..., task].mean() > 0.9
    few, many = tiny.updates(model)[0].noise
    assert many < few / 1000


@pytest.mark.parametrize("kind", ["l2", "cosine", "gaussian"])
def test_noise_does_not_count_against_a_mean(kind):
    features, mean, noise = torch.randn(3, 1, 100_000, generator=torch.Generator().manual_seed(0))
    features, spread = (features + mean)[None], torch.ones_like(mean)
    noisy = similarity(kind, features, mean + noise, spread, noise.square().sum(1))
    assert_close(noisy, similarity(kind, features, mean, spread), atol=0, rtol=0.02)


def test_the_variances_of_a_few_prompts_are_not_stored():
    model = get_peft_model(writer(), ab.PFDConfig(similarity="gaussian"))
    ab.fit_means(model, [{"input_ids": prompts(0)}])
    assert all(len(update.variances.unique()) == 1 for update in tiny.updates(model))


def lora(**options):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)
    return tiny.disturb(get_peft_model(tiny.base("llama"), config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "differ in lm_head.weight"),
        ({"modules_to_save": ["embed_tokens"]}, "differ in model.embed_tokens.weight"),
        ({"modules_to_save": ["input_layernorm"]}, "differ in model.layers.0.input_layernorm"),
        ({"trainable_token_indices": [3, 4]}, "has trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "has alora_invocation_tokens"),
        ({"use_dora": True}, "has use_dora"),
        ({"lora_bias": True}, "has lora_bias"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_lora_that_is_more_than_its_blocks_is_refused(options, message):
    before = tiny.snapshot(model := tiny.adapted("pfd", "llama"))
    with pytest.raises(InputError, match=message):
        ab.combine(model, lora(), lora(**options))
    assert_same(model.state_dict(), before)


def test_the_models_own_trained_parts_count_too():
    with pytest.raises(InputError, match=r"differ in lm_head.weight"):
        ab.combine(tiny.adapted("pfd", "llama", modules_to_save=["lm_head"]), lora())


def test_embeddings_that_were_saved_but_not_changed_are_no_obstacle(tmp_path):
    (source := lora()).save_pretrained(tmp_path, save_embedding_layers=True)
    model = ab.combine(get_peft_model(tiny.base("llama"), ab.PFDConfig()), tmp_path)
    assert_close(logits(model, "llama"), logits(source, "llama"))


def test_a_task_without_means_is_refused_also_after_saving(tmp_path):
    model = ab.combine(get_peft_model(tiny.base("llama"), ab.PFDConfig()), lora(), lora())
    ab.fit_means(model, [tiny.batch("llama")])
    model.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(tiny.base("llama"), tmp_path)
    with pytest.raises(InputError, match="Task 0 has no means"):
        model.generate(input_ids=tiny.batch("llama")["input_ids"][:, :5], max_new_tokens=1)
    ab.fit_means(model, [tiny.batch("llama", task=1)], task=0)
    assert logits(model, "llama").isfinite().all()


def test_a_training_step_leaves_no_activations_behind():
    model, kept = tiny.adapted("pfd", "roberta"), []
    backbone = model.get_base_model().roberta
    backbone.register_forward_hook(lambda _, __, output: kept.append(weakref.ref(output[0])))
    tiny.train(model, "roberta", 3)
    gc.collect()
    assert [reference() for reference in kept] == [None] * 3
