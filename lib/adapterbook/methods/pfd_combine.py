"""Join separately trained adapters into one PFD model, with nothing of them left behind."""

import os
from dataclasses import fields
from typing import Any, Literal

import torch
from peft import LoraConfig, PeftConfig
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods import pfd_classes
from adapterbook.methods.bridge import read_adapter, saved_modules, sketch_of
from adapterbook.methods.coto import KEEP_BASE
from adapterbook.methods.files import PREFIX, SKETCH, UPDATE, check_base
from adapterbook.methods.fresh import within
from adapterbook.methods.means_head import SHARED
from adapterbook.methods.options import check
from adapterbook.methods.pfd import PFD, Block, PFDConfig, PFDUpdate, split_blocks
from adapterbook.methods.pfd_tasks import pfd_of
from adapterbook.methods.targets import find_heads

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
        _check_parts(pfd, held, _parts(tensors), heads + drawn * (head == "keep"))
        if heads and head == "append":
            appended.append((_head(pfd, heads, tensors), range(first, len(blocks[name]))))
    pfd.head.refresh()
    if heads and loaded and pfd.head.output is not None:
        owners, output = pfd.head.owners(), pfd.head.output
        output.notes["owners"] = owners.where((owners < tasks) & (head == "append"), SHARED)
        pfd_classes.settle(pfd.head, output.moments(), predicted=bool(output.fitted.numel()))
    for key, tensor in _held(pfd).items():
        if tensor.data_ptr() != held[key].data_ptr() and within(key, drawn):
            tensor.copy_(held[key])
    for name, update in pfd.updates.items():
        update.set_blocks(blocks[name])
    for number, (state, own) in enumerate(appended):
        pfd_classes.append(pfd.head, state, own, replace=was_empty and number == 0)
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
        check_base(tensors[SKETCH], sketch_of(pfd), pfd.title)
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
