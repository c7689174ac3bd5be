"""Runs in bf16 on a device that has no instructions for it, at close to the speed of fp32.

Those instructions multiply bf16 values exactly, add them up in fp32, and round the sum to bf16.
One product in fp32, rounded afterwards, does the same. Torch's own emulation takes 8 to 40 times as
long.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adapterbook.runs.machine import has_bf16
from adapterbook.runs.spec import Spec

_PRODUCTS = {
    getattr(torch.ops.aten, name).default
    for name in (
        *("mm", "addmm", "bmm", "baddbmm", "mv", "convolution", "convolution_backward"),
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    )
}


def products(spec: Spec) -> AbstractContextManager[object]:
    """Return the context in which a spec's model is to compute."""
    if not any(run.precision == "bf16" for run in (spec, *spec.runs)):
        return nullcontext()
    if spec.device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = spec.device == "mps" or has_bf16("cpu")
    return nullcontext() if native else RoundedProducts()


class RoundedProducts(TorchDispatchMode):
    """Computes products of bf16 tensors in fp32, forwards and backwards, and rounds the results."""

    def __torch_dispatch__(
        self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs)
        found = op(*map(_widened, args), **{name: _widened(each) for name, each in kwargs.items()})
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            return found[0].bfloat16(), found[1]  # the second is in fp32 at any precision
        if isinstance(found, tuple):
            return tuple(each if each is None else each.bfloat16() for each in found)
        return found.bfloat16()


def _widened(value: Any) -> Any:
    half = isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16
    return value.float() if half else value
