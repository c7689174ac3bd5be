"""Further measurements of a trained model, which a spec asks for by name.

They use the run's own split: test data in a final run, and validation data otherwise.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adapterbook.data.task import Kind
from adapterbook.errors import InputError, unknown
from adapterbook.methods import coto
from adapterbook.methods.base import matrix
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.pfd import tasks as pfd_tasks
from adapterbook.methods.targets import block_of, find_targets
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import sequence_probes
from adapterbook.runs.training.evaluation import Exam, evaluate, merged
from adapterbook.runs.training.learner import Learner
from adapterbook.runs.training.models import load_base

_SPECTRA = 4  # layers, spread through the depth
_ADAPTERS = {name for name, method in METHODS.items() if method.mergeable and not method.baseline}


def pruning(learner: Learner, exams: Sequence[Exam]) -> dict[str, Any]:
    """Score the model with some blocks' adapters switched off.

    ``every_other`` has the second, fourth and further even blocks off. ``random[k]`` has the first
    ``k`` blocks of ``order`` off. The order is drawn from the run's seed, so methods are paired.
    """
    members: dict[str, list[str]] = {}
    for name in adapted_modules(learner.model):
        members.setdefault(block_of(name), []).append(name)
    blocks = list(members)
    order = np.random.default_rng(learner.spec.seed).permutation(len(blocks)).tolist()

    def without(indices: Sequence[int]) -> float:
        names = [name for index in indices for name in members[blocks[index]]]
        with coto.switched_off(learner.model, names):
            return evaluate(learner, exams)[1]

    return {
        "blocks": blocks,
        "every_other": without(range(1, len(blocks), 2)),
        "order": order,
        "random": [without(order[:count]) for count in range(len(blocks) + 1)],
    }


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


def spectrum(learner: Learner, exams: Sequence[Exam]) -> dict[str, Any]:
    """Describe the change to a few weights, by layer name.

    Each has its ``singular_values``, largest first, and its ``density``: the share of entries that
    changed.
    """

    def spread(names: list[str]) -> list[str]:
        places = np.linspace(0, len(names) - 1, min(_SPECTRA, len(names))).round().astype(int)
        return [names[at] for at in places]

    found = {}
    for name, before, after in changes(learner, spread, ["attention"]):
        values = torch.linalg.svdvals((after - before).double()).tolist()
        found[name] = {
            "singular_values": [float(f"{value:.4g}") for value in values],
            "density": (after != before).double().mean().item(),
        }
    return found


def mean_routes(learner: Learner, exams: Sequence[Exam]) -> dict[str, list[list[float]]]:
    """Return, for each of PFD's routing layers, the mean weight from each task to each block."""
    weights: dict[str, list[list[float]]] = {}
    for exam in exams:
        with pfd_tasks.routing(learner.model) as calls:
            learner.predict(exam.examples, new_tokens=1)  # one call for each batch
        for site in calls[0]:
            mean = torch.cat([call[site] for call in calls]).double().mean(dim=0)
            weights.setdefault(site, []).append([round(value, 4) for value in mean.tolist()])
    return weights


def routing(learner: Learner, exams: Sequence[Exam]) -> dict[str, Any]:
    """Show where PFD sends each task, and what its router is worth.

    ``weights[layer][task][block]`` is the mean weight that a task's prompts give to a block.
    ``uniform`` and ``true_task`` are the scores under those routes in place of PFD's own.
    """
    weights = mean_routes(learner, exams)
    with pfd_tasks.routing(learner.model, force="uniform"):
        uniform = evaluate(learner, exams)[1]
    true_task = evaluate(learner, exams, lambda task: pfd_tasks.routing(learner.model, task))[1]
    return {"weights": weights, "uniform": uniform, "true_task": true_task}


#: Each probe, and the methods that it can measure. PiSSA changes the weights under its adapters.
PROBES: dict[str, tuple[Callable[[Learner, Sequence[Exam]], dict[str, Any]], set[str]]] = {
    "pruning": (pruning, _ADAPTERS - {"pissa"}),
    "spectrum": (spectrum, _ADAPTERS | {"full"}),
    "routing": (routing, {"pfd"}),
    "inference": (sequence_probes.inference, set(METHODS)),
    "without_memory": (sequence_probes.without_memory, {"task_arithmetic"}),
    "gates": (sequence_probes.gates, {"moe_lora"}),
    "optima": (sequence_probes.optima, {"task_arithmetic"}),
}


def check(spec: Spec, kind: Kind) -> None:
    """Refuse, before training, a probe that could not run after it."""
    for name in spec.probes:
        if name not in PROBES:
            raise unknown("probe", name, PROBES)
        if name == "spectrum" and spec.training.head == "prompts":
            raise InputError("The spectrum probe cannot read CLIP's text tower. Leave it out.")
        if name == "inference" and (
            kind != "image_classification" or spec.training.head == "prompts"
        ):
            raise InputError("The inference probe counts an image classifier's work. Leave it out.")
        if spec.method.name not in PROBES[name][1]:
            suited = ", ".join(sorted(PROBES[name][1]))
            raise InputError(f"The {name} probe cannot measure {spec.method.name}, only {suited}.")
