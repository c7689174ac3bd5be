import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.methods.base import Step
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.lift import largest, low_rank
from adapterbook.methods.sparse import sampled_product
from tiny import assert_same, one_layer

CRITERIA = ["principal", "smallest", "magnitude", "gradient", "movement", "random"]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def mask_of(weight, **options):
    return one_layer(ab.LiftConfig(**{"r": 1, **options}), weight=weight)[1].indices.tolist()


def loss(model, step, dtype=torch.float64):
    output = model(random(6, 8, seed=step).to(dtype))
    return F.mse_loss(output, random(6, 12, seed=100 + step).to(dtype))


@pytest.mark.parametrize("svd", ["gram", "full", "randomised"])
def test_the_papers_worked_example(svd):
    rows = [(-4, 0, 2, 5), (6, 2, 8, 0), (4, 3, -1, 2), (-3, 1, 0, 2), (0, 3, 2, 7)]
    assert mask_of(torch.tensor(rows), filter_rank=2, svd=svd) == [0, 3, 4, 5, 6, 15, 17, 18, 19]


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_ties_still_give_k_distinct_entries(criterion, fill):
    assert len(set(mask_of(torch.full((12, 8), fill), criterion=criterion))) == 20


@pytest.mark.parametrize("seed", range(4))
def test_the_mask_against_a_full_svd_and_its_symmetries(seed):
    weight = random(30, 17, seed=seed)
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    order = ((left[:, :3] * values[:3]) @ right[:3]).abs().flatten().argsort(descending=True)
    mask = mask_of(weight, r=3)
    assert mask == sorted(order[:141].tolist())
    assert mask_of(weight, r=3, criterion="smallest") == sorted(order[-141:].tolist())
    assert mask_of(-0.01 * weight, r=3) == mask
    assert sorted(i % 30 * 17 + i // 30 for i in mask_of(weight.T, r=3)) == mask
    by_size = largest(weight.abs(), 141).tolist()
    assert mask_of(weight, r=3, filter_rank=17) == mask_of(weight, r=3, criterion="magnitude")
    assert mask_of(weight, r=3, filter_rank=17) == by_size != mask


def test_a_randomised_svd_leaves_the_global_stream_alone():
    state = torch.get_rng_state()
    assert_same(*(low_rank(random(40, 30), 3, "randomised") for _ in range(2)))
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("tokens", [1, 7, 300])
@pytest.mark.parametrize("k", [1, 40, 600])
def test_the_sampled_product_is_the_dense_one_gathered(tokens, k):
    left, right = random(tokens, 30), random(tokens, 20, seed=1)
    indices = largest(random(30, 20, seed=2), k)
    assert_close(sampled_product(left, right, indices), (left.T @ right).flatten()[indices])


@pytest.mark.parametrize("shape", [(40,), (5, 40), (2, 3, 40)])
def test_compact_gradients_equal_dense_ones_under_accumulation(shape):
    model, update, base = one_layer(ab.LiftConfig(r=1), rows=50, columns=40)
    dense = copy.deepcopy(tiny.disturb(model)).merge_and_unload().requires_grad_()
    for seed in range(2):
        x, twin = (random(*shape, seed=seed).requires_grad_() for _ in range(2))
        model(x).sin().sum().backward()
        dense(twin).sin().sum().backward()
        assert_close(x.grad, twin.grad)
    assert_close(update.values.grad, dense[0].weight.grad.flatten()[update.indices])
    assert base.weight.grad is None
    assert not update.dense_grad.numel()


def test_a_full_budget_is_adamw_on_the_whole_matrix():
    model, update, base = one_layer(ab.LiftConfig(r=100, refresh_every=2), bias=False)
    dense = copy.deepcopy(base).requires_grad_()
    ours, theirs = tiny.adamw(model), tiny.adamw(dense)
    ab.attach(model, ours, 8)
    for step in range(8):
        for module, optimizer in ((model, ours), (dense, theirs)):
            loss(module, step).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(update.merged(base)[0], dense.weight)


@pytest.mark.parametrize("criterion", ["principal", "magnitude", "gradient", "movement"])
def test_training_equals_a_dense_rendering_of_the_algorithm(criterion):
    config = ab.LiftConfig(r=1, filter_rank=2, refresh_every=4, criterion=criterion)
    model, update, base = one_layer(config, bias=False)
    ab.attach(model, optimizer := tiny.adamw(model, lr=0.1, weight_decay=0), 14)
    dense = copy.deepcopy(base).requires_grad_()
    weight = dense.weight.data
    mask = torch.zeros(96, dtype=torch.bool).index_fill(0, update.indices.long(), True).view(12, 8)
    mean, square, movement, grad = torch.zeros(4, 12, 8, dtype=torch.float64)
    for t in range(1, 15):
        if t % 4 == 0:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
            principal = (left[:, :2] * values[:2]) @ right[:2]
            sizes = {"principal": principal, "magnitude": weight, "gradient": grad}
            scores = sizes[criterion].abs() if criterion in sizes else movement
            mask = scores >= scores.flatten().topk(20).values[-1]
        (grad,) = torch.autograd.grad(loss(dense, t), dense.weight)
        movement = movement - weight * grad
        mean, square = (0.9 * mean + 0.1 * grad) * mask, (0.95 * square + 0.05 * grad**2) * mask
        weight -= 0.1 * mean / (1 - 0.9**t) / ((square / (1 - 0.95**t)).sqrt() + 1e-8)
        loss(model, t).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(update.past_indices)
    assert_close(update.merged(base)[0], weight)


def test_refreshes_come_before_every_fifth_step_and_touch_nothing_else():
    model, update, base = one_layer(ab.LiftConfig(r=1, refresh_every=5, criterion="random"))
    optimizer, seen = tiny.adamw(model), {}
    optimizer.register_step_post_hook(lambda *_: seen.update(output=model(random(3, 8))))
    ab.attach(model, optimizer, 19)
    masks = []
    for step in range(19):
        masks.append(update.indices.tolist())
        for _ in range(2):
            loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_same(model(random(3, 8)), seen["output"])
    assert [t + 1 for t in range(1, 19) if masks[t] != masks[t - 1]] == [5, 10, 15]
    assert update.indices.tolist() == masks[-1]  # no refresh after the last step
    changed = (update.merged(base)[0] != base.weight).flatten().nonzero()[:, 0]
    assert set(changed.tolist()) == set().union(*masks)


def test_training_state_is_twenty_bytes_a_selected_weight():
    config = ab.LiftConfig(r=1, refresh_every=None)
    model, update, _ = one_layer(config, rows=200, columns=200, dtype=torch.float32)
    optimizer = tiny.adamw(model)
    model(torch.randn(4, 200)).sum().backward()
    optimizer.step()
    state = [*update.buffers(), update.values, update.values.grad]
    state += optimizer.state[update.values].values()
    assert sum(tensor.nbytes for tensor in state) // 400 == 20


def test_small_steps_add_up_on_a_bf16_base():
    weight = torch.full((12, 8), 0.04)
    model, update, base = one_layer(ab.LiftConfig(r=1), weight=weight, dtype=torch.bfloat16)
    ab.attach(model, optimizer := tiny.adamw(model, lr=1e-5, weight_decay=0), 100)
    for _ in range(100):
        model(torch.ones(1, 8, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (base.weight - update.merged(base)[0]).sum().item() > 0.9 * 20 * 100 * 1e-5
    assert not torch.equal(base.weight.clone(), model.merge_and_unload()[0].weight)


@pytest.mark.parametrize(
    ("targets", "modules", "count"), [(None, 7, 319_815_680), ("mlp", 3, 185_597_952)]
)
def test_the_published_budgets_of_llama_2_7b(targets, modules, count):
    with torch.device("meta"):
        base = tf.LlamaForCausalLM(tf.LlamaConfig())
    model = get_peft_model(base, ab.LiftConfig(r=128, target_modules=targets))
    assert len(adapted_modules(model)) == 32 * modules
    assert model.get_nb_trainable_parameters()[0] == count


def test_the_default_budget_is_five_percent():
    _, update, _ = one_layer(ab.LiftConfig(), rows=200, columns=200)
    assert len(update.values) == 0.05 * 200 * 200


@pytest.mark.parametrize(
    ("total", "expected"), [(50, [11, 22, 33, 44]), (2100, range(400, 2001, 400))]
)
def test_the_automatic_interval(total, expected):
    lift = one_layer(ab.LiftConfig())[1].method
    steps = (Step(None, done, total) for done in range(total))
    assert [step.done + 2 for step in steps if lift._refreshes_after(step)] == list(expected)
