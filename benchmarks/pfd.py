"""PFD against the rivals of its paper, in the last of fifteen tasks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft import get_peft_model

import adapterbook as ab
from adapterbook.baselines.o_lora import OLoraConfig
from adapterbook.baselines.sapt import SaptConfig
from adapterbook.methods.bridge import method_of
from adapterbook.notebooks.costs import Measurement
from benchmarks.harness import Bench, disturb, stepper

TASKS = 15
#: Sixteen stored prompts are 2% of a task of SuperNI.
CONFIGS = {
    "PFD": ab.PFDConfig,
    "O-LoRA": OLoraConfig,
    "SAPT-LoRA": partial(SaptConfig, replay_share=1),
    "SAPT, no replay": partial(SaptConfig, replay_weight=0),
}


def _in_last_task(bench: Bench, config: Any) -> Any:
    model = get_peft_model(bench.model("t5"), config())
    for task in range(3 if bench.smoke else TASKS):
        if task:
            ab.next_task(model)
        disturb(model)
        if config is ab.PFDConfig:
            ab.fit_means(model, [bench.batch(model, 1, 16, seed=task + 1)])
        method_of(model).end_task([bench.batch(model, 16, 16, seed=task + 1)])
    return model


def rivals(bench: Bench) -> Iterator[Measurement]:
    """A training step, and the time to answer with each number of blocks."""
    models = {name: _in_last_task(bench, config) for name, config in CONFIGS.items()}
    batch = bench.batch(models["PFD"], 4, 48)
    setting = f"{bench.name('t5')}, task {TASKS}, 4 texts of 48 tokens, rank 4"
    steps = {name: stepper(model, batch) for name, model in models.items()}
    yield Measurement(name="step", setting=setting, samples=bench.race(steps, 40, warm=2))

    model, prompts = models["PFD"].eval(), batch["input_ids"]

    @torch.no_grad()
    def answer(top_k: int) -> None:
        model.active_peft_config.top_k = top_k
        model.generate(input_ids=prompts, min_new_tokens=4, max_new_tokens=4)

    arms = {f"K = {top_k}": partial(answer, top_k) for top_k in (1, 3, TASKS)}
    yield Measurement(name="answer", setting=setting, samples=bench.race(arms, 9))
