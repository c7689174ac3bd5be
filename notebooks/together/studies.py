"""Opens and checks the runs that the studies in this folder's notebooks measure."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, saved_modules
from adapterbook.runs.training import kept, saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.evaluation import fastest
from adapterbook.runs.training.learner import Learner, Problem


def open_sequence(run: Trained, split: str) -> tuple[Learner, list[Examples], list[Examples]]:
    """Return an untrained learner, and each task's examples for training and of ``split``."""
    tasks = saved.tasks_of(run.spec.but(split=split))
    learner = saved.learner_for(run.spec, Problem.of(tasks))
    if len(tasks) < 2 or not learner.problem.labels or learner.frozen or learner.method.baseline:
        raise InputError("The heads study takes a model that was adapted to classes in turn.")
    train = [learner.encode(task.train) for task in tasks]
    tested = [learner.encode(getattr(task, split)) for task in tasks]
    with kept.in_run():  # no snapshot changes the blocks under the adapters
        return learner, [*map(learner.lowered, train)], [*map(learner.lowered, tested)]


@torch.no_grad()
def features(learner: Learner, parts: Sequence[Examples]) -> Tensor:
    """Return what the head reads, with a row for each example of some tasks."""
    with fastest(learner):
        return torch.cat([learner.head_inputs(examples)[0] for examples in parts]).double()


def labels(parts: Sequence[Examples]) -> Tensor:
    """Return the class of each example of some tasks."""
    return torch.tensor([row["label"] for examples in parts for row in examples.rows])


@torch.no_grad()
def open_merged(run: Trained, tasks: Sequence[Task]) -> tuple[Learner, dict[str, Tensor]]:
    """Merge a run's adapter into its model. Return the learner, and the weights that it changed."""
    # In bf16, the merged weights would round the update away.
    learner = saved.learner_for(run.spec.but(precision="fp32"), Problem.of(tasks))
    if not learner.method.mergeable or learner.method.baseline or len(tasks) > 1:
        raise InputError("The soup study takes runs of one task, whose adapters merge.")
    learner.load_weights(run.adapter)
    changed = [*adapted_modules(learner.model), *saved_modules(learner.core)]
    learner.model = learner.net = learner.model.merge_and_unload()
    weights = {
        name: weight.detach()
        for layer in changed
        for name, weight in learner.model.get_submodule(layer).named_parameters(layer)
    }
    return learner, weights
