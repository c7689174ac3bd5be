"""What an adapter holds beside its factors: whole modules, tokens and parts of the base model."""

import copy
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, base_of
from adapterbook.methods.files import altered_modules, plain_modules, within
from adapterbook.methods.targets import block_of

#: For each embedding, the trained tokens and their rows.
Tokens = dict[str, tuple[list[int], Tensor]]
_ADAPTED = (BaseTunerLayer, ModulesToSaveWrapper)


def read_heads(model: Any, adapters: Sequence[str]) -> dict[str, list[nn.Module]]:
    """Return what each adapter uses in place of every module that one of them saves whole."""
    heads = {}
    for name, module in _holders(model, ModulesToSaveWrapper).items():
        copies = dict(module.modules_to_save.items())
        if copies.keys() & set(adapters):
            check_outermost(name)
            heads[name] = [copies.get(adapter, module.original_module) for adapter in adapters]
    return heads


def copy_heads(model: Any, adapter: str) -> dict[str, nn.Module]:
    """Copy the modules that an adapter saves whole."""
    return {name: copy.deepcopy(head) for name, (head,) in read_heads(model, [adapter]).items()}


def check_outermost(name: str) -> None:
    """Refuse a module that lies inside one that is saved whole."""
    outer, *inner = re.split(r"\.(?:original_module|modules_to_save)\b", name)
    if inner:
        raise InputError(
            f"One adapter saves {outer} whole and another changes a part of it, which PEFT cannot "
            "keep apart. Load only adapters that treat that module alike."
        )


@torch.no_grad()
def read_tokens(model: Any, adapters: Sequence[str], weights: Sequence[float]) -> Tokens:
    """Add the adapters' weighted changes to the rows of their ``trainable_token_indices``."""
    tokens = {}
    for name, holder in _holders(model, TrainableTokensWrapper).items():
        layer = holder.token_adapter
        ids = sorted({i for adapter in adapters for i in layer.token_indices.get(adapter, ())})
        if ids and not layer.tied_adapter:
            check_outermost(name)
            rows = (start := layer.base_layer.weight[ids].cpu().double()).clone()
            for adapter, weight in zip(adapters, weights, strict=True):
                if own := [ids.index(i) for i in layer.token_indices.get(adapter, ())]:
                    rows[own] += weight * (layer.trainable_tokens_delta[adapter].cpu() - start[own])
            tokens[name] = ids, rows
    return tokens


def put(model: Any, adapter: str, heads: dict[str, nn.Module], tokens: Tokens) -> None:
    """Give a new adapter its modules and its tokens' rows."""
    holder: Any
    for name, head in heads.items():
        holder = base_of(model).get_submodule(name)
        holder.modules_to_save[adapter] = head.requires_grad_(False).train(holder.training)
    for name, (_, rows) in tokens.items():
        holder = base_of(model).get_submodule(name)
        holder.token_adapter.trainable_tokens_delta[adapter].data.copy_(rows)


def missing(model: Any, sources: Sequence[str]) -> tuple[dict[str, nn.Module], set[str]]:
    """Find what the sources rely on, and a fresh base model would not have.

    Returns:
        The modules that a new adapter must save whole, and the layers that it must have as
        targets, for PEFT to save what lies under them.
    """
    base, layers = base_of(model), adapted_modules(model)
    holders, plain = _holders(model, ModulesToSaveWrapper), plain_modules(base)
    biased = getattr(model.peft_config[sources[0]], "bias", "none") != "none"
    targets = {n for n in layers if biased and getattr(plain.get(n), "bias", None) is not None}
    altered = altered_modules(base, but="bias" if biased else None)
    whole = {outer for name in altered if (outer := within(name, holders))}
    altered = {name: module for name, module in altered.items() if not within(name, whole)}
    ask = any(name in layers or isinstance(m, nn.Embedding) for name, m in altered.items())
    saved = _saved_by_peft(model, sources) if ask else set()  # PEFT may turn to the hub
    for name, module in altered.items():
        if within(name, whole):
            continue
        if name in saved:
            targets |= {name} & layers.keys()
        elif _can_copy(name, base):
            whole.add(name)
        # Frozen weights in a block are the user's own base model, such as an earlier merge.
        elif not block_of(name) or any(p.requires_grad for p in module.parameters(recurse=False)):
            raise InputError(
                f"{name or 'The model'} holds weights that its checkpoint does not. PEFT cannot "
                "save them with a new adapter, since there is an adapter in it. Name it in the "
                "adapters' modules_to_save, or save the base model as it now is and load the "
                "adapters on that."
            )
    return {name: plain[name] for name in sorted(whole)}, targets


def _saved_by_peft(model: Any, sources: Sequence[str]) -> set[str]:
    """Name the embeddings that PEFT adds to a file: those that are targets, or else if resized."""
    found = set()
    for source in sources:
        with warnings.catch_warnings(action="ignore"):  # they announce a save that is not made
            keys = get_peft_model_state_dict(model.get_base_model(), adapter_name=source)
        inner = r"\.base_layer"
        if getattr(model.peft_config[source], "trainable_token_indices", None):
            inner = rf"(\.token_adapter)?{inner}"
        found |= {re.sub(rf"({inner})?\.weight$", "", key) for key in keys}
    return found & adapted_modules(model).keys() or found


def _can_copy(name: str, base: nn.Module) -> bool:
    """Whether every module that ``modules_to_save`` would find under this name has no adapter."""
    found = (m for key, m in base.named_modules() if f".{key}".endswith(f".{name}"))
    return not any(isinstance(m, _ADAPTED) for module in found for m in module.modules())


def _holders(model: Any, kind: type) -> dict[str, Any]:
    return {name: m for name, m in base_of(model).named_modules() if isinstance(m, kind)}
