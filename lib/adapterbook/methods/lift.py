r"""LIFT: train the principal weights (Liu et al., ICML 2025, arXiv 2506.00772).

The principal weights of :math:`W` are the :math:`k = R(m + n)` positions at which its best
rank-:math:`r` approximation is largest in magnitude. Only those entries of :math:`W` train, and
they are chosen afresh at intervals.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from adapterbook.methods.base import Method, Step, Update, distributed, generator, matrix, precise
from adapterbook.methods.bridge import AdapterConfig, register
from adapterbook.methods.options import Count, Index
from adapterbook.methods.sparse import SparseLinear, overwrite, positions_in
from adapterbook.methods.svd import randomised_svd


@dataclass
class LiftConfig(AdapterConfig):
    """LIFT. Train it at ``betas=(0.9, 0.95)``, under :class:`Callback` or :func:`attach`.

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


class LiftUpdate(Update):
    """New values for some entries of a weight: those in training, and those left from before."""

    resizable = ("past_indices", "past_values")
    indices: Tensor
    past_indices: Tensor
    past_values: Tensor

    def __init__(self, config: LiftConfig, base: nn.Module, name: str) -> None:
        super().__init__(config, base, name)
        weight = matrix(base).detach()
        k = min((config.r or 1) * sum(weight.shape), weight.numel())
        self.register_buffer("indices", torch.arange(k, dtype=torch.int32, device=weight.device))
        self.values = nn.Parameter(precise(weight.flatten()[:k]).clone())
        self.register_buffer("past_indices", self.indices.new_empty(0))
        self.register_buffer("past_values", precise(weight.new_empty(0)))
        self.chosen = False
        #: Whether the backward pass should also sum the dense gradient, and that sum.
        self.wants_dense, self.dense_grad = False, torch.empty(0)

    def loaded(self) -> None:
        self.chosen = True

    def entries(self) -> list[tuple[Tensor, Tensor]]:
        """Return every changed entry, as pairs of positions and values."""
        return [(self.past_indices, self.past_values), (self.indices, self.values.detach())]

    def forward(self, base: Any, x: Tensor) -> Tensor:
        if self.wants_dense and self.values.grad is None:
            self.dense_grad = torch.empty(0)  # it may hold a step that a gradient scaler skipped
        keep = self._keep_dense if self.wants_dense else None
        y = SparseLinear.apply(
            x.flatten(0, -2), self.values, matrix(base), base.bias, self.entries(), keep
        )
        return y.unflatten(0, x.shape[:-1])

    def merged(self, base: Any) -> tuple[Tensor, Tensor | None]:
        return overwrite(matrix(base), self.entries(), self.values.dtype), base.bias

    def move_to(self, indices: Tensor, weight: Tensor, moments: dict[str, Any]) -> None:
        """Train ``indices`` from now on, given the current ``weight``.

        Entries that stay keep their moments, and new ones start from zero. Those that leave keep
        their trained value.
        """
        flat = weight.flatten()
        place, stays = positions_in(self.indices, indices)
        for moment in moments.values():
            if isinstance(moment, Tensor) and moment.shape == indices.shape:
                moment.copy_(torch.where(stays, moment[place], 0))
        if self.chosen:
            trained = torch.cat([self.past_indices, self.indices])
            self.past_indices = trained[~positions_in(indices, trained)[1]].sort().values
            self.past_values = flat[self.past_indices]
        self.indices, self.chosen = indices, True
        self.values.copy_(flat[indices])

    def _keep_dense(self, grad: Tensor) -> None:
        self.dense_grad = self.dense_grad + grad if self.dense_grad.numel() else precise(grad)


class Lift(Method):
    """Selects each layer's entries, and selects them again between steps."""

    title = "LIFT"
    update_type = LiftUpdate
    default_targets = ("attention", "mlp")
    needs_its_base = True  # its values replace the base's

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
        if shared:
            dist.broadcast(indices, src=0)
        update.move_to(indices, weight, step.optimizer.state.get(update.values, {}) if step else {})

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

    def begin_step(self, step: Step) -> None:
        criterion = self.config.criterion if self.config.refresh_every else None
        for update in self.updates.values():
            update.wants_dense = criterion == "movement" or (
                criterion == "gradient" and self._refreshes_after(step)
            )

    def before_update(self, step: Step) -> None:
        beta2 = max(group.get("betas", (0, 0))[1] for group in step.optimizer.param_groups)
        if step.done == 0 and beta2 > 0.99 and self.config.refresh_every:
            warnings.warn(
                f"With beta2={beta2}, entries that join LIFT's mask take steps several times the "
                "learning rate. Use betas=(0.9, 0.95), or adam_beta2=0.95 in Trainer.",
                stacklevel=2,
            )
        moving = self.config.criterion == "movement"
        self._before = {n: u.values.detach().clone() for n, u in self.updates.items() if moving}

    def after_update(self, step: Step) -> None:
        refresh = self._refreshes_after(step)
        for name, update in self.updates.items():
            if update.dense_grad.numel():
                self._score_gradient(name, step)
            if refresh:
                self.select(name, step)
            if self.config.criterion == "gradient":
                step.memory.pop(name, None)

    @torch.no_grad()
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
