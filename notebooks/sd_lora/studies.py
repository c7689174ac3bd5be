"""Opens and checks the runs that the studies in this folder's notebooks measure."""

from dataclasses import replace
from typing import Any

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, method_of
from adapterbook.runs.training import kept, saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam
from adapterbook.runs.training.learner import Learner, Problem


def open_sd_lora(run: Trained) -> tuple[Learner, Any]:
    """Return a run's learner with its final weights, and the method that holds its directions."""
    if run.spec.method.name != "sd_lora":
        raise InputError(f"This study reads SD-LoRA's directions, not {run.spec.method.name}.")
    learner = run.open().learner
    return learner, method_of(learner.model)


def open_two_tasks(run: Trained) -> tuple[Learner, list[Any], list[Exam]]:
    """Return an untrained learner for a run's first two tasks, its adapted layers and exams."""
    tasks = saved.tasks_of(run.spec)[:2]
    # In bf16, the merged weights would round the update away.
    learner = saved.learner_for(run.spec.but(precision="fp32"), Problem.of(tasks))
    layers = [layer.get_base_layer() for layer in adapted_modules(learner.model).values()]
    if len({0, *learner.problem.classes}) < 3 or not layers or not learner.method.mergeable:
        raise InputError("The path study needs two tasks of new classes, and adapters that merge.")
    exams = [Exam.of(learner, task, run.spec.split) for task in tasks]
    with kept.in_run():  # a path leaves the blocks under the adapters as they are
        return learner, layers, [replace(e, examples=learner.lowered(e.examples)) for e in exams]
