"""Read PEFT's LoRA, DoRA and HiRA adapters as plain matrices, and write matrices as a new adapter.

No other file of this package knows how PEFT stores them.
"""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from torch import Tensor, nn

from adapterbook.errors import InputError, unknown
from adapterbook.methods import fresh
from adapterbook.methods.bridge import AdapterConfig, adapted_modules, base_of
from adapterbook.methods.coto import KEEP_BASE

#: Options with which an adapter is more than the tensors of :class:`Factors` and its heads.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
#: Options with which an adapter changes the base model, under all the others too.
_INVASIVE = ("bias", "layer_replication")
#: PEFT leaves out of an adapter's file every key that ends in another adapter's name.
_TENSOR_NAMES = ("weight", "bias")


class Factors(NamedTuple):
    """One module's update ``up @ down``, in float64 on the CPU.

    Each factor holds the square root of LoRA's scale, so adapters of any scale can be compared.
    """

    down: Tensor  # (rank, d_in), with a convolution's kernel flattened
    up: Tensor  # (d_out, rank)
    scale: float = 1.0  # taken out of the factors again when they are written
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
        for option in _INVASIVE:
            if getattr(config, option, None) not in (None, "none"):
                raise InputError(
                    f"Adapter {name!r} sets {option}, so it changes the base model under every "
                    "adapter. Load only adapters without that option, on a fresh base model."
                )
    if any(layer.merged for layer in adapted_modules(model).values()):
        raise InputError("An adapter is merged into the weights. Call unmerge_adapter() first.")


def check_new_name(model: Any, name: str) -> None:
    """Refuse a name under which PEFT could not add another adapter, or save them all whole."""
    taken = {"", *_TENSOR_NAMES}
    if not isinstance(name, str) or "." in name or name in taken or hasattr(nn.ModuleDict(), name):
        raise InputError(
            f"{name!r} cannot name an adapter. Use a word without dots that is not weight, bias or "
            "an attribute of torch's ModuleDict."
        )
    for other in set(_TENSOR_NAMES) & set(model.peft_config):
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
        if (value := getattr(model.peft_config[adapter], option, None)) and value != "none":
            raise InputError(
                f"Adapter {adapter!r} sets {option}, so it is more than a low-rank update of each "
                "layer. Use an adapter trained without that option."
            )
    layers = {name: layer for name, layer in adapted_modules(model).items() if adapter in layer.r}
    for name, layer in layers.items():
        _check_outermost(name)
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
        found[name] = Factors(
            down=root * own["down"].flatten(1),
            up=math.copysign(root, scale) * own["up"].flatten(1),
            scale=abs(scale) or 1.0,
            bias=scale * own["bias"] if "bias" in own else None,
            magnitude=own["magnitude"].clone() if "magnitude" in own else None,
        )
    return found


def read_heads(model: Any, adapters: Sequence[str]) -> dict[str, list[nn.Module]]:
    """Return what each adapter uses in place of every module that one of them saves whole."""
    heads = {}
    for name, module in _wrappers(model).items():
        copies = dict(module.modules_to_save.items())
        if copies.keys() & set(adapters):
            _check_outermost(name)
            heads[name] = [copies.get(adapter, module.original_module) for adapter in adapters]
    return heads


def copy_heads(model: Any, adapter: str) -> dict[str, nn.Module]:
    """Copy the modules that an adapter saves whole."""
    return {name: copy.deepcopy(head) for name, (head,) in read_heads(model, [adapter]).items()}


def completed(
    model: Any, factors: dict[str, Factors], heads: dict[str, nn.Module], sources: Sequence[str]
) -> tuple[dict[str, Factors], dict[str, nn.Module]]:
    """Add to a new adapter what its sources rely on, and a fresh base model would not have."""
    factors, heads, base = dict(factors), dict(heads), base_of(model)
    layers, wrappers, plain = adapted_modules(model), _wrappers(model), fresh.plain_modules(base)
    for name, module in fresh.altered_modules(base).items():
        if outer := fresh.within(name, wrappers):
            if outer not in heads:
                heads[outer] = copy.deepcopy(plain[outer])
        elif name not in layers:
            if not (any(module.children()) or fresh.is_ambiguous([name], base)):
                heads[name] = copy.deepcopy(module)
        elif _is_embedding(name) and name not in factors:  # PEFT saves it only as a target
            for source in (source for source in sources if source in layers[name].r):
                factors[name] = read_factors(model, source)[name].idle()
    return factors, heads


def write(
    model: Any, name: str, factors: dict[str, Factors], heads: dict[str, nn.Module], like: str
) -> None:
    """Add an adapter without activating it. Options such as dropout are those of ``like``."""
    parts = [part for outer, head in heads.items() for part in fresh.plain_modules(head, outer)]
    parts += model.peft_config[like].modules_to_save or ()
    if any(part.rpartition(".")[2] == name for part in parts):
        raise InputError(f"PEFT would mistake {name!r} for a saved module. Pass another name.")
    if model.peft_config[like].peft_type == "HIRA":  # PEFT ignores rank_pattern on a fresh model
        rank = max(len(part.down) for part in factors.values())
        factors = {module: _padded(part, rank) for module, part in factors.items()}
    else:
        factors = _one_alpha(factors, model.peft_config[like])
    config = _config(model, model.peft_config[like], factors, list(heads))
    with restored(model), torch.random.fork_rng([]):  # PEFT draws a start that we overwrite
        model.add_adapter(name, config)
    layers = adapted_modules(model)
    for module, new in factors.items():
        root = math.sqrt(new.scale)
        values = {"down": new.down / root, "up": new.up / root, "magnitude": new.magnitude}
        values["bias"] = torch.zeros(len(new.up)) if new.bias is None else new.bias / new.scale
        for key, parameter in _tensors(layers[module], name).items():
            if (value := values[key]) is not None:  # DoRA's first magnitudes suit idle factors
                parameter.data.copy_(value.reshape(parameter.shape))
    for module, head in heads.items():
        wrapper: Any = base_of(model).get_submodule(module)
        wrapper.modules_to_save[name] = head.requires_grad_(False).train(wrapper.training)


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and put back each module's mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def _wrappers(model: Any) -> dict[str, Any]:
    modules = base_of(model).named_modules()
    return {name: module for name, module in modules if isinstance(module, ModulesToSaveWrapper)}


def _check_outermost(name: str) -> None:
    outer, *inner = re.split(r"\.(?:original_module|modules_to_save)\b", name)
    if inner:
        raise InputError(
            f"One adapter saves {outer} whole and another changes a part of it, which PEFT cannot "
            "keep apart. Load only adapters that treat that module alike."
        )


def _is_embedding(name: str) -> bool:
    return name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES


def _tensors(layer: Any, adapter: str) -> dict[str, Tensor]:
    """Return an adapter's parameters in one layer, under the names of :class:`Factors`."""
    found = {}
    for attribute in layer.adapter_layer_names:  # lora_A, hira_embedding_B and so on
        if adapter in (store := getattr(layer, attribute)):
            key = {"_A": "down", "_B": "up"}.get(attribute[-2:], "magnitude")
            found[key] = getattr(store[adapter], "weight", store[adapter])
            if getattr(store[adapter], "bias", None) is not None:
                found["bias"] = store[adapter].bias
    return found


def _padded(part: Factors, rank: int) -> Factors:
    pad, extra = nn.functional.pad, rank - len(part.down)
    return part._replace(down=pad(part.down, (0, 0, 0, extra)), up=pad(part.up, (0, extra)))


def _alphas(factors: dict[str, Factors], like: Any) -> dict[str, float]:
    power = 0.5 if like.use_rslora else 1
    return {name: _tidy(part.scale * len(part.down) ** power) for name, part in factors.items()}


def _one_alpha(factors: dict[str, Factors], like: Any) -> dict[str, Factors]:
    """Keep the updates, and give all modules one alpha, since llama.cpp ignores alpha_pattern."""
    usual, _ = _pattern(alphas := _alphas(factors, like))
    return {n: part._replace(scale=part.scale * (usual / alphas[n])) for n, part in factors.items()}


def _config(model: Any, like: Any, factors: dict[str, Factors], heads: list[str]) -> Any:
    """Describe exactly these modules, ranks and scales."""
    names = list(factors)
    # PEFT saves the embeddings under a target only if a pattern or their short name finds them.
    listed = not (fresh.is_ambiguous(names, base_of(model)) or any(map(_is_embedding, names)))
    options: dict[str, Any] = {
        "target_modules": names if listed else fresh.pattern(names),
        "modules_to_save": heads or None,
        **dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]),
    }
    options["r"], options["rank_pattern"] = _pattern({n: len(f.down) for n, f in factors.items()})
    if like.peft_type == "LORA":
        options |= {"lora_alpha": _pattern(_alphas(factors, like))[0], "alpha_pattern": {}}
        options["lora_bias"] = any(f.bias is not None for f in factors.values())
        options["use_dora"] = any(f.magnitude is not None for f in factors.values())
        options |= {"init_lora_weights": True, "eva_config": None}
    return replace(like, **options)


def _pattern(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    """Split values into the commonest one and PEFT's pattern for the exceptions."""
    usual = max(values.values(), key=list(values.values()).count)
    return usual, {f"^{re.escape(name)}": v for name, v in values.items() if v != usual}


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-14) else alpha
