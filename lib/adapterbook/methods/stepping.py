"""Drive a method between optimiser steps, through the optimiser's own hooks."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from adapterbook.errors import InputError
from adapterbook.methods.base import Driven, Step, in_training
from adapterbook.methods.bridge import check_unsharded, method_of
from adapterbook.methods.coto import CoTo, Gates, remove_gates
from adapterbook.methods.options import Count, check
from adapterbook.methods.sharding import SHARDED, complete_state, expect_sharding, unpack
from adapterbook.methods.wrapping import Wrap


class Attachment:
    """The hooks that :func:`attach` has put on an optimiser.

    Progress is kept in the optimiser's first parameter group, so whatever saves and restores the
    optimiser resumes the method too.
    """

    def __init__(self, model: nn.Module, optimizer: Any, total: int, coto: CoTo | None) -> None:
        self._optimizer, self._total = optimizer, total
        remove_gates(model)
        self._gates = None if coto is None else Gates(model, coto)
        self._driven: list[Driven] = [each for each in (self._gates, method_of(model)) if each]
        self._stepping = False
        self._handles: list[Any] = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
            Wrap(optimizer, "load_state_dict", self._load),  # bitsandbytes calls no hook there
        ]
        if self._driven and expect_sharding(model):
            self._handles.append(optimizer.register_state_dict_post_hook(complete_state))
        optimizer.adapterbook = self
        self._begin()

    def stats(self) -> dict[str, float]:
        """Return what the method is doing, such as CoTo's probability, for your logs."""
        return {name: value for each in self._driven for name, value in each.stats().items()}

    def drive(self, driven: Driven) -> None:
        """Call the hooks of one more object at each step, such as AdaLoRA's ``Allocator``."""
        self._driven.append(driven)
        driven.begin_step(self._step())

    def remove(self) -> None:
        """Take off the hooks and CoTo's gates."""
        for handle in [*self._handles, *([self._gates] if self._gates else [])]:
            handle.remove()
        if getattr(self._optimizer, "adapterbook", None) is self:
            del self._optimizer.adapterbook

    def _step(self) -> Step:
        progress = progress_of(self._optimizer)
        return Step(self._optimizer, progress["done"], self._total, progress["memory"])

    def _load(self, load: Callable[..., Any], inputs: dict[str, Any]) -> None:
        load(**inputs)
        self._begin()

    def _begin(self) -> None:
        for each in self._driven:
            each.begin_step(self._step())

    def _before(self, *_: Any) -> None:
        self._stepping = not _only_makes_state(self._optimizer)
        for each in self._driven if self._stepping else ():
            each.before_update(self._step())

    def _after(self, *_: Any) -> None:
        if not self._stepping:
            return  # the hooks run twice where a subclass's step calls its parent's
        self._stepping = False
        if getattr(self._optimizer, "found_inf", False):
            return  # a gradient scaler told a fused optimiser to skip this step
        for each in self._driven:
            each.after_update(self._step())
        progress_of(self._optimizer)["done"] += 1
        self._begin()


def attach(
    model: nn.Module, optimizer: torch.optim.Optimizer, total_steps: int, coto: CoTo | None = None
) -> Attachment:
    """Drive LIFT's refreshes, AdaMSS's freezing or CoTo's gates in a training loop of your own.

    Call it once, before the first forward pass. To resume, load the adapter and the optimiser's
    state, before or after this call. With several processes, call it in each, before wrapping the
    model in ``DistributedDataParallel``. For FSDP2, call it after making the ``Accelerator`` and
    before its ``prepare``.

    Args:
        model: A PEFT model.
        optimizer: The optimiser that trains it.
        total_steps: The optimiser steps of the whole run, not counting accumulated micro-batches.
        coto: Gates for the adapter, if :class:`CoTo` suits it.
    """
    check("total_steps", total_steps, Count)
    if coto is not None and not isinstance(coto, CoTo):
        raise InputError(f"coto must be an adapterbook.CoTo(), not {coto!r}.")
    given, optimizer = optimizer, unwrapped(optimizer)
    if (method := method_of(model)) is not None or coto is not None:
        check_whole(any(map(_is_split, model.modules())))
    if method is not None:
        _check_current(optimizer)
        check_unsharded(method.parameters())
        if not _holds(optimizer, method):
            raise InputError(
                "The optimiser does not train this adapter. Build it from the PEFT model's "
                "parameters, and load a saved adapter with is_trainable=True."
            )
        while isinstance(given, AcceleratedOptimizer):  # any other wrapper may have state too
            given = given.optimizer
        method.check_optimizer(given)
        method.initialise()
        method.agree()
    if (earlier := getattr(optimizer, "adapterbook", None)) is not None:
        earlier.remove()
    return Attachment(model, optimizer, total_steps, coto)


def check_whole(split: bool) -> None:
    """Refuse a model that is ``split`` other than by FSDP2, or into replicas within one process."""
    if split:
        raise InputError(
            "These methods do not run under DataParallel, FSDP1 or DeepSpeed. Start one process "
            "for each GPU with torchrun or accelerate launch, under DDP or FSDP2, or make only one "
            "GPU visible."
        )


def _is_split(module: nn.Module) -> bool:
    sharded = {"FullyShardedDataParallel", "DeepSpeedEngine"}
    if isinstance(module, nn.DataParallel):
        return len(module.device_ids) > 1
    return any(parent.__name__ in sharded for parent in type(module).__mro__)


def unwrapped(optimizer: Any) -> Any:
    """Return the optimiser inside Accelerate's wrapper, which has no hooks of its own."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def progress_of(optimizer: Any, done: int = 0) -> dict[str, Any]:
    """Return the progress stored in an optimiser, which starts at ``done`` if there is none."""
    group = optimizer.param_groups[0]
    if not isinstance(found := group.get("adapterbook"), dict):  # FSDP's checkpoints hold bytes
        group["adapterbook"] = unpack(found) if found else {"done": done, "memory": {}}
    return group["adapterbook"]


def _only_makes_state(optimizer: Any) -> bool:
    """Whether this is the empty step by which FSDP's checkpoints have an optimiser make state."""
    if not SHARDED or optimizer.state or any(group.get("lr") for group in optimizer.param_groups):
        return False
    trains = any(_holds(optimizer, method) for method in in_training())
    return not trains and any(_holds(optimizer, model) for model in SHARDED)


def _holds(optimizer: Any, method: Driven | nn.Module) -> bool:
    own = {id(p) for p in method.parameters() if p.requires_grad}
    return any(id(p) in own for group in optimizer.param_groups for p in group["params"])


def _check_current(optimizer: Any) -> None:
    if any(hasattr(p, "retired") for group in optimizer.param_groups for p in group["params"]):
        raise InputError(
            "This optimiser was built for an earlier task, so it would not train the new one. "
            "Make a new optimiser, or a new Trainer, after next_task."
        )


def _before_any_step(optimizer: Any, *_: Any) -> None:
    """Catch the mistakes that would otherwise look like training."""
    if _only_makes_state(optimizer):
        optimizer.param_groups[0].setdefault("adapterbook", b"")  # for a checkpoint to load into
    if running := in_training():
        _check_current(optimizer)
    for method in [method for method in running if _holds(optimizer, method)]:
        if method.is_merged():
            raise InputError(
                "An adapter is merged into the base weights, so this step would not train it. "
                "Call model.unmerge_adapter() before training."
            )
        if not hasattr(optimizer, "adapterbook"):
            method.on_missing_hooks()
        in_train_mode = method.ran_in_train_mode or method.model.training
        if method.ran and method.needs_train_mode and not in_train_mode:
            method.model.zero_grad()
            raise InputError(
                f"{method.title} acts only in train mode, and these gradients come from eval mode. "
                "Call model.train() before the forward pass. To train without dropout, set its "
                "rate to 0."
            )


def _after_any_step(optimizer: Any, *_: Any) -> None:
    for method in in_training():
        if _holds(optimizer, method):
            method.ran = method.ran_in_train_mode = False
            if not getattr(optimizer, "found_inf", False):
                method.on_any_step()


register_optimizer_step_pre_hook(_before_any_step)
register_optimizer_step_post_hook(_after_any_step)
