"""The head of a continual adapter, which predicts among its classes by their means.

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
from adapterbook.methods.base import evaluating, of_rank
from adapterbook.methods.class_means import Moments, Sample
from adapterbook.methods.files import is_loaded
from adapterbook.methods.heads import FAR, GrowingHead, GrowingLinear
from adapterbook.methods.layers import SavedModule
from adapterbook.methods.targets import find_heads

#: Training starts with an example's own logit about this far above the other classes' mean.
_MARGIN = 8.0
#: In place of the task that added a class: several tasks or an unknown one, and a removed one.
SHARED, REMOVED = -1, -2
_PAST = (*(f"past_{name}" for name in Moments._fields), "past_modules", "closing")
#: Tensors that are saved with the head, but stay on the CPU and out of DDP's broadcasts.
_NOTES = (*Moments._fields, *_PAST, "owners", "names")


class MeansLinear(GrowingLinear):
    """A growing layer that, outside training, uses its ``fitted`` rows if it has any."""

    resizable = (*GrowingLinear.resizable, "fitted")
    since_format_2 = ("fitted", *_NOTES)
    fitted: Tensor
    notes: dict[str, Tensor]
    head: Any
    #: While set, it hands on its input and the features, which the model gives as its logits.
    transparent = False

    @classmethod
    def adopt(cls, linear: Any, on_resize: Callable[[], None]) -> Self:
        linear.register_buffer("fitted", linear.weight.new_empty(0))
        linear.notes = {name: torch.empty(0) for name in _NOTES}
        return super().adopt(linear, on_resize)

    def __getattr__(self, name: str) -> Any:
        """Give the notes as attributes too, since FSDP looks each key of a state up as one."""
        return self.notes[name] if name in _NOTES else super().__getattr__(name)

    def named_buffers(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[Any]:
        """List the notes too, for FSDP's checkpoints. A whole model's list does not come here."""
        yield from super().named_buffers(prefix, *args, **kwargs)
        for name, note in self.notes.items() if self.head.method.fsdp_root else ():
            yield f"{prefix}.{name}".lstrip("."), note.to(self.fitted.device)

    def release(self) -> None:
        super().release()
        del self.notes, self.head

    def moments(self, which: str = "") -> Moments | None:
        """Return the statistics of all classes, or with ``"past_"`` those of the earlier tasks."""
        stored = Moments(*(self.notes[which + name] for name in Moments._fields))
        return stored if stored.counts.numel() else None

    def keep(self, moments: Moments | None, which: str = "") -> None:
        """Store what :meth:`moments` returns, and set the rows that follow from it."""
        parts = moments or [torch.empty(0)] * 3
        self.notes.update({which + n: p for n, p in zip(Moments._fields, parts, strict=True)})
        if not which:
            rows = moments.rows() if moments and len(self.closed_weight) else torch.empty(0)
            self.fitted = rows.to(self.open_weight)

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
            return torch.cat([x, self.head.method.class_features(x)], dim=-1)
        if not self.fitted.numel() or (self.training and torch.is_grad_enabled()):
            return super().forward(x)
        return F.linear(self.head.method.class_features(x), self.weight, self.bias)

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
            self.head.sample = Sample()  # it may be of another task
            self.head.name_classes(read_names(self.notes["names"]))


def read_names(stored: Tensor) -> dict[int, str]:
    """Return the class names in a head's ``names`` tensor, which holds JSON."""
    return {int(i): name for i, name in json.loads(bytes(stored.tolist()) or "{}").items()}


class MeansHead(GrowingHead):
    """Keeps the class means of a method's head in step with that method."""

    layer_type = MeansLinear

    def __init__(self, method: Any, modules: list[nn.Module]) -> None:
        super().__init__(method.model, modules, getattr(method.config, "mask_old_classes", True))
        self.method, self.sample = method, Sample()
        #: A checksum of the adapter that the means were last taken from.
        self.fitted_to: list[float] | None = None
        #: Whether the open task has trained without labels, and whether it has shown any.
        self.blind = self.labelled = False
        #: Whether the base model's checkpoint brought the first task's rows.
        self.pretrained = any(is_loaded(getattr(self.model, n)) for n in find_heads(self.model))
        if self.output is not None:
            self.output.head = self

    @property
    def wants_means(self) -> bool:
        """Whether its config asks for means, and its task has one class for each example."""
        wanted = getattr(self.method.config, "head", None) == "means" and self.output is not None
        single = wanted and self.one_class_each(torch.tensor(0))
        return single and self.output.out_features == len(self.names)

    @property
    def by_means(self) -> bool:
        """Whether it keeps means. It cannot once it has closed a class without them."""
        output = self.output
        return self.wants_means and bool(output.fitted.numel() or not len(output.closed_weight))

    def new_sample(self) -> Sample:
        """Return an empty sample, which wants the open task's classes if it keeps means."""
        sample = Sample(range(self.start, self.output.out_features) if self.by_means else range(0))
        sample.earlier = self.output.moments() if self.by_means else None
        sample.pooled = self.method.fsdp_root is not None
        return sample

    def take(self, sample: Sample, smoothing: float = 0.0) -> None:
        """Set the head from a pass over the open task's data, to train with label ``smoothing``."""
        self.labelled |= sample.labelled
        if sample.batches:
            self.refresh()
            sample.sealed, sample.earlier = set(sample.counts), self.output.moments()
            self.sample, self.fitted_to = sample, None
            self.refresh(smoothing)
        for row in self.output.parameters() if sample.classes else ():
            row.data.copy_(of_rank(row.data))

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
        sample, labels = self.sample, self.sample.labels()
        inputs, after = self.features(sample)
        if smoothing is not None:
            sample.at_first = after
        old, before = self._known(after)
        if not (finite := (before + after).isfinite().all(1)).any():
            return
        labels, before, after = labels[finite], before[finite], after[finite]
        now = Moments.of(after, labels, self.output.out_features)
        if old is not None:
            now = old.moved(before, after).joined(now)
        if (earlier := sample.earlier) is not None:  # a task may go on without some of its classes
            absent = now.counts == 0
            now.counts[absent], now.means[absent] = earlier.counts[absent], earlier.means[absent]
        self.output.keep(now)
        if smoothing is not None and self._untrained():
            self._start_rows(inputs[finite], labels, smoothing)

    def _known(self, after: Tensor) -> tuple[Moments | None, Tensor]:
        """Return the statistics that the sample joins, and its features when they were taken."""
        sample, past = self.sample, self.output.moments("past_")
        if sample.earlier is not None:
            of_this_task = sample.earlier.counts.sum() - (past.counts.sum() if past else 0)
            if len(after) < of_this_task / 2:  # too few to replace the task's earlier examples
                complete = len(sample.at_first) == len(after)
                return sample.earlier, sample.at_first if complete else after
        if past is not None and len(sample.at_closing) != len(after):
            with self.method.as_closed(self.output.notes["closing"]), self._modules_as_closed():
                sample.at_closing = self.features(sample)[1]
        return past, after if past is None else sample.at_closing

    def features(self, sample: Sample) -> tuple[Tensor, ...]:
        """Return the output layer's inputs for a sample, and the features of its classes."""
        device, parts = self.method.first.shape.device, []
        self.output.transparent = True
        try:
            with evaluating(self.model):
                for batch in sample.batches:
                    inputs = {
                        k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()
                    }
                    del inputs["labels"]
                    parts.append((self.method.fsdp_root or self.model)(**inputs)[0].float().cpu())
        finally:
            self.output.transparent = False
        return torch.cat(parts).tensor_split([self.output.in_features], dim=1)

    def _others(self) -> list[nn.Parameter]:
        """Return what trains in whole modules, and so moves the features as the updates do."""
        saved = (module for module in self.model.modules() if isinstance(module, SavedModule))
        copies = (m.modules_to_save[name] for m in saved for name in m.active_adapters)
        own = {id(row) for row in self.output.parameters()}
        return [p for copy in copies for p in copy.parameters() if id(p) not in own]

    @contextmanager
    def _modules_as_closed(self) -> Iterator[None]:
        others, then = self._others(), self.output.notes["past_modules"]
        now, sizes = [p.data for p in others], [p.numel() for p in others]
        try:
            for weight, old in zip(others, then.split(sizes) if len(then) else (), strict=False):
                weight.data = old.view_as(weight).to(weight)
            yield
        finally:
            for weight, data in zip(others, now, strict=True):
                weight.data = data

    def _checksum(self) -> list[float]:
        held = [tensor for update in self.method.updates.values() for tensor in update.buffers()]
        tensors = (*self.method.parameters(), *held, *self._others())
        sums = [float(tensor.double().square().sum().nan_to_num()) for tensor in tensors]
        return [len(self.sample.batches), *sums]

    def _untrained(self) -> bool:
        """Whether the open rows are still as they were drawn."""
        notes, closed = self.output.notes, len(self.output.closed_weight)
        if (self.pretrained and not closed) or not self.output.open_weight.requires_grad:
            return False
        return not (self.method.has_trained() or notes["past_counts"][closed:].any())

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
        if classes and self.blind and not self.labelled:
            self._check_fitted()
        now, owners = self.output.moments() if self.by_means else None, self.owners()
        if classes:
            self.grow(classes)
        else:
            owners[len(self.output.closed_weight) :] = SHARED
        notes, task = self.output.notes, len(self.method.first.ranks)
        notes["owners"] = F.pad(owners, (0, classes), value=task)
        closing = close()
        notes["closing"] = torch.empty(0) if closing is None or not now else closing
        self.restart(now and now.padded(0, classes))

    def owners(self) -> Tensor:
        """Return the task that added each class."""
        stored, classes = self.output.notes["owners"], self.output.out_features
        unknown = torch.full((classes,), 0 if len(self.method.first.ranks) == 1 else SHARED)
        return stored if len(stored) == classes else unknown

    def finish(self) -> None:
        """Take the means of a task that has trained, and let its examples go."""
        self.refresh()
        self.sample = Sample()

    def restart(self, moments: Moments | None) -> None:
        """Take these as the statistics of all tasks so far, and forget the sample."""
        self.output.keep(moments, "past_")
        self.output.keep(moments)
        others = [p.detach().flatten().cpu() for p in self._others() if moments]
        self.output.notes["past_modules"] = torch.cat([torch.empty(0), *others])
        self.sample, self.fitted_to, self.blind, self.labelled = Sample(), None, False, False

    def _check_fitted(self) -> None:
        seen = self.output.notes["counts"][len(self.output.closed_weight) :].any()
        if self.by_means and not seen and self.method.has_trained():
            raise InputError(
                "This task has trained, but its classes have no means: its labels never reached "
                "the model, or this is a copy that saw no data. Call "
                "adapterbook.fit_means(model, batches) with the task's labelled batches."
            )

    @torch.compiler.disable(recursive=False)  # its sample changes at every step
    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if not (self.active and self.by_means) or self.output.transparent:
            return super()._with_loss(forward, inputs)
        if not (self.model.training and torch.is_grad_enabled()):
            if self.output.fitted.numel() and not self.method.collecting:
                if self.model.training:  # or else going into eval mode has done it
                    self.refresh()
                self._check_fitted()
            return super()._with_loss(forward, inputs)
        if not self.sample.batches:
            self.sample = self.new_sample()
        self.sample.offer(inputs)
        unlabelled, output = inputs.get("labels") is None, super()._with_loss(forward, inputs)
        self.blind = unlabelled and output[0].ndim == 2  # a token task keeps no means
        return output
