r"""The mathematics of a head that is set from class means, and so needs no old data.

The rows are :math:`\Sigma^{-1} \mu_c`, for one covariance within all classes, at equal lengths
under that covariance. So the class whose mean is nearest by the whitened cosine wins.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

#: The ridge of the map that follows the features' drift, as a share of their mean variance.
_RIDGE = 3.0
#: The covariance is shrunk by this much at one example for each feature, and less with more.
_SHRINKAGE = 0.2


class Moments(NamedTuple):
    """What is kept of some examples' features."""

    counts: Tensor  # (classes,)
    means: Tensor  # (classes, width)
    scatter: Tensor  # (width, width), about each example's class mean

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        """Sum up ``(examples, width)`` features."""
        counts = labels.bincount(minlength=classes).to(features)
        sums = features.new_zeros(classes, features.shape[1]).index_add(0, labels, features)
        means = sums / counts.clamp(min=1)[:, None]
        gaps = features - means[labels]
        return cls(counts, means, gaps.T @ gaps)

    def padded(self, before: int, after: int) -> "Moments":
        """Add classes without examples."""
        counts, means = (
            F.pad(self.counts, (before, after)),
            F.pad(self.means, (0, 0, before, after)),
        )
        return Moments(counts, means, self.scatter)

    def only(self, kept: Tensor) -> "Moments":
        """Keep the first ``len(kept)`` classes, and of those empty the ones that are false."""
        counts, means = self.counts[: len(kept)] * kept, self.means[: len(kept)] * kept[:, None]
        return Moments(counts, means, self.scatter * counts.sum() / self.counts.sum())

    def joined(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of examples together."""
        counts = self.counts + other.counts
        share, gaps = (other.counts / counts.clamp(min=1))[:, None], other.means - self.means
        between = gaps.T @ (gaps * share * self.counts[:, None])
        return Moments(counts, self.means + share * gaps, self.scatter + other.scatter + between)

    def moved(self, before: Tensor, after: Tensor) -> "Moments":
        """Follow a change of the model, from other examples' features before and after it.

        The drift is fitted as an affine function of the features, by ridge regression.
        """
        drift, centre = after - before, before.mean(0)
        x, identity = (before - centre).double(), torch.eye(len(centre))
        ridge = _RIDGE * x.square().sum() / len(centre) + 1e-12
        slope = torch.linalg.solve(x.T @ x + ridge * identity, x.T @ drift.double()).float()
        means = self.means + drift.mean(0) + (self.means - centre) @ slope
        scatter = (identity + slope).T @ self.scatter @ (identity + slope)
        return Moments(self.counts, means * (self.counts > 0)[:, None], scatter)

    def rows(self, shrinkage: float | None = None) -> Tensor:
        """Return rows whose logits are about log-probabilities. An unseen class never wins."""
        seen = self.counts > 0
        means, width = self.means[seen].double(), len(self.scatter)
        freedom = float((self.counts.sum() - seen.sum()).clamp(min=1))
        covariance = self.scatter.double() / freedom
        # Where no class has two different examples, the distances between classes set the scale.
        variance = covariance.trace() / width + 1e-3 * means.var(0, correction=0).mean() + 1e-12
        shrinkage = shrinkage or _SHRINKAGE * (width / freedom) ** 1.5 + 1e-3
        rows = torch.linalg.solve(covariance + shrinkage * variance * torch.eye(width), means.T).T
        lengths = (rows * means).sum(1, keepdim=True).sqrt().clamp(min=1e-12)
        rows *= lengths.mean() / lengths
        return torch.zeros_like(self.means).index_put((seen,), (rows - rows.mean(0)).float())
