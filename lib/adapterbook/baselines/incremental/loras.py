r"""One LoRA for each task: :math:`W = W_0 + \sum_k w_k B_k A_k`.

O-LoRA, InfLoRA, MoE-LoRA, and SD-LoRA's ablation with one direction all have this form.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import (
    Data,
    Images,
    Incremental,
    Stack,
    Subspace,
    gather,
    second_moments,
)
from adapterbook.baselines.o_lora import overlap
from adapterbook.methods.base import lora_down
from adapterbook.methods.options import Count, NonNegative, Share
from adapterbook.methods.sd_lora import norm


class Bank(nn.Module):
    """One layer's LoRAs."""

    def __init__(self, like: Tensor, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = Stack(like, rank, width), Stack(like, width, rank)

    def open(self, down: Tensor | None = None) -> None:
        """Add a LoRA that starts at zero, with this ``A`` or a random one."""
        _, width, rank = self.up.open.shape
        self.down.push((lora_down(rank, torch.empty(0, width)) if down is None else down)[None])
        self.up.push(torch.zeros(1, width, rank))

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``A`` and ``B`` of the weighted sum, so that any number cost two products."""
        up = self.up.all() * weights[:, None, None]
        return self.down.all().flatten(0, 1), up.transpose(0, 1).flatten(1)


def _low_rank(down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.linear(x, down), up)


@dataclass(eq=False)
class Additive(Incremental):
    """Every weight :math:`w_k` is 1, and only the newest LoRA trains."""

    r: Count = 10
    roles: ClassVar[tuple[str, ...]] = ("query", "value")

    def build(self) -> None:
        self.banks: Any = self.make_banks()
        self.unmerged: dict[str, Tensor] = {}

    def make_banks(self) -> Any:
        """Return an empty bank for each site."""
        sites, width = self.backbone.sites(*self.roles), self.backbone.width
        return nn.ModuleDict({site: Bank(self.like, width, self.r) for site in sites})

    def open_task(self) -> None:
        for bank in self.banks.values():
            bank.open()

    def factors(self, site: str) -> tuple[Tensor, Tensor]:
        """Return ``A`` and ``B`` of the whole update at a site."""
        return self.banks[site].factors(self.like.new_ones(self.task + 1))

    def change(self, site: str) -> Callable[[Tensor], Tensor]:
        """Return what is added to a site's output."""
        return partial(_low_rank, *self.factors(site))

    def features(self, images: Images) -> Tensor:
        changes = {site: self.change(site) for site in self.banks if site not in self.unmerged}
        return self.backbone(images.inputs, changes)

    @torch.no_grad()
    def merge_adapter(self) -> None:
        """Fold the update that prediction uses into the backbone."""
        self.eval()
        for site in self.banks:
            weight, (down, up) = self.backbone.projection(site).weight, self.factors(site)
            self.unmerged[site], weight.data = weight.data, (weight + up @ down).to(weight)

    def unmerge_adapter(self) -> None:
        """Put the backbone's own weights back."""
        while self.unmerged:
            site, weight = self.unmerged.popitem()
            self.backbone.projection(site).weight.data = weight


@dataclass(eq=False)
class OLora(Additive):
    """O-LoRA (Wang et al., 2023): the new ``A`` pays for its overlap with the old ones.

    Args:
        penalty: The weight of the overlap. At 0, old terms are just frozen and added.
    """

    penalty: NonNegative = 0.5

    def overlap(self) -> Tensor:
        """Sum the absolute entries of :math:`A_k A_t^T`, over layers and old tasks."""
        downs = (bank.down for bank in self.banks.values())
        return torch.stack([overlap(down.closed, down.open) for down in downs]).sum()

    def loss(self, images: Images) -> Tensor:
        return super().loss(images) + self.penalty * self.overlap()


@dataclass(eq=False)
class InfLora(Additive):
    """InfLoRA (Liang and Li, 2024): ``A`` is computed, to read only what no old task has used.

    Args:
        share: How much of the first task's inputs is protected. It climbs towards 1.
    """

    share: Share = 0.98
    roles: ClassVar[tuple[str, ...]] = ("key", "value")

    def build(self) -> None:
        super().build()
        keys = self.backbone.sites("key")
        for key, value in zip(keys, self.backbone.sites("value"), strict=True):
            self.banks[value].down = self.banks[key].down
        self.used: Any = nn.ModuleDict({k: Subspace(self.like, self.backbone.width) for k in keys})

    def open_task(self) -> None:
        blank = torch.zeros(1, self.r, self.backbone.width)
        for site, bank in self.banks.items():
            bank.up.push(blank.mT.contiguous())
            if site in self.used:
                bank.down.push(blank, trains=False)

    def _inputs(self, data: Data) -> Iterable[tuple[str, Tensor]]:
        layers = [self.backbone.projection(site) for site in self.used]
        moments = second_moments(layers, lambda: gather(data, self.features))
        return zip(self.used, moments, strict=True)

    def begin_task(self, data: Data) -> None:
        for site, moment in self._inputs(data):
            rows = self.used[site].outside(moment)[0].T[: self.r]  # fewer, if few are free
            self.banks[site].down.open[0, : len(rows)] = rows.to(self.like) / 3**0.5

    def end_task(self, data: Data) -> None:
        for site, moment in self._inputs(data):
            self.used[site].grow(moment, self.share + (1 - self.share) * self.task / self.planned)

    def statistics(self) -> Iterable[Tensor]:
        return self.used.buffers()


@dataclass(eq=False)
class MoELora(Additive):
    r"""Each token mixes the tasks' outputs :math:`e_k = B_k A_k x` (after Liu et al., 2024).

    The gates are a softmax over :math:`u_k \cdot e_k`, with a null expert whose output is zero.

    Args:
        penalty: The weight of the L1 norm of all :math:`u_k`.
    """

    penalty: NonNegative = 1e-5

    def build(self) -> None:
        super().build()
        blank = {site: self.like.new_zeros(0, self.backbone.width) for site in self.banks}
        self.u = nn.ParameterDict(blank)
        self.softmax = nn.Softmax(dim=-1)

    def open_task(self) -> None:
        super().open_task()
        for site, u in self.u.items():
            self.u[site] = nn.Parameter(F.pad(u.detach(), (0, 0, 0, 1)))

    def gates(self, site: str, hidden: Tensor) -> Tensor:
        """Return the gates, the null expert's first, given each :math:`A_k x`."""
        reach = torch.einsum("kor,ko->kr", self.banks[site].up.all(), self.u[site])
        return self.softmax(F.pad((hidden * reach).sum(dim=-1), (1, 0)))

    def change(self, site: str) -> Callable[[Tensor], Tensor]:
        down, up = self.factors(site)

        def mix(x: Tensor) -> Tensor:
            hidden = F.linear(x, down).unflatten(-1, (-1, self.r))  # (..., tasks, r)
            return F.linear((hidden * self.gates(site, hidden)[..., 1:, None]).flatten(-2), up)

        return mix

    def loss(self, images: Images) -> Tensor:
        return super().loss(images) + self.penalty * sum(u.abs().sum() for u in self.u.values())


@dataclass(eq=False)
class OneDirection(Additive):
    r""":math:`W = W_0 + \alpha B A`, which each later task normalises and resets as SD-LoRA does.

    Args:
        frozen: Whether later tasks train the magnitude alone.
    """

    frozen: bool = True

    def open_task(self) -> None:
        self.alpha = nn.Parameter(self.like.new_ones(1))
        for bank in self.banks.values():
            if not self.task:
                bank.open()
            elif (size := norm(bank.down.open.data[0], bank.up.open.data[0], "factors")) > 0:
                bank.up.open.data /= size
        self.banks.requires_grad_(not (self.task and self.frozen))

    def factors(self, site: str) -> tuple[Tensor, Tensor]:
        return self.banks[site].factors(self.alpha)
