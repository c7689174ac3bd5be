"""Whole runs against those of the first release, and steps against the processor's peak.

Both take bf16 if this processor has the instructions, and otherwise fp32.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import adapterbook as ab
from adapterbook.methods.blocks import in_blocks
from adapterbook.methods.targets import find_targets
from adapterbook.notebooks.costs import Measurement
from adapterbook.runs.machine import has_bf16, thread_limits
from adapterbook.runs.places import CHECKOUT
from benchmarks.harness import Bench, lora, stepper
from benchmarks.steps import sequence

RELEASE = "8c353427f231aabbb8b2cd58f7b28487b518b1dc"
RATES = (3e-4, 1e-3, 2e-3)
_DIGITS = {"name": "digits", "shots": 16, "max_eval": 150}
_SUMS = {"name": "arithmetic/mawps", "max_train": 64, "max_eval": 16, "max_answer_length": 16}
#: Each run's model, data, steps, batch size, and how many of the top blocks it adapts.
RUNS: dict[str, tuple[str, dict[str, Any], int, int, int | None]] = {
    "images": ("dinov2", {**_DIGITS, "image_size": 42}, 40, 16, None),
    "images, top blocks": ("dinov2", {**_DIGITS, "image_size": 42}, 40, 16, 4),
    "text": ("minilm", {"name": "glue/cola", "max_eval": 300}, 100, 8, None),
    "generation": ("smollm", _SUMS, 16, 4, None),
    "generation, top blocks": ("smollm", _SUMS, 16, 4, 12),
}
#: A worker, for any release: it trains each spec that it reads, and prints the losses.
_WORKER = """
import json, pathlib, sys, tempfile
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import train

def losses(text):
    with tempfile.TemporaryDirectory() as folder:
        return train(Spec.model_validate_json(text), pathlib.Path(folder)).curves["loss"]

for line in sys.stdin if __name__ == "__main__" else ():
    print(json.dumps(losses(line)), flush=True)
"""


def _worker(bench: Bench, commit: str | None, stack: ExitStack) -> Callable[[str], list[float]]:
    """Start a worker on a commit's library, or on this one. A smoke run stays in this process."""
    if bench.smoke:
        exec(_WORKER, space := {"__name__": "worker"})
        return space["losses"]
    root = CHECKOUT
    if commit:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        packed = subprocess.check_output(["git", "-C", str(CHECKOUT), "archive", commit, "lib"])
        subprocess.run(["tar", "-x", "-C", str(root)], input=packed, check=True)
    settings = {**thread_limits(), "PYTHONPATH": str(root / "lib")}
    command = ["env", *map("=".join, settings.items()), sys.executable, "-P", "-c", _WORKER]
    process: Any = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
    stack.enter_context(process)

    def losses(text: str) -> list[float]:
        print(text, file=process.stdin)
        return json.loads(process.stdout.readline())

    return losses


def _specs(bench: Bench, name: str) -> dict[str, dict[str, Any]]:
    """Return a run as each side is asked for it. The release is given the top layers by name."""
    model, data, steps, size, top = RUNS[name]
    if bench.smoke:
        kind = {"dinov2": "images", "minilm": "texts", "smollm": "sums"}[model]
        data, steps, top = {"name": f"generated/{kind}", "max_eval": 2}, 1, top and 1
    layers, base = top and list(range(-top, 0)), bench.model(model)
    options = {
        "ours": {"layers_to_transform": layers} if top else {},
        "release": {"target_modules": in_blocks(base, find_targets(base), layers)},
    }
    return {
        side: {
            "model": bench.name(model),
            "data": data,
            "method": {"name": "lora", "options": {"r": 8, **own}},
            "training": {"steps": steps, "batch_size": size},
            "precision": "auto" if side == "ours" else "fp32",
            "split": "test",
        }
        for side, own in options.items()
    }


def whole(bench: Bench) -> Iterator[Measurement]:
    """Runs from loading to saving, in a worker that has its libraries imported."""
    with ExitStack() as stack:
        workers = {"ours": _worker(bench, None, stack), "release": _worker(bench, RELEASE, stack)}
        for name in RUNS:
            specs = _specs(bench, name)
            rates = {side: iter(RATES) for side in workers}
            losses: dict[str, list[float]] = {}

            def run(side: str, spec: dict[str, Any], rates: Any = rates, to: Any = losses) -> None:
                training = {**spec["training"], "lr": next(rates[side])}
                to[side] = workers[side](json.dumps({**spec, "training": training}))

            for side, spec in () if bench.smoke else specs.items():  # downloads, imports the model
                brief = {"data": {**spec["data"], "max_eval": 2}, "seed": 1}
                workers[side](json.dumps(spec | brief | {"training": {"steps": 1, "lr": 1e-3}}))
            arms = {side: partial(run, side, spec) for side, spec in specs.items()}
            samples = bench.race(arms, len(RATES), warm=0)
            tolerance = 0.1 if has_bf16("cpu") else 1e-3
            if not math.isclose(losses["ours"][0], losses["release"][0], rel_tol=tolerance):
                raise AssertionError(f"The two sides start from different losses on {name}.")
            model, data, steps, size, top = RUNS[name]
            yield Measurement(
                name=name,
                setting=f"{bench.name(model)}, {steps} steps of {size} on {data['name']}, LoRA on "
                + (f"the top {top} blocks" if top else "every block"),
                samples=samples,
            )


def peak(bench: Bench) -> Iterator[Measurement]:
    """Each method's step on query and value, and LoRA's beside one large matrix product."""
    half = has_bf16("cpu")
    dtype, side = torch.bfloat16 if half else torch.float32, 8 if bench.smoke else 1536
    square = torch.randn(side, side).to(dtype)
    shared = {"r": 8, "target_modules": ["query", "value"]}
    for name, size, pixels, rounds in (
        ("dinov2", 24, 56, 11),
        ("minilm", 16, None, 11),
        ("smollm", 8, None, 5),
    ):

        def load(name: str = name, pixels: int | None = pixels) -> Any:
            base = bench.model(name, pixels).to(dtype)
            base.set_attn_implementation("eager" if half else "sdpa")
            return base

        batches = partial(bench.batch, load(), tokens=48)
        with torch.autocast("cpu", dtype, half):
            models = {
                "LoRA": lora(load(), 8),
                "CoTo": lora(load(), 8),
                "LIFT": get_peft_model(load(), ab.LiftConfig(**shared)),
                "AdaMSS": get_peft_model(load(), ab.AdaMSSConfig(r=1, subspaces=8)),
                "SD-LoRA": sequence(get_peft_model(load(), ab.SDLoraConfig(**shared)), 5),
                "PFD": sequence(
                    get_peft_model(load(), ab.PFDConfig(**shared)), 5, partial(batches, 1)
                ),
            }
        gates = {"CoTo": ab.CoTo(start=1.0)}  # all open, as at the end, when CoTo is slowest
        batch = batches(size)
        arms = {n: stepper(m, batch, coto=gates.get(n), bf16=half) for n, m in models.items()}
        with FlopCounterMode(display=False) as counter:
            arms["LoRA"]()
        arms["product"] = partial(torch.mm, square, square)
        samples = bench.race(arms, rounds)
        inputs = f"images of {pixels} pixels" if pixels else "texts of 48 tokens"
        setting = f"{bench.name(name)}, {size} {inputs}, rank 8, {'bf16' if half else 'fp32'}"
        work = {"LoRA": counter.get_total_flops(), "product": 2 * side**3}
        rates = {arm: [count / 1e9 / each for each in samples[arm]] for arm, count in work.items()}
        del samples["product"]
        yield Measurement(name=f"{name} step", setting=setting, samples=samples)
        yield Measurement(name=f"{name} rate", setting=setting, unit="GFLOP/s", samples=rates)
