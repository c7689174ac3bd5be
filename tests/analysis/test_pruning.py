"""Which modules a pruned adapter keeps, and what it then computes."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.coto import switched_off
from adapterbook.methods.targets import block_of


def kept(stock, model, keep):
    ab.prune(model, keep, adapter="one")
    names = list(stock.dense(model, "pruned"))
    model.set_adapter("one")
    model.delete_adapter("pruned")
    return names


def depths(names):
    return [int(block.rpartition(".")[2]) for block in dict.fromkeys(map(block_of, names))]


def test_dropping_a_module_equals_zeroing_its_b_and_it_is_not_saved(stock, tmp_path):
    model = stock.load(stock.config(task_type="SEQ_CLS", alpha_pattern={"key": 1}))
    ab.prune(model, ["key", "roberta.encoder.layer.1"])
    model.save_pretrained(tmp_path, selected_adapters=["pruned"])
    saved = list(load_file(tmp_path / "pruned/adapter_model.safetensors"))
    assert sum("lora_" in key for key in saved) == 8
    assert not any("layer.0" in key and ".key." not in key for key in saved)
    pruned = stock.logits(model)
    for name, layer in adapted_modules(model).items():
        if "layer.0" in name and not name.endswith("key"):
            layer.lora_B["one"].weight.data.zero_()
    assert_close(pruned, stock.logits(model, "one"))


@pytest.mark.parametrize("kind", ["dora", "hira"])
def test_a_dropped_module_is_the_frozen_layer(stock, kind):
    model = stock.load(stock.config(kind))
    with switched_off(model, [name for name in adapted_modules(model) if "layer.1" in name]):
        expected = stock.logits(model)
    ab.prune(model, "every_other")
    assert_close(stock.logits(model), expected)


@pytest.mark.parametrize(
    ("layers", "thirds"),
    [(3, [[0], [1], [2]]), (4, [[0], [1, 2], [3]]), (5, [[0, 1], [2], [3, 4]])],
)
def test_thirds_and_roles_partition_each_stack(stock, layers, thirds):
    base = tiny.base("t5", layers=layers)
    model = stock.load(stock.config(target_modules=["q", "k", "v"]), base=base)
    everything = sorted(adapted_modules(model))
    by_depth = [kept(stock, model, word) for word in ("low", "middle", "high")]
    by_role = [kept(stock, model, word) for word in ("query", "key", "value")]
    assert [depths(names) for names in by_depth] == [2 * third for third in thirds]
    assert [{name[-1] for name in names} for names in by_role] == [{"q"}, {"k"}, {"v"}]
    for parts in (by_depth, by_role):
        assert sorted(name for names in parts for name in names) == everything


def test_thirds_count_all_blocks_and_every_other_the_adapted_ones(stock):
    config = stock.config(layers_to_transform=[1, 2, 3, 4, 5])
    model = stock.load(config, base=tiny.base("roberta", layers=6))
    assert depths(kept(stock, model, "low")) == [1]
    assert depths(kept(stock, model, "every_other")) == [1, 3, 5]


@pytest.mark.parametrize("kind", ["lora", "dora", "hira"])
def test_keeping_nothing_leaves_the_base_model_with_the_head(stock, kind):
    model = stock.load(stock.config(kind, task_type="SEQ_CLS"))
    with switched_off(model, adapted_modules(model)):
        expected = stock.logits(model)
    with pytest.warns(UserWarning, match="keeps no module"):
        ab.prune(model, "middle")  # of two blocks
    assert_close(stock.logits(model), expected)


@pytest.mark.parametrize("sparsity", [0, 0.25, 1])
def test_sparsity_zeroes_the_smallest_entries_of_each_tensor(stock, sparsity):
    model = stock.load(stock.config())
    ab.prune(model, sparsity=sparsity)
    for layer in adapted_modules(model).values():
        assert layer.scaling["pruned"] == layer.scaling["one"]
        for factor in (layer.lora_A, layer.lora_B):
            old = factor["one"].weight
            smaller = (old.abs().flatten() < old.abs()[..., None]).sum(dim=-1)
            expected = torch.where(smaller < 32 * sparsity, 0, old)
            tiny.assert_same(factor["pruned"].weight, expected)


def test_a_part_of_a_fused_layer_is_refused(stock):
    config = stock.config(target_modules=["c_attn"], fan_in_fan_out=True)
    with pytest.raises(InputError, match="fuses it with other projections"):
        ab.prune(stock.load(config, base=tiny.base("gpt2")), "query")
