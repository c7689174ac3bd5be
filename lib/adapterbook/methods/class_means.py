r"""The mathematics of a head that is set from class means, and so needs no old data.

The rows are :math:`\Sigma^{-1} \mu_c`, for one covariance within all classes, at equal lengths
under that covariance. So the class whose mean is nearest by the whitened cosine wins.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from adapterbook.methods.base import of_rank

#: The ridge of the map that follows the features' drift, as a share of their mean variance.
_RIDGE = 3.0
#: The covariance is shrunk by this much at one example for each feature, and less with more.
_SHRINKAGE = 0.2
#: A sample holds at most this many examples of a class, and this many bytes in all.
PER_CLASS = 128
_BYTES = 2**30


def drift(before: Tensor, after: Tensor) -> Tensor:
    """Fit the change of some features as an affine function of them, and return its slope."""
    x, width = (before - before.mean(0)).double(), before.shape[1]
    ridge = (_RIDGE * x.square().sum() / width + 1e-12) * torch.eye(width)
    return torch.linalg.solve(x.T @ x + ridge, x.T @ (after - before).double()).float()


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
        counts = F.pad(self.counts, (before, after))
        means = F.pad(self.means, (0, 0, before, after))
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
        """Follow a change of the model, from other examples' features before and after it."""
        slope, identity = drift(before, after), torch.eye(before.shape[1])
        means = self.means + (after - before).mean(0) + (self.means - before.mean(0)) @ slope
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


class Sample:
    """The first examples of each class that it is offered, from which a head is set.

    It is never saved.

    Args:
        classes: The classes that it wants.
    """

    def __init__(self, classes: range = range(0)) -> None:
        self.classes, self.batches = classes, list[dict[str, Any]]()
        self.counts: Counter[int] = Counter()
        self.room = PER_CLASS
        #: The classes whose data it has been through, and of which it takes no more.
        self.sealed: set[int] = set()
        #: Whether it takes the batches of all ranks, so that they can run it together under FSDP.
        self.pooled = False
        #: Whether it has been offered labels of any kind.
        self.labelled = False
        #: The head's statistics when the sample was begun, and the examples' features then.
        self.earlier: Moments | None = None
        self.at_first = torch.empty(0)
        #: Their features at the end of the task before.
        self.at_closing = torch.empty(0)

    @torch.compiler.disable
    def offer(self, batch: Mapping[str, Any]) -> None:
        """Keep those rows of a model's inputs whose classes have room."""
        if not self.pooled or batch.get("labels") is None or self._is_full():
            return self._offer(batch)
        for rank in range(dist.get_world_size()):
            tensors = ((name, v) for name, v in batch.items() if isinstance(v, Tensor))
            self._offer({**batch, **{name: of_rank(v.detach(), rank) for name, v in tensors}})

    def _is_full(self) -> bool:
        return all(c in self.sealed or self.counts[c] >= self.room for c in self.classes)

    def _offer(self, batch: Mapping[str, Any]) -> None:
        if (labels := batch.get("labels")) is None:
            return
        self.labelled = True
        if not self.classes or labels.is_floating_point() or labels.numel() != len(labels):
            return
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        by_row = {name for name, tensor in tensors.items() if tensor.shape[:1] == labels.shape[:1]}
        size = sum(batch[name].nbytes for name in by_row) // len(labels)
        self.room = max(1, min(self.room, _BYTES // (size * len(self.classes))))
        rows = []
        for row, label in enumerate(labels.flatten().tolist()):
            if (
                label in self.classes
                and label not in self.sealed
                and self.counts[label] < self.room
            ):
                self.counts[label] += 1
                rows.append(row)
        if rows:
            rest = {k: v for k, v in batch.items() if k not in (*by_row, "num_items_in_batch")}
            self.batches.append(rest | {name: batch[name].detach()[rows].cpu() for name in by_row})

    def fill(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Go through a task's data, until every class is full."""
        with torch.random.fork_rng([]):  # so that training draws what it would have drawn
            for batch in batches if self.classes else ():
                self.offer(batch)
                if self._is_full():
                    break

    def labels(self) -> Tensor:
        """Return its examples' classes."""
        return torch.cat([batch["labels"].flatten() for batch in self.batches])

    def __deepcopy__(self, _: Any) -> Self:
        twin = type(self)()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a pickled model holds nobody's examples
