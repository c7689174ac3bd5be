"""Work on a trained PFD model: drop a task, refit its means, watch its routing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods import pfd_classes
from adapterbook.methods.base import evaluating
from adapterbook.methods.bridge import method_of
from adapterbook.methods.options import check
from adapterbook.methods.pfd import PFD
from adapterbook.methods.pfd_calls import prompt_reader

_PROMPT = ("input_ids", "inputs_embeds", "input_features", "attention_mask", "prompt_mask")


@torch.no_grad()
def remove_task(model: nn.Module, task: int) -> None:
    """Drop a task's blocks and means from a PFD model. Later tasks move up.

    The classes that it added are never predicted again. All other classes keep their numbers.
    The last task is always the open one, so call :func:`next_task` before training on new data.

    Args:
        model: A PFD model.
        task: Its place in the sequence, counting from 0, or from the end if negative.
    """
    pfd = pfd_of(model)
    task = _index(pfd, task)
    if len(pfd.first.ranks) == 1:
        raise InputError("This is the model's only task. Call unload() to drop the whole adapter.")
    if pfd.head.output is not None:
        pfd_classes.remove(pfd.head, task)
    for update in pfd.updates.values():
        update.set_blocks([block for k, block in enumerate(update.blocks()) if k != task])


@torch.no_grad()
def fit_routes(model: nn.Module, batches: Iterable[Mapping[str, Any]], task: int) -> None:
    """Replace the means by which a task is routed, by those of one pass in eval mode."""
    pfd = pfd_of(model)
    task = _index(pfd, task)
    pfd.drop_pending()
    device = pfd.first.A.device
    reads_all = not getattr(getattr(pfd.model, "config", None), "is_encoder_decoder", False)
    read = model if reads_all else prompt_reader(pfd.model)  # a decoder keeps no means
    pfd.collecting = True
    try:
        # A block that has no means yet cannot be found by them.
        with evaluating(model), routing(model, None if pfd.routers[0].counts[task] else task):
            for batch in batches:
                wanted = {k: v for k, v in batch.items() if reads_all or k in _PROMPT}
                read(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in wanted.items()})
        if not any(features.isfinite().all(1).any() for features in pfd.routers[0].pending):
            raise InputError("fit_means saw no data. Pass finite batches, with the adapter on.")
        for router in pfd.routers:
            router.counts[task] = 0
        pfd.secret.clear()
        pfd.absorb(task)
    finally:
        pfd.collecting = False
        pfd.drop_pending()


@contextmanager
def routing(
    model: nn.Module, force: Literal["uniform", "random"] | int | None = None
) -> Iterator[list[dict[str, Tensor]]]:
    """Record a PFD model's routes, and optionally replace them by a control.

    Args:
        model: A PFD model.
        force: Weigh all blocks alike, pick one at random in each layer, or use this task's block.

    Yields:
        A list to which each call adds its ``(batch, tasks)`` weights, by routing layer.
    """
    pfd = pfd_of(model)
    if isinstance(force, int):
        force = _index(pfd, force)
    else:
        check("force", force, Literal["uniform", "random"] | None)
    before = pfd.force, pfd.log
    stream = torch.Generator().manual_seed(0)
    pfd.force = None if force is None else partial(_forced, force, stream)
    pfd.log = log = list[dict[str, Tensor]]()
    try:
        yield log
    finally:
        pfd.force, pfd.log = before


def _forced(force: str | int, stream: torch.Generator, scores: Tensor) -> Tensor:
    batch, tasks = scores.shape
    if force == "uniform":
        return torch.full_like(scores, 1 / tasks)
    drawn = torch.randint(tasks, (batch,), generator=stream)
    return F.one_hot(drawn.fill_(force) if isinstance(force, int) else drawn, tasks).to(scores)


def pfd_of(model: nn.Module) -> PFD:
    """Return a model's PFD, or refuse the model."""
    if not isinstance(method := method_of(model), PFD):
        raise InputError("This needs a PFD model: get_peft_model(base, adapterbook.PFDConfig()).")
    return method


def _index(pfd: PFD, task: int) -> int:
    count = len(pfd.first.ranks)
    if task not in range(-count, count):
        raise InputError(f"There is no task {task!r}. This model's tasks are 0 to {count - 1}.")
    return task % count
