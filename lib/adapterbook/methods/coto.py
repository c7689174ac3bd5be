r"""CoTo: switch adapters on gradually (Zhuang et al., ICML 2025, arXiv 2506.05713).

At each step, block :math:`l` computes :math:`y = Wx + \delta_l \, \Delta W x` with
:math:`\delta_l \sim \mathrm{Bernoulli}(p)`, where :math:`p` climbs to 1. Nothing is rescaled, and
what is saved is an ordinary adapter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn

from adapterbook.errors import InputError, unknown
from adapterbook.methods.base import Driven, Step
from adapterbook.methods.bridge import adapted_modules, base_of, call_without_adapter, method_of
from adapterbook.methods.layers import AdaptedLayer
from adapterbook.methods.options import Index, PositiveShare, Share, check_fields
from adapterbook.methods.targets import block_of
from adapterbook.methods.wrapping import Wrap, connect_checkpoints

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda u: u,
    "sine": lambda u: math.sin(math.pi * u / 2),
    "exponential": lambda u: math.expm1(u) / math.expm1(1),
}
#: LoRA's initialisations that leave the base weights alone. PiSSA and its kin do not.
KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, kw_only=True)
class CoTo:
    """CoTo's gates, for a LoRA, DoRA or HiRA model.

    Beyond the paper, they also gate AdaMSS, and the current task's block of SD-LoRA or PFD.

    Args:
        schedule: The shape of the probability's climb.
        ramp: The share of the run over which it climbs to 1.
        start: The probability at the first step.
        group: What shares a gate: all adapted modules of a transformer block, or each module alone.
        seed: Seeds the draws. By default ``Trainer``'s seed, or 0 in a loop of your own.
    """

    schedule: Literal["linear", "sine", "exponential"] = "linear"
    ramp: PositiveShare = 0.75
    start: Share = 0.0
    group: Literal["block", "module"] = "block"
    seed: Index | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def probability(self, step: int, total_steps: int) -> float:
        """Return the chance that a gate is on, once ``step`` steps are done."""
        climbed = step / math.ceil(round(self.ramp * total_steps, 9))
        if climbed >= 1:
            return 1.0
        return self.start + (1 - self.start) * _SCHEDULES[self.schedule](climbed)


def draw(groups: int, p: float, seed: int, step: int) -> np.ndarray:
    """Draw independent gates, given that at least one is on.

    The first gate that is on follows a truncated geometric law and those after it are free, so
    nothing is drawn twice, and ``p = 0`` turns on exactly one.
    """
    rng = np.random.default_rng([seed, step])
    odds = (1 - p) ** np.arange(groups, dtype=float)
    first = rng.choice(groups, p=odds / odds.sum())
    on = rng.random(groups) < p
    on[:first], on[first] = False, True
    return on


class Gates(Driven):
    """CoTo at work on one model. A draw holds for a whole optimiser step."""

    title = "CoTo"
    needs_train_mode = True

    def __init__(self, model: nn.Module, coto: CoTo) -> None:
        self.coto, self.p, self.model = coto, 1.0, base_of(model)
        # Trained token embeddings are no more an adapter than a head is.
        layers = adapted_modules(model).items()
        self.layers = {n: layer for n, layer in layers if not n.endswith(".token_adapter")}
        _check_gateable(model, self.layers)
        self.groups: dict[str, list[str]] = {}
        for name in self.layers:
            group = (block_of(name) or name) if coto.group == "block" else name
            self.groups.setdefault(group, []).append(name)
        self.off: set[str] = set()
        #: Whether each layer is on. A compiled model reads this, so one graph serves every draw.
        self.on = torch.ones(len(self.layers), dtype=torch.bool)
        self.wraps = [
            Wrap(layer, "forward", partial(self._gate, name, layer, on))
            for (name, layer), on in zip(self.layers.items(), self.on.split(1), strict=True)
        ] + connect_checkpoints(self.model)
        vars(self.model)["coto_gates"] = self
        # PEFT copies these tags into the model card. The class may have a list that all share.
        tags = {"coto", *(getattr(self.model, "model_tags", None) or ())}
        vars(self.model)["model_tags"] = sorted(tags)

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for layer in self.layers.values() for parameter in layer.parameters()]

    def is_merged(self) -> bool:
        return any(layer.merged for layer in self.layers.values())

    def on_missing_hooks(self) -> None:
        gated = self.ran_in_train_mode and bool(self.off)
        self.remove()
        if gated:
            self.model.zero_grad()
            raise InputError(
                "These gradients came through the gates of an unfinished CoTo run, which has "
                "another optimiser. No weight has moved, and the gates are now off: start again, "
                "with adapterbook.attach or adapterbook.Callback if you want CoTo."
            )

    def begin_step(self, step: Step) -> None:
        self.p = self.coto.probability(step.done, step.total)
        gates = draw(len(self.groups), self.p, self.coto.seed or 0, step.done)
        groups = zip(self.groups.values(), gates, strict=True)
        self.off = {name for names, on in groups if self.wraps and not on for name in names}
        self.on.copy_(torch.tensor([name not in self.off for name in self.layers]))

    def before_update(self, step: Step) -> None:
        # A gradient that was zeroed in place would let momentum and decay move a skipped adapter.
        for layer in (self.layers[name] for name in self.off if self.layers[name].training):
            for name, parameter in layer.named_parameters():
                # SD-LoRA's magnitudes serve the old directions too, which stay on.
                if not (name.startswith("base_layer.") or name.endswith(".alpha")):
                    parameter.grad = None

    def stats(self) -> dict[str, float]:
        return {"p": self.p}

    def remove(self) -> None:
        """Take the gates off."""
        for wrap in self.wraps:
            wrap.remove()
        self.wraps, self.off = [], set()
        self.ran = False
        if vars(self.model).get("coto_gates") is self:
            del self.model.coto_gates

    def _gate(self, name: str, layer: Any, on: Tensor, forward: Any, inputs: Any) -> Tensor:
        self.on_forward(layer.training)
        if not layer.training or layer.merged:
            return forward(**inputs)
        if torch.compiler.is_compiling():
            return _either(on[0], layer, forward, inputs)
        return _skip(layer, forward, inputs) if name in self.off else forward(**inputs)


def _skip(layer: Any, forward: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
    if isinstance(layer, AdaptedLayer):
        return forward(**inputs, skip=True)
    return call_without_adapter(layer, forward, inputs)


def _either(on: Tensor, layer: Any, forward: Callable[..., Tensor], inputs: Any) -> Tensor:
    """Gate a layer without a branch. A plain LoRA is scaled, and any other is run both ways."""
    if not isinstance(layer, lora.Linear) or layer.lora_variant:
        y = forward(**inputs)
        return y.where(on.to(y.device), _skip(layer, forward, inputs))
    scaling = layer.scaling
    layer.scaling = {name: scale * on for name, scale in scaling.items()}
    try:
        return forward(**inputs)
    finally:
        layer.scaling = scaling


def remove_gates(model: nn.Module) -> None:
    """Take off any gates that an earlier run, perhaps an interrupted one, has left on a model."""
    if (gates := vars(base_of(model)).get("coto_gates")) is not None:
        gates.remove()


@contextmanager
def switched_off(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Make the named modules act as their base layers, in train and eval mode alike."""
    layers = adapted_modules(model)
    with ExitStack() as stack:
        for name in names:
            if name not in layers:
                raise unknown("adapted module", name, layers)
            if layers[name].merged:
                raise InputError("A merged adapter cannot be switched off. Unmerge it first.")
            skip = partial(call_without_adapter, layers[name])
            stack.callback(Wrap(layers[name], "forward", skip).remove)
        yield


def _check_gateable(model: nn.Module, layers: dict[str, Any]) -> None:
    if not layers or not getattr(method_of(model), "gateable", True):
        raise InputError(
            "CoTo gates LoRA, DoRA or HiRA, and also AdaMSS, SD-LoRA or PFD. Use get_peft_model "
            "with one of them."
        )
    for name, layer in layers.items():
        if isinstance(layer.base_layer, nn.MultiheadAttention):
            raise InputError(
                f"CoTo cannot gate {name}, a MultiheadAttention. Target linear layers."
            )
    configs = getattr(base_of(model), "peft_config", {})
    for name in next(iter(layers.values())).active_adapters:
        start = getattr(configs.get(name), "init_lora_weights", True)
        if start not in KEEP_BASE:
            raise InputError(
                f"init_lora_weights={start!r} moves part of each weight into the adapter, so a "
                "closed gate would not give the pretrained layer. Use LoRA's default with CoTo."
            )
