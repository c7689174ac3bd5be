"""What must be learnt from the model itself before a comparison. Importing this loads torch."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import median

import torch

from adapterbook.compare import arms
from adapterbook.compare.effort import Speed
from adapterbook.data.cutting import sample
from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.methods.targets import find_targets
from adapterbook.runs.machine import thread_limits
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import models, process
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.learner import Diverged, Problem
from adapterbook.runs.training.saved import learner_for

_POOL = 200  # rows from which typical ones are picked
_BATCHES = 3  # timed, after one that warms up
_NARROW = 384  # the width of the default encoders
_OVERHEAD = 0.7  # seconds in which a run reads its data, starts a trainer and saves
_MARGIN = 1.15  # for padding, the optimiser, and workers that slow each other down
_SELECTIONS = 5  # of LIFT's entries, in a short run


def examine(model: str, task: Task) -> arms.Traits:
    """Look at a model that is not one of the defaults."""
    with process.quiet():
        base = models.load_base(model, task.kind, task.labels).model
    targets = arms.Traits.targets
    try:
        find_targets(base, targets)
    except InputError:  # query, key and value may be one layer
        try:
            targets = tuple(sorted({name.rpartition(".")[2] for name in find_targets(base)}))
        except InputError:
            raise InputError(
                f"{model} has no attention layers that the methods know. Choose another model."
            ) from None
    # The default models are narrow, and bear unusually high rates.
    caution = min(_NARROW / getattr(base.config, "hidden_size", _NARROW), 1) / 2
    return arms.Traits(targets, base.config.model_type in models.RESIZABLE, caution)


def measure(specs: Mapping[str, Spec], task: Task, tokens: float, workers: int) -> Speed:
    """Time a few batches under LoRA, and the building of each method that starts with an SVD.

    Args:
        specs: Each method's spec.
        task: The first task.
        tokens: The mean size of an example, as the cost of a plan counts it.
        workers: How many runs there will be at a time.
    """
    with _as_a_worker():
        try:
            train, score = _example_seconds(specs["lora"], task)
        except Diverged:
            raise InputError(
                f"{specs['lora'].model} outputs NaN or infinity before any training. "
                "Restore its weights and config.json, or choose another --model."
            ) from None
        plain = _build_seconds(specs["lora"], task)
        setup = dict.fromkeys(specs, plain + _OVERHEAD)
        for name, times in (("lift", _SELECTIONS), ("adamss", 1)):
            with suppress(Exception):  # if the method is in and fails, its own runs will say why
                setup[name] += times * max(_build_seconds(specs[name], task) - plain, 0)
    each = _MARGIN / tokens
    return Speed(train=train * each, score=score * each, setup=setup, workers=workers)


@contextmanager
def _as_a_worker() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(int(thread_limits()["OMP_NUM_THREADS"].split(",")[0]))
    try:
        with process.quiet(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        gc.collect()
        torch.cuda.empty_cache()


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _build_seconds(spec: Spec, task: Task) -> float:
    start = _now()
    learner_for(spec, Problem.of([task]))
    return _now() - start


def _example_seconds(spec: Spec, task: Task) -> tuple[float, float]:
    """Return the seconds for which an example of mean length is trained on, and scored.

    A run batches rows of like length together, so those timed here are all near the mean.
    """
    learner, size = learner_for(spec, Problem.of([task])), spec.training.batch_size
    pool = sample(task, None, _POOL, None, 0).train
    start = _now()
    examples = learner.encode(pool)
    encoding = (_now() - start) / len(pool)
    lengths = examples.lengths() + 1
    typical = abs(lengths - lengths.mean()).argsort()[: 2 * size]
    rows = [examples.rows[at] for at in typical]
    batch = {name: value.to(learner.device) for name, value in learner.collate(rows[:size]).items()}
    learner.net.train()
    ends = []
    for _ in range(1 + _BATCHES):
        learner.loss(learner.net, batch).backward()
        ends.append(_now())
    learner.predict(Examples(rows))
    score = (_now() - ends[-1]) / lengths[typical].sum()
    train = median(b - a for a, b in pairwise(ends)) / lengths[typical[:size]].sum()
    return train * lengths.mean() + encoding, score * lengths.mean() + encoding
