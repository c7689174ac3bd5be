"""What all the methods have in common, on every family of model."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import adapterbook as ab
import tiny
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from tiny import CONFIGS, CONTINUAL, MODELS, assert_same, logits

every_method = pytest.mark.parametrize("method", CONFIGS)
every_model = pytest.mark.parametrize("kind", MODELS)
mergeable = pytest.mark.parametrize("method", ["lift", "adamss", "sd_lora"])


@every_model
@pytest.mark.parametrize("config", [ab.LiftConfig, ab.AdaMSSConfig, ab.SDLoraConfig, ab.PFDConfig])
def test_a_config_without_arguments_starts_as_the_base_and_learns(config, kind):
    torch.manual_seed(0)
    model = get_peft_model(tiny.base(kind), config())
    assert_same(logits(model, kind), logits(tiny.base(kind), kind))
    inputs, optimizer = tiny.batch(kind), tiny.adamw(model, lr=0.01)
    ab.attach(model, optimizer, total_steps=12)
    losses = []
    for _ in range(12):
        losses.append(model.train()(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.02


@every_model
@every_method
@pytest.mark.parametrize("typed", [False, True])
def test_a_trained_adapter_reloads_and_disables(method, kind, typed, tmp_path):
    task_type = tiny.TASK_TYPES.get(kind) if typed else None
    model = tiny.adapted(method, kind, tasks=3, task_type=task_type)
    tiny.train(model, kind, 7)
    expected, plain = logits(model, kind), logits(tiny.base(kind), kind)
    assert (expected - plain).abs().max() > 0.01
    with model.disable_adapter():
        assert_same(logits(model, kind), plain)
    model.save_pretrained(tmp_path)
    torch.manual_seed(123)
    assert_same(logits(PeftModel.from_pretrained(tiny.base(kind), tmp_path), kind), expected)
    assert_same(logits(copy.deepcopy(model), kind), expected)
    assert_same(logits(model.unload(), kind), plain)


@every_method
@pytest.mark.parametrize("options", [{"is_trainable": True}, {"low_cpu_mem_usage": True}])
def test_loader_options(method, options, tmp_path):
    model = tiny.adapted(method, "vit", tasks=2)
    tiny.train(model, "vit", 5)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base("vit"), tmp_path, **options)
    assert_same(logits(loaded, "vit"), logits(model, "vit"))


@every_method
def test_named_adapters_live_side_by_side(method, tmp_path):
    first, second = tiny.adapted(method, "vit", tasks=2), tiny.adapted(method, "vit", r=3)
    second.save_pretrained(tmp_path)
    expected = logits(first, "vit")
    first.load_adapter(tmp_path, "other")
    assert_same(logits(first, "vit"), expected)
    first.set_adapter("other")
    assert_same(logits(first, "vit"), logits(second, "vit"))
    first.set_adapter("default")
    first.delete_adapter("other")
    assert_same(logits(first, "vit"), expected)


@every_method
def test_a_copy_shares_nothing_with_its_original(method):
    model = tiny.adapted(method, "llama", tasks=2)
    twin, before = copy.deepcopy(model), tiny.snapshot(model)
    tiny.train(twin, "llama", 5)
    assert_same(model.state_dict(), before)
    tiny.train(model, "llama", 5)
    assert_same(twin.state_dict(), model.state_dict())


@every_model
@mergeable
def test_merging_keeps_outputs_and_unmerging_restores_weights(method, kind):
    model = tiny.adapted(method, kind, tasks=2)
    tiny.train(model, kind, 5)
    expected, before = logits(model, kind), tiny.snapshot(model)
    model.merge_adapter()
    assert_close(logits(model, kind), expected, atol=1e-4, rtol=1e-4)
    model.unmerge_adapter()
    assert_same(model.state_dict(), before)
    merged = model.merge_and_unload()
    assert_close(logits(merged, kind), expected, atol=1e-4, rtol=1e-4)
    assert merged.state_dict().keys() == tiny.base(kind).state_dict().keys()
    assert not any("forward" in vars(module) for module in merged.modules())


@mergeable
def test_merging_into_a_bf16_base_keeps_an_update_that_bf16_would_round_away(method, tmp_path):
    torch.manual_seed(0)
    (base := tiny.base("llama").bfloat16()).save_pretrained(tmp_path)
    model = get_peft_model(type(base).from_pretrained(tmp_path), CONFIGS[method]())
    expected = logits(copy.deepcopy(tiny.disturb(model, size=2e-4)).float(), "llama")
    (merged := model.merge_and_unload()).save_pretrained(tmp_path)
    for plain in (merged, type(merged).from_pretrained(tmp_path)):
        assert_close(logits(plain, "llama"), expected)


@every_method
@pytest.mark.parametrize("how", ["weights", "cast afterwards", "autocast"])
def test_bf16_training_keeps_the_adapter_in_fp32(method, how):
    dtype = torch.bfloat16 if how == "weights" else torch.float32
    model = tiny.adapted(method, "llama", tasks=2, dtype=dtype)
    model = model.bfloat16() if how == "cast afterwards" else model
    before, optimizer = tiny.snapshot(model), tiny.adamw(model, lr=1e-4, weight_decay=0)
    ab.attach(model, optimizer, 100)
    for step in range(4):
        with torch.autocast("cpu", enabled=how == "autocast"):
            loss = model.train()(**tiny.batch("llama", step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in tiny.trainable(model).items():
        assert parameter.dtype == torch.float32
        assert parameter.isfinite().all()
        assert not torch.equal(parameter, before[name])


@every_method
@every_model
def test_only_the_adapter_and_the_head_change(method, kind):
    model = tiny.adapted(method, kind, tasks=2)
    with model.disable_adapter():  # leaving this turns every parameter of the adapter on
        pass
    before = tiny.snapshot(model)
    tiny.train(model, kind, 4)
    changed = {k for k, v in model.state_dict().items() if not torch.equal(v, before[k])}
    assert all("ab_update" in key or "modules_to_save" in key for key in changed)
    assert not any(".old_" in key for key in changed)
    assert any("classifier" in key for key in changed) == (kind in ("vit", "dinov2", "roberta"))


@every_method
@pytest.mark.parametrize("kind", ["vit", "t5", "llama"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_checkpointing_changes_no_gradient(method, kind, reentrant, when, tmp_path):
    exact = {"noise": 0} if method == "pfd" else {}  # a file holds its means with their noise
    model, options = tiny.adapted(method, kind, tasks=3, **exact), {"use_reentrant": reentrant}
    model.save_pretrained(tmp_path)
    base = tiny.base(kind)
    if when == "before":
        base.activation_checkpointing_enable(options)
    checkpointed = PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    if when == "after":
        checkpointed.activation_checkpointing_enable(options)
    batches = tiny.batch(kind, 1, task=0), tiny.batch(kind, 2, size=2, task=2)  # one backward pass
    expected = tiny.gradients(model, *batches)
    assert expected.keys() == tiny.trainable(model).keys()
    assert_close(tiny.gradients(checkpointed, *batches), expected)
    for each in (checkpointed, model):
        tiny.train(each, kind, 1)
    assert_close(*([u.state_dict() for u in tiny.updates(m)] for m in (checkpointed, model)))


@mergeable
@pytest.mark.parametrize("shape", [(8, 8), (12, 8), (8, 12)])
def test_conv1d_behaves_as_its_linear_twin(method, shape):
    linear, conv = torch.nn.Linear(shape[1], shape[0]), Conv1D(*shape)
    conv.weight.data, conv.bias.data = linear.weight.data.T.contiguous(), linear.bias.data.clone()
    x, results = torch.randn(5, shape[1]), []
    for layer in (linear, conv):
        torch.manual_seed(0)
        model = get_peft_model(torch.nn.Sequential(layer), CONFIGS[method](target_modules=["0"]))
        output = tiny.disturb(model)(x)
        output.square().sum().backward()
        grads = [p.grad for p in tiny.trainable(model).values()]
        results.append((output, grads, model.merge_and_unload()(x)))
    assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


@every_method
def test_a_quantised_layer_is_refused_by_name(method):
    base = tiny.base("llama")
    layer = base.model.layers[1].self_attn.v_proj
    layer.weight = torch.nn.Parameter(torch.zeros(64, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(InputError, match=r"layers.1.self_attn.v_proj is quantised"):
        get_peft_model(base, CONFIGS[method]())
    assert not adapted_modules(base)


@every_method
def test_one_config_serves_several_models(method):
    config = CONFIGS[method]()
    for kind in ("roberta", "llama"):
        assert adapted_modules(get_peft_model(tiny.base(kind), config))


@every_method
def test_damaged_adapters_are_refused(method, tmp_path):
    tiny.adapted(method, "vit").save_pretrained(tmp_path)
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    whole, tensors = weights.read_bytes(), {k: v.clone() for k, v in load_file(weights).items()}

    def refuses(message, base=None):
        with pytest.raises(InputError, match=message):
            PeftModel.from_pretrained(base or tiny.base("vit"), tmp_path)

    refuses("Unknown target module", tiny.base("vit", layers=1))
    weights.write_bytes(whole[:-10])
    refuses("adapter_model.safetensors is cut short")
    shape = next(key for key in tensors if key.endswith(".shape"))
    save_file({**tensors, shape: tensors[shape] + 1}, weights)
    refuses(r"of shape \[17, 17\], not \[16, 16\]")
    save_file({key: value for key, value in tensors.items() if key != shape}, weights)
    refuses("it lacks .*shape")
    weights.rename(tmp_path / "adapter_model.bin")
    refuses("pickle")
    weights.write_bytes(whole)
    config.write_text(json.dumps({**json.loads(config.read_text()), "format_version": 3}))
    refuses("newer format. Upgrade")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ab.LiftConfig(r=0), "r must be a whole number of at least 1 or None, not 0"),
        (lambda: ab.LiftConfig(criterion="principle"), "Did you mean 'principal'"),
        (lambda: ab.AdaMSSConfig(smoothing=1), "above 0 and below 1"),
        (lambda: ab.AdaMSSConfig(r=1.5), "r must be a whole number"),
        (lambda: ab.AdaMSSConfig(freeze_start=0.9, freeze_end=0.5), "before freeze_end"),
        (lambda: ab.SDLoraConfig(rank_schedule=[4, 0]), "rank_schedule must be a list"),
        (lambda: ab.SDLoraConfig(distill="false"), "distill must be True or False"),
        (lambda: ab.PFDConfig(temperature=0), "temperature must be a number above 0"),
        (lambda: ab.PFDConfig(lora_alpha=float("nan")), "lora_alpha must be"),
        (lambda: ab.CoTo(schedule="sin"), "Did you mean 'sine'"),
        (lambda: ab.CoTo(start=2), "start must be a number from 0 to 1"),
    ],
)
def test_bad_options_fail_at_once(make, message):
    with pytest.raises(InputError, match=message):
        make()


@every_method
def test_transformers_own_loader(method, tmp_path):
    model, base = tiny.adapted(method, "llama", tasks=3), tiny.base("llama")
    tiny.train(model, "llama", 7)
    model.save_pretrained(tmp_path)
    base.load_adapter(str(tmp_path))
    assert_same(logits(base, "llama"), logits(model, "llama"))


@every_method
@pytest.mark.parametrize("tasks", [1, 3])
def test_accelerates_checkpoints_load_into_a_fresh_model(method, tasks, tmp_path):
    model, fresh = (
        tiny.adapted(method, "vit", tasks),
        get_peft_model(tiny.base("vit"), CONFIGS[method]()),
    )
    for twin, move in ((model, Accelerator.save_state), (fresh, Accelerator.load_state)):
        (accelerator := Accelerator(cpu=True)).prepare(twin)
        move(accelerator, str(tmp_path))
    assert_same(fresh.state_dict(), model.state_dict())


@every_method
def test_a_second_wrap_is_refused_and_harms_nothing(method):
    model = tiny.adapted(method, "vit")
    config = model.active_peft_config
    with pytest.raises(InputError, match="already has an adapter"):
        get_peft_model(model.get_base_model(), ab.LiftConfig(r=3))
    assert model.active_peft_config is config


@every_method
def test_numpy_options_can_be_saved(method, tmp_path):
    tiny.adapted(method, "vit", r=np.int64(2)).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2


@mergeable
@pytest.mark.parametrize("shape", [(0, 8), (8,), (2, 3, 8)])
def test_any_shape_of_input_and_changes_in_place(method, shape):
    model, _, _ = tiny.one_layer(CONFIGS[method]())
    y = model(torch.ones(shape, dtype=torch.float64)).relu_()
    y.sum().backward()
    assert y.shape == (*shape[:-1], 12)


#: For each field, a value other than the one in ``tiny.CONFIGS``, and the options that it needs.
FIELDS = {
    "lift": {
        "r": 2,
        "filter_rank": 3,
        "refresh_every": 2,
        "criterion": "magnitude",
        "svd": "randomised",
        "seed": (1, {"criterion": "random"}),
    },
    "adamss": {
        "r": 1,
        "subspaces": "auto",
        "min_subspaces": (2, {"subspaces": "auto"}),
        "threshold": (0.9, {"subspaces": "auto", "min_subspaces": 1}),
        "affinity_power": 2,
        "segmentation": "kmeans",
        "basis_rank": 5,
        "basis": "per_subspace",
        "init": "random",
        "allocation": "l1",
        "target_subspaces": 6,
        "freeze_start": 0.4,
        "freeze_end": 0.4,
        "freeze_every": 0.3,
        "decay_power": 1,
        "smoothing": (0.1, {"subspaces": 8, "freeze_every": 0.5, "decay_power": 1}),
        "seed": (1, {"segmentation": "random"}),
    },
    "sd_lora": {
        "r": 3,
        "rank_schedule": [2, 1],
        "alpha_init": 0.5,
        "reset_alpha": False,
        "share_alpha": False,
        "normalise": "product",
        "normalise_current": True,
        "distill": (True, {"distill_threshold": 1}),
        "distill_threshold": (1, {"distill": True}),
        "distill_fit": (
            "direction",
            {"distill": True, "distill_threshold": 1, "reset_alpha": False},
        ),
        "mask_old_classes": False,
        "head": "random",
    },
    "pfd": {
        "r": 3,
        "lora_alpha": 2,
        "similarity": "dot",
        "top_k": 3,
        "top_p": 0.5,
        "temperature": 3,
        "layers": [0],
        "features": "base",
        "detach_old": True,
        "noise": 0,
        "head": "random",
    },
}


@cache
def trained_logits(method, kind, options):
    model, classes = tiny.adapted(method, kind, tasks=2, **json.loads(options)), (0, 3)
    if method in CONTINUAL:
        tiny.train(model, kind, 1)
        ab.next_task(model, new_classes=2)
        classes = (3, 5)
    tiny.train(model, kind, 10, classes=classes)
    return logits(model, kind)


@pytest.mark.parametrize(
    ("method", "field"),
    [(m, f) for m, make in CONFIGS.items() for f in type(make()).__annotations__],
)
def test_every_option_has_an_effect(method, field):
    entry = FIELDS[method][field]
    value, needed = entry if isinstance(entry, tuple) else (entry, {})
    kind, both = "roberta" if field == "noise" else "vit", (needed, {**needed, field: value})
    results = [trained_logits(method, kind, json.dumps(options)) for options in both]
    assert not torch.allclose(*results, atol=1e-5)
