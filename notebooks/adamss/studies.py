"""Cut a layer's spectrum and its matrix Z down to what a record keeps for the figures."""

import torch
import torch.nn.functional as F
from torch import Tensor

_POINTS, _PIXELS = 24, 48


def spectrum(values: Tensor) -> dict[str, list[float]]:
    """Keep the ``eigenvalues`` at some ``places``, which are evenly spaced on a log scale."""
    places = torch.logspace(0, 1, _POINTS, base=len(values)).round().long().unique()
    kept = values[places - 1].clamp(min=0).tolist()
    return {"places": places.tolist(), "eigenvalues": [round(value, 4) for value in kept]}


def picture(squares: Tensor, groups: Tensor) -> list[list[int]]:
    """Return a thumbnail of Z, sorted by group, in thousandths."""
    order = groups.argsort(stable=True)
    pooled = F.adaptive_avg_pool2d(squares[order][:, order][None], min(_PIXELS, len(order)))
    return (1000 * pooled[0].sqrt()).round().int().tolist()
