"""The loss on training rows and on unseen ones, as training goes."""

from typing import Any

from adapterbook.data.cutting import sample
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import fastest


def losses(run: Trained, rows: int | None = None) -> dict[str, Any]:
    """Give the loss at each snapshot's ``steps``, on ``train`` and on the run's own split.

    The latter is ``unseen``. Neither has dropout or augmentation, and each takes at most ``rows``.
    """
    learner, task = run.open().learner, saved.tasks_of(run.spec)[-1]
    task = sample(task, None, rows, rows, run.spec.data.split_seed)
    splits = {"train": task.train, "unseen": getattr(task, run.spec.split)}
    examples = {name: learner.encode(split) for name, split in splits.items()}
    found: dict[str, list[float]] = {"steps": [], "train": [], "unseen": []}
    for step, folder in run.snapshots().items():
        learner.load_weights(folder)
        found["steps"].append(step)
        with fastest(learner):
            for name, each in examples.items():
                found[name].append(learner.mean_loss(each))
    return found
