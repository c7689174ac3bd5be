"""Where PFD sends the prompts of each task."""

from collections.abc import Sequence

import torch

from adapterbook.methods.pfd import tasks as pfd_tasks
from adapterbook.runs.training.evaluation import Exam
from adapterbook.runs.training.learner import Learner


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
