"""A classification head that gains rows task by task, and the loss that goes with it."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import Resizable
from adapterbook.methods.layers import freeze
from adapterbook.methods.wrapping import Wrap

#: A class whose logit is this far below the others' mean has no weight in a softmax.
FAR = 20.0


class GrowingLinear(Resizable):
    """A linear layer whose closed rows are buffers, out of the reach of weight decay."""

    resizable: ClassVar[tuple[str, ...]]
    resizable = ("closed_weight", "closed_bias", "open_weight", "open_bias")
    closed_weight: Tensor
    closed_bias: Tensor | None
    open_weight: Tensor
    open_bias: Tensor | None
    on_resize: Callable[[], None]

    @classmethod
    def adopt(cls, linear: Any, on_resize: Callable[[], None]) -> Self:
        """Turn a Linear into this class in place, with all its rows open."""
        for name in ("weight", "bias"):
            value = linear._parameters.pop(name)
            linear.register_parameter(f"open_{name}", value)
            linear.register_buffer(f"closed_{name}", None if value is None else value.data[:0] + 0)
        linear.__class__, linear.on_resize = cls, on_resize
        return linear

    def release(self) -> None:
        """Turn back into a plain Linear, in place."""
        whole = {"weight": self.weight, "bias": self.bias}
        trainable = self.open_weight.requires_grad
        for name in (*self.resizable, "on_resize"):
            delattr(self, name)
        self.__class__ = cast(Any, nn.Linear)
        for name, value in whole.items():
            parameter = None if value is None else nn.Parameter(value.detach(), trainable)
            self.register_parameter(name, parameter)

    def trained(self) -> tuple[Tensor, Tensor | None]:
        """Return all rows and biases, closed and open."""
        weight = torch.cat([self.closed_weight, self.open_weight])
        if self.closed_bias is None or self.open_bias is None:
            return weight, None
        return weight, torch.cat([self.closed_bias, self.open_bias])

    @property
    def weight(self) -> Tensor:
        """The rows that predict."""
        return self.trained()[0]

    @property
    def bias(self) -> Tensor | None:
        """The biases that predict."""
        return self.trained()[1]

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.trained())

    def set_rows(self, weight: Tensor, bias: Tensor | None, closed: int) -> None:
        """Hold these rows from now on, with the first ones closed."""
        for name, value in (("weight", weight), ("bias", bias)):
            if value is not None:
                setattr(self, f"closed_{name}", value.detach()[:closed].clone())
                self.renew(f"open_{name}", value[closed:])
        self.loaded()

    def append(self, weight: Tensor, bias: Tensor | None = None, replace: bool = False) -> None:
        """Close the present rows, or with ``replace`` drop them, and open the given ones."""
        rows, old = self.trained()
        kept = 0 if replace else len(rows)
        if old is not None:
            old = torch.cat(
                [old[:kept], old.new_zeros(len(weight)) if bias is None else bias.to(old)]
            )
        self.set_rows(torch.cat([rows[:kept], weight.to(rows)]), old, kept)

    def grow(self, classes: int) -> None:
        """Close the present rows, and open random ones for new classes."""
        bound = (3 / (width := self.open_weight.shape[1])) ** 0.5
        self.append(torch.empty(classes, width).uniform_(-bound, bound))

    def loaded(self) -> None:
        self.out_features = len(self.closed_weight) + len(self.open_weight)
        self.on_resize()


class GrowingHead:
    """Make a model's head able to grow, and take over its loss.

    In train mode that loss is cross-entropy over the newest classes alone, so the classes that
    are absent from a task are not pushed down. In eval mode it covers all classes.

    Args:
        model: The base model, whose ``forward`` takes ``labels``.
        modules: The head's trainable modules, as :func:`~.bridge.head_modules` gives them.
        masked: If false, the training loss covers all classes too.
    """

    layer_type: ClassVar[type[GrowingLinear]] = GrowingLinear

    def __init__(self, model: nn.Module, modules: list[nn.Module], masked: bool = True) -> None:
        self.model, self.masked, self.active = model, masked, True
        self.config: Any = getattr(model, "config", None)
        #: The base model's classes, and this head's.
        self.of_base = dict(getattr(self.config, "id2label", None) or {})
        self.names = dict(self.of_base)
        parts = [part for module in modules for part in module.modules()]
        linears = [part for part in parts if type(part) is nn.Linear]
        last = ([m for m in linears if m.out_features == len(self.names)] or linears)[-1:]
        self.names = self.names if last else {}
        #: The head's other parameters, which become buffers once it has grown.
        self.inner = [
            (m, n) for m in parts if m not in last for n, _ in m.named_parameters("", False)
        ]
        self.output: Any = self.layer_type.adopt(last[0], self._resized) if last else None
        self.wrap = Wrap(model, "forward", self._with_loss) if last else None

    def grow(self, classes: int) -> None:
        """Freeze the head as it is, and add trainable rows for new classes."""
        if self.output is None:
            raise InputError(
                "new_classes needs a model with a linear classification head. Load it with, say, "
                "AutoModelForSequenceClassification, or leave new_classes at 0."
            )
        self.output.grow(classes)

    def release(self) -> None:
        """Leave a plain head."""
        if self.output is not None and self.wrap is not None:
            self.wrap.remove()
            self._freeze_inner(False)
            self.output.release()
            self.output = None

    def activate(self, active: bool) -> None:
        """Make the model's config name this head's classes, or the base model's again."""
        if active != self.active and self.names:
            self.note_names()
            self._show(self.names if active else self.of_base)
        self.active = active

    def note_names(self) -> None:
        """Take up whatever names the user has written into the model's config."""
        if self.active and self.names:
            self.names = {i: self.config.id2label.get(i, own) for i, own in self.names.items()}

    def _resized(self) -> None:
        self._freeze_inner(len(self.output.closed_weight) > 0)
        self.note_names()
        self.name_classes({})

    def name_classes(self, names: dict[int, str]) -> None:
        """Give some classes new names, and every row a name."""
        if self.names:
            known, classes = self.names | names, range(self.output.out_features)
            self.names = {i: known.get(i, f"LABEL_{i}") for i in classes}
            if self.active:
                self._show(self.names)

    def _show(self, names: dict[int, str]) -> None:
        """Keep the model's config true, for pipelines and for a merged model."""
        config = self.config
        if names and names != config.id2label:
            if len(names) != config.num_labels:
                config.problem_type = None  # the model works it out again from its labels
                vars(self.model)["num_labels"] = len(names)
            config.id2label = dict(names)
            config.label2id = {label: i for i, label in names.items()}

    def _freeze_inner(self, frozen: bool) -> None:
        for module, name in self.inner:
            freeze(module, [name], frozen)

    @property
    def start(self) -> int:
        """The first class that the training loss covers."""
        return len(self.output.closed_weight) if self.masked else 0

    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if self.output is None or not self.active:
            return forward(**inputs)
        start, labels = self.start if self.model.training else 0, inputs.get("labels")
        if labels is None and start and torch.is_grad_enabled():
            output = forward(**inputs)  # for a loss of the user's own, or Trainer's smoothed one
            if isinstance(output, tuple):
                return _without_old(output[0], start), *output[1:]
            return type(output)(**{**output, "logits": _without_old(output["logits"], start)})
        if labels is None or not (len(self.output.closed_weight) or self.one_class_each(labels)):
            return forward(**inputs)
        # The first task takes this loss too, since many models' own ignores `num_items_in_batch`.
        del inputs["labels"]
        count = inputs.pop("num_items_in_batch", None)
        output = forward(**inputs)
        is_tuple = isinstance(output, tuple)
        loss = _loss(output[0] if is_tuple else output["logits"], labels, start, count)
        return (loss, *output) if is_tuple else type(output)(loss=loss, **output)

    def one_class_each(self, labels: Tensor) -> bool:
        """Whether these labels are class numbers, and not scores or sets of classes."""
        problem = getattr(self.config, "problem_type", None)
        single = problem in (None, "single_label_classification") and not labels.is_floating_point()
        return single and bool(self.names) and self.config.num_labels > 1


def _without_old(logits: Tensor, start: int) -> Tensor:
    """Put the old classes far below the new ones' mean.

    Cross-entropy then has the gradient of a loss over the new classes alone, also with label
    smoothing, which would be infinite at minus infinity.
    """
    new = logits[..., start:]
    old = new.mean(-1, keepdim=True) - FAR
    return torch.cat([old.expand(*old.shape[:-1], start), new], dim=-1)


def _loss(logits: Tensor, labels: Tensor, start: int, count: Any) -> Tensor:
    """Cross-entropy over the classes from ``start`` on, for ``count`` examples if that is given."""
    if labels.is_floating_point() or labels.numel() != logits[..., 0].numel():
        raise InputError("A head that has grown takes one whole class number for each example.")
    labels, stop = labels.flatten().to(logits.device), logits.shape[-1]
    ignored = labels == -100
    if (outside := labels[~ignored & ((labels < start) | (labels >= stop))]).numel():
        raise InputError(
            f"Label {int(outside[0])} is outside this task's classes, {start} to {stop - 1}. "
            "The first task has the base model's num_labels classes, and later ones are numbered "
            "on from there. Score old classes in eval mode."
        )
    shifted = torch.where(ignored, labels, labels - start)
    logits = logits.flatten(0, -2)[:, start:]
    if count is None:
        return F.cross_entropy(logits, shifted)
    return F.cross_entropy(logits, shifted, reduction="sum") / count
