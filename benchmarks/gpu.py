"""The methods at LLaMA-2-7B's shape, with random bf16 weights, on one GPU."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

import adapterbook as ab
from adapterbook.notebooks.costs import Measurement
from benchmarks.harness import Bench, lora, stepper, timed

#: Each arm's way of wrapping a model, and the task in which it is timed.
ARMS: dict[str, Any] = {
    "LoRA, rank 128, all projections": (lambda m: lora(m, 128, "all-linear"), 1),
    "LIFT, budget rank 128": (lambda m: get_peft_model(m, ab.LiftConfig(r=128)), 1),
    "LoRA, rank 30": (lambda m: lora(m, 30), 1),
    "AdaMSS, 10 subspaces of rank 3": (lambda m: get_peft_model(m, ab.AdaMSSConfig(r=3)), 1),
    "SD-LoRA, task 20": (lambda m: get_peft_model(m, ab.SDLoraConfig()), 20),
    "PFD, task 15": (lambda m: get_peft_model(m, ab.PFDConfig()), 15),
}


def llama_7b(bench: Bench) -> Iterator[Measurement]:
    """Step time and peak memory. The arms do not fit on one GPU together, so they run in turn."""
    if not (cuda := torch.cuda.is_available()) and not bench.smoke:
        return
    device = "cuda" if cuda else "cpu"
    seconds, peaks = {}, {}
    for name, (wrap, task) in ARMS.items():
        config = bench.model("smollm").config if bench.smoke else LlamaConfig()
        with torch.device(device):
            base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        base.activation_checkpointing_enable()
        model = wrap(base)
        for _ in range(task - 1):
            ab.next_task(model)
        step = stepper(model, {k: v.to(device) for k, v in bench.batch(base, 4, 512).items()})
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        step = torch.autocast(device, torch.bfloat16, cache_enabled=False)(step)
        seconds[name] = [timed(step) for _ in range(3 if bench.smoke else 12)][2:]
        peaks[name] = [torch.cuda.max_memory_allocated() if cuda else 0.0]
        del base, model, step
        gc.collect()
    setting = "LLaMA-2-7B's shape, bf16, checkpointing, 4 texts of 512 tokens"
    yield Measurement(name="step", setting=setting, samples=seconds)
    yield Measurement(name="peak", setting=setting, unit="bytes", samples=peaks)
