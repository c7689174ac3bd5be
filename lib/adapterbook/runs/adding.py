"""Adding a method from a notebook or a script."""

import inspect
from dataclasses import fields, replace
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.runs import cells
from adapterbook.runs.registry import METHODS, Registration, resolve
from adapterbook.runs.spec import Training


def register(
    name: str,
    config: type | str,
    update: type | None = None,
    *,
    method: type | None = None,
    title: str | None = None,
    colour: str = Registration.colour,
    **needs: Any,
) -> None:
    """Add a method, which a :class:`Lab` can then tune, run and report like any other.

    The classes reach the workers as source code, and a hash of it is part of each run's key. So
    after you edit them and register again, no earlier record is taken for the new method's.

    Args:
        name: Its name in a spec.
        config: Its PEFT config, whose fields are its options, or that class's import path.
        update: What it adds to one layer: a subclass of ``methods.base.Update``. A
            method that PEFT ships has none.
        method: A subclass of ``methods.base.Method``, if it acts between steps or
            tasks, or adds to the loss.
        title: Its name in tables and figures.
        colour: Its colour there.
        **needs: Other fields of :class:`~adapterbook.runs.registry.Registration`, such as
            ``rate_groups``, ``rank`` and ``continual``.
    """
    from matplotlib.colors import is_color_like

    if name in METHODS and not METHODS[name].code:
        raise InputError(f"{name} is one of the library's methods. Choose another name.")
    if not name.isidentifier():
        raise InputError(f"A method's name has letters, digits and underscores, unlike {name!r}.")
    if not is_color_like(colour):
        raise InputError(f"{colour!r} is not a colour. Write one like '#882255'.")
    try:
        resolve(config)
    except (ImportError, AttributeError, ValueError):
        raise InputError(f"Cannot import {config}. Give the path of a PEFT config.") from None
    known = {field.name for field in fields(Registration)} - {"code"}
    for need in set(needs) - known:
        raise unknown("argument of register", need, known)
    rates = [field for field in Training.model_fields if field.endswith("_lr")]
    for rate in needs.get("rate_groups", {}).values():
        if isinstance(rate, str) and rate not in rates:
            raise unknown("learning rate", rate, rates)

    arguments = {"config": config, "update": update, "method": method, **needs}
    caller = inspect.stack(0)[1]
    code = cells.of_call(
        install, {"name": name, **arguments}, caller.frame.f_globals, caller.filename
    )
    install(name, **arguments)  # so that the caller's own config class works with PEFT
    code.run()  # so that a run in this process is the same as one in a worker
    METHODS[name] = replace(METHODS[name], title=title, colour=colour, code=code)


def install(
    name: str, config: type | str, update: type | None, method: type | None, **needs: Any
) -> None:
    """Make a method known to this process: to runs and, if it is a new adapter, to PEFT."""
    registration = Registration(**{"version": 1, "config": config, **needs})
    if update or method:
        from adapterbook.methods import base, bridge

        if not issubclass(resolve(config), bridge.AdapterConfig):
            raise InputError(f"The config of {name} must be a subclass of AdapterConfig.")
        shared = {"continual", "mergeable", "gateable"}
        parent = method or base.Method
        traits = {need: needs.get(need, getattr(parent, need)) for need in shared}
        registration = replace(registration, **traits)
        traits["title"] = name
        if update:
            traits["update_type"] = update
        bridge.register(name.upper(), resolve(config), type(name, (parent,), traits))
    METHODS[name] = registration
