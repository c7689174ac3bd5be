"""New adapters save as stock ones, on any kind of layer, and bad input changes nothing."""

import json
from collections import OrderedDict

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model
from torch import nn
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError

PAIR = ["one", "two"]
MAKERS = {
    "ensemble": lambda model: ab.merge(model, PAIR, [0.3, 0.7], name="new"),
    "fusion": lambda model: ab.merge(model, PAIR, method="fusion", name="new"),
    "lego": lambda model: ab.merge(model, PAIR, method="lego", rank=3, name="new"),
    "align": lambda model: ab.align(model, "two", "one", steps=3, name="new"),
    "prune": lambda model: ab.prune(model, "high", sparsity=0.5, name="new"),
}
CALLS = [
    lambda model: ab.merge(model, model.active_adapters),
    lambda model: ab.align(model, *2 * model.active_adapters),
    lambda model: ab.interpolate(model, *2 * model.active_adapters),
    ab.prune,
    lambda model: ab.shapley_values(model, lambda: 0),
]


def reloaded(model, name, base, folder):
    model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
    return PeftModel.from_pretrained(base, folder / name)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("roberta", torch.bfloat16, {"task_type": "SEQ_CLS", "use_rslora": True}),
        ("roberta", torch.float32, {"kind": "hira", "modules_to_save": ["classifier"]}),
        ("vit", torch.float32, {"target_modules": "all-linear", "rank_pattern": {"fc1": 3}}),
        ("gpt2", torch.float32, {"target_modules": ["c_attn", "wpe"], "fan_in_fan_out": True}),
    ],
)
def test_a_new_adapter_reloads_to_the_same_logits(stock, tmp_path, maker, kind, dtype, options):
    model = stock.pair(base=tiny.base(kind).to(dtype), **options)
    before, stream = tiny.logits(model, kind), torch.get_rng_state()
    MAKERS[maker](model)
    tiny.assert_same(torch.get_rng_state(), stream)
    model.set_adapter("new")
    again = reloaded(model, "new", tiny.base(kind).to(dtype), tmp_path)
    tiny.assert_same(tiny.logits(again, kind), tiny.logits(model, kind))
    assert not torch.allclose(tiny.logits(again, kind), before)


def test_a_bf16_base_does_not_round_the_merge(stock):
    model = stock.pair(base=tiny.base("roberta").bfloat16())
    ab.merge(model, PAIR, [1, 1e-3])
    one, two = stock.dense(model, "one"), stock.dense(model, "two")
    assert_close(stock.dense(model, "merged"), {name: one[name] + 1e-3 * two[name] for name in one})


def plain_network():
    """Convolutions and embeddings outside Transformers, where one name is the end of another."""
    torch.manual_seed(0)
    inner = nn.Sequential(OrderedDict(out=nn.Linear(4, 4)))
    layers = {"table": nn.Embedding(9, 6), "conv": nn.Conv2d(2, 5, 3), "inner": inner}
    return nn.Sequential(OrderedDict(**layers, out=nn.Linear(4, 3)))


@pytest.mark.parametrize("kind", ["lora", "hira", "dora"])
def test_a_plain_module_with_convolutions_and_embeddings(stock, tmp_path, kind):
    model = stock.pair(kind, plain_network(), target_modules="table|conv|out")
    x = torch.randint(9, (3, 2, 5))
    if kind != "dora":
        ab.merge(model, PAIR, [1, -1], name="difference")
        one, two = stock.dense(model, "one"), stock.dense(model, "two")
        assert_close(stock.dense(model, "difference"), {n: one[n] - two[n] for n in one})
    ab.align(model, "two", "one", steps=5)
    ab.merge(model, ["one", "aligned"], [0, 1], method="fusion")
    found = ab.shapley_values(model, lambda: model(x).sum().item())
    assert list(found.values) == ["table", "conv", "out"]
    model.set_adapter("two")
    assert_close(reloaded(model, "merged", plain_network(), tmp_path)(x), model(x))


@pytest.mark.parametrize("kind", ["lora", "hira"])
def test_an_ensemble_of_uneven_rank_saves_as_a_stock_adapter(stock, tmp_path, kind):
    model = stock.load(stock.config(kind), stock.config(kind, r=3, target_modules=["key"]))
    with torch.inference_mode():
        ab.merge(model, PAIR)
    again = reloaded(model, "merged", tiny.base("roberta"), tmp_path)
    tiny.assert_same(stock.logits(again), stock.logits(model, "merged"))
    saved = json.loads((tmp_path / "merged/adapter_config.json").read_text())
    assert saved["peft_type"] == kind.upper()
    assert not saved.get("alpha_pattern")
    assert saved.keys() == stock.config(kind).to_dict().keys()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ab.merge(m, ["one", "tow"]), "Did you mean 'two'"),
        (lambda m: ab.merge(m, "one"), "list of adapter names"),
        (lambda m: ab.merge(m, []), "list of adapter names"),
        (lambda m: ab.merge(m, PAIR, method="fusoin"), "Did you mean 'fusion'"),
        (lambda m: ab.merge(m, PAIR, [1]), "1 weights for 2"),
        (lambda m: ab.merge(m, PAIR, [1, float("nan")]), "weights must be"),
        (lambda m: ab.merge(m, PAIR, [1, -1]), "no average.*head="),
        (lambda m: ab.merge(m, PAIR, [1, -1], method="fusion"), "add up to 1"),
        (lambda m: ab.merge(m, PAIR, method="fusion"), "equal ranks"),
        (lambda m: ab.merge(m, ["one", "three"], method="fusion"), "same modules"),
        (lambda m: ab.merge(m, ["one", "three"], method="lego"), "same modules"),
        (lambda m: ab.merge(m, PAIR, [0.2, 0.8], method="lego"), "no weights"),
        (lambda m: ab.merge(m, PAIR, method="lego", rank=6), "at most 5"),
        (lambda m: ab.merge(m, PAIR, rank=2), "Only method='lego'"),
        (lambda m: ab.merge(m, PAIR, head="three"), "Unknown head"),
        (lambda m: ab.merge(m, PAIR, name="two"), "delete_adapter"),
        (lambda m: ab.merge(m, PAIR, name="v1.0"), "without dots"),
        (lambda m: ab.merge(m, PAIR, name="weight"), "cannot name an adapter"),
        (lambda m: ab.merge(m, PAIR, name="dense"), "saved module"),
        (lambda m: ab.prune(m, name="score"), "saved module"),
        (lambda m: ab.merge(m.get_base_model(), PAIR), "PeftModel"),
        (lambda m: ab.align(m, "one", "two"), "equal ranks"),
        (lambda m: ab.align(m, "one", "one", steps=-1), "steps must be"),
        (lambda m: ab.interpolate(m, "one", "two"), "equal ranks"),
        (lambda m: ab.interpolate(m, "one", "one", 1), "at least 2"),
        (lambda m: ab.prune(m, "everyother"), "Did you mean 'every_other'"),
        (lambda m: ab.prune(m, "key", adapter="three"), "no key layer"),
        (lambda m: ab.prune(m, sparsity=50), "from 0 to 1"),
        (lambda m: ab.prune(m, 0.5), "keep must be"),
        (lambda m: ab.shapley_values(m, 0.9), "must be a function"),
        (lambda m: ab.shapley_values(m, lambda: None), "finite number"),
        (lambda m: ab.shapley_values(m, lambda: float("nan")), "finite number"),
        (lambda m: ab.shapley_values(m, float, players="module", evaluations=9), "evaluations=12"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(stock, call, message):
    others = [{}, {"r": 3}, {"target_modules": ["query"]}]
    model = stock.load(*(stock.config(task_type="SEQ_CLS", **other) for other in others))
    before, logits = stock.state(model), stock.logits(model)
    with pytest.raises(InputError, match=message):
        call(model)
    assert stock.state(model) == before
    tiny.assert_same(stock.logits(model), logits)


def test_unsuitable_adapters_are_refused_by_every_function(stock):
    merged = stock.pair()
    merged.merge_adapter()
    attention = nn.Sequential(nn.MultiheadAttention(4, 2))
    cases = {
        "unmerge_adapter": merged,
        "export_lora": tiny.adapted("sd_lora", "roberta"),
        "not IA3Config": get_peft_model(tiny.base("roberta"), IA3Config()),
        "path_initial_model": stock.load(stock.config(), stock.config(init_lora_weights="pissa")),
        "sets bias": stock.load(stock.config(), stock.config(bias="all")),
        "saves classifier whole": stock.load(
            stock.config(target_modules=["out_proj"]), stock.config(modules_to_save=["classifier"])
        ),
        "MultiheadAttention": stock.load(stock.config(target_modules=["0"]), base=attention),
    }
    for message, model in cases.items():
        for call in CALLS:
            with pytest.raises(InputError, match=message):
                call(model)


def test_dora_merges_only_by_fusion_with_dora(stock):
    model = stock.load(stock.config("dora"), stock.config("dora"), stock.config())
    for method in ("ensemble", "lego"):
        with pytest.raises(InputError, match="method='fusion'"):
            ab.merge(model, PAIR, method=method)
    with pytest.raises(InputError, match="one kind"):
        ab.merge(model, ["one", "three"], method="fusion")
