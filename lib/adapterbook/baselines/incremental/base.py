"""What the baselines are made of: a backbone, heads, stores of past tasks, and their hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import ImageClassifierOutput

from adapterbook.errors import InputError
from adapterbook.methods.base import precise
from adapterbook.methods.blocks import Layers, block_numbers
from adapterbook.methods.heads import GrowingLinear
from adapterbook.methods.options import check_fields

#: By site, such as ``value_3`` or ``mlp_0``: what to add to that part's output, given its input.
Changes = Mapping[str, Callable[[Tensor], Tensor]]
#: By block: rows to put before its keys, then as many for its values. Shape ``(batch, rows, d)``.
Prefixes = Mapping[int, Tensor]
_ROLES = ("query", "key", "value")


class Backbone(nn.Module):
    """The frozen body of a ViT or DINOv2 classifier, open wherever a baseline acts.

    Its feature is what the model's own head reads, so that all methods are scored on the same one:
    the class token, and in DINOv2 the mean of the patches beside it.

    With ``layers``, a baseline knows only those top blocks, which it counts from 0. The blocks
    under them are part of the *stem*, with the embeddings.
    """

    def __init__(self, model: Any, layers: Layers | None = None) -> None:
        super().__init__()
        kind = model.config.model_type
        if kind not in ("vit", "dinov2"):
            raise InputError(f"This baseline needs a ViT or DINOv2 model, not {kind}.")
        self.net: Any = model.base_model.requires_grad_(False)
        self.dino = kind == "dinov2"
        blocks = list(self.net.encoder.layer if self.dino else self.net.layers)
        chosen = sorted(block_numbers(layers, len(blocks))) if layers is not None else [0]
        if layers is not None and chosen != list(range(chosen[0], len(blocks))):
            raise InputError(
                f"This baseline adapts the top blocks, unlike layers_to_transform={layers}. "
                "Give a list such as [-2, -1]."
            )
        self.lower, self.blocks = blocks[: chosen[0]], blocks[chosen[0] :]
        self.width, self.heads = model.config.hidden_size, model.config.num_attention_heads
        self.features = model.classifier.in_features
        self.checkpointing = False

    def sites(self, *roles: str) -> list[str]:
        """Name the places of some roles, in every block."""
        return [f"{role}_{index}" for index in range(len(self.blocks)) for role in roles]

    def projection(self, site: str) -> nn.Linear:
        """Return the query, key or value layer at a site."""
        role, index = site.split("_")
        return getattr(self.blocks[int(index)].attention, f"{role[0]}_proj")

    def stem(self, pixels: Tensor) -> Tensor:
        """Return the tokens that the first of :attr:`blocks` reads."""
        with self._autocast(pixels):
            h = self.net.embeddings(pixels.to(self.net.layernorm.weight.dtype))
            for block in self.lower:
                h = block(h)
        return h

    def _autocast(self, like: Tensor) -> torch.autocast:
        half = self.net.layernorm.weight.dtype == torch.bfloat16
        return torch.autocast(like.device.type, torch.bfloat16, half)

    def forward(
        self,
        pixels: Tensor,
        changes: Changes | None = None,
        prefixes: Prefixes | None = None,
        prompts: Tensor | None = None,
        *,
        read_prompts: bool = True,
    ) -> Tensor:
        """Return each image's feature, given its pixels or what :meth:`stem` made of them.

        ``prompts`` are further input tokens. With ``read_prompts``, the mean of their outputs
        stands for the class token.
        """
        h = self.stem(pixels) if pixels.ndim == 4 else pixels
        with self._autocast(h):
            patches = h.shape[1] - 1
            if prompts is not None:
                h = torch.cat([prompts.to(h), h], dim=1)
            for index in range(len(self.blocks)):
                block = partial(self._block, index, changes or {}, (prefixes or {}).get(index))
                saving = self.checkpointing and torch.is_grad_enabled()
                h = checkpoint(block, h, use_reentrant=False) if saving else block(h)
            h = precise(self.net.layernorm(h))
        first = h[:, -patches - 1]
        if prompts is not None and read_prompts:
            first = h[:, : prompts.shape[1]].mean(dim=1)
        return torch.cat([first, h[:, -patches:].mean(dim=1)], dim=1) if self.dino else first

    def _block(self, index: int, changes: Changes, prefix: Tensor | None, h: Tensor) -> Tensor:
        block = self.blocks[index]

        def changed(role: str, x: Tensor, y: Tensor) -> Tensor:
            site = f"{role}_{index}"
            return y + changes[site](x).to(y) if site in changes else y

        x = block.norm1(h) if self.dino else block.layernorm_before(h)
        q, k, v = (changed(role, x, self.projection(f"{role}_{index}")(x)) for role in _ROLES)
        if prefix is not None:
            keys, values = prefix.to(k).expand(len(h), -1, -1).tensor_split(2, dim=1)
            k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        if self.net.config._attn_implementation == "eager":
            mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        mixed = block.attention.o_proj(mixed.transpose(1, 2).flatten(2))
        h = h + (block.layer_scale1(mixed) if self.dino else mixed)
        y = block.mlp(block.norm2(h) if self.dino else block.layernorm_after(h))
        return h + changed("mlp", h, block.layer_scale2(y) if self.dino else y)


def cosines(features: Tensor, rows: Tensor) -> Tensor:
    """Return the cosine of each feature with each row, shape ``(..., features, rows)``."""
    return F.normalize(features, dim=-1) @ F.normalize(rows, dim=-1).mT


def prototypes(features: Tensor, labels: Tensor, first: int, stop: int) -> Tensor:
    """Return the mean feature of each class from ``first`` up to ``stop``."""
    member = F.one_hot(labels - first, stop - first).T.to(features)
    return (member / member.sum(dim=1, keepdim=True).clamp(min=1)) @ features


class MaskedHead(GrowingLinear):
    """A linear head whose loss covers the newest classes alone."""

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the current task's classes."""
        logits = F.linear(features, self.open_weight, self.open_bias)
        return F.cross_entropy(logits, labels - len(self.closed_weight))

    @torch.no_grad()
    def plain(self) -> nn.Linear:
        """Return a frozen copy with all its rows in one place."""
        assert self.bias is not None
        copy = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        copy.weight, copy.bias = nn.Parameter(self.weight, False), nn.Parameter(self.bias, False)
        return copy

    @torch.no_grad()
    def overwrite(self, head: nn.Linear) -> None:
        """Take the values of a copy that :meth:`plain` made."""
        closed = len(self.closed_weight)
        for name, value in head.named_parameters():
            getattr(self, f"closed_{name}").copy_(value[:closed])
            getattr(self, f"open_{name}").copy_(value[closed:])


class CosineHead(nn.Module):
    """Trains an adapter on one task, and is then thrown away."""

    def __init__(self, first: nn.Linear, scale: float) -> None:
        super().__init__()
        self.weight, self.closed, self.start = first.weight, 0, scale
        self.scale = nn.Parameter(first.weight.new_full((), scale))

    def grow(self, classes: int) -> None:
        """Start afresh, on the classes of the next task."""
        self.closed += len(self.weight)
        rows = 0.02 * torch.randn(classes, self.weight.shape[1])
        self.weight = nn.Parameter(rows.to(self.weight))
        self.scale = nn.Parameter(torch.full_like(self.scale, self.start))

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the current task's classes."""
        return F.cross_entropy(self.scale * cosines(features, self.weight), labels - self.closed)


@dataclass
class Memos:
    """For each image of a batch, what networks that no longer change have made of it."""

    rows: Sequence[dict[str, Tensor]]

    def to(self, device: torch.device) -> Self:
        """Stay on the CPU, when the rest of a batch moves."""
        return self


@dataclass
class Images:
    """A batch. Only training and the end of a task are given its labels."""

    pixels: Tensor
    labels: Any = None
    memos: Memos | None = None
    #: The stem's output, if the run has kept it.
    lower: Tensor | None = None

    @property
    def inputs(self) -> Tensor:
        """What to give the backbone."""
        return self.pixels if self.lower is None else self.lower

    @torch.no_grad()
    def once(self, name: str, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a frozen network's features, computing them only the first time."""
        if self.memos is None:
            return network(self.inputs)
        if not all(name in memo for memo in self.memos.rows):
            for memo, row in zip(self.memos.rows, network(self.inputs).cpu(), strict=True):
                memo[name] = row
        return torch.stack([memo[name] for memo in self.memos.rows]).to(self.pixels.device)


#: Yields the current task's training images, in a random order and without augmentation.
Data = Callable[[], Iterator[Images]]


class Stack(nn.Module):
    """Rows that each task adds to. The newest may train, and the others are frozen."""

    def __init__(self, like: Tensor, *shape: int) -> None:
        super().__init__()
        self.closed: Tensor = nn.Buffer(like.new_zeros(0, *shape))
        self.open = nn.Parameter(like.new_zeros(0, *shape))

    def all(self) -> Tensor:
        """Return every task's rows."""
        return torch.cat([self.closed, self.open])

    def push(self, rows: Tensor, *, trains: bool = True) -> None:
        """Freeze the open rows, and open these."""
        self.closed = self.all().detach()
        self.open = nn.Parameter(rows.detach().to(self.closed, copy=True), trains)


@dataclass(eq=False)
class Incremental(nn.Module):
    """A baseline, whose fields are its options. By default it has the masked head."""

    #: Whether it predicts with a linear head, whose rows a run may set.
    linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__init__()
        check_fields(self)

    def on(self, model: Any, tasks: int, layers: Layers | None = None) -> Self:
        """Take over an image classifier, and open the first of so many tasks on its classes."""
        self.backbone, self.planned = Backbone(model, layers), tasks
        #: Has the type and device of all that is not the backbone.
        self.like: Tensor = nn.Buffer(model.classifier.weight.new_empty(0), persistent=False)
        #: How many classes had been seen before the first task, and by the end of each.
        self.edges: Tensor = nn.Buffer(torch.tensor([0, model.classifier.out_features]))
        self.head: Any = self.make_head(model.classifier)
        self.build()
        self.open_task()
        return self

    @property
    def task(self) -> int:
        """The current task, counted from 0."""
        return len(self.edges) - 2

    @property
    def trains(self) -> bool:
        """Whether the current task takes any steps."""
        return True

    def next_task(self, classes: int) -> None:
        """Open a task of so many new classes."""
        self.edges = torch.cat([self.edges, self.edges[-1:] + classes])
        self.head.grow(classes)
        self.open_task()

    def task_of(self, classes: Tensor) -> Tensor:
        """Return the task that brought each class."""
        return torch.bucketize(classes, self.edges.to(classes), right=True) - 1

    def make_head(self, first: nn.Linear) -> nn.Module:
        """Return the head that training uses, given a linear one for the first task."""
        return MaskedHead.adopt(first, lambda: None)

    def build(self) -> None:
        """Make the parts that all tasks share."""

    def open_task(self) -> None:
        """Make the new task's parts."""

    def warm(self, data: Data) -> None:
        """Fill the memos that training reads, so that they do not depend on a step's batch."""

    def begin_task(self, data: Data) -> None:
        """Look at the task's images before its first step."""

    def end_task(self, data: Data) -> None:
        """Look at them after its last."""

    def features(self, images: Images) -> Tensor:
        """Return what the head reads."""
        raise NotImplementedError

    def loss(self, images: Images) -> Tensor:
        """Return the training loss."""
        return self.head.loss(self.features(images), images.labels)

    def scores(self, images: Images) -> Tensor:
        """Score every class so far, from each image alone."""
        return self.head(self.features(images))

    def statistics(self) -> Iterable[Tensor]:
        """Return what is kept about the data of past tasks, besides weights."""
        return ()

    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        memos: Memos | None = None,
        lower: Tensor | None = None,
    ) -> Any:
        """Return the ``loss`` if there are labels, and otherwise the ``logits``."""
        images = Images(pixel_values, labels, memos, lower)
        if labels is None:
            return ImageClassifierOutput(logits=self.scores(images))
        return ImageClassifierOutput(loss=self.loss(images))

    def stored(self) -> dict[str, Tensor]:
        """Return all that is needed to predict and to go on learning, but for the backbone."""
        kept = self.state_dict()
        named = (*self.named_parameters(), *self.named_buffers())
        return {n: tensor for n, tensor in named if n in kept and not n.startswith("backbone.")}

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Take on what :meth:`stored` returned, in this task or in a later one."""
        for classes in saved["edges"].diff().tolist()[self.task + 1 :]:
            self.next_task(classes)
        own = self.stored()
        if own.keys() != saved.keys():
            raise KeyError(min(own.keys() ^ saved.keys()))
        for name, tensor in own.items():
            tensor.data = saved[name].to(tensor, copy=True)


def gather(data: Data, read: Callable[[Images], Tensor]) -> tuple[Tensor, Tensor]:
    """Return what ``read`` makes of each training image, and the labels."""
    found, labels = zip(*((read(images), images.labels) for images in data()), strict=True)
    return torch.cat(found), torch.cat(labels)


def descend(
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Tensor], Tensor],
    *,
    rows: int,
    batch_size: int,
    epochs: int,
    cosine: bool = False,
) -> None:
    """Train parts that the task's own optimiser leaves alone. ``loss`` takes row numbers."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs) if cosine else None
    for weight in weights:
        weight.requires_grad_(True)
    with torch.enable_grad():
        for _ in range(epochs):
            for picked in torch.randperm(rows).split(batch_size):
                loss(picked).backward(inputs=weights)
                optimizer.step()
                optimizer.zero_grad()
            if decay:
                decay.step()
    for weight in weights:
        weight.requires_grad_(False)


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
    """The directions that past tasks have used, for InfLoRA and PGP.

    They are an orthonormal basis :math:`M` of shape ``(d, m)``, which starts empty.
    """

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
