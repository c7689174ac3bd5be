"""Read a frozen layer's weight, however it is stored. One layer at a time is made dense."""

from typing import Any

from peft.utils.integrations import dequantize_bnb_weight, get_bnb_param_type
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_quantised(layer: Any) -> bool:
    """Whether bitsandbytes holds a layer's weight in 4 or 8 bits."""
    in_4_bits = vars(layer).get("quant_state") is not None  # FSDP changes the weight's class
    return in_4_bits or bool(get_bnb_param_type(layer._parameters.get("weight")))


def is_sharded(tensor: Any) -> bool:
    """Whether FSDP2 has left this rank only a part of a tensor."""
    return hasattr(tensor, "full_tensor")


def dense(layer: Any) -> Tensor:
    """Return a layer's weight in floating point, laid out as the layer has it.

    Between FSDP's passes, all ranks must ask together.
    """
    weight = layer.weight
    if is_sharded(weight):
        weight = weight.to(weight.device_mesh.device_type).full_tensor()
    if not is_quantised(layer):
        return weight
    from bitsandbytes.functional import dequantize_4bit  # an optional package

    if state := getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None):
        return dequantize_4bit(weight.data, state)
    return dequantize_bnb_weight(weight, layer.state)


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
