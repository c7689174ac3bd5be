"""The weights of a model before and after training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from adapterbook.methods.base import matrix
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.targets import find_targets
from adapterbook.runs.training.learner import Learner
from adapterbook.runs.training.models import load_base


@contextmanager
def _merged(layer: Any) -> Iterator[None]:
    """Merge one layer for a while, in float32, since bf16 would round its update away."""
    kept = [(weight, weight.data) for weight in layer.get_base_layer().parameters()]
    for weight, before in kept:
        weight.data = before.to(torch.float32, copy=True)
    layer.merge()
    try:
        yield
    finally:
        layer.unmerge()
        for weight, before in kept:
            weight.data = before


def changes(
    learner: Learner, pick: Callable[[list[str]], list[str]], roles: Sequence[str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, the pretrained weight and the trained weight of some layers.

    They come on the learner's device, which holds only one layer more than the model.

    Args:
        learner: A trained model.
        pick: Chooses among the names of the adapted layers.
        roles: Which layers count as adapted after full fine-tuning, if they trained.
    """
    layers = adapted_modules(learner.model)
    labels = learner.problem.labels
    dtype = next(learner.core.parameters()).dtype  # as the run loaded the model
    base = load_base(learner.spec.model, learner.kind, labels, dtype, learner.revision)
    names = list(layers) or [
        name
        for name in find_targets(base.model, roles)
        if matrix(learner.model.get_submodule(name)).requires_grad
    ]
    for name in pick(names):
        before = matrix(base.model.get_submodule(name)).detach().to(learner.device).float()
        if layers:
            with _merged(layers[name]):
                after = matrix(layers[name].get_base_layer()).detach().clone()
        else:
            after = matrix(learner.model.get_submodule(name)).detach()
        yield name, before, after
