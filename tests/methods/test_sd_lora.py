import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import PeftModel, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.methods.sd_lora import SDLoraUpdate, norm
from tiny import assert_same, logits, one_layer


def sequence(tasks=3, **options):
    model, update, base = one_layer(ab.SDLoraConfig(rank_schedule=[3, 1, 2], **options))
    for task in range(tasks):
        if task:
            ab.next_task(model)
        tiny.disturb(model, seed=task)
    return model, update, base


def dense_directions(update, kind="factors", current="none"):
    """Every direction as a whole matrix, normalised by the definition."""
    sizes = {
        "factors": lambda A, B: B.norm() * A.norm(),
        "product": lambda A, B: (B @ A).norm(),
        "none": lambda A, B: 1,
    }
    ranks = update.ranks[:-1].tolist()
    old = zip(update.old_A.split(ranks), update.old_B.split(ranks, dim=1), strict=True)
    closed = [B @ A / sizes[kind](A, B) for A, B in old]
    return torch.stack([*closed, update.B @ update.A / sizes[current](update.A, update.B)])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("kind", "current"),
    [("factors", False), ("product", False), ("product", True), ("none", False)],
)
def test_both_forms_equal_the_sum_over_tasks(dense, kind, current, monkeypatch):
    monkeypatch.setattr(SDLoraUpdate, "dense_is_cheaper", lambda *_: dense)
    model, update, base = sequence(normalise=kind, normalise_current=current)
    x = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True)
    directions = dense_directions(update, kind, kind if current else "none")
    summed = base(x) + sum(a * x @ D.T for a, D in zip(update.alpha, directions, strict=True))
    wanted = (x, update.A, update.B, update.alpha)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), wanted)) for y in (model(x), summed)))


def test_the_dense_form_takes_over_near_a_quarter_of_the_width():
    _, update, _ = one_layer(ab.SDLoraConfig(), rows=384, columns=384)
    x = torch.empty(24, 65, 384)
    assert [update.dense_is_cheaper(x, rank) for rank in (10, 50, 100)] == [False, False, True]
    assert not update.dense_is_cheaper(x[:1, :1], 200)


def test_a_task_starts_with_only_B_learning():
    model, update, _ = sequence()
    ab.next_task(model)
    model(torch.randn(5, 8, dtype=torch.float64)).square().sum().backward()
    assert not update.A.grad.any()
    assert update.B.grad.all()
    assert (update.alpha.grad != 0).tolist() == [True, True, True, False]


def test_the_two_normalisers():
    torch.manual_seed(0)
    A, B, M = torch.randn(3, 8).double(), torch.randn(12, 3).double(), torch.randn(3, 3).double()
    assert_close(norm(A, B, "product"), (B @ A).norm())
    assert_close(norm(M.inverse() @ A, B @ M, "product"), norm(A, B, "product"))
    assert norm(A, B, "factors") > (B @ A).norm()
    assert_close(norm(A[:1], B[:, :1], "factors"), (B[:, :1] @ A[:1]).norm())
    for kind in ("factors", "product"):
        assert_close(norm(2 * A, 3 * B, kind), 6 * norm(A, B, kind))


def test_one_alpha_serves_all_layers_and_gets_their_summed_gradient():
    model = tiny.adapted("sd_lora", "llama", tasks=3)
    (name,) = [key for key in model.state_dict() if key.endswith("alpha")]
    grad = tiny.gradients(model, tiny.batch("llama"))[name]
    directions = {u.name: dense_directions(u).detach() for u in tiny.updates(model)}
    weights = tiny.gradients(model.merge_and_unload().requires_grad_(), tiny.batch("llama"))
    expected = sum((weights[f"{n}.weight"] * D).sum((1, 2)) for n, D in directions.items())
    assert_close(grad, expected, atol=1e-4, rtol=1e-4)
    separate = tiny.adapted("sd_lora", "llama", tasks=3, share_alpha=False)
    assert sum(key.endswith("alpha") for key in separate.state_dict()) == 4
    assert sum(key.endswith("alpha") for key in tiny.gradients(separate, tiny.batch("llama"))) == 4


def test_alpha_is_reset_or_carried_over():
    model, update, _ = sequence(alpha_init=0.8)
    ab.next_task(model)
    assert update.alpha.tolist() == [0.8] * 4
    model, _, _ = sequence(normalise="none", reset_alpha=False)
    x = torch.randn(5, 8, dtype=torch.float64)
    before = model(x)
    ab.next_task(model)
    assert_close(model(x), before)


def test_a_normalised_open_direction_has_no_radial_gradient_and_cannot_be_zero():
    model, update, _ = sequence(normalise="product", normalise_current=True)
    x = torch.randn(5, 8, dtype=torch.float64)
    model(x).square().sum().backward()
    assert abs((update.B.grad * update.B).sum()) < 1e-10 < update.B.grad.norm()
    update.B.data.zero_()
    with pytest.raises(InputError, match="zero direction"):
        model(x)


def test_the_published_sizes():
    with torch.device("meta"):
        base = tf.ViTModel(tf.ViTConfig())
    assert get_peft_model(base, ab.SDLoraConfig()).get_nb_trainable_parameters()[0] == 368_641
    model, update, _ = one_layer(ab.SDLoraConfig(rank_schedule="reduced"))
    for _ in range(19):
        ab.next_task(model)
    assert update.ranks.tolist() == [10] * 4 + [8] * 4 + [6] * 12
    assert model.get_nb_trainable_parameters()[0] == 6 * (12 + 8) + 20


@pytest.mark.parametrize("share", [True, False])
def test_distillation_folds_a_direction_in_the_old_span(share):
    options = {"distill": True, "reset_alpha": False, "share_alpha": share}
    model = tiny.adapted("sd_lora", "vit", tasks=2, dtype=torch.float64, **options)
    ab.next_task(model, r=4)
    for update in tiny.updates(model):
        update.A.data = update.old_A.clone()
        weights = (torch.tensor([0.5, -2.0]) / update.norms).repeat_interleave(2)
        update.B.data = update.old_B * weights
    method_of(model).first.alpha.data[-1] = 1.7
    before = logits(model, "vit")
    ab.next_task(model)
    assert_close(logits(model, "vit"), before)
    stats = method_of(model).stats()
    assert stats["residual"] < 1e-6
    assert stats["folded"] == 1
    assert tiny.updates(model)[0].ranks.tolist() == [2, 2, 2]


def test_distillation_keeps_the_first_direction_and_an_orthogonal_one():
    model, update, _ = one_layer(ab.SDLoraConfig(r=2, distill=True, distill_threshold=0.99))
    for rows in (slice(0, 6), slice(6, 12)):
        update.B.data[rows] = 1
        ab.next_task(model)
    assert update.residuals.tolist() == [1, 1]
    assert len(update.alpha) == 3


def test_folded_tasks_still_count_for_the_rank_schedule():
    _, update, _ = sequence(tasks=3, distill=True, distill_threshold=1)
    assert update.ranks.tolist() == [3, 2]


@pytest.mark.parametrize("fit", ["update", "direction"])
def test_the_gram_solution_is_dense_least_squares(fit):
    model = tiny.adapted("sd_lora", "llama", tasks=4, dtype=torch.float64, distill_fit=fit)
    stacked = torch.cat([dense_directions(u).flatten(1) for u in tiny.updates(model)], 1).detach()
    size = method_of(model).first.alpha[-1].item() if fit == "update" else 2 / stacked[-1].norm()
    old, target = stacked[:-1].T, size * stacked[-1]
    solution = torch.linalg.lstsq(old, target).solution
    coefficients, residual = method_of(model).fit()
    assert_close(coefficients[0], solution)
    assert residual == pytest.approx(((old @ solution - target).norm() / target.norm()).item())


def test_twenty_five_tasks_reload_and_use_no_randomness(tmp_path):
    model = tiny.adapted("sd_lora", "vit", tasks=25)
    ab.next_task(model)
    ab.next_task(model)  # an untrained task has no direction to normalise
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base("vit"), tmp_path)
    state = torch.get_rng_state()
    pixels = tiny.batch("vit", 99)["pixel_values"]
    alone = torch.cat([loaded(pixel_values=image[None]).logits for image in pixels])
    assert_same(torch.get_rng_state(), state)
    assert_close(alone, logits(model, "vit"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masked", [True, False])
def test_old_classes_count_in_the_training_loss_only_if_asked(masked):
    model = tiny.adapted("sd_lora", "vit", mask_old_classes=masked)
    ab.next_task(model, new_classes=2)
    inputs, start = tiny.batch("vit", classes=(3, 5)), 3 if masked else 0
    output = model.train()(**inputs)
    assert_close(output.loss, F.cross_entropy(output.logits[:, start:], inputs["labels"] - start))
