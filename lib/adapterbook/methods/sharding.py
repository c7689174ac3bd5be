"""Train under FSDP2: it shards the frozen base, and every rank holds the whole adapter.

Masks, subspaces and tasks change an adapter's tensors between steps, which FSDP does not allow of
what it manages. So it is told to ignore them, and their gradients are averaged here. CoTo's LoRA
is sharded like any other.
"""

import json
import re
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import PeftModel
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from adapterbook.methods.base import of_rank, take_from_first_rank
from adapterbook.methods.bridge import Tuner, base_of
from adapterbook.methods.files import drawn_weights, of_base
from adapterbook.methods.layers import AdaptedLayer, SavedModule

#: The PEFT models that FSDP2 shards, or is about to.
SHARDED: WeakSet[nn.Module] = WeakSet()


def expect_sharding(model: nn.Module) -> bool:
    """Get a model ready for Accelerate's ``prepare``, and return whether that is to use FSDP2."""
    plugin: Any = AcceleratorState._shared_state.get("fsdp_plugin")
    if getattr(plugin, "fsdp_version", None) != 2:
        return False
    root = next((module for module in model.modules() if isinstance(module, PeftModel)), model)
    tuner = next((module for module in model.modules() if isinstance(module, Tuner)), None)
    if tuner is not None:
        # A sharded checkpoint loads only into tensors that already have the saved sizes.
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("FULL_STATE_DICT")
        if root not in SHARDED:
            _keep_whole(root, tuner, plugin)
    if names := plugin.transformer_cls_names_to_wrap:  # sharding for an earlier task renamed them
        kinds = {type(module).__name__ for module in root.modules()}
        names = [name.removeprefix("FSDP") for name in names]
        plugin.transformer_cls_names_to_wrap = [
            f"FSDP{n}" if f"FSDP{n}" in kinds else n for n in names
        ]
    SHARDED.add(root)
    return True


def _keep_whole(root: nn.Module, tuner: Tuner, plugin: Any) -> None:
    if isinstance(ignored := plugin.ignored_modules or (), str):
        ignored = [module for name, module in root.named_modules() if re.fullmatch(ignored, name)]
    plugin.ignored_modules = WeakSet(chain(ignored, _adapters(root)))
    for method in tuner.methods.values():
        if method.head is not None:
            method.head.finish()
        drawn = drawn_weights(method.model, method.config.modules_to_save or ())
        for weight in () if plugin.cpu_ram_efficient_loading else drawn.values():
            weight.data.copy_(of_rank(weight.data))
        method.of_base = {key: tensor.cpu().clone() for key, tensor in of_base(method).items()}
    take_from_first_rank(_adapters(root))
    vars(base_of(root))["fsdp_root"] = root
    root.register_forward_pre_hook(_replicate_new)


def _adapters(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold the adapters' own tensors."""
    layers = (
        module for module in model.modules() if isinstance(module, AdaptedLayer | SavedModule)
    )
    return [m.ab_update if isinstance(m, AdaptedLayer) else m.modules_to_save for m in layers]


@torch.compiler.disable
def _replicate_new(root: nn.Module, _: Any) -> None:
    """Do what DDP does, for each parameter that has come since the last call, as in a new task."""
    for weight in (weight for module in _adapters(root) for weight in module.parameters()):
        if weight.requires_grad and not hasattr(weight, "replicated"):
            weight.data.copy_(of_rank(weight.data))
            vars(weight)["replicated"] = True
            weight.register_post_accumulate_grad_hook(_average)


def _average(weight: Any) -> None:
    dist.all_reduce(weight.grad.div_(dist.get_world_size()))


def pack(progress: dict[str, Any]) -> bytes:
    """Make one value of a method's progress, since FSDP loads no key that an optimiser lacks."""
    leaves, spec = pytree.tree_flatten(progress)
    tensors = {str(i): t.cpu().clone() for i, t in enumerate(leaves) if isinstance(t, Tensor)}
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    text = json.dumps([pytree.treespec_dumps(spec), others]).encode()
    return save(tensors | {"json": torch.tensor(list(text), dtype=torch.uint8)})


def unpack(packed: bytes) -> dict[str, Any]:
    """Undo :func:`pack`."""
    tensors = load(packed)
    spec, others = json.loads(bytes(tensors["json"].tolist()))
    leaves = [tensors.get(str(i), other) for i, other in enumerate(others)]
    return pytree.tree_unflatten(leaves, pytree.treespec_loads(spec))


def complete_state(optimizer: Any, state: dict[str, Any]) -> None:
    """Make an optimiser's ``state_dict`` one that FSDP's checkpoints bring back whole."""
    first, moments = state["param_groups"][0], state["state"]
    if isinstance(first["adapterbook"], dict):
        first["adapterbook"] = pack(first["adapterbook"])
    # They want state for each parameter, also where CoTo's gate has not opened yet.
    like: dict[str, Tensor] = next(iter(moments.values()), {})
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in enumerate(weights):
        if like and weight.requires_grad and number not in moments:
            moments[number] = {
                k: torch.zeros_like(weight if v.ndim else v) for k, v in like.items()
            }
