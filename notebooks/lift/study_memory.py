"""Where the memory of one training step goes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import adapterbook as ab
from adapterbook.methods.bridge import adapted_modules
from adapterbook.runs.training import process, saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import IGNORE
from adapterbook.runs.training.loop import optimizer_for


def memory(run: Trained) -> dict[str, Any]:
    """Take one more step on a run's first training rows, and count the bytes of its tensors.

    ``adapter`` is all that the adapted layers hold beside their frozen weights. ``gradients`` and
    ``optimiser`` leave the head out. ``activations`` are what the backward pass is handed, and
    ``other`` is the rest of the process's peak, with whatever checkpointing recomputes. ``batch``
    describes the step, and ``config`` the model's shapes.
    """
    learner = run.open().learner
    rows = saved.tasks_of(run.spec.but(split="validation"))[-1].train
    size = min(run.spec.training.batch_size // run.spec.training.accumulate, len(rows))
    batch = learner.collate(learner.encode(rows.select(range(size))).rows)
    batch = {name: values.to(learner.device) for name, values in batch.items()}
    model, optimizer = learner.model.train(), optimizer_for(learner)
    ab.attach(model, optimizer, total_steps=10**6)  # so long that nothing is refreshed or frozen

    handed: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        handed.update(_storages([tensor]))
        return tensor

    held = _storages(_own(model))
    with process.PeakMemory(learner.device) as peak:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = learner.loss(learner.net, batch)
        loss.backward()
        optimizer.step()
        most = peak.read()

    layers = adapted_modules(model).values()
    frozen = _storages(t for layer in layers for t in _own(layer.get_base_layer()))
    inside = _storages(t for layer in layers for t in _own(layer))
    adapter = sum(inside.values()) - sum(frozen.values())
    head = {id(weight) for weight in learner.head.weights()}
    trained = [weight for weight in learner.trainable() if id(weight) not in head]
    state = [optimizer.param_groups[0]["adapterbook"], *(optimizer.state[w] for w in trained)]
    found = {
        "weights": sum(held.values()) - adapter,
        "adapter": adapter,
        "gradients": sum(weight.grad.nbytes for weight in trained if weight.grad is not None),
        "optimiser": sum(tensor.nbytes for tensor in _tensors(state)),
        "activations": sum(count for place, count in handed.items() if place not in held),
    }
    shape = {"size": size, "length": batch["input_ids"].shape[1] if "input_ids" in batch else 0}
    shape["answer_tokens"] = int((batch["labels"] != IGNORE).sum())
    found["other"] = max(0, most - sum(found.values()))
    config = learner.core.config.to_dict().items()
    shapes = {
        name: value for name, value in config if isinstance(value, int) or name == "model_type"
    }
    return {"bytes": found, "batch": shape, "config": shapes}


def _own(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Give the bytes at each address, so that views of one tensor count once."""
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
