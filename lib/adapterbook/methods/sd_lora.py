r"""SD-LoRA: keep directions, relearn magnitudes (Wu et al., ICLR 2025, arXiv 2501.13198).

In task :math:`t`, :math:`W = W_0 + \sum_{k<t} \alpha_k B_k A_k / \nu_k + \alpha_t B_t A_t`.
The old factors are frozen. The new ones train, and so do all the magnitudes :math:`\alpha`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import Method, Update, add_low_rank, lora_down, matrix, precise
from adapterbook.methods.bridge import AdapterConfig, register
from adapterbook.methods.options import Count, Number, Share
from adapterbook.methods.weights import is_quantised


@dataclass
class SDLoraConfig(AdapterConfig):
    """SD-LoRA. A fresh model is in its first task; :func:`next_task` opens each later one.

    Args:
        r: The rank of a task's direction.
        target_modules: By default query and value.
        rank_schedule: Ranks by task, of which the last repeats, in place of ``r``. ``"reduced"``
            is SD-LoRA-RR: ``r``, then 0.8 ``r`` from the fifth task and 0.6 ``r`` from the ninth.
        alpha_init: The value at which magnitudes start.
        reset_alpha: Whether old magnitudes start again from ``alpha_init`` in each task.
        share_alpha: Whether all layers share one vector of magnitudes.
        normalise: What divides a closed direction: the product of its ``"factors"``' norms, as in
            the authors' code, the norm of their ``"product"``, as in the paper, or ``"none"``.
        normalise_current: Divide the open direction too, as in the paper. It then cannot start at
            zero, so each task begins with a random update.
        distill: SD-LoRA-KD: when a task ends, fold its direction into the old ones if they fit it.
        distill_threshold: The largest relative residual that counts as a fit.
        distill_fit: Fit the whole ``"update"``, which keeps the function, or, as the paper has it,
            the unit ``"direction"``.
        mask_old_classes: Whether the training loss leaves out the classes of earlier tasks. Their
            rows of the head stay frozen either way.
        head: Predict among the classes of several tasks by their ``"means"``, or by rows that
            start at ``"random"`` and train, as the authors do.
    """

    r: Count = 10
    rank_schedule: list[Count] | Literal["reduced"] | None = None
    alpha_init: Number = 1.0
    reset_alpha: bool = True
    share_alpha: bool = True
    normalise: Literal["factors", "product", "none"] = "factors"
    normalise_current: bool = False
    distill: bool = False
    distill_threshold: Share = 9e-4
    distill_fit: Literal["update", "direction"] = "update"
    mask_old_classes: bool = True
    head: Literal["means", "random"] = "means"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalise_current and self.normalise == "none":
            raise InputError("normalise_current needs normalise='factors' or 'product'.")
        if self.alpha_init == 0:
            raise InputError("At alpha_init=0 nothing has a gradient. Use a value such as 1.")

    def rank(self, task: int) -> int:
        """Return the rank of a task, counting tasks from 0."""
        if self.rank_schedule == "reduced":
            return max(1, round(self.r * (1.0, 0.8, 0.6)[min(task // 4, 2)]))
        ranks = self.rank_schedule or [self.r]
        return ranks[min(task, len(ranks) - 1)]


def norm(down: Tensor, up: Tensor, kind: str) -> Tensor:
    r"""Return :math:`\nu` for the direction ``up @ down``, without forming that product."""
    if kind == "product":
        return ((up.T @ up) * (down @ down.T)).sum().sqrt()
    return up.norm() * down.norm() if kind == "factors" else up.new_ones(())


class SDLoraUpdate(Update):
    """One layer's directions, the closed ones stacked so that any number cost two products."""

    resizable = ("A", "B", "old_A", "old_B", "norms", "ranks", "alpha", "residuals")
    A: Tensor
    B: Tensor
    alpha: Tensor  # only the first layer has it, if it is shared
    old_A: Tensor  # (R, in)
    old_B: Tensor  # (out, R)
    norms: Tensor  # of each closed direction
    ranks: Tensor  # of each direction, the open one last
    #: If set, what multiplies each direction in place of its magnitude and norm.
    imposed: Tensor | None = None

    def __init__(self, config: SDLoraConfig, base: nn.Module, name: str) -> None:
        super().__init__(config, base, name)
        like = precise(matrix(base).new_empty(0))
        rows, columns = matrix(base).shape
        self.register_buffer("old_A", like.new_zeros(0, columns))
        self.register_buffer("old_B", like.new_zeros(rows, 0))
        self.register_buffer("norms", like.new_zeros(0))
        self.register_buffer("ranks", like.new_zeros(0, dtype=torch.long))
        self.open(config, config.rank(0))

    def open(self, config: SDLoraConfig, rank: int) -> None:
        """Start a new direction."""
        self.renew("A", lora_down(rank, self.old_A))
        up = lora_down(rank, self.old_B.T).T
        self.renew("B", up.contiguous() if config.normalise_current else up.new_zeros(up.shape))
        self.ranks = F.pad(self.ranks, (0, 1), value=rank)

    def close(self, config: SDLoraConfig) -> None:
        """Freeze the open direction."""
        size = norm(self.A, self.B, config.normalise)
        self.norms = torch.cat([self.norms, torch.where(size > 0, size, 1)[None]])
        self.old_A, self.old_B = torch.cat([self.old_A, self.A]), torch.cat([self.old_B, self.B], 1)

    def directions(self) -> tuple[Tensor, Tensor, Tensor]:
        r"""Return the stacked ``A`` and ``B``, and :math:`1 / \nu` for each direction."""
        config = self.method.config
        current = norm(self.A, self.B, config.normalise if config.normalise_current else "none")
        if config.normalise_current and current == 0:
            raise InputError(
                f"{self.name}: a zero direction cannot be normalised. Start B at random."
            )
        down, up = torch.cat([self.old_A, self.A]), torch.cat([self.old_B, self.B], dim=1)
        return down, up, 1 / torch.cat([self.norms, current[None]])

    def factors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        down, up, scales = self.directions()
        holder = self.method.holder(self)  # another layer, which may be offloaded
        with align_module_device(holder) if holder.alpha.is_meta else nullcontext():
            alpha = holder.alpha.to(scales.device)
        scales = alpha * scales if self.imposed is None else self.imposed.to(scales)
        return down, up * scales.repeat_interleave(self.ranks, output_size=len(down)), None

    def forward(self, base: Any, x: Tensor) -> Tensor:
        down, up, _ = self.factors()
        plain = base.weight.dtype == up.dtype and not is_quantised(base)
        if plain and self.dense_is_cheaper(x, len(down)):
            return F.linear(x, torch.addmm(matrix(base), up, down), base.bias)
        return add_low_rank(base(x), F.linear(x.to(down.dtype), down), up)

    def skipped(self, base: nn.Module, x: Tensor) -> Tensor:
        (down, up, _), old = self.factors(), len(self.old_A)
        return add_low_rank(base(x), F.linear(x.to(down.dtype), down[:old]), up[:, :old])

    def dense_is_cheaper(self, x: Tensor, rank: int) -> bool:
        """Whether building the whole weight takes fewer operations than two thin products."""
        device = x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return False  # rounding the summed weight would lose small updates
        rows, columns = len(self.B), x.shape[-1]
        tokens = x.numel() // columns
        stacked, dense = tokens * rank * (rows + columns), rank * rows * columns
        if torch.is_grad_enabled():
            stacked, dense = 3 * stacked, 3 * dense + tokens * rows * columns
        return dense < stacked

    def gram(self) -> Tensor:
        """Return the inner products between all directions, in float64."""
        down, up, scales = (tensor.double() for tensor in map(Tensor.cpu, self.directions()))
        member = F.one_hot(torch.repeat_interleave(self.ranks.cpu())) * scales  # (R, directions)
        return member.T @ ((up.T @ up) * (down @ down.T)) @ member


class SDLora(Method):
    """Holds the magnitudes, and moves from one task to the next."""

    title = "SD-LoRA"
    update_type = SDLoraUpdate
    continual = gateable = True

    def __init__(self, config: SDLoraConfig, model: nn.Module, bases: dict[str, nn.Module]) -> None:
        super().__init__(config, model, bases)
        self.holders = [self.first] if config.share_alpha else list(self.updates.values())
        for holder in self.holders:
            holder.renew("alpha", holder.norms.new_full((1,), config.alpha_init))
        # For each closed task, the share of its direction that distillation did not fit.
        self.first.register_buffer("residuals", self.first.norms.new_zeros(0))

    @property
    def needs_train_mode(self) -> bool:
        return self.head.output is not None

    def holder(self, update: SDLoraUpdate) -> SDLoraUpdate:
        """Return the update that holds a layer's magnitudes."""
        return self.first if self.config.share_alpha else update

    @torch.no_grad()
    def fit(self) -> tuple[Tensor, float]:
        """Fit the open term by the closed directions, over the layers that share magnitudes.

        Returns:
            The coefficients, one row for each vector of magnitudes, and the relative residual.
        """
        grams = torch.stack([update.gram() for update in self.updates.values()])
        grams = grams.sum(0, keepdim=True) if self.config.share_alpha else grams
        alpha = torch.stack([holder.alpha[-1].cpu() for holder in self.holders]).double()
        old, cross, own = grams[:, :-1, :-1], grams[:, :-1, -1], grams[:, -1, -1]
        fitted = (torch.linalg.pinv(old, hermitian=True) @ cross[..., None])[..., 0]
        whole, explained = (alpha**2 * own).sum(), (alpha**2 * (cross * fitted).sum(1)).sum()
        residual = float((1 - explained / whole).clamp(0, 1).sqrt()) if whole > 0 else 0.0
        if self.config.distill_fit == "direction":  # norm 1 in the average layer
            alpha = torch.where(own > 0, (own * len(grams) / len(self.updates)).rsqrt(), 0)
        return alpha[:, None] * fitted, residual

    @torch.no_grad()
    def next_task(self, rank: int | None) -> Tensor:
        """Return what multiplied each closed direction in each layer, before this rescaled it."""
        config, first = self.config, self.first
        fits = config.distill and len(first.norms) > 0
        coefficients, residual = self.fit() if fits else (torch.empty(0), 1.0)
        folded = fits and residual <= config.distill_threshold
        first.residuals = F.pad(first.residuals, (0, 1), value=residual)
        for row, holder in enumerate(self.holders if folded else ()):
            holder.alpha[:-1] += coefficients[row].to(holder.alpha)
        closing = []
        for update in self.updates.values():
            scales = self.holder(update).alpha.cpu() * update.directions()[2].cpu()
            closing.append(scales[:-1] if folded else scales)
            if folded:
                update.ranks = update.ranks[:-1]
            else:
                update.close(config)
            update.open(config, rank or config.rank(len(first.residuals)))
        for holder in self.holders:
            alpha = F.pad(holder.alpha[: -1 if folded else None], (0, 1), value=config.alpha_init)
            holder.renew("alpha", alpha.fill_(config.alpha_init) if config.reset_alpha else alpha)
        return torch.stack(closing)

    def has_trained(self) -> bool:
        if self.config.normalise_current:  # B starts at random
            return any(holder.alpha[-1] != self.config.alpha_init for holder in self.holders)
        return super().has_trained()

    @contextmanager
    def as_closed(self, closing: Tensor) -> Iterator[None]:
        try:
            for update, scales in zip(self.updates.values(), closing, strict=True):
                update.imposed = F.pad(scales, (0, 1))
            yield
        finally:
            for update in self.updates.values():
                update.imposed = None

    def stats(self) -> dict[str, float]:
        alphas = torch.stack([holder.alpha.detach().cpu() for holder in self.holders]).mean(0)
        stats = {f"alpha_{k}": alpha for k, alpha in enumerate(alphas.tolist(), start=1)}
        if self.config.distill and (residuals := self.first.residuals.tolist()):
            stats |= {"residual": residuals[-1], "folded": len(residuals) + 1 - len(alphas)}
        return stats


register("SD_LORA", SDLoraConfig, SDLora)
