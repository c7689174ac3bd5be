r"""Re-parametrise an adapter so that it fuses well with another (Zhuang et al., 2025).

For any invertible :math:`P`, the pair :math:`(B_2 P, P^{-1} A_2)` is the same update. At equal
weights, fusion differs from the ensemble by :math:`-\frac14 (B_1 - B_2 P)(A_1 - P^{-1} A_2)`, and
we look for the :math:`P` that makes this gap smallest in the spectral norm.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from adapterbook.analysis import adapters as stock
from adapterbook.analysis.adapters import Factors
from adapterbook.analysis.merging import check_alike
from adapterbook.analysis.parts import copy_heads
from adapterbook.methods.options import Index, check

_LEARNING_RATE = 0.01


class Alignment(NamedTuple):
    """What :func:`~adapterbook.align` did to one module.

    Attributes:
        gap_before: The spectral norm of fusion minus ensemble, at equal weights.
        gap_after: The same with the aligned copy. It is never larger.
        size: The Frobenius norm of P, which starts as the identity.
    """

    gap_before: float
    gap_after: float
    size: float


@torch.inference_mode(False)
def align(
    model: nn.Module, adapter: str, to: str, *, name: str = "aligned", steps: int = 500
) -> dict[str, Alignment]:
    """Add a copy of an adapter that has the same update, but fuses better with another.

    The active adapter stays as it is. For HiRA and DoRA, the gaps are those of the product BA,
    before it meets the base weight.

    Args:
        model: A ``PeftModel`` with both adapters loaded. They need the same modules and ranks.
        adapter: The adapter to copy, with its heads.
        to: The adapter that the copy will be fused with.
        name: The copy's name.
        steps: Adam steps on each module's P, of which the best is kept.

    Returns:
        The gaps, by module name.
    """
    stock.check_new_adapter(model, name)
    check("steps", steps, Index)
    moving, fixed = stock.read_factors(model, adapter), stock.read_factors(model, to)
    check_alike({adapter: moving, to: fixed}, "Alignment")
    aligned, report = {}, {}
    for rank in {len(part.down) for part in moving.values()}:
        modules = [module for module, part in moving.items() if len(part.down) == rank]
        found = _search([(fixed[module], moving[module]) for module in modules], steps)
        for module, p, before, after in zip(modules, *found, strict=True):
            part = moving[module]
            aligned[module] = part._replace(down=torch.linalg.solve(p, part.down), up=part.up @ p)
            report[module] = Alignment(float(before), float(after), float(p.norm()))
    stock.write(model, name, aligned, copy_heads(model, adapter), [adapter])
    return {module: report[module] for module in moving}


@torch.enable_grad()
def _search(pairs: Sequence[tuple[Factors, Factors]], steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best P of each pair, and the gaps before and after. All pairs share one rank."""
    ups = torch.stack([_shrunk(one.up, two.up) for one, two in pairs])  # (pairs, 2r, 2r)
    downs = torch.stack([_shrunk(one.down.T, two.down.T).T for one, two in pairs])
    (b1, b2), (a1, a2) = ups.chunk(2, dim=2), downs.chunk(2, dim=1)

    def gap(p: Tensor) -> Tensor:
        return torch.linalg.matrix_norm((b1 - b2 @ p) @ (a1 - p.inverse() @ a2), ord=2) / 4

    best = torch.eye(b1.shape[2], dtype=b1.dtype).repeat(len(pairs), 1, 1)
    before = lowest = gap(best)
    p = best.clone().requires_grad_()
    optimizer = torch.optim.Adam([p], _LEARNING_RATE, eps=1e-16)  # gaps can be tiny
    for _ in range(steps + 1):
        gaps = gap(p)
        best = torch.where((gaps < lowest)[:, None, None], p.detach(), best)
        lowest = torch.minimum(lowest, gaps.detach())
        optimizer.zero_grad()
        gaps.sum().backward()
        optimizer.step()
    return best, before, lowest


def _shrunk(one: Tensor, two: Tensor) -> Tensor:
    """Write two tall factors in an orthonormal basis of their columns, which keeps all norms."""
    r = torch.linalg.qr(torch.cat([one, two], dim=1), mode="r").R
    return nn.functional.pad(r, (0, 0, 0, r.shape[1] - r.shape[0]))
