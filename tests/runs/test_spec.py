import subprocess
import sys

import numpy as np
import pytest

from adapterbook.runs.registry import METHODS, Registration
from adapterbook.runs.spec import Data, Method, Spec, Training

SPEC = Spec(
    model="tiny/vit",
    data=Data(name="digits"),
    method=Method(name="lora", options={"r": 2}, version=1),
    training=Training(steps=10, lr=0.01),
)


def with_options(**options):
    return SPEC.but(method=Method(name="lora", options=options))


def test_the_key_and_the_defaults_never_change():
    """Every stored record is named by these."""
    assert SPEC.key == "b50672eceb40884f"
    assert SPEC.model_dump(mode="json") == {
        "model": "tiny/vit",
        "data": {
            "name": "digits",
            "folder": None,
            "whole": False,
            "classes": None,
            "shots": None,
            "max_train": None,
            "max_eval": None,
            "max_validation": None,
            "eval_shots": None,
            "tasks": 1,
            "first_tasks": None,
            "final_only": False,
            "split_seed": 0,
            "order_seed": 0,
            "image_size": None,
            "normalise": True,
            "max_length": 128,
            "max_instruction_length": 128,
            "max_answer_length": 32,
            "keep_end": 0,
            "cue": "\nOutput:",
            "beams": 1,
        },
        "method": {"name": "lora", "options": {"r": 2}, "version": 1},
        "training": {
            "steps": 10,
            "lr": 0.01,
            "head_lr": None,
            "alpha_lr": None,
            "router_lr": None,
            "batch_size": 16,
            "accumulate": 1,
            "optimizer": "adamw",
            "betas": [0.9, 0.95],
            "weight_decay": 0.0,
            "schedule": "linear",
            "warmup": 0.0,
            "clip": None,
            "checkpointing": False,
            "dropout": True,
            "head": "trained",
            "prompt": "a photo of a {}.",
            "zero_rows": False,
            "augment": False,
            "replay": 0.0,
            "refit_means": False,
            "gated": False,
            "snapshots": 0,
        },
        "seed": 0,
        "device": "cpu",
        "precision": "fp32",
        "split": "validation",
        "probes": [],
        "study": None,
    }


def test_equal_runs_have_equal_keys():
    one = with_options(r=2, targets=["a", "b"], nested={"x": 1, "y": 0.5})
    other = with_options(nested={"y": np.float32(0.5), "x": 1.0}, targets=("a", "b"), r=np.int64(2))
    assert (one.key, one, hash(one)) == (other.key, other, hash(other))
    spelt_out = Training(steps=10.0, lr=0.01, betas=[0.9, 0.95], weight_decay=0)
    assert SPEC.but(training=spelt_out, data=SPEC.data.but(folder="moved")).key == SPEC.key
    rates = [SPEC.but(training=Training(steps=1, lr=lr)).key for lr in (1, 1.0)]
    assert rates[0] == rates[1]
    assert SPEC.but(probes=["b", "a"]).key == SPEC.but(probes=("a", "b", "a")).key
    assert Spec.model_validate_json(one.model_dump_json()).key == one.key


def test_other_runs_have_other_keys():
    changes = [{}, {"seed": 1}, {"device": "cuda"}, {"precision": "bf16"}, {"split": "test"}]
    specs = [SPEC.but(**change) for change in changes]
    specs += [with_options(x=value) for value in (1, True, "1", 1.5, None)]
    assert len({spec.key for spec in specs}) == len(specs)


def test_a_new_version_of_a_method_orphans_only_its_own_records(monkeypatch):
    stored = SPEC.model_dump_json()
    monkeypatch.setitem(METHODS, "lora", Registration(2))
    assert with_options(r=2).key != SPEC.key
    assert Spec.model_validate_json(stored).key == SPEC.key
    assert Method(name="lora").but(name="frozen") == Method(name="frozen")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Method(name="sdlora"), "Did you mean 'sd_lora'"),
        (lambda: Training(step=1, lr=1), "Did you mean 'steps'"),
        (lambda: Training(steps=1, lr=1, batch_size=2, accumulate=4), "whole step"),
        (lambda: Training(steps=1, lr=1, betas=(0.9, 1)), "betas"),
        (lambda: with_options(r=float("nan")), "finite"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_specs_load_no_torch():
    code = "import sys, adapterbook.runs.spec; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
