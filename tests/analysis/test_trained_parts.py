"""A new adapter keeps all that its sources rely on, whatever they are called."""

from functools import partial

import pytest
import torch
import transformers as tf
from peft import MontecloraConfig, PeftModel, VeloraConfig
from torch.testing import assert_close

import adapterbook as ab
import altered_bases
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.coto import switched_off

MAKERS = {
    "merge": lambda model: ab.merge(model, ["one", "two"], method="fusion", name="new"),
    "align": lambda model: ab.align(model, "two", "one", steps=1, name="new"),
    "prune": lambda model: ab.prune(model, "high", name="new"),
}


def reloaded(model, name, base, folder):
    model.save_pretrained(folder, selected_adapters=[name])
    return PeftModel.from_pretrained(base, folder / name)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("case", altered_bases.CASES)
def test_what_the_checkpoint_lacks_is_saved(stock, case, maker, tmp_path):
    (kind, targets), folder = altered_bases.CASES[case], tmp_path / "base"
    altered_bases.save(case, folder)
    base = altered_bases.load(case, folder, 0)
    model = stock.pair("dora" if maker == "prune" else "lora", base, target_modules=targets)
    before = tiny.logits(model, kind)
    MAKERS[maker](model)
    model.set_adapter("new")
    again = reloaded(model, "new", altered_bases.load(case, folder, 1), tmp_path)
    assert_close(tiny.logits(again, kind), tiny.logits(model, kind))
    model.set_adapter("one")
    tiny.assert_same(tiny.logits(model, kind), before)


@pytest.mark.parametrize("case", ["added tokens", "added tokens, tied"])
@pytest.mark.parametrize("tokens", [None, [40, 41]])
def test_added_tokens_stay_in_the_sources_file_too(stock, case, tokens, tmp_path):
    (kind, targets), folder = altered_bases.CASES[case], tmp_path / "base"
    altered_bases.save(case, folder)
    base = altered_bases.load(case, folder, 0)
    model = stock.pair(base=base, target_modules=targets, trainable_token_indices=tokens)
    ab.merge(model, ["one", "two"])
    for name in ("merged", "one"):
        model.set_adapter(name)
        again = reloaded(model, name, altered_bases.load(case, folder, 1), tmp_path)
        assert_close(tiny.logits(again, kind), tiny.logits(model, kind))


def test_a_random_layer_that_is_also_a_target_is_refused(stock, tmp_path):
    altered_bases.save("pooler", tmp_path)
    base = altered_bases.load("pooler", tmp_path, 0)
    model = stock.pair(base=base, target_modules="all-linear", task_type="SEQ_CLS")
    before = stock.state(model)
    with pytest.raises(InputError, match=r"bert\.pooler\.dense holds weights.*modules_to_save"):
        ab.merge(model, ["one", "two"])
    assert stock.state(model) == before


def test_positions_that_were_drawn_for_another_image_size_are_saved(stock, tmp_path):
    def base(seed):
        torch.manual_seed(seed)
        options = {"image_size": 8, "ignore_mismatched_sizes": True}
        return tf.AutoModelForImageClassification.from_pretrained(tmp_path, **options)

    config = tiny.base("dinov2").config
    config.image_size = 12
    tf.Dinov2ForImageClassification(config).save_pretrained(tmp_path)
    model = stock.load(stock.config(target_modules=["fc1"]), base=base(0))
    expected = tiny.logits(model, "dinov2")
    ab.prune(model)
    assert_close(tiny.logits(reloaded(model, "pruned", base(1), tmp_path), "dinov2"), expected)


def test_a_damaged_checkpoint_is_named(stock, tmp_path):
    altered_bases.save("pooler", tmp_path)
    model = stock.pair(base=altered_bases.load("pooler", tmp_path, 0))
    (tmp_path / "more.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"more\.safetensors is cut short"):
        ab.prune(model)


def mixtral():
    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    config = tf.MixtralConfig(vocab_size=tiny.VOCAB, initializer_range=0.2, **size, **heads)
    return tf.MixtralForCausalLM(config).eval()


BASES = {"mixtral": mixtral} | {kind: partial(tiny.base, kind) for kind in tiny.MODELS}
LLAMA, GPT2 = {"target_modules": ["q_proj", "v_proj"]}, {"target_modules": ["c_attn"]}
TIED = {"ensure_weight_tying": True}
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
OPTIONS = {
    "tokens": ("llama", LLAMA | {"trainable_token_indices": [9, 4, 17, 30]}),
    "tied tokens": ("gpt2", GPT2 | {"trainable_token_indices": [9, 4, 17, 30]}),
    "output tokens": ("llama", LLAMA | {"trainable_token_indices": {"lm_head": [5, 3]}}),
    "tied modules": ("gpt2", GPT2 | TIED | {"modules_to_save": ["wte", "lm_head"]}),
    "aLoRA": ("llama", LLAMA | {"alora_invocation_tokens": [8], "task_type": "CAUSAL_LM"}),
    "patterns": ("llama", LLAMA | {"use_rslora": True, "alpha_pattern": {"v_proj": 1}}),
    "VeLoRA": ("llama", LLAMA | {"velora_config": VeloraConfig(num_groups=2)}),
    "MonteCLoRA": ("llama", LLAMA | {"monteclora_config": MontecloraConfig()}),
    "experts": ("mixtral", LLAMA | FUSED | {"rank_pattern": {"down_proj": 3}}),
    "only experts": ("mixtral", FUSED | {"target_modules": []}),
    "experts by their old names": ("mixtral", {"target_modules": "all-linear"}),
}
#: PEFT cannot load two adapters with one of these.
ALONE = {
    "tied targets": ("gpt2", TIED | {"target_modules": ["c_attn", "wte", "lm_head"]}),
    "all biases": ("roberta", {"bias": "all", "task_type": "SEQ_CLS"}),
    "targets' biases": ("roberta", {"bias": "lora_only"}),
    "replicated layers": ("llama", LLAMA | {"layer_replication": [(0, 2), (1, 2)]}),
}


@torch.no_grad()
def answer(model):
    return model.eval()(input_ids=torch.arange(3, 35).view(2, 16)).logits


@pytest.mark.parametrize("case", OPTIONS | ALONE)
def test_every_option_of_lora_is_carried_over(stock, case, tmp_path):
    kind, options = (OPTIONS | ALONE)[case]
    configs = [stock.config(**options) for _ in range(1 if case in ALONE else 2)]
    model = stock.load(*configs, base=BASES[kind]())
    expected, other, close = answer(model), list(model.peft_config)[-1], {"atol": 1e-4, "rtol": 0}
    ab.merge(model, ["one", other], [1, 0])
    ab.align(model, "one", other, steps=3)
    ab.prune(model, adapter="one")
    for name in ("merged", "aligned", "pruned"):
        assert_close(answer(reloaded(model, name, BASES[kind](), tmp_path)), expected, **close)
    ab.prune(model, "high", adapter="one", name="upper")
    assert not torch.allclose(answer(model), expected, **close)
    assert_close(answer(reloaded(model, "upper", BASES[kind](), tmp_path)), answer(model), **close)
    model.set_adapter(other)
    ends = [answer(model) for _ in ab.interpolate(model, "one", other, 2)]
    assert_close(ends, [expected, answer(model)], **close)


def test_each_experts_update_is_merged_on_its_own(stock):
    configs = [stock.config(**LLAMA, **FUSED, r=rank) for rank in (2, 3)]
    model = stock.load(*configs, base=mixtral())
    ab.merge(model, ["one", "two"], [0.5, -2])
    one, two = stock.dense(model, "one"), stock.dense(model, "two")
    assert_close(stock.dense(model, "merged"), {n: 0.5 * one[n] - 2 * two[n] for n in one})
    ab.prune(model, "mlp", adapter="one")
    assert_close(stock.dense(model, "pruned"), {n: one[n] for n in one if "experts" in n})


def test_tokens_take_the_weighted_changes(stock):
    configs = [stock.config(**LLAMA, trainable_token_indices=ids) for ids in ([9, 4], [4, 20])]
    model = stock.load(*configs, base=tiny.base("llama"))
    ab.merge(model, ["one", "two"], [1, -0.5])
    table = model.get_input_embeddings().token_adapter
    base, one, two, merged = map(table.get_merged_weights, ([], ["one"], ["two"], ["merged"]))
    assert_close(merged, one - 0.5 * (two - base))


def test_adapters_that_start_at_different_tokens_are_not_merged(stock):
    alora = stock.config(**OPTIONS["aLoRA"][1])
    model = stock.load(alora, stock.config(**LLAMA), base=tiny.base("llama"))
    with pytest.raises(InputError, match="act on different tokens"):
        ab.merge(model, ["one", "two"])


def test_a_pruned_layer_that_stays_for_its_embeddings_changes_nothing(stock, tmp_path):
    altered_bases.save(case := "rewritten tokens", tmp_path)
    base, targets = altered_bases.load(case, tmp_path, 0), ["q_proj", "lm_head", "embed_tokens"]
    model = stock.load(stock.config("dora", target_modules=targets), base=base)
    with switched_off(model, ["lm_head", "model.embed_tokens"]):
        expected = tiny.logits(model, "llama")
    ab.prune(model, "q_proj")
    again = reloaded(model, "pruned", altered_bases.load(case, tmp_path, 1), tmp_path)
    assert_close(tiny.logits(again, "llama"), expected, atol=1e-4, rtol=1e-4)


def test_choosing_a_head_keeps_the_embeddings_that_another_adapter_trained(stock):
    saved = (["classifier"], ["classifier", "word_embeddings"])
    model = stock.load(*(stock.config(modules_to_save=each) for each in saved))
    ab.merge(model, ["one", "two"], [1, -0.5], head="one")
    table, head = model.roberta.embeddings.word_embeddings, model.classifier.modules_to_save
    base, trained = table.original_module.weight, table.modules_to_save["two"].weight
    assert_close(table.modules_to_save["merged"].weight, base - 0.5 * (trained - base))
    tiny.assert_same(head["merged"].state_dict(), head["one"].state_dict())


@pytest.mark.parametrize("names", [("A", "B"), ("lora_A", "lora_B"), ("base_layer", "query")])
def test_names_that_are_also_those_of_tensors_or_layers(stock, names, tmp_path):
    model = stock.pair(task_type="SEQ_CLS")
    ab.prune(model, name=names[0])
    ab.merge(model, ["one", "two"])
    expected = stock.logits(model)
    ab.merge(model, [names[0], "two"], name=names[1])
    assert_close(stock.logits(reloaded(model, names[1], tiny.base("roberta"), tmp_path)), expected)


def test_nothing_is_added_beside_an_adapter_that_would_empty_its_file(stock):
    model = stock.pair()
    model.add_adapter("weight", stock.config())
    with pytest.raises(InputError, match="Beside an adapter named 'weight'"):
        ab.prune(model)
    assert list(ab.interpolate(model, "one", "weight", 2)) == [0, 1]


def test_shapley_values_are_free_of_dropout(stock):
    model, inputs = stock.pair(lora_dropout=0.5), tiny.batch("roberta")
    score = torch.no_grad()(lambda: -model(**inputs).loss.item())
    expected, before = ab.shapley_values(model, score), stock.state(model.train())
    assert ab.shapley_values(model, score) == expected
    assert stock.state(model) == before
