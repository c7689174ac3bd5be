"""LIFT's step, its memory and its mask refresh."""

import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from peft import get_peft_model

import adapterbook as ab
from adapterbook.methods.bridge import method_of
from adapterbook.methods.lift import largest, low_rank
from adapterbook.methods.targets import find_targets
from adapterbook.notebooks.costs import Measurement
from benchmarks.harness import Bench, agree, lora, stepper

#: On SmolLM2-135M, this budget rank selects 5% of the projections' entries.
RANK = 20
ARMS = ("LIFT", "LoRA", "full")


def build(base: Any, arm: str, rank: int = RANK) -> Any:
    """Prepare one arm. The two adapters train the same number of values."""
    if arm == "LIFT":
        return get_peft_model(base, ab.LiftConfig(r=rank))
    return lora(base, rank, "all-linear") if arm == "LoRA" else base.requires_grad_()


def step(bench: Bench) -> Iterator[Measurement]:
    """A step between refreshes."""
    models = {arm: build(bench.model("smollm"), arm) for arm in ARMS}
    batch = bench.batch(models["full"], 8, 48)
    agree(batch, *models.values())
    yield Measurement(
        name="step",
        setting=f"{bench.name('smollm')}, 8 texts of 48 tokens, budget rank {RANK}",
        samples=bench.race({arm: stepper(model, batch) for arm, model in models.items()}, 7),
    )


def _footprint(bench: Bench, arm: str) -> dict[str, float]:
    """Take two steps in this process, with a refresh between them, and count what it needed."""
    torch.set_num_threads(1)
    model = build(bench.model("smollm"), arm)
    take_step = stepper(model, bench.batch(model, 8, 48), total=5)
    optimizer: Any = [take_step() for _ in range(2)][-1]
    weights = optimizer.param_groups[0]["params"]
    held = [t for w in weights for t in (w, w.grad, *optimizer.state[w].values())]
    updates = method_of(model).updates.values() if arm == "LIFT" else ()
    held += [tensor for update in updates for tensor in (update.indices, update.dense_grad)]
    earlier = sum(u.past_indices.nbytes + u.past_values.nbytes for u in updates)
    count = sum(weight.numel() for weight in weights)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        "state": sum(tensor.nbytes for tensor in held) / count,
        "earlier": earlier / count,
    }


def memory(bench: Bench) -> Iterator[Measurement]:
    """The peak of a fresh process, and the training state."""
    if bench.smoke:
        found = {arm: _footprint(bench, arm) for arm in ARMS}
    else:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            found = {arm: pool.submit(_footprint, bench, arm).result() for arm in ARMS}
    setting = f"{bench.name('smollm')}, two steps of 8 texts of 48 tokens with a refresh between"
    peaks = {arm: [found[arm]["peak"]] for arm in ARMS}
    yield Measurement(name="peak", setting=setting, unit="bytes", samples=peaks)
    states = {arm: [found[arm]["state"]] for arm in ARMS}
    states["LIFT's earlier masks"] = [found["LIFT"]["earlier"]]
    yield Measurement(name="state", setting=setting, unit="bytes a trained value", samples=states)


def refresh(bench: Bench) -> Iterator[Measurement]:
    """Selecting every mask of a model, by each route."""
    base = bench.model("smollm")
    weights = [base.get_submodule(n).weight.detach() for n in find_targets(base, "all-linear")]
    rank, masks = 2 if bench.smoke else RANK, dict[str, list[torch.Tensor]]()

    def select(svd: str) -> None:
        masks[svd] = [largest(low_rank(w, rank, svd).abs(), rank * sum(w.shape)) for w in weights]

    setting = f"{bench.name('smollm')}, all {len(weights)} projections, rank {rank}"
    arms = {svd: partial(select, svd) for svd in ("gram", "full", "randomised")}
    yield Measurement(name="time", setting=setting, samples=bench.race(arms, 3, warm=0))
    shared = {
        svd: [
            float(torch.isin(a, b).float().mean()) for a, b in zip(own, masks["full"], strict=True)
        ]
        for svd, own in masks.items()
        if svd != "full"
    }
    if min(shared["gram"]) < 0.99:
        raise AssertionError(f"The Gram route found only {min(shared['gram']):.2%} of one mask.")
    yield Measurement(name="overlap", setting=setting, unit="share of the mask", samples=shared)
