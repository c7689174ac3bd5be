"""What a model scores on the test questions that it was trained on."""

from typing import Any

import numpy as np

from adapterbook.data import cutting, loading, scoring, sources
from adapterbook.data.task import cells
from adapterbook.errors import InputError
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import fastest


def leak(run: Trained) -> dict[str, Any]:
    """Mark the questions that a suite's test leaves out, and that this run's training rows hold.

    ``seen`` has their marks by set. ``shares`` has the part of each set, out of 100, that the whole
    training set holds.
    """
    data = run.spec.data
    if data.name not in sources.SUITES:
        raise InputError(
            f"The leak study needs one of {', '.join(sources.SUITES)}, not {data.name}."
        )
    source, asked = loading.questions(data.name)
    groups, leaked = np.array(list(cells(asked, "group"))), cutting.leaked(asked, source)
    shares = {str(name): 100 * float(leaked[groups == name].mean()) for name in np.unique(groups)}

    (task,) = saved.tasks_of(run.spec.but(split="validation"))
    seen = cutting.take(asked, np.flatnonzero(cutting.leaked(asked, task.train)))
    if not len(seen):
        return {"shares": shares, "seen": {}}
    seen = cutting.of_each_set(seen, data.max_eval, data.split_seed)
    learner = run.open().learner
    with fastest(learner):
        answers = learner.predict(learner.encode(seen))
    return {"shares": shares, "seen": scoring.by_set(task.metric, answers, scoring.gold(seen))}
