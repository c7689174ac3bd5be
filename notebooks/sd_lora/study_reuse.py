"""How much of SD-LoRA's new direction the old ones could have supplied."""

from typing import Any

from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.runs.training.bench import Trained


def reuse(run: Trained) -> dict[str, Any]:
    """Fit the open term by the closed directions, at each snapshot after the first task.

    For each of ``steps``, ``size`` is the term's norm over all layers, and ``residual`` is the
    share of that norm which the best fit leaves.
    """
    if run.spec.method.name != "sd_lora":
        raise InputError(f"The reuse study reads SD-LoRA's directions, not {run.spec.method.name}.")
    learner = run.open().learner
    method = method_of(learner.model)
    found: dict[str, list[float]] = {"steps": [], "residual": [], "size": []}
    for step, folder in run.snapshots().items():
        if step > run.spec.training.steps:
            learner.load_weights(folder)
            squares = (
                method.holder(update).alpha[-1].item() ** 2 * update.gram()[-1, -1].item()
                for update in method.updates.values()
            )
            found["steps"].append(step)
            found["size"].append(sum(squares) ** 0.5)
            found["residual"].append(method.fit()[1])
    return found
