"""AdaMSS's segmentation: which rows of a weight lie near the same subspace?

Every function takes ``left``, the ``(rows, R)`` top left singular vectors of the weight.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor


def laplacian(left: Tensor, power: int = 4) -> Tensor:
    r"""Return :math:`I - D^{-1/2} F D^{-1/2}`, where :math:`F_{ij} = |\cos(U_i, U_j)|^p`."""
    unit = F.normalize(left, dim=1)
    affinity = (unit @ unit.T).abs_().pow_(power)
    scale = affinity.sum(1).clamp_min(1e-12).rsqrt()  # a zero row has no neighbours
    normalised = affinity.mul_(-scale[:, None]).mul_(scale)
    normalised.diagonal().add_(1)
    return normalised


def count_subspaces(eigenvalues: Tensor, threshold: float = 0.01) -> int:
    """Count the Laplacian's near-zero eigenvalues, softly below ``threshold``."""
    nonzero = torch.log2(1 + (eigenvalues / threshold) ** 2).clamp(max=1)
    return len(eigenvalues) - round(float(nonzero.sum()))


def kmeans(points: Tensor, clusters: int, seed: int) -> Tensor:
    """Label each row with its cluster. Labels run from 0 without gaps."""
    from sklearn.cluster import KMeans  # slow to import, and needless for a saved adapter

    with warnings.catch_warnings(action="ignore"):  # equal rows just give fewer clusters
        labels = KMeans(clusters, n_init=4, random_state=seed).fit_predict(points.cpu().numpy())
    return torch.as_tensor(labels).unique(return_inverse=True)[1].to(points.device)


def normalised_cut(eigenvectors: Tensor, clusters: int, seed: int) -> Tensor:
    """Cluster rows by the Laplacian's lowest eigenvectors."""
    return kmeans(F.normalize(eigenvectors[:, :clusters], dim=1), clusters, seed)
