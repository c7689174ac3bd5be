"""The methods' place in PEFT. Only this file, ``layers`` and ``files`` touch PEFT's internals."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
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
from safetensors.torch import load_file
from torch import Tensor, nn

from adapterbook.errors import InputError, unknown
from adapterbook.formats import ADAPTER_FORMAT
from adapterbook.methods.base import HALF, Method, Resizable, Unhalved
from adapterbook.methods.blocks import Layers, in_blocks
from adapterbook.methods.card import write_card
from adapterbook.methods.files import (
    PREFIX,
    SKETCH,
    UPDATE,
    check_base,
    check_fit,
    check_name,
    check_weights,
    drawn_layers,
    of_base,
)
from adapterbook.methods.layers import AdaptedLayer, SavedModule, freeze
from adapterbook.methods.means_head import MeansHead
from adapterbook.methods.options import Count, check_fields
from adapterbook.methods.targets import find_heads, renamed
from adapterbook.methods.weights import is_quantised, is_sharded, keep_unpacked, matrix
from adapterbook.methods.wrapping import Wrap, connect_checkpoints

_FLOATS = (*HALF, torch.float32, torch.float64)


@dataclass
class AdapterConfig(PeftConfig):
    """What the configs of all methods have in common."""

    target_modules: list[str] | str | None = None
    #: Adapt only these blocks, counted from 0 or, if negative, from the top.
    layers_to_transform: Layers | None = field(default=None, kw_only=True)
    modules_to_save: list[str] | None = None
    #: Those of ``modules_to_save`` that the base model drew at random. They are saved, not trained.
    frozen_modules: list[str] | None = None
    format_version: Count = ADAPTER_FORMAT
    key: ClassVar[str]
    #: For the model card, since a task's Auto class may load another model. It is not saved.
    base_class = "transformers", "AutoModel"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = self.key
        check_fields(self, skip=frozenset(each.name for each in fields(PeftConfig)))
        self.check_kwargs(format_version=self.format_version)
        if self.format_version == 1:
            self.frozen_modules, self.format_version = [], ADAPTER_FORMAT

    @property
    def trainable_token_indices(self) -> None:
        """LoRA's option, which TRL sets when its ``chat_template_path`` adds tokens."""

    @trainable_token_indices.setter
    def trainable_token_indices(self, _: Any) -> None:
        raise InputError(
            "These methods cannot train single tokens. Add the tokens first, with TRL's "
            "clone_chat_template in place of chat_template_path, and give the config "
            "modules_to_save=['embed_tokens', 'lm_head']."
        )

    @classmethod
    def check_kwargs(cls, **saved: Any) -> dict[str, Any]:
        """Refuse a saved config that this version would misread."""
        strange = set(saved) - {each.name for each in fields(cls)}
        if strange or saved.get("format_version", 1) > ADAPTER_FORMAT:
            found = f"unknown fields {sorted(strange)}" if strange else "a newer format"
            raise InputError(f"This adapter's config has {found}. Upgrade adapterbook to load it.")
        return saved

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> None:
        """Write the config, and the model card beside it."""
        super().save_pretrained(save_directory, **kwargs)
        title = mapping.PEFT_TYPE_TO_TUNER_MAPPING[self.key].method_type.title
        write_card(Path(save_directory), title, self)

    @classmethod
    def from_pretrained(cls, path: Any, subfolder: str | None = None, **kwargs: Any) -> Any:
        """Read a saved config, having checked that the weights beside it are whole."""
        check_weights(Path(path, subfolder or ""))
        return super().from_pretrained(path, subfolder, **kwargs)


class Tuner(BaseTuner):
    """Builds a :class:`Method` for each adapter, and puts its updates into the model."""

    prefix = "ab_update"
    tuner_layer_cls = AdaptedLayer
    method_type: ClassVar[type[Method]]
    methods: dict[str, Method]
    #: One adapted layer of each adapter, which says whether that is in use.
    probe: list[Any]

    def __init__(self, model: nn.Module, config: Any, adapter_name: str, **options: Any) -> None:
        if hasattr(model, "peft_config"):  # PEFT would overwrite that adapter's config
            raise InputError(
                "This model already has an adapter. Start from a plain base model, or use the "
                "PEFT model's add_adapter or load_adapter."
            )
        on_disk = "disk" in (getattr(model, "hf_device_map", None) or {}).values()
        folder = Path(name := getattr(model, "name_or_path", None) or "")
        copy_at = folder.relative_to(folder.anchor)  # where PEFT writes its copy of those weights
        if on_disk and name and folder.is_dir() and copy_at.resolve() == folder.resolve():
            raise InputError(
                f"PEFT would overwrite the weights in {folder}, since some stay on disk. Load the "
                f"base model as {folder.resolve()}, in a working directory other than the root."
            )
        self.methods, self.probe = {}, []
        super().__init__(model, config, adapter_name, **options)
        self.wraps = self.method_type.wrap(model, self.active_method) + connect_checkpoints(model)
        if isinstance(config, PeftConfig) and hasattr(model, "_load_pretrained_model"):
            load = partial(self._load_for_transformers, adapter_name)
            self.wraps.append(Wrap(model, "_load_pretrained_model", load))

    def _load_for_transformers(self, name: str, load: Callable[..., Any], inputs: Any) -> Any:
        """Load through PEFT instead, since Transformers' own loader neither checks nor resizes."""
        state = dict(inputs.get("state_dict") or {})
        for file in inputs.get("checkpoint_files") or ():
            check_weights(Path(file).parent)
            state |= load_file(file)
        state = {key.removeprefix(PREFIX): tensor for key, tensor in state.items()}
        set_peft_model_state_dict(self.model, state, name)
        report, offloaded = load(**inputs | {"state_dict": {}, "checkpoint_files": None})
        report.missing_keys = set()
        return report, offloaded

    def inject_adapter(
        self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        check_name(adapter_name)
        given = self.peft_config[adapter_name]
        twin = next((name for name, m in self.methods.items() if m.config is given), None)
        # Work on a copy, so that one config can serve several models.
        config = self.peft_config[adapter_name] = copy.deepcopy(given)
        config.base_class = type(model).__module__, type(model).__name__
        heads = find_heads(model)
        if config.frozen_modules is None:
            config.frozen_modules = drawn_layers(model, [*heads, *(config.modules_to_save or ())])
        config.modules_to_save = [*(config.modules_to_save or ()), *config.frozen_modules]
        bases = self._bases(model, config)
        config.target_modules, config.layers_to_transform = set(bases), None
        config.modules_to_save = sorted({*heads, *config.modules_to_save}) or None
        _check_unquantised(model, config.modules_to_save or [])
        keep_unpacked(model)
        method = self.methods[adapter_name] = self.method_type(config, model, bases)
        if not config.inference_mode and not any(p.is_meta for p in method.parameters()):
            method.initialise()
        if hasattr(model, "hf_device_map"):
            _bring_onto_cpu(method)
        if twin is not None:
            method.inherit(self.methods[twin])
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        for name, module in model.named_modules():
            if isinstance(module, ModulesToSaveWrapper):
                SavedModule.adopt(module)
                if name in config.frozen_modules:
                    own = module.modules_to_save[adapter_name]
                    freeze(own, dict(own.named_parameters()))
        self.probe.append(model.get_submodule(next(iter(bases))))
        if method.continual:
            self._show_classes(of_base=True)
            method.head = MeansHead(method, head_modules(model, adapter_name))
            for module in model.modules() if twin is not None else ():
                if isinstance(module, SavedModule) and twin in (copies := module.modules_to_save):
                    copies[adapter_name].load_state_dict(copies[twin].state_dict())
            self._show_classes()
        for name, weight in model.named_parameters() if self._is_quantised() else ():
            if f"{UPDATE}{adapter_name}." in name or f".modules_to_save.{adapter_name}." in name:
                weight.__class__ = Unhalved

    def _is_quantised(self) -> bool:
        return any(map(is_quantised, self.model.modules()))

    def _bases(self, model: nn.Module, config: Any) -> dict[str, nn.Module]:
        """Find and check the layers to adapt, before anything is changed."""
        title = self.method_type.title
        refusal = (
            f"{title} takes no quantised weights but those of bitsandbytes. Load the original "
            "model with a BitsAndBytesConfig, or in bf16 or fp32."
        )
        quantiser = getattr(model, "quantization_method", None)
        if getattr(model, "is_quantized", False) and quantiser != "bitsandbytes":
            raise InputError(refusal)
        modules = dict(model.named_modules())
        for name in set(config.modules_to_save or ()) - {"classifier", "score", "pre_classifier"}:
            if not any(f".{key}".endswith(f".{name}") for key in modules):
                leaves = {key.rpartition(".")[2] for key in modules if key}
                raise unknown("module to save", name, leaves)
        saved = "|".join(map(re.escape, config.modules_to_save or ()))
        bases = {}
        targets = self.method_type.targets(model, config)
        for name in in_blocks(model, targets, config.layers_to_transform):
            if saved and re.search(rf"(^|\.)({saved})($|\.)", name):
                continue
            layer = modules[name]
            if isinstance(layer, BaseTunerLayer) and layer.merged:
                raise InputError("Another adapter is merged. Call unmerge_adapter() first.")
            bases[name] = base = getattr(layer, "base_layer", layer)
            if base.weight.dtype not in _FLOATS and not is_quantised(base):
                raise InputError(f"{name} is quantised. {refusal}")
            if (
                base.weight.is_meta
                and hasattr(model, "hf_device_map")
                and not config.inference_mode
            ):
                raise InputError(
                    f"{name} is offloaded, so {title} cannot train it. Load the base model without "
                    "offloading. A trained adapter does load on an offloaded base."
                )
        if not bases:
            raise InputError("Every target is also in modules_to_save. Name each in one only.")
        return bases

    def _create_and_replace(
        self, config: Any, adapter_name: str, target: Any, name: str, parent: Any, current_key: str
    ) -> None:
        if current_key not in self.methods[adapter_name].updates:
            return  # PEFT matches a target by its ending
        if not isinstance(target, AdaptedLayer):
            setattr(parent, name, target := AdaptedLayer(target))
        target.ab_update[adapter_name] = self.methods[adapter_name].updates[current_key]

    def active_method(self) -> Method | None:
        """Return the method that a forward pass would use."""
        layers: Any = (layer for layer in self.probe if not layer.disable_adapters)
        return next((u.method for layer in layers for u in layer.updates().values()), None)

    def __getstate__(self) -> dict[str, Any]:
        self._fit_heads()  # since a pickle leaves out their samples
        return super().__getstate__()

    def set_adapter(self, adapter_name: Any, *args: Any, **kwargs: Any) -> None:
        if adapter_name not in (self.active_adapter, self.active_adapters):
            self._fit_heads()
        super().set_adapter(adapter_name, *args, **kwargs)
        self._show_classes()

    def _enable_adapter_layers(self, *args: Any, **kwargs: Any) -> None:
        super()._enable_adapter_layers(*args, **kwargs)
        self._show_classes()
        if not self.model.training:  # it may have left train mode while the adapter was off
            self._fit_heads()

    def delete_adapter(self, adapter_name: str) -> None:
        super().delete_adapter(adapter_name)
        self._show_classes()
        if (head := self.methods.pop(adapter_name).head) is not None:
            head.release()

    def _fit_heads(self) -> None:
        """Bring a head up to date while its adapter can still give it features."""
        if (method := self.active_method()) and method.head is not None:
            method.head.refresh()

    def _show_classes(self, of_base: bool = False) -> None:
        """Make the model's config name the classes of the adapter in use."""
        active = None if of_base else self.active_method()
        for method in sorted(self.methods.values(), key=lambda method: method is active):
            if method.head is not None:
                method.head.activate(method is active)

    @contextmanager
    def _enable_peft_forward_hooks(self, *_: Any, **inputs: Any) -> Iterator[None]:
        """Serve PEFT's ``adapter_names``, which gives each row of a batch its own adapter."""
        for wrap in self.wraps:  # PEFT comes here before every call
            wrap.resurface()
        for layer in self.probe:
            check_unsharded(layer.ab_update.parameters())
        names = inputs.get("adapter_names") or ()
        for name in set(names) - {"__base__"}:
            if name not in self.methods:
                raise unknown("adapter", name, [*self.methods, "__base__"])
            method = self.methods[name]
            if not method.mergeable and method is not self.active_method():
                raise InputError(
                    f"Under {method.title}, adapter_names takes the active adapter and '__base__'. "
                    "To let the inputs choose among adapters, join those with adapterbook.combine."
                )
            if any("experts" in target.split(".") for target in method.bases):
                raise InputError("Experts see no whole rows. Use set_adapter, not adapter_names.")
        modules = self.model.modules() if names else ()
        layers = [module for module in modules if isinstance(module, AdaptedLayer | SavedModule)]
        if names and (self.model.training or any(layer.merged_adapters for layer in layers)):
            raise InputError("adapter_names needs a model that is in eval mode, and not merged.")
        for layer in layers:
            layer.row_names = names
        try:
            yield
        finally:
            for layer in layers:
                layer.row_names = ()

    def _check_merge_allowed(self) -> None:
        if not self.method_type.mergeable:
            raise InputError(
                f"{self.method_type.title} weighs its blocks anew for each input, so it cannot be "
                "merged. Keep the PEFT model, or call unload() to drop the adapter."
            )
        if self._is_quantised():
            raise InputError(
                "Merging into a quantised base would round the update away. Save the adapter, load "
                "the base with the same BitsAndBytesConfig, call base.dequantize(), and merge "
                "PeftModel.from_pretrained(base, folder)."
            )
        if "fsdp_root" in vars(self.model):
            raise InputError(
                "FSDP has sharded the base model. Save the adapter, and merge it in one process."
            )
        super()._check_merge_allowed()
        self._fit_heads()

    def _unload_and_optionally_merge(self, merge: bool = True, **kwargs: Any) -> nn.Module:
        kept = (kwargs.get("adapter_names") or self.active_adapters) if merge else ()
        model = super()._unload_and_optionally_merge(merge=merge, **kwargs)
        for wrap in self.wraps:
            wrap.remove()
        for name, method in sorted(self.methods.items(), key=lambda item: item[0] in kept):
            if method.head is not None:
                method.head.activate(name in kept)
                method.head.release()
            if name in kept:
                for module in map(model.get_submodule, method.config.frozen_modules):
                    freeze(module, dict(module.named_buffers()), False)
        if merge and {torch.float32} < {weight.dtype for weight in model.parameters()}:
            # The merged layers are in float32, and a plain model runs in one precision.
            model._apply(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor)
            for config in (vars(module).get("config") for module in model.modules()):
                if hasattr(config, "dtype"):
                    config.dtype = torch.float32
        return model

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        return key.replace(f"{UPDATE}{adapter_name}.", UPDATE, 1)

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, adapter_name: str, state_dict: dict[str, Tensor], **_: Any
    ) -> dict[str, Tensor]:
        # PEFT has dropped each key that ends in another adapter's name, such as "A".
        own = {k: v for k, v in model.state_dict().items() if f"{UPDATE}{adapter_name}." in k}
        state = {key: state_dict.get(key, tensor) for key, tensor in own.items()}
        method = method_of(model, adapter_name)
        return state | (of_base(method) if method.of_base is None else method.of_base)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Refuse, before loading any of it, a file that does not match the model."""
        given = {key.removeprefix(PREFIX): tensor for key, tensor in state_dict.items()}
        places = {UPDATE: f"{UPDATE}{adapter_name}.", ".": f".modules_to_save.{adapter_name}."}
        own, free, keys = {}, set(), {}
        held = {k.replace(places[UPDATE], UPDATE).removeprefix(PREFIX) for k in model.state_dict()}
        given = dict(zip(renamed(base_of(model), list(given), held), given.values(), strict=True))
        for key, tensor in model.state_dict().items():
            for stored, live in places.items():
                if live in key:
                    name = key.replace(live, stored, 1).removeprefix(PREFIX)
                    own[name], keys[name] = tensor, key
                    path, _, leaf = key.rpartition(".")
                    if isinstance(holder := model.get_submodule(path), Resizable):
                        if leaf in holder.resizable + holder.since_format_2:
                            free.add(name)
                        if leaf in holder.since_format_2:
                            given.setdefault(name, tensor.new_empty(0, device="cpu"))
        for key in given.keys() - own.keys():  # format 1 left the adapter's name in nested keys
            if (nameless := re.sub(rf"(?<={UPDATE})[^.]+\.", "", key)) in own:
                given[nameless] = given.pop(key)
        base = given.pop(SKETCH.removeprefix(PREFIX), None)
        check_fit(given, own, free)
        if base is not None:
            check_base(base, method_of(model, adapter_name))
        return {keys.get(name, PREFIX + name): tensor for name, tensor in given.items()}


def check_unsharded(parameters: Iterable[Tensor]) -> None:
    """Refuse an adapter that FSDP has sharded."""
    if any(map(is_sharded, parameters)):
        raise InputError(
            "FSDP must leave this adapter whole. Give Trainer callbacks=[adapterbook.Callback()], "
            "or call adapterbook.attach after making the Accelerator and before its prepare."
        )


def _check_unquantised(model: nn.Module, saved: list[str]) -> None:
    """Refuse quantised layers among the modules that an adapter keeps whole."""
    for name, layer in model.named_modules():
        # A new head is a layer of bitsandbytes too, though its weight was never packed.
        packs = type(layer).__module__.startswith("bitsandbytes.")
        if packs and any(f".{module}." in f".{name}." for module in saved):
            raise InputError(
                f"{name} is quantised, so the adapter cannot keep a copy of it. Load the model "
                f"with BitsAndBytesConfig(llm_int8_skip_modules={saved}), also at 4 bits."
            )


def _bring_onto_cpu(method: Method) -> None:
    """Give the updates of offloaded layers real tensors, for a file to be loaded into."""
    for name, update in method.updates.items():
        if update.shape.is_meta:
            update.to_empty(device="cpu").shape.copy_(
                torch.tensor(matrix(method.bases[name]).shape)
            )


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


def call_without_adapter(layer: Any, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Call a layer's ``forward`` as if its adapters were disabled, but leave them trainable."""
    was, layer._disable_adapters = layer._disable_adapters, True
    try:
        return forward(**inputs)
    finally:
        layer._disable_adapters = was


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


def method_of(model: nn.Module, name: str | None = None) -> Any:
    """Return the :class:`Method` of an adapter, by default the active one, if it is ours."""
    layers = (layer for layer in model.modules() if isinstance(layer, AdaptedLayer))
    updates = (update for layer in layers for update in layer.updates(name and [name]).values())
    return next((update.method for update in updates), None)


def read_adapter(source: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the config and saved tensors of a PEFT model, a folder or a hub repository."""
    if isinstance(source, nn.Module):
        name: Any = source.active_adapter
        config = source.peft_config[name]  # type: ignore[index]
        return config, get_peft_model_state_dict(source, None, name, save_embedding_layers=False)
    check_weights(Path(source))
    return PeftConfig.from_pretrained(str(source)), load_peft_weights(str(source), device="cpu")
