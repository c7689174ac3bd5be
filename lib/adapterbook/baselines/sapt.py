"""SAPT-LoRA (Zhao et al., ACL 2024): a LoRA for each task, mixed by one router that trains.

The router reads the maximum of a prompt's input embeddings. With replay, it is also held to the
weights that it once gave to a few prompts of each old task. These are real prompts, where the
authors generate them, and only their maxima are kept, since nothing else of them is ever read.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.baselines.o_lora import Blocks, BlocksConfig
from adapterbook.errors import InputError
from adapterbook.methods.base import generator, precise
from adapterbook.methods.bridge import register
from adapterbook.methods.options import Count, Index, NonNegative, PositiveShare
from adapterbook.methods.pfd import PFDUpdate
from adapterbook.methods.pfd import calls as pfd_calls
from adapterbook.methods.pfd.layout import prompt_reader
from adapterbook.methods.wrapping import Wrap


@dataclass
class SaptConfig(BlocksConfig):
    """SAPT-LoRA, for models that read text.

    Args:
        bottleneck: The inner width of the router.
        replay_weight: The weight of the pull to the old routes. At 0, nothing is stored.
        replay_share: The share of each task's prompts that is stored.
        seed: Seeds the choice of those.
        supervised: Store them when their task begins, and pull each to its task's own block. This
            is not the authors' method, where only the task's loss leads to a new block.
    """

    bottleneck: Count = 100
    replay_weight: NonNegative = 0.5
    replay_share: PositiveShare = 0.02
    seed: Index = 0
    supervised: bool = False
    features: ClassVar[str] = "adapted"  # PFD's layers and calls ask for these two
    detach_old: ClassVar[bool] = False


class SaptUpdate(PFDUpdate):
    """One layer's blocks. The first layer also holds the router, and what is replayed."""

    resizable = (*PFDUpdate.resizable, "old_keys", "prompts", "routes", "shares")  # type: ignore[assignment]


class Sapt(Blocks):
    """Routes each call once, where its prompt is embedded."""

    title = "SAPT"
    update_type = SaptUpdate
    mergeable = False
    routers, log = (), None  # PFD's calls ask

    def __init__(self, config: SaptConfig, model: nn.Module, bases: dict[str, nn.Module]) -> None:
        super().__init__(config, model, bases)
        self.embedding, first = _embedding(model), self.first
        width, like = self.embedding.embedding_dim, first.old_A
        first.query = nn.Sequential(
            nn.Linear(width, config.bottleneck, bias=False),
            nn.Linear(config.bottleneck, width, bias=False),
            nn.SiLU(),
            nn.LayerNorm(width),
        ).to(like)
        first.renew("key", like.new_empty(1, width).uniform_(-1, 1))
        first.register_buffer("old_keys", like.new_zeros(0, width))
        # For each stored prompt: its maximum, the route it is held to, and its share of its task.
        first.register_buffer("prompts", like.new_zeros(0, width))
        first.register_buffer("routes", like.new_zeros(0, 1))
        first.register_buffer("shares", like.new_zeros(0))

    @classmethod
    def wrap(cls, model: nn.Module, active: Callable[[], Any]) -> list[Wrap]:
        routing = Wrap(_embedding(model), "forward", partial(_embed, active))
        return [*pfd_calls.Calls(model, active).wraps, routing]

    def scores(self, maxima: Tensor) -> Tensor:
        """Return the ``(batch, tasks)`` logits of the blocks' weights."""
        keys = torch.cat([self.first.old_keys, self.first.key])
        return precise(self.first.query(maxima.to(keys)) @ keys.T) / math.sqrt(keys.shape[1])

    def penalty(self) -> Tensor | float:
        first = self.first
        if not len(first.prompts):
            return 0.0
        now = self.scores(first.prompts).log_softmax(dim=1)
        divergences = F.kl_div(now, first.routes, reduction="none").sum(dim=1)
        return self.config.replay_weight * (first.shares * divergences).sum()

    def begin_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        if self.config.replay_weight and self.config.supervised:
            self._store(prompts)

    def end_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        if self.config.replay_weight and not self.config.supervised:
            self._store(prompts)

    @torch.no_grad()
    def maxima(self, prompts: Iterable[Mapping[str, Tensor]]) -> Tensor:
        """Return what the router reads of each prompt."""
        pooled = []
        for batch in prompts:
            call = pfd_calls.Call(self, batch["attention_mask"].bool(), learning=False)
            pooled.append(call.pool(self.embedding(batch["input_ids"]), "embedding", largest=True))
        return torch.cat(pooled)

    @torch.no_grad()
    def _store(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        first, maxima = self.first, self.maxima(prompts)
        count = math.ceil(self.config.replay_share * len(maxima))
        stream = generator(self.config.seed, "replay", len(first.ranks))
        kept = maxima[torch.randperm(len(maxima), generator=stream)[:count]]
        route = self.scores(maxima).softmax(dim=1).mean(dim=0)
        if self.config.supervised:
            route = torch.eye(len(route))[-1].to(route)
        first.prompts = torch.cat([first.prompts, kept])
        first.routes = torch.cat([first.routes.view(-1, len(route)), route.expand(count, -1)])
        first.shares = torch.cat([first.shares, first.shares.new_full((count,), 1 / count)])

    def next_task(self, rank: int | None) -> None:
        super().next_task(rank)
        first = self.first
        first.old_keys = torch.cat([first.old_keys, first.key.detach()])
        first.renew("key", torch.empty_like(first.key).uniform_(-1, 1))
        first.routes = F.pad(first.routes, (0, 1))


def _embedding(model: nn.Module) -> nn.Embedding:
    found = getattr(prompt_reader(model), "get_input_embeddings", lambda: None)()
    if not isinstance(found, nn.Embedding):
        raise InputError("SAPT routes by a prompt's tokens, so it needs a model that reads text.")
    return found


def _embed(active: Callable[[], Any], embed: Callable[..., Tensor], inputs: Any) -> Tensor:
    embedded, method, call = embed(**inputs), active(), pfd_calls.under_way()
    if call is not None and call.method is method:
        if not call.routes:
            maxima = call.pool(embedded.detach(), "embedding", largest=True)
            call.routes[""] = method.scores(maxima).softmax(dim=1)
        if not call.gates:  # here, since a checkpointed layer must do the same work both times
            first = method.first
            gate = (call.routes[""] * first.scales).repeat_interleave(first.ranks, dim=1)
            call.gates.update(dict.fromkeys(method.updates, gate))
    return embedded


register("SAPT", SaptConfig, Sapt)
