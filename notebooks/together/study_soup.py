"""The mean of several runs' weights, which any method that merges allows."""

import torch
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, saved_modules
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import Exam, evaluate
from adapterbook.runs.training.learner import Problem


@torch.no_grad()
def soup(*runs: Trained) -> dict[str, float]:
    """Merge each run's adapter into its model, average the models, and give their ``score``.

    Heads are averaged too. For LoRA this is the ensemble of :func:`adapterbook.merge`.
    """
    tasks, mean = saved.tasks_of(runs[0].spec), dict[str, Tensor]()
    for run in runs:
        # In bf16, the merged weights would round the update away.
        learner = saved.learner_for(run.spec.but(precision="fp32"), Problem.of(tasks))
        if not learner.method.mergeable or learner.method.baseline or len(tasks) > 1:
            raise InputError("The soup study takes runs of one task, whose adapters merge.")
        learner.load_weights(run.adapter)
        changed = [*adapted_modules(learner.model), *saved_modules(learner.core)]
        learner.model = learner.net = learner.model.merge_and_unload()
        for layer in changed:
            for name, weight in learner.model.get_submodule(layer).named_parameters(layer):
                mean[name] = mean.get(name, 0) + weight.cpu() / len(runs)
    for name, weight in mean.items():
        learner.model.get_parameter(name).copy_(weight)
    return {"score": evaluate(learner, [Exam.of(learner, tasks[0], runs[0].spec.split)])[1]}
