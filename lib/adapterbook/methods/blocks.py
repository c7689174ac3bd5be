"""Chooses transformer blocks by number, as PEFT's ``layers_to_transform`` does."""

from collections.abc import Iterable, Sequence

from torch import nn

from adapterbook.errors import InputError
from adapterbook.methods.options import check
from adapterbook.methods.targets import block_of, find_heads

#: One block or several, counted from 0 or, if negative, from the top.
Layers = int | list[int]


def stacks(model: nn.Module) -> dict[str, int]:
    """Count the blocks in each of a model's lists of them, such as an encoder and a decoder."""
    heads = tuple(f"{head}." for head in find_heads(model))
    blocks = (block_of(name) for name, _ in model.named_modules() if not name.startswith(heads))
    names = dict.fromkeys(block.rpartition(".")[0] for block in blocks if block)
    return {name: len(list(model.get_submodule(name).children())) for name in names}


def block_numbers(layers: int | Sequence[int], count: int) -> set[int]:
    """Return the blocks that ``layers`` names in a stack of ``count``, counted from 0."""
    check("layers_to_transform", layers, Layers)
    numbers = _listed(layers)
    if not numbers or not all(not isinstance(n, bool) and -count <= n < count for n in numbers):
        raise InputError(
            f"layers_to_transform must name blocks from 0 to {count - 1}, or from -1 for the top "
            f"one down to -{count}, unlike {layers}."
        )
    return {number % count for number in numbers}


def in_blocks(
    model: nn.Module, names: Iterable[str], layers: int | Sequence[int] | None
) -> list[str]:
    """Keep the names that lie in some blocks of each stack. With ``None``, keep all."""
    if layers is None:
        return list(names)
    counts, kept = stacks(model), []
    block_numbers(layers, max(counts.values(), default=0))
    for name in names:
        stack, _, number = block_of(name).rpartition(".")
        if stack in counts and {int(number), int(number) - counts[stack]} & set(_listed(layers)):
            kept.append(name)
    if not kept:
        raise InputError(
            f"No target lies in the blocks {layers}. Change layers_to_transform or target_modules."
        )
    return kept


def _listed(layers: int | Sequence[int]) -> list[int]:
    return list(layers) if isinstance(layers, Iterable) else [layers]
