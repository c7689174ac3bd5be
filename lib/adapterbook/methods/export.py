"""Write a low-rank method as a plain LoRA."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, method_of, saved_modules
from adapterbook.methods.card import README, START, write_card
from adapterbook.methods.files import (
    PREFIX,
    WEIGHTS_FILE,
    altered_modules,
    exact_pattern,
    is_ambiguous,
    plain_modules,
    within,
)
from adapterbook.methods.heads import GrowingLinear
from adapterbook.methods.pfd import PFD
from adapterbook.methods.pfd.tasks import task_factors
from adapterbook.methods.targets import find_heads

_CONFIG_FILE, _LABELS_FILE = "adapter_config.json", "labels.json"
#: The entry of the weights' metadata that marks an export. It holds the text of its labels' file.
_MARK = "adapterbook_export"


@torch.no_grad()
def export_lora(model: nn.Module, path: str | os.PathLike[str], task: int | None = None) -> None:
    """Save the active adapter as a LoRA that PEFT loads without this package.

    It has one rank and one alpha, and brings whatever else a fresh base model would lack, such as
    a head or the embeddings of added tokens. A classifier's class names go to ``labels.json``.
    The outputs are the same, but it cannot go on training as the original method.

    Args:
        model: An AdaMSS, SD-LoRA or PFD model.
        path: The folder to write. An earlier export in it is replaced, and no other file.
        task: Which task of a PFD model to export, if it has several. The LoRA answers as the
            model does under ``routing(model, force=task)``.
    """
    method = method_of(model)
    if method is None:
        raise InputError(
            "export_lora needs a model made with AdaMSSConfig, SDLoraConfig or PFDConfig."
        )
    if task is not None and not isinstance(method, PFD):
        raise InputError(f"{method.title} exports whole, and only PFD by task. Leave task out.")
    if method.fsdp_root is not None:
        raise InputError("FSDP has sharded this model. Save it, and export it in one process.")
    if any(weight.is_meta for weight in method.parameters()):
        raise InputError("A part of this adapter is offloaded. Load its base without offloading.")
    if method.head is not None:
        method.head.refresh()
    with _unmerged(model):
        config, tensors = _as_lora(method, task)
    try:
        _write(Path(path), config, tensors, _class_names(method.model))
        if not (card := Path(path, README)).exists() or START in card.read_bytes():
            write_card(Path(path), method.title, method.config, exported=True)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot export to {path} ({error}). Name another folder.") from error


def _as_lora(method: Any, task: int | None) -> tuple[LoraConfig, dict[str, Tensor]]:
    base, targets = method.model, list(method.updates)
    tensors, biases, rank = _factors(method, task)
    saved = saved_modules(base)
    for name, module in saved.items():
        tensors |= _head_state(module, name)
    whole = list(method.config.modules_to_save or ())
    for name, module in altered_modules(base).items():
        if within(name, saved):
            continue
        if not (name in targets or any(module.children()) or is_ambiguous([name], base)):
            whole.append(name)  # the others are loaded into the base model itself
        tensors |= _own_state(module, f"{name}.base_layer" if name in targets else name)
    # PEFT cannot merge a LoRA's own bias into a layer that has none, and has one switch for all.
    lora_bias = len(biases) == len(targets)
    for name, bias in biases.items():
        if lora_bias:
            tensors[f"{name}.lora_B.bias"] = bias
        else:
            tensors[f"{name}.base_layer.bias"] = method.bases[name].bias + bias
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        lora_bias=lora_bias,
        bias="lora_only" if biases and not lora_bias else "none",
        target_modules=exact_pattern(targets) if is_ambiguous(targets, base) else targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in method.bases.values()),
        modules_to_save=whole or None,
        task_type=method.config.task_type,
        base_model_name_or_path=method.config.base_model_name_or_path,
        revision=method.config.revision,
        inference_mode=True,
    )
    if not config.task_type:
        kind = type(base)
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return config, tensors


@contextmanager
def _unmerged(model: nn.Module) -> Iterator[None]:
    """Show the base weights as they were loaded, for a while."""
    with ExitStack() as stack:
        for layer in adapted_modules(model).values():
            if layer.merged:
                stack.callback(layer.merge, adapter_names=list(layer.merged_adapters))
                layer.unmerge()
        yield


def _factors(method: Any, task: int | None) -> tuple[dict[str, Tensor], dict[str, Tensor], int]:
    """Return the factors, padded with zeros to one rank, the changes to biases, and that rank."""
    if isinstance(method, PFD):
        found = task_factors(method, task)
    else:
        found = {name: update.factors() for name, update in method.updates.items()}
    rank, tensors = max(len(down) for down, _, _ in found.values()), {}
    for name, (down, up, _) in found.items():
        tensors[f"{name}.lora_A.weight"] = F.pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"{name}.lora_B.weight"] = F.pad(up, (0, rank - len(down)))
    return tensors, {name: bias for name, (_, _, bias) in found.items() if bias is not None}, rank


def _head_state(head: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return the state of a module that is saved whole, as the base model's own would hold it."""
    state: dict[str, Tensor] = {}
    for name, module in plain_modules(head, prefix).items():
        if isinstance(module, GrowingLinear):
            rows = {f"{name}.weight": module.weight, f"{name}.bias": module.bias}
            state |= {key: value for key, value in rows.items() if value is not None}
        else:
            state |= _own_state(module, name)
    return state


def _own_state(module: nn.Module, name: str) -> dict[str, Tensor]:
    """Return a module's tensors, without those of its children."""
    state = module.state_dict().items()
    return {f"{name}.{key}".lstrip("."): tensor for key, tensor in state if "." not in key}


def _class_names(base: nn.Module) -> list[str]:
    named = getattr(getattr(base, "config", None), "id2label", None)
    return [named[key] for key in sorted(named, key=int)] if named and find_heads(base) else []


def _write(folder: Path, config: Any, tensors: dict[str, Tensor], labels: list[str]) -> None:
    """Write the files aside, and only then put them in place of an earlier export's."""
    text = json.dumps(labels, indent=1) + "\n" if labels else ""
    earlier, names = _earlier_labels(folder), folder / _LABELS_FILE
    ours = names.is_file() and names.read_bytes() in {t.encode() for t in (text, earlier) if t}
    taken = [folder / _CONFIG_FILE, folder / WEIGHTS_FILE] if earlier is None else []
    for file in taken + ([names] if labels and not ours else []):
        if file.exists():
            raise InputError(
                f"{file} is not part of an earlier export, and would be overwritten. Name another "
                "folder, or move that file away."
            )
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".export-") as draft:
        config.save_pretrained(draft)
        tensors = {PREFIX + key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}
        save_file(tensors, Path(draft, WEIGHTS_FILE), metadata={"format": "pt", _MARK: text})
        if labels:
            Path(draft, _LABELS_FILE).write_bytes(text.encode())
        elif ours:
            names.unlink()
        for file in Path(draft).iterdir():
            file.replace(folder / file.name)


def _earlier_labels(folder: Path) -> str | None:
    """Return what an export in this folder wrote as its labels, or ``None`` if there is none."""
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS_FILE, "pt") as file:
        return (file.metadata() or {}).get(_MARK)
    return None
