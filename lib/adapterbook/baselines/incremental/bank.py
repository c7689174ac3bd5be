r"""One LoRA for each task: :math:`W = W_0 + \sum_k w_k B_k A_k`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import Images, Incremental, Stack
from adapterbook.methods.base import lora_down
from adapterbook.methods.options import Count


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
        return self.backbone(images.pixels, changes)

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
