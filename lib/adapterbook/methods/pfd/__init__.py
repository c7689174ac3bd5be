r"""PFD: route among per-task LoRAs by stored mean features (Cheng et al., ICML 2025).

A layer averages its frozen output over an input's prompt to get :math:`f`, compares that with each
task's mean :math:`\mu_j`, and computes :math:`y = Wh + \sum_j w_j s_j B_j A_j h` with
:math:`w = \mathrm{softmax}(\Phi(f, \mu_j))`. Nothing in the router trains.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import (
    Method,
    Step,
    Update,
    add_low_rank,
    distributed,
    lora_down,
    matrix,
    precise,
)
from adapterbook.methods.bridge import AdapterConfig, register
from adapterbook.methods.options import Count, Index, NonNegative, Positive, PositiveShare
from adapterbook.methods.pfd import calls, layout
from adapterbook.methods.pfd.noise import cover, mark_prompts, uncover
from adapterbook.methods.wrapping import Wrap


@dataclass
class PFDConfig(AdapterConfig):
    """PFD. A fresh model is in its first task; :func:`next_task` opens each later one.

    ``similarity``, ``top_k``, ``top_p`` and ``temperature`` are read at every call, so they can be
    changed on a trained model, through ``model.active_peft_config``.

    Args:
        r: The rank of a task's block. :func:`next_task` can give a later task another.
        target_modules: By default query and value, which route separately.
        lora_alpha: A block of rank ``r`` is scaled by ``lora_alpha / r``.
        similarity: How a feature is compared with a mean. ``"gaussian"`` stores variances as well,
            so it must be chosen before training.
        top_k: How many blocks an input may use, or ``None`` for all.
        top_p: Of those, keep the fewest whose weights reach this sum.
        temperature: Divides the similarities. It has no effect at ``top_k=1``.
        layers: The transformer blocks that route, counted from 0, which must be among them. Any
            other copies the weights of the nearest one below it. By default all route.
        features: Take features from the ``"adapted"`` model as it runs, or from the ``"base"``
            model, which costs a second pass over the prompt.
        detach_old: Let no gradient pass through the old blocks, as in the authors' code.
        noise: The size of the noise that keeps a task's prompts from being read out of its means,
            in units of what one token adds. At 0 the means are exact, as in the paper.
        head: Predict among the classes of several tasks by their ``"means"``, or by rows that
            start at ``"random"`` and train.
    """

    r: Count = 4
    lora_alpha: Positive = 32.0
    similarity: Literal["l2", "dot", "cosine", "gaussian"] = "l2"
    top_k: Count | None = 1
    top_p: PositiveShare = 1.0
    temperature: Positive = 1.0
    layers: list[Index] | None = None
    features: Literal["adapted", "base"] = "adapted"
    detach_old: bool = False
    noise: NonNegative = 1.0
    head: Literal["means", "random"] = "means"


def similarity(
    kind: str, features: Tensor, means: Tensor, variances: Tensor, noise: Tensor | float = 0.0
) -> Tensor:
    """Compare ``(batch, 1, n)`` features with ``([batch,] tasks, n)`` means.

    ``noise`` is the squared length of the noise in each mean, which must not count against it.
    """
    if kind == "l2":
        squares = (features - means).norm(dim=-1) ** 2 - noise
        return -squares.sign() * squares.abs().sqrt()
    if kind == "dot":
        return (features * means).sum(-1) / math.sqrt(features.shape[-1])
    if kind == "cosine":
        signal = 1 - noise / means.square().sum(-1).clamp(min=1e-30)
        return F.cosine_similarity(features, means, dim=-1) / signal.clamp(min=1e-3).sqrt()
    if kind != "gaussian" or not variances.numel():
        raise InputError(
            f"This adapter cannot route by similarity={kind!r}. Use 'l2', 'dot' or 'cosine', or "
            "train with 'gaussian' from the start."
        )
    spread = variances + 1e-6
    squares = (features - means) ** 2 - torch.as_tensor(noise)[..., None] / means.shape[-1]
    return -(squares / spread + (2 * math.pi * spread).log()).sum(-1) / 2


def route(scores: Tensor, top_k: int | None, top_p: float, temperature: float) -> Tensor:
    """Turn ``(batch, tasks)`` similarities into weights that sum to 1."""
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    kept = (ranked[:, :top_k] / temperature).softmax(1)
    if top_p < 1:
        kept = F.normalize(kept * (kept.cumsum(1) - kept < top_p), p=1, dim=1)
    return torch.zeros_like(scores).scatter_(1, order[:, :top_k], kept)


_BY_TASK = ("scales", "means", "variances", "counts", "noise")


class Block(NamedTuple):
    """What one task owns in one layer."""

    A: Tensor
    B: Tensor
    scale: Tensor
    mean: Tensor
    variance: Tensor
    seen: Tensor
    noise: Tensor


def split_blocks(state: dict[str, Tensor]) -> list[Block]:
    """Cut the stored tensors of one layer into its tasks' blocks."""
    ranks = state["ranks"].tolist()
    downs = torch.cat([state["old_A"], state["A"]]).split(ranks)
    ups = torch.cat([state["old_B"], state["B"]], dim=1).split(ranks, dim=1)
    rest = (state[name] for name in ("scales", "means", "variances", "counts"))
    noise = state.get("noise", torch.zeros_like(state["scales"]))  # format 1 has none
    return [Block(*parts) for parts in zip(downs, ups, *rest, noise, strict=True)]


class PFDUpdate(Update):
    """One layer's blocks, stacked so that any number cost two products. The last one trains."""

    resizable = ("A", "B", "old_A", "old_B", "ranks", *_BY_TASK)
    since_format_2 = ("noise",)
    A: Tensor
    B: Tensor
    old_A: Tensor  # (q, in)
    old_B: Tensor  # (out, q)
    ranks: Tensor  # (tasks,)
    scales: Tensor  # (tasks,)
    means: Tensor  # (tasks, out), or (tasks, 0) in a layer that copies another's weights
    variances: Tensor  # the same, but (tasks, 0) unless the similarity is Gaussian
    counts: Tensor  # (tasks,)
    noise: Tensor  # (tasks,), the squared length of the noise in each mean

    def __init__(self, config: PFDConfig, base: nn.Module, name: str) -> None:
        super().__init__(config, base, name)
        like = precise(matrix(base).new_empty(0))
        self.register_buffer("old_A", like.new_zeros(0, matrix(base).shape[1]))
        self.register_buffer("old_B", like.new_zeros(matrix(base).shape[0], 0))
        #: The layer whose weights this one uses: itself, if it routes.
        self.source = name
        #: Features of the step under way, which join the mean when it ends.
        self.pending: list[Tensor] = []
        #: How far a pending prompt's tokens lie from their mean, at most.
        self.spread = torch.zeros(())

    def fresh_block(self, config: PFDConfig, rank: int) -> Block:
        """Return a block that adds nothing and has seen nothing."""
        new = self.old_A.new_zeros
        width = len(self.old_B) if self.source == self.name else 0
        return Block(
            lora_down(rank, self.old_A),
            new(len(self.old_B), rank),
            new(()) + config.lora_alpha / rank,
            new(width),
            new(width if config.similarity == "gaussian" else 0),
            new((), dtype=torch.long),
            new(()),
        )

    def blocks(self) -> list[Block]:
        """Return every task's block."""
        return split_blocks(self.state_dict())

    def set_blocks(self, blocks: list[Block]) -> None:
        """Hold these blocks from now on."""
        like = self.old_A
        downs, ups, *by_task = (
            [
                part.to(like.device, like.dtype if part.is_floating_point() else None)
                for part in parts
            ]
            for parts in zip(*blocks, strict=True)
        )
        self.old_A = torch.cat([self.old_A[:0], *downs[:-1]])
        self.old_B = torch.cat([self.old_B[:, :0], *ups[:-1]], dim=1)
        self.renew("A", downs[-1].contiguous())
        self.renew("B", ups[-1].contiguous())
        self.register_buffer("ranks", torch.tensor([len(A) for A in downs], device=like.device))
        for name, parts in zip(_BY_TASK, by_task, strict=True):
            self.register_buffer(name, torch.stack(parts))

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        return self._routed(base, x, self.B)

    def skipped(self, base: nn.Module, x: Tensor) -> Tensor:
        return self._routed(base, x, torch.zeros_like(self.B))  # it still routes, and keeps means

    @torch.compiler.disable  # it keeps the call's state, so the graphs go around it
    def _routed(self, base: nn.Module, x: Tensor, B: Tensor) -> Tensor:
        y, call = base(x), calls.current(self.method)
        if self.source == self.name and self.name not in call.routes:
            features = call.pool(y.detach(), self.name).to(self.means.dtype)
            call.routes[self.name] = self._weigh(features, call)
            if call.learning or self.method.collecting:
                self._offer(y, features, call)
        if call.base_only:
            return y
        if self.name not in call.gates:
            gate = call.route_of(self.source).to(self.scales) * self.scales
            rows = len(self.old_A) + len(self.A)
            call.gates[self.name] = gate.repeat_interleave(self.ranks, dim=1, output_size=rows)
        down, up = torch.cat([self.old_A, self.A]), torch.cat([self.old_B, B], dim=1)
        hidden = F.linear(x.to(down.dtype), down) * call.beside(call.gates[self.name], x)
        if self.method.config.detach_old:
            old = len(self.old_A)
            hidden = torch.cat([hidden[..., :old].detach(), hidden[..., old:]], dim=-1)
        y = add_low_rank(y, hidden, up)
        if self.name in call.features and y.requires_grad:
            y.register_hook(lambda _: self._accept(call))
        return y

    def _offer(self, y: Tensor, features: Tensor, call: calls.Call) -> None:
        """Hold features back until a gradient shows that their examples are being trained on."""
        spread = self.spread
        if self.method.config.noise and call.tokens is not None:
            squares = call.pool(precise(y.detach()).norm(dim=-1, keepdim=True) ** 2, self.name)
            lengths = y.shape[1] if call.mask is None else call.mask.sum(1).to(y.device)
            spreads = squares[:, 0] - features.square().sum(1) * (1 - 1 / lengths)
            spread = spreads.where(spreads.isfinite(), 0).max().clamp(min=0).sqrt()
        call.features[self.name] = features, spread
        if self.method.collecting:
            self._accept(call)
        elif self.pending and self.A.grad is None:  # their gradients were thrown away
            self.method.drop_pending()

    def _accept(self, call: calls.Call) -> None:
        if (offered := call.features.pop(self.name, None)) is None:
            return
        self.pending.append(offered[0])
        if self.method.config.noise and call.tokens is not None:
            self.spread = torch.maximum(offered[1], self.spread)
            if self is self.method.routers[0]:
                self.method.marks += mark_prompts(call.tokens, call.mask)

    def _weigh(self, features: Tensor, call: calls.Call) -> Tensor:
        """Return the ``(batch, tasks)`` weights of these ``(batch, out)`` features."""
        config = self.method.config
        if not self.means.shape[1]:
            raise InputError(f"{self.name} has no means. Route in the layers used in training.")
        means, variances, known = self.means, self.variances, self.counts > 0
        noise = self.noise.clone()
        if call.training:
            # An example joins the open task's mean before it is routed, but its batch-mates join
            # only when the step ends. So accumulation and the number of ranks change nothing.
            means, variances = (m.repeat(len(features), 1, 1) for m in (means, variances))
            gap, share = features - means[:, -1], 1 / (self.counts[-1] + 1)
            means[:, -1] += share * gap
            noise[-1] *= (1 - share) ** 2
            if variances.numel():
                variances[:, -1] = (1 - share) * (variances[:, -1] + share * gap**2)
        known[-1] &= not self.method.closed_only
        known[-1] |= call.training | ~known.any()
        scores = similarity(config.similarity, features[:, None], means, variances, noise)
        if self.method.force is not None:
            return self.method.force(scores)
        scores = scores.masked_fill(~known, -math.inf)
        weights = route(scores, config.top_k, config.top_p, config.temperature)
        if call.learning:
            self.method.shares[self.name] = weights[:, -1].mean()
        return weights

    def take_pending(self, task: int) -> Tensor:
        """Return the pending features' count, and their first two moments about the mean."""
        gaps = torch.cat([self.means[:0], *self.pending]) - self.means[task]
        finite = gaps.isfinite().all(1, keepdim=True)
        gaps = gaps.where(finite, 0)
        return torch.cat([finite.sum(0).to(gaps), gaps.sum(0), gaps.square().sum(0)])

    def absorb(self, sums: Tensor, task: int) -> None:
        """Add what :meth:`take_pending` gave, perhaps summed over ranks, to a task's statistics."""
        first, second = sums[1:].chunk(2)
        before = self.counts[task].clone()
        self.counts[task] += sums[0].long()
        total = self.counts[task].clamp(min=1)
        self.means[task] += first / total
        if self.variances.numel():
            square = (before * self.variances[task] + second) / total
            self.variances[task] = (square - (first / total) ** 2).clamp(min=0)

    def loaded(self) -> None:
        self.pending = []
        for empty in (stored for stored in (self.means, self.variances) if not stored.numel()):
            empty.resize_(len(self.ranks), 0)
        if not self.noise.numel():
            self.noise = torch.zeros_like(self.scales)


class PFD(Method):
    """Decides which layers route, and keeps their means."""

    title = "PFD"
    update_type = PFDUpdate
    continual = needs_train_mode = gateable = True
    mergeable, needs_its_base = False, True

    def __init__(self, config: PFDConfig, model: nn.Module, bases: dict[str, nn.Module]) -> None:
        super().__init__(config, model, bases)
        for name, source in layout.sources(model, list(bases), config).items():
            update = self.updates[name]
            update.source = source
            update.set_blocks([update.fresh_block(config, config.r)])
        self.routers = [update for update in self.updates.values() if update.source == update.name]
        #: The weight that the open block got in the last training batch, by layer.
        self.shares: dict[str, Tensor] = {}
        #: Set by ``tasks``: weights to impose, and a list of calls.
        self.force: Callable[[Tensor], Tensor] | None = None
        self.log: list[dict[str, Tensor]] | None = None
        self.closed_only = False
        #: Marks of the pending prompts, and what :mod:`~.noise` keeps out of the file.
        self.marks: list[int] = []
        self.secret: dict[str, Any] = {}
        has_tokens = any(isinstance(module, nn.Embedding) for module in model.modules())
        self.reads_text = has_tokens or getattr(model, "main_input_name", "") != "pixel_values"

    @classmethod
    def targets(cls, model: nn.Module, config: Any) -> list[str]:
        return layout.routable(model, super().targets(model, config), config.target_modules)

    @classmethod
    def wrap(cls, model: nn.Module, active: Callable[[], Any]) -> list[Wrap]:
        return calls.Calls(model, active).wraps

    def begin_step(self, step: Step) -> None:
        self.secret = step.memory.setdefault("pfd", self.secret)  # so that a resume is exact

    def on_any_step(self) -> None:
        self.absorb(-1)

    def drop_pending(self) -> None:
        """Forget the examples that have not joined the means yet."""
        self.marks = []
        for router in self.routers:
            router.pending, router.spread = [], torch.zeros(())

    def check_means(self, learning: bool) -> None:
        """Refuse to route while a trained task could never be chosen."""
        counts = self.routers[0].counts.tolist()
        if len(counts) == 1 or self.force is not None or self.collecting:
            return
        for task, count in enumerate(counts[:-1] if learning else counts):
            if not count and any(update.blocks()[task].B.any() for update in self.updates.values()):
                raise InputError(
                    f"Task {task} has no means, so no input would reach it. Call "
                    f"adapterbook.fit_means(model, batches, task={task}) with some of its prompts."
                )

    def absorb(self, task: int) -> None:
        """Add the pending features of all ranks to a task's means, in one reduction."""
        noisy = self.config.noise and self.reads_text  # an image has no tokens to hide
        if noisy:
            uncover(self.secret, self.routers, task)
        sums = [router.take_pending(task) for router in self.routers]
        if distributed():
            dist.all_reduce(flat := torch.cat(sums))
            sums = list(flat.split([len(part) for part in sums]))
        for router, part in zip(self.routers, sums, strict=True):
            router.absorb(part, task)
        if noisy:
            cover(self.secret, self.routers, task, self.marks, self.config.noise)
        self.drop_pending()

    def next_task(self, rank: int | None) -> None:
        for update in self.updates.values():
            fresh = update.fresh_block(self.config, rank or self.config.r)
            blocks = update.blocks()
            like = {n: torch.zeros_like(getattr(blocks[0], n)) for n in ("mean", "variance")}
            update.set_blocks([*blocks, fresh._replace(**like)])

    def class_features(self, x: Tensor) -> Tensor:
        """For a text, take the mean of its tokens, which a wrong route moves less than any one.

        A method that merges cannot do so, since a plain model's head reads one token.
        """
        call, model = calls.current(self), cast(Any, self.model)
        if call.tokens is None or call.hidden is None or model.config.is_encoder_decoder:
            return x
        mean = call.pool(call.hidden, "The backbone").to(x)
        return mean if x.ndim == 2 else mean[:, None].expand(-1, x.shape[1], -1)

    @contextmanager
    def as_closed(self, closing: Tensor) -> Iterator[None]:
        self.closed_only = True
        try:
            yield
        finally:
            self.closed_only = False

    def stats(self) -> dict[str, float]:
        shares = [float(share) for share in self.shares.values()]
        return {"own_block_share": sum(shares) / len(shares)} if shares else {}


register("PFD", PFDConfig, PFD)
