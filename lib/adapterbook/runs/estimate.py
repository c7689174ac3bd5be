"""What missing runs would cost."""

import os
from collections.abc import Sequence
from statistics import median

from adapterbook.data.sources import members
from adapterbook.runs.machine import gpus, thread_limits
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store


def duration(seconds: float) -> str:
    """Put a time in the unit that suits it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def total_steps(spec: Spec) -> int:
    """Count a run's optimiser steps, over all the tasks that it learns."""
    if spec.study:
        return 0
    tasks = max(spec.data.tasks, len(members(spec.data.name)))
    return spec.training.steps * min(spec.data.first_tasks or tasks, tasks)


def _alike(spec: Spec) -> str:
    """Name what decides the time of a step, whatever the rate, the seed and the split."""
    training = spec.training.but(lr=1.0, head_lr=None, alpha_lr=None, steps=1)
    study = spec.study and spec.study.but(others=())
    return spec.but(training=training, seed=0, split="validation", probes=(), study=study).key


def estimate(specs: Sequence[Spec], store: Store, measure: bool = True) -> list[float | str]:
    """Return the seconds that each run should take, or why that is not known.

    The time comes from records of like runs. Where there are none and ``measure`` is set, a few
    steps are timed and thrown away; that figure leaves out loading and evaluation.
    """
    seen: dict[str, list[Record]] = {}
    for record in map(Record.read, store.paths() if specs else ()):
        seen.setdefault(_alike(record.spec), []).append(record)
    timed: dict[str, float | str] = {}
    costs: list[float | str] = []
    for spec in specs:
        kind, steps = _alike(spec), total_steps(spec)
        like = [
            record
            for record in seen.get(kind, ())
            if record.outcome.status == "finished" and (total_steps(record.spec) or not steps)
        ]
        if like:
            costs.append(median(_scaled(record, steps) for record in like))
            continue
        if kind not in timed:
            quick = measure and not spec.study
            timed[kind] = _time_step(spec) if quick else "no like run is on record"
        step = timed[kind]
        costs.append(step if isinstance(step, str) else step * steps)
    return costs


def _scaled(record: Record, steps: int) -> float:
    outcome = record.outcome
    training = outcome.train_seconds * steps / max(total_steps(record.spec), 1)
    return outcome.seconds - outcome.train_seconds + training


def _time_step(spec: Spec) -> float | str:
    if spec.device == "cuda" and not gpus():
        return "there is no GPU here to time it on"
    if not spec.training.steps:
        return 0.0
    os.environ.update(thread_limits())  # as in a worker
    from adapterbook.runs.training import step_seconds

    try:
        return step_seconds(spec)
    except Exception as error:  # a listing is still of use without this run's model or data
        return " ".join(str(error).split()) or type(error).__name__
