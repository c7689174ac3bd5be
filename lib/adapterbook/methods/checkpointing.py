"""Keep gradients flowing to adapters under activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adapterbook.methods.wrapping import Wrap


def connect_checkpoints(model: nn.Module) -> list[Wrap]:
    """Make a model's input require a gradient whenever its layers are checkpointed.

    A reentrant checkpoint whose inputs need no gradient silently gives none to the adapters inside
    it. Transformers sees to this for token ids, but not for images or sound.
    """
    name = getattr(model, "main_input_name", "input_ids")
    if name == "input_ids":
        return []
    layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
    return [Wrap(model, "forward", partial(_connected, name, layers))]


def _connected(
    name: str, layers: list[Any], forward: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    value = inputs.get(name)
    frozen = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
    in_use = any(layer.gradient_checkpointing and layer.training for layer in layers)
    if frozen and in_use and torch.is_grad_enabled():
        inputs[name] = inputs[name].detach().requires_grad_()
    return forward(**inputs)
