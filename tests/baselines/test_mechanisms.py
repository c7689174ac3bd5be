"""Each continual baseline is trained, to show that what sets it apart has its intended effect."""

import math
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from peft import get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.baselines.incremental.base import Images, cosines
from adapterbook.baselines.o_lora import OLoraConfig
from adapterbook.baselines.sapt import SaptConfig
from adapterbook.methods.bridge import method_of
from adapterbook.runs.registry import METHODS
from adapterbook.runs.training import train
from incremental import OPTIONS
from training_specs import make, weights


def descend(model, loss, steps, lr=0.02):
    optimizer = torch.optim.Adam(tiny.trainable(model).values(), lr)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        model.train()
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def images(task):
    """Two classes, in a colour that is their task's own."""
    labels = 2 * task + torch.arange(12) % 2
    pixels = 0.3 * torch.randn(12, 3, 8, 8, generator=torch.Generator().manual_seed(task))
    pixels[:, task] += 2
    pixels[1::2, :, ::2] += 1
    pixels[::2, :, ::2] -= 0.5
    return Images(pixels, labels)


def build(name, **options):
    torch.manual_seed(0)
    baseline = resolve_name(METHODS[name].baseline)(**OPTIONS[name] | options)
    return baseline.on(tiny.base("vit", classes=2), 3).eval()


def learn(model, tasks, steps=15):
    for task in tasks:
        if task:
            model.next_task(2)
        batch = images(task)
        with torch.no_grad():
            model.begin_task(lambda batch=batch: iter([batch]))
        descend(model, lambda batch=batch: model.loss(batch), steps)
        with torch.no_grad():
            model.end_task(lambda batch=batch: iter([batch]))
    return model


@torch.no_grad()
def label_loss(model, task):
    """The loss of the labels alone, as prediction would have it."""
    batch = images(task)
    return model.head.loss(model.features(batch), batch.labels)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_baseline_learns_under_a_head_that_cannot(name):
    model = build(name, pull=0) if name == "l2p" else build(name)  # or its keys could do the work
    for weight in model.head.requires_grad_(False).parameters():
        weight *= 10  # or no feature could give a confident answer
    before = label_loss(model, 0)
    after = label_loss(learn(model, [0], steps=30), 0)
    assert after < 0.7 * before


def test_a_short_task_fits_a_cosine_head_only_from_a_large_scale():
    small, large = (learn(build("ease", scale=scale), [0], steps=40) for scale in (1, 16))
    floor = math.log1p(math.exp(-2 * small.head.scale.item()))  # at cosines of 1 and -1
    assert label_loss(large, 0) < floor < label_loss(small, 0)
    assert 1 < small.head.scale < 1.5
    large.next_task(2)
    assert large.head.scale == 16


def test_positioned_prompts_stand_where_the_class_token_does():
    gaps = {}
    for positioned in (False, True):
        model, batch = build("l2p", positioned=positioned, length=1, chosen=1), images(0)
        token = model.backbone.net.embeddings.cls_token
        model.prompts.data[:] = token[0]
        outputs = []
        model.backbone.net.layernorm.register_forward_hook(lambda *call, o=outputs: o.append(call))
        feature = model.features(batch)
        gaps[positioned] = (feature - outputs[-1][2][:, 1]).abs().max()
    assert gaps[True] < 1e-5 < 0.01 < gaps[False]


def test_l2ps_pull_draws_the_chosen_keys_to_the_images():
    def nearest(pull):
        model = learn(build("l2p", pull=pull), [0])
        return cosines(model.query(images(0)), model.keys).topk(2).values.mean()

    assert nearest(0) < 0.6 < 0.8 < nearest(0.1)


@pytest.mark.parametrize("name", ["dual_prompt", "pgp"])
def test_keys_find_their_task_and_its_expert_matters(name):
    model = learn(build(name), range(3))
    for task in range(3):
        assert (model.nearness(images(task)).argmax(dim=2) == task).all()
    own = model.features(images(0))
    model.experts.closed[1] += 1
    assert torch.equal(model.features(images(0)), own)
    model.experts.closed[0] = model.experts.open.detach()[0]
    assert (model.features(images(0)) - own).abs().max() > 0.01


def test_codas_components_weigh_most_on_the_task_that_drew_their_keys():
    model = learn(build("coda_prompt", end_to_end=False), range(3), steps=30)
    for task in range(3):
        by_task = model.weights(model.query(images(task)), 0).view(-1, 3, 2)
        assert by_task.mean(dim=(0, 2)).argmax() == task


def test_hides_alignment_lets_the_head_tell_tasks_apart():
    def loss(align_lr):
        model = learn(build("hide_prompt", samples=60, align_lr=align_lr), [0, 1], steps=5)
        features, labels = model.prompted.means, model.prompted.labels
        return F.cross_entropy(model.head(features), labels)

    assert loss(0.05) < 0.7 * loss(1e-9)


def test_o_loras_penalty_turns_a_new_lora_away_from_the_old():
    free, charged = (learn(build("o_lora", penalty=p), [0, 1], 30).overlap() for p in (0, 0.5))
    assert charged < free / 5


def test_inf_loras_memory_keeps_an_old_tasks_features():
    def drift(share):
        model = learn(build("inf_lora", share=share), [0])
        before = model.features(images(0))
        return (learn(model, [1]).features(images(0)) - before).norm()

    assert drift(0.999) < drift(0) / 2


def test_moes_gates_differ_between_tokens_unless_the_penalty_shuts_them():
    def variety(penalty):
        model, gates = learn(build("moe_lora", penalty=penalty), [0], steps=30), []
        model.softmax.register_forward_hook(lambda *call: gates.append(call[2][..., 1].std()))
        model.features(images(0))
        return max(gates)

    assert variety(1.0) < variety(0) / 5


def texts(task, seed=0):
    """Prompts in a task's own words, all with its one answer."""
    batch = tiny.batch("t5", seed, size=8, task=task)
    return batch | {"labels": torch.full((8, 1), 20 + task)}


def in_turn(config, tasks, steps=25):
    torch.manual_seed(0)
    model = get_peft_model(tiny.base("t5", layers=1), config)
    method = method_of(model)
    for task in range(tasks):
        if task:
            ab.next_task(model)
        batch = texts(task)
        method.begin_task([batch])
        descend(model, lambda batch=batch: model(**batch).loss + method.penalty(), steps)
        method.end_task([batch])
    return model


@torch.no_grad()
def routes(model, tasks):
    """The mean weight of each block, on unseen prompts of each task."""
    method, found = method_of(model), []
    for task in range(tasks):
        batch = texts(task, seed=1)
        padding = batch["attention_mask"][..., None] == 0
        maxima = method.embedding(batch["input_ids"]).masked_fill(padding, -math.inf).amax(dim=1)
        found.append(method.scores(maxima).softmax(dim=1).mean(dim=0))
    return torch.stack(found)


def test_sapts_replay_keeps_an_old_task_on_its_block():
    kept, drifted = (
        in_turn(SaptConfig(r=2, lora_alpha=4, replay_share=1, replay_weight=weight), 2)
        for weight in (0.5, 0)
    )
    assert routes(kept, 2).diagonal().min() > 0.8
    assert routes(drifted, 2)[0, 0] < 0.5
    assert kept(**texts(0)).loss < drifted(**texts(0)).loss / 2


def test_supervision_opens_the_new_block_that_a_strong_replay_shuts():
    plain, supervised = (
        in_turn(SaptConfig(r=2, lora_alpha=4, replay_share=1, replay_weight=50, supervised=flag), 3)
        for flag in (False, True)
    )
    assert routes(plain, 3).diagonal().min() < 0.5
    assert routes(supervised, 3).diagonal().min() > 0.7


TWO = {"name": "generated/sums/0+generated/sums/5", "max_eval": 12, "final_only": True}


def test_a_supervised_run_stores_each_tasks_prompts_once(tmp_path):
    options = {"supervised": True, "replay_share": 0.1}
    train(make("t5", "sapt", options, data=TWO | {"max_train": 20}, steps=1), tmp_path)
    (stored,) = (values for name, values in weights(tmp_path).items() if name.endswith("routes"))
    assert_close(stored, torch.eye(2).repeat_interleave(2, dim=0))


def test_the_o_lora_adapters_penalty_turns_a_new_block_away_from_the_old():
    def overlap(penalty):
        updates = tiny.updates(in_turn(OLoraConfig(r=2, penalty=penalty), 2))
        return sum((update.old_A @ update.A.T).abs().sum() for update in updates)

    free, charged = overlap(0), overlap(0.5)
    assert charged < free / 5


def test_replay_keeps_answers_that_one_lora_forgets(tmp_path):
    def first_task(replay):
        spec = make("llama", data=TWO, steps=30, batch_size=16, lr=0.03, replay=replay)
        return train(spec, tmp_path).curves["scores"][-1][0]

    kept, forgotten = first_task(0.5), first_task(0)
    assert kept > forgotten + 5
