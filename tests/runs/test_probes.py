import pytest
import torch
from safetensors.torch import load_file

from adapterbook.runs.training import train
from training_specs import make


def test_the_spectrum_of_a_bf16_run_is_not_rounded_away(tmp_path):
    spec = make("vit", "lora", {"r": 2}, steps=4, lr=1e-4, probes=("spectrum",))
    layers = train(spec.but(precision="bf16"), tmp_path).probes["spectrum"]
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert layers
    for name, found in layers.items():
        a, b = (saved[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        expected = torch.linalg.svdvals(4 * b @ a).tolist()
        assert found["singular_values"] == pytest.approx(expected, rel=1e-2, abs=1e-6)


def test_a_bf16_lift_update_stays_sparse(tmp_path):
    spec = make("vit", "lift", {"r": 1, "refresh_every": None}, steps=4, probes=("spectrum",))
    layers = train(spec.but(precision="bf16"), tmp_path).probes["spectrum"].values()
    assert all(0 < found["density"] <= 2 / 32 for found in layers)
