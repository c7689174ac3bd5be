"""A trained model on tasks that it has never met."""

from typing import Any

from adapterbook.data import scoring
from adapterbook.errors import InputError
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam, evaluate, fastest


def unseen(run: Trained, data: dict[str, Any]) -> dict[str, Any]:
    """Give the ``scores`` and ``floors`` on the tasks of other ``data``: changes to the run's."""
    if {"cue", "beams"} & set(data):
        raise InputError("A model keeps the cue and the beams of its run. Leave them out of data.")
    spec = run.spec.but(data=run.spec.data.but(**data))
    tasks, learner = saved.tasks_of(spec), run.open().learner
    if {learner.kind, *(task.kind for task in tasks)} != {"generation"}:
        raise InputError("Only a model that answers in text can be asked about other tasks.")
    learner.spec = spec
    learner.encoder.data = spec.data
    exams = [Exam.of(learner, task, spec.split) for task in tasks]
    with fastest(learner):
        scores = evaluate(learner, exams)[0]
    return {"scores": scores, "floors": [scoring.floor(exam.metric, exam.gold) for exam in exams]}
