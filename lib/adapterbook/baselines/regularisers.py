"""CoTo's rivals: other ways to keep a LoRA's adapters from relying on each other.

Both leave an ordinary LoRA.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from adapterbook.methods.base import Driver, Step
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.coto import switched_off
from adapterbook.methods.options import PositiveShare, Share, check_fields
from adapterbook.methods.targets import block_of


@dataclass
class ProgressiveDropout(Driver):
    """Dropout on the adapters' inputs, at a rate that falls as CoTo's probability climbs.

    Args:
        first_rate: The rate at the first step.
        last_rate: The rate once the ramp is over.
        ramp: The share of the run over which it falls.
    """

    first_rate: Share = 0.9
    last_rate: Share = 0.0
    ramp: PositiveShare = 0.75

    def __post_init__(self) -> None:
        check_fields(self)

    def begin_step(self, step: Step) -> None:
        done = min(1.0, step.done / math.ceil(round(self.ramp * step.total, 9)))
        rate = self.last_rate + (self.first_rate - self.last_rate) * (1 - done)
        for layer in adapted_modules(self.model).values():
            for name in layer.active_adapters:
                layer.lora_dropout[name] = nn.Dropout(rate)


@dataclass
class StochasticDepth(Driver):
    """CoTo's gates, with chances that are constant in time and fall with depth.

    Block ``l`` of ``L`` is on with chance ``1 - deepest * l / L``. When training ends, its update
    is multiplied by that chance. Each stack of blocks, such as a tower of CLIP, has its own depth.

    Args:
        deepest: The chance that the last block is off.
    """

    deepest: Share = 0.5

    def __post_init__(self) -> None:
        check_fields(self)
        self._gates = ExitStack()

    def chances(self) -> dict[str, float]:
        """Return the chance that each block is on."""
        stacks: dict[str, list[str]] = {}
        for block in dict.fromkeys(block_of(name) or name for name in adapted_modules(self.model)):
            stacks.setdefault(block.rpartition(".")[0], []).append(block)
        return {
            block: max(1 - self.deepest * depth / len(blocks), 1e-3)
            for blocks in stacks.values()
            for depth, block in enumerate(blocks, start=1)
        }

    def begin_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        self._scale(-1)  # undo what the end of an earlier task did

    def begin_step(self, step: Step) -> None:
        self._gates.close()
        if step.done == step.total:
            return
        chances, rng = self.chances(), np.random.default_rng([self.seed, step.done])
        on: list[str] = []
        while not on:  # with every adapter off, the loss could have no gradient
            on = [block for block, chance in chances.items() if rng.random() < chance]
        off = [name for name in adapted_modules(self.model) if (block_of(name) or name) not in on]
        self._gates.enter_context(switched_off(self.model, off))

    def end_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        self._scale(1)

    @torch.no_grad()
    def _scale(self, power: int) -> None:
        chances = self.chances()
        for name, layer in adapted_modules(self.model).items():
            for adapter in layer.active_adapters:
                layer.lora_B[adapter].weight.mul_(chances[block_of(name) or name] ** power)
