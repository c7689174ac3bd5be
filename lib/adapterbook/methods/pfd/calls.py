"""PFD's state during one call: where the prompt ends, and the routes worked out from it.

Routes are computed once, from the prompt. They then follow the call wherever it goes on: through
the steps of ``generate``, with a cache or an encoder's output, and into recomputed checkpoints.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache

from adapterbook.errors import InputError
from adapterbook.methods.base import precise
from adapterbook.methods.wrapping import Wrap

_CURRENT: ContextVar["Call | None"] = ContextVar("pfd_call", default=None)
#: Under this name, a cache or an encoder's output carries the routes that made it.
_TAG = "pfd_routes"


@dataclass(eq=False)
class Call:
    """One forward pass, or one whole generation."""

    method: Any
    #: 1 on prompt tokens, ``(batch, tokens)``. With ``None``, every token is prompt.
    mask: Tensor | None
    #: Whether its features join the open task's means.
    learning: bool
    routes: dict[str, Tensor] = field(default_factory=dict)
    gates: dict[str, Tensor] = field(default_factory=dict)
    #: How many tokens ``generate`` was given. Its first pass may hold guessed ones after them.
    length: int | None = None
    batch: int | None = None
    base_only: bool = False
    #: Its tokens or their embeddings, and by layer the features and spread that await a gradient.
    tokens: Tensor | None = None
    features: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    #: What the backbone made of each token.
    hidden: Tensor | None = None

    def pool(self, y: Tensor, name: str, largest: bool = False) -> Tensor:
        """Average a layer's output over each example's prompt, or take its ``largest`` values."""
        y = precise(y).reshape(len(y), -1, y.shape[-1])[:, : self.length]
        mask = None if self.mask is None else self.mask[:, : self.length]
        too_short = max(self.length or 0, 0 if mask is None else mask.shape[1]) > y.shape[1]
        if too_short or self.batch not in (None, len(y)):
            raise InputError(
                f"{name} does not see each example's whole prompt at once, which PFD needs. "
                "Leave it out of target_modules, and do not feed the prompt in chunks."
            )
        if mask is None:
            return y.amax(1) if largest else y.mean(1)
        mask = spread(mask.to(y.device), len(y))
        mask = F.pad(mask, (0, y.shape[1] - mask.shape[1]))[..., None]
        if largest:
            return y.masked_fill(~mask, -torch.inf).amax(1)
        return torch.where(mask, y, 0).sum(1) / mask.sum(1)

    def route_of(self, name: str) -> Tensor:
        """Return the weights of a layer that has already read the prompt."""
        if name not in self.routes:
            raise InputError(
                "PFD has no routes for this call. Pass input_ids, or the encoder_outputs that "
                "this model's encoder returned."
            )
        return self.routes[name]


def under_way() -> Call | None:
    """Return the call that is being served, if any is."""
    return _CURRENT.get()


def current(method: Any) -> Call:
    """Return the call that ``method`` is serving."""
    call = _CURRENT.get()
    if call is None or call.method is not method:
        raise InputError(
            "A PFD layer ran outside a call to its model. Call the model, its backbone or its "
            "encoder, and checkpoint activations through Transformers."
        )
    return call


def spread(rows: Tensor, batch: int) -> Tensor:
    """Repeat each example's row for its beams or samples, which stay next to each other."""
    if batch % len(rows):
        raise InputError(f"Routes for {len(rows)} prompts cannot serve a batch of {batch}.")
    return rows if len(rows) == batch else rows.repeat_interleave(batch // len(rows), dim=0)


def prompt_reader(model: Any) -> nn.Module:
    """Return the part of a model that reads the prompt: its encoder, or else its backbone."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return model.get_encoder()
    return getattr(model, "base_model", model)


class Calls:
    """Opens a :class:`Call` at whichever way into the model comes first."""

    def __init__(self, model: Any, active: Callable[[], Any]) -> None:
        self.model, self.active = model, active
        generates = hasattr(model, "generate") and getattr(model, "can_generate", bool)()
        self.causal = generates and not model.config.is_encoder_decoder
        self.checkpointed = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
        keywords = ("prompt_mask",)
        self.wraps = [
            Wrap(prompt_reader(model), "forward", self._read, keywords),
            Wrap(model, "forward", self._forward, keywords),
        ]
        if generates:
            self.wraps.append(Wrap(model, "generate", self._generate, keywords))

    def _generate(self, generate: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._call(inputs, generating=True):
            return generate(**inputs)

    def _forward(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._call(inputs):
            return forward(**inputs)

    def _read(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._call(inputs) as call:
            if call is None:
                return forward(**inputs)
            if not call.routes:
                self._see_prompt(call, forward, inputs)
            output = forward(**inputs)
            call.hidden = next(iter(_hidden(output)), None)
            for carrier in [*_hidden(output), *_caches(output)]:
                setattr(carrier, _TAG, call.routes)
            return output

    def _see_prompt(self, call: Call, forward: Callable[..., Any], inputs: dict[str, Any]) -> None:
        tokens = [inputs.get(name) for name in ("input_ids", "inputs_embeds", "pixel_values")]
        call.batch = next((len(tensor) for tensor in tokens if tensor is not None), None)
        if call.mask is None:  # `generate` may have inferred one from the padding
            call.mask = _prompt_mask(None, inputs.get("attention_mask"), None)
        if call.method.config.features == "base":
            uncached = {k: v for k, v in inputs.items() if not isinstance(v, Cache)}
            call.base_only = True
            with torch.no_grad():
                forward(**uncached)
            call.base_only = False

    @contextmanager
    def _call(self, inputs: dict[str, Any], generating: bool = False) -> Iterator[Call | None]:
        given, method, outer = inputs.pop("prompt_mask", None), self.active(), _CURRENT.get()
        if method is None or (outer is not None and outer.method is method):
            yield outer if method else None
            return
        call = self._open(method, inputs, given, generating)
        try:
            with _serving(call), self._binding_checkpoints(call):
                yield call
        finally:
            call.hidden = None  # its graph holds the call, and no collector sees such a cycle
        if method.log is not None:
            method.log.append(call.routes)

    def _open(self, method: Any, inputs: dict[str, Any], given: Any, generating: bool) -> Call:
        tokens = [inputs.get(name) for name in ("inputs_embeds", "input_ids", "inputs")]
        lengths = (tensor.shape[1] for tensor in tokens if tensor is not None)
        length = next(lengths, None) if generating and self.causal else None
        filled = [cache for cache in _caches(inputs) if cache.get_seq_length() > 0]
        if carriers := [*_hidden(inputs.get("encoder_outputs")), *filled]:
            routes = next((getattr(c, _TAG) for c in carriers if hasattr(c, _TAG)), None)
            if length and any(cache.get_seq_length() < length - 1 for cache in filled):
                raise InputError(
                    "PFD routes by the whole prompt, so prompts cannot share a cached prefix. "
                    "Generate without that cache."
                )
            if routes is None:
                raise InputError(
                    "This cache or encoder output was not made by this PFD model, so it carries "
                    "no routes. Pass the whole prompt instead."
                )
            return Call(method, None, False, routes)
        learning = self.model.training and torch.is_grad_enabled() and not generating
        labels = inputs.get("labels") if self.causal else None
        if self.causal and learning and labels is None and given is None:
            raise InputError(
                "PFD must know where the prompt ends, or the answer leaks into its routes. Pass "
                "labels that are -100 on the prompt, or a prompt_mask that is 1 on it. (Trainer "
                "withholds labels under label smoothing or a custom loss.)"
            )
        positions, attention = inputs.get("position_ids"), inputs.get("attention_mask")
        if attention is None and positions is not None and (positions[..., 1:] == 0).any():
            raise InputError("PFD routes each example apart, so pad a batch instead of packing it.")
        if method.routers:
            method.check_means(learning)
        mask, text = _prompt_mask(given, attention, labels), (t for t in tokens if t is not None)
        return Call(method, mask, learning, length=length, tokens=next(text, None))

    @contextmanager
    def _binding_checkpoints(self, call: Call) -> Iterator[None]:
        """Make checkpointed layers recompute with this call's routes, whatever runs meanwhile."""
        layers = [m for m in self.checkpointed if m.gradient_checkpointing]
        plain = [vars(layer).get("_gradient_checkpointing_func") for layer in layers]
        for layer, checkpoint in zip(layers, plain, strict=True):
            layer._gradient_checkpointing_func = partial(_checkpoint_in, call, checkpoint)
        try:
            yield
        finally:
            for layer, checkpoint in zip(layers, plain, strict=True):
                layer._gradient_checkpointing_func = checkpoint


@contextmanager
def _serving(call: Call) -> Iterator[None]:
    token = _CURRENT.set(call)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _checkpoint_in(call: Call, checkpoint: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_serving(call)(run), *args, **kwargs)


def _parts(bundle: Any) -> list[Any]:
    """The values in a model's inputs or outputs."""
    if isinstance(bundle, Mapping):
        return list(bundle.values())
    return list(bundle) if isinstance(bundle, tuple | list) else []


def _hidden(output: Any) -> list[Tensor]:
    return [part for part in _parts(output)[:1] if isinstance(part, Tensor)]


def _caches(bundle: Any) -> list[Any]:
    return [part for part in _parts(bundle) if isinstance(part, Cache)]


def _prompt_mask(given: Any, attention: Any, labels: Tensor | None) -> Tensor | None:
    """Mark the real tokens that come before the answer."""
    if not (isinstance(attention, Tensor) and attention.ndim == 2):
        if attention is not None and given is None:
            raise InputError("PFD cannot read padding from this attention mask. Pass prompt_mask.")
        attention = None
    if given is None and labels is not None:
        given = (labels != -100).cumsum(1) == 0
    if given is None and attention is None:
        return None
    mask = torch.as_tensor(attention if given is None else given).bool()
    if attention is not None:
        mask = mask.to(attention.device) & attention[:, : mask.shape[1]].bool()
    if not mask.any(1).all():
        raise InputError(
            "An example has an empty prompt, so PFD has nothing to route by. Set its labels to "
            "-100 on the prompt, or pass a prompt_mask."
        )
    return mask
