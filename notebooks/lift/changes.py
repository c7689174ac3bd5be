"""The weights of a model before and after training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from adapterbook.methods.base import matrix
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.targets import find_targets
from adapterbook.runs.training.evaluation import merged
from adapterbook.runs.training.learner import Learner
from adapterbook.runs.training.models import load_base


@contextmanager
def _in_float32(layers: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Widen some layers for a while, since merging into bf16 would round an update away."""
    weights = [(weight, weight.dtype) for layer in layers for weight in layer.parameters()]
    for weight, _ in weights:
        weight.data = weight.data.float()
    try:
        yield
    finally:
        for weight, dtype in weights:
            weight.data = weight.data.to(dtype)


def changes(
    learner: Learner, pick: Callable[[list[str]], list[str]], roles: Sequence[str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, the pretrained weight and the trained weight of some layers.

    Args:
        learner: A trained model.
        pick: Chooses among the names of the adapted layers.
        roles: Which layers count as adapted after full fine-tuning.
    """
    layers = adapted_modules(learner.model)
    labels = learner.problem.labels
    weighted = [layer.get_base_layer() for layer in layers.values()]
    dtype = weighted[0].weight.dtype if layers else torch.float32
    base = load_base(learner.spec.model, learner.kind, labels, dtype, learner.revision)
    with _in_float32(weighted), merged(learner.model) if layers else nullcontext():
        for name in pick(list(layers) or find_targets(base.model, roles)):
            layer = layers[name].get_base_layer() if layers else learner.model.get_submodule(name)
            before = matrix(base.model.get_submodule(name)).detach().float()
            yield name, before, matrix(layer).detach().cpu()
