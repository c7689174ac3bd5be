"""The head of a model that a run trains: how it starts, grows, and is set to class means."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from adapterbook.errors import InputError
from adapterbook.methods.heads import GrowingHead, GrowingLinear
from adapterbook.methods.targets import find_heads
from adapterbook.runs.training import models
from adapterbook.runs.training.encoding import Batch

#: A fixed head's logits are about this multiple of the cosine to each class's mean.
_SHARPNESS = 20.0


class Head:
    """The trained copy of a model's head. A model that generates has an empty one.

    Args:
        core: The Transformers model.
        modules: The parts of the head, the last of which gives the logits.
    """

    def __init__(self, core: Any, modules: list[nn.Module]) -> None:
        self._core, self.modules = core, modules
        self._growing: GrowingHead | None = None

    @property
    def output(self) -> Any:
        """The layer that gives the logits."""
        return _linears(self.modules)[-1]

    @property
    def closed(self) -> int:
        """How many classes belong to earlier tasks."""
        return len(getattr(self.output, "closed_weight", ()))

    def weights(self) -> list[nn.Parameter]:
        """Return the head's parameters."""
        return [weight for module in self.modules for weight in module.parameters()]

    def size(self) -> int:
        """Count the head's values, frozen rows included."""
        values = (value for module in self.modules for value in module.state_dict().values())
        return sum(value.numel() for value in values if value.is_floating_point())

    def grow(self, new_classes: int) -> None:
        """Add classes. Every method gets the continual ones' frozen rows and masked loss."""
        self._growing = self._growing or GrowingHead(self._core, self.modules)
        self._growing.grow(new_classes)

    def release(self) -> None:
        """Leave plain layers, which PEFT and Transformers load without this package."""
        if self._growing:
            self._growing.release()
            self._growing = None

    @torch.no_grad()
    def set(self, weight: Tensor, bias: Tensor) -> None:
        """Take these rows, and these biases if the head has any."""
        layer = self.output
        weight, bias = weight.to(layer.weight), bias.to(layer.weight)
        if isinstance(layer, GrowingLinear):
            layer.set_rows(weight, None if layer.bias is None else bias, closed=0)
            return
        layer.weight.data, layer.out_features = weight, len(weight)
        if layer.bias is not None:
            layer.bias.data = bias

    def widen(self, labels: tuple[str, ...]) -> None:
        """Make room for these classes, with rows of zeros that a probe will set."""
        self.set(torch.zeros(len(labels), self.output.in_features), torch.zeros(len(labels)))
        models.name_classes(self._core.config, labels)
        vars(self._core)["num_labels"] = len(labels)

    @torch.no_grad()
    def clear(self) -> None:
        """Set the open classes' rows to zero."""
        if not _linears(self.modules):
            raise InputError(
                "zero_rows needs a linear head, and this method has none. Leave it out."
            )
        getattr(self.output, "open_weight", self.output.weight).zero_()

    @torch.no_grad()
    def set_means(self, features: Tensor, labels: Tensor, earlier: int) -> None:
        """Point each open class's row at its mean feature, so that the nearest by cosine wins.

        Args:
            features: The output layer's inputs, one row for each example.
            labels: Their classes.
            earlier: How many tasks have set these rows before. The new mean joins theirs.
        """
        prefix = "open_" if isinstance(self.output, GrowingLinear) else ""
        weight, bias = (getattr(self.output, prefix + name) for name in ("weight", "bias"))
        sums = torch.zeros(weight.shape).index_add_(0, labels - self.closed, features.float())
        weight.copy_(normalize(earlier * normalize(weight) + normalize(sums).to(weight)))
        if bias is not None:
            bias.zero_()

    @torch.no_grad()
    def anchor(self, features: Tensor, labels: Tensor, *, first: bool) -> None:
        """Set the open rows as :meth:`set_means` does, at a length that a loss can train against.

        Unless ``first``, they keep the length that the head has.
        """
        if first:
            length = _SHARPNESS / features.float().norm(dim=1).mean().item()
        else:
            length = self.output.weight[: self.closed or None].norm(dim=1).max().item()
        self.set_means(features, labels, earlier=0)
        getattr(self.output, "open_weight", self.output.weight).mul_(length)


def _linears(modules: list[nn.Module]) -> list[Any]:
    inside = (layer for module in modules for layer in module.modules())
    return [layer for layer in inside if isinstance(layer, nn.Linear | GrowingLinear)]


@torch.no_grad()
def prepare_head(base: models.Base, *, pass_through: bool) -> None:
    """Put the head in float32, and draw its output layer anew even if the checkpoint has one.

    With ``pass_through``, any hidden layers of the head hand on the backbone's features, shrunk to
    where their activation is linear, in place of a random projection of them.
    """
    heads = [getattr(base.model, name) for name in find_heads(base.model)]
    for module in (*heads, *map(base.model.get_submodule, base.unset)):
        module.float()
    layers = _linears(heads)
    for layer in layers if pass_through else layers[-1:]:
        if layer is layers[-1]:
            layer.weight.normal_(std=0.02)
        else:
            nn.init.eye_(layer.weight).mul_(0.01)
        if layer.bias is not None:
            layer.bias.zero_()


@torch.no_grad()
def open_pooler(base: models.Base) -> models.Base:
    """Make BERT's pooler hand on the first token as it is, and have the adapter store that."""
    backbone = base.model.base_model
    pooler = getattr(backbone, "pooler", None)
    layers = _linears([pooler]) if isinstance(pooler, nn.Module) else []
    for layer in layers:
        nn.init.eye_(layer.float().weight).mul_(0.01)
        if layer.bias is not None:
            layer.bias.zero_()
    names = [name for name, module in base.model.named_modules() if module in layers]
    return replace(base, unset=tuple(sorted({*base.unset, *names})))


def read_by(layer: nn.Module, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run the model. Return what a layer of its head needs of each example, and the logits."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(**batch)["logits"]
    (found,) = seen
    if found.ndim != 3 or "attention_mask" not in batch:
        return found, logits
    if any(layer.children()):  # a head of several layers, as RoBERTa's, reads the first token
        return found[:, :1], logits
    last = batch["attention_mask"].sum(dim=1) - 1  # a decoder keeps the scores of the last
    return found[torch.arange(len(found)), last], logits
