"""An adapter's files: the names of its tensors, what they must hold, and the checks on loading.

To give the same outputs again, a file holds whatever a freshly loaded base model would lack.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from peft.config import PeftConfigMixin
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from adapterbook.errors import InputError
from adapterbook.methods.base import generator

WEIGHTS_FILE = "adapter_model.safetensors"
#: A saved tensor's key is ``PREFIX + module + UPDATE + tensor``.
PREFIX, UPDATE = "base_model.model.", ".ab_update."
#: The key of :func:`sketch`, in the file of a method that holds on one base model only.
SKETCH = f"{PREFIX}ab_update.sketch"
#: Rounding to bf16 changes a weight by up to 0.3% of its norm.
_SAME_BASE = 0.005
_CHUNK = 2**16


def check_weights(folder: Path) -> None:
    """Refuse a folder whose weights are missing, pickled or damaged."""
    file = folder / WEIGHTS_FILE
    if not file.exists() and (folder / "adapter_model.bin").exists():
        raise InputError(f"{folder} holds a pickle. Save the adapter again as safetensors.")
    try:
        if file.exists():
            safe_open(file, "pt")
    except SafetensorError as error:
        raise InputError(f"{file} is cut short or damaged ({error}). Copy it again.") from None


def check_fit(saved: dict[str, Tensor], own: dict[str, Tensor], free: set[str]) -> None:
    """Refuse tensors that are not those of a model's adapter. Those in ``free`` take any shape."""
    wrong = [f"lacks {key}" for key in own if key not in saved]
    wrong += [f"has an extra {key}" for key in saved if UPDATE in key and key not in own]
    for key in own.keys() & saved.keys():
        is_shape = key.endswith(".shape")
        found, wanted = (t[key].tolist() if is_shape else list(t[key].shape) for t in (saved, own))
        if found != wanted and key not in free:
            wrong.append(f"has {key} of shape {found}, not {wanted}")
    if wrong:
        raise InputError(
            f"{WEIGHTS_FILE} does not fit this model: it {wrong[0]} ({len(wrong)} such in all). "
            "Load it on the base model and Transformers release that it was trained with."
        )


@torch.no_grad()
def sketch(weights: Iterable[Tensor]) -> Tensor:
    """Return 64 random projections of each weight, which keep distances between weights."""
    rows = []
    for weight in weights:
        stream = generator(0, "sketch")
        left, right = (
            torch.randint(2, (8, size), generator=stream) * 2.0 - 1 for size in weight.shape
        )
        if weight.is_meta:  # it is offloaded
            rows.append(torch.full((64,), torch.nan))
        else:
            with torch.autocast(weight.device.type, enabled=False):
                rows.append((left.to(weight.device) @ weight.float()).cpu().mm(right.T).flatten())
    return torch.stack(rows).float()


def check_base(saved: Tensor, own: Tensor, title: str) -> None:
    """Refuse a base model whose :func:`sketch` is not the saved one, beyond rounding."""
    gap = ((saved.cpu() - own).norm(dim=1) / own.norm(dim=1)).nan_to_num().max()
    if gap > _SAME_BASE:
        raise InputError(
            f"This base model's weights differ, by up to {gap:.1%}, from those that the adapter "
            f"was trained on, and {title} holds for those alone. Load the original base model: "
            "not a fine-tuned or merged copy."
        )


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


def exact_pattern(names: Iterable[str]) -> str:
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


def _naming_the_file(read: Callable[..., Any]) -> Any:
    @wraps(read)
    def from_json_file(cls: type, path_json_file: str, **options: Any) -> Any:
        try:
            return read(cls, path_json_file, **options)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            damaged = f"{path_json_file} is cut short or damaged ({error}). Copy it again."
            raise InputError(damaged) from error

    return classmethod(from_json_file)


# PEFT parses a config to learn whose it is, so no class of ours would see a damaged one.
PeftConfigMixin.from_json_file = _naming_the_file(PeftConfigMixin.from_json_file.__func__)
