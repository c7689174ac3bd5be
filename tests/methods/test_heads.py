"""The growing head of SD-LoRA and PFD."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModel, PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from tiny import assert_same, logits

pytestmark = pytest.mark.parametrize("method", tiny.CONTINUAL)


def three_tasks(method, kind, base=None, **options):
    torch.manual_seed(0)
    model = get_peft_model(base or tiny.base(kind), tiny.CONFIGS[method](**options))
    tiny.train(model, kind, 2)
    for start in (3, 5):
        ab.next_task(model, new_classes=2)
        tiny.train(model, kind, 2, classes=(start, start + 2))
    return model


@pytest.mark.parametrize("kind", ["dinov2", "roberta"])
def test_old_rows_never_move(method, kind):
    model = three_tasks(method, kind, head="random")
    head = method_of(model).head
    before = tiny.snapshot(model.classifier.modules_to_save.default)
    weight, bias = head.output.weight.detach(), head.output.bias.detach()
    ab.next_task(model, new_classes=4)
    fresh = head.output.weight[7:].detach()
    assert fresh.abs().max() <= (3 / fresh.shape[1]) ** 0.5
    assert not head.output.bias[7:].any()
    with model.disable_adapter():  # leaving this turns every parameter of the head on
        pass
    tiny.train(model, kind, 3, classes=(7, 11))
    assert_same((head.output.weight[:7], head.output.bias[:7]), (weight, bias))
    assert not torch.equal(head.output.weight[7:], fresh)
    assert sum("classifier" in name for name in tiny.trainable(model)) == 2
    if kind == "roberta":
        assert_same(model.classifier.dense.weight, before["dense.weight"])


@pytest.mark.parametrize("kind", ["vit", "roberta"])
def test_a_grown_head_survives_every_way_of_loading(method, kind, tmp_path):
    tiny.base(kind).save_pretrained(tmp_path / "base")
    base = type(tiny.base(kind)).from_pretrained(tmp_path / "base")
    model = three_tasks(method, kind, base, task_type=tiny.TASK_TYPES.get(kind))
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model, kind)
    assert expected.shape == (4, 7)
    resumed, copied = tiny.adapted(method, kind), tiny.adapted(method, kind)
    resumed.load_adapter(tmp_path / "adapter", "default")
    copied.load_state_dict(model.state_dict())
    loaded = PeftModel.from_pretrained(tiny.base(kind), tmp_path / "adapter")
    auto = type(base).from_pretrained(tmp_path / "adapter")
    for other in (resumed, copied, loaded, auto):
        assert len(other.config.id2label) == 7
        assert_same(logits(other, kind), expected)
    if kind == "vit":
        assert_same(logits(AutoPeftModel.from_pretrained(tmp_path / "adapter"), kind), expected)
    assert copy.deepcopy(loaded).unload().config.num_labels == 3
    with loaded.disable_adapter():
        assert_same(logits(loaded, kind), logits(tiny.base(kind), kind))
    for going_on in (model, loaded):  # the second was loaded for inference
        torch.manual_seed(0)
        ab.next_task(going_on, new_classes=2)
        tiny.train(going_on, kind, 2, classes=(7, 9))
    assert_same(logits(loaded, kind), logits(model, kind))


def test_the_loss_in_each_mode(method):
    model = three_tasks(method, "roberta")
    inputs = tiny.batch("roberta", classes=(0, 7))
    output = model.eval()(**inputs)
    assert_close(output.loss, F.cross_entropy(output.logits, inputs["labels"]))
    with pytest.raises(InputError, match="outside this task's classes, 5 to 6"):
        model.train()(**inputs)
    inputs = tiny.batch("roberta", classes=(5, 7))
    loss, scores = model(**inputs, return_dict=False)
    assert_close(loss, F.cross_entropy(scores[:, 5:], inputs["labels"] - 5))
    assert_close(model(**inputs, num_items_in_batch=8).loss, loss / 2)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_a_loss_of_ones_own_has_the_gradient_of_one_over_the_new_classes(method, smoothing):
    model, inputs = three_tasks(method, "roberta").train(), tiny.batch("roberta", classes=(5, 7))
    labels, weights = inputs["labels"], list(tiny.trainable(model).values())
    wanted = F.cross_entropy(model(**inputs).logits[:, 5:], labels - 5, label_smoothing=smoothing)
    del inputs["labels"]
    own = F.cross_entropy(model(**inputs).logits, labels, label_smoothing=smoothing)
    assert_close(torch.autograd.grad(own, weights), torch.autograd.grad(wanted, weights))


def named(method, *names):
    model = tiny.adapted(method, "vit")
    model.config.id2label = dict(enumerate("abc"))
    ab.next_task(model, labels=names)
    return model


def test_names_are_saved_and_follow_the_active_adapter(method, tmp_path):
    named(method, "d").save_pretrained(tmp_path / "four")
    model = named(method, "très", "=e")
    model.config.id2label[4] = "edited"
    model.save_pretrained(tmp_path / "five")
    model = PeftModel.from_pretrained(tiny.base("vit"), tmp_path / "five", "five")
    model.load_adapter(tmp_path / "four", "four")
    for name, classes in (("five", [*"abc", "très", "edited"]), ("four", list("abcd"))) * 2:
        model.set_adapter(name)
        assert model.config.id2label == dict(enumerate(classes))
        assert model.config.label2id == {label: i for i, label in enumerate(classes)}
        with model.disable_adapter():
            assert model.config.id2label == tiny.base("vit").config.id2label


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": "refund"}, "must be a list"),
        ({"labels": {"x", "y"}}, "must be a list"),
        ({"labels": [4, 5]}, "must be a list"),
        ({"labels": ["x", "x"]}, "Two classes would be named 'x'"),
        ({"labels": ["a", "x"]}, "Two classes would be named 'a'"),
        ({"labels": ["x"], "new_classes": 2}, "1 names for 2"),
    ],
)
def test_wrong_names_are_refused_and_change_nothing(method, arguments, message):
    before = tiny.snapshot(model := named(method, "d"))
    with pytest.raises(InputError, match=message):
        ab.next_task(model, **arguments)
    assert_same(model.state_dict(), before)


def test_a_merged_model_knows_its_classes(method, tmp_path):
    model = three_tasks(method, "roberta")
    if method == "pfd":
        with pytest.raises(InputError, match="cannot be merged"):
            model.merge_and_unload()
        return
    expected, merged = logits(model, "roberta"), model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    for plain in (merged, type(merged).from_pretrained(tmp_path)):
        assert_close(logits(plain, "roberta"), expected, atol=1e-5, rtol=1e-4)


def test_new_classes_need_a_head_and_a_refusal_changes_nothing(method):
    model = tiny.adapted(method, "llama")
    before = tiny.snapshot(model)
    with pytest.raises(InputError, match="classification head"):
        ab.next_task(model, new_classes=2)
    assert_same(model.state_dict(), before)


def test_the_first_task_counts_accumulated_examples_as_later_ones_do(method):
    model, inputs = tiny.adapted(method, "roberta").train(), tiny.batch("roberta")
    assert_close(model(**inputs, num_items_in_batch=8).loss, model(**inputs).loss / 2)


def test_a_grown_head_refuses_soft_or_multiple_labels(method):
    model = three_tasks(method, "vit")
    with pytest.raises(InputError, match="one whole class number"):
        model(**{**tiny.batch("vit"), "labels": torch.ones(4, 7)})
