"""A head that learns new classes without the old data, however it is trained and stored."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.methods.class_means import PER_CLASS, Sample
from adapterbook.methods.targets import find_targets
from tiny import assert_same

METHODS = pytest.mark.parametrize("method", tiny.CONTINUAL)


def base(kind="vit"):
    if kind != "llama":
        return tiny.base(kind, classes=2)
    with torch.random.fork_rng([]):  # it pools after its head, which has no bias
        torch.manual_seed(0)
        return tf.LlamaForSequenceClassification(tiny.base("llama").config).eval()


def data(*tasks, kind="vit", count=32, seed=0):
    """Each task has two classes, and each class its own pattern or its own two tokens."""
    stream = torch.Generator().manual_seed(seed)
    labels = torch.tensor([2 * task + i % 2 for task in tasks for i in range(count)])
    if kind != "vit":
        ids = 3 + 2 * labels[:, None] + torch.randint(2, (len(labels), 6), generator=stream)
        return {"input_ids": ids, "labels": labels}
    patterns = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(7))
    noise = 0.3 * torch.randn(len(labels), 3, 8, 8, generator=stream)
    return {"pixel_values": patterns[labels] + noise, "labels": labels}


def trainer(model, batch, folder, callback=True, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    args = tf.TrainingArguments(folder, **{"max_steps": 8, "learning_rate": 3e-3} | quiet | options)
    rows = [{k: v[i] for k, v in batch.items()} for i in range(len(batch["labels"]))]
    callbacks = [ab.Callback()] * callback
    return tf.Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)


def loop(model, batch, steps=8, labelled=True):
    optimizer, labels = tiny.adamw(model, lr=3e-3), batch["labels"]
    inputs = {k: v for k, v in batch.items() if labelled or k != "labels"}
    for _ in range(steps):
        output = model.train()(**inputs)
        (output.loss if labelled else F.cross_entropy(output.logits, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()


def sequence(method, train, kind="vit", tasks=3, **options):
    torch.manual_seed(0)
    model = get_peft_model(base(kind), tiny.CONFIGS[method](**options))
    for task in range(tasks):
        if task:
            ab.next_task(model, 2)
        train(model, data(task, kind=kind))
    return model


@torch.no_grad()
def scores(model, kind="vit"):
    inputs = data(0, 1, 2, kind=kind, seed=1)
    return model.eval()(**{k: v for k, v in inputs.items() if k != "labels"}).logits


def accuracy(model, kind="vit"):
    return float((scores(model, kind).argmax(1) == data(0, 1, 2)["labels"]).float().mean())


@METHODS
@pytest.mark.parametrize("kind", ["vit", "roberta", "llama"])
@pytest.mark.parametrize("way", ["callback", "smoothing", "no callback", "loop"])
def test_classes_of_different_tasks_are_told_apart(method, kind, way, tmp_path):
    def train(model, batch):
        options = {"label_smoothing_factor": 0.1 * (way == "smoothing")}
        if way == "loop":
            return loop(model, batch)
        return trainer(model, batch, tmp_path, way != "no callback", **options).train()

    assert accuracy(sequence(method, train, kind), kind) > 0.75  # one task's classes are a third


@METHODS
def test_the_authors_head_keeps_no_means_and_does_worse(method):
    model = sequence(method, loop, head="random")
    assert method_of(model).head.output.moments() is None
    assert accuracy(model) < 0.7


def test_sd_lora_can_compute_what_it_did_before_a_task_was_closed():
    for options in ({}, {"share_alpha": False, "normalise_current": True}):
        model = tiny.adapted("sd_lora", "vit", tasks=2, **options)
        before, method = tiny.logits(model, "vit"), method_of(model)
        closing = method.next_task(None)
        for update in tiny.updates(model):
            tiny.disturb(update)
        assert not torch.allclose(tiny.logits(model, "vit"), before)
        with method.as_closed(closing):
            assert_close(tiny.logits(model, "vit"), before)


@METHODS
def test_saving_evaluating_and_resuming_change_nothing(method, tmp_path):
    def plain(model, batch):
        trainer(model, batch, tmp_path).train()

    expected = scores(sequence(method, plain))
    busy = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 3}
    for checkpoint in (None, tmp_path / "checkpoint-4"):
        ab.next_task(model := sequence(method, plain, tasks=2), 2)
        trainer(model, data(2), tmp_path, **busy).train(checkpoint)
        assert_same(scores(model), expected)
    assert_same(scores(PeftModel.from_pretrained(base(), tmp_path / "checkpoint-8")), expected)


@METHODS
def test_a_sequence_goes_on_from_a_file_saved_at_any_point(method, tmp_path):
    def through_files(model, batch):
        model.save_pretrained(tmp_path)
        model.load_adapter(tmp_path, "default", is_trainable=True)
        loop(model, batch)
        model.save_pretrained(tmp_path)
        model.load_adapter(tmp_path, "default", is_trainable=True)

    assert_same(scores(sequence(method, through_files)), scores(sequence(method, loop)))


def test_merging_and_exporting_straight_after_training_keep_the_means(tmp_path):
    expected, close = scores(sequence("sd_lora", loop)), {"atol": 0.05, "rtol": 1e-3}
    ab.export_lora(sequence("sd_lora", loop), tmp_path)
    (grown := base()).classifier = torch.nn.Linear(16, 6)
    exported = PeftModel.from_pretrained(grown, tmp_path)
    for plain in (exported, sequence("sd_lora", loop).merge_and_unload()):
        assert_close(scores(plain), expected, **close)


@METHODS
def test_a_task_whose_labels_never_reached_the_model_waits_for_them(method):
    loop(model := get_peft_model(base(), tiny.CONFIGS[method]()), data(0), labelled=False)
    with pytest.raises(InputError, match="fit_means"):
        ab.next_task(model, 2)
    ab.next_task(model := sequence(method, loop, tasks=2), 2)
    loop(model, data(2), labelled=False)
    with pytest.raises(InputError, match="fit_means"):
        scores(model)
    ab.fit_means(model, iter([data(2)]))
    assert accuracy(model) > 0.9


@METHODS
def test_a_task_may_go_on_with_some_of_its_classes_or_with_no_new_ones(method, tmp_path):
    model = sequence(method, loop)
    trainer(model, {k: v[::2] for k, v in data(2).items()}, tmp_path, max_steps=2).train()
    assert set(scores(model).argmax(1).tolist()) == set(range(6))
    ab.next_task(model)
    trainer(model, data(2, seed=5), tmp_path).train()
    assert set(scores(model).argmax(1).tolist()) == set(range(6))
    assert method_of(model).head.output.moments().counts.tolist() == [128] * 4 + [160, 144]


def test_a_sample_is_bounded_by_class_and_by_size(monkeypatch):
    kept = Sample(range(2, 4))
    kept.fill(iter(lambda: data(0, 1), None))
    assert kept.counts == {2: PER_CLASS, 3: PER_CLASS}
    monkeypatch.setattr("adapterbook.methods.class_means._BYTES", 10 * (3 * 8 * 8 * 4 + 8))
    (kept := Sample(range(2))).offer(data(0))
    assert kept.counts == {0: 5, 1: 5}


def joined():
    torch.manual_seed(0)
    parts = []
    for task in range(3):
        model = get_peft_model(base(), ab.PFDConfig())
        loop(model, data(task) | {"labels": data(0)["labels"]})
        model.config.id2label = {0: f"a{task}", 1: f"b{task}"}
        parts.append(model)
    return scores(parts[0]), ab.combine(*parts, head="append")


def test_joined_classifiers_bring_their_means_and_names():
    _, model = joined()
    assert accuracy(model) > 0.75
    assert list(model.config.id2label.values()) == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_a_removed_tasks_classes_never_win_and_the_others_keep_their_numbers(tmp_path):
    alone, model = joined()
    ab.remove_task(model, 1)
    model.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(base(), tmp_path)
    assert set(scores(model).argmax(1).tolist()) == {0, 1, 4, 5}
    assert accuracy(model) > 0.5  # of two thirds
    ab.remove_task(model, 1)
    assert_same(scores(model), alone)
    assert model.config.id2label == {0: "a0", 1: "b0"}


def test_classes_that_a_later_task_shares_outlive_the_task_that_added_them():
    ab.next_task(model := sequence("pfd", loop))
    loop(model, data(2, seed=5))
    ab.remove_task(model, 2)
    assert set(scores(model).argmax(1).tolist()) == set(range(6))


@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_pfd_reads_a_text_by_the_mean_of_its_real_tokens(kind):
    model = sequence("pfd", loop, kind).eval()
    inputs = tiny.batch(kind)
    del inputs["labels"]
    output, mask = model(**inputs, output_hidden_states=True), inputs["attention_mask"][..., None]
    mean = (output.hidden_states[-1] * mask).sum(1) / mask.sum(1)
    expected = mean @ method_of(model).head.output.moments().rows().T
    assert_close(output.logits, expected, atol=0.05, rtol=1e-3)
    assert output.logits.requires_grad


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_head_that_the_checkpoint_brought_is_not_started_anew(pretrained, tmp_path):
    (base() if pretrained else base().vit).save_pretrained(tmp_path)
    model = get_peft_model(type(base()).from_pretrained(tmp_path), ab.SDLoraConfig())
    before = scores(model)
    trainer(model, data(0), tmp_path, learning_rate=0).train()
    assert torch.equal(scores(model), before) == pretrained
    assert not method_of(model).head.sample.batches


@METHODS
def test_two_more_examples_join_a_tasks_means_and_do_not_replace_them(method, tmp_path):
    before = scores(model := sequence(method, loop)).argmax(1)
    trainer(model, data(2, count=2, seed=3), tmp_path, max_steps=1, learning_rate=1e-6).train()
    assert method_of(model).head.output.moments().counts.tolist() == [128] * 4 + [129] * 2
    assert (scores(model).argmax(1) == before).float().mean() > 0.97


def test_a_class_that_fit_means_did_not_see_is_sampled_as_it_trains():
    ab.next_task(model := sequence("sd_lora", loop, tasks=2), 2)
    ab.fit_means(model, [{name: tensor[::2] for name, tensor in data(2).items()}])
    loop(model, data(2))
    assert method_of(model).head.sample.counts == {4: 16, 5: 128}
    assert 5 in scores(model).argmax(1)


def test_the_drift_of_whole_modules_that_train_is_followed_too():
    model = sequence("sd_lora", loop, tasks=2, modules_to_save=["layernorm"])
    head, new = method_of(model).head, Sample(range(4, 6))
    new.offer(data(2))
    before = head.features(new)[1]
    ab.next_task(model, 2)
    loop(model, data(2), steps=1)
    model.eval()
    assert not torch.allclose(head.features(new)[1], before, atol=1e-3)
    assert_close(head.sample.at_closing, before)


def test_a_task_whose_direction_starts_at_random_counts_as_untrained():
    ab.next_task(model := sequence("sd_lora", loop, tasks=2, normalise_current=True), 2)
    assert scores(model).argmax(1).max() == 3


def test_a_pickle_holds_the_head_but_no_example():
    model = sequence("sd_lora", loop)
    stored = pickle.dumps(model)
    assert data(2)["pixel_values"][0].numpy().tobytes() not in stored
    assert_same(scores(pickle.loads(stored)), scores(model))


def test_switching_the_adapter_off_in_training_takes_no_means(monkeypatch):
    model = sequence("sd_lora", loop)
    monkeypatch.setattr(method_of(model).head, "features", pytest.fail)
    with model.disable_adapter():
        assert model(pixel_values=data(0)["pixel_values"]).logits.shape == (32, 2)


@METHODS
def test_an_adapter_made_from_anothers_config_has_its_head(method):
    expected = scores(model := sequence(method, loop))
    model.add_adapter("twin", model.peft_config["default"])
    model.set_adapter("twin")
    assert_same(scores(model), expected)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("loss", ["plain", "smoothed", "custom"])
def test_a_stream_gets_its_means_under_any_loss(loss, tmp_path):
    def train(model, batch):
        made = trainer(model, batch, tmp_path, label_smoothing_factor=0.1 * (loss == "smoothed"))
        made.train_dataset = Stream(made.train_dataset)
        if loss == "custom":
            made.compute_loss_func = lambda out, labels, **_: F.cross_entropy(out.logits, labels)
        made.train()

    assert accuracy(sequence("pfd", train)) > 0.75


def test_a_token_task_under_a_loss_of_ones_own_goes_on_without_means():
    config = tiny.base("roberta").config
    model = get_peft_model(tf.RobertaForTokenClassification(config), ab.SDLoraConfig()).train()
    optimizer, ids = tiny.adamw(model), tiny.batch("roberta")["input_ids"]
    model(input_ids=ids).logits.square().mean().backward()
    optimizer.step()
    ab.next_task(model, 2)
    assert model.eval()(input_ids=ids).logits.shape == (4, 9, 5)


@pytest.mark.parametrize("first_label", [0, 4])
def test_an_appended_lora_gets_class_means_from_its_labelled_batches(first_label):
    own = data(2) | {"labels": data(0)["labels"]}
    config = LoraConfig(r=2, target_modules=find_targets(base()), modules_to_save=["classifier"])
    loop(lora := get_peft_model(base(), config), own)
    model = ab.combine(sequence("pfd", loop, tasks=2), lora, head="append")
    ab.fit_means(model, [own | {"labels": own["labels"] + first_label}])
    assert method_of(model).head.output.moments().counts.tolist() == [128] * 4 + [16] * 2
    assert accuracy(model) > 0.9


def test_names_stay_distinct_when_joined_and_are_free_once_removed():
    _, model = joined()
    ab.combine(model, joined()[1], head="append")
    assert len(model.config.label2id) == 12
    ab.remove_task(model, 0)
    ab.next_task(model, labels=["a0", "b0"])
    assert model.config.label2id["a0"] == 12


@pytest.mark.parametrize(
    ("method", "message"), [("lift", "SDLoraConfig or PFDConfig"), ("sd_lora", "open task alone")]
)
def test_only_pfd_takes_the_means_of_a_closed_task(method, message):
    with pytest.raises(InputError, match=message):
        ab.fit_means(tiny.adapted(method, "vit", tasks=2), [tiny.batch("vit")], task=0)
