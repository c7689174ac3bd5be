"""The output layer of a continual adapter's head, and what it stores beside its rows."""

import json
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from adapterbook.methods.class_means import Moments
from adapterbook.methods.heads import FAR, GrowingLinear
from adapterbook.methods.sample import Sample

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
