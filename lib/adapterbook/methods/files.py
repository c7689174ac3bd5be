"""An adapter's files: the names of its tensors, and the checks that come before any is loaded."""

import json
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from peft.config import PeftConfigMixin
from safetensors import SafetensorError, safe_open
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.methods.base import generator

WEIGHTS_FILE = "adapter_model.safetensors"
#: A saved tensor's key is ``PREFIX + module + UPDATE + tensor``.
PREFIX, UPDATE = "base_model.model.", ".ab_update."
#: The key of :func:`sketch`, in the file of a method that holds on one base model only.
SKETCH = f"{PREFIX}ab_update.sketch"
#: Rounding to bf16 changes a weight by up to 0.3% of its norm.
_SAME_BASE = 0.005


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
