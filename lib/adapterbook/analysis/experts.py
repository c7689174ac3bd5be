"""PEFT's ``target_parameters``, where one pair of tensors holds the factors of many experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_parameter(layer: Any) -> bool:
    """Whether an adapted layer acts on a parameter, and not on a module's output."""
    return "parameter_name" in vars(layer)


def key(name: str, layer: Any) -> str:
    """Return what PEFT's configs call an adapted layer."""
    if not is_parameter(layer):
        return name
    return f"{name.replace('.base_layer', '')}.{layer.parameter_name}"


def names(name: str, layer: Any) -> list[str]:
    """Name a layer's updates: one, or one for each expert, as if those were separate modules."""
    if not is_parameter(layer) or layer.num_experts == 1:
        return [key(name, layer)]
    module, _, parameter = key(name, layer).rpartition(".")
    return [f"{module}.{expert}.{parameter}" for expert in range(layer.num_experts)]


def split(down: Tensor, up: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Return each expert's factors."""
    return [(part, up[:, expert::count]) for expert, part in enumerate(down.chunk(count))]


def join(downs: Sequence[Tensor], ups: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Undo :func:`split`."""
    return torch.cat(list(downs)), torch.stack(list(ups), dim=2).flatten(1)
