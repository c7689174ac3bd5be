"""Where PFD sends the prompts of each task, and the options that change it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel

from adapterbook.errors import InputError, unknown
from adapterbook.methods.pfd import layout
from adapterbook.methods.pfd import tasks as pfd_tasks
from adapterbook.runs.training.bench import Bench, Trained
from adapterbook.runs.training.evaluation import Exam
from adapterbook.runs.training.learner import Learner

#: What can change after training. Only layers that have means can be made to route.
_FREE = ("similarity", "top_k", "top_p", "temperature", "layers")


def open_pfd(run: Trained) -> Bench:
    """Load a run's model, or refuse a run of another method."""
    if run.spec.method.name != "pfd":
        raise InputError(f"The routes study reads PFD, not {run.spec.method.name}.")
    return run.open()


@contextmanager
def router_options(model: PeftModel, options: Mapping[str, Any]) -> Iterator[None]:
    """Change some options of a trained model's router, and restore them afterwards."""
    for name in set(options) - set(_FREE):
        raise unknown("option of a variant", name, [*_FREE, "force"])
    config = model.active_peft_config
    trained = {name: getattr(config, name) for name in options}
    pfd = pfd_tasks.pfd_of(model)

    def follow(values: Mapping[str, Any]) -> None:
        vars(config).update(values)
        config.__post_init__()  # which checks them
        for name, source in layout.sources(pfd.model, list(pfd.updates), config).items():
            pfd.updates[name].source = source

    try:
        follow(options)
        yield
    finally:
        follow(trained)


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
