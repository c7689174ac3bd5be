r"""Noise that keeps a task's prompts from being read out of its means.

The first block's mean is a sum of the known features of the prompts' tokens, so a sparse solver
finds those tokens. One of :math:`M` tokens moves the mean by about :math:`r / M`, where :math:`r`
is the tokens' spread. Each coordinate gets noise of that size, which hides a token and fades as the
data grows. Later blocks, whose features depend on context, get half. A repeated prompt counts once.
"""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from adapterbook.methods.base import distributed
from adapterbook.methods.targets import block_of

#: Distinct prompts are counted in a table of this many slots. Past that, the noise stays as it is.
_SLOTS = 4096
_LENGTHS = 2**20


def _digest(tensor: Tensor) -> int:
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1


def mark_prompts(tokens: Tensor, mask: Tensor | None) -> list[int]:
    """Return a number for each prompt that tells it from others, and ends in its length."""
    rows = list(tokens.cpu())
    if mask is not None:
        rows = [row[: len(own)][own] for row, own in zip(rows, mask.cpu(), strict=True)]
    return [_digest(row) // _LENGTHS * _LENGTHS + min(len(row), _LENGTHS - 1) for row in rows]


def uncover(secret: dict[str, Any], routers: list[Any], task: int) -> None:
    """Give a task its exact statistics back, or start ``secret`` anew if it is not theirs."""
    shown = routers[0].means[task]
    if secret and torch.equal(secret["shown"].to(shown), shown):
        for router, (mean, variance) in zip(routers, secret["exact"], strict=True):
            router.means[task], router.variances[task] = mean, variance
    else:  # what is there already, perhaps from a file, keeps the noise that it has
        secret["table"] = torch.zeros(_SLOTS, dtype=torch.long)
        secret["spreads"] = torch.zeros(len(routers))
        secret["count"] = int(routers[0].counts[task])
        secret["noise"] = [router.noise[task].clone() for router in routers]


def cover(secret: dict[str, Any], routers: list[Any], task: int, marks: Any, size: float) -> None:
    """Add noise to a task's means, and keep the exact ones in ``secret``.

    The noise is seeded by all the prompts, so a run repeats, and only who has them can remove it.
    """
    marks, like = torch.tensor(marks, dtype=torch.long), routers[0].means
    table = secret["table"].cpu().scatter_reduce(0, marks // _LENGTHS % _SLOTS, marks, "amax")
    spreads = torch.stack([router.spread.to(like) for router in routers])
    spreads = torch.maximum(spreads, secret["spreads"].to(like))
    if distributed():
        dist.all_reduce(table := table.to(like.device), dist.ReduceOp.MAX)
        dist.all_reduce(spreads, dist.ReduceOp.MAX)
    tokens, stream = int((table % _LENGTHS).sum()), torch.Generator().manual_seed(_digest(table))
    older = secret["count"] / max(1, int(routers[0].counts[task]))
    exact = [(router.means[task].clone(), router.variances[task].clone()) for router in routers]
    first = block_of(routers[0].name)
    sizes = like.new_tensor([size if block_of(r.name) == first else size / 2 for r in routers])
    scales = sizes * spreads * ((1 - older) / tokens if tokens else 0)
    for router, scale, before in zip(routers, scales, secret["noise"], strict=True):
        mean, variance = router.means[task], router.variances[task]
        noise = torch.randn(len(mean), generator=stream).to(mean) * scale.to(mean)
        mean += noise
        router.noise[task] = noise.square().sum() + older**2 * before.to(mean)
        if len(variance):  # those of a few prompts would show how these differ
            variance.copy_(variance.where(scale**2 < 0.01 * variance.mean(), variance.mean()))
    secret.update(table=table, spreads=spreads, exact=exact, shown=routers[0].means[task].clone())
