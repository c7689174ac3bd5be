"""Read PEFT's LoRA, DoRA and HiRA adapters as plain matrices, and write matrices as a new adapter.

Only this file and ``parts`` know how PEFT stores them.
"""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from torch import Tensor, nn

from adapterbook.analysis import parts
from adapterbook.errors import InputError, unknown
from adapterbook.methods.bridge import AdapterConfig, adapted_modules, base_of
from adapterbook.methods.coto import KEEP_BASE
from adapterbook.methods.files import (
    TENSOR_NAMES,
    check_name,
    exact_pattern,
    is_ambiguous,
    plain_modules,
)

#: Options with which an adapter's update is not the product of two free matrices.
_UNSUPPORTED = ("arrow_config", "kasa_config", "megatron_config", "use_bdlora", "use_qalora")
#: Options that matter only to training, as a new adapter has them.
_PLAIN = {
    "init_lora_weights": True,
    "ensure_weight_tying": False,
    **dict.fromkeys(["eva_config", "monteclora_config", "velora_config"]),
}
#: Options with which an adapter changes the base model under all others, and their defaults.
_INVASIVE = {"bias": "none", "layer_replication": None}


class Factors(NamedTuple):
    """One module's update ``up @ down``, in float64 on the CPU.

    Each factor holds the square root of LoRA's scale, so adapters of any scale can be compared.
    """

    down: Tensor  # (rank, d_in), with a convolution's kernel flattened
    up: Tensor  # (d_out, rank)
    scale: float = 1.0  # sets a new adapter's alpha
    bias: Tensor | None = None  # with lora_bias: what is added to the output
    magnitude: Tensor | None = None  # DoRA's

    def idle(self) -> "Factors":
        """Return plain factors of the same shape that change nothing."""
        return Factors(self.down, 0 * self.up, self.scale)


def check_model(model: Any) -> None:
    """Refuse a model whose adapters are not separate updates to the pretrained weights."""
    if not isinstance(model, PeftModel):
        raise InputError(
            f"Expected a PeftModel, not {type(model).__name__}. Load the adapter with "
            "PeftModel.from_pretrained, and any others with its load_adapter."
        )
    for name, config in model.peft_config.items():
        if isinstance(config, AdapterConfig):
            raise InputError(
                f"This needs LoRA, DoRA or HiRA, not {type(config).__name__}. AdaMSS and SD-LoRA "
                "can be saved as a LoRA with export_lora, and loaded again."
            )
        if config.peft_type not in ("LORA", "HIRA"):
            raise InputError(f"This needs LoRA, DoRA or HiRA, not {type(config).__name__}.")
        if (start := getattr(config, "init_lora_weights", True)) not in KEEP_BASE:
            raise InputError(
                f"Adapter {name!r} has init_lora_weights={start!r}, so the weights under it may "
                "not be the pretrained ones. Save it as a plain LoRA, with save_pretrained's "
                "path_initial_model_for_weight_conversion, and load that on a fresh base model."
            )
    for option, off in _INVASIVE.items():
        values = {name: getattr(config, option, off) for name, config in model.peft_config.items()}
        for name, value in values.items():
            if value != off and any(other != value for other in values.values()):
                raise InputError(
                    f"Adapter {name!r} sets {option}, so it has changed the base model under the "
                    "other adapters too. Load it apart from them, on a fresh base model."
                )
    if any(layer.merged for layer in adapted_modules(model).values()):
        raise InputError("An adapter is merged into the weights. Call unmerge_adapter() first.")


def check_new_adapter(model: Any, name: str) -> None:
    """Refuse a model or name with which PEFT could not add an adapter, or save them all whole."""
    check_model(model)
    check_name(name)
    for other in set(TENSOR_NAMES) & set(model.peft_config):
        raise InputError(
            f"Beside an adapter named {other!r}, PEFT would save the new one without its tensors "
            "of that name. Load that adapter under another name."
        )
    if name in model.peft_config:
        raise InputError(
            f"There is already an adapter {name!r}. Call model.delete_adapter({name!r}) first, "
            "or pass another name."
        )


def layers_of(model: Any, adapter: str) -> dict[str, Any]:
    """Return the layers on which an adapter acts, in the model's order."""
    if not isinstance(adapter, str) or adapter not in model.peft_config:
        raise unknown("adapter", adapter, model.peft_config)
    for option in _UNSUPPORTED:
        if getattr(model.peft_config[adapter], option, None):
            raise InputError(
                f"Adapter {adapter!r} sets {option}, so it is more than a low-rank update of each "
                "layer. Use an adapter trained without that option."
            )
    layers = {n: m for n, m in adapted_modules(model).items() if adapter in getattr(m, "r", ())}
    for name, layer in layers.items():
        parts.check_outermost(name)
        base = layer.get_base_layer()
        if isinstance(base, nn.MultiheadAttention) or getattr(base, "groups", 1) > 1:
            raise InputError(
                f"Adapter {adapter!r} acts on {name}, and MultiheadAttention and grouped "
                "convolutions are not supported. Use an adapter that leaves that layer out."
            )
    return layers


def active_adapter(model: Any) -> str:
    """Name the one adapter that a forward pass would use."""
    if len(model.active_adapters) != 1:
        raise InputError(
            f"The active adapters are {model.active_adapters}. Choose one with model.set_adapter."
        )
    return model.active_adapters[0]


def read_factors(model: Any, adapter: str) -> dict[str, Factors]:
    """Copy an adapter's updates, by module name."""
    found = {}
    for name, layer in layers_of(model, adapter).items():
        own = {k: p.detach().to("cpu", torch.float64) for k, p in _tensors(layer, adapter).items()}
        if not all(tensor.isfinite().all() for tensor in own.values()):
            raise InputError(f"Adapter {adapter!r} is not finite in {name}. Train it again.")
        scale = layer.scaling[adapter] if hasattr(layer, "scaling") else 1.0
        root = math.sqrt(abs(scale))
        names = _update_names(name, layer)
        pairs = _split_experts(own["down"].flatten(1), own["up"].flatten(1), len(names))
        for module, (down, up) in zip(names, pairs, strict=True):
            found[module] = Factors(
                down=root * down,
                up=math.copysign(root, scale) * up,
                scale=abs(scale) or 1.0,
                bias=scale * own["bias"] if "bias" in own else None,
                magnitude=own["magnitude"].clone() if "magnitude" in own else None,
            )
    return found


def write(
    model: Any,
    name: str,
    factors: dict[str, Factors],
    heads: dict[str, nn.Module],
    sources: Sequence[str],
    weights: Sequence[float] = (1.0,),
    to_save: bool = True,
) -> None:
    """Add an adapter without activating it.

    It takes the sources' trained tokens at these weights, and the first one's options, such as
    dropout. With ``to_save`` it also takes what they rely on and a fresh base model would lack.
    """
    like, tokens = model.peft_config[sources[0]], parts.read_tokens(model, sources, weights)
    whole, needed = parts.missing(model, sources) if to_save else ({}, set())
    heads = heads | {key: copy.deepcopy(whole[key]) for key in whole if key not in heads}
    saved = [part for outer, head in heads.items() for part in plain_modules(head, outer)]
    if any(part.rpartition(".")[2] == name for part in [*saved, *(like.modules_to_save or ())]):
        raise InputError(f"PEFT would mistake {name!r} for a saved module. Pass another name.")
    groups = _by_layer(model, factors, sources, needed)
    config = _config(model, sources, groups, list(heads), tokens)
    with restored(model), torch.random.fork_rng([]):  # PEFT draws a start that we overwrite
        _add(model, name, config)
    for module, layer in layers_of(model, name).items():
        _fill(layer, name, groups[module])
    parts.put(model, name, heads, tokens)


def activate(model: Any, name: str) -> None:
    """Switch to an adapter, which is trainable only if its source was loaded for training."""
    model.set_adapter(name, inference_mode=model.peft_config[name].inference_mode)


@contextmanager
def restored(model: Any) -> Iterator[None]:
    """Put back the active adapters, train modes and ``requires_grad``, which switching resets."""
    shown, active = model.active_adapter, model.base_model.active_adapter
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        if active:
            model.base_model.set_adapter(active)
        model.active_adapter = shown
        for module, training in modes:
            module.training = training
        for parameter, trainable in flags:
            parameter.requires_grad_(trainable)


def _is_parameter(layer: Any) -> bool:
    """Whether an adapted layer acts on a parameter, and not on a module's output.

    These are PEFT's ``target_parameters``, where one pair of tensors holds many experts' factors.
    """
    return "parameter_name" in vars(layer)


def config_key(name: str, layer: Any) -> str:
    """Return what PEFT's configs call an adapted layer."""
    if not _is_parameter(layer):
        return name
    return f"{name.replace('.base_layer', '')}.{layer.parameter_name}"


def _update_names(name: str, layer: Any) -> list[str]:
    """Name a layer's updates: one, or one for each expert, as if those were separate modules."""
    if not _is_parameter(layer) or layer.num_experts == 1:
        return [config_key(name, layer)]
    module, _, parameter = config_key(name, layer).rpartition(".")
    return [f"{module}.{expert}.{parameter}" for expert in range(layer.num_experts)]


def _split_experts(down: Tensor, up: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Return each expert's factors."""
    return [(part, up[:, expert::count]) for expert, part in enumerate(down.chunk(count))]


def _join_experts(downs: Sequence[Tensor], ups: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Undo :func:`_split_experts`."""
    return torch.cat(list(downs)), torch.stack(list(ups), dim=2).flatten(1)


def _is_embedding(name: str) -> bool:
    return name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES


def _tensors(layer: Any, adapter: str) -> dict[str, Tensor]:
    """Return an adapter's parameters in one layer, under the names of :class:`Factors`."""
    found = {}
    for attribute in layer.adapter_layer_names:  # lora_A, hira_embedding_B and so on
        key = {"A": "down", "B": "up", "vector": "magnitude"}.get(attribute.rpartition("_")[2])
        if key and adapter in (store := getattr(layer, attribute)):
            found[key] = getattr(store[adapter], "weight", store[adapter])
            if getattr(store[adapter], "bias", None) is not None:
                found["bias"] = store[adapter].bias
    return found


def _by_layer(
    model: Any, factors: dict[str, Factors], sources: Sequence[str], needed: set[str]
) -> dict[str, list[Factors]]:
    """Group factors by PEFT's layers, adding idle ones and zeros where it could not do without."""
    layers = {name: layer for s in sources for name, layer in layers_of(model, s).items()}
    names = {name: _update_names(name, layer) for name, layer in layers.items()}
    used = {name for name in layers if name in needed or factors.keys() & names[name]}
    if any(_is_parameter(layers[name]) for name in used):  # adapters have all or none
        used |= {name for name, layer in layers.items() if _is_parameter(layer)}
    if any(module not in factors for name in used for module in names[name]):
        idle = {n: f.idle() for s in sources for n, f in read_factors(model, s).items()}
        factors = idle | factors
    groups = {name: [factors[module] for module in names[name]] for name in layers if name in used}
    ranks = {name: max(len(part.down) for part in group) for name, group in groups.items()}
    if model.peft_config[sources[0]].peft_type == "HIRA":  # on a fresh model it has no patterns
        ranks = dict.fromkeys(ranks, max(ranks.values()))
    return {name: [_padded(part, ranks[name]) for part in groups[name]] for name in groups}


def _padded(part: Factors, rank: int) -> Factors:
    pad, extra = nn.functional.pad, rank - len(part.down)
    return part._replace(down=pad(part.down, (0, 0, 0, extra)), up=pad(part.up, (0, extra)))


def _config(
    model: Any,
    sources: Sequence[str],
    groups: dict[str, list[Factors]],
    heads: list[str],
    tokens: parts.Tokens,
) -> Any:
    """Describe exactly these modules and ranks, with one alpha: llama.cpp ignores a pattern."""
    configs, layers = [model.peft_config[source] for source in sources], adapted_modules(model)
    like, names = configs[0], [name for name in groups if not _is_parameter(layers[name])]
    factors = {config_key(name, layers[name]): group[0] for name, group in groups.items()}
    # PEFT saves the embeddings under a target only if a pattern or their short name finds them.
    listed = not (is_ambiguous(names, base_of(model)) or any(map(_is_embedding, names)))
    paths = (config.base_model_name_or_path for config in configs)
    options: dict[str, Any] = {
        "target_modules": names if listed else exact_pattern(names),
        "modules_to_save": heads or None,
        "base_model_name_or_path": next(filter(None, paths), None),
        **dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]),
    }
    options["r"], options["rank_pattern"] = _pattern({n: len(f.down) for n, f in factors.items()})
    if like.peft_type == "LORA":
        power = 0.5 if like.use_rslora else 1
        alphas = {n: _tidy(f.scale * len(f.down) ** power) for n, f in factors.items()}
        options |= _PLAIN | {"lora_alpha": _pattern(alphas)[0], "alpha_pattern": {}}
        options["lora_bias"] = any(f.bias is not None for f in factors.values())
        options["use_dora"] = any(f.magnitude is not None for f in factors.values())
        options["trainable_token_indices"] = {n: ids for n, (ids, _) in tokens.items()} or None
        options["target_parameters"] = None
        if len(names) < len(groups):
            fused = sorted({name for config in configs for name in config.target_parameters or ()})
            options |= {"target_parameters": fused, "lora_dropout": 0.0}
    return replace(like, **options)


def _add(model: Any, name: str, config: Any) -> None:
    """Add an adapter, hiding from PEFT the changes to the base model that it has already made."""
    with ExitStack() as stack:
        for each, (option, off) in product(
            [config, *model.peft_config.values()], _INVASIVE.items()
        ):
            if hasattr(each, option):
                stack.callback(setattr, each, option, getattr(each, option))
                setattr(each, option, off)
        model.add_adapter(name, config)


def _fill(layer: Any, adapter: str, group: list[Factors]) -> None:
    """Copy factors into a layer, at the scale that PEFT has given it."""
    scale, first = layer.scaling[adapter] if hasattr(layer, "scaling") else 1.0, group[0]
    down, up = _join_experts([part.down for part in group], [part.up for part in group])
    root = math.sqrt(scale)
    values = {"down": down / root, "up": up / root, "magnitude": first.magnitude}
    values["bias"] = torch.zeros(len(up)) if first.bias is None else first.bias / scale
    for key, parameter in _tensors(layer, adapter).items():
        if (value := values[key]) is not None:  # DoRA's first magnitudes suit idle factors
            parameter.data.copy_(value.reshape(parameter.shape))


def _pattern(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    """Split values into the commonest one and PEFT's pattern for the exceptions."""
    usual = max(values.values(), key=list(values.values()).count)
    return usual, {f"^{re.escape(name)}": v for name, v in values.items() if v != usual}


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-14) else alpha
