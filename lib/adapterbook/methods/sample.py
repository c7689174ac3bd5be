"""A sample of the open task's examples, from which a head is set. It is never saved."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

PER_CLASS = 128
_BYTES = 2**30


class Sample:
    """The first examples of each class that it is offered, as far as its room goes.

    Args:
        classes: The classes that it wants.
    """

    def __init__(self, classes: range) -> None:
        self.classes, self.batches = classes, list[dict[str, Any]]()
        self.counts: Counter[int] = Counter()
        self.room = PER_CLASS
        #: Whether it has been through the task's data, and so takes no more.
        self.complete = False
        #: The examples' features at the end of the task before, once they have been computed.
        self.before = torch.empty(0)

    def offer(self, batch: Mapping[str, Any]) -> None:
        """Keep those rows of a model's inputs whose classes have room."""
        labels = batch.get("labels")
        if self.complete or not self.classes or labels is None or labels.is_floating_point():
            return
        if labels.numel() != len(labels):
            return
        by_row = {
            k for k, v in batch.items() if isinstance(v, Tensor) and v.shape[:1] == labels.shape[:1]
        }
        size = sum(batch[name].nbytes for name in by_row) // len(labels)
        self.room = max(1, min(self.room, _BYTES // (size * len(self.classes))))
        rows = []
        for row, label in enumerate(labels.flatten().tolist()):
            if label in self.classes and self.counts[label] < self.room:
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
