"""AdaMSS against the rivals of its paper: the time to start, and the time of a step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from peft import get_peft_model

import adapterbook as ab
from adapterbook.baselines.lora_pro import LoraPro
from adapterbook.baselines.loretta import LorettaConfig
from adapterbook.baselines.wegeft import WeGeFTConfig
from adapterbook.methods.bridge import method_of
from adapterbook.notebooks.costs import Measurement
from benchmarks.harness import Bench, lora, stepper

Wrap = Callable[[Any], Any]


def _wraps(targets: list[str]) -> dict[str, Wrap]:
    def ours(config: Any, **options: Any) -> Wrap:
        return lambda base: get_peft_model(base, config(target_modules=targets, **options))

    return {
        "LoRA": lambda base: lora(base, 8, targets),
        "PiSSA": lambda base: lora(base, 8, targets, init_lora_weights="pissa_niter_4"),
        "WeGeFT": ours(WeGeFTConfig),
        "LoRETTA": ours(LorettaConfig),
        "AdaMSS": ours(ab.AdaMSSConfig),
        "AdaMSS, k-means": ours(ab.AdaMSSConfig, segmentation="kmeans"),
    }


def _race(bench: Bench, base: Any, wraps: Mapping[str, Wrap], rounds: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {name: [] for name in wraps}
    for _ in range(1 if bench.smoke else rounds):
        for name, wrap in wraps.items():
            fresh = copy.deepcopy(base)  # wrapping changes a model, and copying it is not timed
            arm = {name: lambda wrap=wrap, fresh=fresh: wrap(fresh)}
            seconds[name] += bench.race(arm, 1, warm=0)[name]
    return seconds


def start(bench: Bench) -> Iterator[Measurement]:
    """Wrapping a loaded model, and one layer as wide as LLaMA-2-7B's."""
    import sklearn.cluster  # noqa: F401  (the first clustering must not pay for this)

    samples = _race(bench, bench.model("smollm"), _wraps(["query", "value"]), 3)
    setting = f"{bench.name('smollm')}, every query and value"
    yield Measurement(name="model", setting=setting, samples=samples)
    width = 32 if bench.smoke else 4096
    layer = torch.nn.ModuleDict({"query": torch.nn.Linear(width, width, bias=False)})
    samples = _race(bench, layer, _wraps(["query"]), 1)
    yield Measurement(name="wide", setting=f"one random layer of width {width}", samples=samples)


def step(bench: Bench) -> Iterator[Measurement]:
    """A training step, with AdaMSS before its first subspace freezes and after its last."""
    wraps = _wraps(["query", "value"])
    batch, steps = bench.batch(bench.model("minilm"), 16, 32), {}
    for name in ("LoRA", "WeGeFT", "LoRETTA"):
        steps[name] = stepper(wraps[name](bench.model("minilm")), batch)
    model = wraps["LoRA"](bench.model("minilm"))
    groups = [{"params": [each for each in model.parameters() if each.requires_grad], "lr": 1e-5}]
    steps["LoRA-Pro"] = stepper(model, batch, optimizer=LoraPro(model, groups, (0.9, 0.95)))
    for name, total, share in (("all", 10**6, 1), ("a quarter", 3, 0.25)):
        model = wraps["AdaMSS"](bench.model("minilm"))
        take = steps[f"AdaMSS, {name} training"] = stepper(model, batch, total)
        for _ in range(3):
            take()
        if method_of(model).active().float().mean() != share:
            raise AssertionError(f"AdaMSS does not have {name} of its subspaces training.")
    setting = f"{bench.name('minilm')}, 16 texts of 32 tokens"
    yield Measurement(name="step", setting=setting, samples=bench.race(steps, 15, warm=2))
