"""An adapter's files: the names of its tensors, what they must hold, and the checks on loading.

To give the same outputs again, a file holds whatever a freshly loaded base model would lack.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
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
from adapterbook.methods.base import Method, generator
from adapterbook.methods.targets import block_of, output_layer
from adapterbook.methods.weights import dense

WEIGHTS_FILE = "adapter_model.safetensors"
#: A saved tensor's key is ``PREFIX + module + UPDATE + tensor``.
PREFIX, UPDATE = "base_model.model.", ".ab_update."
#: The key of :func:`sketch`, in the file of a method that holds on one base model only.
SKETCH = f"{PREFIX}ab_update.sketch"
#: Rounding to bf16 changes a weight by up to 0.3% of its norm.
_SAME_BASE = 0.005
_CHUNK = 2**16
#: The attribute by which Transformers marks a weight that it has loaded.
_LOADED = "_is_hf_initialized"
#: PEFT leaves out of an adapter's file every key that ends in another adapter's name.
TENSOR_NAMES = ("weight", "bias")


@contextmanager
def _reading(file: Path | str, *others: type[Exception]) -> Iterator[None]:
    """Name a file that turns out to be damaged."""
    damage: tuple[type[Exception], ...]
    damage = (SafetensorError, json.JSONDecodeError, UnicodeDecodeError, *others)
    try:
        yield
    except damage as error:
        raise InputError(f"{file} is cut short or damaged ({error}). Copy it again.") from None


def check_name(name: object) -> None:
    """Refuse an adapter's name that PEFT would take for a part of a layer."""
    is_word = isinstance(name, str) and name != "" and "." not in name
    if not is_word or name in TENSOR_NAMES or hasattr(nn.ModuleDict(), str(name)):
        raise InputError(
            f"{name!r} cannot name an adapter. Use a word without dots that is not weight, bias or "
            "an attribute of torch's ModuleDict."
        )


def check_weights(folder: Path) -> None:
    """Refuse a folder whose weights are missing, pickled or damaged."""
    file = folder / WEIGHTS_FILE
    if not file.exists() and (folder / "adapter_model.bin").exists():
        raise InputError(f"{folder} holds a pickle. Save the adapter again as safetensors.")
    if file.exists():
        with _reading(file):
            safe_open(file, "pt")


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
def sketch(method: Method) -> Tensor:
    """Return 64 random projections of each adapted base weight, which keep its distances."""
    rows = []
    layers: Any = map(method.model.get_submodule, method.bases)
    for layer in layers:
        weight = layer.unmerged.get("weight", dense(layer.base_layer))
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


def of_base(method: Method) -> dict[str, Tensor]:
    """Return what a method's file holds of its base model: drawn weights, and perhaps a sketch."""
    drawn = drawn_weights(method.model, method.config.modules_to_save or ()).items()
    state = {PREFIX + name: tensor.detach() for name, tensor in drawn if not tensor.is_meta}
    return state | ({SKETCH: sketch(method)} if method.needs_its_base else {})


def check_base(saved: Tensor, method: Method) -> None:
    """Refuse a base model whose :func:`sketch` is not the saved one, beyond rounding."""
    own = sketch(method)
    gap = ((saved.cpu() - own).norm(dim=1) / own.norm(dim=1)).nan_to_num().max()
    if gap > _SAME_BASE:
        raise InputError(
            f"This base model's weights differ, by up to {gap:.1%}, from those that the adapter "
            f"was trained on, and {method.title} holds for those alone. Load the original base "
            "model, quantised only as it was in training: not a fine-tuned or merged copy."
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


def is_loaded(module: nn.Module) -> bool:
    """Whether a checkpoint brought any of a module's weights."""
    return any(hasattr(weight, _LOADED) for weight in module.parameters())


def _dequantised(model: nn.Module) -> set[int]:
    """Return the ids of the weights that ``dequantize`` has made. Their layers have no marks."""
    if getattr(model, "is_quantized", None) is not False:
        return set()
    layers = (m for m in plain_modules(model).values() if m is not output_layer(model))
    return {id(m.weight) for m in layers if isinstance(m, nn.Linear) and not hasattr(m, _LOADED)}


def drawn_weights(model: nn.Module, saved: Iterable[str]) -> dict[str, nn.Parameter]:
    """Return the weights around the blocks, and outside ``saved``, that each load draws at random.

    These are missing from the checkpoint, such as a new pooler, or positions of another size.
    """
    # A copy of a model has lost the marks, so its pooler is saved in any case.
    marked, from_disk = is_loaded(model), bool(getattr(model, "name_or_path", None))
    elsewhere, found = (*saved, "modules_to_save", "ab_update", "base_layer"), {}
    dequantised = _dequantised(model)
    for path, weight in model.named_parameters():
        name = path.replace(".original_module.", ".")
        drawn = not hasattr(weight, _LOADED) if marked else from_disk and "pooler" in name
        is_elsewhere = any(f".{part}." in f".{name}" for part in elsewhere)
        if drawn and not (is_elsewhere or block_of(name) or id(weight) in dequantised):
            found[name] = weight
    return found


def drawn_layers(model: nn.Module, saved: Iterable[str]) -> list[str]:
    """Name the layers that hold only :func:`drawn_weights`, of which an adapter keeps a copy."""
    drawn, output = drawn_weights(model, saved), output_layer(model)
    found = []
    for name, module in plain_modules(model).items():
        if isinstance(module, nn.Linear | nn.LayerNorm) and module is not output:
            own = dict(module.named_parameters(name))
            if own and own.keys() <= drawn.keys():
                found.append(name)
    return found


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
    dequantised = _dequantised(model)
    stored: list[Tensor] = []
    for file in files:
        with _reading(file, OSError):
            stored += load_file(file).values()  # a tensor is not read until it is used
    return {
        id(p)
        for p in parameters
        # Transformers renames tensors, so they are found by value.
        if (id(p) in embeddings or not getattr(p, _LOADED, False))
        and p.is_floating_point()
        and not (p.is_meta or hasattr(p, "quant_state") or id(p) in dequantised)
        and not any(_same(p.detach(), tensor) for tensor in stored)
    }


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
        with _reading(path_json_file):
            return read(cls, path_json_file, **options)

    return classmethod(from_json_file)


# PEFT parses a config to learn whose it is, so no class of ours would see a damaged one.
PeftConfigMixin.from_json_file = _naming_the_file(PeftConfigMixin.from_json_file.__func__)
