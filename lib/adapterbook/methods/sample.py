"""A sample of a task's examples, from which a head is set. It is never saved."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from adapterbook.methods.class_means import Moments

PER_CLASS = 128
_BYTES = 2**30


class Sample:
    """The first examples of each class that it is offered, as far as its room goes.

    Args:
        classes: The classes that it wants.
    """

    def __init__(self, classes: range = range(0)) -> None:
        self.classes, self.batches = classes, list[dict[str, Any]]()
        self.counts: Counter[int] = Counter()
        self.room = PER_CLASS
        #: The classes whose data it has been through, and of which it takes no more.
        self.sealed: set[int] = set()
        #: Whether it has been offered labels of any kind.
        self.labelled = False
        #: The head's statistics when the sample was begun, and the examples' features then.
        self.earlier: Moments | None = None
        self.at_first = torch.empty(0)
        #: Their features at the end of the task before.
        self.at_closing = torch.empty(0)

    def offer(self, batch: Mapping[str, Any]) -> None:
        """Keep those rows of a model's inputs whose classes have room."""
        if (labels := batch.get("labels")) is None:
            return
        self.labelled = True
        if not self.classes or labels.is_floating_point() or labels.numel() != len(labels):
            return
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        by_row = {name for name, tensor in tensors.items() if tensor.shape[:1] == labels.shape[:1]}
        size = sum(batch[name].nbytes for name in by_row) // len(labels)
        self.room = max(1, min(self.room, _BYTES // (size * len(self.classes))))
        rows = []
        for row, label in enumerate(labels.flatten().tolist()):
            if (
                label in self.classes
                and label not in self.sealed
                and self.counts[label] < self.room
            ):
                self.counts[label] += 1
                rows.append(row)
        if rows:
            rest = {k: v for k, v in batch.items() if k not in (*by_row, "num_items_in_batch")}
            self.batches.append(rest | {name: batch[name].detach()[rows].cpu() for name in by_row})

    def fill(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Go through a task's data, until every class is full."""
        with torch.random.fork_rng([]):  # so that training draws what it would have drawn
            for batch in batches if self.classes else ():
                self.offer(batch)
                if all(self.counts[label] >= self.room for label in self.classes):
                    break

    def labels(self) -> Tensor:
        """Return its examples' classes."""
        return torch.cat([batch["labels"].flatten() for batch in self.batches])

    def __deepcopy__(self, _: Any) -> Self:
        twin = type(self)()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a pickled model holds nobody's examples
