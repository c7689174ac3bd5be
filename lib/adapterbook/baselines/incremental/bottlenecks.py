"""APER, RanPAC and EASE: adapters that are frozen once trained, under heads that take no steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import (
    CosineHead,
    Data,
    Images,
    Incremental,
    cosines,
    gather,
    prototypes,
)
from adapterbook.methods.options import Count, NonNegative, Positive


class Bottleneck(nn.Module):
    """A narrow layer beside a block's MLP, which starts at zero."""

    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(outer, inner), nn.Linear(inner, outer)
        for weight in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(weight)

    def forward(self, h: Tensor) -> Tensor:
        return 0.1 * self.up(F.dropout(self.down(h).relu(), 0.1, self.training))


@dataclass(eq=False)
class Adapted(Incremental):
    """Trains a bottleneck in every block on the first task, under a cosine head.

    Args:
        width: That of a bottleneck.
        scale: Where the head's factor on its cosines starts, in each task. It trains, but a short
            task leaves it near this value, and near 1 no adapter can bring the loss close to zero.
        from_means: Start the head's rows at the task's class means. Random rows pull the features
            about until they have turned, and a short task does not undo that.
    """

    width: Count = 64
    scale: Positive = 1.0
    from_means: bool = False
    linear: ClassVar[bool] = False

    @property
    def trains(self) -> bool:
        return not self.task

    def make_head(self, first: nn.Linear) -> nn.Module:
        return CosineHead(first, self.scale)

    def build(self) -> None:
        self.adapters: Any = nn.ModuleList()

    def open_task(self) -> None:
        if self.trains:
            sites, outer = self.backbone.sites("mlp"), self.backbone.width
            adapter = nn.ModuleDict({site: Bottleneck(outer, self.width) for site in sites})
            self.adapters.requires_grad_(False).append(adapter.to(self.like))

    def begin_task(self, data: Data) -> None:
        if self.from_means and self.trains:
            means = prototypes(*gather(data, self.features), *self.edges[-2:].tolist())
            self.head.weight.copy_(means)

    def features(self, images: Images) -> Tensor:
        return self.backbone(images.inputs, self.adapters[-1])

    def view(self, index: int, images: Images) -> Tensor:
        """Return the features under an adapter whose training is over."""
        return images.once(f"adapter {index}", partial(self.backbone, changes=self.adapters[index]))


@dataclass(eq=False)
class Aper(Adapted):
    """APER, once ADAM (Zhou et al., 2024): class means of frozen and adapted features, joined."""

    def build(self) -> None:
        super().build()
        self.means: Tensor = nn.Buffer(self.like.new_zeros(0, 2 * self.backbone.features))

    def joined(self, images: Images) -> Tensor:
        """Return both features, side by side."""
        return torch.cat([images.once("frozen", self.backbone), self.view(0, images)], dim=1)

    def end_task(self, data: Data) -> None:
        new = prototypes(*gather(data, self.joined), *self.edges[-2:].tolist())
        self.means = torch.cat([self.means, new])

    def scores(self, images: Images) -> Tensor:
        return cosines(self.joined(images), self.means)

    def statistics(self) -> Iterable[Tensor]:
        return [self.means]


def choose_ridge(hidden: Tensor, targets: Tensor) -> float:
    """Return the power of ten with the least squared error on the last fifth of the rows."""
    cut = max(len(hidden) * 4 // 5, 1)
    left, values, right = torch.linalg.svd(hidden[:cut], full_matrices=False)
    held, aims = hidden[cut:] @ right.T, left.T @ targets[:cut]

    def error(ridge: float) -> float:
        return float((held * (values / (values**2 + ridge)) @ aims - targets[cut:]).square().sum())

    return min((10.0**power for power in range(-8, 9)), key=error)


@dataclass(eq=False)
class RanPac(Adapted):
    """RanPAC (McDonnell et al., 2023): ridge regression on a wide random layer over the features.

    Args:
        hidden: That layer's width.
        ridge: The regression's penalty. By default each task chooses it, on its own images.
    """

    hidden: Count = 10_000
    ridge: Positive | None = None

    def build(self) -> None:
        super().build()
        random = torch.randn(self.backbone.features, self.hidden)
        self.random: Tensor = nn.Buffer(random.to(self.like))
        self.gram: Tensor = nn.Buffer(self.like.new_zeros(self.hidden, self.hidden))
        self.sums: Tensor = nn.Buffer(self.like.new_zeros(self.hidden, 0))
        self.solution: Tensor = nn.Buffer(self.sums.clone())

    def widened(self, images: Images) -> Tensor:
        """Return the random layer's output."""
        return (self.view(0, images) @ self.random).relu()

    def end_task(self, data: Data) -> None:
        found, labels = gather(data, self.widened)
        first, stop = self.edges[-2:].tolist()
        hidden = found.cpu().double()
        targets = F.one_hot(labels.cpu() - first, stop - first).double()
        self.gram += (hidden.T @ hidden).to(self.gram)
        self.sums = torch.cat([self.sums, (hidden.T @ targets).to(self.sums)], dim=1)
        system = self.gram.to("cpu", torch.float64, copy=True)
        # A penalty below the rounding error of the stored matrix would leave it indefinite.
        rounding = 2 * self.hidden**0.5 * torch.finfo(self.gram.dtype).eps * float(system.max())
        system.diagonal().add_(max(self.ridge or choose_ridge(hidden, targets), rounding))
        factor = torch.linalg.cholesky(system)
        self.solution = torch.cholesky_solve(self.sums.cpu().double(), factor).to(self.sums)

    def scores(self, images: Images) -> Tensor:
        return self.widened(images) @ self.solution

    def statistics(self) -> Iterable[Tensor]:
        return [self.gram, self.sums]


@dataclass(eq=False)
class Ease(Adapted):
    """EASE (Zhou et al., 2024): an adapter for each task, and class means under every adapter.

    Args:
        others: The weight that the adapters of other tasks share, beside 1 for a class's own.
    """

    others: NonNegative = 0.1

    @property
    def trains(self) -> bool:
        return True

    def build(self) -> None:
        super().build()
        #: Shape ``(adapters, classes, features)``.
        self.means: Tensor = nn.Buffer(self.like.new_zeros(0, 0, self.backbone.features))

    def end_task(self, data: Data) -> None:
        edges, count = self.edges.tolist(), self.task + 1
        means = F.pad(self.means, (0, 0, 0, edges[-1] - edges[-2], 0, 1))
        for j in range(count):
            means[j, edges[-2] :] = prototypes(*gather(data, partial(self.view, j)), *edges[-2:])
        # Task i's images were gone before a later adapter j was made. Its classes borrow from
        # those that have true means under both, by how alike they are under adapter i.
        for j in range(count):
            known = slice(edges[j], None)
            for i in range(j):
                old = slice(edges[i], edges[i + 1])
                alike = cosines(means[i, old], means[i, known]).softmax(dim=1)
                means[j, old] = alike @ means[j, known]
        self.means = means

    def scores(self, images: Images) -> Tensor:
        views = torch.stack([self.view(j, images) for j in range(self.task + 1)])
        classes = torch.arange(self.means.shape[1], device=views.device)
        own = F.one_hot(self.task_of(classes)).T.to(views)  # (adapters, classes)
        weights = own + (1 - own) * self.others / max(self.task, 1)
        return (cosines(views, self.means) * weights[:, None]).sum(dim=0)

    def statistics(self) -> Iterable[Tensor]:
        return [self.means]
