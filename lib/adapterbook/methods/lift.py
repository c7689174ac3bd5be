r"""LIFT: train the principal weights (Liu et al., ICML 2025, arXiv 2506.00772).

The principal weights of :math:`W` are the :math:`k = R(m + n)` positions at which its best
rank-:math:`r` approximation is largest in magnitude. Only those entries of :math:`W` train, and
they are chosen afresh at intervals.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from adapterbook.methods.base import (
    Method,
    Step,
    distributed,
    generator,
    matrix,
    precise,
    randomised_svd,
    take_from_first_rank,
)
from adapterbook.methods.bridge import AdapterConfig, register
from adapterbook.methods.options import Count, Index
from adapterbook.methods.sparse import (
    Copyable,
    Entries,
    SparseLinear,
    among,
    dense_linear,
    kind_of,
    moments_of,
    overwrite,
    second_moment,
    shorten_step,
)
from adapterbook.methods.weights import is_quantised


@dataclass
class LiftConfig(AdapterConfig):
    """LIFT. Train it under :class:`Callback` or :func:`attach`.

    Args:
        r: The budget: each matrix trains as many entries as a LoRA of this rank has. By default,
            the rank that comes to 5% of the targets' entries.
        target_modules: By default all projections of every block. ``"mlp"`` gives LIFT_MLP.
        filter_rank: The rank of the approximation that picks the entries; by default ``r``.
        refresh_every: Optimiser steps between selections, or ``None`` for a fixed mask.
            ``"auto"`` is 400, or a fifth of a shorter run.
        criterion: What to select. The rivals of ``"principal"`` are the ``"smallest"`` entries of
            the approximation, and the largest by ``"magnitude"``, ``"gradient"`` or ``"movement"``,
            or ``"random"`` ones. Gradient and movement start at random and keep dense gradients.
        svd: How to approximate. ``"gram"`` and ``"full"`` are exact; ``"randomised"`` is not.
        seed: Seeds random masks and the randomised SVD.
    """

    r: Count | None = None
    filter_rank: Count | None = None
    refresh_every: Count | Literal["auto"] | None = "auto"
    criterion: Literal["principal", "smallest", "magnitude", "gradient", "movement", "random"] = (
        "principal"
    )
    svd: Literal["gram", "full", "randomised"] = "gram"
    seed: Index = 0


def low_rank(weight: Tensor, rank: int, svd: str = "gram", seed: int = 0) -> Tensor:
    """Return the best approximation of ``weight`` that has the given rank."""
    if rank >= min(weight.shape):
        return weight
    if weight.shape[0] < weight.shape[1]:
        return low_rank(weight.T, rank, svd, seed).T
    if svd == "gram":
        right = torch.linalg.eigh(weight.T @ weight).eigenvectors[:, -rank:].T
    elif svd == "full":
        right = torch.linalg.svd(weight, full_matrices=False).Vh[:rank]
    else:
        right = randomised_svd(weight, rank, seed)[2]
    return (weight @ right.T) @ right


def largest(scores: Tensor, k: int) -> Tensor:
    """Return the sorted row-major positions of the ``k`` largest scores."""
    return scores.flatten().topk(k, sorted=False).indices.int().sort().values


class LiftUpdate(Copyable):
    """New values for some entries of a weight: those in training, and those left from before.

    An entry keeps its slot in ``values`` for as long as it trains, so whatever is kept beside that
    parameter, such as moments or a running average, stays in line with it.
    """

    resizable = ("past_indices", "past_values")

    def __init__(self, config: LiftConfig, base: nn.Module, name: str) -> None:
        super().__init__(config, base, name)
        weight = matrix(base).detach()
        k = min((config.r or 1) * sum(weight.shape), weight.numel())
        self.register_buffer("indices", torch.arange(k, dtype=torch.int32, device=weight.device))
        self.values = nn.Parameter(precise(weight.flatten()[:k]).clone())
        self.past_indices = self.indices.new_empty(0)
        self.past_values = precise(weight.new_empty(0))
        self.chosen = False
        #: The indices that were last sorted, their version, and their order if they need one.
        self._sorted: tuple[Tensor | None, int, Tensor | None] = None, 0, None
        #: Whether the backward pass should also sum the dense gradient, and that sum.
        self.wants_dense, self.dense_grad = False, torch.empty(0)

    def loaded(self) -> None:
        self.chosen = True

    def entries(self) -> Entries:
        """Return every changed entry, as pairs of positions and values."""
        self.catch_up()
        return [(self.past_indices, self.past_values), (self.indices, self.values.detach())]

    def forward(self, base: Any, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not self.wants_dense:
            self.catch_up()
            entries = [(self.past_indices, self.past_values), (self.indices, self.values)]
            y = checkpoint(dense_linear, x, base, entries, use_reentrant=False)
            return y.to(x.dtype) if is_quantised(base) else y
        if self.wants_dense and self.values.grad is None:
            self.dense_grad = torch.empty(0)  # it may hold a step that a gradient scaler skipped
        keep = self._keep_dense if self.wants_dense else None
        y = SparseLinear.apply(
            x.flatten(0, -2), self.values, base, base.bias, self.entries(), self._order(), keep
        ).unflatten(0, x.shape[:-1])
        return y.to(x.dtype) if is_quantised(base) else y  # as bitsandbytes' own layers answer

    def merged(self, base: Any) -> tuple[Tensor, Tensor | None]:
        return overwrite(matrix(base), self.entries(), self.values.dtype), base.bias

    def seat(self, wanted: Tensor, weight: Tensor) -> Tensor:
        """Put a new mask in the order of the slots, given the current ``weight``.

        New entries take the slots of those that leave, paired in order of value, so that an
        average of ``values`` over the change is disturbed as little as it can be.
        """
        if not self.chosen:
            return wanted
        flat = weight.flatten()
        free = (~among(self.indices, wanted, len(flat))).nonzero()[:, 0]
        free = free[flat[self.indices[free]].argsort(stable=True)]
        new = wanted[~among(wanted, self.indices, len(flat))]
        return self.indices.index_put((free,), new[flat[new].argsort(stable=True)])

    def move_to(self, indices: Tensor, weight: Tensor, *changed: Tensor) -> None:
        """Train ``indices`` from now on, and keep ``weight`` wherever it has been changed."""
        flat = weight.flatten()
        if self.chosen:
            trained = torch.cat([self.past_indices, self.indices, *changed])
            self.past_indices = trained[~among(trained, indices, len(flat))].unique()
            self.past_values = flat[self.past_indices]
        self.indices, self.chosen = indices, True
        self.values.copy_(flat[indices])

    def mix(self, source: Self, share: float) -> None:
        indices, past = (each.to(self.indices) for each in (source.indices, source.past_indices))
        if torch.equal(indices, self.indices) and torch.equal(past, self.past_indices):
            self.values.lerp_(source.values.to(self.values), share)
            self.past_values = self.past_values.lerp(source.past_values.to(self.values), share)
        else:
            base = self.method.bases[self.name]
            own = self.merged(base)[0]
            self.chosen = True
            self.move_to(indices.clone(), own.lerp_(source.merged(base)[0].to(own), share), past)

    def _order(self) -> Tensor | None:
        """Return what sorts the indices, which only a backward pass on a CPU needs."""
        indices, (last, version, order) = self.indices, self._sorted
        if not (indices.is_cpu and torch.is_grad_enabled()):
            return None
        if last is not indices or version != indices._version:  # DDP writes into buffers
            order = None if (indices.diff() > 0).all() else indices.argsort().int()
            self._sorted = indices, indices._version, order
        return order

    def _keep_dense(self, grad: Tensor) -> None:
        self.dense_grad = self.dense_grad + grad if self.dense_grad.numel() else precise(grad)


class Lift(Method):
    """Selects each layer's entries, and selects them again between steps."""

    title = "LIFT"
    update_type = LiftUpdate
    default_targets = ("attention", "mlp")
    needs_its_base = True  # its values replace the base's
    #: Whether a refresh puts the slots back in the order of the weight. That fixes the rounding of
    #: a gradient's norm, as a recorded run needs, and suits neither averages nor 8-bit moments.
    sorts_slots = False

    def __init__(self, config: LiftConfig, model: nn.Module, bases: dict[str, nn.Module]) -> None:
        if config.r is None:
            shapes = [matrix(base).shape for base in bases.values()]
            config.r = max(1, round(0.05 * sum(map(math.prod, shapes)) / sum(map(sum, shapes))))
        super().__init__(config, model, bases)

    @property
    def needs_hooks(self) -> bool:
        return self.config.refresh_every is not None or not self.first.chosen

    def initialise(self) -> None:
        for name in (name for name, update in self.updates.items() if not update.chosen):
            self.select(name)
            self.updates[name].watch()

    def agree(self) -> None:
        take_from_first_rank(self.updates.values())

    def check_optimizer(self, optimizer: Any) -> None:
        if self.config.refresh_every is not None:
            kind_of(optimizer)

    @torch.no_grad()
    def select(self, name: str, step: Step | None = None) -> None:
        """Choose the entries of one layer, at the start or after ``step``."""
        update = self.updates[name]
        weight = update.merged(self.bases[name])[0]
        if not weight.isfinite().all():
            return  # the run has diverged, which its loss shows better than a failed SVD would
        shared = step is not None and distributed()  # ranks may break ties differently
        if shared and dist.get_rank() > 0:
            indices = torch.empty_like(update.indices)
        else:
            indices = largest(self._scores(name, weight, step), len(update.indices))
            indices = update.seat(indices, weight)
        if shared:
            dist.broadcast(indices, src=0)
        joined = indices != update.indices
        update.move_to(indices, weight)
        if step is not None:
            self._restart(name, joined, step)
        update.share_mask()

    def _restart(self, name: str, joined: Tensor, step: Step) -> None:
        """Start the moments again in the slots that new entries have ``joined``."""
        update, memory = self.updates[name], step.memory
        found = moments_of(step.optimizer, update.values)
        for moment, zero in found:
            moment.masked_fill_(joined.to(moment.device), zero)  # paged state is on the host
        missed = torch.zeros_like(update.values)
        if f"{name}/late" in memory:
            missed[memory[f"{name}/late"]] = memory[f"{name}/missed"]
        missed[joined] = 1
        if self.sorts_slots:
            update.indices, order = update.indices.sort()
            for tensor in (update.values, missed, *(moment for moment, _ in found)):
                tensor.copy_(tensor[order])
        if second_moment(step.optimizer, update.values):
            late = (missed > 1e-3).nonzero()[:, 0]
            memory[f"{name}/late"], memory[f"{name}/missed"] = late.int(), missed[late]

    def _scores(self, name: str, weight: Tensor, step: Step | None) -> Tensor:
        config = self.config
        if config.criterion in ("principal", "smallest"):
            with torch.autocast(weight.device.type, enabled=False):
                filtered = low_rank(weight, config.filter_rank or config.r, config.svd, config.seed)
            return filtered.abs() if config.criterion == "principal" else -filtered.abs()
        if config.criterion == "magnitude":
            return weight.abs()
        if step is not None and name in step.memory:
            return step.memory[name].to(weight.device)
        stream = generator(config.seed, name, step.done + 1 if step else 0)
        return torch.rand(weight.shape, generator=stream).to(weight.device)

    def on_any_step(self) -> None:
        for update in self.updates.values():
            update.trains, update.seen = True, None

    def begin_step(self, step: Step) -> None:
        criterion = self.config.criterion if self.config.refresh_every else None
        for update in self.updates.values():
            update.start_training()
            update.wants_dense = criterion == "movement" or (
                criterion == "gradient" and self._refreshes_after(step)
            )

    def before_update(self, step: Step) -> None:
        self._before, self._late, memory = {}, {}, step.memory
        for name, update in self.updates.items():
            update.complete_copies()
            values = update.values.detach()
            if self.config.criterion == "movement":
                self._before[name] = values.clone()
            if (late := f"{name}/late") in memory:
                missed = f"{name}/missed"  # a checkpoint may have been read onto another device
                memory[late] = memory[late].to(values.device)
                memory[missed] = memory[missed].to(values)
                self._late[name] = memory[late], values[memory[late]], memory[missed]

    @torch.no_grad()
    def after_update(self, step: Step) -> None:
        refresh = self._refreshes_after(step)
        for name, update in self.updates.items():
            if step.done == 0 and self.config.refresh_every:
                moments_of(step.optimizer, update.values)  # a subclass may keep more
            if name in self._late and update.values.grad is not None:
                shorten_step(step.optimizer, update.values, *self._late[name])
            if update.dense_grad.numel():
                self._score_gradient(name, step)
            if refresh:
                self.select(name, step)
            if self.config.criterion == "gradient":
                step.memory.pop(name, None)
        self._before, self._late = {}, {}

    def _score_gradient(self, name: str, step: Step) -> None:
        """Fold this step's dense gradient into the gradient or movement score."""
        update = self.updates[name]
        grad, update.dense_grad = update.dense_grad, torch.empty(0)
        if distributed():
            dist.all_reduce(grad)
        # The optimiser's own gradient shows what loss scaling, averaging and clipping have done.
        raw = grad.flatten()[update.indices].norm()
        grad *= torch.where(raw > 0, update.values.grad.norm() / raw, 0)
        if self.config.criterion == "gradient":
            step.memory[name] = grad.abs()
        else:
            weight = update.merged(self.bases[name])[0]
            moved = -overwrite(weight, [(update.indices, self._before[name])], grad.dtype) * grad
            step.memory[name] = (
                moved + step.memory[name].to(moved) if name in step.memory else moved
            )

    def _refreshes_after(self, step: Step) -> bool:
        """Whether the next step's number, counting from 1, is a multiple of the interval."""
        every = self.config.refresh_every
        if every == "auto":
            every = min(400, step.total // 5 + 1)
        return every is not None and (step.done + 2) % every == 0 and step.done + 2 <= step.total

    def stats(self) -> dict[str, float]:
        changed = sum(len(u.indices) + len(u.past_indices) for u in self.updates.values())
        return {"changed_entries": changed}


register("LIFT", LiftConfig, Lift)
