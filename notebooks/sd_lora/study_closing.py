"""What SD-LoRA's normalisation does to a direction when its task ends."""

from typing import Any

import torch

from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.runs.training.bench import Trained


def closing(run: Trained) -> dict[str, Any]:
    r"""Give each closed direction's ``gain``: :math:`1 / \nu`, at its median over the layers."""
    if run.spec.method.name != "sd_lora":
        raise InputError(f"The closing study reads SD-LoRA, not {run.spec.method.name}.")
    updates = method_of(run.open().learner.model).updates.values()
    gains = torch.stack([1 / update.norms.cpu() for update in updates])
    return {"gain": [column.median().item() for column in gains.T]}
