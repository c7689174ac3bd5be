"""A new adapter keeps all that its sources rely on, whatever they are called."""

import pytest
import torch
from peft import PeftModel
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
    return PeftModel.from_pretrained(base, folder / name, strict_adapter_check="error")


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
