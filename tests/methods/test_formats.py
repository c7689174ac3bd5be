"""Adapters as each released format stored them. The files must never be made again."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import adapterbook as ab

FOLDER = Path(__file__).parent / "format_1"


def base():
    layers = OrderedDict(first=nn.Linear(6, 8), act=nn.Tanh(), second=nn.Linear(8, 8, bias=False))
    return nn.Sequential(OrderedDict(**layers, pool=nn.Flatten(), classifier=nn.Linear(24, 2)))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("lift", ab.LiftConfig),
        ("adamss", ab.AdaMSSConfig),
        ("adamss_per_subspace", ab.AdaMSSConfig),
        ("sd_lora", ab.SDLoraConfig),
        ("pfd", ab.PFDConfig),
    ],
)
def test_format_1_opens_whole(name, config):
    model, stored = base(), load_file(FOLDER / "outputs.safetensors")
    model.load_state_dict(load_file(FOLDER / "base.safetensors"))
    loaded = PeftModel.from_pretrained(model, FOLDER / name, strict_adapter_check="error")
    assert isinstance(loaded.active_peft_config, config)
    with torch.no_grad():
        assert_close(loaded(stored["input"]), stored[name], atol=1e-5, rtol=1e-4)
