"""PFD's state during one call: its prompts, and the routes worked out from them.

Routes are computed once, from the prompt. They then follow the call wherever it goes on: through
the steps of ``generate``, with a cache or an encoder's output, and into recomputed checkpoints.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from adapterbook.errors import InputError
from adapterbook.methods.base import precise
from adapterbook.methods.pfd.layout import over_frames, prompt_reader, text_tower
from adapterbook.methods.pfd.prompts import Packing, prompt_mask, unpack
from adapterbook.methods.wrapping import Wrap

_CURRENT: ContextVar["Call | None"] = ContextVar("pfd_call", default=None)
#: Under this name, a cache or an encoder's output carries the routes that made it.
_TAG = "pfd_routes"
#: The functions by which Transformers' layers, and FSDP's wrappers, checkpoint activations.
_CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")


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
    #: Whether it is routed as in training. A reference model is too, though it learns nothing.
    training: bool = False
    packing: Packing | None = None
    #: How many tokens ``generate`` was given. Its first pass may hold guessed ones after them.
    length: int | None = None
    #: How many rows the model was given.
    batch: int | None = None
    base_only: bool = False
    #: Its tokens or their embeddings, and by layer the features and spread that await a gradient.
    tokens: Tensor | None = None
    features: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    #: What the backbone made of each token.
    hidden: Tensor | None = None

    def pool(self, y: Tensor, name: str, largest: bool = False) -> Tensor:
        """Average a layer's output over each example's prompt, or take its ``largest`` values."""
        if y.ndim == 2 and len(y) == self.batch and self.packing is None:
            return precise(y)  # the model has pooled it
        # Flattened tokens, and the windows of an image, lie example by example.
        folds = self.batch and not len(y) % self.batch and (y.ndim == 2 or self.tokens is None)
        y = y.reshape(self.batch if self.batch and folds else len(y), -1, y.shape[-1])
        strange = self.batch not in (None, len(y))
        if self.packing is not None and not strange:
            y = self.packing.prompts(y)
        y, mask = precise(y)[:, : self.length], self.mask
        mask = None if mask is None else mask[:, : self.length]
        if strange or max(self.length or 0, 0 if mask is None else mask.shape[1]) > y.shape[1]:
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

    def beside(self, gates: Tensor, x: Tensor) -> Tensor:
        """Lay ``(examples, q)`` gates out so that each token of ``x`` meets its example's."""
        if self.packing is not None:
            return gates[self.packing.owners.to(gates.device)].view(*x.shape[:-1], -1)
        return spread(gates, len(x)).view(len(x), *[1] * (x.ndim - 2), -1)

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
        if (tower := text_tower(model)) is not prompt_reader(model):
            self.wraps.append(Wrap(tower, "forward", self._forward, keywords))
        for name, module in model.named_modules():
            if getattr(module, "share_att_key", False):
                by_route = partial(_by_route, f"{name}.")
                self.wraps.append(Wrap(module, "disentangled_attention_bias", by_route))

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
        given = _first(inputs, "input_ids", "inputs_embeds", "pixel_values")
        call.batch = None if given is None else len(given)
        if call.tokens is not None and call.tokens.ndim > 2 and not self.causal:
            call.tokens = _first(inputs, "inputs_embeds", "input_ids")  # choices are now rows
        if call.mask is None:  # `generate` may have inferred one from the padding
            call.mask = prompt_mask(None, inputs.get("attention_mask"), None)
        call.mask = over_frames(prompt_reader(self.model), call.mask)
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
        tokens = _first(inputs, "inputs_embeds", "input_ids", "inputs")
        length = tokens.shape[1] if tokens is not None and generating and self.causal else None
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
        if method.routers:
            method.check_means(learning)
        call = Call(method, None, learning, length=length, tokens=tokens)
        scores_answers = self.model.training and not generating and labels is not None
        call.training = learning or scores_answers
        positions, attention = inputs.get("position_ids"), inputs.get("attention_mask")
        if attention is None and positions is not None and (positions[..., 1:] == 0).any():
            if not self.causal or generating or tokens is None:
                raise InputError(
                    "PFD takes packed rows only to train or score a decoder. Pad them."
                )
            starts = positions.reshape(-1, *positions.shape[-2:])[0].expand(tokens.shape[:2]) == 0
            starts[:, 0] = True
            call.mask, call.packing = unpack(starts, given, labels)
            call.tokens = call.packing.prompts(tokens)
        elif self.causal or given is not None or getattr(attention, "ndim", 2) == 2:
            call.mask = prompt_mask(given, attention, labels)
        return call

    @contextmanager
    def _binding_checkpoints(self, call: Call) -> Iterator[None]:
        """Make checkpointed layers recompute with this call's routes, whatever runs meanwhile."""
        layers = [m for m in self.checkpointed if m.gradient_checkpointing]
        layers += self.model.modules() if call.method.fsdp_root else ()
        plain = {(m, n): vars(m)[n] for m in layers for n in _CHECKPOINTS if n in vars(m)}
        for (layer, name), checkpoint in plain.items():
            setattr(layer, name, partial(_checkpoint_in, call, checkpoint))
        try:
            yield
        finally:
            for (layer, name), checkpoint in plain.items():
                setattr(layer, name, checkpoint)


@contextmanager
def _serving(call: Call) -> Iterator[None]:
    token = _CURRENT.set(call)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _checkpoint_in(call: Call, checkpoint: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_serving(call)(run), *args, **kwargs)


def _by_route(prefix: str, bias: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
    """Have DeBERTa project its one table of positions anew for each run of equal routes."""
    call = _CURRENT.get()
    gates = {n: g for n, g in call.gates.items() if n.startswith(prefix)} if call else {}
    if call is None or not gates:
        return bias(**inputs)
    joined = torch.cat(list(gates.values()), dim=1)
    heads, parts, start = len(inputs["query_layer"]) // len(joined), [], 0
    for count in joined.unique_consecutive(dim=0, return_counts=True)[1].tolist():
        rows = slice(start * heads, (start + count) * heads)
        own = {name: inputs[name][rows] for name in ("query_layer", "key_layer")}
        with _serving(replace(call, gates={n: g[start, None] for n, g in gates.items()})):
            parts.append(bias(**inputs | own))
        start += count
    return torch.cat(parts)


def _first(inputs: dict[str, Any], *names: str) -> Tensor | None:
    return next((inputs[name] for name in names if inputs.get(name) is not None), None)


def _parts(bundle: Any) -> list[Any]:
    """The values in a model's inputs or outputs."""
    if isinstance(bundle, Mapping):
        return list(bundle.values())
    return list(bundle) if isinstance(bundle, tuple | list) else []


def _hidden(output: Any) -> list[Tensor]:
    return [part for part in _parts(output)[:1] if isinstance(part, Tensor)]


def _caches(bundle: Any) -> list[Any]:
    return [part for part in _parts(bundle) if isinstance(part, Cache)]
