"""What the tour measures of its runs, each on the run's own split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from adapterbook.methods import coto
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.pfd import tasks as pfd_tasks
from adapterbook.methods.targets import block_of
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Spec
from adapterbook.runs.training.bench import Bench, measures
from adapterbook.runs.training.evaluation import evaluate

from .lift.changes import changes
from .pfd.routes import mean_routes

_SPECTRA = 4  # layers, spread through the depth


def _merges(spec: Spec) -> bool:
    method = METHODS[spec.method.name]
    return method.mergeable and not method.baseline


# PiSSA changes the weights under its adapters.
@measures("adapters that merge, but for PiSSA", lambda s: _merges(s) and s.method.name != "pissa")
def pruning(bench: Bench) -> dict[str, Any]:
    """Score the model with some blocks' adapters switched off.

    ``every_other`` has the second, fourth and further even blocks off. ``random[k]`` has the first
    ``k`` blocks of ``order`` off. The order is drawn from the run's seed, so methods are paired.
    """
    members: dict[str, list[str]] = {}
    for name in adapted_modules(bench.model):
        members.setdefault(block_of(name), []).append(name)
    blocks = list(members)
    order = np.random.default_rng(bench.learner.spec.seed).permutation(len(blocks)).tolist()

    def without(indices: Sequence[int]) -> float:
        names = [name for index in indices for name in members[blocks[index]]]
        with coto.switched_off(bench.model, names):
            return bench.score(merge=False)

    return {
        "blocks": blocks,
        "every_other": without(range(1, len(blocks), 2)),
        "order": order,
        "random": [without(order[:count]) for count in range(len(blocks) + 1)],
    }


@measures(
    "adapters that merge and full fine-tuning, without CLIP's text tower",
    lambda spec: (_merges(spec) or spec.method.name == "full") and spec.training.head != "prompts",
)
def spectrum(bench: Bench) -> dict[str, Any]:
    """Describe the change to a few weights, by layer name.

    Each has its ``singular_values``, largest first, and its ``density``: the share of entries that
    changed.
    """

    def spread(names: list[str]) -> list[str]:
        places = np.linspace(0, len(names) - 1, min(_SPECTRA, len(names))).round().astype(int)
        return [names[at] for at in places]

    found = {}
    for name, before, after in changes(bench.learner, spread, ["attention"]):
        before, after = before.cpu(), after.cpu()
        values = torch.linalg.svdvals((after - before).double()).tolist()
        found[name] = {
            "singular_values": [float(f"{value:.4g}") for value in values],
            "density": (after != before).double().mean().item(),
        }
    return found


@measures("PFD", lambda spec: spec.method.name == "pfd")
def routing(bench: Bench) -> dict[str, Any]:
    """Show where PFD sends each task, and what its router is worth.

    ``weights[layer][task][block]`` is the mean weight that a task's prompts give to a block.
    ``uniform`` and ``true_task`` are the scores under those routes in place of PFD's own.
    """
    learner, exams = bench.learner, bench.exams
    weights = mean_routes(learner, exams)
    with pfd_tasks.routing(learner.model, force="uniform"):
        uniform = evaluate(learner, exams)[1]
    true_task = evaluate(learner, exams, lambda task: pfd_tasks.routing(learner.model, task))[1]
    return {"weights": weights, "uniform": uniform, "true_task": true_task}
