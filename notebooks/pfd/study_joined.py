"""Plain LoRAs that were trained apart, joined into one PFD model that picks among them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import adapterbook as ab
from adapterbook.data.cutting import sample
from adapterbook.errors import InputError
from adapterbook.runs.spec import Method
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam, evaluate
from adapterbook.runs.training.learner import Problem


def joined(*runs: Trained, prompts: int | None = None) -> dict[str, Any]:
    """Join some runs' adapters, with means from at most ``prompts`` training prompts of each.

    The model is saved and loaded again. ``scores`` has each task's score then, and ``without_last``
    has them once the last task is removed.
    """
    spec, tasks = runs[0].spec, [saved.tasks_of(run.spec)[-1] for run in runs]
    if any(task.kind != "generation" for task in tasks):
        raise InputError("The joined study takes tasks whose answers are text.")
    options = {name: value for name, value in spec.method.options.items() if "target" in name}
    spec = spec.but(method=Method(name="pfd", options=options))
    builder, learner = (saved.learner_for(spec, Problem.of(tasks)) for _ in range(2))
    ab.combine(builder.model, *(run.adapter for run in runs))
    for at, task in enumerate(tasks):
        few = sample(task, None, prompts, None, spec.seed).train
        ab.fit_means(builder.model, builder.inputs(builder.encode(few)), task=at)
    with TemporaryDirectory() as folder:
        builder.save_weights(Path(folder))
        learner.load_weights(Path(folder))
    exams = [Exam.of(learner, task, spec.split) for task in tasks]
    scores = evaluate(learner, exams)[0]
    ab.remove_task(learner.model, -1)
    return {"scores": scores, "without_last": evaluate(learner, exams)[0]}
