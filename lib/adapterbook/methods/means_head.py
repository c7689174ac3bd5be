"""The head of a continual adapter: it names its classes, and predicts among them by their means.

Rows that were trained in different tasks were never compared, so they cannot choose between those
tasks' classes. Here the trained rows serve the loss alone. Once the head has grown, it predicts
with rows that :mod:`~.class_means` sets from a sample of each task.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.class_means import Moments
from adapterbook.methods.heads import FAR, GrowingHead, GrowingLinear
from adapterbook.methods.sample import Sample

#: Training starts with an example's own logit about this far above the other classes' mean.
_MARGIN = 8.0
_SHARED, _REMOVED = -1, -2
#: Tensors that are saved with the head, but stay on the CPU and out of DDP's broadcasts.
_NOTES = (*Moments._fields, *(f"past_{n}" for n in Moments._fields), "closing", "owners", "names")


class MeansLinear(GrowingLinear):
    """A growing layer that, outside training, uses its ``fitted`` rows if it has any."""

    resizable = (*GrowingLinear.resizable, "fitted")
    since_format_2 = ("fitted", *_NOTES)
    fitted: Tensor
    notes: dict[str, Tensor]
    head: "MeansHead"
    #: While set, the layer hands on its input, so that the model's logits are its features.
    transparent = False

    @classmethod
    def adopt(cls, linear: Any, on_resize: Callable[[], None]) -> Self:
        linear.register_buffer("fitted", linear.weight.new_empty(0))
        linear.notes = {name: torch.empty(0) for name in _NOTES}
        return super().adopt(linear, on_resize)

    def release(self) -> None:
        super().release()
        del self.notes, self.head

    @property
    def weight(self) -> Tensor:
        return self.fitted if self.fitted.numel() else self.trained()[0]

    @property
    def bias(self) -> Tensor | None:
        if self.open_bias is None or not self.fitted.numel():
            return self.trained()[1]
        return -FAR * (self.notes["counts"] == 0).to(self.fitted)

    def forward(self, x: Tensor) -> Tensor:
        if self.transparent:
            return x
        if self.training and torch.is_grad_enabled():
            return super().forward(x)
        return F.linear(x, self.weight, self.bias)

    def train(self, mode: bool = True) -> Self:
        if not mode and self.fitted.numel():
            self.head.refresh()
        return super().train(mode)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.head.refresh()
        self.head.note_names()
        own = {i: n for i, n in self.head.names.items() if n != f"LABEL_{i}"}
        self.notes["names"] = torch.tensor(list(json.dumps(own).encode()), dtype=torch.uint8)
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({prefix + name: note.clone() for name, note in self.notes.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if mine := f"{prefix}open_weight" in state:
            self.notes = {n: state.pop(prefix + n, torch.empty(0)).cpu().clone() for n in _NOTES}
        super()._load_from_state_dict(state, prefix, *args)
        if mine:
            self.head.sample = Sample(range(0))  # it may be of another task
            self.head.name_classes(read_names(self.notes["names"]))


def read_names(stored: Tensor) -> dict[int, str]:
    """Return the class names in a head's ``names`` tensor, which holds JSON."""
    return {int(i): name for i, name in json.loads(bytes(stored.tolist()) or "{}").items()}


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
            self.sample, self.fitted_to, sample.complete = sample, None, True
            self.refresh(smoothing)

    def refresh(self, smoothing: float | None = None) -> None:
        """Take the means again, if the adapter has changed since they were taken.

        Given the loss's label ``smoothing``, rows that have not trained yet start from them too.
        """
        if not (self.sample.batches and self.active) or self.output.transparent:
            return
        with torch.inference_mode(False), torch.no_grad():
            if (checksum := self._checksum()) != self.fitted_to:
                Context().run(self._fit, smoothing)  # outside any call of PFD's
                self.fitted_to = checksum

    def _fit(self, smoothing: float | None) -> None:
        labels = torch.cat([batch["labels"].flatten() for batch in self.sample.batches])
        after = before = self._features()
        if (past := self.moments("past_")) is not None:
            if len(self.sample.before) != len(after):
                with self.method.as_closed(self.output.notes["closing"]):
                    self.sample.before = self._features()
            before = self.sample.before
        if not (finite := (before + after).isfinite().all(1)).any():
            return
        labels, before, after = labels[finite], before[finite], after[finite]
        own = now = Moments.of(after, labels, self.output.out_features)
        if past is not None:
            now = past.moved(before, after).joined(own)
        if (last := self.moments()) is not None:  # a task may go on without some of its classes
            absent = now.counts == 0
            now.counts[absent], now.means[absent] = last.counts[absent], last.means[absent]
        self.keep(now)
        if smoothing is not None and self._untrained():
            self._start_rows(own, after, labels, smoothing)

    def _features(self) -> Tensor:
        device, parts = self.method.first.shape.device, []
        with self._reading():
            for batch in self.sample.batches:
                inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
                del inputs["labels"]
                parts.append(self.model(**inputs)[0].float().cpu())
        return torch.cat(parts)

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
        return not (self._adapted() or notes["past_counts"][closed:].any())

    def _start_rows(self, own: Moments, features: Tensor, labels: Tensor, smoothing: float) -> None:
        """Start the loss from rows that are about right, so that it has no cause to move far."""
        rows, classes, wanted = own.rows(shrinkage=1.0), len(self.sample.classes), _MARGIN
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
        if classes:
            self._check_fitted(self.blind)
        now, owners = self.moments() if self.by_means else None, self.owners()
        if classes:
            self.grow(classes)
        else:  # the new task shares the open classes
            owners[len(self.output.closed_weight) :] = _SHARED
        self.output.notes["owners"] = F.pad(
            owners, (0, classes), value=len(self.method.first.ranks)
        )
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

    def restart(self, moments: Moments | None) -> None:
        """Take these as the statistics of all tasks so far, and forget the sample."""
        self.keep(moments, "past_")
        self.keep(moments)
        self.sample, self.fitted_to, self.blind = Sample(range(0)), None, False

    def _check_fitted(self, trained: bool) -> None:
        seen = self.output.notes["counts"][len(self.output.closed_weight) :].any()
        if trained and self.by_means and not seen:
            raise InputError(
                "This task trained without its labels reaching the model, so its classes have no "
                "means. Call adapterbook.fit_means(model, batches) with its labelled batches, or "
                "give Trainer callbacks=[adapterbook.Callback()]."
            )

    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if not (self.active and self.by_means) or self.output.transparent:
            return super()._with_loss(forward, inputs)
        if not (self.model.training and torch.is_grad_enabled()):
            fitting = getattr(self.method, "collecting", False)
            if self.output.fitted.numel() and not (self.sample.batches or fitting):
                self._check_fitted(self._adapted())
            return super()._with_loss(forward, inputs)
        if not self.sample.batches:
            self.sample = self.new_sample()
        self.sample.offer(inputs)
        self.blind = inputs.get("labels") is None
        return super()._with_loss(forward, inputs)
