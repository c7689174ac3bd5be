"""The classes of a PFD model's tasks, as those tasks are joined and removed."""

from typing import Any

import torch
from torch import Tensor

from adapterbook.methods.class_means import Moments
from adapterbook.methods.heads import FAR
from adapterbook.methods.means_head import REMOVED, SHARED, MeansHead
from adapterbook.methods.means_layer import read_names
from adapterbook.methods.sample import Sample


def settle(head: MeansHead, moments: Moments | None, predicted: bool = False) -> None:
    """Keep these statistics, and predict by them if it did before or every task now has some."""
    head.restart(moments)
    owners = head.owners()
    tasks = set(owners.tolist()) - {REMOVED}
    if moments and not predicted and not all(moments.counts[owners == t].any() for t in tasks):
        head.output.fitted = head.output.fitted.new_empty(0)


def append(head: MeansHead, state: dict[str, Tensor], tasks: range, replace: bool) -> None:
    """Add another head's classes, with their names, their means and their tasks."""
    start, classes = 0 if replace else head.output.out_features, len(state["weight"])
    own, owners = None if replace else head.output.moments(), head.output.notes["owners"][:start]
    theirs = state.get("owners", torch.empty(0))
    if len(theirs) != classes:
        theirs = torch.full((classes,), 0 if len(tasks) == 1 else SHARED)
    moments = own and own.padded(0, classes)
    if len(state.get("counts", ())) and head.wants_means:
        added = Moments(*(state[name].cpu() for name in Moments._fields)).padded(start, 0)
        moments = moments.joined(added) if moments else added
    head.output.append(state["weight"], state.get("bias"), replace=replace)
    head.output.notes["owners"] = torch.cat([owners, theirs.where(theirs < 0, theirs + tasks[0])])
    settle(head, moments)
    taken = {head.names.get(label) for label in range(start)}
    names = {start + i: name for i, name in read_names(state.get("names", torch.empty(0))).items()}
    head.name_classes({i: f"{name}_{i}" if name in taken else name for i, name in names.items()})


def without_means(head: MeansHead, task: int) -> list[int]:
    """Return a task's classes, if it was appended with no means for them."""
    if not head.wants_means or head.by_means:
        return []
    own, moments = head.owners() == task, head.output.moments()
    return [] if moments and moments.counts[own].any() else own.nonzero().flatten().tolist()


@torch.no_grad()
def add_means(head: MeansHead, classes: list[int], sample: Sample) -> None:
    """Give such classes their means. The labels may be numbered as in their own adapter."""
    if not sample.batches:
        return
    labels, features = sample.labels(), head.features(sample)[1]
    labels = labels + classes[0] if labels.min() < classes[0] else labels
    kept = torch.isin(labels, torch.tensor(classes)) & features.isfinite().all(1)
    added, own = Moments.of(features[kept], labels[kept], len(head.names)), head.output.moments()
    settle(head, own.joined(added) if own else added)


def remove(head: MeansHead, task: int) -> None:
    """Drop a task's classes. Those before a class that stays keep their rows, and never win."""
    head.refresh()
    output: Any = head.output
    owners, moments, predicted = head.owners(), output.moments(), bool(output.fitted.numel())
    gone = (owners == task) | (owners == REMOVED)
    owners = torch.where(gone, REMOVED, owners - (owners > task).long())
    if gone.any() and not gone.all():
        end, (weight, bias) = int((~gone).nonzero()[-1]) + 1, output.trained()
        weight[gone] = weight[~gone].mean(0)
        if bias is not None:
            bias[gone] = bias[~gone].mean() - FAR
        owners, closed = owners[:end], len(output.closed_weight)
        if closed >= end:  # the task before it is the open one again
            closed = end - int(owners.unique_consecutive(return_counts=True)[1][-1])
        output.set_rows(weight[:end], bias if bias is None else bias[:end], closed)
        head.name_classes({i: f"LABEL_{i}" for i in gone.nonzero().flatten().tolist()})
        moments = moments and moments.only(~gone[:end])
    output.notes["owners"] = owners
    settle(head, moments, predicted)
