"""The straight line from the weights after the first task to those after the second."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam, merged
from adapterbook.runs.training.learner import Learner, Problem


@torch.no_grad()
def path(run: Trained, points: int = 11) -> dict[str, Any]:
    """Score both tasks at evenly spaced ``shares`` of the way, under the second task's head.

    Each result has a row for each task. ``loss`` and ``within`` (accuracy) choose among that task's
    own classes; ``among_all`` is the accuracy among those of both.
    """
    tasks = saved.tasks_of(run.spec)[:2]
    # In bf16, the merged weights would round the update away.
    learner = saved.learner_for(run.spec.but(precision="fp32"), Problem.of(tasks))
    layers = [layer.get_base_layer() for layer in adapted_modules(learner.model).values()]
    edges = (0, *learner.problem.classes)
    if len(set(edges)) < 3 or not layers or not learner.method.mergeable:
        raise InputError("The path study needs two tasks of new classes, and adapters that merge.")
    snapshots, ends = run.snapshots(), []
    for task in range(2):
        learner.load_weights(snapshots[(task + 1) * run.spec.training.steps], task)
        with merged(learner.model):
            ends.append([layer.weight.clone() for layer in layers])

    exams = [Exam.of(learner, task, run.spec.split) for task in tasks]
    shares = torch.linspace(0, 1, points).tolist()
    scores = []
    with merged(learner.model):
        for share in shares:
            for layer, first, second in zip(layers, *ends, strict=True):
                layer.weight.copy_(first.lerp(second, share))
            scores.append([_score(learner, exams[k], *edges[k : k + 2]) for k in range(2)])
    loss, within, among_all = torch.tensor(scores).permute(2, 1, 0).tolist()
    return {"shares": shares, "loss": loss, "within": within, "among_all": among_all}


def _score(learner: Learner, exam: Exam, first: int, stop: int) -> list[float]:
    logits, labels = learner.logits(exam.examples), torch.tensor(exam.gold)

    def accuracy(guesses: Tensor) -> float:
        return 100 * (guesses == labels).double().mean().item()

    own = logits[:, first:stop]
    loss = F.cross_entropy(own, labels - first).item()
    return [loss, accuracy(first + own.argmax(dim=1)), accuracy(logits.argmax(dim=1))]
