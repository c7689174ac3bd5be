"""Truncated singular value decompositions that leave the global random stream alone."""

import torch
from torch import Tensor


def randomised_svd(weight: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Approximate the top ``rank`` terms ``(U, S, Vh)``, oversampling twofold."""
    devices = [weight.device] if weight.is_cuda else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        left, values, right = torch.svd_lowrank(weight, q=min(2 * rank, *weight.shape), niter=8)
    return left[:, :rank], values[:rank], right[:, :rank].T


def truncated_svd(weight: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top ``rank`` terms: exact up to the width of ViT-Large, and randomised above."""
    if min(weight.shape) > 1025:
        return randomised_svd(weight, rank, seed)
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank], values[:rank], right[:rank]
