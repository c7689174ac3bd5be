"""The methods on a CUDA device, against the CPU. ``python -m benchmarks.gpu`` runs these.

With ``--rehearse``, the CPU stands in for the device. Only the tests named ``extra`` need more than
torch, Transformers and PEFT, and they skip without it.
"""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import adapterbook as ab
import tiny

pytestmark = pytest.mark.gpu
METHODS = ["coto", *tiny.CONFIGS]
every_method = pytest.mark.parametrize("method", METHODS)
STEPS = 7
#: The largest relative error in the first step's gradient, and in what training does to the logits.
LIMITS = {"fp32": (1e-3, 0.02), "bf16": (0.15, 0.5)}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture
def device(request):
    return "cpu" if request.config.getoption("rehearse") else "cuda"


def adapted(method, kind, dtype=torch.float32):
    if method == "coto":
        torch.manual_seed(1)
        config = LoraConfig(r=2, lora_alpha=2, target_modules="all-linear")
        return tiny.disturb(get_peft_model(tiny.base(kind).to(dtype), config))
    options = {"segmentation": "random"} if method == "adamss" else {}  # needs no scikit-learn
    return tiny.adapted(method, kind, 2, dtype, **options)


def batch(kind, seed, device):
    return {name: tensor.to(device) for name, tensor in tiny.batch(kind, seed).items()}


def train(model, method, kind, device, precision="fp32"):
    """Train through a refresh, a freeze and CoTo's ramp, and return the first step's gradient."""
    weights = tiny.trainable(model.to(device).train()).values()
    optimizer = tiny.adamw(model, 0.005, fused=True)
    ab.attach(model, optimizer, STEPS, ab.CoTo() if method == "coto" else None)
    scaler = torch.amp.GradScaler(device, 256.0, enabled=precision == "fp16")
    for step in range(STEPS):
        with torch.autocast(device, DTYPES[precision], enabled=precision != "fp32"):
            loss = model(**batch(kind, step, device)).loss
        scaler.scale(loss).backward()
        if step == 0:
            gradient = torch.cat([p.grad.flatten().cpu() for p in weights if p.grad is not None])
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return gradient


@torch.no_grad()
def logits(model, kind, device):
    return model.eval()(**batch(kind, 99, device)).logits.cpu()


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@every_method
@pytest.mark.parametrize("kind", ["t5", "llama"])
@pytest.mark.parametrize("precision", LIMITS)
def test_training_matches_the_cpu(method, kind, precision, device, record_property):
    reference = adapted(method, kind, DTYPES[precision]).float()  # the same start, in fp32
    start = logits(reference, kind, "cpu")
    expected = train(reference, method, kind, "cpu")
    model = adapted(method, kind, DTYPES[precision])
    in_gradient = error(train(model, method, kind, device, precision), expected)
    change = logits(model.float(), kind, device) - start
    in_training = error(change, logits(reference, kind, "cpu") - start)
    record_property("gradient's error", in_gradient)
    record_property("training's error", in_training)
    assert in_gradient < LIMITS[precision][0]
    assert in_training < LIMITS[precision][1]


@every_method
def test_an_adapter_from_the_device_loads_on_the_cpu(method, device, tmp_path):
    train(model := adapted(method, "llama"), method, "llama", device)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base("llama"), tmp_path, torch_device="cpu")
    assert error(logits(loaded, "llama", "cpu"), logits(model, "llama", device)) < 1e-3


@every_method
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_with_checkpointing(method, precision, device):
    model = adapted(method, "llama")
    model.activation_checkpointing_enable()
    before = tiny.snapshot(model)
    train(model, method, "llama", device, precision)
    for name, parameter in tiny.trainable(model).items():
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
def test_extra_lift_takes_the_steps_of_plain_moments_under_paged_ones(name, plain, device):
    if device == "cpu":
        pytest.skip("only a GPU pages")
    optim = pytest.importorskip("bitsandbytes.optim")

    moves = []
    for kind in (plain, name):
        config = ab.LiftConfig(r=64, refresh_every=4, criterion="random")
        model, update, base = tiny.one_layer(config, 1024, 1024, False, dtype=torch.float32)
        model.to(device)  # 131,072 entries train, and bitsandbytes pages from 100,000 on
        ab.attach(model, optimizer := getattr(optim, kind)([update.values], lr=1e-3), 14)
        weights = [update.merged(base)[0]]
        for _ in range(14):
            (model(1 + torch.randn(16, 1024).to(device)) - 500).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            weights.append(update.merged(base)[0])
        moves.append(torch.stack(weights).diff(dim=0))
    assert getattr(optimizer.state[update.values]["state1"], "is_paged", False) == ("Paged" in name)
    assert (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()
    assert moves[1].abs().max() < 1.2 * moves[0].abs().max()


def test_extra_two_workers_share_the_device_and_learn_in_bf16(device, tmp_path, monkeypatch):
    for package in ("pydantic", "datasets", "sklearn"):
        pytest.importorskip(package)
    from adapterbook.runs import machine, workers
    from adapterbook.runs.parameters import Session
    from adapterbook.runs.runner import Runner
    from adapterbook.runs.spec import Data, Method, Spec, Training
    from adapterbook.runs.store import Store

    first = machine.gpus()[:1]
    monkeypatch.setattr(machine, "gpus", lambda: first)
    specs = [
        Spec(
            model="tiny/vit",
            data=Data(name="generated/images", tasks=2 if method in tiny.CONTINUAL else 1),
            method=Method(name=method),
            training=Training(steps=40, lr=0.01),
            device=device,
            precision="bf16",
        )
        for method in METHODS
    ]
    try:
        records = Runner(Store(folder=tmp_path), Session(workers=2)).run(specs)
    finally:
        workers.stop_workers()
    assert [record.spec.method.name for record in records if record.score > record.floor] == METHODS
