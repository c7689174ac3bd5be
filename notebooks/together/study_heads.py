"""Heads that are solved for, in place of a sequence's trained one.

Each needs only sums over the training features, which can be kept as the tasks go by. So a task's
images are read by the model as it stood when that task ended, and never again.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.evaluation import fastest
from adapterbook.runs.training.learner import Learner, Problem


@torch.no_grad()
def heads(
    run: Trained,
    ridges: Sequence[float] = (1.0,),
    hidden: int = 4000,
    split: Literal["validation", "test"] = "validation",
) -> dict[str, Any]:
    """Give the last accuracy, by the features that are read and then by the head.

    Features come from the ``latest`` model, from the ``first`` task's, or from ``both`` side by
    side. The heads are class ``means``, ``ridge`` regression, and that on a ``wide`` random layer
    of ``hidden`` units, as in RanPAC. The last two have a score for each of ``ridges``.
    """
    tasks = saved.tasks_of(run.spec.but(split=split))
    learner = saved.learner_for(run.spec, Problem.of(tasks))
    if len(tasks) < 2 or not learner.problem.labels or learner.frozen or learner.method.baseline:
        raise InputError("The heads study takes a model that was adapted to classes in turn.")
    train = [learner.encode(task.train) for task in tasks]
    tested = [learner.encode(getattr(task, split)) for task in tasks]
    snapshots, latest = run.snapshots(), []
    for task, examples in enumerate(train):
        learner.load_weights(snapshots[(task + 1) * run.spec.training.steps], task)
        if not task:
            first = _features(learner, train), _features(learner, tested)
        latest.append(_features(learner, [examples]))
    last = torch.cat(latest), _features(learner, tested)
    both = [torch.cat(pair, dim=1) for pair in zip(last, first, strict=True)]
    labels, gold = (
        torch.tensor([row["label"] for examples in part for row in examples.rows])
        for part in (train, tested)
    )
    targets = F.one_hot(labels).double()

    def accuracy(scores: Tensor) -> Any:
        return (100 * (scores.argmax(dim=-1) == gold).double().mean(dim=-1)).tolist()

    found = {}
    for name, (seen, new) in (("latest", last), ("first", first), ("both", both)):
        stream = torch.Generator().manual_seed(run.spec.seed)
        random = torch.randn(seen.shape[1], hidden, generator=stream).double()
        wide, new_wide = (seen @ random).relu(), (new @ random).relu()
        found[name] = {
            "means": accuracy(new @ F.normalize(targets.T @ seen).T),
            "ridge": accuracy(new @ regress(seen, targets, ridges)),
            "wide": accuracy(new_wide @ regress(wide, targets, ridges)),
        }
    return found


def regress(features: Tensor, targets: Tensor, ridges: Sequence[float]) -> Tensor:
    """Return ridge regression's weights, for penalties in units of a row's mean squared norm."""
    left, values, right = torch.linalg.svd(features, full_matrices=False)
    penalties = features.new_tensor(ridges)[:, None] * features.square().sum(dim=1).mean()
    return right.T @ ((values / (values**2 + penalties))[..., None] * (left.T @ targets))


def _features(learner: Learner, parts: Sequence[Examples]) -> Tensor:
    with fastest(learner):
        return torch.cat([learner.head_inputs(examples)[0] for examples in parts]).double()
