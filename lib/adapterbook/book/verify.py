"""Retraining stored runs, to see whether their records hold."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapterbook.errors import InputError
from adapterbook.runs import cells
from adapterbook.runs.machine import gpus
from adapterbook.runs.parameters import Session
from adapterbook.runs.record import Record
from adapterbook.runs.registry import METHODS
from adapterbook.runs.runner import Runner
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store

#: Checking a study retrains every run that it reads, so larger ones are never picked.
_MOST_RUNS = 6
#: Results that describe the process, as times do, and not the run.
_UNSTEADY = {"bytes other"}


@dataclass(frozen=True)
class Check:
    """A stored record, and how a new run of its spec differs."""

    path: Path
    record: Record
    differences: list[str]


def _numbers(value: Any, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(item, f"{path} {name}".strip())
    elif isinstance(value, int | float):
        yield path, value


def differences(old: Record, new: Record, tolerance: float) -> list[str]:
    """Compare two records of one spec. Scores may differ by ``tolerance`` points; times, freely.

    A study's results have many units, so a point of each is a hundredth of the next power of ten,
    and at least 0.01.
    """
    a, b = old.outcome, new.outcome
    exact = {
        "status": (a.status, b.status),
        "metric": (a.metric, b.metric),
        "model revision": (a.model_revision, b.model_revision),
        **{name: (a.data.get(name), b.data.get(name)) for name in ("fingerprint", "split_hash")},
        "trainable values": (a.sizes.get("trainable"), b.sizes.get("trainable")),
    }
    if "model_settings" in a.data:
        exact["model settings"] = (a.data["model_settings"], b.data.get("model_settings"))
    found = [f"{name} was {x}, now {y}" for name, (x, y) in exact.items() if x != y]
    # A study's results are its probes.
    before, after = (dict(_numbers(o.probes)) if old.spec.study else o.metrics for o in (a, b))
    for name in sorted({*before, *after} - _UNSTEADY):
        x, y = before.get(name), after.get(name)
        point = 10 ** math.ceil(math.log10(max(abs(x or 0), 1))) / 100 if old.spec.study else 1
        if x is None or y is None or abs(x - y) > tolerance * point:
            found.append(f"{name} was {x}, now {y}")
    return found


def _can_repeat(spec: Spec) -> bool:
    """Say whether the code, the data and the device of a stored run are at hand."""
    from adapterbook.data.task import PREPARED

    for run in spec.runs or [spec]:
        method = run.method
        if method.code or method.name not in METHODS:
            return False
        if METHODS[method.name].version != method.version:
            return False
    if spec.study and not cells.from_key(spec.study.name, spec.study.code):
        return False
    own_data = spec.data.name.startswith(PREPARED)  # a record does not say where that lies
    return len(spec.runs) <= _MOST_RUNS and not own_data and (spec.device != "cuda" or bool(gpus()))


def verify(store: Store, sample: int, tolerance: float, session: Session) -> list[Check]:
    """Retrain ``sample`` stored runs, picked at random, in a scratch folder."""
    candidates = []
    for path in store.paths():
        if _can_repeat((record := Record.read(path)).spec):
            candidates.append((path, record))
    if not candidates:
        raise InputError("No stored run can be retrained here. Run `adapterbook run tour` first.")
    picked = random.sample(candidates, min(sample, len(candidates)))
    with TemporaryDirectory() as scratch:
        runner = Runner(Store(folder=Path(scratch)), session)
        again = runner.run([record.spec for _, record in picked], "verifying")
    return [
        Check(path, record, differences(record, new, tolerance))
        for (path, record), new in zip(picked, again, strict=True)
    ]
