"""Train a few scattered entries of a weight, as LIFT does.

:class:`SparseLinear` has a gradient for those entries alone. Their values lie in the slots of one
flat parameter, and a new mask gives a slot to another entry. The optimiser's moments, and any copy
or average of that parameter, must then follow.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.decorators import mark_unbacked

from adapterbook.errors import InputError
from adapterbook.methods.base import Update
from adapterbook.methods.weights import is_quantised, matrix

#: Pairs of row-major positions and the values that stand there.
Entries = list[tuple[Tensor, Tensor]]

#: On a CPU, a sampled product beats a dense one below about this density.
_SAMPLED_BELOW = 0.12

#: The optimisers whose state for an entry starts at zero, and so can be started again.
_ADAMS = ("adam", "adamw", "nadam", "radam", "lamb", "ademamix")
_OTHERS = ("sgd", "momentum", "lars", "lion", "adamax", "adagrad", "adadelta")
_KNOWN = (*_ADAMS, "rmsprop", "adafactor", *_OTHERS)
#: The names of that state in torch, Transformers and bitsandbytes.
_MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "variance", "sum", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "state1", "state2"),
}
#: An 8-bit moment holds places in a table of values, which each block of entries scales.
_TABLES, _SCALES = {"state1": "qmap1", "state2": "qmap2"}, ("absmax1", "absmax2")

#: The live updates of each layer, oldest first.
_LIVE: defaultdict[str, WeakKeyDictionary[Any, None]] = defaultdict(WeakKeyDictionary)
_SERIALS = count(1)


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


def _precision(x: Tensor, base: Any) -> torch.dtype:
    """Return the precision in which a base layer would multiply."""
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if is_quantised(base):
        return getattr(base, "compute_dtype", None) or x.dtype
    return base.weight.dtype


def dense_linear(x: Tensor, base: Any, entries: Entries) -> Tensor:
    """Compute what :class:`SparseLinear` does, in operations that ``torch.compile`` can trace."""
    x, bias = x.to(_precision(x, base)), base.bias
    weight = overwrite(matrix(base), entries, x.dtype)
    return F.linear(x, weight, bias if bias is None else bias.to(x))


class SparseLinear(torch.autograd.Function):
    """``x @ W.T + bias`` for a matrix ``x``, where ``entries`` overwrite ``base`` to give ``W``.

    ``values`` are those of the last pair of ``entries``, whose positions ``order`` sorts. ``W`` is
    built again in the backward pass, so that only one layer's copy exists at a time, also of a
    quantised weight. ``keep``, if given, gets the dense gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor,
        base: Any,
        bias: Tensor | None,
        entries: Entries,
        order: Tensor | None,
        keep: Callable[[Tensor], None] | None,
    ) -> Tensor:
        x = x.to(_precision(x, base))
        ctx.save_for_backward(x, values, None if is_quantised(base) else matrix(base))
        ctx.base, ctx.entries, ctx.order, ctx.keep = base, entries, order, keep
        return dense_linear(x, base, entries)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight = ctx.saved_tensors
        needs_x, needs_values, _, needs_bias, *_ = ctx.needs_input_grad
        weight = matrix(ctx.base) if weight is None and needs_x else weight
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


def kind_of(optimizer: Any) -> str:
    """Return the algorithm of an optimiser, or refuse one whose state cannot be restarted."""
    classes = (parent.__name__.lower() for parent in type(optimizer).__mro__)
    for name in (getattr(optimizer, "optimizer_name", ""), *classes):  # the first is bitsandbytes'
        if name in _KNOWN:
            return name
    raise _refusal(optimizer, "its state")


def moments_of(optimizer: Any, parameter: Tensor) -> list[tuple[Tensor, int]]:
    """Return each tensor of state that has a number for each entry, and what it holds for zero."""
    state, found = optimizer.state.get(parameter, {}), []
    for name, moment in state.items():
        is_tensor = isinstance(moment, Tensor)
        if name not in _MOMENTS:
            single = moment.numel() == 1 if is_tensor else isinstance(moment, int | float)
            if not (single or name in (*_TABLES.values(), *_SCALES)):
                raise _refusal(optimizer, f"its {name!r}")
        elif moment is not None:
            plain = type(moment) is Tensor and moment.shape[-1:] == parameter.shape
            if plain and moment.is_floating_point():
                found.append((moment, 0))
            elif plain and _TABLES.get(name) in state:
                found.append((moment, int(state[_TABLES[name]].abs().argmin())))
            else:
                raise _refusal(optimizer, f"its {name!r}")
    return found


def _refusal(optimizer: Any, what: str) -> InputError:
    return InputError(
        f"LIFT cannot train under {type(optimizer).__name__}, since it cannot carry {what} over "
        "to a new mask. Use Adam, AdamW, Adafactor, Lion, RMSprop or SGD, from torch or "
        "bitsandbytes, or fix the mask with LiftConfig(refresh_every=None)."
    )


def second_moment(optimizer: Any, parameter: Tensor) -> tuple[float, float] | None:
    """Return the second moment's decay in the last step, and the weight of all steps in it.

    That is ``None`` if a second moment that starts late makes no step too long: if there is no
    such average, or at the betas of LIFT's paper, where steps peak at 1.1 times the rate.
    """
    if not (t := int(optimizer.state.get(parameter, {}).get("step", 0))):
        return None
    kind, group = kind_of(optimizer), _group_of(optimizer, parameter)
    if kind == "adafactor":
        return 1 - t ** group.get("decay_rate", group.get("beta2_decay", -0.8)), 1.0
    if kind == "rmsprop":
        decay = group["betas"][0] if "betas" in group else group["alpha"]
    elif kind in _ADAMS and (group["betas"][0] < 0.9 or group["betas"][1] > 0.95):
        decay = group["betas"][1]
    else:
        return None
    return float(decay), 1 - float(decay) ** t


def shorten_step(
    optimizer: Any, parameter: Tensor, late: Tensor, before: Tensor, missed: Tensor
) -> None:
    """Make the last step as long as if each second moment had been corrected for its own age.

    An optimiser counts steps for a whole tensor, so it takes the moment of an entry that joined
    late for smaller than it is: at Adam's default betas, such steps reach 6.6 times the rate.

    Args:
        optimizer: The optimiser that has just stepped.
        parameter: What it has moved.
        late: The entries that joined late.
        before: Their values before that step.
        missed: For each, the weight in its moment of the steps before it joined. It is brought up
            to date in place.
    """
    if (average := second_moment(optimizer, parameter)) is None:
        return
    (decay, whole), group = average, _group_of(optimizer, parameter)
    share = ((1 - missed.mul_(decay)) / whole).clamp_(max=1).sqrt_()
    if group.get("decoupled_weight_decay", kind_of(optimizer) != "rmsprop"):
        before = before * (1 - (group["lr"] or 0) * group.get("weight_decay", 0))
    parameter[late] = before.lerp(parameter[late], share)


def _group_of(optimizer: Any, parameter: Tensor) -> dict[str, Any]:
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


class Copyable(Update):
    """An update whose ``values`` mean nothing without its ``indices``.

    An EMA, ``AveragedModel`` and a reference model all do ``copy += share * (source - copy)`` to
    parameters, and know nothing of masks. So an update that does not train remembers its values. If
    they have moved straight towards those of another live update of the same layer, the distance
    gives ``share``, and the same is done to the whole weight.

    Its ``resizable`` tensors are saved, loaded and moved as buffers are, but are not listed among
    them, since ``AveragedModel`` copies buffers and needs them to keep their size.
    """

    values: Tensor
    indices: Tensor
    #: Whether an optimiser moves it.
    trains = False
    #: If not, its tensors as last seen, from the time that it has a twin.
    seen: dict[str, Tensor] | None = None
    #: The ``serial`` of the twin last copied into it, and of the one that it keeps following.
    copied = follows = 0
    #: Twins that were deleted since this update was used, and may have been copied into it.
    departed: tuple[Self, ...] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: Unlike an ``id``, this never passes to another update once this one is deleted.
        self.serial = next(_SERIALS)

    def mix(self, source: Self, share: float) -> None:
        """Move the adapted weight by ``share`` of the way to that of ``source``."""
        raise NotImplementedError

    def watch(self) -> None:
        """Take the present tensors to be sound, and notice any later change."""
        _LIVE[self.name][self] = None
        twins = self._twins()
        for twin in twins:
            if len(twins) > 1 and not twin.trains and (twin is self or twin.seen is None):
                names = ("indices", "values", *twin.resizable)
                twin.seen = {name: getattr(twin, name).detach().clone() for name in names}

    def start_training(self) -> None:
        """Leave the values to an optimiser from now on."""
        self.catch_up()
        self.trains, self.seen = True, None

    def catch_up(self) -> None:
        """Complete any copy into this update."""
        if self._changed():
            self.complete_copies()
        if self.departed:
            self.departed = ()

    @torch.compiler.disable
    def complete_copies(self) -> None:
        """Complete all copies between this update's twins, before their sources change."""
        changed = [twin for twin in self._twins() if twin._changed()]
        for twin in list(changed):
            with torch.inference_mode(False), torch.no_grad():
                twin._follow([each for each in self._twins() if each not in changed])
                twin.watch()
            changed.remove(twin)

    def share_mask(self) -> None:
        """Give a new mask to the running averages of this update, without changing their weights.

        An average over ``state_dict()`` needs their tensors to have the sizes of this one's.
        """
        for twin in self._twins():
            if twin.follows == self.serial and not twin.trains:
                twin.mix(self, 0.0)
                twin.watch()

    def _twins(self) -> list[Self]:
        live = (each for each in list(_LIVE[self.name]) if not each.values.is_meta)
        return [each for each in live if each.values.shape == self.values.shape]

    def _changed(self) -> bool:
        if (seen := self.seen) is None or self.values.is_meta:  # as when it is offloaded
            return False
        pairs = ((seen[name], getattr(self, name)) for name in ("values", "indices"))
        return not all(torch.equal(old.to(new), new) for old, new in pairs)

    def _follow(self, sources: list[Self]) -> None:
        assert self.seen is not None
        seen, self.seen = self.seen, None
        before = seen.pop("values").to(self.values)
        moved = self.values - before
        fits = [(float(moved.norm()), 0.0, self)]
        for source in (*sources, *self.departed):
            if (gap := source.values.to(before) - before).any():
                share = float((moved * gap).sum() / gap.square().sum())
                fits.append((float((moved - share * gap).norm()), share, source))
        miss, share, source = min(fits, key=lambda fit: fit[0])
        if miss <= 8 * torch.finfo(before.dtype).eps * (before.norm() + moved.norm()):  # rounding
            for name, tensor in seen.items():  # some averages write to these too
                setattr(self, name, tensor.to(getattr(self, name)))
            if source is not self:
                self.values.copy_(before)
                self.mix(source, share)
                once = abs(share - 1) < 1e-3 and self.copied != source.serial
                self.copied, self.follows = source.serial, 0 if once else source.serial

    def __setstate__(self, state: dict[str, Any]) -> None:
        anew = {"serial": next(_SERIALS), "trains": False, "copied": 0, "follows": 0}
        super().__setstate__(state | anew)
        _LIVE[self.name][self] = None
        if self.seen is None:  # or else it is a copy of a copy, with the same still to complete
            self.watch()

    def __del__(self) -> None:
        if "past_indices" in vars(self) and (self.trains or len(vars(self)["past_indices"])):
            self.method, self.seen, self.departed = None, None, ()  # so its base model can go
            for twin in self._twins():
                if twin.seen is not None:
                    earlier = twin.departed if twin._changed() else ()
                    twin.departed = (*earlier, self)

    def __setattr__(self, name: str, value: Any) -> None:
        # Transformers' loader makes a parameter of whatever is no buffer.
        if name in self.resizable:
            mark_unbacked(value := value.detach(), 0)  # so that a new size needs no compiling
        super().__setattr__(name, value)

    @contextmanager
    def _as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: vars(self).pop(name) for name in self.resizable})
        try:
            yield
        finally:
            for name in self.resizable:
                setattr(self, name, self._buffers.pop(name))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """List them all, for FSDP's checkpoints. A whole model's list does not come here."""
        with self._as_buffers() if self.method.fsdp_root else nullcontext():
            return iter(list(super().named_buffers(*args, **kwargs)))

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self._as_buffers():
            return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self.catch_up()
        with self._as_buffers():
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.complete_copies()
        with self._as_buffers():
            super()._load_from_state_dict(state, prefix, *args)
        if prefix + "indices" in state:
            self.watch()
