"""Two CPU ranks against one, under a Trainer with its default settings."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import adapterbook as ab
import tiny
from warm import run_on_two_ranks

CASES = [("coto", {}), ("lift", {"criterion": "movement"}), *((name, {}) for name in tiny.CONFIGS)]


def build(method, options):
    if method != "coto":
        return tiny.adapted(method, "llama", tasks=2, **options)
    torch.manual_seed(0)
    return tiny.disturb(get_peft_model(tiny.base("llama", layers=4), LoraConfig(r=2)))


def train_all(folder, ranks):
    """Return the final state of every case. Each step sees the same eight examples."""
    data = tiny.batch("llama", size=64)
    rows = [{name: column[i] for name, column in data.items()} for i in range(64)]
    states = {}
    models = [build(*case) for case in CASES]  # before a Trainer joins the ranks
    for number, ((method, _), model) in enumerate(zip(CASES, models, strict=True)):
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=8 // ranks,
            max_steps=7,
            learning_rate=0.1,
            optim="sgd",
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        callback = ab.Callback(coto=ab.CoTo() if method == "coto" else None)
        Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        states |= {f"{number}.{name}": value for name, value in tiny.snapshot(model).items()}
    return states


def start_apart(folder, rank):
    """Return the states of models whose SVDs gave each rank another mask, or other subspaces."""
    states = {}
    apart = {"lift": {"criterion": "random"}, "adamss": {"subspaces": 3 + rank}}
    for method, options in apart.items():
        for loop in ("own", "trainer"):
            config = tiny.CONFIGS[method](seed=rank, **options)
            model = get_peft_model(tiny.base("llama"), config)
            if loop == "own":
                ab.attach(model, tiny.adamw(model), 10)
            else:
                Trainer(model, TrainingArguments(folder, use_cpu=True), callbacks=[ab.Callback()])
            states |= {f"{method}.{loop}.{k}": value for k, value in tiny.snapshot(model).items()}
    return states


def test_two_ranks_end_identical_and_equal_to_one(tmp_path):
    run_on_two_ranks(__file__, tmp_path)
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in range(2))
    tiny.assert_same(first, second)
    alone = train_all(tmp_path, ranks=1) | start_apart(tmp_path, rank=0)
    assert_close(first, alone, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    states = train_all(sys.argv[1], ranks=2) | start_apart(sys.argv[1], dist.get_rank())
    save_file(states, Path(sys.argv[1], f"{dist.get_rank()}.safetensors"))
    dist.destroy_process_group()
