"""Copies and averages that see an adapter's parameters, and nothing of its masks or layout."""

import copy
import gc
import math
import weakref

import pytest
import torch
from peft import PeftModel, get_peft_model
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.runs.training.models import load_base
from tiny import assert_same

every_method = pytest.mark.parametrize("method", tiny.CONFIGS)


def fresh(**options):
    return get_peft_model(tiny.base("llama"), tiny.CONFIGS["lift"](**{"r": 2, **options}))


def trained(**options):
    tiny.train(model := fresh(**options), "llama", 10)
    return model


def dense(model):
    return torch.cat([u.merged(u.method.bases[u.name])[0].flatten() for u in tiny.updates(model)])


@torch.no_grad()
def copy_parameters(source, target):
    for theirs, own in zip(source.parameters(), target.parameters(), strict=True):
        own.data.copy_(theirs)


def by_parameters(model, decay):
    def update():
        for own, theirs in zip(average.parameters(), model.parameters(), strict=True):
            own.data.mul_(decay).add_(theirs.data, alpha=1 - decay)

    return (average := copy.deepcopy(model)), update


def by_state(model, decay):
    def update():
        pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
        for own, theirs in pairs:
            own.copy_(decay * own + (1 - decay) * theirs)

    return (average := copy.deepcopy(model)), update


def by_torch(model, decay, use_buffers=False):
    average = AveragedModel(model, None, None, get_ema_multi_avg_fn(decay), use_buffers)
    average.update_parameters(model)
    return average.module, lambda: average.update_parameters(model)


def by_torch_with_buffers(model, decay):
    return by_torch(model, decay, use_buffers=True)


@pytest.mark.parametrize("average", [by_parameters, by_state, by_torch, by_torch_with_buffers])
@pytest.mark.parametrize(("decay", "every"), [(0.9, 1), (0.999, 1), (0.6, 5)])
def test_an_averaged_lift_is_the_average_of_its_dense_weights(average, decay, every, tmp_path):
    model = fresh()
    (copied, update), expected = average(model, decay), dense(model)
    ab.attach(model, optimizer := tiny.adamw(model), 15)
    for step in range(1, 16):
        tiny.train(model, "llama", step, optimizer, start=step - 1)
        if (step - 1) % every == 0:
            update()
            expected.lerp_(dense(model), 1 - decay)
    copied.save_pretrained(tmp_path)
    assert_close(dense(copied), expected, atol=2e-6, rtol=0)
    assert_close(dense(PeftModel.from_pretrained(tiny.base("llama"), tmp_path)), dense(copied))


def test_being_averaged_does_not_change_training():
    model = fresh()
    _, update = by_torch(model, 0.9)
    ab.attach(model, optimizer := tiny.adamw(model), 10)
    for step in range(10):
        tiny.train(model, "llama", step + 1, optimizer, start=step)
        update()
    assert_same(model.state_dict(), trained().state_dict())


def test_a_bare_list_of_averages_is_close_to_the_dense_average():
    model = fresh(refresh_every=10)
    live, start = list(tiny.trainable(model).values()), dense(model)
    averages, expected = [p.detach().clone() for p in live], start.clone()
    ab.attach(model, optimizer := tiny.adamw(model, lr=3e-3), 49)
    for step in range(49):
        tiny.train(model, "llama", step + 1, optimizer, start=step)
        expected.lerp_(dense(model), 0.2)
        for average, parameter in zip(averages, live, strict=True):
            average.lerp_(parameter.detach(), 0.2)
    for average, parameter in zip(averages, live, strict=True):
        parameter.data.copy_(average)
    assert (dense(model) - expected).norm() < 0.3 * (expected - start).norm()


@pytest.mark.parametrize("made", ["before", "after", "loaded"])
def test_copying_lifts_parameters_copies_the_model(made, tmp_path):
    target = copy.deepcopy(source := fresh())
    tiny.train(source, "llama", 10)
    if made == "after":
        target = fresh()
    elif made == "loaded":
        tiny.train(other := fresh(), "llama", 13, size=2)
        other.save_pretrained(tmp_path)
        target = PeftModel.from_pretrained(tiny.base("llama"), tmp_path, is_trainable=True)
    expected = tiny.logits(source, "llama")
    copy_parameters(source, target)
    tiny.train(source, "llama", 4)
    with torch.inference_mode():
        assert_close(tiny.logits(target, "llama"), expected)
    tiny.train(target, "llama", 4)
    assert_close(dense(target), dense(source))


def test_a_copy_outlives_its_source_and_does_not_keep_that_models_weights():
    source, target, unrelated = trained(), fresh(), tiny.disturb(trained())
    expected, base = dense(source), weakref.ref(source.get_base_model())
    copy_parameters(source, target)
    del source
    gc.collect()
    del unrelated
    gc.collect()
    assert base() is None
    assert_close(dense(target), expected)


def test_any_other_change_to_a_copy_is_left_as_it_is():
    model = trained()
    twin = tiny.updates(copy.deepcopy(model))[0]
    twin.values.data[0] += 1e-5
    expected = twin.values.detach().clone()
    assert_same(twin.entries()[-1][1], expected)


@every_method
@pytest.mark.parametrize("average", [by_state, by_torch_with_buffers])
def test_an_average_over_buffers_keeps_the_layout(method, average, tmp_path):
    model = tiny.adapted(method, "llama", tasks=2, r=3)
    for decay in (0.9, 0.99, 0.999, 0.7, 0.83):
        copied, update = average(model, decay)
        update()
        assert_close(tiny.logits(copied, "llama"), tiny.logits(model, "llama"))
        copied.save_pretrained(tmp_path)
        loaded = PeftModel.from_pretrained(tiny.base("llama"), tmp_path)
        assert_close(tiny.logits(loaded, "llama"), tiny.logits(model, "llama"))


@pytest.mark.parametrize("method", tiny.CONTINUAL)
def test_a_copy_still_takes_a_new_layout(method):
    model, other = tiny.adapted(method, "llama"), tiny.adapted(method, "llama", tasks=3)
    copied = copy.deepcopy(model)
    ab.next_task(copied, r=3)
    assert copy.deepcopy(tiny.updates(copied)[0]).ranks.tolist() == [2, 3]
    copied.load_state_dict(other.state_dict())
    assert_same(tiny.logits(copied, "llama"), tiny.logits(other, "llama"))


@every_method
def test_the_reference_of_trls_dpo_is_the_policy_as_it_began(method, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    def load():
        return load_base("tiny/llama", "generation", ())

    base = load()
    ids = base.processor("one two three four", return_tensors="pt").input_ids
    model = get_peft_model(base.model, tiny.CONFIGS[method](task_type="CAUSAL_LM"))
    for task in range(2 if method in tiny.CONTINUAL else 1):
        if task:
            ab.next_task(model)
        ab.attach(model.train(), optimizer := tiny.adamw(model), 8)
        for _ in range(8):
            model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(load().model, tmp_path, is_trainable=True)
    expected = model(ids).logits
    rows = [{"prompt": "one two", "chosen": " three", "rejected": " four"}] * 2
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(tmp_path, max_steps=5, learning_rate=0.01, logging_steps=1, **quiet),
        train_dataset=Dataset.from_list(rows),
        processing_class=base.processor,
        callbacks=[ab.Callback()],
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < losses[0]
    model.set_adapter("ref")
    assert_close(model.eval()(ids).logits, expected)
