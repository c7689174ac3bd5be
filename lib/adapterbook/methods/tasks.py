"""Move a continual learner from one task to the next."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

from torch import nn

from adapterbook.errors import InputError
from adapterbook.methods.base import Method
from adapterbook.methods.bridge import adapted_modules, method_of, saved_modules
from adapterbook.methods.options import Count, Index, check

Batches = Iterable[Mapping[str, Any]]


def next_task(
    model: nn.Module,
    new_classes: int = 0,
    *,
    labels: Sequence[str] | None = None,
    r: int | None = None,
) -> None:
    """Close the current task of an SD-LoRA or PFD model, and open the next.

    The first task has as many classes as the base model was loaded with (``num_labels``), so call
    this between tasks, not before the first. The new task has new parameters, so train it with a
    new optimiser or ``Trainer``.

    Args:
        model: An SD-LoRA or PFD model.
        new_classes: How many classes the task adds. They are numbered after the old ones, whose
            rows of the head are frozen. With 0, the head goes on training as it is.
        labels: The names of the new classes, in place of their number. They are saved with the
            adapter, and shown in ``model.config.id2label``.
        r: The new task's rank, in place of the config's.
    """
    check("new_classes", new_classes, Index)
    check("r", r, Count | None)
    method = _continual(model, "next_task")
    if any(layer.merged for layer in adapted_modules(model).values()):
        raise InputError("The adapter is merged. Call unmerge_adapter() before next_task.")
    head = method.head
    names = _checked(labels, new_classes, head)
    head.next_task(len(names) or new_classes, partial(method.next_task, r))
    head.name_classes(dict(enumerate(names, start=len(head.names) - len(names))))
    method.config.inference_mode = False  # it may have been loaded for inference
    for module in saved_modules(method.model).values():
        module.requires_grad_(True)


def fit_means(model: nn.Module, batches: Iterable[Mapping[str, Any]], task: int = -1) -> None:
    """Take a task's means anew, from one pass over its data in eval mode.

    For PFD these are the means that route: those kept during training mix all its stages, and these
    describe the model as it is now. Labelled batches of the open task also set the class means of
    an SD-LoRA or PFD head, as :class:`Callback` does before training. So do those of a plain LoRA
    whose head :func:`combine` has appended.

    Args:
        model: An SD-LoRA or PFD model.
        batches: The model's inputs, as for training. With several ranks, each gives its share.
        task: A PFD task's place in the sequence; by default the last.
    """
    refit(_continual(model, "fit_means"), model, batches, task)


@singledispatch
def refit(method: Method, model: nn.Module, batches: Batches, task: int) -> None:
    """Set the head from the open task's data. A method with means of its own registers its way."""
    if task != -1:
        raise InputError(f"{method.title} takes means for its open task alone. Leave task out.")
    sample = method.head.new_sample()
    sample.fill(batches)
    if not sample.batches:
        raise InputError("fit_means found no labels of the open task's classes to take means of.")
    method.head.take(sample)


def _continual(model: nn.Module, caller: str) -> Method:
    method = method_of(model)
    if method is None or not method.continual:
        raise InputError(f"{caller} needs a model made with SDLoraConfig or PFDConfig.")
    return method


def _checked(labels: Any, new_classes: int, head: Any) -> list[str]:
    """Return the names of new classes, from a list, an array or any other ordered collection."""
    if labels is None:
        return []
    ordered = hasattr(labels, "__iter__") and not isinstance(labels, str | set | frozenset)
    names = list(labels) if ordered else [None]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"labels must be a list of the new classes' names, not {labels!r}.")
    if new_classes not in (0, len(names)):
        raise InputError(f"labels has {len(names)} names for {new_classes} new classes.")
    head.note_names()
    taken = set(head.names.values())
    for name in names:
        if name in taken:
            raise InputError(f"Two classes would be named {name!r}. Give only the new classes.")
        taken.add(name)
    return [str(name) for name in names]
