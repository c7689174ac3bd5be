"""Interleaved timing, and the models and batches that the benchmarks share.

``adapterbook.runs`` is imported only inside functions, since ``benchmarks.gpu`` does without it.
"""

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft import HiraConfig, LoraConfig, get_peft_model
from torch import Tensor

import adapterbook as ab
from adapterbook.methods.bridge import method_of
from adapterbook.methods.targets import find_heads, find_targets

Arm = Callable[[], object]
Batch = dict[str, Tensor]
#: Each model's hub id, its stand-in for a smoke run, and its kind of task.
MODELS: dict[str, Any] = {
    "dinov2": ("facebook/dinov2-small", "tiny/dinov2", "image_classification"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "tiny/roberta", "text_classification"),
    "smollm": ("HuggingFaceTB/SmolLM2-135M", "tiny/llama", "generation"),
    "t5": ("google-t5/t5-small", "tiny/t5", "generation"),
}


@dataclass(frozen=True)
class Bench:
    """How to measure. A smoke run takes every path once, on tiny models."""

    smoke: bool = False

    def name(self, model: str) -> str:
        """Return the hub id of a model, or its stand-in."""
        return MODELS[model][self.smoke]

    def model(self, model: str, pixels: int | None = None) -> Any:
        """Load a base model, with ten classes if it classifies."""
        from adapterbook.runs.training.models import fit_positions, load_base

        torch.manual_seed(0)
        base = load_base(self.name(model), MODELS[model][2], tuple("0123456789")).model
        if pixels and not self.smoke:
            fit_positions(base, pixels)
        return base

    def batch(self, base: Any, size: int, tokens: int = 0, seed: int = 0) -> Batch:
        """Draw random inputs. A model that generates gets answers of eight tokens."""
        stream, config = torch.Generator().manual_seed(seed), base.config
        size, tokens = (2, 12) if self.smoke else (size, tokens)
        labels = torch.randint(10, (size,), generator=stream)
        if base.main_input_name == "pixel_values":
            shape = (size, 3, config.image_size, config.image_size)
            return {"pixel_values": torch.randn(shape, generator=stream), "labels": labels}
        ids = torch.randint(5, config.vocab_size, (size, tokens), generator=stream)
        if config.is_encoder_decoder:
            labels = ids[:, -8:].contiguous()
        elif base.can_generate():
            labels = ids.masked_fill(torch.arange(tokens) < tokens - 8, -100)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    def race(self, arms: Mapping[str, Arm], rounds: int, warm: int = 1) -> dict[str, list[float]]:
        """Time each arm once a round, in an order that rotates, after untimed rounds."""
        rounds, warm = (1, 0) if self.smoke else (rounds, warm)
        names, seconds = list(arms), {name: list[float]() for name in arms}
        for turn in range(-warm, rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                seconds[name].append(timed(arms[name]))
        return {name: times[warm:] for name, times in seconds.items()}


def timed(arm: Arm) -> float:
    """Return the seconds that one call takes, with the garbage collector held back."""
    gc.disable()
    try:
        start = _now()
        arm()
        return _now() - start
    finally:
        gc.enable()


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def lora(base: Any, r: int, targets: Any = None, **options: Any) -> Any:
    """Wrap a model in PEFT's own LoRA, at scale 1."""
    return get_peft_model(base, LoraConfig(r=r, lora_alpha=r, **_parts(base, targets), **options))


def hira(base: Any, r: int, targets: Any = None) -> Any:
    """Wrap a model in PEFT's own HiRA."""
    return get_peft_model(base, HiraConfig(r=r, **_parts(base, targets)))


def _parts(base: Any, targets: Any) -> dict[str, Any]:
    return {"target_modules": find_targets(base, targets), "modules_to_save": find_heads(base)}


@torch.no_grad()
def disturb(model: Any) -> Any:
    """Move an adapter off its zero start, so that equal outputs mean something."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.01 * torch.randn_like(parameter)
    return model


def stepper(
    model: Any,
    batch: Batch,
    total: int = 1000,
    coto: ab.CoTo | None = None,
    optimizer: Any = None,
    bf16: bool = False,
) -> Arm:
    """Return one whole training step: forward, backward, fused AdamW by default, and hooks."""
    from adapterbook.runs.training.kinds import answer_loss

    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(weights, lr=1e-5, betas=(0.9, 0.95), fused=True)
    ab.attach(model, optimizer, total, coto)
    causal = batch["labels"].ndim == 2 and not model.config.is_encoder_decoder
    routed = isinstance(getattr(model, "active_peft_config", None), ab.PFDConfig)
    method = method_of(model)

    def step() -> torch.optim.Optimizer:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if bf16 else nullcontext():
            if causal:
                loss = answer_loss(model, model.get_output_embeddings(), batch, routed=routed)
            else:
                loss = model(**batch).loss
        (loss + method.penalty() if method else loss).backward()
        optimizer.step()
        return optimizer

    model.train()
    return step


@torch.no_grad()
def agree(batch: Batch, first: Any, *others: Any) -> None:
    """Raise unless the models give the same logits."""
    expected = first.eval()(**batch).logits
    for other in others:
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(other.eval()(**batch).logits, expected, atol=tolerance, rtol=0)
