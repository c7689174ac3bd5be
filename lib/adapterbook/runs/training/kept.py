"""What a process keeps from one run for the next: its model, encoded rows, and frozen outputs.

Each is kept under all that decides it, so a run gives the same result whatever ran before it.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch
from datasets import Dataset

from adapterbook.runs import inputs
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.models import Base, load_base

#: The most bytes of one thing, and of all things together.
LARGEST, TOTAL = 2**30, 3 * 2**29
_T = TypeVar("_T")
_things: dict[Hashable, tuple[Any, int]] = {}
_in_run = ContextVar("in_run", default=False)
active = _in_run.get


@contextmanager
def in_run() -> Iterator[None]:
    """Keep and reuse things while this lasts. A study may change any weight, so it does neither."""
    token = _in_run.set(True)
    try:
        yield
    finally:
        _in_run.reset(token)


def get(key: Hashable, make: Callable[[], _T], size: Callable[[_T], int]) -> _T:
    """Return the thing under a key, which must not be changed. ``None`` is never kept."""
    if key is None or not active():
        return make()
    thing, count = _things.pop(key, None) or (made := make(), size(made))
    if count <= LARGEST:
        _things[key] = thing, count
    while held() > TOTAL:
        del _things[next(iter(_things))]  # the one that has gone unused for longest
    return thing


def held() -> int:
    """Count the bytes that are kept."""
    return sum(count for _, count in list(_things.values()))


def clear() -> None:
    """Keep nothing of earlier runs."""
    _things.clear()


def base(seed: int, name: str, *arguments: Any) -> Base:
    """Do as :func:`.load_base`, whose random weights come from ``seed``. The model is a copy."""
    if not active():
        return load_base(name, *arguments)
    files = [path for some in inputs.model_files(Path(name)) for path in some]
    key = Base, seed, name, inputs.stamp(files), *arguments
    for other in [each for each, (thing, _) in _things.items() if isinstance(thing, _Loaded)]:
        if other != key:  # one model is enough, since a queue runs seed by seed
            del _things[other]
    loaded = get(key, lambda: _Loaded(load_base(name, *arguments), torch.get_rng_state()), _weights)
    torch.set_rng_state(loaded.random)
    if key not in _things:  # it is too large to keep
        return loaded.base
    model = copy.deepcopy(original := loaded.base.model)
    for new, old in zip(model.parameters(), original.parameters(), strict=True):
        vars(new).update(vars(old))  # Transformers marks the weights that it has loaded
    return dataclasses.replace(loaded.base, model=model)


@dataclasses.dataclass
class _Loaded:
    base: Base
    #: The generator's state after loading, which drew the weights that the checkpoint lacks.
    random: torch.Tensor


def _weights(loaded: _Loaded) -> int:
    return sum(weight.nbytes for weight in loaded.base.model.parameters())


def examples(source: Hashable, rows: Dataset, encode: Callable[[Dataset], Examples]) -> Examples:
    """Encode rows as the model and settings in ``source`` do. Each row is a copy."""

    def size(found: tuple[Dataset, Examples, object]) -> int:
        # A token is a Python integer in a list, and a patch has 768 bytes.
        each = 768 if "image" in rows.column_names else 40
        return rows.data.nbytes + each * int(found[1].tokens().sum())

    # While the rows are kept, no others can have their id.
    _, found, name = get((source, id(rows)), lambda: (rows, encode(rows), object()), size)
    known = (source, id(rows)) in _things and active()
    copies = [dict(row) for row in found.rows]
    return Examples(copies, found.truncated.copy(), name if known else None)
