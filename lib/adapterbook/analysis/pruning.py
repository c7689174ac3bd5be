"""Drop whole modules of an adapter, or its smallest entries, without training it again."""

import re
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adapterbook.analysis import adapters as stock
from adapterbook.analysis.parts import copy_heads
from adapterbook.errors import InputError, unknown
from adapterbook.methods.bridge import base_of
from adapterbook.methods.files import within
from adapterbook.methods.options import Share, check
from adapterbook.methods.targets import ROLES, block_of, find_targets

_THIRDS = ("low", "middle", "high")


@torch.inference_mode(False)
def prune(
    model: nn.Module,
    keep: str | Sequence[str] | None = None,
    *,
    sparsity: float = 0.0,
    adapter: str | None = None,
    name: str = "pruned",
) -> None:
    """Add a pruned copy of a LoRA, DoRA or HiRA adapter, and make it the active adapter.

    Args:
        model: A ``PeftModel``.
        keep: The modules to keep, or a list of such choices to keep them all. ``all`` is the
            default. ``every_other`` is the first, third and further odd adapted blocks. ``low``,
            ``middle`` and ``high`` are thirds of each stack of blocks. ``query``, ``key``,
            ``value``, ``attention`` and ``mlp`` are roles. Anything else is a module's name, the
            last parts of one, or the path of a block. Heads are always kept.
        sparsity: The share of each A and each B to set to zero, smallest magnitudes first.
        adapter: The adapter to copy. By default the active one.
        name: The copy's name.
    """
    stock.check_new_adapter(model, name)
    check("keep", keep, str | list[str] | None)
    check("sparsity", sparsity, Share)
    adapter = stock.active_adapter(model) if adapter is None else adapter
    factors = stock.read_factors(model, adapter)
    words = ["all"] if keep is None else [keep] if isinstance(keep, str) else keep
    kept = {module for word in words for module in _choose(word, list(factors), base_of(model))}
    pruned = {
        module: part._replace(down=_sparse(part.down, sparsity), up=_sparse(part.up, sparsity))
        for module, part in factors.items()
        if module in kept
    }
    if not pruned:  # PEFT cannot hold an adapter without modules, so one stays and does nothing
        warnings.warn(f"keep={keep!r} keeps no module, so {name!r} has only heads.", stacklevel=3)
        module, part = next(iter(factors.items()))
        pruned = {module: part.idle()}
    stock.write(model, name, pruned, copy_heads(model, adapter), [adapter])
    stock.activate(model, name)


def _choose(word: str, modules: list[str], base: nn.Module) -> list[str]:
    """Return the adapted modules that one choice stands for."""
    if word == "all":
        return modules
    if word == "every_other":
        blocks = list(dict.fromkeys(map(block_of, modules)))[::2]
        return [module for module in modules if block_of(module) in blocks]
    if word in _THIRDS:
        thirds = _thirds(base)
        return [module for module in modules if thirds.get(block_of(module)) == word]
    named = [m for m in modules if f".{m}".endswith(f".{word}") or m.startswith(f"{word}.")]
    if word in ROLES and not named:
        named = _with_role(word, modules, base)
        if not named:
            raise InputError(f"The adapter acts on no {word} layer. Keep something that it has.")
    if not named:
        names = modules if "." in word else {module.rpartition(".")[2] for module in modules}
        raise unknown("part to keep", word, ["all", "every_other", *_THIRDS, *ROLES, *names])
    return named


def _with_role(role: str, modules: list[str], base: nn.Module) -> list[str]:
    """Return the adapted modules, parameters and experts that have a role."""
    fused = [module for module in modules if role == "mlp" and ".experts." in module]
    try:
        layers = find_targets(base, [role])
    except InputError:
        if not fused:
            raise
        layers = []
    return [module for module in modules if module in fused or within(module, layers)]


def _thirds(base: nn.Module) -> dict[str, str]:
    """Give each block, adapted or not, the third of its stack in which its centre lies."""
    stacks: dict[str, list[str]] = {}
    for block in dict.fromkeys(block_of(name) for name, _ in base.named_modules()):
        if block:
            stacks.setdefault(re.sub(r"\b\d+\b", "#", block), []).append(block)
    return {
        block: _THIRDS[int(3 * (index + 0.5) / len(stack))]
        for stack in stacks.values()
        for index, block in enumerate(stack)
    }


def _sparse(factor: Tensor, share: float) -> Tensor:
    smallest = factor.abs().flatten().argsort(stable=True)[: round(share * factor.numel())]
    return factor.flatten().index_fill(0, smallest, 0).view_as(factor)
