"""Whether a task's stored means show which examples it was trained on."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from sklearn.metrics import roc_auc_score
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.methods.base import generator
from adapterbook.methods.bridge import method_of
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.learner import Learner

_DRAWS = 20


def privacy(run: Trained, sizes: Sequence[int], rows: int = 100) -> dict[str, Any]:
    """Guess that an example is a member if its features, in all layers, lie near the means.

    Each task has the AUC of that guess, between its training rows and up to ``rows`` held-out rows
    of the same source. ``stored`` is against the model's own means. ``by_size`` is against the
    plain mean of that many training rows, averaged over draws. ``informed`` is for an attacker who
    also knows the mean of other held-out rows, and asks which way the stored one leans from it.
    """
    if run.spec.method.name != "pfd":
        raise InputError(f"The privacy study reads PFD's means, not {run.spec.method.name}.")
    learner = run.open().learner
    data = run.spec.data.but(max_validation=2 * rows)
    stream = generator(run.spec.seed, "members")
    found: dict[str, Any] = {"stored": [], "informed": [], "by_size": []}
    for at, task in enumerate(saved.tasks_of(run.spec.but(split="validation", data=data))):
        members, held = (_features(learner, split) for split in (task.train, task.validation))
        others, known = held[torch.randperm(len(held), generator=stream)].tensor_split(2)
        stored = torch.cat([router.means[at].cpu() for router in method_of(learner.model).routers])
        found["stored"].append(_by_distance(members, others, stored))
        centre = known.mean(dim=0)
        leaning = [(each - centre) @ (stored - centre) for each in (members, others)]
        found["informed"].append(_auc(*leaning))
        found["by_size"].append([])
        for size in sizes:
            drawn = (torch.randperm(len(members), generator=stream)[:size] for _ in range(_DRAWS))
            each = [_by_distance(members[few], others, members[few].mean(dim=0)) for few in drawn]
            found["by_size"][-1].append(sum(each) / _DRAWS)
    return found


def _features(learner: Learner, rows: Dataset) -> Tensor:
    """Return each prompt's features in all routing layers, side by side, in no set order."""
    method = method_of(learner.model)
    method.collecting = True
    learner.predict(learner.encode(rows), new_tokens=1)
    method.collecting, features = False, []
    for router in method.routers:
        features.append(torch.cat(router.pending).cpu())
        router.pending = []
    return torch.cat(features, dim=1)


def _by_distance(members: Tensor, others: Tensor, mean: Tensor) -> float:
    return _auc(*(-(each - mean).norm(dim=1) for each in (members, others)))


def _auc(members: Tensor, others: Tensor) -> float:
    truth = [1] * len(members) + [0] * len(others)
    return float(roc_auc_score(truth, torch.cat([members, others])))
