"""Each method's training step beside LoRA's, at a Llama's shapes with random bf16 weights.

``benchmarks.gpu`` runs this where only torch, Transformers and PEFT are installed.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

import adapterbook as ab
from benchmarks.harness import Bench, timed


@dataclass(frozen=True)
class Shape:
    """A model's size, and how it is trained. A step takes four texts, whose second halves count."""

    title: str
    config: dict[str, Any]
    tokens: int = 512
    checkpointing: bool = False
    warm_steps: int = 3
    timed_steps: int = 20

    @property
    def setting(self) -> str:
        """Describe what was measured."""
        checkpointing = ", checkpointing" if self.checkpointing else ""
        return f"{self.title}, bf16{checkpointing}, 4 texts of {self.tokens} tokens"


ONE_BILLION = Shape(
    "Llama-3.2-1B's shape",
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
)
SEVEN_BILLION = Shape("LLaMA-2-7B's shape", {}, checkpointing=True, timed_steps=10)
TINY = Shape(
    "a tiny Llama",
    {
        "vocab_size": 40,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    tokens=12,
    checkpointing=True,
    warm_steps=1,
    timed_steps=2,
)


@dataclass(frozen=True)
class Arm:
    """A way to train, and the LoRA of the same rank and targets that it is compared with."""

    config: Callable[[], Any]
    rival: str
    task: int = 1
    coto: ab.CoTo | None = None


_ALL, _TWO = "LoRA, rank 128, all projections", "LoRA, rank 10, query and value"
_on_all = partial(LoraConfig, r=128, lora_alpha=128, target_modules="all-linear")
# How rows are grouped changes what AdaMSS's start costs, and not what its steps cost.
_adamss = partial(ab.AdaMSSConfig, segmentation="spectral" if find_spec("sklearn") else "random")
ARMS = {
    _ALL: Arm(_on_all, _ALL),
    # The default schedule's mean probability, which hardly climbs in the few steps that are timed.
    "CoTo, rank 128, p = 0.625": Arm(_on_all, _ALL, coto=ab.CoTo(start=0.625)),
    "LIFT, budget rank 128": Arm(partial(ab.LiftConfig, r=128), _ALL),
    _TWO: Arm(partial(LoraConfig, r=10, lora_alpha=10, target_modules=["q_proj", "v_proj"]), _TWO),
    "AdaMSS, 10 subspaces of rank 1": Arm(_adamss, _TWO),
    "SD-LoRA, rank 10, task 20": Arm(partial(ab.SDLoraConfig, r=10), _TWO, task=20),
    "PFD, rank 10, task 15": Arm(partial(ab.PFDConfig, r=10), _TWO, task=15),
}
UNITS = {"step": "seconds", "peak": "bytes"}


def measure(name: str, shape: Shape, device: str) -> dict[str, list[float]]:
    """Return one arm's ``step`` times and, on a GPU, the ``peak`` of its memory in those steps."""
    gc.collect()  # the arm before this one
    left_over = torch.cuda.memory_allocated() if device == "cuda" else 0
    arm = ARMS[name]
    torch.manual_seed(0)
    with torch.device(device):
        base = AutoModelForCausalLM.from_config(LlamaConfig(**shape.config), dtype=torch.bfloat16)
    if shape.checkpointing:
        base.activation_checkpointing_enable()
    model = get_peft_model(base, arm.config())

    def batch() -> dict[str, torch.Tensor]:
        ids = torch.randint(5, base.config.vocab_size, (4, shape.tokens), device=device)
        labels = ids.clone()
        labels[:, : shape.tokens // 2] = -100
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    for _ in range(arm.task - 1):
        if isinstance(model.active_peft_config, ab.PFDConfig):
            ab.fit_means(model, [batch()])
        ab.next_task(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)
    ab.attach(model.train(), optimizer, 10_000, arm.coto)  # too long for a refresh to fall due
    inputs = batch()

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(shape.warm_steps):
        step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    found = {"step": [timed(step) for _ in range(shape.timed_steps)]}
    if device == "cuda":
        found["peak"] = [torch.cuda.max_memory_allocated() - left_over]
    if not all(weight.isfinite().all() for weight in weights):
        raise ArithmeticError(f"{name} has trained its weights to NaN or infinity.")
    return found


def llama_7b(bench: Bench) -> Iterator[Any]:
    """Step time and peak memory. The arms do not fit on one GPU together, so they run in turn."""
    from adapterbook.notebooks.costs import Measurement

    if not (bench.smoke or torch.cuda.is_available()):
        return
    shape, device = (TINY, "cpu") if bench.smoke else (SEVEN_BILLION, "cuda")
    found = {name: measure(name, shape, device) for name in ARMS}
    for what, unit in UNITS.items():
        if samples := {name: own[what] for name, own in found.items() if what in own}:
            yield Measurement(name=what, setting=shape.setting, unit=unit, samples=samples)
