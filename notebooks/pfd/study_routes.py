"""A trained PFD model under other ways to route."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.methods.pfd.tasks import routing
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import evaluate

from .routes import mean_routes

_FREE = ("similarity", "top_k", "top_p", "temperature")


def routes(
    run: Trained,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    watch: bool = False,
) -> dict[str, Any]:
    """Give the ``scores`` of some variants, by label, with the blocks and means as they are.

    A variant changes the config's ``similarity``, ``top_k``, ``top_p`` or ``temperature``, or has
    ``force``: ``uniform``, ``random`` or ``true_task``. With ``watch``,
    ``weights[layer][task][block]`` is the mean weight that a task's prompts give to a block.
    """
    if run.spec.method.name != "pfd":
        raise InputError(f"The routes study reads PFD, not {run.spec.method.name}.")
    bench = run.open()
    found: dict[str, Any] = {"weights": mean_routes(bench.learner, bench.exams)} if watch else {}
    config = bench.model.active_peft_config
    trained, found["scores"] = {name: getattr(config, name) for name in _FREE}, {}
    for label, variant in (variants or {}).items():
        changes = dict(variant)
        force = changes.pop("force", None)
        for name in set(changes) - set(_FREE):
            raise unknown("option of a variant", name, [*_FREE, "force"])
        vars(config).update(trained | changes)
        config.__post_init__()  # which checks the values
        if force == "true_task":
            score = evaluate(bench.learner, bench.exams, partial(routing, bench.model))[1]
        else:
            with routing(bench.model, force):
                score = evaluate(bench.learner, bench.exams)[1]
        found["scores"][label] = score
    return found
