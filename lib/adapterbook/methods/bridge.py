"""The methods' place in PEFT. No other file touches PEFT's internals."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import (
    PeftConfig,
    get_peft_model_state_dict,
    load_peft_weights,
    mapping,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from adapterbook.errors import InputError, unknown
from adapterbook.methods.base import IN_TRAINING, Method, matrix
from adapterbook.methods.checkpointing import connect_checkpoints
from adapterbook.methods.heads import GrowingHead
from adapterbook.methods.options import Count, check_fields
from adapterbook.methods.targets import find_heads, find_targets
from adapterbook.methods.wrapping import Wrap

FORMAT_VERSION = 1
WEIGHTS_FILE = "adapter_model.safetensors"
#: A saved tensor's key is ``PREFIX + module + UPDATE + tensor``.
PREFIX, UPDATE = "base_model.model.", ".ab_update."
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class AdapterConfig(PeftConfig):
    """What the configs of all methods have in common."""

    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    format_version: Count = FORMAT_VERSION
    key: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = self.key
        check_fields(self, skip=frozenset(field.name for field in fields(PeftConfig)))
        self.check_kwargs(format_version=self.format_version)

    @classmethod
    def check_kwargs(cls, **saved: Any) -> dict[str, Any]:
        """Refuse a saved config that this version would misread."""
        strange = set(saved) - {field.name for field in fields(cls)}
        if strange or saved.get("format_version", 1) > FORMAT_VERSION:
            found = f"unknown fields {sorted(strange)}" if strange else "a newer format"
            raise InputError(f"This adapter's config has {found}. Upgrade adapterbook to load it.")
        return saved

    @classmethod
    def from_pretrained(cls, path: Any, subfolder: str | None = None, **kwargs: Any) -> Any:
        """Read a saved config, having checked that the weights beside it are whole."""
        _check_weights(Path(path, subfolder or ""))
        return super().from_pretrained(path, subfolder, **kwargs)


class AdaptedLayer(nn.Module, BaseTunerLayer):
    """A frozen linear layer with its named updates, of which one is active."""

    adapter_layer_names = ("ab_update",)
    active_adapters: list[str]

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base_layer: Any = base
        self.ab_update = nn.ModuleDict()
        self.merged_adapters: list[str] = []
        self.unmerged: dict[str, Any] = {}
        self.rounding = (0.0, 0.0)  # squared norms: what merging lost, and the whole update
        self.train(base.training)

    def updates(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """Return the update that ``names``, or else the active adapters, have here, if any."""
        chosen = {
            n: self.ab_update[n] for n in names or self.active_adapters if n in self.ab_update
        }
        if len(chosen) > 1:
            raise InputError(f"Only one adapter can act at a time. Choose from {list(chosen)}.")
        return chosen

    def forward(self, x: Tensor, skip: bool = False) -> Tensor:
        if self.disable_adapters:
            self.unmerge()
        elif not self.merged:
            for update in self.updates().values():
                if torch.is_grad_enabled():
                    IN_TRAINING.add(update.method)
                apply, base = update.skipped if skip else update, self.base_layer
                return apply(base, x[None])[0] if x.ndim == 1 else apply(base, x)
        return self.base_layer(x)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Give the base layer new tensors, and keep the old ones so that unmerging is exact."""
        base = self.base_layer
        for name, update in self.updates(adapter_names).items():
            if name in self.merged_adapters:
                continue
            if self.merged:
                raise InputError("Another adapter is merged. Call unmerge_adapter() first.")
            weight, bias = update.merged(base)
            if safe_merge and not weight.isfinite().all():
                raise InputError(f"Adapter {name!r} is not finite in {update.name}; not merging.")
            lost, change = weight.to(base.weight.dtype) - weight, weight - matrix(base)
            self.rounding = (float(lost.square().sum()), float(change.square().sum()))
            self.unmerged = {"weight": base.weight, "bias": base.bias}
            self._set(weight=weight.T if isinstance(base, Conv1D) else weight, bias=bias)
            self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if self.merged:
            self._set(**self.unmerged)
            self.unmerged, self.merged_adapters = {}, []

    def unload_and_optionally_merge_module(self, merge: bool, **options: Any) -> nn.Module:
        if merge:
            self.merge(**options)
        self.unmerged = {}
        return self.base_layer

    def _set(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                value = tensor.to(getattr(self.base_layer, name)).contiguous()
                kept = value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)
                setattr(self.base_layer, name, kept)


class Tuner(BaseTuner):
    """Builds a :class:`Method` for each adapter, and puts its updates into the model."""

    prefix = "ab_update"
    tuner_layer_cls = AdaptedLayer
    method_type: ClassVar[type[Method]]
    methods: dict[str, Method]

    def __init__(self, model: nn.Module, config: Any, adapter_name: str, **options: Any) -> None:
        if hasattr(model, "peft_config"):  # PEFT would overwrite that adapter's config
            raise InputError(
                "This model already has an adapter. Start from a plain base model, or use the "
                "PEFT model's add_adapter or load_adapter."
            )
        self.methods = {}
        super().__init__(model, config, adapter_name, **options)
        self.wraps = self.method_type.wrap(model, self.active_method) + connect_checkpoints(model)
        if isinstance(config, PeftConfig) and hasattr(model, "_load_pretrained_model"):
            load = partial(self._load_for_transformers, adapter_name)
            self.wraps.append(Wrap(model, "_load_pretrained_model", load))

    def _load_for_transformers(self, name: str, load: Callable[..., Any], inputs: Any) -> Any:
        """Load through PEFT first, since Transformers' own loader neither checks nor resizes."""
        state = dict(inputs.get("state_dict") or {})
        for file in inputs.get("checkpoint_files") or ():
            _check_weights(Path(file).parent)
            state |= load_file(file)
        state = {key.removeprefix(PREFIX): tensor for key, tensor in state.items()}
        set_peft_model_state_dict(self.model, state, name)
        return load(**inputs)

    def inject_adapter(
        self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        # Work on a copy, so that one config can serve several models.
        config = self.peft_config[adapter_name] = copy.deepcopy(self.peft_config[adapter_name])
        heads = find_heads(model)
        bases = self._bases(model, config)
        config.target_modules = set(bases)
        config.modules_to_save = sorted({*heads, *(config.modules_to_save or ())}) or None
        method = self.methods[adapter_name] = self.method_type(config, model, bases)
        if not config.inference_mode and not any(p.is_meta for p in method.parameters()):
            method.initialise()
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        self.probe = [model.get_submodule(next(iter(m.bases))) for m in self.methods.values()]
        if method.continual:
            masked = getattr(config, "mask_old_classes", True)
            active = partial(self._is_active, method)
            method.head = GrowingHead(model, head_modules(model, adapter_name), masked, active)

    def _bases(self, model: nn.Module, config: Any) -> dict[str, nn.Module]:
        """Find and check the layers to adapt, before anything is changed."""
        title = self.method_type.title
        refusal = f"{title} does not work on quantised weights. Load the model in bf16 or fp32."
        if getattr(model, "is_quantized", False):
            raise InputError(refusal)
        modules = dict(model.named_modules())
        for name in set(config.modules_to_save or ()) - {"classifier", "score", "pre_classifier"}:
            if not any(f".{key}".endswith(f".{name}") for key in modules):
                leaves = {key.rpartition(".")[2] for key in modules if key}
                raise unknown("module to save", name, leaves)
        saved = "|".join(map(re.escape, config.modules_to_save or ()))
        bases = {}
        for name in find_targets(model, config.target_modules, self.method_type.default_targets):
            if saved and re.search(rf"(^|\.)({saved})($|\.)", name):
                continue
            layer = modules[name]
            if isinstance(layer, BaseTunerLayer) and layer.merged:
                raise InputError("Another adapter is merged. Call unmerge_adapter() first.")
            bases[name] = base = getattr(layer, "base_layer", layer)
            if base.weight.dtype not in _FLOATS or hasattr(base.weight, "quant_state"):
                raise InputError(f"{name} is quantised. {refusal}")
        if not bases:
            raise InputError("Every target is also in modules_to_save. Name each in one only.")
        return bases

    def _create_and_replace(
        self, config: Any, adapter_name: str, target: Any, name: str, parent: Any, current_key: str
    ) -> None:
        if not isinstance(target, AdaptedLayer):
            setattr(parent, name, target := AdaptedLayer(target))
        target.ab_update[adapter_name] = self.methods[adapter_name].updates[current_key]

    def active_method(self) -> Method | None:
        """Return the method that a forward pass would use."""
        layers: Any = (layer for layer in self.probe if not layer.disable_adapters)
        return next((u.method for layer in layers for u in layer.updates().values()), None)

    def _is_active(self, method: Method) -> bool:
        return self.active_method() is method

    def _check_merge_allowed(self) -> None:
        if not self.method_type.mergeable:
            raise InputError(
                f"{self.method_type.title} weighs its blocks anew for each input, so it cannot be "
                "merged. Keep the PEFT model, or call unload() to drop the adapter."
            )
        super()._check_merge_allowed()

    def merge_adapter(self, *args: Any, **kwargs: Any) -> None:
        super().merge_adapter(*args, **kwargs)
        _report_rounding(adapted_modules(self.model).values())

    def _unload_and_optionally_merge(self, merge: bool = True, **kwargs: Any) -> nn.Module:
        layers = list(adapted_modules(self.model).values())
        kept = kwargs.get("adapter_names") or self.active_adapters
        model = super()._unload_and_optionally_merge(merge=merge, **kwargs)
        for wrap in self.wraps:
            wrap.remove()
        for name in sorted(self.methods, key=lambda name: name in kept):
            if (head := self.methods[name].head) is not None:
                head.release(keep=merge and name in kept)
        if merge:
            _report_rounding(layers)
        return model

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Refuse, before loading any of it, a file that does not match the model."""
        saved = super()._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)
        own = {k: v for k, v in model.state_dict().items() if f"{UPDATE}{adapter_name}." in k}
        wrong = [f"lacks {key}" for key in own if key not in saved]
        wrong += [f"has an extra {key}" for key in saved if UPDATE in key and key not in own]
        wrong += [
            f"has {key} = {saved[key].tolist()}, not {own[key].tolist()}"
            for key in own
            if key.endswith(".shape") and key in saved and saved[key].tolist() != own[key].tolist()
        ]
        if wrong:
            raise InputError(
                f"The saved adapter does not fit this model: it {wrong[0]} ({len(wrong)} such in "
                "all). Load it on the base model and Transformers release that it was trained with."
            )
        return saved


def register(key: str, config_type: type[AdapterConfig], method_type: type[Method]) -> None:
    """Make a method known to ``get_peft_model`` and to PEFT's loaders."""
    config_type.key = key = f"ADAPTERBOOK_{key}"
    name = f"{method_type.__name__}Model"
    tuner = type(name, (Tuner,), {"method_type": method_type, "__module__": __name__})
    globals()[name] = tuner  # so that a model can be sent to another process
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[key] = config_type
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[key] = tuner
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[key] = Tuner.prefix


def adapted_modules(model: nn.Module) -> dict[str, Any]:
    """Return the layers with an adapter, ours or PEFT's, by their names in the base model."""
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, BaseTunerLayer))
    return {name.split(PREFIX, 1)[-1]: layer for name, layer in layers}


def base_of(model: nn.Module) -> nn.Module:
    """Return the Transformers model inside a PEFT model, however that is wrapped in turn."""
    return next((m.model for m in model.modules() if isinstance(m, BaseTuner)), model)


def head_modules(model: nn.Module, adapter_name: str = "default") -> list[nn.Module]:
    """Return an adapter's own copies of a base model's head modules."""
    heads = (getattr(model, name) for name in find_heads(model))
    return [h.modules_to_save[adapter_name] for h in heads if isinstance(h, ModulesToSaveWrapper)]


def saved_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the active copies of all ``modules_to_save`` in a base model, by name."""
    return {
        name: module.modules_to_save[module.active_adapters[0]]
        for name, module in model.named_modules()
        if isinstance(module, ModulesToSaveWrapper) and module.active_adapters
    }


def method_of(model: nn.Module) -> Any:
    """Return the :class:`Method` of a model's active adapter, or ``None`` if it is not ours."""
    layers = (layer for layer in model.modules() if isinstance(layer, AdaptedLayer))
    return next((update.method for layer in layers for update in layer.updates().values()), None)


def read_adapter(source: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the config and saved tensors of a PEFT model, a folder or a hub repository."""
    if isinstance(source, nn.Module):
        name: Any = source.active_adapter
        config = source.peft_config[name]  # type: ignore[index]
        return config, get_peft_model_state_dict(source, None, name, save_embedding_layers=False)
    _check_weights(Path(source))
    return PeftConfig.from_pretrained(str(source)), load_peft_weights(str(source), device="cpu")


def _check_weights(folder: Path) -> None:
    file = folder / WEIGHTS_FILE
    if not file.exists() and (folder / "adapter_model.bin").exists():
        raise InputError(f"{folder} holds a pickle. Save the adapter again as safetensors.")
    try:
        if file.exists():
            safe_open(file, "pt")
    except SafetensorError as error:
        raise InputError(f"{file} is cut short or damaged ({error}). Copy it again.") from None


def _report_rounding(layers: Iterable[AdaptedLayer]) -> None:
    lost, whole = map(sum, zip(*(layer.rounding for layer in layers), strict=True))
    if lost > 0.01**2 * whole:
        warnings.warn(
            f"Rounding the merged weights lost {(lost / whole) ** 0.5:.0%} of the update, by norm. "
            "To keep it, call model.float() before merging.",
            stacklevel=4,
        )
