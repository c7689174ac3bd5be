"""A memory of the directions that past tasks have used, for InfLoRA and PGP."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from adapterbook.methods.base import precise


def second_moments(
    layers: Sequence[nn.Module], run: Callable[[], object], *, outputs: bool = False
) -> list[Tensor]:
    """Return, for each layer, the mean of :math:`x x^T` over the tokens that ``run`` sends it."""
    sums: dict[int, Tensor] = {}
    counts = [0] * len(layers)

    def add(at: int, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        x = precise((output if outputs else inputs[0]).detach().flatten(0, -2))
        with torch.autocast(x.device.type, enabled=False):
            sums[at] = (x.T @ x).cpu().double() + sums.get(at, 0)
        counts[at] += len(x)

    with ExitStack() as hooks:
        for at, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(add, at)))
        run()
    return [sums[at] / count for at, count in enumerate(counts)]


class Subspace(nn.Module):
    """An orthonormal basis :math:`M` of shape ``(d, m)``, which starts empty."""

    def __init__(self, like: Tensor, width: int) -> None:
        super().__init__()
        self.basis: Tensor = nn.Buffer(like.new_zeros(width, 0))

    def inside(self, rows: Tensor) -> Tensor:
        """Project rows onto the subspace."""
        return rows @ self.basis @ self.basis.T

    def outside(self, moment: Tensor) -> tuple[Tensor, Tensor]:
        """Return the left singular vectors and the singular values of :math:`(I - M M^T) C`.

        Working in a basis of the complement keeps even the weakest vectors orthogonal to M.
        """
        basis = self.basis.cpu().double()
        free = torch.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :]
        vectors, values, _ = torch.linalg.svd(free.T @ moment, full_matrices=False)
        return free @ vectors, values

    def grow(self, moment: Tensor, share: float) -> None:
        r"""Add the fewest vectors with which M holds this share of :math:`\|C\|^2`."""
        vectors, values = self.outside(moment)
        left_out = values.square().flip(0).cumsum(0).flip(0)  # before each vector is added
        count = int((left_out > (1 - share) * moment.square().sum()).sum())
        self.basis = torch.cat([self.basis, vectors[:, :count].to(self.basis)], dim=1)
