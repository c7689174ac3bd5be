"""The classifiers that the baselines share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.methods.heads import GrowingLinear


def cosines(features: Tensor, rows: Tensor) -> Tensor:
    """Return the cosine of each feature with each row, shape ``(..., features, rows)``."""
    return F.normalize(features, dim=-1) @ F.normalize(rows, dim=-1).mT


def prototypes(features: Tensor, labels: Tensor, first: int, stop: int) -> Tensor:
    """Return the mean feature of each class from ``first`` up to ``stop``."""
    member = F.one_hot(labels - first, stop - first).T.to(features)
    return (member / member.sum(dim=1, keepdim=True).clamp(min=1)) @ features


class MaskedHead(GrowingLinear):
    """A linear head whose loss covers the newest classes alone."""

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the current task's classes."""
        logits = F.linear(features, self.open_weight, self.open_bias)
        return F.cross_entropy(logits, labels - len(self.closed_weight))

    @torch.no_grad()
    def plain(self) -> nn.Linear:
        """Return a frozen copy with all its rows in one place."""
        assert self.bias is not None
        copy = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        copy.weight, copy.bias = nn.Parameter(self.weight, False), nn.Parameter(self.bias, False)
        return copy

    @torch.no_grad()
    def overwrite(self, head: nn.Linear) -> None:
        """Take the values of a copy that :meth:`plain` made."""
        closed = len(self.closed_weight)
        for name, value in head.named_parameters():
            getattr(self, f"closed_{name}").copy_(value[:closed])
            getattr(self, f"open_{name}").copy_(value[closed:])


class CosineHead(nn.Module):
    """Trains an adapter on one task, and is then thrown away."""

    def __init__(self, first: nn.Linear) -> None:
        super().__init__()
        self.weight, self.closed = first.weight, 0
        self.scale = nn.Parameter(first.weight.new_ones(()))

    def grow(self, classes: int) -> None:
        """Start afresh, on the classes of the next task."""
        self.closed += len(self.weight)
        rows = 0.02 * torch.randn(classes, self.weight.shape[1])
        self.weight = nn.Parameter(rows.to(self.weight))
        self.scale = nn.Parameter(torch.ones_like(self.scale))

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the current task's classes."""
        return F.cross_entropy(self.scale * cosines(features, self.weight), labels - self.closed)
