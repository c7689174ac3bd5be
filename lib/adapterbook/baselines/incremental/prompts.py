"""L2P, DualPrompt, PGP and CODA-Prompt. Each image picks its own prompts, whatever its batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.incremental.base import (
    Data,
    Images,
    Incremental,
    Stack,
    Subspace,
    cosines,
    gather,
    second_moments,
)
from adapterbook.errors import InputError
from adapterbook.methods.options import Count, Index, NonNegative, Positive, Share


class Prompted(Incremental):
    """A method that chooses prompts by a first pass through the plain backbone."""

    def query(self, images: Images) -> Tensor:
        """Return the frozen features."""
        return images.once("frozen", self.backbone)

    def warm(self, data: Data) -> None:
        gather(data, self.query)

    def uniform(self, bound: float, *shape: int) -> Tensor:
        """Draw starting values."""
        return torch.empty(shape).uniform_(-bound, bound).to(self.like)

    def check(self, blocks: int, *lengths: int) -> None:
        """Refuse prefixes that do not fit."""
        if blocks > (depth := len(self.backbone.blocks)):
            raise InputError(
                f"Prefixes need {blocks} blocks, and only {depth} are adapted. Use fewer."
            )
        if any(length % 2 for length in lengths):
            raise InputError("A prefix is half keys and half values, so its length must be even.")


@dataclass(eq=False)
class L2P(Prompted):
    """L2P (Wang et al., 2022): the prompts with the nearest keys go before the input tokens.

    Args:
        pool: How many prompts there are. All train on every task.
        length: Tokens in each.
        chosen: How many an image takes.
        pull: The weight of their keys' cosines with the image, which the loss rewards.
        spread: Prompts start uniform, up to this size.
        key_spread: The same for keys. Only their direction counts, so smaller keys turn faster.
        positioned: Add the class token's position embedding to each prompt token, as LAMDA-PILOT's
            code does. Small prompts then start at that token's place.
        read_prompts: Whether the head reads the mean of the prompts' outputs, or the class token.
            Its public code offers both.
    """

    pool: Count = 30
    length: Count = 20
    chosen: Count = 5
    pull: NonNegative = 0.1
    spread: Positive = 1.0
    key_spread: Positive = 1.0
    positioned: bool = False
    read_prompts: bool = True

    def build(self) -> None:
        if self.chosen > self.pool:
            raise InputError(f"Cannot choose {self.chosen} prompts from {self.pool}. Raise pool.")
        width, features = self.backbone.width, self.backbone.features
        self.prompts = nn.Parameter(self.uniform(self.spread, self.pool, self.length, width))
        self.keys = nn.Parameter(self.uniform(self.key_spread, self.pool, features))

    def _read(self, images: Images) -> tuple[Tensor, Tensor]:
        near, picked = cosines(self.query(images), self.keys).topk(self.chosen, dim=1)
        prompts = self.prompts[picked].flatten(1, 2)
        if self.positioned:
            prompts = prompts + self.backbone.net.embeddings.position_embeddings[0, 0]
        return self.backbone(images.inputs, prompts=prompts, read_prompts=self.read_prompts), near

    def features(self, images: Images) -> Tensor:
        return self._read(images)[0]

    def loss(self, images: Images) -> Tensor:
        features, near = self._read(images)
        return self.head.loss(features, images.labels) - self.pull * near.sum(dim=1).mean()


@dataclass(eq=False)
class DualPrompt(Prompted):
    """DualPrompt (Wang et al., 2022): a shared prefix in the first blocks, then a task's own.

    Args:
        shared_blocks: How many blocks take the shared prefix.
        expert_blocks: How many after them take a task's. Each has its own keys.
        shared_length: Rows of the shared prefix, keys and values together.
        expert_length: Rows of a task's.
        pull: The weight of the task's keys' mean cosine with the image, which the loss rewards.
        spread: Prefixes start uniform, up to this size.
        key_spread: The same for keys.
    """

    shared_blocks: Index = 2
    expert_blocks: Count = 3
    shared_length: Index = 6
    expert_length: Index = 20
    pull: NonNegative = 0.1
    spread: Positive = 1.0
    key_spread: Positive = 1.0

    def build(self) -> None:
        self.check(self.shared_blocks + self.expert_blocks, self.shared_length, self.expert_length)
        width = self.backbone.width
        shared = self.uniform(self.spread, self.shared_blocks, self.shared_length, width)
        self.shared = nn.Parameter(shared)
        self.experts = Stack(self.like, self.expert_blocks, self.expert_length, width)
        self.keys = Stack(self.like, self.expert_blocks, self.backbone.features)

    def open_task(self) -> None:
        first = self.uniform(self.spread, 1, *self.experts.open.shape[1:])
        self.experts.push(self.experts.open if self.task else first)
        self.keys.push(self.uniform(self.key_spread, 1, *self.keys.open.shape[1:]))

    def nearness(self, images: Images) -> Tensor:
        """Return the cosine with each key, shape ``(blocks, images, tasks)``."""
        return cosines(self.query(images), self.keys.all().transpose(0, 1))

    def current(self) -> list[Tensor]:
        """Return the prefix that training uses in each block."""
        return [*self.shared, *self.experts.open[0]]

    def features(self, images: Images) -> Tensor:
        prefixes = self.current()
        if not self.training:
            experts = self.experts.all()
            for at, tasks in enumerate(self.nearness(images).argmax(dim=2)):
                prefixes[self.shared_blocks + at] = experts[tasks, at]
        return self.backbone(images.inputs, prefixes=dict(enumerate(prefixes)))

    def loss(self, images: Images) -> Tensor:
        return super().loss(images) - self.pull * self.nearness(images)[..., -1].mean()


@dataclass(eq=False)
class Pgp(DualPrompt):
    """PGP (Qiao et al., 2024): DualPrompt, whose prefix keys stay put along old tasks' queries.

    Args:
        share: How much of each task's queries is protected.
        images: How many of its images they are taken from.
        project_step: Project the optimiser's step too. Adam scales each coordinate apart, so a
            projected gradient alone does not keep its step out of the subspace.
    """

    shared_length: Index = 10
    expert_length: Index = 40
    pull: NonNegative = 1.0
    share: Share = 0.5
    images: Count = 768
    project_step: bool = False

    def build(self) -> None:
        super().build()
        blocks = range(self.shared_blocks + self.expert_blocks)
        self.used: Any = nn.ModuleList(Subspace(self.like, self.backbone.width) for _ in blocks)

    def open_task(self) -> None:
        super().open_task()
        if self.project_step:
            self.start: Tensor = nn.Buffer(torch.cat(super().current()).detach())

    def current(self) -> list[Tensor]:
        """Cancel each key's movement within the subspace, and so its gradient there."""
        raw = super().current()
        starts: Any = [prefix.detach() for prefix in raw]
        if self.project_step:
            starts = self.start.split([len(prefix) for prefix in raw])
        moved = (used.inside(p - s) for used, p, s in zip(self.used, raw, starts, strict=True))
        return [
            prefix - F.pad(drift[: len(prefix) // 2], (0, 0, 0, len(prefix) // 2))
            for prefix, drift in zip(raw, moved, strict=True)
        ]

    def end_task(self, data: Data) -> None:
        for raw, prefix in zip(super().current(), self.current(), strict=True):
            raw.copy_(prefix)
        prefixes = dict(enumerate(super().current()))

        def some() -> Iterator[Images]:
            left = self.images
            for images in data():
                if left > 0:
                    yield Images(images.inputs[:left], images.labels[:left])
                left -= len(images.labels)

        def run() -> None:
            gather(some, lambda images: self.backbone(images.inputs, prefixes=prefixes))

        layers = [self.backbone.projection(f"query_{block}") for block in prefixes]
        for used, moment in zip(self.used, second_moments(layers, run, outputs=True), strict=True):
            used.grow(moment, self.share)
        if self.project_step:
            self.start = torch.cat(super().current()).detach()

    def statistics(self) -> Iterable[Tensor]:
        return self.used.buffers()


def orthonormal(old: Tensor, count: int) -> Tensor:
    """Draw rows shaped like those of ``old``: of unit length, and orthogonal to all the others."""
    flat = old.detach().flatten(1).cpu()
    drawn = torch.cat([flat, torch.randn(count, flat.shape[1], dtype=flat.dtype)])
    return torch.linalg.qr(drawn.T).Q.T[len(old) :].reshape(count, *old.shape[1:])


@dataclass(eq=False)
class CodaPrompt(Prompted):
    r"""CODA-Prompt (Smith et al., 2023): the prefix is :math:`\sum_m \cos(q \odot a_m, K_m) P_m`.

    Args:
        components: How many a block has. Each task trains an equal share.
        length: Rows of a prefix, keys and values together.
        blocks: How many blocks take one, from the first.
        end_to_end: If false, the classification loss does not reach the weights of the sum. The
            keys are then drawn to the task's images, as in DualPrompt, and every :math:`a` is 1.
    """

    components: Count = 100
    length: Count = 8
    blocks: Count = 5
    end_to_end: bool = True

    def build(self) -> None:
        self.check(self.blocks, self.length)
        width, features = self.backbone.width, self.backbone.features
        if not self.planned <= self.components <= features:
            raise InputError(
                f"components must lie between the {self.planned} tasks and the {features} features."
            )

        def stacks(*shape: int) -> Any:
            return nn.ModuleList(Stack(self.like, *shape) for _ in range(self.blocks))

        self.prompts, self.keys = stacks(self.length, width), stacks(features)
        self.attention = stacks(features)

    def open_task(self) -> None:
        count = self.components // self.planned
        for stack in (*self.prompts, *self.keys):
            stack.push(orthonormal(stack.all(), count))
        for stack in self.attention:
            rows = orthonormal(stack.all(), count)
            stack.push(rows if self.end_to_end else torch.ones_like(rows), trains=self.end_to_end)

    def weights(self, query: Tensor, block: int) -> Tensor:
        """Return the weight of each component so far, for each image."""
        attended = query[:, None] * self.attention[block].all()
        return F.cosine_similarity(attended, self.keys[block].all()[None], dim=2)

    def _read(self, images: Images) -> tuple[Tensor, Tensor]:
        query = self.query(images)
        weights = torch.stack([self.weights(query, block) for block in range(self.blocks)])
        used = weights if self.end_to_end else weights.detach()
        prefixes = {
            block: torch.einsum("bm,mld->bld", used[block], prompts.all())
            for block, prompts in enumerate(self.prompts)
        }
        return self.backbone(images.inputs, prefixes=prefixes), weights

    def features(self, images: Images) -> Tensor:
        return self._read(images)[0]

    def loss(self, images: Images) -> Tensor:
        features, weights = self._read(images)
        loss = self.head.loss(features, images.labels)
        own = weights[..., -len(self.keys[0].open) :]
        return loss if self.end_to_end else loss - 0.1 * own.mean()
