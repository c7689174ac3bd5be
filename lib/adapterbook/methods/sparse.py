"""A linear layer in which a few scattered entries train, with a gradient for those alone."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: Pairs of row-major positions and the values that stand there.
Entries = list[tuple[Tensor, Tensor]]

#: On a CPU, a sampled product beats a dense one below about this density.
_SAMPLED_BELOW = 0.12


def overwrite(weight: Tensor, entries: Entries, dtype: torch.dtype) -> Tensor:
    """Return a copy of ``weight`` with the given entries in place."""
    copy = weight.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    for indices, values in entries:
        copy.view(-1).scatter_(0, indices.to(copy.device, torch.long), values.to(copy))
    return copy


def among(indices: Tensor, others: Tensor, size: int) -> Tensor:
    """Return whether each of ``indices`` is one of ``others``. All lie below ``size``."""
    return others.new_zeros(size, dtype=torch.bool).index_fill_(0, others.long(), True)[indices]


def sampled_product(
    left: Tensor, right: Tensor, indices: Tensor, order: Tensor | None = None
) -> Tensor:
    """Return the entries of ``left.T @ right`` at row-major ``indices``.

    On a CPU, they must be sorted, or else ``indices[order]`` must be.
    """
    rows, columns = left.shape[1], right.shape[1]
    sparse = len(indices) < _SAMPLED_BELOW * rows * columns
    if not (sparse and left.is_cpu and left.dtype in (torch.float32, torch.float64)):
        return (left.T @ right).flatten()[indices]
    if order is not None:
        products = sampled_product(left, right, indices.index_select(0, order))
        return torch.empty_like(products).scatter_(0, order.long(), products)
    edges = torch.arange(rows + 1, dtype=indices.dtype) * columns
    starts = torch.searchsorted(indices, edges, out_int32=True)
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        pattern = torch.sparse_csr_tensor(
            starts,
            indices % columns,
            left.new_zeros(len(indices)),
            (rows, columns),
            check_invariants=False,
        )
    # Each entry is a dot product over tokens, which is fast only if tokens are adjacent in memory.
    return torch.sparse.sampled_addmm(pattern, left.T.contiguous(), right.T.contiguous().T).values()


class SparseLinear(torch.autograd.Function):
    """``x @ W.T + bias`` for a matrix ``x``, where ``W`` is ``weight`` overwritten by ``entries``.

    ``values`` are those of the last pair of ``entries``, whose positions ``order`` sorts. ``W`` is
    built again in the backward pass, so that only one layer's copy exists at a time. ``keep``, if
    given, gets the dense gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        entries: Entries,
        order: Tensor | None,
        keep: Callable[[Tensor], None] | None,
    ) -> Tensor:
        device = x.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
        x = x.to(dtype)
        ctx.save_for_backward(x, values, weight)
        ctx.entries, ctx.order, ctx.keep = entries, order, keep
        return F.linear(x, overwrite(weight, entries, dtype), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight = ctx.saved_tensors
        needs_x, needs_values, _, needs_bias, *_ = ctx.needs_input_grad
        if ctx.keep is not None:
            ctx.keep(grad.T @ x)
        return (
            grad @ overwrite(weight, ctx.entries, grad.dtype) if needs_x else None,
            sampled_product(grad, x, ctx.entries[-1][0], ctx.order) if needs_values else None,
            None,
            grad.sum(0) if needs_bias else None,
            None,
            None,
            None,
        )
