"""A classification head that gains rows task by task, and the loss that goes with it."""

import warnings
from collections.abc import Callable
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import Resizable
from adapterbook.methods.wrapping import Wrap


class GrowingLinear(Resizable):
    """A linear layer whose closed rows are buffers, out of the reach of weight decay."""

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
        del self.on_resize
        self.__class__ = cast(Any, nn.Linear)
        for name, value in whole.items():
            delattr(self, f"open_{name}")
            delattr(self, f"closed_{name}")
            parameter = None if value is None else nn.Parameter(value.detach(), trainable)
            self.register_parameter(name, parameter)

    @property
    def weight(self) -> Tensor:
        """All rows, closed and open."""
        return torch.cat([self.closed_weight, self.open_weight])

    @property
    def bias(self) -> Tensor | None:
        """All biases, closed and open."""
        if self.closed_bias is None or self.open_bias is None:
            return None
        return torch.cat([self.closed_bias, self.open_bias])

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def append(self, weight: Tensor, bias: Tensor | None = None, replace: bool = False) -> None:
        """Close the present rows, or with ``replace`` drop them, and open the given ones."""
        kept = slice(0 if replace else None)
        self.closed_weight = self.weight.detach()[kept]
        self.renew("open_weight", weight.to(self.closed_weight))
        if (old := self.bias) is not None:
            self.closed_bias = old.detach()[kept]
            self.renew("open_bias", old.new_zeros(len(weight)) if bias is None else bias.to(old))
        self.loaded()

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
        active: Says whether this head is the one in use.
    """

    def __init__(
        self,
        model: nn.Module,
        modules: list[nn.Module],
        masked: bool = True,
        active: Callable[[], bool] | None = None,
    ) -> None:
        self.model, self.masked, self.active = model, masked, active
        self.config: Any = getattr(model, "config", None)
        self.named = dict(getattr(self.config, "id2label", None) or {})
        parts = [part for module in modules for part in module.modules()]
        linears = [part for part in parts if type(part) is nn.Linear]
        last = ([m for m in linears if m.out_features == len(self.named)] or linears)[-1:]
        #: The head's other parameters, which become buffers once it has grown.
        self.inner = [
            (m, n) for m in parts if m not in last for n, _ in m.named_parameters("", False)
        ]
        self.output = GrowingLinear.adopt(last[0], self._resized) if last else None
        self.wrap = Wrap(model, "forward", self._with_loss) if last else None

    def grow(self, classes: int) -> None:
        """Freeze the head as it is, and add trainable rows for new classes."""
        if self.output is None:
            raise InputError(
                "new_classes needs a model with a linear classification head. Load it with, say, "
                "AutoModelForSequenceClassification, or leave new_classes at 0."
            )
        self.output.grow(classes)

    def release(self, keep: bool = True) -> None:
        """Leave a plain head. Unless the model is to ``keep`` it, restore the model's classes."""
        if self.output is not None and self.wrap is not None:
            self.wrap.remove()
            self._freeze_inner(False)
            self._count_classes(self.output.out_features if keep else len(self.named))
            self.output.release()
            self.output = None

    def _resized(self) -> None:
        if self.output is not None:
            self._freeze_inner(len(self.output.closed_weight) > 0)
            self._count_classes(self.output.out_features)

    def _freeze_inner(self, frozen: bool) -> None:
        for module, name in self.inner:
            tensor = getattr(module, name)
            if isinstance(tensor, nn.Parameter) == frozen:
                delattr(module, name)
                setattr(module, name, (nn.Buffer if frozen else nn.Parameter)(tensor.detach()))

    def _count_classes(self, classes: int) -> None:
        """Keep the model's config true, for pipelines and for a merged model."""
        config = self.config
        if self.named and config.num_labels != classes:
            config.id2label = {i: config.id2label.get(i, f"LABEL_{i}") for i in range(classes)}
            config.label2id = {label: i for i, label in config.id2label.items()}
            config.problem_type = None  # the model works it out again from its labels
            vars(self.model)["num_labels"] = classes

    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if self.output is None:
            return forward(**inputs)
        closed = len(self.output.closed_weight) if self.active is None or self.active() else 0
        start, labels = closed if self.masked and self.model.training else 0, inputs.get("labels")
        if labels is None and start and torch.is_grad_enabled():
            warnings.warn(
                "No labels reached the model, so its loss over the new classes is not in use. "
                f"Pass labels, or leave the first {start} logits out of your own loss. "
                "(Trainer withholds labels under label smoothing or a custom loss.)",
                stacklevel=2,
            )
        if labels is None or not (closed or self._one_class_each(labels)):
            return forward(**inputs)
        # The first task takes this loss too, since many models' own ignores `num_items_in_batch`.
        del inputs["labels"]
        count = inputs.pop("num_items_in_batch", None)
        output = forward(**inputs)
        is_tuple = isinstance(output, tuple)
        loss = _loss(output[0] if is_tuple else output["logits"], labels, start, count)
        return (loss, *output) if is_tuple else type(output)(loss=loss, **output)

    def _one_class_each(self, labels: Tensor) -> bool:
        problem = getattr(self.config, "problem_type", None)
        single = problem in (None, "single_label_classification") and not labels.is_floating_point()
        return single and bool(self.named) and self.config.num_labels > 1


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
