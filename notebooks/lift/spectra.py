"""What singular values and vectors say about an update."""

import torch
from torch import Tensor


def effective_rank(update: Tensor) -> int:
    """Count the singular values that stand clear of float32's rounding, as LIFT's authors do."""
    values = torch.linalg.svdvals(update.float())
    return int((values > 10 * max(update.shape) * values[0] * torch.finfo().eps).sum())


def eigenspace_overlap(before: Tensor, after: Tensor, rank: int = 128) -> float:
    """Return how much two weights' top right singular vectors share, from 0 to 1."""
    first, second = (torch.linalg.svd(w, full_matrices=False).Vh[:rank] for w in (before, after))
    return (first @ second.T).square().sum().item() / len(first)
