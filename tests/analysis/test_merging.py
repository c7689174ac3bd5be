"""Merging, interpolation and alignment, against dense updates."""

import math

import pytest
import torch
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules

PAIR = ["one", "two"]
HEAD = {"task_type": "SEQ_CLS"}


def factors(model, adapter):
    layers = adapted_modules(model).items()
    return {n: (m.lora_A[adapter].weight.data, m.lora_B[adapter].weight.data) for n, m in layers}


def head(model, adapter):
    return model.classifier.modules_to_save[adapter].out_proj.weight.data


@pytest.mark.parametrize("weights", [(1, 0), (0.5, 0.5), (1, -1)])
@pytest.mark.parametrize(
    ("kind", "other"),
    [
        ("lora", {}),
        ("lora", {"r": 5, "use_rslora": True}),
        ("lora", {"rank_pattern": {"key": 3}, "alpha_pattern": {"1.attention.self.value": -1}}),
        ("lora", {"target_modules": ["value", "intermediate.dense"]}),
        ("hira", {"r": 3, "target_modules": ["value", "intermediate.dense"]}),
    ],
)
def test_the_ensemble_is_the_weighted_sum_of_updates(stock, kind, other, weights):
    model = stock.load(stock.config(kind), stock.config(kind, **other))
    one, two = stock.dense(model, "one"), stock.dense(model, "two")
    ab.merge(model, ["two", "one"], weights[::-1])
    expected = {n: weights[0] * one.get(n, 0) + weights[1] * two.get(n, 0) for n in one | two}
    assert_close(stock.dense(model, "merged"), expected)
    assert model.active_adapters == ["merged"]
    tiny.assert_same((stock.dense(model, "one"), stock.dense(model, "two")), (one, two))


@pytest.mark.parametrize("weight", [1, 0.5, 0.2, 1.5])
@pytest.mark.parametrize(("other", "scale"), [({}, 3), ({"use_rslora": True}, 6 / math.sqrt(2))])
def test_fusion_misses_the_ensemble_by_the_known_gap(stock, weight, other, scale):
    model = stock.load(stock.config(), stock.config(**other))
    ab.merge(model, PAIR, [weight, 1 - weight], method="fusion", name="fused")
    ab.merge(model, PAIR, [weight, 1 - weight])
    fused, summed = stock.dense(model, "fused"), stock.dense(model, "merged")
    for name, first in factors(model, "one").items():
        a1, b1 = (math.sqrt(3) * factor for factor in first)
        a2, b2 = (math.sqrt(scale) * factor for factor in factors(model, "two")[name])
        assert_close(fused[name], b2.lerp(b1, weight) @ a2.lerp(a1, weight))
        assert_close(fused[name] - summed[name], -weight * (1 - weight) * (b1 - b2) @ (a1 - a2))
    assert model.peft_config["fused"].r == 2


@pytest.mark.parametrize("kind", ["lora", "hira", "dora"])
@pytest.mark.parametrize(("names", "weights"), [(PAIR, [0, 1]), (["two"] * 3, None)])
def test_fusion_gives_back_an_adapter_alone_or_with_itself(stock, kind, names, weights):
    model = stock.pair(kind, **HEAD)
    ab.merge(model, names, weights, method="fusion")
    assert_close(stock.logits(model), stock.logits(model, "two"))


def test_the_biases_of_an_exported_lora_are_merged(stock):
    model = stock.load(stock.config(), stock.config(lora_bias=True, lora_alpha=1))
    layer, x = next(iter(adapted_modules(model).values())), torch.randn(3, 16)
    changes = []
    for name in PAIR:
        model.set_adapter(name)
        changes.append(layer(x) - layer.base_layer(x))
    ab.merge(model, PAIR, [0.3, -2])
    assert_close(layer(x) - layer.base_layer(x), 0.3 * changes[0] - 2 * changes[1])


@pytest.mark.parametrize(
    ("names", "rank", "shares"),
    [
        (["one"], 2, [1, 0, 0]),
        (["one"], None, [1, 0, 0]),
        (["one"] * 3, 2, [1, 0, 0]),
        (["one"] * 3, None, [1, 0, 0]),
        (PAIR, None, [2**-0.5, 2**-0.5, 0]),
        ([*PAIR, "three"], 6, [3**-0.5] * 3),
    ],
)
def test_lego_at_its_limits(stock, names, rank, shares):
    model = stock.load(stock.config(), stock.config(lora_alpha=1), stock.config())
    ab.merge(model, names, method="lego", rank=rank)
    dense = [stock.dense(model, name) for name in [*PAIR, "three"]]
    expected = {n: sum(s * d[n] for s, d in zip(shares, dense, strict=True)) for n in dense[0]}
    assert_close(stock.dense(model, "merged"), expected)


def test_lego_joins_near_units_in_any_order_and_restores_their_size(stock):
    model = stock.pair()
    expected = {}
    for name, (a1, b1) in factors(model, "one").items():
        a2, b2 = factors(model, "two")[name]
        a2.copy_(a1.flip(0) + 0.2 * a2)
        b2.copy_(b1.flip(1) + 0.2 * b2)
        expected[name] = 0
        for j in range(2):
            u, v = torch.cat([a1[j], b1[:, j]]), torch.cat([a2[1 - j], b2[:, 1 - j]])
            unit = (u + v) / (u + v).abs().max() * (u.abs().max() + v.abs().max()) / 2
            expected[name] += 3 * unit[16:].outer(unit[:16])
    ab.merge(model, PAIR, method="lego", rank=2)
    assert_close(stock.dense(model, "merged"), expected)


def test_heads_are_averaged_or_copied_in_a_loop_of_merges(stock):
    model = stock.pair(**HEAD)
    before, one, two = stock.logits(model), head(model, "one"), head(model, "two")
    cases = [([1, 3], None, one.lerp(two, 0.75)), ([1, -1], "two", two), (None, "one", one)]
    for weights, source, expected in cases:
        ab.merge(model, PAIR, weights, head=source)
        assert_close(model.classifier.out_proj.weight.data, expected)
        head(model, "merged").zero_()  # a copy, so the sources must not notice
        with pytest.warns(UserWarning, match="was active"):
            model.delete_adapter("merged")
        tiny.assert_same(stock.logits(model, "one"), before)


def test_heads_of_other_shapes_can_be_copied_but_not_averaged(stock):
    model = stock.pair(**HEAD)
    model.classifier.modules_to_save["two"].out_proj = torch.nn.Linear(16, 5)
    with pytest.raises(InputError, match=r"differ in shape.*head="):
        ab.merge(model, PAIR)
    ab.merge(model, PAIR, head="two")
    assert model(input_ids=torch.tensor([[1, 5]])).logits.shape == (1, 5)


def test_an_adapter_without_a_head_brings_that_of_the_base(stock):
    model = stock.load(stock.config(), stock.config(modules_to_save=["classifier"]))
    ab.merge(model, PAIR)
    original = tiny.base("roberta").classifier.out_proj.weight.data
    assert_close(head(model, "merged"), (original + head(model, "two")) / 2)


@pytest.mark.parametrize("method", ["fusion", "ensemble"])
def test_interpolation_holds_each_blend(stock, method):
    model = stock.pair(**HEAD)
    seen = {w: stock.logits(model) for w in ab.interpolate(model, *PAIR, 5, method=method)}
    assert list(seen) == [0, 0.25, 0.5, 0.75, 1]
    ab.merge(model, PAIR, [0.75, 0.25], method=method)
    for weight, name in [(0.25, "merged"), (0, "one"), (1, "two")]:
        assert_close(seen[weight], stock.logits(model, name))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["end", "break", "error"])
def test_interpolation_leaves_the_model_as_it_was(stock, ending):
    model = stock.pair(lora_dropout=0.5, **HEAD)
    model.set_adapter("two")
    model.classifier.requires_grad_(False)
    before, logits = stock.state(model), stock.logits(model)

    def walk():
        for _ in ab.interpolate(model, *PAIR, 3):
            assert not any(module.training for module in model.modules())
            if ending == "break":
                break
            if ending == "error":
                raise KeyError

    if ending == "error":
        with pytest.raises(KeyError) as kept:  # its traceback keeps the frame alive
            walk()
        assert kept.traceback
    else:
        walk()
    assert stock.state(model) == before
    tiny.assert_same(stock.logits(model), logits)


@pytest.mark.parametrize("kind", ["lora", "hira", "dora"])
def test_alignment_keeps_the_update_and_reports_the_true_gaps(stock, kind):
    ranks = {} if kind == "hira" else {"key": 9}  # twice 9 exceeds the width
    model = stock.pair(kind, rank_pattern=ranks, **HEAD)
    with torch.inference_mode():
        report = ab.align(model, "two", to="one", steps=40)
    assert model.active_adapters == ["one"]
    assert list(report) == list(adapted_modules(model))
    assert_close(stock.logits(model, "aligned"), stock.logits(model, "two"))
    one, two = stock.dense(model, "one"), stock.dense(model, "two")
    for source, field in [("two", "gap_before"), ("aligned", "gap_after")]:
        ab.merge(model, ["one", source], method="fusion", name=field)
        for name, fused in stock.dense(model, field).items():
            gap = torch.linalg.matrix_norm(fused - (one[name] + two[name]) / 2, ord=2)
            assert getattr(report[name], field) == pytest.approx(float(gap), rel=1e-4)
    assert all(found.gap_after < found.gap_before for found in report.values())


def test_alignment_finds_a_planted_change_of_basis(stock):
    model = stock.pair()
    q = torch.tensor([[0.8, -0.9], [0.5, 1.2]])
    for name, (a, b) in factors(model, "two").items():
        a1, b1 = factors(model, "one")[name]
        a.copy_(q @ a1)
        b.copy_(b1 @ q.inverse())
    for found in ab.align(model, "two", "one").values():
        assert found.gap_after < 0.01 * found.gap_before
        assert found.size == pytest.approx(float(q.norm()), rel=0.1)


def test_alignment_leaves_alone_what_has_no_gap(stock):
    report = ab.align(stock.pair(), "one", "one", steps=20)
    assert all(found == pytest.approx((0, 0, math.sqrt(2)), abs=1e-6) for found in report.values())
