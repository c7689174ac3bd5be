import copy
import itertools

import numpy as np
import pytest
import torch
import transformers as tf
from peft import HiraConfig, LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, base_of, method_of
from adapterbook.methods.coto import draw, switched_off
from adapterbook.methods.targets import block_of, find_heads, find_targets
from tiny import assert_same, logits

ADAPTERS = {
    "lora": LoraConfig,
    "dora": lambda **kw: LoraConfig(use_dora=True, **kw),
    "hira": HiraConfig,
}


def stock(adapter="lora", kind="vit", layers=4, **options):
    torch.manual_seed(0)
    base = tiny.base(kind, layers=layers)
    options |= {"target_modules": find_targets(base), "fan_in_fan_out": kind == "gpt2"}
    return tiny.disturb(get_peft_model(base, ADAPTERS[adapter](r=2, **options)))


def learning(model):
    """The adapted modules that got a gradient."""
    layers = adapted_modules(model).items()
    return {n for n, layer in layers if any(p.grad is not None for p in layer.parameters())}


@pytest.mark.parametrize("schedule", ["linear", "sine", "exponential"])
@pytest.mark.parametrize("start", [0.0, 0.1])
def test_the_probability_climbs_from_its_start_to_one(schedule, start):
    p = [ab.CoTo(schedule=schedule, start=start).probability(t, 101) for t in range(101)]
    assert p[0] == start
    assert p == sorted(p)
    assert p[75] < 1 == p[76]


def test_the_schedules_have_the_published_values():
    def at(step):
        return [
            ab.CoTo(schedule=s).probability(step, 8000) for s in ("exponential", "linear", "sine")
        ]

    assert at(3000)[1] == 0.5
    assert at(2000) == pytest.approx([0.23, 1 / 3, 0.50], abs=0.005)
    assert at(4000) == pytest.approx([0.55, 2 / 3, 0.87], abs=0.005)


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_draws_follow_independent_gates_given_that_one_is_on(p):
    draws = np.array([draw(3, p, seed=0, step=t) for t in range(6000)])
    for pattern in itertools.product([False, True], repeat=3):
        on = sum(pattern)
        chance = p**on * (1 - p) ** (3 - on) / (1 - (1 - p) ** 3) if on else 0
        assert (draws == pattern).all(1).mean() == pytest.approx(chance, abs=0.02 if on else 0)


def test_the_extreme_probabilities():
    draws = np.array([draw(12, 0.0, seed=0, step=t) for t in range(200)])
    assert (draws.sum(1) == 1).all()
    assert draws.any(0).all()
    assert draw(12, 1.0, seed=0, step=0).all()


def test_starting_at_one_is_plain_lora_with_its_dropout():
    states = []
    for coto in (None, ab.CoTo(start=1)):
        tiny.train(model := stock(lora_dropout=0.3), "vit", 5, coto=coto)
        states.append(model.state_dict())
    assert_same(*states)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("kind", tiny.MODELS)
def test_a_closed_gate_is_the_base_layer_and_evaluation_has_none(adapter, kind):
    model = stock(adapter, kind)
    whole, names = logits(model, kind), set(adapted_modules(model))
    with switched_off(model, names):
        assert_same(logits(model, kind), logits(tiny.base(kind, layers=4), kind))
    ab.attach(model, tiny.adamw(model), 10, coto=ab.CoTo())
    assert_same(logits(model, kind), whole)
    gated = model.train()(**tiny.batch(kind, 99))
    gated.loss.backward()
    on = learning(model)
    (block,) = set(map(block_of, on))
    assert on == {name for name in names if block_of(name) == block}
    with switched_off(model, names - on):
        assert_close(logits(model, kind), gated.logits)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_skipped_adapter_and_its_moments_do_not_move(adapter, set_to_none):
    model = stock(adapter).train()
    ab.attach(model, optimizer := tiny.adamw(model), 40, coto=ab.CoTo(start=0.5))
    skipped_with_momentum = 0
    for step in range(6):
        before = {p: copy.deepcopy((p.data, optimizer.state[p])) for p in model.parameters()}
        model(**tiny.batch("vit", step)).loss.backward()
        gates = draw(4, ab.CoTo(start=0.5).probability(step, 40), 0, step)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        for name, parameter in tiny.trainable(model).items():
            if gates[int(block_of(name).split(".")[-1])]:
                assert not torch.equal(parameter, before[parameter][0])
            else:
                assert_same((parameter.data, optimizer.state[parameter]), before[parameter])
                skipped_with_momentum += bool(optimizer.state[parameter])
    assert skipped_with_momentum


def test_a_draw_holds_for_a_step_and_uses_no_global_randomness():
    model = stock().train()
    state = torch.get_rng_state()
    ab.attach(model, optimizer := tiny.adamw(model), 8, coto=ab.CoTo(group="module"))
    seen = []
    for step in range(8):
        for _ in range(2):
            optimizer.zero_grad()
            model(**tiny.batch("vit", step)).loss.backward()
            seen.append(learning(model))
        optimizer.step()
    assert seen[::2] == seen[1::2]
    assert (len(seen[0]), len(seen[-1])) == (1, 8)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    results = []
    for checkpointing in (False, True):
        model = stock()
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        ab.attach(model, tiny.adamw(model), 10, coto=ab.CoTo(start=0.5))
        results.append(tiny.gradients(model, tiny.batch("vit")))
    assert 0 < len(results[0]) < len(tiny.trainable(model))
    assert_close(*results)


def test_the_head_is_never_gated_and_the_result_is_a_stock_adapter(tmp_path):
    model = stock(modules_to_save=find_heads(tiny.base("vit")))
    attachment = ab.attach(model, optimizer := tiny.adamw(model), 100, coto=ab.CoTo())
    assert sum("classifier" in name for name in tiny.gradients(model, tiny.batch("vit"))) == 2
    tiny.train(model, "vit", 3, optimizer)
    attachment.remove()
    assert not any("forward" in vars(module) for module in model.modules())
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base("vit", layers=4), tmp_path)
    assert_same(logits(loaded, "vit"), logits(model, "vit"))


def test_what_cannot_be_gated_is_refused():
    pissa = get_peft_model(
        tiny.base("llama"), LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"])
    )
    for model, message in [(pissa, "pissa"), (tiny.adapted("lift", "vit"), "gates LoRA, DoRA")]:
        with pytest.raises(InputError, match=message):
            ab.attach(model, tiny.adamw(model), 10, coto=ab.CoTo())


def test_the_ramp_and_the_seed_matter():
    assert ab.CoTo(ramp=0.5).probability(25, 100) == 0.5
    states = []
    for seed in (0, 1):
        tiny.train(model := stock(), "vit", 4, coto=ab.CoTo(seed=seed))
        states.append(logits(model, "vit"))
    assert not torch.equal(*states)


def test_the_gates_of_an_interrupted_run_do_not_outlive_it():
    model, inputs = stock(), tiny.batch("vit")
    for seed in range(3):  # as when a notebook's cell is run again
        ab.attach(model, tiny.adamw(model), 100, coto=ab.CoTo(seed=seed))
        assert len(tiny.gradients(model, inputs)) == 4
    before = tiny.snapshot(model)
    with pytest.raises(InputError, match="unfinished CoTo run"):
        tiny.adamw(model).step()
    assert_same(model.state_dict(), before)
    assert len(tiny.gradients(model, inputs)) == 16


def test_the_gates_of_a_finished_run_go_quietly():
    tiny.train(model := stock(), "vit", 4, coto=ab.CoTo())
    tiny.train(model, "vit", 1, tiny.adamw(model))
    assert not any("forward" in vars(module) for module in model.modules())


def experts():
    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "vocab_size": 40}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    base = tf.MixtralForCausalLM(tf.MixtralConfig(**size, **heads, initializer_range=0.2))
    return get_peft_model(base, LoraConfig(r=2, target_modules="all-linear"))


def embeddings():
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["embed_tokens", "q_proj", "lm_head"])
    return get_peft_model(tiny.base("llama"), config)


def quantised():
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    base = tiny.base("llama", layers=3)
    for block in base.model.layers:
        plain, block.self_attn.q_proj = block.self_attn.q_proj, Linear4bit(16, 16, bias=False)
        block.self_attn.q_proj.load_state_dict(plain.state_dict())
    base.to("cpu").is_loaded_in_4bit = True
    return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))


@pytest.mark.parametrize("group", ["block", "module"])
@pytest.mark.parametrize("build", [experts, embeddings, quantised])
def test_a_closed_gate_is_a_zero_adapter_on_layers_of_any_kind(build, group):
    model = tiny.disturb(build())
    ab.attach(model, optimizer := tiny.adamw(model), 8, coto=ab.CoTo(group=group, start=0.3))
    for step in range(4):
        slow, off, inputs = build(), base_of(model).coto_gates.off, tiny.batch("llama", step)
        before, skipped = tiny.snapshot(model), set()
        for name, parameter in tiny.trainable(slow).items():
            if name.removeprefix("base_model.model.").split(".lora_")[0] in off:
                skipped.add(name)
            parameter.data = before[name] * (name not in skipped)
        expected = {n: g for n, g in tiny.gradients(slow, inputs).items() if n not in skipped}
        assert_close(tiny.gradients(model, inputs), expected)
        optimizer.step()
        assert skipped == {n for n, p in tiny.trainable(model).items() if p.equal(before[n])}


OURS = {"adamss": "C", "sd_lora": "B", "pfd": "B"}  # at zero, this factor silences the open block


@pytest.mark.parametrize("method", OURS)
@pytest.mark.parametrize("kind", ["vit", "t5", "llama"])
def test_a_closed_gate_silences_only_the_current_task(method, kind):
    model, slow = (tiny.adapted(method, kind, tasks=3).train() for _ in range(2))
    ab.attach(model, tiny.adamw(model), 10, coto=ab.CoTo())
    off = base_of(model).coto_gates.off
    assert 0 < len(off) < len(tiny.updates(model))
    for update in tiny.updates(slow):
        if update.name in off:
            getattr(update, OURS[method]).data.zero_()
    assert_close(model(**tiny.batch(kind)).logits, slow(**tiny.batch(kind)).logits)


@pytest.mark.parametrize("method", OURS)
def test_our_methods_keep_working_under_the_gates(method):
    plain, open_gates, gated = (tiny.adapted(method, "vit", tasks=2) for _ in range(3))
    tiny.train(plain, "vit", 8)
    tiny.train(open_gates, "vit", 8, coto=ab.CoTo(start=1.0))
    assert_same(tiny.snapshot(open_gates), tiny.snapshot(plain))

    before = tiny.snapshot(gated)
    attachment = ab.attach(gated, optimizer := tiny.adamw(gated), 8, coto=ab.CoTo(seed=1))
    off = set(base_of(gated).coto_gates.off)
    assert tiny.updates(gated)[0].name in off  # which holds SD-LoRA's magnitudes
    tiny.train(gated, "vit", 1, optimizer)
    for name, parameter in tiny.trainable(gated).items():
        skipped = any(each in name for each in off) and not name.endswith("alpha")
        assert torch.equal(parameter, before[name]) == skipped
    tiny.train(gated, "vit", 8, optimizer, start=1)
    assert attachment.stats().keys() == {"p", *method_of(plain).stats()}
    for ours, theirs in zip(tiny.updates(gated), tiny.updates(plain), strict=True):
        if method == "pfd":
            assert_same(ours.counts, theirs.counts)
    if method == "adamss":
        assert method_of(gated).active().sum() == method_of(plain).active().sum() == 3
