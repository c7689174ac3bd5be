"""The methods on a bitsandbytes base, against the same base dequantised."""

import pytest
import torch
import transformers as tf
from peft import PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.base import Unhalved
from adapterbook.methods.bridge import method_of
from adapterbook.methods.weights import keep_unpacked

BITS = {
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    8: {"load_in_8bit": True},
}
every_method = pytest.mark.parametrize("method", tiny.FIVE)
our_methods = pytest.mark.parametrize("method", tiny.CONFIGS)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")

    def load(bits, kind="llama", dtype=torch.float32, **options):
        if not (folder / kind).exists():
            tiny.base(kind).save_pretrained(folder / kind)
        auto = tf.AutoModelForSequenceClassification if kind == "roberta" else None
        config = tf.BitsAndBytesConfig(**BITS[bits], **options)
        return (auto or tf.AutoModelForCausalLM).from_pretrained(
            folder / kind, quantization_config=config, device_map="cpu", dtype=dtype
        )

    return load


def trained(base, method, kind="llama"):
    """Train through LIFT's refreshes, AdaMSS's freezing, CoTo's gates, and a second task."""
    torch.manual_seed(0)
    model = get_peft_model(base, tiny.FIVE[method]())
    for task in range(1 + (method in tiny.CONTINUAL)):
        if task:
            ab.next_task(model)
        optimizer = torch.optim.SGD(tiny.trainable(model).values(), 0.2, momentum=0.5)
        ab.attach(model, optimizer, 4, coto=tiny.gates(method))
        tiny.train(model, kind, 4, optimizer, task=task)
    return model


@torch.no_grad()
def logits(model, kind="llama"):
    """In eval mode an 8-bit layer also rounds its input, which a dequantised one does not."""
    if not method_of(model):  # with AVX-512 BF16, bitsandbytes's kernel needs a wider model
        keep_unpacked(model)
    for layer in model.eval().modules():
        layer.training = type(layer).__name__ == "Linear8bitLt"
    return model(**tiny.batch(kind, seed=99)).logits


@every_method
@pytest.mark.parametrize("bits", BITS)
def test_training_matches_the_dequantised_base_and_its_file_loads_on_both(
    load, bits, method, tmp_path
):
    model, reference = trained(load(bits), method), trained(load(bits).dequantize(), method)
    assert_close(logits(model), logits(reference), atol=1e-4, rtol=1e-4)
    assert (logits(model) - logits(load(bits))).abs().max() > 0.01
    model.save_pretrained(tmp_path)
    tiny.assert_same(logits(PeftModel.from_pretrained(load(bits), tmp_path)), logits(model))
    plain = PeftModel.from_pretrained(load(bits).dequantize(), tmp_path)
    plain = plain if method == "pfd" else plain.merge_and_unload()
    assert_close(logits(plain), logits(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["lift", "adamss"])
def test_layers_with_biases_that_were_conv1d(load, method):
    bases = load(4, "gpt2"), load(4, "gpt2").dequantize()
    assert_close(*(logits(trained(b, method, "gpt2"), "gpt2") for b in bases), atol=1e-4, rtol=1e-4)


@every_method
@pytest.mark.parametrize("bits", BITS)
def test_no_dequantised_weight_is_kept_for_the_backward_pass(load, bits, method):
    model, kept = get_peft_model(load(bits), tiny.FIVE[method]()).train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(**tiny.batch("llama"))
    floats = [t for t in (*kept, *model.state_dict().values()) if t.is_floating_point()]
    assert kept
    assert not {tuple(t.shape) for t in floats} & {(16, 16), (8, 16), (16, 8), (24, 16), (16, 24)}


@our_methods
def test_trls_cast_to_bf16_leaves_the_adapter_as_it_was(load, method):
    base = load(4, "roberta", torch.bfloat16, llm_int8_skip_modules=["classifier"])
    model = tiny.disturb(get_peft_model(base, tiny.CONFIGS[method]()))
    if method == "sd_lora":
        tiny.train(model, "roberta", 1)
        ab.next_task(model, 2)
    before = tiny.snapshot(model)
    for parameter in tiny.trainable(model).values():
        parameter.data = parameter.data.to(torch.bfloat16)
    tiny.assert_same(tiny.snapshot(model), before)
    tiny.train(model, "roberta", 1, classes=(3, 5) if method == "sd_lora" else (0, 3))
    assert all(p.isfinite().all() for p in tiny.trainable(model).values())
    plain = get_peft_model(tiny.base("llama"), tiny.CONFIGS[method]())
    assert not any(isinstance(p, Unhalved) for p in plain.parameters())


@pytest.mark.parametrize("method", ["lift", "adamss", "sd_lora"])
def test_merging_is_refused_with_the_way_to_do_it(load, method):
    model = tiny.disturb(get_peft_model(load(4), tiny.CONFIGS[method]()))
    before = logits(model)
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(InputError, match=r"base.dequantize\(\)"):
            merge()
    tiny.assert_same(logits(model), before)


@pytest.mark.parametrize("method", ["adamss", "sd_lora"])
def test_an_export_gives_the_same_outputs_on_the_quantised_base(load, method, tmp_path):
    ab.export_lora(model := trained(load(4), method), tmp_path)
    exported = PeftModel.from_pretrained(load(4), tmp_path)
    assert_close(logits(exported), logits(model), atol=1e-4, rtol=1e-4)


def test_values_that_replace_a_quantised_weight_are_refused_on_the_original(load, tmp_path):
    get_peft_model(load(4), ab.LiftConfig(r=1)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="quantised only as it was in training"):
        PeftModel.from_pretrained(tiny.base("llama"), tmp_path)


def test_a_quantised_head_is_refused(load):
    with pytest.raises(InputError, match=r"llm_int8_skip_modules=\['classifier'\]"):
        get_peft_model(load(4, "roberta", llm_int8_skip_modules=[]), ab.SDLoraConfig())


def test_a_new_head_that_bitsandbytes_cannot_run_is_refused_and_the_remedy_works(tmp_path):
    tiny.base("roberta").roberta.save_pretrained(tmp_path)

    def adapt(**options):
        config = tf.BitsAndBytesConfig(load_in_4bit=True, **options)
        base = tf.AutoModelForSequenceClassification.from_pretrained(
            tmp_path, quantization_config=config
        )
        return get_peft_model(base, ab.SDLoraConfig())

    with pytest.raises(InputError, match=r"llm_int8_skip_modules=\['classifier'\]"):
        adapt()
    assert logits(adapt(llm_int8_skip_modules=["classifier"]), "roberta").isfinite().all()


def test_a_weight_that_bitsandbytes_has_repacked_is_read_rightly():
    from bitsandbytes.functional import _convert_weight_packed_for_cpu
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    layer, x = Linear4bit(64, 32).to("cpu"), torch.randn(3, 64)
    expected, weight = layer(x), layer.weight
    weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    layer.support_avx512bf16_for_cpu = True
    model = get_peft_model(torch.nn.Sequential(layer), ab.LiftConfig(r=1, target_modules=["0"]))
    assert_close(model.eval()(x), expected, atol=0.02, rtol=0)  # repacking rounds the scales
    with model.disable_adapter():
        assert_close(model(x), expected, atol=0.02, rtol=0)
    assert not weight.quant_state.packing_format_for_cpu
