"""Write a low-rank method as a plain LoRA."""

import os
import re
import warnings
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of, saved_modules
from adapterbook.methods.files import PREFIX, WEIGHTS_FILE
from adapterbook.methods.heads import GrowingLinear


@torch.no_grad()
def export_lora(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save an AdaMSS or SD-LoRA adapter as a LoRA that PEFT loads without this package.

    The outputs are the same, but it cannot go on training as the original method. If the head has
    grown, load the base model with ``num_labels`` set to the number of classes so far.

    Args:
        model: An AdaMSS or SD-LoRA model.
        path: The folder to write.
    """
    method = method_of(model)
    if method is None:
        raise InputError("export_lora needs a model made with AdaMSSConfig or SDLoraConfig.")
    factors = {name: update.factors() for name, update in method.updates.items()}
    has_bias = any(bias is not None for _, _, bias in factors.values())
    if has_bias and any(bias is None for _, _, bias in factors.values()):
        warnings.warn(
            "Only some targets have a bias, so PEFT will load this LoRA but not merge it. "
            "To merge, call merge_and_unload on the original model.",
            stacklevel=3,
        )
    tensors: dict[str, Tensor] = {}
    for name, (down, up, bias) in factors.items():
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        if has_bias:
            tensors[f"{name}.lora_B.bias"] = up.new_zeros(len(up)) if bias is None else bias
    for name, module in saved_modules(method.model).items():
        tensors |= _plain_state(module, name)
    rank = max(len(down) for down, _, _ in factors.values())
    others = {
        f"^{re.escape(n)}": len(down) for n, (down, _, _) in factors.items() if len(down) < rank
    }
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        rank_pattern=others,
        alpha_pattern=others,
        lora_bias=has_bias,
        target_modules=list(factors),
        fan_in_fan_out=any(isinstance(base, Conv1D) for base in method.bases.values()),
        modules_to_save=method.config.modules_to_save,
        task_type=method.config.task_type,
        base_model_name_or_path=method.config.base_model_name_or_path,
        revision=method.config.revision,
        inference_mode=True,
    )
    base_type = type(method.model)
    loader = {"base_model_class": base_type.__name__, "parent_library": base_type.__module__}
    config.save_pretrained(str(path), auto_mapping_dict=None if config.task_type else loader)
    tensors = {PREFIX + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, Path(path, WEIGHTS_FILE), metadata={"format": "pt"})


def _plain_state(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return a module's state, with each growing layer as the Linear that it amounts to."""
    state = module.state_dict(prefix=f"{prefix}.")
    for name, layer in module.named_modules(prefix=prefix):
        if isinstance(layer, GrowingLinear):
            state = {key: value for key, value in state.items() if not key.startswith(f"{name}.")}
            whole = {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
            state |= {key: value for key, value in whole.items() if value is not None}
    return state
