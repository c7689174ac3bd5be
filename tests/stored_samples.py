"""The moves that both made the samples in ``formats/format_1`` and are repeated on them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

SAMPLES = Path(__file__).parent / "formats" / "format_1"
#: A user's loop takes so many steps, and its optimiser was stored after ``STOP`` of them.
STEPS, STOP = 10, 4


def load_base(name):
    auto = AutoModelForCausalLM if name == "llama" else AutoModelForSequenceClassification
    return auto.from_pretrained(SAMPLES / "models" / name)


def batch(base, task):
    """Four padded texts. Each task has its own tokens and, in a classifier, two classes."""
    ids = load_file(SAMPLES / "inputs.safetensors")["ids"][task]
    if base == "llama":
        labels = ids.masked_fill((ids == 1) | (torch.arange(ids.shape[1]) < 4), -100)
    else:
        labels = 2 * task + torch.arange(len(ids)) % 2
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}


@torch.no_grad()
def logits(model, base):
    """Return the outputs on two texts of each of the first three tasks."""
    tasks = [batch(base, task) for task in range(3)]
    inputs = {key: torch.cat([task[key][:2] for task in tasks]) for key in tasks[0]}
    if base != "llama":  # there, they tell a router where the prompt ends
        del inputs["labels"]
    return model.eval()(**inputs).logits


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02, (0.9, 0.95))


def take_steps(model, optimizer, inputs, count):
    losses = []
    for _ in range(count):
        (loss := model.train()(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def read_optimizer(path):
    """Return an optimiser's ``state_dict``, which is kept as JSON in place of a pickle."""

    def revive(fields):
        if "tensor" in fields:
            return torch.tensor(fields["tensor"], dtype=getattr(torch, fields["dtype"]))
        return {int(key) if key.isdigit() else key: value for key, value in fields.items()}

    return json.loads(path.read_text(), object_hook=revive)
