"""The methods under optimisers other than AdamW at the betas of LIFT's paper."""

import copy
from functools import partial

import pytest
import torch
from bitsandbytes import optim as bnb
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers.optimization import Adafactor

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from tiny import assert_same, one_layer

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
RATE = 1e-3
#: Each optimiser of bitsandbytes, and the same algorithm with all its state in float32.
SMALL_STATE = {
    bnb.AdamW8bit: torch.optim.AdamW,
    bnb.PagedAdamW8bit: torch.optim.AdamW,
    bnb.PagedAdamW32bit: torch.optim.AdamW,
    bnb.Lion8bit: bnb.Lion32bit,
    bnb.RMSprop8bit: bnb.RMSprop32bit,
    bnb.PagedAdEMAMix8bit: bnb.AdEMAMix32bit,
}
by_name = {"ids": lambda kind: getattr(kind, "func", kind).__name__}


def wide_layer(**options):
    """Its 5,120 entries in training are enough for bitsandbytes to keep their moments in 8 bits."""
    config = ab.LiftConfig(**{"r": 20, "refresh_every": 4, "criterion": "random", **options})
    return one_layer(config, rows=128, columns=128, bias=False, dtype=torch.float32)


def step(model, optimizer, seed):
    stream = torch.Generator().manual_seed(seed)
    x = 1 + torch.randn(16, 128, generator=stream)
    (model(x) - 50).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def moves(kind, steps=14):
    """Return each step's change to the whole weight, in units of the rate."""
    model, update, base = wide_layer()
    ab.attach(model, optimizer := kind([update.values], lr=RATE), steps)
    weights = [update.merged(base)[0]]
    for seed in range(steps):
        step(model, optimizer, seed)
        weights.append(update.merged(base)[0])
    return torch.stack(weights).diff(dim=0) / RATE


@pytest.mark.parametrize("kind", SMALL_STATE, **by_name)
def test_lift_takes_the_steps_of_float32_moments(kind):
    found, expected = moves(kind), moves(SMALL_STATE[kind])
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert found.abs().max() < 1.2 * expected.abs().max()


def test_lift_resumes_exactly_with_8_bit_moments():
    model, update, base = wide_layer()
    ab.attach(model, optimizer := bnb.AdamW8bit([update.values], RATE), 14)
    for seed in range(14):
        if seed == 5:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        step(model, optimizer, seed)
    assert optimizer.state[update.values]["state1"].dtype == torch.uint8
    resumed, again, _ = wide_layer()
    ab.attach(resumed, optimizer := bnb.AdamW8bit([again.values], RATE), 14)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    for seed in range(5, 14):
        step(resumed, optimizer, seed)
    assert_same(again.merged(base), update.merged(base))


@pytest.mark.parametrize("sorts_slots", [False, True])
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_at_default_betas_each_second_moment_is_corrected_for_its_own_age(decay, sorts_slots):
    model, update, base = one_layer(ab.LiftConfig(r=2, refresh_every=4, criterion="random"))
    update.method.sorts_slots = sorts_slots
    ab.attach(
        model, optimizer := torch.optim.AdamW([update.values], 0.1, eps=0, weight_decay=decay), 14
    )
    weight = base.weight.detach().clone().flatten()
    mean, square, age = torch.zeros(3, 96, dtype=torch.float64)
    for t in range(1, 15):
        mask = torch.zeros(96, dtype=torch.bool).index_fill(0, update.indices.long(), True)
        x = torch.randn(1, 8, dtype=torch.float64)
        grad, age = x.expand(12, 8).flatten(), (age + 1) * mask
        mean, square = (0.9 * mean + 0.1 * grad) * mask, (0.999 * square + 0.001 * grad**2) * mask
        change = mean / (1 - 0.9**t) / (square / (1 - 0.999**age)).sqrt()
        weight = torch.where(mask, weight * (1 - 0.1 * decay) - 0.1 * change, weight)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(update.merged(base)[0].flatten(), weight)
    assert update.indices.diff().gt(0).all() == sorts_slots


@pytest.mark.parametrize(
    "kind",
    [
        torch.optim.AdamW,
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.Adam, amsgrad=True),
        torch.optim.NAdam,
        torch.optim.RAdam,
        torch.optim.Adamax,
        torch.optim.RMSprop,
        partial(Adafactor, relative_step=False, scale_parameter=False),
        partial(bnb.AdamW8bit, min_8bit_size=1),
    ],
    **by_name,
)
def test_an_entry_that_joins_late_steps_by_about_the_rate(kind):
    model, update, base = one_layer(
        ab.LiftConfig(r=1, refresh_every=400, criterion="random"), dtype=torch.float32
    )
    ab.attach(model, optimizer := kind([update.values], lr=RATE), 440)
    weights = []
    for _ in range(440):
        model(torch.ones(1, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append(update.merged(base)[0])
    late = torch.stack(weights[398:]).diff(dim=0).flatten(1)[:, update.indices].abs() / RATE
    assert late.max() < 1.15
    assert late[-1].min() > 0.3


def keeping(**state):
    class AdamW(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].update(state)

    return AdamW


@pytest.mark.parametrize(
    "kind",
    [
        torch.optim.LBFGS,
        torch.optim.Rprop,
        torch.optim.ASGD,
        keeping(slow_weights=torch.zeros(20)),
        keeping(history=[torch.zeros(20)]),
        keeping(exp_avg=torch.zeros(10, dtype=torch.uint8)),
        keeping(exp_avg=torch.zeros(20, dtype=torch.int8)),
    ],
    **by_name,
)
def test_state_that_lift_cannot_carry_is_refused_by_name_before_any_refresh(kind):
    def begin(**options):
        model, update, _ = one_layer(ab.LiftConfig(r=1, **options))
        ab.attach(model, optimizer := kind([update.values]), 100)
        if kind is not torch.optim.LBFGS:
            optimizer.step()

    with pytest.raises(InputError, match=f"under {kind.__name__}.*refresh_every=None"):
        begin()
    begin(refresh_every=None)


def small(kind, model):
    return kind(tiny.trainable(model).values(), 0.02, weight_decay=0.1, min_8bit_size=1)


@pytest.mark.parametrize("kind", [bnb.AdamW8bit, bnb.PagedAdamW8bit, bnb.Lion8bit], **by_name)
def test_adamss_keeps_frozen_subspaces_still(kind):
    model = tiny.adapted("adamss", "llama", freeze_end=0.5)
    hooks = ab.attach(model, optimizer := small(kind, model), 12)
    tiny.train(model, "llama", 6, optimizer)
    assert hooks.stats()["active_subspaces"] == 3
    before = [(update.B.clone(), update.C.clone()) for update in tiny.updates(model)]
    tiny.train(model, "llama", 12, optimizer, start=6)
    for update, (B, C) in zip(tiny.updates(model), before, strict=True):
        assert_same(update.B != B, update.active[update.B_owners])
        assert_same(update.C != C, update.active[update.C_owners])


def test_adamss_chooses_the_same_subspaces_under_bitsandbytes():
    ours, theirs = (tiny.adapted("adamss", "llama") for _ in range(2))
    tiny.train(ours, "llama", 12)
    ab.attach(
        theirs, optimizer := small(partial(bnb.PagedAdamW32bit, betas=(0.9, 0.95)), theirs), 12
    )
    tiny.train(theirs, "llama", 12, optimizer)
    assert_close(theirs.state_dict(), ours.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [bnb.AdamW8bit, bnb.PagedAdamW8bit, bnb.Lion8bit], **by_name)
def test_a_closed_gate_keeps_its_adapter_still(kind):
    model = tiny.disturb(get_peft_model(tiny.base("llama", layers=4), LoraConfig(r=2))).train()
    ab.attach(model, optimizer := small(kind, model), 12, coto=ab.CoTo())
    for seed in range(6):
        off, layers = model.get_base_model().coto_gates.off, adapted_modules(model)
        before = {name: layer.lora_B.default.weight.clone() for name, layer in layers.items()}
        model(**tiny.batch("llama", seed)).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert off == {n for n in layers if layers[n].lora_B.default.weight.equal(before[n])}
