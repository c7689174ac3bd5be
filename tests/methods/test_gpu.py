"""The methods on a CUDA device, against the CPU."""

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close

import adapterbook as ab
import tiny
from adapterbook.runs.spec import Data, Method, Spec, Training

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
every_method = pytest.mark.parametrize("method", tiny.CONFIGS)


def batch(kind, seed, device):
    return {name: tensor.to(device) for name, tensor in tiny.batch(kind, seed).items()}


def train(model, kind, device, half=None):
    ab.attach(model.to(device).train(), optimizer := tiny.adamw(model, 0.005, fused=True), 7)
    scaler = torch.amp.GradScaler(device, 256.0, enabled=half == torch.float16)
    for step in range(7):
        with torch.autocast(device, half, enabled=half is not None):
            loss = model(**batch(kind, step, device)).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def logits(model, kind, device):
    return model.eval()(**batch(kind, 99, device)).logits.cpu()


@every_method
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_training_matches_the_cpu_and_loads_there(method, kind, tmp_path):
    on_cpu, on_gpu = (train(tiny.adapted(method, kind, 2), kind, d) for d in ("cpu", DEVICE))
    expected = logits(on_gpu, kind, DEVICE)
    assert_close(logits(on_cpu, kind, "cpu"), expected, atol=0.02, rtol=0.02)
    on_gpu.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base(kind), tmp_path)
    assert_close(logits(loaded, kind, "cpu"), expected, atol=1e-3, rtol=1e-3)


@every_method
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_mixed_precision_with_checkpointing(method, half):
    model = tiny.adapted(method, "llama", 2)
    model.activation_checkpointing_enable()
    before = tiny.snapshot(model)
    for name, parameter in tiny.trainable(train(model, "llama", DEVICE, half)).items():
        assert parameter.isfinite().all()
        assert not torch.equal(parameter.cpu(), before[name])


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("AdamW8bit", "AdamW32bit"),
        ("PagedAdamW8bit", "AdamW32bit"),
        ("PagedAdamW32bit", "AdamW32bit"),
        ("PagedLion8bit", "Lion32bit"),
        ("PagedAdEMAMix8bit", "AdEMAMix32bit"),
    ],
)
def test_lift_takes_the_steps_of_plain_moments_under_paged_ones(name, plain):
    from bitsandbytes import optim

    moves = []
    for kind in (plain, name):
        config = ab.LiftConfig(r=64, refresh_every=4, criterion="random")
        model, update, base = tiny.one_layer(config, 1024, 1024, False, dtype=torch.float32)
        model.to(DEVICE)  # 131,072 entries train, and bitsandbytes pages from 100,000 on
        ab.attach(model, optimizer := getattr(optim, kind)([update.values], lr=1e-3), 14)
        weights = [update.merged(base)[0]]
        for _ in range(14):
            (model(1 + torch.randn(16, 1024).to(DEVICE)) - 500).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            weights.append(update.merged(base)[0])
        moves.append(torch.stack(weights).diff(dim=0))
    assert getattr(optimizer.state[update.values]["state1"], "is_paged", False) == ("Paged" in name)
    assert (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()
    assert moves[1].abs().max() < 1.2 * moves[0].abs().max()


@pytest.mark.parametrize("method", ["coto", *tiny.CONFIGS])
def test_a_whole_run_in_bf16_learns(method, tmp_path):
    from adapterbook.runs.training import train

    spec = Spec(
        model="tiny/vit",
        data=Data(name="generated/images", tasks=2 if method in tiny.CONTINUAL else 1),
        method=Method(name=method),
        training=Training(steps=40, lr=0.01),
        device=DEVICE,
        precision="bf16",
    )
    metrics = train(spec, tmp_path).metrics
    assert metrics["validation"] > metrics["floor_validation"]
