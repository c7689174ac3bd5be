"""Put a function around one object's method, and take it off again."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

#: Receives the wrapped method and the call's arguments by name, and returns the call's result.
Around = Callable[[Callable[..., Any], dict[str, Any]], Any]


class Wrap:
    """Replace ``owner.name`` by ``around``, on this instance alone.

    Unlike a closure, it follows its owner through ``copy.deepcopy``. Unlike a module hook, it can
    add ``keywords`` to the signature, from which ``Trainer`` decides which columns to keep.
    """

    def __init__(
        self, owner: object, name: str, around: Around, keywords: tuple[str, ...] = ()
    ) -> None:
        self.owner, self.name, self.keywords = owner, name, keywords
        self.again: Wrap | None = None
        self.around: Around | None = around
        self.inner = getattr(owner, name)
        self.shadows = name in vars(owner)
        known = inspect.signature(self.inner).parameters
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(k, keyword, default=None) for k in keywords if k not in known]
        plain = [p.replace(annotation=p.empty) for p in known.values()]  # some cannot be pickled
        parameters = sorted([*plain, *added], key=lambda p: p.kind)
        self.__signature__ = inspect.Signature(parameters)
        self.positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.inner(*args, **kwargs)
        if len(args) > len(self.positional):
            return self.around(partial(self.inner, *args), kwargs)
        return self.around(self.inner, dict(zip(self.positional, args, strict=False), **kwargs))

    def resurface(self) -> None:
        """Wrap the method again if it has been replaced, as by TRL, which then goes around this."""
        if self.around and not isinstance(vars(self.owner).get(self.name), Wrap):
            self.again = Wrap(self.owner, self.name, self.around, self.keywords)

    def remove(self) -> None:
        """Stop wrapping. Wraps of one method may be removed in any order."""
        self.around = None
        if self.again is not None:
            self.again.remove()
        while isinstance(top := vars(self.owner).get(self.name), Wrap) and top.around is None:
            if top.shadows:
                setattr(self.owner, self.name, top.inner)
            else:
                delattr(self.owner, self.name)


def connect_checkpoints(model: nn.Module) -> list[Wrap]:
    """Make a model's input require a gradient whenever its layers are checkpointed.

    A reentrant checkpoint whose inputs need no gradient silently gives none to the adapters inside
    it. Transformers sees to this for token ids, but not for images or sound.
    """
    name = getattr(model, "main_input_name", "input_ids")
    if name == "input_ids":
        return []
    layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
    return [Wrap(model, "forward", partial(_connected, name, layers))]


def _connected(
    name: str, layers: list[Any], forward: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    value = inputs.get(name)
    frozen = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
    in_use = any(layer.gradient_checkpointing and layer.training for layer in layers)
    if frozen and in_use and torch.is_grad_enabled():
        inputs[name] = inputs[name].detach().requires_grad_()
    return forward(**inputs)
