"""What a stock adapter must name and hold, to give the same outputs on a freshly loaded base."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from adapterbook.errors import InputError

_CHUNK = 2**16


def plain_modules(module: Any, name: str = "") -> dict[str, nn.Module]:
    """Return a base model's modules by name, as they were before any adapter wrapped them."""
    for inner in ("base_layer", "original_module"):
        if isinstance(wrapped := getattr(module, inner, None), nn.Module):
            return plain_modules(wrapped, name)
    found = {name: module}
    for key, child in module._modules.items():  # named_children leaves out a shared module
        if child is not None:
            found |= plain_modules(child, f"{name}.{key}" if name else key)
    return found


def within(name: str, modules: Iterable[str]) -> str | None:
    """Return the one of ``modules`` that is, or holds, the module ``name``."""
    return next((module for module in modules if f"{name}.".startswith(f"{module}.")), None)


def is_ambiguous(names: Iterable[str], model: nn.Module) -> bool:
    """Whether PEFT, which matches names on their endings, would take in other modules too."""
    endings = tuple(f".{name}" for name in names)
    return any(name.endswith(endings) for name, _ in model.named_modules(remove_duplicate=False))


def pattern(names: Iterable[str]) -> str:
    """Return a ``target_modules`` that matches these modules and no others."""
    return "|".join(map(re.escape, names))


def altered_modules(model: Any, but: str | None = None) -> dict[str, nn.Module]:
    """Return the modules of a base model whose own tensors loading it again would not bring back.

    These train in place, keep running statistics, were missing from the checkpoint, or are
    embeddings that have been resized or overwritten since. Parameters called ``but`` are ignored.
    """
    modules = plain_modules(model)
    own = {
        name: [p for key, p in module.named_parameters(recurse=False) if key != but]
        for name, module in modules.items()
    }
    everything = {id(p): p for parameters in own.values() for p in parameters}
    unsaved = _unsaved(model, everything.values())
    return {
        name: module
        for name, module in modules.items()
        if getattr(module, "track_running_stats", False)
        or any(p.requires_grad or id(p) in unsaved for p in own[name])
    }


def _unsaved(model: Any, parameters: Iterable[nn.Parameter]) -> set[int]:
    """Return the ids of those parameters that the model's checkpoint does not hold."""
    if (folder := _checkpoint(model)) is None:
        return set()
    embeddings = set()
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(NotImplementedError):
            if isinstance(layer := getter(), nn.Module):
                embeddings |= {id(p) for p in layer.parameters()}
    files = [file for file in folder.glob("*.safetensors") if not file.name.startswith("adapter_")]
    if not files:  # a pickle, which stays closed
        configs = (type(model.config).from_pretrained(folder), model.config)
        before, now = (getattr(c.get_text_config(), "vocab_size", None) for c in configs)
        return embeddings if before != now else set()
    stored = [tensor for file in files for tensor in _mapped(file)]
    return {
        id(p)
        for p in parameters
        # Transformers marks what it has loaded. It renames tensors, so they are found by value.
        if (id(p) in embeddings or not getattr(p, "_is_hf_initialized", False))
        and p.is_floating_point()
        and not (p.is_meta or hasattr(p, "quant_state"))
        and not any(_same(p.detach(), tensor) for tensor in stored)
    }


def _mapped(file: Path) -> Iterable[Tensor]:
    """Return a file's tensors, which are not read until they are used."""
    try:
        return load_file(file).values()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is cut short or damaged ({error}). Copy it again.") from None


def _checkpoint(model: Any) -> Path | None:
    """Return the folder that a Transformers model was loaded from, without asking the hub."""
    if name := getattr(model, "name_or_path", None):
        revision = getattr(model.config, "_commit_hash", None)
        with suppress(OSError, ValueError):
            if file := cached_file(name, "config.json", revision=revision, local_files_only=True):
                return Path(file).parent
    return None


def _same(one: Tensor, two: Tensor) -> bool:
    """Whether two tensors differ by no more than a cast to half precision."""
    return one.shape == two.shape and all(
        torch.allclose(a.cpu().float(), b.float(), rtol=2**-8, atol=1e-7)
        for a, b in zip(one.flatten().split(_CHUNK), two.flatten().split(_CHUNK), strict=True)
    )
