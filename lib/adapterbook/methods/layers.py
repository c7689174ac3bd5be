"""The modules that an adapter puts into a model: adapted layers, and copies of whole modules."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from adapterbook.errors import InputError
from adapterbook.methods.base import HALF, at_least_float32, matrix


def by_row(names: Sequence[str], batch: int, answer: Callable[[str, Tensor], Tensor]) -> Tensor:
    """Join ``answer(name, rows)`` over adapters. Beams and samples stay beside their example."""
    if batch % len(names):
        raise InputError(f"adapter_names has {len(names)} names, for a batch of {batch}.")
    owners = [name for name in names for _ in range(batch // len(names))]
    rows = {n: torch.tensor([i for i, own in enumerate(owners) if own == n]) for n in set(names)}
    parts = [answer(name, chosen) for name, chosen in rows.items()]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError("These adapters differ in their classes, so they cannot share a batch.")
    return torch.cat(parts)[torch.cat(list(rows.values())).argsort()]


class AdaptedLayer(nn.Module, BaseTunerLayer):
    """A frozen linear layer with its named updates, of which one is active."""

    adapter_layer_names = ("ab_update",)
    active_adapters: list[str]
    #: Each row's adapter, during a call with ``adapter_names``.
    row_names: Sequence[str] = ()

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base_layer: Any = base
        self.out_features, self.in_features = matrix(base).shape
        self.ab_update = nn.ModuleDict()
        self.merged_adapters: list[str] = []
        self.unmerged: dict[str, Any] = {}
        self.train(base.training)

    def updates(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """Return the update that ``names``, or else the active adapters, have here, if any."""
        chosen = {
            n: self.ab_update[n] for n in names or self.active_adapters if n in self.ab_update
        }
        if len(chosen) > 1:
            raise InputError(f"Only one adapter can act at a time. Choose from {list(chosen)}.")
        return chosen

    def forward(self, x: Tensor, skip: bool = False) -> Tensor:
        base = self.base_layer
        if self.disable_adapters:
            self.unmerge()
            return base(x)
        if self.row_names:
            return by_row(self.row_names, len(x), partial(self._rows, x))
        for update in self.updates().values():
            update.method.on_forward(update.method.model.training)
            if not self.merged:
                return self._adapted(update.skipped if skip else update, x)
        return base(x.to(base.weight.dtype)).to(x.dtype) if self.merged else base(x)

    def _adapted(self, apply: Callable[..., Tensor], x: Tensor) -> Tensor:
        base = self.base_layer
        # An update may read the weight without calling the layer, which would fetch it.
        with align_module_device(base) if base.weight.is_meta else nullcontext():
            return apply(base, x[None])[0] if x.ndim == 1 else apply(base, x)

    def _rows(self, x: Tensor, name: str, rows: Tensor) -> Tensor:
        if name not in self.ab_update:
            return self.base_layer(x[rows])
        update: Any = self.ab_update[name]
        if update.method.mergeable:
            return self._adapted(update, x[rows])
        return self._adapted(update, x)[rows]  # its routes are those of the whole batch

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Give the base layer new tensors, and keep the old ones so that unmerging is exact.

        The new ones are in float32 at least, since half precision would round the update away.
        """
        base = self.base_layer
        for name, update in self.updates(adapter_names).items():
            if name in self.merged_adapters:
                continue
            if self.merged:
                raise InputError("Another adapter is merged. Call unmerge_adapter() first.")
            weight, bias = update.merged(base)
            if safe_merge and not weight.isfinite().all():
                raise InputError(f"Adapter {name!r} is not finite in {update.name}; not merging.")
            self.unmerged = {"weight": base.weight, "bias": base.bias}
            base.weight = _frozen(weight.T if isinstance(base, Conv1D) else weight)
            base.bias = None if bias is None else _frozen(bias.to(weight))
            self.merged_adapters.append(name)

    def unmerge(self) -> None:
        for name, tensor in self.unmerged.items():
            setattr(self.base_layer, name, tensor)
        self.unmerged, self.merged_adapters = {}, []

    def unload_and_optionally_merge_module(self, merge: bool, **options: Any) -> nn.Module:
        if merge:
            self.merge(**options)
        self.unmerged = {}
        return self.base_layer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, old in self.unmerged.items():
            if old is not None and (moved := fn(old.data)).data_ptr() != old.data_ptr():
                self.unmerged[name] = _frozen(moved)
        return super()._apply(at_least_float32(fn) if self.merged else fn, recurse)


class SavedModule(ModulesToSaveWrapper):
    """PEFT's holder of a head or another whole module, with its copies kept in float32.

    Most steps are too small to move a weight in half precision.
    """

    row_names: Sequence[str] = ()

    @classmethod
    def adopt(cls, wrapper: Any) -> None:
        """Turn PEFT's holder into this class, in place."""
        wrapper.__class__ = cls
        wrapper.modules_to_save._apply(lambda t: t.float() if t.dtype in HALF else t)

    def _forward_wrapped(self, *args: Any, **kwargs: Any) -> Any:
        if self.row_names:
            x, *rest = args
            return by_row(
                self.row_names, len(x), lambda name, rows: self._run(name, x[rows], *rest, **kwargs)
            )
        return self._run(next(iter(self.active_adapters), ""), *args, **kwargs)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name not in self.modules_to_save:
            return self.original_module(*args, **kwargs)
        own = next((p.dtype for p in self.original_module.parameters()), None)
        if own not in HALF:
            return self.modules_to_save[name](*args, **kwargs)
        args, kwargs = _cast((args, kwargs), torch.float32)
        return _cast(self.modules_to_save[name](*args, **kwargs), own)

    def adapter_state_dict(self, adapter_name: str, state_dict: Any) -> dict[str, Tensor]:
        if adapter_name not in self.modules_to_save:
            return {}
        # PEFT has dropped each key that ends in another adapter's name.
        own = self.modules_to_save[adapter_name].state_dict()
        place = f"modules_to_save.{adapter_name}"
        return {key: state_dict.get(f"{place}.{key}", tensor) for key, tensor in own.items()}

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        return {}  # PEFT would look each key up before the file has been checked

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.original_module._apply(fn, recurse)
        self.modules_to_save._apply(at_least_float32(fn), recurse)
        return self


def freeze(module: nn.Module, names: Iterable[str], frozen: bool = True) -> None:
    """Turn a module's own parameters into buffers, which PEFT cannot turn on again, or back."""
    for name in list(names):
        tensor = getattr(module, name)
        if isinstance(tensor, nn.Parameter) == frozen:
            delattr(module, name)
            setattr(module, name, (nn.Buffer if frozen else nn.Parameter)(tensor.detach()))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)
