"""Read a frozen layer's weight, however it is stored. Only one layer is ever dequantised."""

from typing import Any

from peft.utils.integrations import dequantize_bnb_weight, get_bnb_param_type
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_quantised(layer: Any) -> bool:
    """Whether bitsandbytes holds a layer's weight in 4 or 8 bits."""
    return bool(get_bnb_param_type(layer._parameters.get("weight")))


def dense(layer: Any) -> Tensor:
    """Return a layer's weight in floating point, laid out as the layer has it."""
    if is_quantised(layer):
        return dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return layer.weight


def matrix(layer: Any) -> Tensor:
    """Return a layer's weight as ``(out, in)``, the transpose of how Conv1D stores it."""
    return dense(layer).T if isinstance(layer, Conv1D) else dense(layer)


def keep_unpacked(model: nn.Module) -> None:
    """Stop bitsandbytes repacking 4-bit weights, as it does in eval mode on some CPUs.

    A repacked weight cannot be dequantised, and passes no gradient to the layers below it.
    """
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.state_dict()  # which undoes it
            vars(layer)["support_avx512bf16_for_cpu"] = False
