"""Retraining stored runs, to see whether their records hold.

Another processor rounds differently, and training can amplify that into other scores. How far it
does so is measured for each run, by training it again with its pretrained weights nudged.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapterbook.errors import InputError
from adapterbook.runs import cells
from adapterbook.runs.inputs import data_files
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
#: A record may differ by this multiple of the widest gap among the retrained runs.
_MARGIN = 2


@dataclass(frozen=True)
class _Rounding:
    #: The relative error of a loss, before training has amplified it.
    loss: float
    #: The values of ``Spec.nudge`` that stand in for rounding, tried in turn.
    nudges: tuple[float, ...]


_FINE = _Rounding(1e-4, (1e-6, 2e-6, 4e-6, 7e-6, 1e-5))
_COARSE = _Rounding(0.03, (0.002, 0.003, 0.004, 0.006, 0.008))


def _rounding(spec: Spec) -> _Rounding:
    """A GPU may compute fp32 convolutions in TF32, so only a CPU's fp32 counts as fine."""
    return _FINE if (spec.precision, spec.device) == ("fp32", "cpu") else _COARSE


@dataclass
class Check:
    """A stored record, its spec's new runs, and what rounding does not explain."""

    path: Path
    record: Record
    retrained: list[Record]
    differences: list[str]
    #: Whether it was held to its exact scores, as a record of this very machine and code.
    strict: bool


def _numbers(value: Any, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(item, f"{path} {name}".strip())
    elif isinstance(value, int | float):
        yield path, value


def _certain(old: Record, new: Record) -> list[str]:
    """Compare what no amount of training can change."""
    a, b = old.outcome, new.outcome
    data = {"fingerprint", "split_hash", "task_order", "rows", "model_settings"} & set(a.data)
    exact: dict[str, tuple[Any, Any]] = {
        "metric": (a.metric, b.metric),
        "model revision": (a.model_revision, b.model_revision),
        **{name: (a.data.get(name), b.data.get(name)) for name in sorted({"fingerprint", *data})},
        "trainable values": (a.sizes.get("trainable"), b.sizes.get("trainable")),
    }
    if old.finished and new.finished:
        exact["number of steps"] = (len(_losses(old)), len(_losses(new)))
        for name in (name for name in b.metrics if name.startswith("floor_")):
            exact[name] = (round(a.metrics.get(name, math.nan), 4), round(b.metrics[name], 4))
    found = [f"{name} was {x}, now {y}" for name, (x, y) in exact.items() if x != y]
    return found + _curve(old, [new], steps=1)


def _losses(record: Record) -> list[float]:
    curve: Any = record.outcome.curves.get("loss", [])
    return [math.inf if loss is None else loss for loss in curve]


def _curve(old: Record, runs: Sequence[Record], steps: int | None = None) -> list[str]:
    """Name the first loss that lies too far from the first run's.

    Runs part sooner or later by chance, so a step is allowed the gap seen until twice that step.
    """
    losses = list(zip(*map(_losses, runs), strict=False))
    gaps = list(accumulate((max(each) - min(each) for each in losses), max))
    for step, (was, (now, *_)) in enumerate(zip(_losses(old)[:steps], losses, strict=False), 1):
        allowed = _rounding(old.spec).loss * max(abs(now), 1)
        allowed += _MARGIN * gaps[min(2 * step, len(gaps)) - 1]
        if was != now and not abs(was - now) <= allowed < math.inf:
            return [f"the loss of step {step} was {was}, now {now}; {allowed:.2g} is allowed"]
    return []


def _results(record: Record) -> dict[tuple[str, str], float]:
    """Return a record's numbers by name and kind. The numbers of one kind share their noise."""
    outcome, study = record.outcome, record.spec.study
    # A run's ``sets`` only break its score down, into parts of a few examples.
    probes = {name: value for name, value in outcome.probes.items() if study or name != "sets"}
    found = {(name, "result"): value for name, value in _numbers(probes) if name not in _UNSTEADY}
    if not study:
        for name, value in outcome.metrics.items():
            found[name, "loss" if name.endswith("loss") else "score"] = value
        by_task = {name: outcome.curves.get(name) for name in ("scores", "overall")}
        found |= {(name, "task"): value for name, value in _numbers(by_task)}
    return found


def differences(old: Record, new: Record, tolerance: float | None, *nudged: Record) -> list[str]:
    """Say how a record differs from a new run of its spec, beyond what rounding explains.

    Args:
        old: The stored record.
        new: Its spec, trained again.
        tolerance: The points by which a score may differ, beside the noise. By default one point,
            or one example if that is more. Of any other result, a point is a hundredth of the next
            power of ten, and at least 0.01.
        nudged: Runs from nudged weights. Their gaps from ``new`` measure the noise.
    """
    if found := _certain(old, new):
        return found
    runs = [run for run in (new, *nudged) if run.outcome.status == old.outcome.status]
    if not runs:
        return [f"status was {old.outcome.status}, now {new.outcome.status}"]
    if not old.finished:  # on its way to infinity, a loss amplifies any difference
        return []
    before, after = _results(old), [_results(run) for run in runs]
    points, noise = {}, defaultdict[str, float](float)
    for name, kind in after[0]:
        values = [each[name, kind] for each in after if (name, kind) in each]
        size = 10 ** math.ceil(math.log10(max(*map(abs, values), 1)))
        points[name] = size / 100 if kind in ("result", "loss") else 1
        noise[kind] = max(noise[kind], (max(values) - min(values)) / points[name])
    for name, kind in sorted({*before, *after[0]}):
        was, now = before.get((name, kind)), after[0].get((name, kind))
        if was is None or now is None:
            found.append(f"{name} was {was}, now {now}")
            continue
        least = max(1, _one_example(new, name, kind)) if tolerance is None else tolerance
        allowed = (least + _MARGIN * noise[kind]) * points[name]
        if abs(was - now) > allowed + 1e-9:
            found.append(f"{name} was {was:g}, now {now:g}; {allowed:.3g} is allowed")
    return _curve(old, runs) + found


def _one_example(record: Record, name: str, kind: str) -> float:
    """Return the points that one example is worth, if tasks are of one size."""
    data: Any = record.outcome.data
    rows = data.get("rows", {})
    if kind == "task":
        return 100 * len(data["task_order"]) / rows[record.spec.split]
    return 100 / rows[name] if kind == "score" and name in rows else 0


def _nudged(spec: Spec, turn: int) -> Spec:
    if spec.study:
        others = tuple(_nudged(other, turn) for other in spec.study.others)
        spec = spec.but(study=spec.study.but(others=others))
    return spec.but(nudge=_rounding(spec).nudges[turn])


def _must_repeat(old: Record, new: Record) -> bool:
    """Say whether the two did the same arithmetic. A study does not say where its runs trained."""
    same = (old.hardware, old.libraries, old.commit) == (new.hardware, new.libraries, new.commit)
    return same and "rounding" in old.hardware and old.spec.device == "cpu" and not old.spec.study


def _obstacle(spec: Spec) -> str | None:
    """Say what is lacking to train a stored run again: its code, its data or its device."""
    from adapterbook.data.task import PREPARED

    for method in (run.method for run in spec.runs or [spec]):
        known = not method.code and METHODS.get(method.name)
        if not known or known.version != method.version:
            return f"this release lacks its version of the method {method.name}"
    if spec.study and not cells.from_key(spec.study.name, spec.study.code):
        return f"the code of its study, {spec.study.name}, is not here or has changed"
    if spec.data.name.startswith(PREPARED):
        return "it does not say where its prepared data lies"
    for data in (run.data for run in spec.runs or [spec]):
        if not data.whole and _is_out_of_reach(data.name):
            return f"no public source has the book's rows of {data.name}"
    return "it needs a GPU" if spec.device == "cuda" and not gpus() else None


@cache
def _is_out_of_reach(name: str) -> bool:
    """Say whether a data set is a sample that is neither public nor in the local folder."""
    from adapterbook.data import samples

    return samples.is_private(name) and not any(data_files(name).values())


def _named(store: Store, name: str) -> tuple[Path, Record]:
    if not (path := Path(name) if Path(name).is_file() else store.locate(name)):
        raise InputError(f"There is no record {name}. Give a record's key, or its file's path.")
    if obstacle := _obstacle((record := Record.read(path)).spec):
        raise InputError(f"The record {name} cannot be retrained: {obstacle}. Name another.")
    return path, record


def _candidates(store: Store) -> list[tuple[Path, Record]]:
    stored = ((path, Record.read(path)) for path in store.paths())
    found = [(p, r) for p, r in stored if len(r.spec.runs) <= _MOST_RUNS and not _obstacle(r.spec)]
    if not found:
        raise InputError("No stored run can be retrained here. Run `adapterbook run tour` first.")
    return found


def verify(
    store: Store, names: Sequence[str], sample: int, tolerance: float | None, session: Session
) -> list[Check]:
    """Retrain ``sample`` of the named records, or of all, in a scratch folder.

    A record that differs in a way that rounding could explain is retrained up to five more times.
    """
    found = [_named(store, name) for name in dict.fromkeys(names)] or _candidates(store)
    picked = random.sample(found, sample) if sample < len(found) else found
    with TemporaryDirectory() as scratch:
        runner, checks = Runner(Store(folder=Path(scratch)), session), []
        again = runner.run([record.spec for _, record in picked], "verifying")
        for (path, old), new in zip(picked, again, strict=True):
            strict = tolerance is None and _must_repeat(old, new)
            unexplained = differences(old, new, 0 if strict else tolerance)
            checks.append(Check(path, old, [new], unexplained, strict))
        doubtful = [c for c in checks if not c.strict and not _certain(c.record, c.retrained[0])]
        for turn in range(len(_FINE.nudges)):
            doubtful = [check for check in doubtful if check.differences]
            specs = [_nudged(check.record.spec, turn) for check in doubtful]
            for check, run in zip(doubtful, runner.run(specs, "measuring noise"), strict=True):
                check.retrained.append(run)
                new, *nudged = check.retrained
                check.differences = differences(check.record, new, tolerance, *nudged)
    return checks
