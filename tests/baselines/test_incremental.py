"""Each class-incremental baseline against a slow statement of its mathematics, in float64."""

from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForImageClassification, ViTConfig

from adapterbook.baselines.incremental.base import Backbone, Images, Memos, Subspace
from adapterbook.baselines.incremental.bottlenecks import choose_ridge
from adapterbook.errors import InputError
from adapterbook.runs.registry import METHODS
from adapterbook.runs.training import models
from incremental import OPTIONS

every_method = pytest.mark.parametrize("name", OPTIONS)
EDGES = (0, 2, 5, 7)  # three tasks, of unequal size


def classifier(family="dinov2"):
    config = models.tiny_config(f"tiny/{family}")
    config.num_labels = EDGES[1]
    return models.tiny_model(AutoModelForImageClassification, config).double().eval()


def images(task):
    labels = torch.arange(EDGES[task], EDGES[task + 1]).repeat(4)
    draws = torch.Generator().manual_seed(0)
    patterns = torch.randn(EDGES[-1], 3, 16, 16, generator=draws).double()
    return Images(patterns[labels] + torch.randn(len(labels), 3, 16, 16, generator=draws), labels)


EVERY = Images(*(torch.cat([vars(images(t))[k] for t in range(3)]) for k in ("pixels", "labels")))


def build(name, **options):
    torch.manual_seed(0)
    return resolve_name(METHODS[name].baseline)(**OPTIONS[name] | options).on(classifier(), 3)


def learn(model, task, optimizer=torch.optim.Adam, end=True):
    def data():
        whole = images(task)
        return (Images(whole.pixels[at], whole.labels[at]) for at in (slice(5), slice(5, None)))

    if task:
        model.next_task(EDGES[task + 1] - EDGES[task])
    with torch.no_grad():
        model.eval().begin_task(data)
    steps = optimizer([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(3 * model.trains):
        model.train().loss(images(task)).backward()
        steps.step()
        steps.zero_grad()
    if end:
        with torch.no_grad():
            model.eval().end_task(data)
    return model.eval()


def trained(name, tasks=3, **options):
    model = build(name, **options)
    for task in range(tasks):
        learn(model, task)
    return model


def update(model, site):
    down, up = model.factors(site)
    return (up @ down).detach()


def test_every_registered_baseline_is_tested():
    assert set(OPTIONS) == {name for name, method in METHODS.items() if method.baseline}


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_the_backbone_is_the_models_own_under_an_empty_prefix(family):
    model, empty = classifier(family), {0: torch.zeros(1, 0, 32)}
    features = Backbone(model)(EVERY.pixels, prefixes=empty)
    assert_close(model.classifier(features), model(EVERY.pixels).logits)


def test_other_architectures_are_refused():
    with pytest.raises(InputError, match="ViT or DINOv2 model, not clip"):
        Backbone(AutoModelForImageClassification.from_config(models.tiny_config("tiny/clip")))


def test_a_prefix_joins_the_keys_and_values_of_its_own_image():
    backbone, seen = Backbone(classifier("vit")), {}
    attention, prefix = backbone.blocks[1].attention, torch.randn(2, 6, 32).double()
    attention.q_proj.register_forward_pre_hook(lambda _, x: seen.update(x=x[0]))
    attention.o_proj.register_forward_pre_hook(lambda _, x: seen.update(mixed=x[0]))
    backbone(EVERY.pixels[:2], prefixes={1: prefix})
    for x, own, mixed in zip(seen["x"], prefix, seen["mixed"], strict=True):
        k, v = torch.cat([own[:3], attention.k_proj(x)]), torch.cat([own[3:], attention.v_proj(x)])
        heads = zip(*(each.split(16, 1) for each in (attention.q_proj(x), k, v)), strict=True)
        assert_close(torch.cat([(q @ k.T / 4).softmax(1) @ v for q, k, v in heads], 1), mixed)


@every_method
def test_a_score_depends_on_its_image_alone_and_survives_storage(name):
    model = trained(name)
    scores = model(EVERY.pixels).logits
    assert scores.shape == (len(EVERY.labels), EDGES[-1])
    picked = torch.tensor([27, 3, 15, 3])
    assert_close(model(EVERY.pixels[picked]).logits, scores[picked])
    assert_close(model(EVERY.pixels[9:10]).logits, scores[9:10])
    memos = Memos([{} for _ in EVERY.labels])
    for _ in range(2):
        assert_close(model(EVERY.pixels, memos=memos).logits, scores)

    torch.manual_seed(1)
    other = type(model)(**OPTIONS[name]).on(classifier(), 3)
    other.restore(model.stored())
    assert_close(other.eval()(EVERY.pixels).logits, scores, rtol=0, atol=0)


@every_method
def test_what_is_frozen_stays_bit_identical(name):
    model = trained(name, tasks=2)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    learn(model, 2, end=False)  # HiDe-Prompt's alignment rewrites the whole head on purpose
    after = model.state_dict()
    for key, tensor in before.items():
        if key.startswith(("backbone.", "adapters.")):
            assert torch.equal(after[key], tensor), key
        elif "open" in key and name != "one_direction" and not key.startswith("repairs."):
            assert torch.equal(after[key.replace("open", "closed")][-len(tensor) :], tensor), key


@pytest.mark.parametrize("name", [name for name in OPTIONS if METHODS[name].mergeable])
def test_merging_keeps_the_scores_and_is_undone_exactly(name):
    model = trained(name)
    scores = model(EVERY.pixels).logits
    model.merge_adapter()
    assert_close(model(EVERY.pixels).logits, scores)
    assert not torch.equal(model.backbone(EVERY.pixels), Backbone(classifier())(EVERY.pixels))
    model.unmerge_adapter()
    assert torch.equal(model(EVERY.pixels).logits, scores)


def test_the_loss_leaves_out_old_classes():
    model, batch = trained("o_lora", penalty=0), images(2)
    logits = model.scores(batch)[:, EDGES[2] :]
    assert_close(model.loss(batch), F.cross_entropy(logits, batch.labels - EDGES[2]))


def class_means(features):
    return torch.stack([features[EVERY.labels == c].mean(0) for c in range(EDGES[-1])])


def test_aper_has_the_prototypes_of_joint_training_under_the_first_adapter():
    model, first = trained("aper"), trained("aper", tasks=1)
    adapted, frozen = first.features(EVERY), first.backbone(EVERY.pixels)
    assert not torch.allclose(adapted, frozen)
    assert_close(model.means, class_means(torch.cat([frozen, adapted], 1)))


def test_ranpac_is_joint_ridge_regression():
    model = trained("ranpac", ridge=30.0)
    hidden = (model.features(EVERY) @ model.random).relu()
    system = hidden.T @ hidden + 30 * torch.eye(50)
    joint = torch.linalg.solve(system, hidden.T @ F.one_hot(EVERY.labels).double())
    assert_close(model.scores(EVERY), hidden @ joint)


@pytest.mark.parametrize("rows", [15, 60])
def test_ranpac_chooses_the_ridge_that_separate_solves_would(rows):
    torch.manual_seed(0)
    hidden, cut = torch.randn(rows, 20).double(), rows * 4 // 5
    targets = hidden @ torch.randn(20, 3).double() + 4 * torch.randn(rows, 3)
    x, y, errors = hidden[:cut], targets[:cut], {}
    for ridge in (10.0**power for power in range(-8, 9)):
        weights = torch.linalg.solve(x.T @ x + ridge * torch.eye(20).double(), x.T @ y)
        errors[ridge] = (hidden[cut:] @ weights - targets[cut:]).square().sum()
    assert choose_ridge(hidden, targets) == min(errors, key=errors.get)


def test_ease_estimates_each_missing_prototype_and_weighs_the_adapters():
    model = trained("ease")
    views = [model.backbone(EVERY.pixels, adapter) for adapter in model.adapters]
    true, expected = [class_means(view) for view in views], torch.zeros(28, 7).double()
    for c, i in enumerate([0, 0, 1, 1, 1, 2, 2]):
        for j in range(3):
            mean = true[j][c]
            if j > i:
                alike = F.cosine_similarity(true[i][c][None], true[i][EDGES[j] :]).softmax(0)
                mean = alike @ true[j][EDGES[j] :]
            assert_close(model.means[j, c], mean)
            expected[:, c] += (1 if j == i else 0.1 / 2) * F.cosine_similarity(views[j], mean[None])
    assert_close(model.scores(EVERY), expected)


def test_ease_starts_as_a_prototype_classifier():
    model = trained("ease", tasks=1)
    features = model.features(EVERY)
    cosines = F.cosine_similarity(features[:, None], class_means(features)[None, :2], dim=2)
    assert_close(model.scores(EVERY), cosines)


def test_o_lora_charges_only_for_overlap():
    model, axes = trained("o_lora"), torch.eye(32).double()
    for bank in model.banks.values():
        bank.down.closed, bank.down.open.data = axes[:4].view(2, 2, 32), axes[None, 4:6].clone()
    assert model.overlap() == 0
    model.banks["value_1"].down.open.data[0, 0, [0, 3]] = torch.tensor([2.0, -3.0]).double()
    assert model.overlap() == 5
    plain = model.head.loss(model.features(images(2)), images(2).labels)
    assert_close(model.loss(images(2)), plain + 0.05 * 5)


@pytest.mark.parametrize("share", [0.5, 0.9, 0.999])
def test_the_memory_grows_by_the_fewest_vectors(share):
    torch.manual_seed(0)
    memory = Subspace(torch.zeros(0).double(), 12)
    for _ in range(2):
        x, old = torch.randn(30, 12).double() * torch.rand(12), memory.basis
        moment = x.T @ x / 30
        rest = moment - old @ old.T @ moment
        vectors, values, _ = torch.linalg.svd(rest)
        whole, count = moment.norm() ** 2, 0
        while whole - rest.norm() ** 2 + values[:count].square().sum() < share * whole:
            count += 1
        memory.grow(moment, share)
        expected = torch.cat([old, vectors[:, :count]], 1)
        assert_close(memory.basis @ memory.basis.T, expected @ expected.T)


@pytest.mark.parametrize(("share", "rank", "short"), [(0.9, 2, False), (0.999, 30, True)])
def test_inf_lora_leaves_what_old_tasks_used_unchanged(share, rank, short):
    model = learn(trained("inf_lora", 2, share=share, r=rank), 2, end=False)
    for block in range(2):
        basis, key = model.used[f"key_{block}"].basis, model.banks[f"key_{block}"]
        down, free = key.down.open[0], 32 - basis.shape[1]
        assert (0 < free < rank) if short else (rank < free < 32)
        assert torch.equal(down, model.banks[f"value_{block}"].down.open[0])
        assert_close(basis.T @ basis, torch.eye(32 - free).double())
        assert_close(down @ down.T, (torch.arange(rank) < free).double().diag() / 3)
        assert (key.up.open[0] @ down @ basis).abs().max() < 1e-12 < key.up.open.abs().max()


def moment(layer, run, output=False):
    seen = []
    with layer.register_forward_hook(lambda _, x, y: seen.append(y if output else x[0])):
        run()
    tokens = torch.cat(seen).detach().flatten(0, 1)
    return tokens.T @ tokens / len(tokens)


def test_inf_lora_takes_the_strongest_free_directions_and_protects_ever_more():
    model = trained("inf_lora", 1, share=0.7)
    layer, old = model.backbone.projection("key_0"), model.used["key_0"].basis
    inputs = moment(layer, lambda: model.features(images(1)))  # block 0's never change
    top = torch.linalg.svd(inputs - old @ old.T @ inputs).U[:, :2]
    expected = Subspace(old, 32)
    expected.basis = old
    expected.grow(inputs, 0.8)
    down = learn(model, 1).banks["key_0"].down.open[0]
    assert_close(3 * down.T @ down, top @ top.T)
    assert model.used["key_0"].basis.shape == expected.basis.shape != old.shape


def test_moe_mixes_the_experts_outputs_by_their_gates():
    model, x = trained("moe_lora"), torch.randn(3, 5, 32).double()
    bank, u = model.banks["value_1"], model.u["value_1"]
    assert u.abs().sum(1).all()
    outputs = torch.einsum("kor,kri,bti->btko", bank.up.all(), bank.down.all(), x)
    gates = F.pad((outputs * u).sum(-1), (1, 0)).softmax(-1)
    assert_close(model.change("value_1")(x), (gates[..., 1:, None] * outputs).sum(2))


@pytest.mark.parametrize("frozen", [True, False])
def test_one_direction_is_normalised_when_a_task_opens(frozen):
    first = trained("one_direction", 1, frozen=frozen)
    bank = first.banks["value_0"]
    down, up = bank.down.open[0].detach(), bank.up.open[0].detach()
    unit = up @ down / (up.norm() * down.norm())
    later = learn(first, 1)
    assert later.alpha != 1
    assert torch.allclose(update(later, "value_0"), later.alpha * unit) == frozen


def test_task_arithmetic_averages_task_vectors_or_checkpoints():
    for sequential in (False, True):
        model, ends = build("task_arithmetic", sequential=sequential, memory=0), []
        for task in range(3):
            ends.append(update(learn(model, task).train(), "query_1"))
        assert torch.linalg.matrix_rank(ends[-1]) == (6 if sequential else 2)
        assert_close(update(model.eval(), "query_1"), sum(ends) / 3)
    v1, v2 = (trained("task_arithmetic", 1, sequential=flag) for flag in (False, True))
    assert torch.equal(v1.scores(EVERY), v2.scores(EVERY))


def test_the_memory_is_balanced_and_tunes_only_a_copy():
    model = trained("task_arithmetic", memory_epochs=5)
    assert model.kept_labels.bincount().tolist() == [3, 2, 2, 2, 1, 3, 2]
    kept = Images(model.kept_pixels)
    repaired = F.cross_entropy(model.scores(kept), model.kept_labels)
    model.repaired = False
    assert repaired < F.cross_entropy(model.scores(kept), model.kept_labels)

    with_memory, without = (trained("task_arithmetic", memory=n) for n in (5, 0))
    # The head's new rows are drawn after the memory's batches, so compare the first task.
    assert torch.equal(*(m.banks["value_0"].up.closed[0] for m in (with_memory, without)))
    assert torch.equal(*(m.head.weight[:2] for m in (with_memory, without)))


@pytest.mark.parametrize("same_start", [True, False])
def test_tasks_can_start_from_the_same_down_projection(same_start):
    model = build("task_arithmetic", same_start=same_start)
    first = model.banks["value_1"].down.open.clone()
    learn(model, 0).next_task(3)
    assert torch.equal(model.banks["value_1"].down.open, first) == same_start


def test_l2p_reads_the_prompts_with_the_nearest_keys():
    model, one = trained("l2p"), Images(EVERY.pixels[:1], torch.tensor([5]))
    near = F.cosine_similarity(model.backbone(one.pixels), model.keys)
    best = near.argsort(descending=True)[:2]
    features = model.backbone(one.pixels, prompts=torch.cat([*model.prompts[best]])[None])
    assert_close(model.features(one), features)
    assert_close(model.loss(one), model.head.loss(features, one.labels) - 0.1 * near[best].sum())


def test_dual_prompt_picks_each_images_expert_by_its_key():
    model = trained("dual_prompt")
    queries, keys = model.backbone(EVERY.pixels), model.keys.all()[:, 0]
    tasks = F.cosine_similarity(queries[:, None], keys[None], dim=2).argmax(1)
    assert len(tasks.unique()) > 1
    prefixes = {0: model.shared[:1], 1: model.experts.all()[tasks, 0]}
    assert_close(model.features(EVERY), model.backbone(EVERY.pixels, prefixes=prefixes))


@pytest.mark.parametrize(
    ("optimizer", "project_step", "protected"),
    [
        (torch.optim.SGD, False, True),
        (torch.optim.Adam, False, False),
        (torch.optim.Adam, True, True),
    ],
)
def test_pgp_keeps_prefix_keys_out_of_old_queries_way(optimizer, project_step, protected):
    model = trained("pgp", 1, project_step=project_step)
    bases = [used.basis for used in model.used]
    before = [prefix.detach().clone() for prefix in model.current()]
    learn(model, 1, optimizer)
    for basis, old, new in zip(bases, before, model.current(), strict=True):
        keys, values = (new - old).detach().chunk(2)
        assert keys.abs().max() > 1e-7
        assert ((keys @ basis).abs().max() < 1e-12) == protected
        assert (values @ basis).abs().max() > 1e-7


def test_pgp_remembers_the_queries_of_its_first_images():
    model, expected = trained("pgp", 1, images=6), Subspace(torch.zeros(0).double(), 32)
    layer = model.backbone.projection("query_0")
    expected.grow(moment(layer, lambda: model.backbone(images(0).pixels[:6]), output=True), 0.5)
    assert_close(model.used[0].inside(torch.eye(32).double()), expected.basis @ expected.basis.T)


def test_coda_sums_components_that_start_orthogonal():
    model = trained("coda_prompt", 2)
    model.next_task(2)
    for stack in (*model.prompts, *model.keys, *model.attention):
        overlaps = stack.open.flatten(1) @ stack.all().flatten(1).T
        assert_close(overlaps, torch.eye(6).double()[4:])
    query, prefixes = model.backbone(EVERY.pixels[:1]), {}
    for block in range(2):
        parts = (each[block].all() for each in (model.attention, model.keys, model.prompts))
        prefixes[block] = sum(
            F.cosine_similarity(query * a, k[None]) * p for a, k, p in zip(*parts, strict=True)
        )
    assert_close(model.features(EVERY)[:1], model.backbone(EVERY.pixels[:1], prefixes=prefixes))


@pytest.mark.parametrize("end_to_end", [True, False])
def test_only_end_to_end_do_the_labels_reach_codas_keys(end_to_end):
    model, batch = build("coda_prompt", end_to_end=end_to_end), images(0)
    first, second = (
        torch.autograd.grad(model.loss(Images(batch.pixels, labels)), model.keys[0].open)[0]
        for labels in (batch.labels, 1 - batch.labels)
    )
    assert first.any()
    assert torch.equal(first, second) != end_to_end


def test_hide_stores_the_mixed_prefix_and_each_classs_moments():
    model = learn(trained("hide_prompt", 2, centroids=1), 2, end=False)
    mixed = 0.99 * model.prefixes.open + 0.01 * model.prefixes.closed.mean(0)
    head = model.head.closed_weight.clone()
    with torch.no_grad():
        model.end_task(lambda: iter([images(2)]))
    assert_close(model.prefixes.open, mixed)
    assert not torch.equal(model.head.closed_weight, head)
    frozen = model.backbone(EVERY.pixels)
    assert_close(model.unprompted.means, class_means(frozen))
    assert_close(model.unprompted.deviations[3], frozen[EVERY.labels == 3].std(0, correction=0))
    assert_close(model.prompted.means[5:], class_means(model.read(EVERY, mixed))[5:])


def test_hide_contrasts_features_with_old_centroids():
    model, batch = learn(trained("hide_prompt", 1), 1, end=False), images(1)
    features = model.read(batch, model.mixed())
    points = torch.cat([model.prompted.means, features])
    apart = -(points @ points.T / 0.8).log_softmax(1).diagonal().mean()
    assert apart > 1e-3
    assert_close(model.loss(batch), model.head.loss(features, batch.labels) + apart / 2)


def test_hides_predictor_names_the_task():
    model = trained("hide_prompt", samples=60, align_epochs=10)
    guessed = model.task_of(model.predictor(model.mlp(model.query(EVERY))).argmax(1))
    assert (guessed == model.task_of(EVERY.labels)).double().mean() > 0.85
    assert_close(model.features(EVERY), model.read(EVERY, model.prefixes.all()[guessed]))


@pytest.mark.parametrize(
    ("name", "tasks", "count"),
    [
        ("l2p", 20, 483_840),
        ("dual_prompt", 20, 57_600),
        ("coda_prompt", 10, 384_000),
        ("o_lora", 20, 368_640),
        ("inf_lora", 20, 184_320),
    ],
)
def test_trainable_values_on_vit_base(name, tasks, count):
    with torch.device("meta"):
        base = AutoModelForImageClassification.from_config(ViTConfig())
    base.classifier.to_empty(device="cpu")
    model = resolve_name(METHODS[name].baseline)().on(base, tasks)
    own = (p for key, p in model.named_parameters() if not key.startswith("head."))
    assert sum(p.numel() for p in own if p.requires_grad) == count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dual_prompt", {"expert_blocks": 3}, "need 4 blocks"),
        ("hide_prompt", {"length": 3}, "must be even"),
        ("coda_prompt", {"components": 2}, "between the 3 tasks"),
        ("l2p", {"chosen": 7}, "Raise pool"),
        ("o_lora", {"penalty": -1}, "at least 0"),
    ],
)
def test_options_that_cannot_work(name, options, message):
    with pytest.raises(InputError, match=message):
        build(name, **options)
