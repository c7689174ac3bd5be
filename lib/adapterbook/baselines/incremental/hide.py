"""HiDe-Prompt (Wang et al., 2023): a prefix for each task, and a network that names the task."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import Data, Images, MaskedHead, Stack, descend, gather
from adapterbook.baselines.incremental.prompts import Prompted
from adapterbook.methods.options import Count, NonNegative, Positive

_BATCH = 120  # drawn features in one step of alignment


class Mixture(nn.Module):
    """Gaussians with diagonal variances, a few for each class, that stand for its features."""

    def __init__(self, like: Tensor, width: int) -> None:
        super().__init__()
        self.means: Tensor = nn.Buffer(like.new_zeros(0, width))
        self.deviations: Tensor = nn.Buffer(like.new_zeros(0, width))
        self.labels: Tensor = nn.Buffer(like.long())

    def add(self, features: Tensor, labels: Tensor, centroids: int) -> None:
        """Cluster each new class."""
        for label in labels.unique():
            rows = features[labels == label]
            count = min(centroids, len(rows.unique(dim=0)))
            clusters = KMeans(count, n_init=1, random_state=0).fit_predict(rows.cpu().numpy())
            for cluster in sorted(set(clusters)):
                part = rows[torch.from_numpy(clusters == cluster)]
                variance, mean = torch.var_mean(part, dim=0, correction=0, keepdim=True)
                self.means = torch.cat([self.means, mean])
                self.deviations = torch.cat([self.deviations, variance.sqrt()])
                self.labels = torch.cat([self.labels, label[None]])

    def draw(self, picked: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sample from each of some Gaussians, and its class."""
        means = self.means[picked]
        noise = torch.randn(means.shape).to(means)
        return means + noise * self.deviations[picked], self.labels[picked]


@dataclass(eq=False)
class HidePrompt(Prompted):
    """Train within the task, align the head on drawn features, and do both for the predictor.

    Args:
        length: Rows of a prefix, keys and values together.
        blocks: How many blocks take one, from the first.
        spread: The first prefix starts uniform, up to this size.
        contrast: The weight of the term that keeps features apart from old classes' centroids.
        centroids: Gaussians for each class.
        samples: Draws from each, in one epoch of alignment.
        align_epochs: Epochs of alignment.
        align_lr: SGD's rate in them.
        predictor_epochs: Passes of the task predictor over each task's own features.
        predictor_lr: Adam's rate in them.
    """

    length: Count = 40
    blocks: Count = 5
    spread: Positive = 1.0
    contrast: NonNegative = 0.5
    centroids: Count = 10
    samples: Count = 120
    align_epochs: Count = 30
    align_lr: Positive = 0.005
    predictor_epochs: Count = 20
    predictor_lr: Positive = 5e-4

    def build(self) -> None:
        self.check(self.blocks, self.length)
        size = self.backbone.features
        self.prefixes = Stack(self.like, self.blocks, self.length, self.backbone.width)
        self.prompted, self.unprompted = Mixture(self.like, size), Mixture(self.like, size)
        mlp = nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
        self.mlp = mlp.to(self.like).requires_grad_(False)
        first = nn.Linear(size, int(self.edges[-1])).to(self.like)
        self.predictor = MaskedHead.adopt(first, lambda: None)

    def open_task(self) -> None:
        first = self.uniform(self.spread, 1, *self.prefixes.open.shape[1:])
        self.prefixes.push(self.prefixes.open if self.task else first)
        if self.task:
            self.predictor.grow(int(self.edges.diff()[-1]))
        self.predictor.requires_grad_(False)

    def mixed(self) -> Tensor:
        """Return the prefix that training uses: a hundredth of it is the old ones' mean."""
        own, old = self.prefixes.open, self.prefixes.closed
        return 0.99 * own + 0.01 * old.mean(dim=0) if self.task else own

    def read(self, images: Images, prefixes: Tensor) -> Tensor:
        """Return the features under prefixes of shape ``(images or 1, blocks, length, d)``."""
        return self.backbone(images.inputs, prefixes=dict(enumerate(prefixes.transpose(0, 1))))

    def features(self, images: Images) -> Tensor:
        if self.training:
            return self.read(images, self.mixed())
        guess = self.predictor(self.mlp(self.query(images))).argmax(dim=1)
        return self.read(images, self.prefixes.all()[self.task_of(guess)])

    def loss(self, images: Images) -> Tensor:
        features = self.read(images, self.mixed())
        points = torch.cat([self.prompted.means, features])
        itself = torch.arange(len(points), device=points.device)
        apart = F.cross_entropy(points @ points.T / 0.8, itself)
        return self.head.loss(features, images.labels) + self.contrast * apart

    def end_task(self, data: Data) -> None:
        own = self.prefixes.open.copy_(self.mixed())
        self.prompted.add(*gather(data, lambda images: self.read(images, own)), self.centroids)
        queries, labels = gather(data, self.query)
        self.unprompted.add(queries, labels, self.centroids)
        descend(
            torch.optim.Adam(
                [*self.mlp.parameters(), *self.predictor.parameters()], self.predictor_lr
            ),
            lambda picked: self.predictor.loss(self.mlp(queries[picked]), labels[picked]),
            rows=len(labels),
            batch_size=24,
            epochs=self.predictor_epochs,
        )
        if self.task:
            self.align(nn.Identity(), self.head, self.prompted)
            self.align(self.mlp, self.predictor, self.unprompted)

    def align(self, body: nn.Module, head: MaskedHead, mixture: Mixture) -> None:
        """Retrain a whole head, unmasked, on features drawn for every class so far."""
        net = nn.Sequential(body, whole := head.plain())

        def loss(picked: Tensor) -> Tensor:
            features, labels = mixture.draw(picked % len(mixture.means))
            return F.cross_entropy(net(features), labels)

        descend(
            torch.optim.SGD(net.parameters(), self.align_lr, momentum=0.9, weight_decay=5e-4),
            loss,
            rows=self.samples * len(mixture.means),
            batch_size=_BATCH,
            epochs=self.align_epochs,
            cosine=True,
        )
        head.overwrite(whole)

    def statistics(self) -> Iterable[Tensor]:
        return [part for m in (self.prompted, self.unprompted) for part in (m.means, m.deviations)]
