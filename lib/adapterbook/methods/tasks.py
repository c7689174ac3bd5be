"""Move a continual learner from one task to the next."""

from torch import nn

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules, method_of, saved_modules
from adapterbook.methods.options import Count, Index, check


def next_task(model: nn.Module, new_classes: int = 0, *, r: int | None = None) -> None:
    """Close the current task of an SD-LoRA or PFD model, and open the next.

    The first task has as many classes as the base model was loaded with (``num_labels``), so call
    this between tasks, not before the first. The new task has new parameters, so train it with a
    new optimiser or ``Trainer``.

    Args:
        model: An SD-LoRA or PFD model.
        new_classes: How many classes the task adds. They are numbered after the old ones, whose
            rows of the head are frozen. With 0, the head goes on training as it is.
        r: The new task's rank, in place of the config's.
    """
    check("new_classes", new_classes, Index)
    check("r", r, Count | None)
    method = method_of(model)
    if method is None or not method.continual:
        raise InputError("next_task needs a model made with SDLoraConfig or PFDConfig.")
    if any(layer.merged for layer in adapted_modules(model).values()):
        raise InputError("The adapter is merged. Call unmerge_adapter() before next_task.")
    if new_classes:
        method.head.grow(new_classes)
    method.next_task(r)
    method.config.inference_mode = False  # it may have been loaded for inference
    for module in saved_modules(method.model).values():
        module.requires_grad_(True)
