"""The head of a continual adapter: it names its classes, and predicts among them by their means.

Rows that were trained in different tasks were never compared, so they cannot choose between those
tasks' classes. Here the trained rows serve the loss alone. Once the head has grown, it predicts
with rows that :mod:`~.class_means` sets from a sample of each task.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.class_means import Moments
from adapterbook.methods.heads import FAR, GrowingHead
from adapterbook.methods.means_layer import MeansLinear
from adapterbook.methods.sample import Sample
from adapterbook.methods.targets import find_heads, is_loaded

#: Training starts with an example's own logit about this far above the other classes' mean.
_MARGIN = 8.0
_SHARED, _REMOVED = -1, -2


class MeansHead(GrowingHead):
    """Keeps the class means of a method's head in step with that method."""

    layer_type = MeansLinear

    def __init__(self, method: Any, modules: list[nn.Module]) -> None:
        super().__init__(method.model, modules, getattr(method.config, "mask_old_classes", True))
        self.method, self.sample = method, Sample(range(0))
        #: A checksum of the adapter that the means were last taken from.
        self.fitted_to: list[float] | None = None
        #: Whether it has trained on labels that it could not see.
        self.blind = False
        #: Whether the base model's checkpoint brought the first task's rows.
        self.pretrained = any(is_loaded(getattr(self.model, n)) for n in find_heads(self.model))
        if self.output is not None:
            self.output.head = self

    def moments(self, which: str = "") -> Moments | None:
        """Return the statistics of all classes, or with ``"past_"`` those of the earlier tasks."""
        stored = Moments(*(self.output.notes[which + name] for name in Moments._fields))
        return stored if stored.counts.numel() else None

    def keep(self, moments: Moments | None, which: str = "") -> None:
        """Store what :meth:`moments` returns, and set the rows that follow from it."""
        parts = moments or [torch.empty(0)] * 3
        self.output.notes |= {which + n: p for n, p in zip(Moments._fields, parts, strict=True)}
        if not which:
            grown = moments is not None and len(self.output.closed_weight)
            rows = moments.rows() if moments and grown else torch.empty(0)
            self.output.fitted = rows.to(self.output.open_weight)

    @property
    def by_means(self) -> bool:
        """Whether it keeps means. It cannot once it has closed a class without them."""
        wanted = getattr(self.method.config, "head", None) == "means" and self.output is not None
        if not wanted or not self.one_class_each(torch.tensor(0)):
            return False
        whole = self.output.out_features == len(self.names)
        return whole and bool(self.output.fitted.numel() or not len(self.output.closed_weight))

    def new_sample(self) -> Sample:
        """Return an empty sample, which wants the open task's classes if it keeps means."""
        return Sample(range(self.start, self.output.out_features) if self.by_means else range(0))

    def take(self, sample: Sample, smoothing: float = 0.0) -> None:
        """Set the head from a pass over the open task's data, to train with label ``smoothing``."""
        if sample.batches:
            if self.sample.counts.keys() - sample.counts.keys():
                self.refresh()  # the last chance for classes that the new sample lacks
            self.sample, self.fitted_to, sample.complete = sample, None, True
            self.refresh(smoothing)

    def refresh(self, smoothing: float | None = None) -> None:
        """Take the means again, if the adapter has changed since they were taken.

        Given the loss's label ``smoothing``, rows that have not trained yet start from them too.
        """
        if not (self.sample.batches and self.active) or self.output.transparent:
            return
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if (checksum := self._checksum()) != self.fitted_to:
                Context().run(self._fit, smoothing)  # outside any call of PFD's
                self.fitted_to = checksum

    def _fit(self, smoothing: float | None) -> None:
        labels = torch.cat([batch["labels"].flatten() for batch in self.sample.batches])
        inputs, after = self._features()
        before = after
        if (past := self.moments("past_")) is not None:
            if len(self.sample.before) != len(after):
                with self.method.as_closed(self.output.notes["closing"]):
                    self.sample.before = self._features()[1]
            before = self.sample.before
        if not (finite := (before + after).isfinite().all(1)).any():
            return
        labels, before, after = labels[finite], before[finite], after[finite]
        now = Moments.of(after, labels, self.output.out_features)
        if past is not None:
            now = past.moved(before, after).joined(now)
        if (last := self.moments()) is not None:  # a task may go on without some of its classes
            absent = now.counts == 0
            now.counts[absent], now.means[absent] = last.counts[absent], last.means[absent]
        self.keep(now)
        if smoothing is not None and self._untrained():
            self._start_rows(inputs[finite], labels, smoothing)

    def _features(self) -> tuple[Tensor, ...]:
        """Return the output layer's inputs for the sample, and the features of its classes."""
        device, parts = self.method.first.shape.device, []
        with self._reading():
            for batch in self.sample.batches:
                inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
                del inputs["labels"]
                parts.append(self.model(**inputs)[0].float().cpu())
        return torch.cat(parts).tensor_split([self.output.in_features], dim=1)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.output.transparent = True
        try:
            self.model.eval()
            yield
        finally:
            self.output.transparent = False
            for module, training in modes.items():
                module.training = training

    def _checksum(self) -> list[float]:
        held = [tensor for update in self.method.updates.values() for tensor in update.buffers()]
        trained = [p for p in self.model.parameters() if p.requires_grad]
        tensors = (*self.method.parameters(), *held, *trained)
        return [float(tensor.double().square().sum().nan_to_num()) for tensor in tensors]

    def _adapted(self) -> bool:
        """Whether the open task has trained."""
        return any(update.B.any() for update in self.method.updates.values())

    def _untrained(self) -> bool:
        """Whether the open rows are still as they were drawn."""
        notes, closed = self.output.notes, len(self.output.closed_weight)
        if (self.pretrained and not closed) or not self.output.open_weight.requires_grad:
            return False
        return not (self._adapted() or notes["past_counts"][closed:].any())

    def _start_rows(self, features: Tensor, labels: Tensor, smoothing: float) -> None:
        """Start the loss from rows that are about right, so that it has no cause to move far."""
        rows = Moments.of(features, labels, self.output.out_features).rows(shrinkage=1.0)
        classes, wanted = len(self.sample.classes), _MARGIN
        if smoothing:  # a smoothed loss is least at this margin
            gap = math.log(1 + classes * (1 - smoothing) / smoothing)
            wanted = min(wanted, gap * (classes - 1) / classes)
        if (margin := (features * rows[labels]).sum(1).mean()) > 0:
            self.output.open_weight.copy_(rows[len(self.output.closed_weight) :] * wanted / margin)
            if self.output.open_bias is not None:
                self.output.open_bias.zero_()

    def next_task(self, classes: int, close: Callable[[], Tensor | None]) -> None:
        """Take the open task's means, ``close`` it, and make room for new classes."""
        if self.output is None:
            self.grow(classes) if classes else close()  # without a head, growing is refused
            return
        self.refresh()
        if classes and self.blind:
            self._check_fitted()
        now, owners = self.moments() if self.by_means else None, self.owners()
        if classes:
            self.grow(classes)
        else:  # the new task shares the open classes
            owners[len(self.output.closed_weight) :] = _SHARED
        task = len(self.method.first.ranks)
        self.output.notes["owners"] = F.pad(owners, (0, classes), value=task)
        closing = close()
        self.output.notes["closing"] = torch.empty(0) if closing is None or not now else closing
        self.restart(now and now.padded(0, classes))

    def owners(self) -> Tensor:
        """Return the task that added each class, or a negative number if no one task has it."""
        stored, classes = self.output.notes["owners"], self.output.out_features
        unknown = torch.full((classes,), 0 if len(self.method.first.ranks) == 1 else _SHARED)
        return stored if len(stored) == classes else unknown

    def remove_classes(self, task: int) -> None:
        """Drop a task's classes. Those before a class that stays keep their rows, and never win."""
        self.refresh()
        owners, moments = self.owners(), self.moments()
        gone = (owners == task) | (owners == _REMOVED)
        owners = torch.where(gone, _REMOVED, owners - (owners > task).long())
        if gone.any() and not gone.all():
            end, (weight, bias) = int((~gone).nonzero()[-1]) + 1, self.output.trained()
            weight[gone] = weight[~gone].mean(0)
            if bias is not None:
                bias[gone] = bias[~gone].mean() - FAR
            owners, closed = owners[:end], len(self.output.closed_weight)
            if closed >= end:  # the task before it is the open one again
                closed = end - int(owners.unique_consecutive(return_counts=True)[1][-1])
            self.output.set_rows(weight[:end], bias if bias is None else bias[:end], closed)
            moments = moments and moments.only(~gone[:end])
        self.output.notes["owners"] = owners
        self.restart(moments)

    def finish(self) -> None:
        """Take the means of a task that has trained, and let its examples go."""
        self.refresh()
        self.sample = Sample(range(0))

    def restart(self, moments: Moments | None) -> None:
        """Take these as the statistics of all tasks so far, and forget the sample."""
        self.keep(moments, "past_")
        self.keep(moments)
        self.sample, self.fitted_to, self.blind = Sample(range(0)), None, False

    def _check_fitted(self) -> None:
        seen = self.output.notes["counts"][len(self.output.closed_weight) :].any()
        if self.by_means and not seen and self._adapted():
            raise InputError(
                "This task trained without its labels reaching the model, so its classes have no "
                "means. Call adapterbook.fit_means(model, batches) with its labelled batches, or "
                "give Trainer callbacks=[adapterbook.Callback()]."
            )

    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if not (self.active and self.by_means) or self.output.transparent:
            return super()._with_loss(forward, inputs)
        if not (self.model.training and torch.is_grad_enabled()):
            if self.output.fitted.numel() and not getattr(self.method, "collecting", False):
                if self.model.training:  # or else going into eval mode has done it
                    self.refresh()
                self._check_fitted()
            return super()._with_loss(forward, inputs)
        if not self.sample.batches:
            self.sample = self.new_sample()
        self.sample.offer(inputs)
        self.blind = inputs.get("labels") is None
        return super()._with_loss(forward, inputs)
