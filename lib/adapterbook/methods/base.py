"""What a method is made of: an :class:`Update` for each layer, and a :class:`Method` over them."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.targets import check_experts, find_targets
from adapterbook.methods.weights import matrix
from adapterbook.methods.wrapping import Wrap

_DRIVEN: "WeakValueDictionary[int, Driven]" = WeakValueDictionary()
HALF = (torch.float16, torch.bfloat16)


def precise(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in float32, or in float64 if it already is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def at_least_float32(move: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make a module's ``to`` change the device alone, where it would also halve the precision."""
    return lambda tensor: tensor.to(new.device) if (new := move(tensor)).dtype in HALF else new


class Unhalved(nn.Parameter):
    """A parameter that stays in float32 when its ``data`` is set to a half-precision copy.

    TRL does that to whatever trains on a quantised base. It would round LIFT's steps away.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name == "data" and value.dtype in HALF):
            super().__setattr__(name, value)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and put back each module's mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def generator(seed: int, name: str, step: int = 0) -> torch.Generator:
    """Return a private random stream that is the same on every rank and after every resume."""
    state = np.random.SeedSequence([seed, zlib.crc32(name.encode()), step]).generate_state(1)
    return torch.Generator().manual_seed(int(state[0]))


def distributed() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def take_from_first_rank(updates: Iterable[nn.Module]) -> None:
    """Load the first rank's tensors, whatever their sizes, into every other rank's updates."""
    for update in updates if distributed() else ():
        state = {name: of_rank(tensor) for name, tensor in update.state_dict().items()}
        if dist.get_rank() > 0:
            update.load_state_dict(state)


def of_rank(own: Tensor, rank: int = 0) -> Tensor:
    """Return what one rank, by default the first, has in place of this tensor."""
    if not distributed():
        return own
    device = "cuda" if own.is_cpu and dist.get_backend() == "nccl" else own.device
    dist.broadcast(shape := torch.tensor(own.shape, dtype=torch.long, device=device), src=rank)
    if dist.get_rank() == rank:
        tensor = own.to(device).contiguous()
    else:
        tensor = own.new_empty(shape.tolist(), device=device)
    if tensor.numel():
        dist.broadcast(tensor, src=rank)
    return tensor


def randomised_svd(weight: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Approximate the top ``rank`` terms ``(U, S, Vh)``, from a private random stream."""
    devices = [weight.device] if weight.is_cuda else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        left, values, right = torch.svd_lowrank(weight, q=min(2 * rank, *weight.shape), niter=8)
    return left[:, :rank], values[:rank], right[:, :rank].T


def lora_down(rank: int, like: Tensor) -> Tensor:
    """Draw LoRA's ``A``, shape ``(rank, in)``, for an ``(out, in)`` weight."""
    bound = like.shape[1] ** -0.5
    return like.new_empty(rank, like.shape[1]).uniform_(-bound, bound)


def add_low_rank(y: Tensor, hidden: Tensor, up: Tensor) -> Tensor:
    """Return ``y + hidden @ up.T`` from one product, in the precision of ``y``."""
    flat = torch.addmm(y.flatten(0, -2).to(up.dtype), hidden.flatten(0, -2), up.T)
    return flat.view(y.shape).to(y.dtype)


class ExactLayout(nn.Module):
    """A module whose copies ignore whatever is written into their ``layout`` buffers in place.

    An EMA over buffers or over ``state_dict()`` computes ``0.999 * 10 + 0.001 * 10``, and stores 9.
    """

    layout: ClassVar[tuple[str, ...]] = ("shape", "ranks")
    #: In a copy, what those buffers should hold.
    _exact: dict[str, Tensor] | None = None

    def _remember(self) -> None:
        buffers = self._buffers.items()
        self._exact = {n: b.clone() for n, b in buffers if n in self.layout and b is not None}

    def _restore(self) -> None:
        self._buffers.update({name: getattr(self, name).clone() for name in self._exact or ()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._exact is None:
            self._remember()

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if self._exact and name in self._exact:
            return self._exact[name].to(value.device)
        return value

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)  # assigning to a buffer comes here too
        if self._exact and name in self._exact:
            self._exact[name] = tensor.clone()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        for name in self._exact or ():
            if prefix + name in destination:
                destination[prefix + name] = getattr(self, name).clone()

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restore()
        is_copy, self._exact = self._exact is not None, None
        super()._load_from_state_dict(*args)
        if is_copy:
            self._remember()


class Resizable(nn.Module):
    """A module whose ``resizable`` tensors take the shape of whatever is loaded into them."""

    resizable: ClassVar[tuple[str, ...]] = ()
    #: Those of them that a file of format 1 lacks. They then load as empty.
    since_format_2: ClassVar[tuple[str, ...]] = ()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        mine = any(prefix + name in state for name in self._parameters)
        for name in self.resizable if mine else ():
            if (own := getattr(self, name, None)) is None:
                continue
            if not own.numel():  # Accelerate leaves empty tensors out of its checkpoints
                state.setdefault(prefix + name, own)
            elif name in self.since_format_2:
                state.setdefault(prefix + name, own.new_empty(0))
            if (saved := state.get(prefix + name, own)).shape != own.shape:
                own.data, own.grad = own.new_empty(saved.shape), None
        super()._load_from_state_dict(state, prefix, *args)
        if mine:
            self.loaded()

    def loaded(self) -> None:
        """Rebuild whatever is derived from the stored tensors."""

    def renew(self, name: str, value: Tensor) -> None:
        """Replace a parameter, marking the old one so that an optimiser that holds it is caught."""
        if (old := getattr(self, name, None)) is not None:
            old.retired, old.grad = True, None
        kind = Unhalved if isinstance(old, Unhalved) else nn.Parameter
        setattr(self, name, kind(value.detach().clone()))


class Update(ExactLayout, Resizable):
    """One adapter's change to one linear layer. It never alters that layer.

    Whatever is frozen must be a buffer, since PEFT turns every parameter of an active adapter on.
    """

    method: Any

    def __init__(self, config: Any, base: nn.Module, name: str) -> None:
        super().__init__()
        self.name = name
        weight = matrix(base)
        self.register_buffer("shape", torch.tensor(weight.shape, device=weight.device))

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        """Return the adapted layer's output."""
        raise NotImplementedError

    def skipped(self, base: nn.Module, x: Tensor) -> Tensor:
        """Return the output while CoTo's gate is off: without what the current task has added."""
        return base(x)

    def factors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return ``(A, B, bias)``, such that the update adds ``B A x + bias``."""
        raise InputError(
            f"{self.method.title} is not one low-rank update, so it has no LoRA form. "
            "Save it with save_pretrained."
        )

    def merged(self, base: Any) -> tuple[Tensor, Tensor | None]:
        """Return the weight ``(out, in)`` and bias of the adapted layer, in full precision."""
        down, up, bias = self.factors()
        weight = torch.addmm(matrix(base).to(up.dtype), up, down)
        return weight, base.bias if bias is None else base.bias + bias

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(at_least_float32(fn), recurse)


@dataclass
class Step:
    """The optimiser step that is under way."""

    optimizer: torch.optim.Optimizer
    #: Steps completed before this one.
    done: int
    total: int
    #: Whatever a method keeps here is saved and restored with the optimiser.
    memory: dict[str, Any] = field(default_factory=dict)


class Driven:
    """Something that acts between optimiser steps."""

    title: ClassVar[str]
    #: Whether a forward pass since its last step had gradients, and whether in train mode.
    ran = ran_in_train_mode = False
    #: The base model.
    model: nn.Module

    def __new__(cls, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls)
        _DRIVEN[id(self)] = self
        return self

    @property
    def needs_train_mode(self) -> bool:
        """Whether it does its work only in train mode."""
        return False

    def parameters(self) -> list[nn.Parameter]:
        """Return the parameters that it concerns."""
        raise NotImplementedError

    def is_merged(self) -> bool:
        """Whether any of its layers has an adapter merged into it, and so passes no gradient."""
        raise NotImplementedError

    def on_forward(self, training: bool) -> None:
        """Note a forward pass, which an optimiser step may follow if it has gradients."""
        if torch.is_grad_enabled():
            self.ran = True
            if training:  # a compiled model that read the old value would depend on it
                self.ran_in_train_mode = True

    def on_any_step(self) -> None:
        """Act after each step of an optimiser that trains it, whether or not that has hooks."""

    def on_missing_hooks(self) -> None:
        """Act before a step of an optimiser that trains it and has no hooks."""

    def begin_step(self, step: Step) -> None:
        """Prepare for a step, before its first forward pass."""

    def before_update(self, step: Step) -> None:
        """Act just before the optimiser moves the weights."""

    def after_update(self, step: Step) -> None:
        """Act just after it, with the gradients unscaled and still in place."""

    def stats(self) -> dict[str, float]:
        """Return numbers worth logging."""
        return {}

    def penalty(self) -> Tensor | float:
        """Return what a run adds to the task's loss. Only some baselines add anything."""
        return 0.0

    def begin_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        """Act before a run trains a task, given batches of that task's inputs."""

    def end_task(self, prompts: Iterable[Mapping[str, Tensor]]) -> None:
        """Act once a run has trained the task, given the same."""


def in_training() -> list[Driven]:
    """Return whatever has taken part in a forward pass with gradients since its last step."""
    return [each for each in list(_DRIVEN.values()) if each.ran]


class Driver(Driven):
    """A way to train one of PEFT's own adapters. It is a dataclass, whose fields are options."""

    @classmethod
    def configure(cls, options: dict[str, Any], steps: int) -> dict[str, Any]:
        """Complete the arguments of the adapter's config, for a task of so many steps."""
        return options

    def on(self, model: Any, seed: int) -> Self:
        """Take the PEFT model to act on, and the run's seed."""
        self.model, self.seed = model, seed
        return self


class Method(Driven):
    """One adapter on one model: its layers' updates, and what they share."""

    update_type: ClassVar[type[Update]]
    default_targets: ClassVar[tuple[str, ...]] = ("query", "value")
    #: Whether it learns tasks in turn, and so has a head that can grow.
    continual: ClassVar[bool] = False
    mergeable: ClassVar[bool] = True
    #: Whether it can train under CoTo's gates.
    gateable: ClassVar[bool] = False
    #: Whether what it stores is wrong for any other weights, even a fine-tuned copy of its base.
    needs_its_base: ClassVar[bool] = False
    #: Whether forward passes now serve only to take its statistics, so its head may lack means.
    collecting = False
    #: What its file holds of the base model, if that was read before FSDP sharded it.
    of_base: dict[str, Tensor] | None = None

    def __init__(self, config: Any, model: nn.Module, bases: dict[str, nn.Module]) -> None:
        self.config, self.model, self.bases = config, model, bases
        self.updates: dict[str, Any] = {
            name: self.update_type(config, base, name) for name, base in bases.items()
        }
        for update in self.updates.values():
            update.method = self
        self.first = next(iter(self.updates.values()))
        self.head: Any = None

    @property
    def fsdp_root(self) -> nn.Module | None:
        """The PEFT model, if FSDP shards it. All ranks must then call it together, and no part."""
        return vars(self.model).get("fsdp_root")

    @property
    def needs_hooks(self) -> bool:
        """Whether training it without :func:`adapterbook.attach` would be a mistake."""
        return False

    def is_merged(self) -> bool:
        return any(getattr(self.model.get_submodule(name), "merged", False) for name in self.bases)

    def on_missing_hooks(self) -> None:
        if self.needs_hooks:
            raise InputError(
                f"{self.title} acts between optimiser steps. Give Trainer "
                "callbacks=[adapterbook.Callback()], or call "
                "adapterbook.attach(model, optimizer, total_steps) before your loop."
            )

    @classmethod
    def targets(cls, model: nn.Module, config: Any) -> list[str]:
        """Name the layers that a config asks for, or refuse those that it cannot adapt."""
        check_experts(model, config.target_modules)
        return find_targets(model, config.target_modules, cls.default_targets)

    @classmethod
    def wrap(cls, model: nn.Module, active: Callable[[], Any]) -> list[Wrap]:
        """Wrap the model's calls, once for all adapters. ``active()`` gives the method in use."""
        return []

    def initialise(self) -> None:
        """Do the costly part of the set-up, unless loaded weights have made it needless."""

    def agree(self) -> None:
        """Take from the first rank whatever the set-up may have computed differently on each."""

    def check_optimizer(self, optimizer: Any) -> None:
        """Refuse an optimiser under which it would train wrongly."""

    def inherit(self, other: Self) -> None:
        """Start such that copying the parameters of ``other`` gives the same model as ``other``.

        TRL makes its reference model so, from an adapter's own config. A sequence of tasks has
        most of its state outside its parameters, and is therefore copied whole.
        """
        for name, update in self.updates.items() if self.continual else ():
            update.load_state_dict(other.updates[name].state_dict())

    def next_task(self, rank: int | None) -> Tensor | None:
        """Close the current task and open another. Return whatever :meth:`as_closed` needs."""
        raise NotImplementedError

    def has_trained(self) -> bool:
        """Whether the open task's block has left its start."""
        return any(update.B.any() for update in self.updates.values())

    def class_features(self, x: Tensor) -> Tensor:
        """Return the features whose means name a class, given the output layer's input."""
        return x

    def as_closed(self, closing: Tensor) -> AbstractContextManager[Any]:
        """Compute, for a while, what the model did at the end of the task before."""
        return nullcontext()

    def parameters(self) -> list[nn.Parameter]:
        return [p for update in self.updates.values() for p in update.parameters()]
