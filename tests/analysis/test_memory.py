"""``training_memory`` against the peak of all that torch allocates in a step."""

from itertools import accumulate

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

import adapterbook as ab
import tiny
from adapterbook.errors import InputError

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
CONFIG = tf.LlamaConfig(num_hidden_layers=3, vocab_size=256, use_cache=False, **SHAPE)
CONFIGS = {
    "coto": lambda: LoraConfig(r=4, target_modules="all-linear"),
    "lift": lambda: ab.LiftConfig(r=4, refresh_every=3),
    "adamss": lambda: ab.AdaMSSConfig(r=4, segmentation="random"),
    "sd_lora": lambda: ab.SDLoraConfig(r=4),
    "pfd": lambda: ab.PFDConfig(r=4),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tf.LlamaForCausalLM(CONFIG).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def held(tensors):
    return sum({t.data_ptr(): t.nbytes for t in tensors if torch.is_tensor(t)}.values())


def measured_peak(model, method, length):
    """Return the peak of a second step, of two accumulated batches, and what the model holds."""
    ids = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < 4, -100)}
    optimizer = tiny.adamw(model.train())
    weights = held([*model.state_dict().values(), *model.buffers()])
    ab.attach(model, optimizer, 100, coto=ab.CoTo(start=1) if method == "coto" else None)
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        for batches in (1, 2):
            for _ in range(batches):
                model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return weights + max(accumulate(event.nbytes() for event in events)), weights


@pytest.mark.parametrize(
    ("method", "bits"),
    [("full", None), ("lift", None), ("pfd", "8bit"), *((name, "4bit") for name in CONFIGS)],
)
def test_the_count_is_close_to_a_measured_peak(folder, method, bits):
    options = {"quantization_config": bits and tf.BitsAndBytesConfig(**{f"load_in_{bits}": True})}
    model = tf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    model = model if method == "full" else get_peft_model(model, CONFIGS[method]())
    peak, weights = measured_peak(model, method, 48)
    counted = ab.training_memory(
        CONFIG, method, r=4, length=48, precision="fp32", quantisation=bits
    )
    assert counted["weights"] + counted["adapter"] == pytest.approx(weights, rel=0.02)
    assert sum(counted.values()) == pytest.approx(peak, rel=0.06)


def test_closed_tasks_are_held_but_do_not_train():
    one, five = (ab.training_memory(CONFIG, "sd_lora", tasks=tasks) for tasks in (1, 5))
    assert (five["adapter"], five["gradients"]) == (5 * one["adapter"], one["gradients"])


def test_quantised_weights_cannot_be_fully_fine_tuned():
    with pytest.raises(InputError, match="Quantised"):
        ab.training_memory(CONFIG, "full", quantisation="4bit")


@pytest.mark.parametrize("method", ["lift", "adamss"])
def test_experts_and_a_vision_tower_are_counted_as_the_adapter_finds_them(method):
    text = {"num_hidden_layers": 1, "num_key_value_heads": 2, "vocab_size": 256, **SHAPE}
    eye = {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4, **SHAPE}
    experts = tf.MixtralConfig(num_local_experts=3, **text)
    for config in (experts, tf.Gemma3Config(text_config=text, vision_config=eye)):
        base = tf.AutoModelForCausalLM.from_config(config)
        counted = ab.training_memory(config, method, r=4, precision="fp32")
        assert counted["weights"] == held(base.parameters())
        trained = tiny.trainable(get_peft_model(base, CONFIGS[method]())).values()
        assert counted["gradients"] == pytest.approx(held(trained), rel=0.05)
