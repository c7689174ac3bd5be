"""Builds the method that a spec names, from its registration."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from peft import LoraConfig, PeftConfig, get_peft_model

import adapterbook as ab
from adapterbook.errors import InputError, unknown
from adapterbook.methods.base import Driver
from adapterbook.methods.blocks import in_blocks
from adapterbook.methods.bridge import AdapterConfig, method_of
from adapterbook.methods.files import within
from adapterbook.methods.targets import check_experts, find_heads, find_targets
from adapterbook.runs.registry import METHODS, Registration, registration, resolve
from adapterbook.runs.spec import Method, Spec
from adapterbook.runs.training.models import Base

_SET_BY_THE_RUN = {"seed", "format_version", "frozen_modules"} | {
    field.name for field in dataclasses.fields(PeftConfig)
}


class _Parts(NamedTuple):
    """A method's options, sorted by what takes them."""

    #: The method itself or, under CoTo, the one whose adapter is gated.
    adapter: Registration
    for_config: dict[str, Any]
    #: The options of its gates, its driver or its baseline.
    own: dict[str, Any]


def _fields(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if field.init} - _SET_BY_THE_RUN


def _parts(method: Method) -> _Parts:
    options: dict[str, Any] = dict(method.options)
    adapter, own = METHODS[method.name], set()
    if adapter.gates:
        if (name := options.pop("adapter", adapter.gates[0])) not in adapter.gates:
            raise unknown("adapter for CoTo", name, adapter.gates)
        adapter, own = METHODS[name], _fields(ab.CoTo) | {"adapter"}
    elif part := adapter.driver or adapter.baseline:
        own = _fields(resolve(part))
    known = _fields(resolve(adapter.config)) - set(adapter.fixed) if adapter.config else set()
    # A probe shares the lower blocks.
    if adapter.config or adapter.baseline or adapter.trains in ("model", "head"):
        known.add("layers_to_transform")
    for name in options:
        if name not in known | own:
            raise unknown(f"option of {method.name}", name, known | own)
    driving = {name: options.pop(name) for name in own & set(options)}
    return _Parts(adapter, {**adapter.defaults, **options, **adapter.fixed}, driving)


def check(spec: Spec) -> None:
    """Refuse a method that cannot be built as the spec asks, before anything slow is loaded."""
    name, method, training = spec.method.name, registration(spec.method.name), spec.training
    if spec.method.version != method.version:
        raise InputError(
            f"This spec asks for version {spec.method.version} of {name}, and version "
            f"{method.version} is installed. Leave the version out."
        )
    if method.optimizer and training.optimizer != "adamw":
        raise InputError(f"{name} is a form of AdamW. Leave optimizer out.")
    if training.gated and not method.gateable:
        suited = ", ".join(key for key, each in METHODS.items() if each.gateable)
        raise InputError(f"gated is for {suited}, not {name}. Use the method coto.")
    if training.refit_means and not method.task_means:
        suited = ", ".join(each.title or key for key, each in METHODS.items() if each.task_means)
        raise InputError(f"refit_means is for {suited}, not {name}. Leave it out.")
    options = _parts(spec.method).own
    gates(spec)
    if part := method.driver or method.baseline:
        resolve(part)(**options)


def gates(spec: Spec) -> ab.CoTo | None:
    """Return CoTo's gates, if the run trains under them."""
    if METHODS[spec.method.name].gates:
        return ab.CoTo(**_parts(spec.method).own, seed=spec.seed)
    return ab.CoTo(seed=spec.seed) if spec.training.gated else None


def driver(spec: Spec, model: Any) -> Driver | None:
    """Return what acts on the model's adapter between steps, if the method has that."""
    method, _, options = _parts(spec.method)
    return resolve(method.driver)(**options).on(model, spec.seed % 2**32) if method.driver else None


def baseline(spec: Spec) -> Any:
    """Return a class-incremental baseline with its options, but as yet no model."""
    method, _, options = _parts(spec.method)
    assert method.baseline
    return resolve(method.baseline)(**options)


def adapt(base: Base, spec: Spec, task_type: str | None) -> Any:
    """Wrap a base model for one of PEFT's task types. Full fine-tuning returns it as it is."""
    model, (adapter, options, _) = base.model, _parts(spec.method)
    heads, layers = find_heads(model), options.get("layers_to_transform")
    unset = [name for name in base.unset if not within(name, heads)]
    if adapter.trains == "model":
        weights = dict(model.named_parameters())
        chosen = set(in_blocks(model, weights, layers))
        for name, weight in weights.items():
            weight.requires_grad_(name in chosen or bool(within(name, [*heads, *unset])))
        return model
    saved = [*heads, *unset, *(options.pop("modules_to_save", None) or ())]
    shared = {"task_type": task_type, "modules_to_save": saved or None}
    if adapter.config is None:
        # PEFT saves no head without an adapter, so one layer gets an adapter that stays at zero.
        target = find_targets(model, ["mlp"])[-1:]
        wrapped = get_peft_model(model, LoraConfig(r=1, target_modules=target, **shared))
        wrapped.get_base_model().get_submodule(target[0]).requires_grad_(False)
        return wrapped
    config = resolve(adapter.config)
    if not issubclass(config, AdapterConfig):  # PEFT's own configs know no roles, such as "mlp"
        check_experts(model, options.get("target_modules"))
        targets = find_targets(model, options.get("target_modules"))
        options["target_modules"] = in_blocks(model, targets, layers)
        for name in ("layers_to_transform", "layers_pattern"):  # full names say it all
            options.pop(name, None)
    if adapter.driver:
        options = resolve(adapter.driver).configure(options, spec.training.steps)
    if hasattr(config, "seed"):
        options["seed"] = spec.seed
    wrapped = _wrap(model, spec.method.name, config, {**options, **shared})
    for name, value in adapter.attributes.items():
        setattr(method_of(wrapped), name, value)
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
