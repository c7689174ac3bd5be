"""What PFD must know of an architecture: which layers read the prompt, and which of them route."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.targets import ROLES, block_of

#: Layers that see a table of positions, or one expert's share of the tokens.
_NO_EXAMPLES = re.compile(r"\.(pos_(\w+_)?proj$|linear_pos$|\w*position_bias|experts\.)")
#: Models whose layers put the tokens before the examples, or hold fewer than they were given.
_UNREADABLE = ("longformer", "led", "fsmt", "funnel", "canine", "perceiver")


def prompt_reader(model: Any) -> Any:
    """Return the part of a model that reads the prompt: its encoder, or else its backbone."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return model.get_encoder()
    backbone = getattr(model, "base_model", model)
    if backbone is not model and list(backbone._modules) == ["decoder"]:
        return backbone.decoder  # OPT and its kin call it directly
    return backbone


def text_tower(model: Any) -> nn.Module:
    """Return the language model inside a multimodal reader, or else the reader itself."""
    reader = prompt_reader(model)
    text = getattr(getattr(reader, "config", None), "text_config", None)
    towers = (m for m in reader.modules() if type(getattr(m, "config", None)) is type(text))
    return reader if text is None else next(towers, reader)


def _inside(model: nn.Module, part: nn.Module, names: list[str]) -> list[str]:
    own = set(part.modules())
    return [name for name in names if model.get_submodule(name) in own]


def routable(model: Any, names: list[str], asked: Any) -> list[str]:
    """Drop the layers that cannot be routed, or refuse them if ``asked`` names more than roles."""
    reader, kind = prompt_reader(model), type(model).__name__
    if getattr(getattr(model, "config", None), "model_type", None) in _UNREADABLE:
        raise InputError(f"PFD cannot tell examples apart in {kind}'s layers. Use SDLoraConfig.")
    tower, reading = text_tower(model), _inside(model, reader, names)
    text = [n for n in _inside(model, tower, names) if tower is reader or "cross_attn" not in n]
    unfit = [n for n in names if _NO_EXAMPLES.search(n) or (n in reading and n not in text)]
    fit = [name for name in names if name not in unfit]
    by_role = {*([asked] if isinstance(asked, str) else asked or ())} <= {*ROLES} - {"mlp"}
    if unfit and not (fit and by_role):
        raise InputError(
            f"{unfit[0]} does not see each example's prompt, so PFD cannot route it. Leave "
            "target_modules out, or narrow it with a regular expression to the layers that do."
        )
    return fit


def sources(model: Any, names: list[str], config: Any) -> dict[str, str]:
    """Give each layer the one whose weights it uses: query from query, value from value."""
    layers, reading = config.layers, _inside(model, prompt_reader(model), names)
    blocks = list(dict.fromkeys(map(block_of, reading)))
    if layers is not None and (0 not in layers or max(layers) >= len(blocks)):
        raise InputError(f"layers must include 0 and stay below {len(blocks)}, not {layers}.")
    found: dict[str, str] = {}
    latest: dict[str, str] = {}
    for name in [*reading, *(name for name in names if name not in reading)]:
        role, leaf = name.removeprefix(block_of(name)), name.rpartition(".")[2]
        if name in reading and (layers is None or blocks.index(block_of(name)) in layers):
            latest[role] = latest[leaf] = name
        elif role not in latest and leaf not in latest:
            raise InputError(
                f"{name} takes its weights from a {leaf!r} layer that reads the prompt, but no "
                "such layer routes. Add one to target_modules."
            )
        found[name] = latest.get(role) or latest[leaf]
    copies = any(name != source for name, source in found.items()) and not config.inference_mode
    for option in ("layerdrop", "encoder_layerdrop") if copies else ():
        if getattr(getattr(prompt_reader(model), "config", None), option, 0):
            raise InputError(
                "Some layers copy the routes of a layer that this model may skip in training. "
                f"Load the base model with {option}=0.0."
            )
    return found


def over_frames(reader: Any, mask: Tensor | None) -> Tensor | None:
    """Turn a mask over a sound's samples into one over the frames that its encoder makes."""
    if mask is None or not hasattr(reader, "_get_feat_extract_output_lengths"):
        return mask
    if reader.config.model_type == "whisper":  # which attends to its padding, mask or no mask
        return None
    before_adapter = {"add_adapter": False} if getattr(reader.config, "add_adapter", False) else {}
    frames = reader._get_feat_extract_output_lengths(mask.sum(1), **before_adapter)
    frames = frames // getattr(reader.config, "squeeze_factor", 1)
    return torch.arange(int(frames.max()), device=mask.device) < frames[:, None]
