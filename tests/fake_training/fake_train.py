"""An instant stand-in for training, steered by the method's options.

The score peaks at the rate ``peak`` and falls to the floor above ``cliff``. The validation loss is
least at the rate ``calm``. ``act`` is ``raise``, ``refuse``, ``die`` or ``hold``, which
waits until the file ``<log>.go`` exists.
"""

import math
import os
import signal
import time
import warnings
from pathlib import Path


def outcome_of(spec):
    from adapterbook.runs import Outcome

    options, rate = spec.method.options, spec.training.lr
    seed = spec.seed % 1000  # so that a pilot scores as a test does
    score = 80 - 10 * abs(math.log10(rate / options.get("peak", 0.01))) + seed
    score += options.get("gain", 0) * (1 + seed / 10) + float(os.environ.get("FAKE_DRIFT", 0))
    if rate > options.get("cliff", 100):
        score = 10
    splits = {"validation", spec.split}
    diverged = rate > options.get("limit", 100)
    metrics = {**dict.fromkeys(splits, score), **{f"floor_{split}": 10 for split in splits}}
    if spec.protocol == 2 and spec.split == "validation":
        metrics["validation_loss"] = abs(math.log10(rate / options.get("calm", 0.01)))
    return Outcome(
        status="diverged" if diverged else "finished",
        metric="accuracy",
        metrics={} if diverged else metrics,
        curves={"loss": [2, None] if diverged else [score / 40 / (step + 1) for step in range(5)]},
        sizes={"trainable": 1234, "head": 10, "stored_bytes": 5678},
        data={"split_hash": f"split-{spec.data.split_seed}", "task_order": ["a"]},
        train_seconds=spec.training.steps * 2,
        seconds=spec.training.steps * 2 + 1,
        peak_memory_bytes=1,
    )


def train(spec, workdir, progress=None):
    from adapterbook.errors import InputError

    log = Path(os.environ["FAKE_TRAINING_LOG"])
    with log.open("a") as file:
        file.write(f"{spec.key} {os.getpid()}\n")
    progress(1, 2)
    act = spec.method.options.get("act")
    if act == "raise":
        raise ZeroDivisionError("no luck")
    if act == "refuse":
        raise InputError("No such data. Supply it.")
    if act == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "noisy":
        print("noise")
        warnings.warn("more noise", stacklevel=1)
    while act == "hold" and not log.with_suffix(".go").exists():
        time.sleep(0.05)
    (workdir / "adapter").mkdir(exist_ok=True)
    progress(2, 2)
    return outcome_of(spec)


def time_run(spec, task):
    from adapterbook.runs.estimate import Speed

    return Speed(setup=0, train=3 / spec.training.batch_size, score=0)


def needs_of(specs, processes=1):
    """A run needs as many gigabytes as its ``gain``, or else 1. A model in ``some/`` is gated."""
    from adapterbook.errors import InputError
    from adapterbook.runs.estimate import Needs

    sizes = (10**9 * spec.method.options.get("gain", 1) for spec in specs)
    return [
        InputError("It is gated.") if spec.model.startswith("some/") else Needs(size, 2 * size)
        for spec, size in zip(specs, sizes, strict=True)
    ]
