"""Linear heads that are fitted to features, and the sketch that lets one gain classes later."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from adapterbook.methods.class_means import Moments, drift

#: The penalties that a classifier tries, on features of unit variance, and that of tiny data.
_PENALTIES, _USUAL = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0), 10.0
#: The most directions that a sketch keeps of a class, and the most points drawn in its place.
_DIRECTIONS, _DRAWN = 16, 200


class Sketch(NamedTuple):
    """A Gaussian for each class's features, which stands in for rows that are gone.

    Each has its own mean and main directions, and all share the rest of the covariance. In
    regression there is one class, and its last feature is the target.
    """

    moments: Moments
    spreads: Tensor  # (classes, directions, width), each as long as the root of its scatter

    @classmethod
    def of(cls, x: Tensor, labels: Tensor, classes: int, earlier: "Sketch | None") -> Self:
        """Sum up some features, together with those of an earlier sketch."""
        new = Moments.of(x, labels, classes)
        if earlier is None:
            empty = Moments.of(x[:0], labels[:0], 0)
            earlier = cls(empty, x.new_zeros(0, _DIRECTIONS, x.shape[1]))
        added = classes - len(earlier.spreads)
        old, spreads = earlier.moments.padded(0, added), F.pad(earlier.spreads, (0,) * 5 + (added,))
        both = old.joined(new)
        for label in labels.unique().tolist():
            weight = (old.counts[label] * new.counts[label] / both.counts[label]).sqrt()
            between = weight * (new.means[label] - old.means[label])
            gaps = torch.cat([spreads[label], between[None], x[labels == label] - new.means[label]])
            _, lengths, directions = torch.linalg.svd(gaps, full_matrices=False)
            # Fewer than half as many directions as rows, which would otherwise lie among them.
            kept = min(_DIRECTIONS, len(lengths), int(both.counts[label] - 1) // 2)
            spreads[label, :kept] = lengths[:kept, None] * directions[:kept]
        return cls(both, spreads)

    def moved(self, before: Tensor, after: Tensor) -> "Sketch":
        """Follow a change of the model, from other rows' features before and after it."""
        spreads = self.spreads + self.spreads @ drift(before, after)
        return Sketch(self.moments.moved(before, after), spreads)

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return features, their labels, and how many rows each one stands for."""
        (counts, means, scatter), random = self.moments, torch.Generator().manual_seed(0)
        own, freedom = self.spreads.flatten(0, 1), (counts - 1).clamp(min=1)
        values, vectors = torch.linalg.eigh((scatter - own.T @ own) / freedom.sum())
        drawn = counts.clamp(max=_DRAWN).long()
        parts = [
            mean + torch.randn(count, _DIRECTIONS, generator=random) @ spread / rows.sqrt()
            for mean, spread, rows, count in zip(
                means, self.spreads, freedom, drawn.tolist(), strict=True
            )
        ]
        x, labels = torch.cat(parts), torch.repeat_interleave(drawn)
        x += torch.randn(x.shape, generator=random) @ (vectors * values.clamp(min=0).sqrt()).T
        return x, labels, (counts / drawn)[labels]


def logistic(
    x: Tensor, labels: Tensor, classes: int, earlier: Sketch | None, intercept: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a logistic regression on some rows and a sketch of others.

    The features are whitened halfway. Every fifth row of each class chooses the L2 penalty by its
    log loss, which also keeps the probabilities about as confident as they are right.
    """
    counts = torch.ones(len(x))
    if earlier is not None:
        x, labels, counts = map(torch.cat, zip((x, labels, counts), earlier.draw(), strict=True))
    centre = x.mean(0) * intercept
    x = x - centre
    values, vectors = torch.linalg.eigh(x.T.double() @ x.double() / len(x))
    whiten = (vectors * (values + 0.1 * values.mean() + 1e-30) ** -0.25).float()
    whiten /= (x @ whiten).square().mean().sqrt().clamp(min=1e-12)
    x = F.pad(x @ whiten, (0, 1), value=float(intercept))

    def loss(rows: Tensor, part: tuple[Tensor, ...]) -> Tensor:
        return F.cross_entropy(part[0] @ rows.T, part[1], reduction="none") @ part[2]

    @torch.enable_grad()
    def fit(start: Tensor, part: tuple[Tensor, ...], penalty: float) -> Tensor:
        rows = start.clone().requires_grad_()
        solver = torch.optim.LBFGS([rows], 1, 40, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            value = (loss(rows, part) + penalty * rows[:, :-1].square().sum() / 2) / part[2].sum()
            value.backward()
            return value

        solver.step(objective)
        return rows.detach()

    order = labels.argsort(stable=True)
    held = (torch.arange(len(x)) - torch.searchsorted(labels[order], labels[order])) % 5 == 4
    rest, check = ((x[at], labels[at], counts[at]) for at in (order[~held], order[held]))
    rows, chosen, least = x.new_zeros(classes, x.shape[1]), _USUAL, torch.inf
    for penalty in _PENALTIES if held.sum() >= 10 else ():
        if (found := float(loss(tried := fit(rows, rest, penalty), check))) >= least:
            break
        rows, chosen, least = tried, penalty, found
    rows = fit(rows, (x, labels, counts), chosen)
    weight = rows[:, :-1] @ whiten.T
    return weight, rows[:, -1] - weight @ centre


def ridge(sketch: Sketch, intercept: bool) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a ridge regression, by generalised cross-validation."""
    (count,), (mean,), scatter = (part.double() for part in sketch.moments)
    if not intercept:
        scatter, mean = scatter + count * mean.outer(mean), 0 * mean
    values, vectors = torch.linalg.eigh(scatter[:-1, :-1])
    values, along = values.clamp(min=0), vectors.T @ scatter[:-1, -1]
    shifted = values + (values.mean() + 1e-30) * torch.logspace(-3, 3, 25)[:, None]
    weights = along / shifted  # (penalties, width)
    residual = scatter[-1, -1] - (weights * (2 * along - values * weights)).sum(1)
    # Counting the degrees of freedom 1.4 times keeps a few rows from being fitted exactly.
    left = (count - 1 - 1.4 * (values / shifted).sum(1)).clamp(min=1e-6)
    weight = vectors @ weights[(residual.clamp(min=1e-12) / left**2).argmin()]
    return weight[None].float(), (mean[-1] - weight @ mean[:-1])[None].float()
