"""Work on a trained PFD model: join tasks, drop one, refit its means, watch its routing."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of, read_adapter, saved_modules
from adapterbook.methods.coto import KEEP_BASE
from adapterbook.methods.files import PREFIX, UPDATE
from adapterbook.methods.options import check
from adapterbook.methods.pfd import PFD, Block, PFDConfig, PFDUpdate, split_blocks
from adapterbook.methods.pfd_calls import prompt_reader

_PROMPT = ("input_ids", "inputs_embeds", "input_features", "attention_mask", "prompt_mask")


@torch.no_grad()
def combine(
    model: nn.Module,
    *adapters: nn.Module | str | os.PathLike[str],
    head: Literal["append", "keep"] | None = None,
) -> nn.Module:
    """Add the tasks of separately trained adapters to a PFD model, in place, and return it.

    Nothing is retrained or averaged, and ranks may differ. An open task of ``model`` that has not
    been trained is dropped, so a fresh model can collect others.

    Args:
        model: A PFD model.
        adapters: PEFT models, folders or hub names, with the same base model and targets. Each is
            a PFD adapter, or a plain LoRA, which is used once :func:`fit_means` has seen its data.
        head: For classifiers: ``"append"`` numbers each adapter's classes after those already
            there, and ``"keep"`` uses the head of ``model`` alone.
    """
    check("head", head, Literal["append", "keep"] | None)
    pfd = _pfd(model)
    loaded = [read_adapter(adapter) for adapter in adapters]
    blocks = {name: update.blocks() for name, update in pfd.updates.items()}
    if loaded and not any(own[-1].seen or own[-1].B.any() for own in blocks.values()):
        blocks = {name: own[:-1] for name, own in blocks.items()}
    was_empty = not blocks[pfd.first.name]
    if was_empty and head == "keep" and saved_modules(pfd.model):
        raise InputError(
            "This model's head is untrained. Load the adapter whose head is to be kept with "
            "PeftModel.from_pretrained, and combine the others into that."
        )
    for config, tensors in loaded:
        for name, theirs in _blocks_of(pfd, config, tensors).items():
            blocks[name] += theirs
    rows = [_head_rows(pfd, tensors, head) for _, tensors in loaded]
    for name, update in pfd.updates.items():
        update.set_blocks(blocks[name])
    for number, (weight, bias) in enumerate(row for row in rows if row is not None):
        pfd.head.output.append(weight, bias, replace=was_empty and number == 0)
    return model


@torch.no_grad()
def remove_task(model: nn.Module, task: int) -> None:
    """Drop a task's blocks and means from a PFD model. Later tasks move up; classes stay.

    The last task is always the open one, so call :func:`next_task` before training on new data.

    Args:
        model: A PFD model.
        task: Its place in the sequence, counting from 0, or from the end if negative.
    """
    pfd = _pfd(model)
    task = _index(pfd, task)
    if len(pfd.first.ranks) == 1:
        raise InputError("This is the model's only task. Call unload() to drop the whole adapter.")
    for update in pfd.updates.values():
        update.set_blocks([block for k, block in enumerate(update.blocks()) if k != task])


@torch.no_grad()
def fit_means(model: nn.Module, batches: Iterable[Mapping[str, Any]], task: int = -1) -> None:
    """Replace a PFD task's means by those of one pass over its data, in eval mode.

    The means kept during training mix all its stages; these describe the model as it is now.

    Args:
        model: A PFD model.
        batches: The model's inputs, as for training. With several ranks, each gives its share.
        task: Its place in the sequence; by default the last.
    """
    pfd = _pfd(model)
    task = _index(pfd, task)
    for router in pfd.routers:
        router.settle()
    modes, device = {module: module.training for module in model.modules()}, pfd.first.A.device
    reads_all = not getattr(getattr(pfd.model, "config", None), "is_encoder_decoder", False)
    read = model if reads_all else prompt_reader(pfd.model)  # a decoder keeps no means
    model.eval()
    pfd.collecting = True
    try:
        # A block that has no means yet cannot be found by them.
        with routing(model, None if pfd.routers[0].counts[task] else task):
            for batch in batches:
                wanted = {k: v for k, v in batch.items() if reads_all or k in _PROMPT}
                read(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in wanted.items()})
        if not pfd.routers[0].pending:
            raise InputError("fit_means saw no data. Pass some batches, with the adapter enabled.")
        for router in pfd.routers:
            router.counts[task] = 0
        pfd.absorb(task)
    finally:
        pfd.collecting = False
        for router in pfd.routers:
            router.pending = []
        for module, training in modes.items():
            module.training = training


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
    pfd = _pfd(model)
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


def _pfd(model: nn.Module) -> PFD:
    if not isinstance(method := method_of(model), PFD):
        raise InputError("This needs a PFD model: get_peft_model(base, adapterbook.PFDConfig()).")
    return method


def _index(pfd: PFD, task: int) -> int:
    count = len(pfd.first.ranks)
    if task not in range(-count, count):
        raise InputError(f"There is no task {task!r}. This model's tasks are 0 to {count - 1}.")
    return task % count


def _blocks_of(pfd: PFD, config: Any, tensors: dict[str, Tensor]) -> dict[str, list[Block]]:
    """Read another adapter's blocks, having checked that they fit."""
    is_pfd = isinstance(config, PFDConfig)
    marker = UPDATE if is_pfd else ".lora_"
    states: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if marker in key:
            name, _, part = key.removeprefix(PREFIX).partition(marker)
            states.setdefault(name, {})[part] = tensor
    if not is_pfd and not _is_plain_lora(config, states):
        raise InputError("Only PFD adapters and plain LoRAs, of one rank and scale, can be joined.")
    if different := sorted(set(states) ^ set(pfd.updates)):
        raise InputError(f"Only one of the adapters targets {different[0]}. Use the same targets.")
    if is_pfd and config.features != pfd.config.features:
        raise InputError("The adapters differ in `features`, so their means are not comparable.")
    origins = {config.base_model_name_or_path, pfd.config.base_model_name_or_path} - {None}
    if len({os.path.basename(os.path.normpath(origin)) for origin in origins}) > 1:
        raise InputError(f"The adapters have different base models: {sorted(origins)}.")
    blocks = {}
    for name, update in pfd.updates.items():
        state = states[name]
        blocks[name] = split_blocks(state) if is_pfd else [_lora_block(update, config, state)]
        theirs = blocks[name][0]
        if (len(theirs.B), theirs.A.shape[1]) != (len(update.B), update.A.shape[1]):
            raise InputError(f"The adapters' sizes differ at {name}. Use the same base model.")
        if (theirs.mean.shape, theirs.variance.shape) != (
            update.means.shape[1:],
            update.variances.shape[1:],
        ):
            raise InputError(
                f"The adapters keep different statistics at {name}. Use the same `layers`, and "
                "the Gaussian similarity in all or none."
            )
    return blocks


def _is_plain_lora(config: Any, states: dict[str, dict[str, Tensor]]) -> bool:
    return (
        config.peft_type == "LORA"
        and all(set(state) == {"A.weight", "B.weight"} for state in states.values())
        and not (config.rank_pattern or config.alpha_pattern or config.bias != "none")
        and config.init_lora_weights in KEEP_BASE
    )


def _lora_block(update: PFDUpdate, config: Any, state: dict[str, Tensor]) -> Block:
    scale = torch.tensor(config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1))
    unseen = (torch.zeros_like(t[0]) for t in (update.means, update.variances, update.counts))
    return Block(state["A.weight"], state["B.weight"], scale, *unseen)


def _head_rows(
    pfd: PFD, tensors: dict[str, Tensor], head: str | None
) -> tuple[Tensor, Tensor | None] | None:
    """Return the rows that another adapter adds to the head, if they are wanted."""
    saved = saved_modules(pfd.model)
    if head == "keep" or not saved:
        return None
    if head is None:
        raise InputError(
            f"These adapters each trained their own {', '.join(saved)}. Pass head='append' if "
            "their classes differ, or head='keep' to use this model's."
        )
    if list(saved.values()) != [pfd.head.output]:
        raise InputError("Only a head that is one linear layer can be appended. Use head='keep'.")

    def whole(kind: str) -> Tensor | None:
        keys = (f"{PREFIX}{next(iter(saved))}.{part}{kind}" for part in ("", "closed_", "open_"))
        parts = [tensors[key] for key in keys if key in tensors]
        return torch.cat(parts) if parts else None

    if (weight := whole("weight")) is None:
        raise InputError("One of the adapters has no head to append. Use head='keep'.")
    return weight, whole("bias")
