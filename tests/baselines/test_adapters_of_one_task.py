"""The rivals of AdaMSS and LIFT, against slow versions of their mathematics."""

import itertools
import math

import pytest
import scipy.linalg
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model

import tiny
from adapterbook.baselines.lora_pro import LoraPro, adjusted
from adapterbook.baselines.loretta import LorettaConfig, TensorTrain, modes
from adapterbook.baselines.s2ft import S2FTConfig
from adapterbook.baselines.wegeft import WeGeFTConfig
from adapterbook.errors import InputError
from adapterbook.methods.base import matrix
from adapterbook.methods.bridge import adapted_modules, method_of
from adapterbook.runs.training import train
from training_specs import make, weights

CONFIGS = {
    "wegeft": lambda: WeGeFTConfig(r=2, lora_alpha=3),
    "loretta": lambda: LorettaConfig(r=2, tensor_rank=2),
    "s2ft": lambda: S2FTConfig(share=0.2),
}


def disturbed(name, kind):
    torch.manual_seed(0)
    model = get_peft_model(tiny.base(kind), CONFIGS[name]())
    tiny.disturb(model)
    return model.eval()


def trainable(model):
    return sum(weight.numel() for weight in method_of(model).parameters())


@pytest.mark.parametrize("kind", ["vit", "t5", "llama", "gpt2"])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_the_update_acts_and_survives_saving_and_merging(name, kind, tmp_path):
    model, batch = disturbed(name, kind), tiny.batch(kind)
    logits = model(**batch).logits
    model.save_pretrained(tmp_path)
    torch.manual_seed(5)
    assert torch.equal(PeftModel.from_pretrained(tiny.base(kind), tmp_path)(**batch).logits, logits)
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(**batch).logits, logits, atol=2e-4, rtol=1e-4)
    before = tiny.base(kind).state_dict()
    moved = [
        key for key, value in merged.state_dict().items() if not torch.equal(value, before[key])
    ]
    assert [key for key in moved if "classifier" not in key]


@pytest.mark.parametrize("name", CONFIGS)
def test_only_loretta_starts_away_from_the_base_model(name):
    batch = tiny.batch("llama")
    wrapped = get_peft_model(tiny.base("llama"), CONFIGS[name]())
    same = torch.equal(wrapped(**batch).logits, tiny.base("llama")(**batch).logits)
    assert same == (name != "loretta")


def test_wegeft_multiplies_each_weight_by_one_matrix_for_its_kind():
    method = method_of(disturbed("wegeft", "llama"))
    for name, update in method.updates.items():
        holder = method.updates[name.replace("layers.1", "layers.0")]
        wanted = matrix(method.bases[name]) @ (torch.eye(16) + 1.5 * holder.phi @ holder.psi)
        torch.testing.assert_close(update.merged(method.bases[name])[0], wanted)
    assert len(method.parameters()) == 4


@pytest.mark.parametrize(("width", "depth", "count"), [(768, 12, 49_152), (1024, 24, 65_536)])
def test_wegeft_has_the_published_sizes(width, depth, count):
    config = tf.RobertaConfig(hidden_size=width, num_hidden_layers=depth, num_attention_heads=4)
    with torch.device("meta"):
        model = get_peft_model(tf.RobertaForSequenceClassification(config), WeGeFTConfig())
    assert trainable(model) == count


def test_a_tensor_trains_entries_are_products_of_its_cores():
    train = TensorTrain(6, 60, rank=3, like=torch.empty(0, dtype=torch.float64))
    assert len(train.cores) == 3
    places = itertools.product(*(range(core.shape[1]) for core in train.cores))
    slow = [
        torch.linalg.multi_dot([core[:, i] for core, i in zip(train.cores, at, strict=True)])
        for at in places
    ]
    torch.testing.assert_close(train(), torch.stack(slow).view(6, 60))


def test_a_tensor_train_starts_at_the_authors_variance():
    torch.manual_seed(0)
    squares = [TensorTrain(8, 768, 5, torch.empty(0))().square().mean() for _ in range(200)]
    assert torch.stack(squares).mean().item() == pytest.approx(1 / 776, rel=0.1)


@pytest.mark.parametrize("size", [1, 2, 97, 8 * 384, 8 * 576, 8 * 768, 8 * 11008])
def test_modes_multiply_to_the_size(size):
    assert math.prod(modes(size)) == size


def test_s2ft_changes_rows_of_up_and_columns_of_down_and_no_gate():
    method, chosen = method_of(disturbed("s2ft", "llama")), {"gate": 0, "up": 0, "down": 0}
    for name, update in method.updates.items():
        side = name.rpartition(".")[2].removesuffix("_proj")
        change = update.merged(method.bases[name])[0] - matrix(method.bases[name])
        assert (
            change.any(dim=int(side != "down")).nonzero()[:, 0].tolist() == update.channels.tolist()
        )
        chosen[side] += len(update.channels)
    assert chosen == {"gate": 0, "up": 9, "down": 9}  # a fifth of two blocks of 24


def test_s2ft_has_the_authors_size_on_llama_2():
    with torch.device("meta"):
        base = tf.LlamaForCausalLM(tf.LlamaConfig())
    assert trainable(get_peft_model(base, S2FTConfig())) == 2 * 21_135 * 4096  # 173M


def test_s2ft_with_no_channel_is_refused():
    with pytest.raises(InputError, match="no channel"):
        get_peft_model(tiny.base("llama"), S2FTConfig(share=0.001))


def slowly_adjusted(A, B, s, to_A, to_B):
    over_B, over_A = torch.linalg.inv(B.T @ B), torch.linalg.inv(A @ A.T)
    X = torch.tensor(scipy.linalg.solve_sylvester(B.T @ B, A @ A.T, -over_B @ to_A @ A.T / s**2))
    beside = torch.eye(len(B)) - B @ over_B @ B.T
    return over_B @ to_A / s**2 + X @ A, beside @ to_B @ over_A / s**2 - B @ X


@pytest.mark.parametrize("seed", range(3))
def test_lora_pros_step_is_the_full_gradient_within_reach_of_the_factors(seed):
    torch.manual_seed(seed)
    A, B, G = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 9), (7, 3), (7, 9)))
    gradients = 2 * B.T @ G, 2 * G @ A.T
    down, up = adjusted(A, B, 2, *gradients)
    columns, rows = B @ B.pinverse(), A.pinverse() @ A
    reach = columns @ G + G @ rows - columns @ G @ rows
    torch.testing.assert_close(2 * (B @ down + up @ A), reach)
    torch.testing.assert_close((down, up), slowly_adjusted(A, B, 2, *gradients))


def test_lora_pro_starts_from_a_zero_factor():
    A, to_B = torch.randn(3, 9, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    down, up = adjusted(A, 0 * to_B, 2, 0 * A, to_B)
    assert not down.any()
    torch.testing.assert_close(up, to_B @ torch.linalg.inv(A @ A.T) / 4)


def test_lora_pro_of_full_rank_follows_adam_on_the_whole_weight():
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).double()

    lora = get_peft_model(model(), LoraConfig(r=4, lora_alpha=8, target_modules=["0"]))
    (layer,) = adapted_modules(lora).values()
    layer.lora_B["default"].weight.data = torch.eye(4, dtype=torch.float64)
    whole, x = model(), torch.randn(8, 4, dtype=torch.float64)
    whole[0].weight.data += layer.get_delta_weight("default").detach()
    start, head = whole[0].weight.detach().clone(), lora.get_base_model()[1].weight.requires_grad_()
    groups = [
        {"params": [weight for weight in lora.parameters() if weight.requires_grad], "lr": 1e-6}
    ]
    plain = torch.optim.Adam([whole[0].weight, whole[1].weight], lr=1e-6, betas=(0.9, 0.95))
    for net, optimizer in ((lora, LoraPro(lora, groups, (0.9, 0.95))), (whole, plain)):
        for rows in x.split(2):
            optimizer.zero_grad()
            net(rows).square().sum().backward()
            optimizer.step()
    ours = layer.base_layer.weight + layer.get_delta_weight("default")
    torch.testing.assert_close(ours - start, whole[0].weight - start, rtol=1e-3, atol=1e-9)
    torch.testing.assert_close(head, whole[1].weight, rtol=0, atol=1e-10)


def test_lora_pro_refuses_sgd(tmp_path):
    with pytest.raises(InputError, match="form of AdamW"):
        train(make("vit", "lora_pro", optimizer="sgd"), tmp_path)


def test_adalora_ends_at_its_budget_and_the_penalty_makes_its_factors_orthogonal(tmp_path):
    gaps = []
    for weight in (0, 50):
        options = {"init_r": 6, "target_r": 2, "orthogonality": weight}
        train(make("vit", "adalora", options, steps=15), tmp_path / str(weight))
        saved = weights(tmp_path / str(weight))
        assert (
            sum(int(value.count_nonzero()) for key, value in saved.items() if "lora_E" in key) == 8
        )
        downs = [value for key, value in saved.items() if "lora_A" in key]
        gaps.append(sum((A @ A.T - torch.eye(6)).norm() for A in downs))
    assert gaps[1] < gaps[0] / 2


def test_adalora_starts_above_a_high_target(tmp_path):
    train(make("vit", "adalora", {"target_r": 16}), tmp_path)
    assert {len(value) for key, value in weights(tmp_path).items() if "lora_E" in key} == {24}
