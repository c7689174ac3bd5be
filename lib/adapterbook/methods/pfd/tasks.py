"""Work on the tasks of a trained PFD model: join others to them, drop one, or watch the routes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftConfig
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import evaluating
from adapterbook.methods.bridge import method_of, read_adapter, saved_modules
from adapterbook.methods.class_means import Moments, Sample
from adapterbook.methods.coto import KEEP_BASE
from adapterbook.methods.files import PREFIX, SKETCH, UPDATE, check_base, within
from adapterbook.methods.heads import FAR
from adapterbook.methods.means_head import REMOVED, SHARED, MeansHead, read_names
from adapterbook.methods.options import check
from adapterbook.methods.pfd import PFD, Block, PFDConfig, PFDUpdate, split_blocks
from adapterbook.methods.pfd.layout import prompt_reader
from adapterbook.methods.targets import find_heads
from adapterbook.methods.tasks import Batches, refit

_PROMPT = {"input_ids", "inputs_embeds", "input_features", "input_values", "pixel_values"}
_PROMPT |= {"attention_mask", "prompt_mask"}
#: The options with which a LoRA's layers still add just ``scale * B A x``.
_PLAIN = {field.name for field in fields(PeftConfig)} | {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "init_lora_weights", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "eva_config", "runtime_config"),
}


@torch.no_grad()
def combine(
    model: nn.Module,
    *adapters: nn.Module | str | os.PathLike[str],
    head: Literal["append", "keep"] | None = None,
) -> nn.Module:
    """Add the tasks of separately trained adapters to a PFD model, in place, and return it.

    Nothing is retrained or averaged, and ranks may differ. An open task of ``model`` that has not
    been trained is dropped, so a fresh model can collect others. Only blocks are routed, so an
    adapter that trained anything else but its head, such as embeddings, is refused.

    Args:
        model: A PFD model.
        adapters: PEFT models, folders or hub names, with the same base model and targets. Each is
            a PFD adapter, or a plain LoRA, which is used once :func:`fit_means` has seen its data.
        head: For classifiers: ``"append"`` numbers each adapter's classes after those already
            there, and ``"keep"`` uses the head of ``model`` alone.
    """
    check("head", head, Literal["append", "keep"] | None)
    pfd = pfd_of(model)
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
    heads = [name for name in saved_modules(pfd.model) if name in find_heads(pfd.model)]
    if heads and loaded and head is None:
        raise InputError(
            f"These adapters each trained their own {', '.join(heads)}. Pass head='append' if "
            "their classes differ, or head='keep' to use this model's."
        )
    held, tasks = _held(pfd), len(blocks[pfd.first.name])
    drawn = pfd.config.frozen_modules  # what the base model drew at random serves the head
    if was_empty and loaded:
        held |= {k: v for k, v in _parts(loaded[0][1]).items() if k in held and within(k, drawn)}
    appended = []
    for config, tensors in loaded:
        first = len(blocks[pfd.first.name])
        for name, theirs in _blocks_of(pfd, config, tensors).items():
            blocks[name] += theirs
        _check_parts(pfd, held, _parts(tensors), heads + drawn if head == "keep" else heads)
        if heads and head == "append":
            appended.append((_head(pfd, heads, tensors), range(first, len(blocks[name]))))
    pfd.head.refresh()
    if heads and loaded and pfd.head.output is not None:
        owners, output = pfd.head.owners(), pfd.head.output
        output.notes["owners"] = owners.where((owners < tasks) & (head == "append"), SHARED)
        _settle(pfd.head, output.moments(), predicted=bool(output.fitted.numel()))
    for key, tensor in _held(pfd).items():
        if tensor.data_ptr() != held[key].data_ptr() and within(key, drawn):
            tensor.copy_(held[key])
    for name, update in pfd.updates.items():
        update.set_blocks(blocks[name])
    for number, (state, own) in enumerate(appended):
        _append_classes(pfd.head, state, own, replace=was_empty and number == 0)
    return model


def _blocks_of(pfd: PFD, config: Any, tensors: dict[str, Tensor]) -> dict[str, list[Block]]:
    """Read another adapter's blocks, having checked that they fit."""
    is_pfd = isinstance(config, PFDConfig)
    marker = UPDATE if is_pfd else ".lora_"
    states: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if marker in key and key != SKETCH:
            name, _, part = key.removeprefix(PREFIX).partition(marker)
            states.setdefault(name, {})[part] = tensor
    if not is_pfd and (unusual := _unusual(config)):
        raise InputError(
            "Only PFD adapters and plain LoRAs, of one rank and scale, can be joined, and one of "
            f"these has {unusual}. Train it without that, or serve it with set_adapter."
        )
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
    if SKETCH in tensors:
        check_base(tensors[SKETCH], pfd)
    return blocks


def _unusual(config: Any) -> str | None:
    """Name whatever makes an adapter more than a plain LoRA."""
    if config.peft_type != "LORA":
        return f"the type {getattr(config.peft_type, 'value', config.peft_type)}"
    if config.init_lora_weights not in KEEP_BASE:
        return f"init_lora_weights={config.init_lora_weights!r}"
    plain = LoraConfig()
    options = (field.name for field in fields(plain) if field.name not in _PLAIN)
    return next((n for n in options if getattr(config, n) not in (None, getattr(plain, n))), None)


def _lora_block(update: PFDUpdate, config: Any, state: dict[str, Tensor]) -> Block:
    scale = torch.tensor(config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1))
    unseen = (
        torch.zeros_like(t[0])
        for t in (update.means, update.variances, update.counts, update.noise)
    )
    return Block(state["A.weight"], state["B.weight"], scale, *unseen)


def _parts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of an adapter that belong to none of its blocks."""
    parts = {k: v for k, v in tensors.items() if UPDATE not in k and ".lora_" not in k}
    return {key.removeprefix(PREFIX).replace(".base_layer.", "."): v for key, v in parts.items()}


def _held(pfd: PFD, copies: bool = True) -> dict[str, Tensor]:
    """Return the tensors that the model computes with, under their names in the base model."""
    state = pfd.model.state_dict().items()
    held = {k.replace(".base_layer.", ".").replace(".original_module.", "."): v for k, v in state}
    for name, module in saved_modules(pfd.model).items() if copies else ():
        held |= module.state_dict(prefix=f"{name}.")
    return held


def _check_parts(
    pfd: PFD, held: dict[str, Tensor], theirs: dict[str, Tensor], ignored: list[str]
) -> None:
    """Refuse an adapter whose blocks were trained among other weights than this model has."""
    saved = list(saved_modules(pfd.model))
    untouched = {k: v for k, v in _held(pfd, copies=False).items() if within(k, saved)}
    for key, tensor in (untouched | theirs).items():
        drawn = within(key, pfd.config.frozen_modules)
        if within(key, ignored) or (drawn and key not in theirs) or ".modules_to_save." in key:
            continue
        own = held.get(key)
        if own is None or not torch.equal(own.cpu(), tensor.to("cpu", own.dtype)):
            remedy = (
                "The base model draws it at random, so set one seed before loading each base."
                if drawn
                else "Train them without it, or serve each with set_adapter."
            )
            raise InputError(f"The adapters differ in {key}, which PFD cannot route. {remedy}")


def _head(pfd: PFD, heads: list[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return another adapter's head, with its ``weight`` and ``bias`` in one piece each."""
    if [saved_modules(pfd.model)[name] for name in heads] != [pfd.head.output]:
        raise InputError("Only a head that is one linear layer can be appended. Use head='keep'.")
    state = {k.rpartition(".")[2]: v for k, v in _parts(tensors).items() if within(k, heads)}
    for kind in ("weight", "bias"):
        if f"open_{kind}" in state:
            state[kind] = torch.cat([state[f"closed_{kind}"], state[f"open_{kind}"]])
    if "weight" not in state:
        raise InputError("One of the adapters has no head to append. Use head='keep'.")
    return state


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
        _remove_classes(pfd.head, task)
    for update in pfd.updates.values():
        update.set_blocks([block for k, block in enumerate(update.blocks()) if k != task])


@refit.register
def _refit(pfd: PFD, model: nn.Module, batches: Batches, task: int) -> None:
    """Take a task's routing means, and from the same pass the means of its classes."""
    head, task = pfd.head, _index(pfd, task)
    appended = _without_means(head, task)
    sample = Sample(range(len(head.names))) if appended else head.new_sample()

    def sampled() -> Iterator[Mapping[str, Any]]:
        for batch in batches:
            if appended or task == len(pfd.first.ranks) - 1:
                sample.offer(batch)
            yield batch

    _fit_routes(pfd, model, sampled(), task)
    if appended:
        _add_means(head, appended, sample)
    else:
        head.take(sample)


def _read(pfd: PFD, model: nn.Module, batch: Mapping[str, Any]) -> None:
    """Run as much of the model as routing takes. An encoder's decoder keeps no means."""
    if getattr(getattr(pfd.model, "config", None), "is_encoder_decoder", False):
        batch = {k: v for k, v in batch.items() if k in _PROMPT}
        if pfd.fsdp_root is None:
            model = prompt_reader(pfd.model)
        else:  # it runs only as a whole
            rows = len(next(iter(batch.values())))
            batch["decoder_input_ids"] = torch.zeros(rows, 1, dtype=torch.long)
    device = pfd.first.A.device
    model(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()})


@torch.no_grad()
def _fit_routes(pfd: PFD, model: nn.Module, batches: Batches, task: int) -> None:
    """Replace the means by which a task is routed, by those of one pass in eval mode."""
    pfd.head.refresh()  # or eval mode would, and the head's sample would be collected too
    pfd.drop_pending()
    pfd.collecting = True
    try:
        # A block that has no means yet cannot be found by them.
        with evaluating(model), routing(model, None if pfd.routers[0].counts[task] else task):
            for batch in batches:
                _read(pfd, model, batch)
        if not any(features.isfinite().all(1).any() for features in pfd.routers[0].pending):
            raise InputError("fit_means saw no data. Pass finite batches, with the adapter on.")
        for router in pfd.routers:
            router.counts[task] = 0
        pfd.secret.clear()
        pfd.absorb(task)
    finally:
        pfd.collecting = False
        pfd.drop_pending()


@torch.no_grad()
def task_weights(model: nn.Module, prompts: Mapping[str, Any]) -> Tensor:
    """Return the weight that a PFD model gives each task for each prompt, as it would to answer.

    Each layer routes for itself, and this is their mean: at ``top_k=1``, the share of the layers
    that chose the task. :func:`routing` gives every layer's own.

    Args:
        model: A PFD model.
        prompts: A batch of the model's inputs, as for ``generate``.

    Returns:
        A ``(prompts, tasks)`` tensor whose rows add up to 1.
    """
    pfd = pfd_of(model)
    with evaluating(model), routing(model) as calls:
        _read(pfd, model, prompts)
    if not calls:
        raise InputError("The adapter is disabled, so nothing was routed. Enable it first.")
    return torch.stack([weights.cpu() for weights in calls[0].values()]).mean(0)


@contextmanager
def routing(
    model: nn.Module, force: Literal["uniform", "random"] | int | None = None
) -> Iterator[list[dict[str, Tensor]]]:
    """Record a PFD model's routes within a ``with`` block, and optionally force them.

    Args:
        model: A PFD model.
        force: The number of the task whose block every input is to use. As controls,
            ``"uniform"`` weighs all blocks alike, and ``"random"`` draws one in each layer.

    Yields:
        A list to which each call adds its ``(batch, tasks)`` weights, by routing layer.
    """
    pfd = pfd_of(model)
    if isinstance(force, Integral):
        force = _index(pfd, int(force))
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


def task_factors(pfd: PFD, task: int | None) -> dict[str, tuple[Tensor, Tensor, Tensor | None]]:
    """Return one task's block in each layer, as :meth:`~.Update.factors` would."""
    if task is None and (count := len(pfd.first.ranks)) > 1:
        raise InputError(f"A LoRA holds one of this model's {count} tasks. Say which, with task=.")
    task, output = _index(pfd, task or 0), pfd.head.output
    model: Any = pfd.model
    by_means = output is not None and output.fitted.numel()
    if by_means and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder:
        raise InputError(
            "This head reads the mean of a text's tokens, which a plain model's head cannot. "
            "Export a task that was trained alone, or train with PFDConfig(head='random')."
        )
    blocks = {name: update.blocks()[task] for name, update in pfd.updates.items()}
    return {name: (block.A, block.B * block.scale, None) for name, block in blocks.items()}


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


def _settle(head: MeansHead, moments: Moments | None, predicted: bool = False) -> None:
    """Keep these statistics, and predict by them if it did before or every task now has some."""
    head.restart(moments)
    owners = head.owners()
    tasks = set(owners.tolist()) - {REMOVED}
    if moments and not predicted and not all(moments.counts[owners == t].any() for t in tasks):
        head.output.fitted = head.output.fitted.new_empty(0)


def _append_classes(head: MeansHead, state: dict[str, Tensor], tasks: range, replace: bool) -> None:
    """Add another head's classes, with their names, their means and their tasks."""
    start, classes = 0 if replace else head.output.out_features, len(state["weight"])
    own, owners = None if replace else head.output.moments(), head.output.notes["owners"][:start]
    theirs = state.get("owners", torch.empty(0))
    if len(theirs) != classes:
        theirs = torch.full((classes,), 0 if len(tasks) == 1 else SHARED)
    moments = own and own.padded(0, classes)
    if len(state.get("counts", ())) and head.wants_means:
        added = Moments(*(state[name].cpu() for name in Moments._fields)).padded(start, 0)
        moments = moments.joined(added) if moments else added
    head.output.append(state["weight"], state.get("bias"), replace=replace)
    head.output.notes["owners"] = torch.cat([owners, theirs.where(theirs < 0, theirs + tasks[0])])
    _settle(head, moments)
    taken = {head.names.get(label) for label in range(start)}
    names = {start + i: name for i, name in read_names(state.get("names", torch.empty(0))).items()}
    head.name_classes({i: f"{name}_{i}" if name in taken else name for i, name in names.items()})


def _without_means(head: MeansHead, task: int) -> list[int]:
    """Return a task's classes, if it was appended with no means for them."""
    if not head.wants_means or head.by_means:
        return []
    own, moments = head.owners() == task, head.output.moments()
    return [] if moments and moments.counts[own].any() else own.nonzero().flatten().tolist()


@torch.no_grad()
def _add_means(head: MeansHead, classes: list[int], sample: Sample) -> None:
    """Give such classes their means. The labels may be numbered as in their own adapter."""
    if not sample.batches:
        return
    labels, features = sample.labels(), head.features(sample)[1]
    labels = labels + classes[0] if labels.min() < classes[0] else labels
    kept = torch.isin(labels, torch.tensor(classes)) & features.isfinite().all(1)
    added, own = Moments.of(features[kept], labels[kept], len(head.names)), head.output.moments()
    _settle(head, own.joined(added) if own else added)


def _remove_classes(head: MeansHead, task: int) -> None:
    """Drop a task's classes. Those before a class that stays keep their rows, and never win."""
    head.refresh()
    output: Any = head.output
    owners, moments, predicted = head.owners(), output.moments(), bool(output.fitted.numel())
    gone = (owners == task) | (owners == REMOVED)
    owners = torch.where(gone, REMOVED, owners - (owners > task).long())
    if gone.any() and not gone.all():
        end, (weight, bias) = int((~gone).nonzero()[-1]) + 1, output.trained()
        weight[gone] = weight[~gone].mean(0)
        if bias is not None:
            bias[gone] = bias[~gone].mean() - FAR
        owners, closed = owners[:end], len(output.closed_weight)
        if closed >= end:  # the task before it is the open one again
            closed = end - int(owners.unique_consecutive(return_counts=True)[1][-1])
        output.set_rows(weight[:end], bias if bias is None else bias[:end], closed)
        head.name_classes({i: f"LABEL_{i}" for i in gone.nonzero().flatten().tolist()})
        moments = moments and moments.only(~gone[:end])
    output.notes["owners"] = owners
    _settle(head, moments, predicted)
