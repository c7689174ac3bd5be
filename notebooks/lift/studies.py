"""What the studies in LIFT's notebooks need around their own steps: inputs, checks and bytes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from adapterbook.data import loading, sources
from adapterbook.data.task import cells
from adapterbook.errors import InputError
from adapterbook.methods.base import matrix
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.targets import find_targets
from adapterbook.runs.training.bench import Bench, Trained
from adapterbook.runs.training.encoding import IGNORE, Examples
from adapterbook.runs.training.evaluation import evaluate, merged
from adapterbook.runs.training.learner import Learner
from adapterbook.runs.training.saved import tasks_of


def check_suite(name: str) -> None:
    """Refuse a data set that has no test questions to leak."""
    if name not in sources.SUITES:
        raise InputError(f"The leak study needs one of {', '.join(sources.SUITES)}, not {name}.")


def check_shares(shares: Sequence[float]) -> None:
    """Refuse shares of the weights that are not fractions."""
    if not all(0 < share <= 1 for share in shares):
        raise InputError(f"Each share must lie above 0 and be at most 1, unlike in {shares}.")


def plain_text(learner: Learner, name: str, rows: int, length: int) -> Examples:
    """Encode a data set's inputs with no prompt, so that every token but the first is predicted."""
    if learner.kind != "generation" or not learner.encoder.causal:
        raise InputError("This study reads plain text, so it needs a decoder-only language model.")
    texts = loading.load(name, max_train=rows)[0].train
    if "text" not in texts.column_names:
        raise InputError(f"{name} holds no text. Name another data set.")
    ids = learner.encoder.tokenizer(list(cells(texts, "text")))["input_ids"]
    return Examples([{"input_ids": each[:1], "answer": each[1:length]} for each in ids if each[1:]])


def measurer(
    bench: Bench, plain: Examples, fact: tuple[str, str], score: bool
) -> Callable[[], dict[str, float]]:
    """Return a function that measures the model as it then is.

    It gives the ``loss`` on plain text, the chance that the first part of the ``fact`` goes on with
    the second and, if asked, the run's own ``score``.
    """
    learner, tokenizer = bench.learner, bench.learner.encoder.tokenizer
    answer = tokenizer(fact[1], add_special_tokens=False)["input_ids"]
    asked = Examples([{"input_ids": tokenizer(fact[0])["input_ids"], "answer": answer}])

    def measure() -> dict[str, float]:
        found = {"loss": learner.mean_loss(plain)}
        found["fact"] = math.exp(-len(answer) * learner.mean_loss(asked))
        if score:
            found["score"] = evaluate(learner, bench.exams)[1]
        return found

    return measure


@contextmanager
def projections(learner: Learner) -> Iterator[list[Tensor]]:
    """Merge the adapter for a while, and give each projection's weight, to be changed in place."""
    if learner.model is learner.core:
        raise InputError("The perturbation study takes a frozen model or an adapter, not full.")
    with merged(learner.model):
        modules = map(learner.core.get_submodule, find_targets(learner.core, ["attention", "mlp"]))
        yield [matrix(getattr(module, "base_layer", module)) for module in modules]


def first_batch(run: Trained, learner: Learner) -> dict[str, Tensor]:
    """Return as many of a run's first training rows as one forward pass takes."""
    rows = tasks_of(run.spec.but(split="validation"))[-1].train
    size = min(run.spec.training.batch_size // run.spec.training.accumulate, len(rows))
    batch = learner.collate(learner.encode(rows.select(range(size))).rows)
    return {name: values.to(learner.device) for name, values in batch.items()}


def shapes(learner: Learner, batch: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Describe a step's ``batch`` and the model's ``config``, for ``ab.training_memory``."""
    config = learner.core.config.to_dict().items()
    return {
        "batch": {
            "size": len(batch["labels"]),
            "length": batch["input_ids"].shape[1] if "input_ids" in batch else 0,
            "answer_tokens": int((batch["labels"] != IGNORE).sum()),
        },
        "config": {
            name: value for name, value in config if isinstance(value, int) or name == "model_type"
        },
    }


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Give the bytes at each address, so that views of one tensor count once."""
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def held_by(*modules: torch.nn.Module) -> dict[int, int]:
    """Give the bytes of some modules' parameters and buffers, by address."""
    return storages(t for module in modules for t in (*module.parameters(), *module.buffers()))


def adapter_bytes(model: torch.nn.Module) -> int:
    """Count all that the adapted layers hold beside their frozen weights."""
    layers = adapted_modules(model).values()
    frozen = held_by(*(layer.get_base_layer() for layer in layers))
    return sum(held_by(*layers).values()) - sum(frozen.values())


def nested_bytes(value: Any) -> int:
    """Count the bytes of the tensors in some lists and dicts."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(nested_bytes, value)) if isinstance(value, list) else 0
