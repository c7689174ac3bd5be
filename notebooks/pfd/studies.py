"""The plumbing of the studies ``joined``, ``unseen`` and ``privacy``, which are in notebooks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from sklearn.metrics import roc_auc_score
from torch import Tensor

from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.methods.pfd.tasks import pfd_of
from adapterbook.runs.spec import Method, Spec
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.learner import Learner, Problem


def empty_pfd(spec: Spec, tasks: Sequence[Task]) -> Learner:
    """Return an untrained PFD model for some tasks, on the modules that a LoRA's spec adapts."""
    if any(task.kind != "generation" for task in tasks):
        raise InputError("The joined study takes tasks whose answers are text.")
    options = {name: value for name, value in spec.method.options.items() if "target" in name}
    spec = spec.but(method=Method(name="pfd", options=options))
    return saved.learner_for(spec, Problem.of(tasks))


def reloaded(learner: Learner) -> Learner:
    """Save a model's adapter, and load it into a new model."""
    new = saved.learner_for(learner.spec, learner.problem)
    with TemporaryDirectory() as folder:
        learner.save_weights(Path(folder))
        new.load_weights(Path(folder))
    return new


def on_other_data(run: Trained, data: Mapping[str, Any]) -> tuple[Learner, list[Task]]:
    """Return a run's model and the tasks of other data, whose limits on length it now follows."""
    if {"cue", "beams"} & set(data):
        raise InputError("A model keeps the cue and the beams of its run. Leave them out of data.")
    spec = run.spec.but(data=run.spec.data.but(**data))
    tasks, learner = saved.tasks_of(spec), run.open().learner
    if {learner.kind, *(task.kind for task in tasks)} != {"generation"}:
        raise InputError("Only a model that answers in text can be asked about other tasks.")
    learner.spec = spec
    learner.encoder.data = spec.data
    return learner, tasks


def with_held_out(run: Trained, rows: int) -> tuple[Learner, list[Task]]:
    """Return a run's PFD model, and its tasks with at most ``rows`` validation rows each."""
    if run.spec.method.name != "pfd":
        raise InputError(f"The privacy study reads PFD's means, not {run.spec.method.name}.")
    spec = run.spec.but(split="validation", data=run.spec.data.but(max_validation=rows))
    return run.open().learner, saved.tasks_of(spec)


def stored_means(learner: Learner, task: int) -> Tensor:
    """Return a task's means in all routing layers, side by side."""
    return torch.cat([router.means[task].cpu() for router in pfd_of(learner.model).routers])


def features(learner: Learner, rows: Dataset) -> Tensor:
    """Return each prompt's features in all routing layers, side by side, in no set order."""
    method = pfd_of(learner.model)
    method.collecting = True
    learner.predict(learner.encode(rows), new_tokens=1)
    method.collecting, layers = False, []
    for router in method.routers:
        layers.append(torch.cat(router.pending).cpu())
        router.pending = []
    return torch.cat(layers, dim=1)


def auc(members: Tensor, others: Tensor) -> float:
    """Return the chance that a member has a higher value than another example has."""
    truth = [1] * len(members) + [0] * len(others)
    return float(roc_auc_score(truth, torch.cat([members, others])))
