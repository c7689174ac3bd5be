"""Check a config's fields against their annotations, so that a wrong value fails at once."""

import math
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

from adapterbook.errors import InputError, unknown


class Range(NamedTuple):
    """The finite values from ``low`` to ``high``, with words for an error message."""

    low: float
    high: float
    words: str

    def __repr__(self) -> str:
        return self.words  # for the API reference


_TINY = math.ulp(0.0)
Count = Annotated[int, Range(1, math.inf, "a whole number of at least 1")]
Index = Annotated[int, Range(0, math.inf, "a whole number of at least 0")]
Number = Annotated[float, Range(-math.inf, math.inf, "a number")]
Positive = Annotated[float, Range(_TINY, math.inf, "a number above 0")]
NonNegative = Annotated[float, Range(0, math.inf, "a number of at least 0")]
Share = Annotated[float, Range(0, 1, "a number from 0 to 1")]
Decay = Annotated[float, Range(_TINY, 1 - 1e-9, "a number above 0 and below 1")]
PositiveShare = Annotated[float, Range(_TINY, 1, "a number above 0 and at most 1")]


def check(name: str, value: Any, hint: Any) -> None:
    """Raise unless ``value`` fits ``hint``."""
    if _fits(value, hint):
        return
    if get_origin(hint) is Literal and isinstance(value, str):
        raise unknown(name, value, get_args(hint))
    raise InputError(f"{name} must be {_describe(hint)}, not {value!r}.")


def check_fields(config: Any, skip: frozenset[str] = frozenset()) -> None:
    """Check every field of a dataclass but those in ``skip``, and leave values that JSON takes."""
    hints = _hints(config.__class__)
    for name in (field.name for field in fields(config) if field.name not in skip):
        check(name, getattr(config, name), hints[name])
        object.__setattr__(config, name, _plain(getattr(config, name)))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


@cache
def _hints(config_type: type) -> dict[str, Any]:
    return get_type_hints(config_type, include_extras=True)


def _fits(value: Any, hint: Any) -> bool:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in args)
    if origin is Literal:
        return value in args
    if origin is list:
        return isinstance(value, list | tuple | set) and all(_fits(v, args[0]) for v in value)
    if origin is Annotated:
        numeric = isinstance(value, Integral if args[0] is int else Real)
        numeric = numeric and not isinstance(value, bool) and math.isfinite(value)
        return numeric and args[1].low <= value <= args[1].high
    return isinstance(value, Integral if hint is int else hint)


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin is list:
        return f"a list (each item {_describe(args[0])})"
    if origin is Annotated:
        return args[1].words
    return {NoneType: "None", bool: "True or False", int: "a whole number", str: "a string"}[hint]
