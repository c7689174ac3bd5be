"""Each method's training step, against LoRA's."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft import PeftModel, get_peft_model

import adapterbook as ab
from adapterbook.methods.bridge import adapted_modules, method_of
from adapterbook.methods.pfd.tasks import routing
from adapterbook.notebooks.costs import Measurement
from benchmarks import rivals
from benchmarks.harness import Bench, agree, disturb, hira, lora, stepper


def adamss(bench: Bench) -> Iterator[Measurement]:
    """AdaMSS with its importance scores and frozen subspaces, and AdaMSS-base."""
    for count in (2, 4) if bench.smoke else (10, 32):
        options = {"r": 1, "subspaces": count, "freeze_start": 0, "freeze_every": 0.01}
        ours = disturb(get_peft_model(bench.model("minilm"), ab.AdaMSSConfig(**options)))
        batch = bench.batch(ours.get_base_model(), 16, 32)
        theirs = rivals.peft_adamss(ours, bench.model("minilm"))
        with tempfile.TemporaryDirectory() as folder:
            ab.export_lora(ours, folder)
            agree(batch, ours, theirs, PeftModel.from_pretrained(bench.model("minilm"), folder))
        models = {"AdaMSS": ours, "LoRA": lora(bench.model("minilm"), count), "PEFT's": theirs}
        models["LoRA, rank 1"] = lora(bench.model("minilm"), 1)  # about the least any adapter costs
        yield Measurement(
            name=f"K={count}",
            setting=f"{bench.name('minilm')}, 16 texts of 32 tokens, rank 1 a subspace",
            samples=bench.race({n: stepper(m, batch, 200) for n, m in models.items()}, 25, warm=3),
        )


def sequence(model: Any, tasks: int, batches: Any = None) -> Any:
    """Bring a continual adapter to its last of so many tasks."""
    for task in range(tasks):
        if task:
            ab.next_task(model)
        disturb(model)
        if batches:
            ab.fit_means(model, [batches(seed=task + 1)])
    return model


def sd_lora(bench: Bench) -> Iterator[Measurement]:
    """SD-LoRA at 2, 20 and 200 tasks, and merged."""
    load = partial(bench.model, "dinov2", 112)
    models = {
        f"SD-LoRA, task {tasks}": sequence(get_peft_model(load(), ab.SDLoraConfig()), tasks)
        for tasks in (2, 20, 200)
    }
    ours, base = models["SD-LoRA, task 20"], load()
    batch, merged = bench.batch(base, 16), copy.deepcopy(ours).merge_and_unload()
    models |= {"loop, task 20": rivals.looped_sd_lora(ours), "LoRA": lora(load(), 10)}
    agree(batch, ours, models["loop, task 20"], merged)
    setting = f"{bench.name('dinov2')}, 16 images of 112 pixels, rank 10 a task"
    steps = {name: stepper(model, batch) for name, model in models.items()}
    yield Measurement(name="step", setting=setting, samples=bench.race(steps, 7))
    with torch.no_grad():
        passes = {"merged": partial(merged, **batch), "base": partial(base, **batch)}
        yield Measurement(name="inference", setting=setting, samples=bench.race(passes, 11))


def pfd(bench: Bench) -> Iterator[Measurement]:
    """PFD at 15 tasks, and on T5 at 150, training and decoding."""
    for name, size, tokens in (("t5", 4, 96), ("smollm", 4, 64)):
        one = lora(bench.model(name), 4)
        batches = partial(bench.batch, one.get_base_model(), tokens=tokens)
        ours = get_peft_model(bench.model(name), ab.PFDConfig(r=4, lora_alpha=4))
        ours = sequence(ours, 15, partial(batches, 1))
        for site, layer in adapted_modules(one).items():
            block = method_of(ours).updates[site].blocks()[3]
            layer.lora_A.default.weight.data = block.A.contiguous()
            layer.lora_B.default.weight.data = block.B.contiguous()
        with routing(ours, force=3):
            agree(batch := batches(size), ours, one)
        models = {"PFD, 15 tasks": ours, "LoRA": one}
        if name == "t5":
            models["PFD, 150 tasks"] = ab.combine(copy.deepcopy(ours), *[ours] * 9)
        setting = f"{bench.name(name)}, {size} texts of {tokens} tokens, rank 4 a task"
        prompts = {key: batch[key] for key in ("input_ids", "attention_mask")}
        length = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        decoders = {n: partial(m.eval().generate, **prompts, **length) for n, m in models.items()}
        yield Measurement(
            name=f"{name} decoding",
            setting=f"{setting}, 16 new tokens",
            samples=bench.race(decoders, 5),
        )
        steps = {n: stepper(m, batch) for n, m in models.items()}
        yield Measurement(name=f"{name} step", setting=setting, samples=bench.race(steps, 7))


def coto(bench: Bench) -> Iterator[Measurement]:
    """Whole runs with and without CoTo's gates. The two take their steps in turn."""
    steps, runs = (4, 1) if bench.smoke else (24, 3)
    for name, wrap in (("LoRA", lora), ("DoRA", partial(lora, use_dora=True)), ("HiRA", hira)):
        plain = disturb(wrap(bench.model("dinov2", 56), 2, ["query", "key", "value"]))
        batch, totals = bench.batch(plain.get_base_model(), 12), dict[str, list[float]]()
        for seed in range(runs):
            models = {"CoTo": copy.deepcopy(plain), "no gates": copy.deepcopy(plain)}
            gates = {"CoTo": ab.CoTo(seed=seed), "no gates": None}
            arms = {n: stepper(model, batch, steps, gates[n]) for n, model in models.items()}
            agree(batch, *models.values())
            for model in models.values():
                model.train()
            for arm, seconds in bench.race(arms, steps, warm=0).items():
                totals.setdefault(arm, []).append(sum(seconds))
        yield Measurement(
            name=name,
            setting=f"{bench.name('dinov2')}, {steps} steps of 12 images of 56 pixels, rank 2 on "
            "query, key and value",
            samples=totals,
        )
