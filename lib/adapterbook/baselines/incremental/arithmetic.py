"""Task arithmetic with LoRA (Chitale et al., 2023), as SD-LoRA's authors ran it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import Data, Images, descend, gather
from adapterbook.baselines.incremental.loras import Additive
from adapterbook.methods.options import Count, Index, Positive


@dataclass(eq=False)
class TaskArithmetic(Additive):
    r"""Predict with :math:`W_0 + \lambda \sum_j \tau_j`, tuned on a few stored images.

    That last tuning is of a copy of the head and one more LoRA, which training never sees.

    Args:
        sequential: False is v1: each LoRA trains from :math:`W_0`, and is its task's vector. True
            is v2: it trains on top of the earlier ones, and the vector is the sum so far.
        scale: :math:`\lambda`. By default, one over the number of tasks so far.
        same_start: Whether every task's ``A`` starts where the first did.
        memory: Images kept from each task. With none, nothing is tuned.
        memory_epochs: Passes over them.
        memory_lr: Adam's rate in those passes.
        memory_batch: Images in one of their steps.
    """

    sequential: bool = False
    scale: Positive | None = None
    same_start: bool = False
    memory: Index = 20
    memory_epochs: Count = 10
    memory_lr: Positive = 1e-3
    memory_batch: Count = 16

    def build(self) -> None:
        super().build()
        self.start: Tensor = nn.Buffer(self.like.clone())
        self.kept_pixels: Tensor = nn.Buffer(self.like.clone())
        self.kept_labels: Tensor = nn.Buffer(self.like.long())
        #: Whether prediction uses what the memory has tuned.
        self.repaired = self.memory > 0

    def open_task(self) -> None:
        for at, bank in enumerate(self.banks.values()):
            bank.open(self.start[at] if len(self.start) else None)
        if self.same_start and not self.task:
            self.start = torch.cat([bank.down.open.detach() for bank in self.banks.values()])
        if self.memory:
            self.repairs: Any = self.make_banks()
            for bank in self.repairs.values():
                bank.open()
            self.repairs.requires_grad_(False)
            self.repaired_head = self.head.plain()

    def weights(self) -> Tensor:
        """Return each LoRA's weight, in training or in prediction."""
        later = torch.arange(self.task, -1, -1).to(self.like)  # tasks that came after each
        if self.training:
            return torch.ones_like(later) if self.sequential else (later == 0).to(later)
        uses = later + 1 if self.sequential else torch.ones_like(later)
        return uses * (self.scale or 1 / len(later))

    def factors(self, site: str) -> tuple[Tensor, Tensor]:
        down, up = self.banks[site].factors(self.weights())
        if self.training or not self.repaired:
            return down, up
        more_down, more_up = self.repairs[site].factors(self.like.new_ones(1))
        return torch.cat([down, more_down]), torch.cat([up, more_up], dim=1)

    def scores(self, images: Images) -> Tensor:
        return (self.repaired_head if self.repaired else self.head)(self.features(images))

    def end_task(self, data: Data) -> None:
        if not self.memory:
            return
        self._remember(data)
        self.repaired_head = self.head.plain()

        def loss(picked: Tensor) -> Tensor:
            images = Images(self.kept_pixels[picked])
            return F.cross_entropy(self.scores(images), self.kept_labels[picked])

        weights = [*self.repairs.parameters(), *self.repaired_head.parameters()]
        optimizer = torch.optim.Adam(weights, self.memory_lr)
        rows = len(self.kept_labels)
        descend(optimizer, loss, rows=rows, batch_size=self.memory_batch, epochs=self.memory_epochs)

    def _remember(self, data: Data) -> None:
        """Keep one image of each class, then a second of each, until the task's share is full."""
        _, labels = gather(data, lambda images: images.labels)
        turn = (F.one_hot(labels).cumsum(dim=0)).gather(1, labels[:, None])[:, 0]
        wanted = torch.zeros_like(labels, dtype=torch.bool)
        wanted[turn.argsort(stable=True)[: self.memory]] = True
        for images in data():
            here, wanted = wanted[: len(images.labels)], wanted[len(images.labels) :]
            self.kept_pixels = torch.cat([self.kept_pixels, images.pixels[here]])
            self.kept_labels = torch.cat([self.kept_labels, images.labels[here]])

    def statistics(self) -> Iterable[Tensor]:
        return [self.kept_pixels]
