"""PFD's mathematics. Its prompts and generation are in test_pfd_calls.py."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, method_of
from adapterbook.methods.pfd import route, similarity
from adapterbook.methods.pfd.tasks import routing
from adapterbook.methods.targets import find_targets
from tiny import assert_same, logits, one_layer


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def three_blocks(**options):
    model, update, base = one_layer(ab.PFDConfig(r=2, lora_alpha=6, top_k=None, **options))
    for task, rank in enumerate([2, 3, 1]):
        if task:
            ab.next_task(model, r=rank)
        ab.fit_means(tiny.disturb(model, task), [{"input": random(5, 4, 8, seed=task) + task}])
    return model.eval(), update, base


def trained_apart(kind, task, **options):
    torch.manual_seed(task)
    model = get_peft_model(tiny.base(kind), tiny.CONFIGS["pfd"](**options))
    tiny.train(model, kind, 4, task=task)
    return model


def lora_twin(model, kind, task):
    """A stock LoRA with the factors of one task."""
    base, config = tiny.base(kind), model.active_peft_config
    options = {"target_modules": find_targets(base), "fan_in_fan_out": kind == "gpt2"}
    twin = get_peft_model(base, LoraConfig(r=config.r, lora_alpha=config.lora_alpha, **options))
    for name, layer in adapted_modules(twin).items():
        block = method_of(model).updates[name].blocks()[task]
        layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data = block.A, block.B
    return twin


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_one_task_is_plain_lora_and_so_is_a_block_that_wins_everywhere(kind):
    model = tiny.adapted("pfd", kind)
    assert_close(logits(model, kind), logits(lora_twin(model, kind, 0), kind))
    model = tiny.adapted("pfd", kind, tasks=3, top_k=1)
    with routing(model, force=1):
        assert_close(logits(model, kind), logits(lora_twin(model, kind, 1), kind))


@pytest.mark.parametrize("seed", range(3))
def test_routing_weights(seed):
    scores = random(20, 5, seed=seed)
    for k in (1, 2, 5):
        kept = scores.softmax(1) * (scores >= scores.topk(k).values[:, -1:])
        assert_close(route(scores + 7, k, 1, 1), kept / kept.sum(1, keepdim=True))
    assert_same(route(scores, 9, 1, 1), route(scores, None, 1, 1))
    assert_close(route(scores, None, 1, 1e-6), route(scores, 1, 1, 1))
    nucleus = route(torch.tensor([[0.2, 0.5, 0.3]]).log(), None, 0.7, 1)
    assert_close(nucleus, torch.tensor([[0, 0.625, 0.375]]))


def test_the_similarities():
    means, variances = (
        torch.tensor([[3.0, 4.0], [30.0, 0.0]]),
        torch.tensor([[1.0, 4.0], [2.0, 2.0]]),
    )
    f = means[:1, None]

    def compare(kind, features=f):
        return similarity(kind, features, means, variances)[0]

    assert_close(compare("l2"), torch.tensor([0, -(745**0.5)]))
    assert_close(compare("dot"), torch.tensor([25, 90]) / 2**0.5)  # it prefers the larger mean
    assert_close(compare("cosine", 9 * f), torch.tensor([1, 0.6]))
    normal = torch.distributions.Normal(means, variances.sqrt())
    assert_close(compare("gaussian"), normal.log_prob(f[0]).sum(1))


@pytest.mark.parametrize("detach_old", [False, True])
def test_the_fused_form_is_the_sum_over_blocks(detach_old):
    model, update, base = three_blocks(detach_old=detach_old, temperature=2)
    x = random(4, 6, 8, seed=9).requires_grad_()
    weights = (-torch.cdist(base(x).mean(1), update.means) / 2).softmax(1).detach()
    factors = [*((b.A, b.B) for b in update.blocks()[:2]), (update.A, update.B)]
    terms = [
        weights[:, j, None, None] * 6 / len(A) * x @ A.T @ B.T for j, (A, B) in enumerate(factors)
    ]
    old = terms[0] + terms[1]
    summed = base(x) + (old.detach() if detach_old else old) + terms[2]
    wanted = (x, update.A, update.B)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), wanted)) for y in (model(x), summed)))


@pytest.mark.parametrize("sizes", [[12], [1] * 12, [5, 4, 3]])
@pytest.mark.parametrize("stepping", [True, False])
def test_the_statistics_do_not_depend_on_batching(sizes, stepping):
    model, update, base = one_layer(ab.PFDConfig(similarity="gaussian"))
    x, optimizer = random(12, 4, 8) + 3, tiny.adamw(model)
    for part in x.split(sizes):
        model(part).sum().backward()
        if stepping:
            optimizer.step()
    optimizer.step()
    (block,), features = update.blocks(), base(x).mean(1)
    assert block.seen == 12
    assert_close((block.mean, block.variance), (features.mean(0), features.var(0, correction=0)))


def test_an_example_joins_the_open_mean_before_it_is_routed():
    model, update, base = three_blocks()
    x = random(3, 4, 8, seed=9)
    with routing(model) as calls:
        model.train()(x)
    for f, weights in zip(base(x).mean(1), calls[0]["0"], strict=True):
        means = torch.cat([update.means[:2], (5 * update.means[2:] + f) / 6])
        assert_close(weights, (-(f - means).norm(dim=1)).softmax(0))


def test_means_keep_moving_on_a_bf16_model():
    model, update, _ = one_layer(
        ab.PFDConfig(), weight=torch.eye(4), bias=False, dtype=torch.bfloat16
    )
    optimizer = tiny.adamw(model, lr=0)
    for value in torch.linspace(1, 1.5, 400):
        model(torch.full((50, 1, 4), value, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
    assert_close(update.means, torch.full((1, 4), 1.25), atol=1e-3, rtol=0)


def test_only_training_changes_means_and_only_the_open_one():
    model = tiny.adapted("pfd", "llama", tasks=3)
    before, inputs = tiny.snapshot(model), tiny.batch("llama")
    model.eval()(**inputs)
    model.train().generate(inputs["input_ids"][:, :5], max_new_tokens=2)
    with torch.no_grad():
        model(**inputs)
    assert_same(model.state_dict(), before)
    old = [update.blocks()[:2] for update in tiny.updates(model)]
    tiny.train(model, "llama", 3)
    assert_same([update.blocks()[:2] for update in tiny.updates(model)], old)
    assert tiny.updates(model)[0].counts.tolist() == [8, 8, 20]
    assert not any(update.means.requires_grad for update in tiny.updates(model))


@pytest.mark.parametrize("kind", tiny.MODELS)
def test_separable_tasks_find_their_own_blocks(kind):
    torch.manual_seed(0)
    model = get_peft_model(tiny.base(kind), tiny.CONFIGS["pfd"](top_k=1))
    for task in range(3):
        if task:
            ab.next_task(model)
        tiny.train(model, kind, 6, tiny.adamw(model, lr=0.002), task=task)
    with routing(model) as calls:
        for task in range(3):
            logits(model, kind, size=16, task=task)
    confusion = torch.stack([torch.cat(list(call.values())).mean(0) for call in calls])
    assert confusion.diag().min() > 2 / 3  # twice chance
    assert method_of(model).stats()["own_block_share"] > 0.7


def test_a_task_that_has_seen_nothing_is_not_chosen():
    model = tiny.adapted("pfd", "llama", tasks=2, top_k=None)
    before = logits(model, "llama")
    ab.next_task(model)
    assert_close(logits(model, "llama"), before)


def test_the_routing_controls():
    model = tiny.adapted("pfd", "vit", tasks=4)
    with routing(model, "uniform") as uniform:
        logits(model, "vit")
    with routing(model, "random") as drawn:
        logits(model, "vit", size=200)
    assert all((weights == 0.25).all() for weights in uniform[0].values())
    assert all(weights.max(1).values.min() == 1 for weights in drawn[0].values())
    assert all(weights.mean(0).min() > 0.15 for weights in drawn[0].values())


def test_layers_outside_the_subset_and_decoders_borrow_weights():
    everywhere = logits(tiny.adapted("pfd", "t5", tasks=3), "t5")
    assert_same(logits(tiny.adapted("pfd", "t5", tasks=3, layers=[0, 1]), "t5"), everywhere)
    for layers, last in (([0], 0), (None, 1)):
        for update in tiny.updates(tiny.adapted("pfd", "t5", layers=layers)):
            block = 0 if update.name.startswith("encoder.block.0") else last
            assert update.source == f"encoder.block.{block}.layer.0.SelfAttention.{update.name[-1]}"
            assert update.means.shape[1] == (12 if update.source == update.name else 0)
    with pytest.raises(InputError, match="must include 0"):
        tiny.adapted("pfd", "t5", layers=[1])


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_which_means_depend_on_the_blocks(kind):
    def means(features, size):
        model = get_peft_model(tiny.base(kind), ab.PFDConfig(features=features, noise=0))
        tiny.train(tiny.disturb(model, size=size), kind, 1)
        return [router.blocks()[0].mean for router in method_of(model).routers]

    plain, adapted = means("adapted", 0), means("adapted", 0.2)
    assert_same(adapted[:2], plain[:2])
    assert not torch.allclose(adapted[2], plain[2])
    assert_close(means("base", 0.2), plain)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_adapters_join_in_any_order_and_leave_again(kind, tmp_path):
    parts = [trained_apart(kind, task, r=rank) for task, rank in enumerate([1, 3, 2])]
    parts[0].save_pretrained(tmp_path)
    fresh = [get_peft_model(tiny.base(kind), tiny.CONFIGS["pfd"]()) for _ in range(2)]
    joined = ab.combine(fresh[0], tmp_path, *parts[1:])
    assert tiny.updates(joined)[0].ranks.tolist() == [1, 3, 2]
    assert_close(logits(joined, kind), logits(ab.combine(fresh[1], *parts[::-1]), kind))
    ab.remove_task(joined, -1)
    ab.remove_task(joined, 0)
    assert_close(logits(joined, kind), logits(parts[1], kind))
    with routing(ab.combine(joined, parts[1])) as calls:
        assert_close(logits(joined, kind), logits(parts[1], kind))
    assert all((weights == 0.5).all() for weights in calls[0].values())


def test_a_stock_lora_joins_once_it_has_means():
    source, model = tiny.adapted("pfd", "llama"), trained_apart("llama", 1)
    ab.combine(model, lora_twin(source, "llama", 0))
    with pytest.raises(InputError, match=r"Task 1 has no means.*task=1"):
        logits(model, "llama")
    ab.fit_means(model, [tiny.batch("llama", size=8, task=0)])
    assert_close(*([u.blocks()[-1] for u in tiny.updates(m)] for m in (model, source)))


def test_classifiers_join_with_their_classes():
    first, second = (trained_apart("vit", task, top_k=1, head="random") for task in range(2))
    with pytest.raises(InputError, match="head is untrained"):
        ab.combine(get_peft_model(tiny.base("vit"), ab.PFDConfig()), first, head="keep")
    expected = logits(second, "vit", task=1)
    with pytest.raises(InputError, match="head='append'"):
        ab.combine(first, second)
    with routing(ab.combine(first, second, head="append"), force=1):
        assert_close(logits(first, "vit", task=1)[:, 3:], expected)


def test_adapters_that_do_not_fit_are_refused_and_nothing_changes():
    model = trained_apart("llama", 0)
    before = tiny.snapshot(model)
    for other, message in [
        (trained_apart("llama", 1, target_modules=["query"]), "Only one of the adapters targets"),
        (trained_apart("llama", 1, layers=[0]), "different statistics"),
        (tiny.adapted("sd_lora", "llama"), "Only PFD adapters and plain LoRAs"),
    ]:
        with pytest.raises(InputError, match=message):
            ab.combine(model, trained_apart("llama", 2), other)
    for task, message in ((0, "only task"), (1, "no task 1")):
        with pytest.raises(InputError, match=message):
            ab.remove_task(model, task)
    with pytest.raises(InputError, match="saw no data"):
        ab.fit_means(model, [])
    assert_same(model.state_dict(), before)


def test_an_rslora_joins_at_its_own_scale():
    other = get_peft_model(tiny.base("llama"), LoraConfig(r=4, lora_alpha=6, use_rslora=True))
    model = ab.combine(trained_apart("llama", 0), other)
    assert tiny.updates(model)[0].scales.tolist() == [2, 3]


def test_fitting_replaces_the_means_and_needs_no_decoder():
    model, inputs = trained_apart("t5", 0), tiny.batch("t5", task=2)
    ab.fit_means(model, [{name: inputs[name] for name in ("input_ids", "attention_mask")}])
    once = get_peft_model(tiny.base("t5"), ab.PFDConfig())
    ab.fit_means(once, [inputs])
    assert_close(*((u.means, u.counts) for u in (tiny.updates(m)[0] for m in (model, once))))


def test_an_example_joins_the_open_variance_too():
    model, update, base = three_blocks(similarity="gaussian", temperature=20)
    x = random(1, 4, 8, seed=9)
    with routing(model) as calls:
        model.train()(x).sum().backward()
    tiny.adamw(model, lr=0).step()
    scores = similarity("gaussian", base(x).mean(1)[:, None], update.means, update.variances)
    assert_close(calls[0]["0"], (scores / 20).softmax(1))


def test_top_one_gives_exactly_the_nearest_blocks_output():
    model, update, base = three_blocks()
    model.active_peft_config.top_k = 1
    x, block = random(5, 4, 8, seed=1).mean(0, keepdim=True) + 1, update.blocks()[1]
    assert_close(model(x), base(x) + block.scale * x @ block.A.T @ block.B.T)


def test_a_lora_joins_from_any_start_that_left_the_base_alone():
    other = get_peft_model(tiny.base("llama"), LoraConfig(r=4, init_lora_weights="orthogonal"))
    assert tiny.updates(ab.combine(trained_apart("llama", 0), other))[0].ranks[-1] == 4
