"""A classification head that gains rows task by task, and the loss that goes with it."""

import warnings
from collections.abc import Callable
from typing import Any, cast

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

    @classmethod
    def adopt(cls, linear: Any) -> "GrowingLinear":
        """Turn a Linear into this class in place, with all its rows open."""
        for name in ("weight", "bias"):
            value = linear._parameters.pop(name)
            linear.register_parameter(f"open_{name}", value)
            linear.register_buffer(f"closed_{name}", None if value is None else value.data[:0] + 0)
        linear.__class__ = cls
        return linear

    def release(self) -> None:
        """Turn back into a plain Linear, in place."""
        whole = {"weight": self.weight, "bias": self.bias}
        trainable = self.open_weight.requires_grad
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

    def loaded(self) -> None:
        self.out_features = len(self.closed_weight) + len(self.open_weight)


class GrowingHead:
    """Make a model's head able to grow, and take over its loss once it has.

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
        linears = [m for module in modules for m in module.modules() if type(m) is nn.Linear]
        classes = getattr(getattr(model, "config", None), "num_labels", None)
        last = ([m for m in linears if m.out_features == classes] or linears)[-1:]
        self.layers = [GrowingLinear.adopt(linear) for linear in linears]
        self.output = cast(GrowingLinear, last[0]) if last else None
        self.wrap = Wrap(model, "forward", self._with_loss) if last else None

    def grow(self, classes: int) -> None:
        """Freeze the head's linear layers, and add trainable rows for new classes."""
        if self.output is None:
            raise InputError(
                "new_classes needs a model with a linear classification head. Load it with, say, "
                "AutoModelForSequenceClassification, or leave new_classes at 0."
            )
        for layer in self.layers:
            width = layer.open_weight.shape[1]
            rows = torch.empty(classes if layer is self.output else 0, width)
            layer.append(rows.uniform_(-((3 / width) ** 0.5), (3 / width) ** 0.5))

    def release(self, keep: bool = True) -> None:
        """Leave plain Linear layers. If the model is to ``keep`` them, tell it its class count."""
        if self.output is None or self.wrap is None:
            return
        self.wrap.remove()
        classes = self.output.out_features
        config = getattr(self.model, "config", None)
        if keep and config is not None and getattr(config, "num_labels", classes) != classes:
            config.id2label = {i: config.id2label.get(i, f"LABEL_{i}") for i in range(classes)}
            config.label2id = {label: i for i, label in config.id2label.items()}
            vars(self.model)["num_labels"] = classes
        for layer in self.layers:
            layer.release()
        self.layers, self.output = [], None

    def _with_loss(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        in_use = self.active is None or self.active()
        if self.output is None or not in_use or not len(self.output.closed_weight):
            return forward(**inputs)
        start = len(self.output.closed_weight) if self.masked and self.model.training else 0
        labels, count = inputs.pop("labels", None), inputs.pop("num_items_in_batch", None)
        output = forward(**inputs)
        if labels is None:
            if start and torch.is_grad_enabled():
                warnings.warn(
                    "No labels reached the model, so its loss over the new classes is not in use. "
                    f"Pass labels, or leave the first {start} logits out of your own loss. "
                    "(Trainer withholds labels under label smoothing or a custom loss.)",
                    stacklevel=2,
                )
            return output
        is_tuple = isinstance(output, tuple)
        loss = _loss(output[0] if is_tuple else output["logits"], labels, start, count)
        return (loss, *output) if is_tuple else type(output)(loss=loss, **output)


def _loss(logits: Tensor, labels: Tensor, start: int, count: Any) -> Tensor:
    """Cross-entropy over the classes from ``start`` on, for ``count`` examples if that is given."""
    labels, stop = labels.flatten().to(logits.device), logits.shape[-1]
    ignored = labels == -100
    if (outside := labels[~ignored & ((labels < start) | (labels >= stop))]).numel():
        raise InputError(
            f"Label {int(outside[0])} is outside this task's classes, {start} to {stop - 1}. "
            "Number classes across the whole sequence, and score old ones in eval mode."
        )
    shifted = torch.where(ignored, labels, labels - start)
    logits = logits.flatten(0, -2)[:, start:]
    if count is None:
        return F.cross_entropy(logits, shifted)
    return F.cross_entropy(logits, shifted, reduction="sum") / count
