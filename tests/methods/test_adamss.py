import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import AdamssConfig, get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.methods.adamss import budget, count_subspaces, laplacian, truncated_svd
from adapterbook.methods.base import Step
from adapterbook.methods.bridge import adapted_modules, method_of
from adapterbook.methods.stepping import progress_of
from tiny import assert_same, one_layer


def layer(bias=True, **options):
    options = {"r": 3, "subspaces": 8, "basis_rank": 6, **options}
    return one_layer(ab.AdaMSSConfig(**options), rows=20, columns=9, bias=bias)


def subspaces(update):
    """Each subspace's rows, B, C and basis, cut from the flat storage one entry at a time."""
    downs = update.B.split((update.ranks * update.widths).tolist())
    rows_of_C = update.C.split(update.ranks[update.groups].tolist())
    for k, (rank, width) in enumerate(zip(update.ranks, update.widths, strict=True)):
        rows = (update.groups == k).nonzero()[:, 0]
        basis = (
            update.rotations[k, :width] @ update.basis if len(update.rotations) else update.basis
        )
        yield rows, downs[k].view(rank, width), torch.stack([rows_of_C[i] for i in rows]), basis


def looped(update, base, x):
    y = base(x).clone()
    x = x if base.bias is None else F.pad(x, (0, 1), value=1)
    for rows, B, C, P in subspaces(update):
        y[..., rows] += x @ P.T @ B.T @ C.T
    return y


def planted():
    """Five independent subspaces of four dimensions, with their rows shuffled."""
    torch.manual_seed(0)
    rows = torch.cat([torch.randn(30, 4) @ torch.randn(4, 64) for _ in range(5)])
    order = torch.randperm(150)
    return rows[order], order // 30


@pytest.mark.parametrize("basis", ["shared", "per_subspace"])
@pytest.mark.parametrize("segmentation", ["spectral", "kmeans", "random"])
def test_the_start(basis, segmentation):
    model, update, base = layer(basis=basis, segmentation=segmentation)
    x = torch.randn(5, 9, dtype=torch.float64)
    assert_same(model(x), base(x))
    parts = list(subspaces(update))
    assert len(parts) == 8
    assert sorted(torch.cat([rows for rows, *_ in parts]).tolist()) == list(range(20))
    for rows, B, _, P in parts:
        assert len(B) == min(3, len(rows))
        assert_close(B @ B.T, torch.eye(len(B), dtype=B.dtype))
        assert_close(P @ P.T, torch.eye(len(P), dtype=P.dtype))
    model(x).square().sum().backward()
    assert not update.B.grad.any()
    assert update.C.grad.all()


def test_B_starts_at_the_top_eigenvectors_unless_it_is_random():
    _, update, base = layer(subspaces=2, r=2)
    left = torch.linalg.svd(torch.cat([base.weight, base.bias[:, None]], 1)).U[:, :6]
    for rows, B, _, _ in subspaces(update):
        gram = left[rows].T @ left[rows]
        assert_close(B @ gram @ B.T, torch.linalg.eigvalsh(gram).flip(0)[:2].diag())
    assert layer(init="random")[1].B.std().item() == pytest.approx(1, abs=0.2)


def test_the_unit_control_differs_from_the_orthogonal_start_only_in_direction():
    ours, unit, gaussian = (layer(init=init)[1] for init in ("orthogonal", "random_unit", "random"))
    assert torch.equal(ours.groups, unit.groups)
    for (_, B, _, _), (_, control, _, _), (_, drawn, _, _) in zip(
        *map(subspaces, (ours, unit, gaussian)), strict=True
    ):
        assert_close(control.norm(dim=1), B.norm(dim=1))
        assert_close(control * drawn.norm(dim=1, keepdim=True), drawn)


@pytest.mark.parametrize("power", [2, 4])
def test_the_representation_and_its_laplacian(power):
    weight = torch.randn(30, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = truncated_svd(weight, 6, seed=0)
    Z, truncated = left @ left.T, (left * values) @ right
    assert_close((Z @ Z, Z @ truncated, Z.trace().item()), (Z, truncated, 6.0))
    eigenvalues = torch.linalg.eigvalsh(laplacian(left, power))
    assert -1e-9 < eigenvalues.min() < eigenvalues.max() < 1 + 1e-9
    degrees = (F.cosine_similarity(left[:, None], left, dim=-1) ** power).sum(1)
    assert (laplacian(left, power) @ degrees.sqrt()).abs().max() < 1e-9
    assert laplacian(F.pad(left, (0, 0, 0, 1)), power).isfinite().all()


@pytest.mark.parametrize("power", [2, 4])
def test_planted_subspaces_are_counted_and_recovered(power):
    weight, truth = planted()
    options = {"subspaces": "auto", "basis_rank": 20, "affinity_power": power}
    _, update, _ = one_layer(ab.AdaMSSConfig(min_subspaces=1, **options), weight=weight, bias=False)
    assert_same(update.groups[:, None] == update.groups, truth[:, None] == truth)
    _, update, _ = one_layer(ab.AdaMSSConfig(min_subspaces=7, **options), weight=weight, bias=False)
    assert len(update.ranks) == 7


def test_the_soft_count():
    eigenvalues = torch.tensor([0, 0.001, 0.008, 0.01, 0.9])  # these count 1, .99, .29, 0 and 0
    assert (count_subspaces(eigenvalues), count_subspaces(eigenvalues, 0.2)) == (2, 4)


def test_a_large_weight_gets_a_randomised_svd_that_is_close():
    torch.manual_seed(0)
    weight = torch.randn(1100, 8) @ torch.randn(8, 1100)
    left, values, right = truncated_svd(weight, 8, seed=0)
    assert ((left * values) @ right - weight).norm() < 1e-4 * weight.norm()


@pytest.mark.parametrize("basis", ["shared", "per_subspace"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5, 9), (2, 3, 9), (2, 2, 3, 9)])
def test_the_fused_form_is_the_loop_over_subspaces(basis, bias, shape):
    model, update, base = layer(bias, basis=basis)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = [
        (y, torch.autograd.grad(y.sin().sum(), (x, update.B, update.C)))
        for y in (tiny.disturb(model)(x), looped(update, base, x))
    ]
    assert_close(*results)
    weight, new_bias = update.merged(base)
    assert_close(F.linear(x, weight, new_bias), results[0][0])
    change = weight - base.weight
    change = torch.cat([change, (new_bias - base.bias)[:, None]], 1) if bias else change
    assert_close(change @ update.basis.T @ update.basis, change)


def test_pefts_layer_agrees_given_the_same_factors():
    torch.manual_seed(0)
    weight = torch.randn(60, 9)
    options = {"r": 2, "subspaces": 3, "basis_rank": 6, "segmentation": "random"}
    model, update, _ = one_layer(ab.AdaMSSConfig(**options), weight=weight, dtype=torch.float32)
    twin = torch.nn.Sequential(torch.nn.Linear(9, 60))
    twin[0].load_state_dict(tiny.disturb(model).base_model.model[0].base_layer.state_dict())
    config = AdamssConfig(r=6, num_subspaces=3, subspace_rank=2, target_modules=["0"])
    theirs = adapted_modules(get_peft_model(twin, config))["0"]
    parts = list(subspaces(update))
    theirs.adamss_newB["default"] = update.basis
    theirs.scatter_index["default"] = torch.cat([rows for rows, *_ in parts])
    for k, (_, B, C, _) in enumerate(parts):
        theirs.adamss_A["default"][k].data, theirs.adamss_B["default"][k].data = B.data, C.data
    x = torch.randn(2, 5, 9)
    assert_close(model(x), theirs(x))


@pytest.mark.parametrize(("layers", "width", "count"), [(12, 768, 42_432), (24, 1024, 97_152)])
def test_the_published_parameter_counts(layers, width, count):
    with torch.device("meta"):
        config = tf.ViTConfig(num_hidden_layers=layers, hidden_size=width, num_attention_heads=4)
        base = tf.ViTModel(config)
    assert get_peft_model(base, ab.AdaMSSConfig()).get_nb_trainable_parameters()[0] == count


def test_the_budget():
    sizes = [budget(t, 10, 90, 240, 40, 3) for t in range(101)]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[10], sizes[50], sizes[90], sizes[100]) == (240, 240, 65, 40, 40)


@pytest.mark.parametrize("allocation", ["importance", "l1", "random"])
def test_freezing_follows_the_budget_and_frozen_subspaces_stay_put(allocation):
    schedule = {"freeze_start": 0.1, "freeze_end": 0.85, "freeze_every": 0.2}
    model = tiny.adapted("adamss", "vit", allocation=allocation, target_subspaces=4, **schedule)
    method, optimizer, seen = method_of(model), tiny.adamw(model), {}
    ab.attach(model, optimizer, 20)
    counts, returned = [], False
    for step in range(20):
        active = method.active()
        seen = [(B.clone(), C.clone()) for u in tiny.updates(model) for _, B, C, _ in subspaces(u)]
        tiny.train(model, "vit", step + 1, optimizer, start=step)
        now = [(B, C) for u in tiny.updates(model) for _, B, C, _ in subspaces(u)]
        for trains, old, new in zip(active, seen, now, strict=True):
            assert all(torch.equal(a, b) != trains for a, b in zip(old, new, strict=True))
        counts.append(int(method.active().sum()))
        returned |= bool((method.active() & ~active).any())
    decided = [max(t for t in (2, 6, 10, 14, 17) if t <= max(done, 2)) for done in range(1, 21)]
    assert counts == [budget(t, 2, 17, 12, 4, 3) for t in decided]
    assert returned == (allocation == "random")


def test_the_best_subspaces_are_kept_with_ties_by_index_and_outputs_stay():
    options = {"subspaces": 4, "segmentation": "random", "allocation": "l1", "target_subspaces": 2}
    model, update, _ = layer(**options)
    update.B.data.fill_(1)
    update.C.data = 1.0 + (update.C_owners == 3).double()
    x = torch.randn(3, 9, dtype=torch.float64)
    before = model(x)
    ab.attach(model, optimizer := tiny.adamw(model, lr=0), 1)
    before.sum().backward()
    optimizer.step()
    assert update.active.tolist() == [True, False, False, True]
    assert_same(model(x), before)


def test_a_full_target_is_adamss_base():
    models = [
        tiny.adapted("adamss", "vit", **o) for o in ({"target_subspaces": 12}, {"allocation": None})
    ]
    for model in models:
        tiny.train(model, "vit", 6)
    assert_same(*(model.state_dict() for model in models))


def test_nothing_is_frozen_before_C_has_moved():
    model = get_peft_model(tiny.base("vit"), tiny.CONFIGS["adamss"](freeze_start=0, freeze_end=0.1))
    ab.attach(model, optimizer := tiny.adamw(model), 10)
    tiny.train(model, "vit", 1, optimizer)
    assert method_of(model).active().all()
    tiny.train(model, "vit", 2, optimizer, start=1)
    assert method_of(model).active().sum() == 3


def test_importance_after_one_step():
    model, update, _ = layer()
    ab.attach(tiny.disturb(model), optimizer := tiny.adamw(model), 100)
    model(torch.randn(5, 9, dtype=torch.float64)).square().sum().backward()
    B, C = (0.15 * 0.15 * 0.85 * (p * p.grad).detach() ** 2 for p in (update.B, update.C))
    optimizer.step()
    expected = [B[update.B_owners == k].mean() + C[update.C_owners == k].mean() for k in range(8)]
    step = Step(optimizer, 1, 100, progress_of(optimizer)["memory"])
    assert_close(method_of(model).scores(step), torch.stack(expected))


def test_a_decision_resets_the_scores_and_frozen_entries_get_no_gradient():
    model = tiny.adapted("adamss", "vit", freeze_start=0, freeze_every=0.3)
    ab.attach(model, optimizer := tiny.adamw(model), 10)
    tiny.train(model, "vit", 2, optimizer)
    assert progress_of(optimizer)["memory"]
    tiny.train(model, "vit", 3, optimizer, start=2)
    assert not progress_of(optimizer)["memory"]
    tiny.gradients(model, tiny.batch("vit"))
    for update in tiny.updates(model):
        assert_same(update.B.grad != 0, update.active[update.B_owners])
        assert_same(update.C.grad != 0, update.active[update.C_owners])


def test_the_papers_start_is_the_qr_factor():
    _, update, base = layer(False, basis="per_subspace", subspaces=2, r=2)
    left, values, right = truncated_svd(base.weight, 6, seed=0)
    for rows, B, _, P in subspaces(update):
        first = (P @ ((left * values) @ right)[rows].T @ (left @ left.T)[rows][:, rows])[:, :2]
        assert_close(B.T @ B @ first, first)


def test_kmeans_groups_rows_that_lie_close():
    torch.manual_seed(0)
    weight = torch.randn(3, 9).repeat(10, 1) + 0.01 * torch.randn(30, 9)
    config = ab.AdaMSSConfig(subspaces=3, basis_rank=3, segmentation="kmeans")
    groups = one_layer(config, weight=weight, bias=False)[1].groups
    assert_same(groups, groups[:3].repeat(10))
