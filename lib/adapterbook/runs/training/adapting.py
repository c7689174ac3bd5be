"""Builds the method that a spec names."""

import dataclasses
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_model

import adapterbook as ab
from adapterbook.baselines import adalora
from adapterbook.data.task import Kind
from adapterbook.errors import InputError, unknown
from adapterbook.methods.bridge import method_of
from adapterbook.methods.files import within
from adapterbook.methods.lift import Lift
from adapterbook.methods.targets import check_experts, find_heads, find_targets
from adapterbook.runs.registry import GATED, METHODS, Registration
from adapterbook.runs.spec import Method, Spec
from adapterbook.runs.training.models import Base

#: Unless a spec asks for ``noise``, the continual methods run as their papers have them.
_AS_PUBLISHED = {"head": "random", "noise": 0.0}
_SET_BY_THE_RUN = {"seed", "format_version", "frozen_modules", "head"} | {
    field.name for field in dataclasses.fields(PeftConfig)
}


def _fields(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if field.init} - _SET_BY_THE_RUN


def _parts(method: Method) -> tuple[Registration, dict[str, Any], dict[str, Any]]:
    """Return a method's adapter, that adapter's arguments, and those of its own callback."""
    options: dict[str, Any] = dict(method.options)
    adapter, own = METHODS[method.name], set()
    if method.name == "coto":
        if (name := options.pop("adapter", GATED[0])) not in GATED:
            raise unknown("adapter for CoTo", name, GATED)
        adapter, own = METHODS[name], _fields(ab.CoTo) | {"adapter"}
    elif path := adapter.callback or adapter.baseline:
        own = _fields(resolve_name(path))
    known = _fields(resolve_name(adapter.config)) - set(adapter.fixed) if adapter.config else set()
    for name in options:
        if name not in known | own:
            raise unknown(f"option of {method.name}", name, known | own)
    driving = {name: options.pop(name) for name in own & set(options)}
    return adapter, {**options, **adapter.fixed}, driving


def check(spec: Spec) -> None:
    """Refuse a method that cannot be built as the spec asks, before anything slow is loaded."""
    name, version = spec.method.name, spec.method.version
    if version != METHODS[name].version:
        raise InputError(
            f"This spec asks for version {version} of {name}, and version "
            f"{METHODS[name].version} is installed. Leave the version out."
        )
    if METHODS[name].optimizer and spec.training.optimizer != "adamw":
        raise InputError(f"{name} is a form of AdamW. Leave optimizer out.")
    if spec.training.gated and name not in ("adamss", "sd_lora", "pfd"):
        raise InputError(f"gated is for adamss, sd_lora and pfd, not {name}. Use the method coto.")
    callback(spec)
    if METHODS[name].baseline:
        baseline(spec)


def baseline(spec: Spec) -> Any:
    """Return a class-incremental baseline with its options, but as yet no model."""
    method, _, options = _parts(spec.method)
    assert method.baseline
    return resolve_name(method.baseline)(**options)


def callback(spec: Spec) -> Any:
    """Return what drives the method during training."""
    adapter, _, options = _parts(spec.method)
    if adapter.callback:
        return resolve_name(adapter.callback)(**options)
    gated = spec.method.name == "coto" or spec.training.gated
    return ab.Callback(coto=ab.CoTo(**options, seed=spec.seed) if gated else None)


def adapt(base: Base, spec: Spec, kind: Kind) -> Any:
    """Wrap a base model. Full fine-tuning returns it as it is."""
    model, method = base.model, spec.method
    if method.name == "full":
        return model.requires_grad_(True)
    adapter, options, _ = _parts(method)
    heads = [] if kind == "generation" else find_heads(model)
    unset = [name for name in base.unset if not within(name, heads)]
    saved = [*heads, *unset, *(options.pop("modules_to_save", None) or ())]
    shared = {"task_type": _task_type(model, kind), "modules_to_save": saved or None}
    if adapter.config is None:
        # PEFT saves no head without an adapter, so one layer gets an adapter that stays at zero.
        target = find_targets(model, ["mlp"])[-1:]
        wrapped = get_peft_model(model, LoraConfig(r=1, target_modules=target, **shared))
        wrapped.get_base_model().get_submodule(target[0]).requires_grad_(False)
        return wrapped
    if adapter.config.startswith("peft."):
        check_experts(model, options.get("target_modules"))
        options["target_modules"] = find_targets(model, options.get("target_modules"))
    if method.name == "adalora":
        options = adalora.schedule(spec.training.steps) | options
    config = resolve_name(adapter.config)
    if hasattr(config, "seed"):
        options["seed"] = spec.seed
    options = {name: v for name, v in _AS_PUBLISHED.items() if hasattr(config, name)} | options
    wrapped = _wrap(model, method.name, config, {**options, **shared})
    if isinstance(lift := method_of(wrapped), Lift):
        lift.sorts_slots = True
    return wrapped


def _wrap(model: Any, name: str, config: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        return get_peft_model(model, config(**arguments))
    except InputError:
        raise
    except (ValueError, TypeError) as error:  # PEFT's complaints about its arguments
        raise InputError(
            f"Cannot build {name} with these options on this model: {error}"
        ) from error


def _task_type(model: Any, kind: Kind) -> str | None:
    if kind == "generation":
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return None if kind == "image_classification" else "SEQ_CLS"
