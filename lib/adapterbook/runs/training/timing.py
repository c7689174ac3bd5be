"""Measures a run's speed on this machine, from a few steps that are thrown away."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

import torch

from adapterbook.data.cutting import sample
from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.runs.estimate import Speed
from adapterbook.runs.machine import thread_limits
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import adapting, bf16, process, saved
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.learner import Diverged, Problem
from adapterbook.runs.training.loop import fit

_POOL = 200  # rows from which typical ones are picked
_STEPS = 3  # timed, after one that warms up
_OVERHEAD = 0.7  # seconds in which a run reads its data and saves its adapter
#: So low that nothing is learnt. If the timing diverges, the model itself is at fault.
_LEARNING_RATE = 1e-8


def time_run(spec: Spec, task: Task, alone: bool = False) -> Speed:
    """Return a run's speed on an example of mean length: in a worker, or ``alone`` on all cores."""
    rates = {"lr": _LEARNING_RATE, "head_lr": None, "alpha_lr": None, "router_lr": None}
    steps = 1 + _STEPS if spec.training.steps else 0
    short = spec.but(training=spec.training.but(steps=steps, **rates))
    with _as_a_worker(spec, alone):
        adapting.check(spec)
        try:
            encode, train, score = _example_seconds(short, task)
        except Diverged:
            raise InputError(
                f"{spec.model} outputs NaN or infinity before any training. "
                "Restore its weights and config.json, or choose another model."
            ) from None
    setup = time_setup(short, task)  # only now, when the model is downloaded and its code imported
    # Each training row is encoded once, which is most of the work on a frozen model.
    encoding = encode * min(len(task.train), spec.data.max_train or len(task.train))
    if not steps:
        return Speed(setup=setup + encoding, train=0.0, score=score + encode)
    trained = spec.training.steps * spec.training.batch_size
    return Speed(setup=setup, train=train + encoding / trained, score=score + encode)


def time_setup(spec: Spec, task: Task) -> float:
    """Return only the seconds that it takes to set a run up."""
    with _as_a_worker(spec):
        start = _now()
        saved.learner_for(spec, Problem.of([task]))
        return _now() - start + _OVERHEAD


@contextmanager
def _as_a_worker(spec: Spec, alone: bool = False) -> Iterator[None]:
    """Use a worker's number of threads, and leave this process as it was."""
    threads = torch.get_num_threads()
    if not alone:
        torch.set_num_threads(int(thread_limits()["OMP_NUM_THREADS"].split(",")[0]))
    try:
        with process.quiet(), torch.random.fork_rng(devices=[]), bf16.products(spec):
            yield
    finally:
        torch.set_num_threads(threads)
        gc.collect()
        torch.cuda.empty_cache()


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _example_seconds(spec: Spec, task: Task) -> tuple[float, float, float]:
    """Return the seconds to encode an example of mean length, to train on it, and to score it.

    A run batches rows of like length together, so the rows timed here are all near the mean.
    """
    learner, batch_size = saved.learner_for(spec, Problem.of([task])), spec.training.batch_size
    pool = sample(task, None, _POOL, None, 0).train
    start = _now()
    examples = learner.encode(pool)
    encode = (_now() - start) / len(pool)

    lengths = examples.lengths() + 1  # an image has no tokens
    nearest = abs(lengths - lengths.mean()).argsort()[: 2 * batch_size]
    typical = Examples([examples.rows[at] for at in nearest])
    to_mean = float(lengths.mean() / lengths[nearest].mean())

    train = 0.0
    learner.begin_task(examples, resumed=False)
    if learner.steps:
        ends: list[float] = []
        fit(learner, typical, lambda *_: ends.append(_now()))
        train = median(end - before for before, end in pairwise(ends)) / batch_size
    learner.end_task(examples)
    start = _now()
    learner.predict(typical)
    score = (_now() - start) / len(nearest)
    return encode, train * to_mean, score * to_mean
