r"""LoRA-LEGO: merge by clustering rank-one units (Zhao et al., ICLR 2025, arXiv 2409.16167).

Unit :math:`j` of an adapter is row :math:`j` of :math:`A` joined to column :math:`j` of :math:`B`.
The :math:`k` centroids of all units form :math:`A'` and :math:`B'`, and the update is
:math:`\sqrt{r / k} \, B' A'`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from adapterbook.analysis.adapters import Factors
from adapterbook.methods.subspaces import kmeans


def lego(parts: Sequence[Factors], clusters: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Return one module's merged factors, with a rank of at most ``clusters``."""
    units = torch.cat([torch.cat([part.down, part.up.T], dim=1) for part in parts])
    rank = len(units) / len(parts)
    clusters = clusters or round(2 * rank)
    if clusters < len(units):
        clusters = min(clusters, len(units.unique(dim=0)))
        labels = kmeans(units, clusters, seed)
        units = torch.stack([_centroid(units[labels == label]) for label in labels.unique()])
    d_in = parts[0].down.shape[1]
    return units[:, :d_in], math.sqrt(rank / len(units)) * units[:, d_in:].T


def _centroid(members: Tensor) -> Tensor:
    """Average the members, and undo the shrinking that averaging causes, in the max-norm."""
    mean = members.mean(dim=0)
    size = mean.abs().max()
    return mean * members.abs().amax(dim=1).mean() / size if size else mean
