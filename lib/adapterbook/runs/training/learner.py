"""A model under one method, and its head. :mod:`.kinds` adds what each kind of task needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.nn.functional import normalize

import adapterbook as ab
from adapterbook.data.cutting import label_array
from adapterbook.data.task import Kind, Task
from adapterbook.errors import InputError
from adapterbook.methods.base import Driven
from adapterbook.methods.bridge import head_modules, method_of
from adapterbook.methods.heads import GrowingHead, GrowingLinear
from adapterbook.methods.targets import find_heads
from adapterbook.runs.files import damaged
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.training import adapting, models, process
from adapterbook.runs.training.encoding import Batch, Examples, Row

_EVAL_BATCH, _LOSS_BATCH = 32, 8
#: A fixed head's logits are about this multiple of the cosine to each class's mean.
_SHARPNESS = 20.0
#: The fields of ``Training`` that only some kinds of task take, and why.
_NEEDS = {
    "zero_rows": "needs classes",
    "augment": "crops images",
    "replay": "needs answers in text",
}


class Diverged(Exception):
    """The loss, the weights or the outputs are no longer finite."""


def finite(values: Tensor) -> Tensor:
    """Return a model's outputs, unless they show that it has diverged."""
    if not values.isfinite().all():
        raise Diverged
    return values


class Problem(Frozen):
    """What a model must know about its data."""

    kind: Kind
    labels: tuple[str, ...] = ()
    #: How many of the labels have been seen by the end of each task.
    classes: tuple[int, ...] = ()
    #: A regression model's answer is ``offset + scale * output``.
    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> Self:
        """Describe some tasks. Regression targets are standardised on the first."""
        kind, labels = tasks[0].kind, tasks[-1].labels
        if kind == "regression":
            values = label_array(tasks[0].train)
            return cls(kind=kind, offset=values.mean(), scale=values.std() or 1.0)
        classes = tuple(len(task.labels) for task in tasks if labels)
        return cls(kind=kind, labels=labels, classes=classes)


class Learner(ABC):
    """A model in its first task. :func:`.saved.learner_for` picks the subclass.

    A run calls :meth:`begin_task`, trains on :meth:`loss`, and calls :meth:`end_task`. In a
    sequence, :meth:`next_task` then opens the task after it.

    Attributes:
        core: The pretrained model, with the adapters inside it.
        model: What is saved: a PEFT model or, in full fine-tuning, ``core`` itself.
        net: What is trained and scored: the model or, on a frozen backbone, its head alone.
        driver: What acts on the adapter between steps, if its registration names anything.
        steps: How many steps the current task takes.
    """

    #: Which of the fields in ``_NEEDS`` this kind of task takes.
    takes: ClassVar[tuple[str, ...]] = ()
    #: PEFT's name for the kind of task.
    task_type: str | None = None
    #: Turns rows into examples, and examples into batches.
    encoder: Any

    def __init__(self, spec: Spec, problem: Problem, revision: str | None = None) -> None:
        self.spec, self.problem, self.kind, self.task = spec, problem, problem.kind, 0
        self.method = METHODS[spec.method.name]
        self.device = process.join(spec.device)
        self._check()

        # Full fine-tuning keeps float32 weights, since its steps would vanish in bf16.
        half = spec.precision == "bf16" and self.method.trains != "model"
        process.reseed(spec.seed, "head")
        base = self._load(torch.bfloat16 if half else torch.float32, revision)
        self.revision, self.core = base.revision, base.model
        if spec.nudge:
            process.reseed(spec.seed, "nudge", str(spec.nudge))
            for weight in self.core.parameters():
                weight.data = weight.data + spec.nudge * weight.data * torch.randn_like(weight)

        process.reseed(spec.seed, "adapter")
        self.model = self.net = self._adapt(base)
        self.head = self._find_head()
        if spec.training.checkpointing:
            self._enable_checkpointing()
        self.driver = adapting.driver(spec, self.model)
        self._driven: list[Driven] = [each for each in (method_of(self.model), self.driver) if each]
        if spec.training.zero_rows:
            self.head.clear()

        head_trains = self.head.modules and spec.training.head != "fixed"
        idle = self.method.trains == "means" or (self.frozen and not head_trains)
        self.steps = 0 if idle else spec.training.steps

    @property
    def frozen(self) -> bool:
        """Whether the method leaves the backbone as it was."""
        return self.method.trains in ("head", "means")

    def _check(self) -> None:
        """Refuse settings that do not suit the data."""
        training = self.spec.training
        if not self.problem.labels and (
            training.head != "trained" or self.method.trains == "means"
        ):
            what = "Prompts" if training.head == "prompts" else "Class means"
            raise InputError(f"{what} need classes, and this task is {self.kind}.")
        for name, need in _NEEDS.items():
            if getattr(training, name) and name not in self.takes:
                raise InputError(f"{name} {need}, and this task is {self.kind}. Leave it out.")

    def _load(self, dtype: torch.dtype, revision: str | None) -> models.Base:
        """Load the pretrained model onto the device, and set :attr:`encoder` to suit it."""
        training, problem = self.spec.training, self.problem
        first = problem.labels[: problem.classes[0]] if problem.classes else ()
        prompt = training.prompt if training.head == "prompts" else None
        base = models.load_base(self.spec.model, self.kind, first, dtype, revision, prompt)
        if not training.dropout:
            models.remove_dropout(base.model)
        self.encoder = self._encoder(base)
        _prepare_head(base, pass_through=training.head == "fixed" or self.method.trains == "means")
        base.model.to(self.device)
        return base

    @abstractmethod
    def _encoder(self, base: models.Base) -> Any:
        """Return what prepares this model's inputs."""

    def _adapt(self, base: models.Base) -> Any:
        return adapting.adapt(base, self.spec, self.task_type)

    def _find_head(self) -> "Head":
        plain = [getattr(self.core, name) for name in find_heads(self.core)]
        return Head(self.core, plain if self.model is self.core else head_modules(self.core))

    def _enable_checkpointing(self) -> None:
        self.core.gradient_checkpointing_enable({"use_reentrant": False})

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.spec.precision == "bf16")

    def on_device(self, batch: Batch) -> Batch:
        """Move a batch to the learner's device."""
        return {name: values.to(self.device) for name, values in batch.items()}

    def encode(self, rows: Dataset) -> Examples:
        """Do, once, all the work on a split that does not depend on what is trained."""
        return self.encoder.encode(rows)

    @abstractmethod
    def collate(self, rows: Sequence[Row]) -> Batch:
        """Build a training batch."""

    def _inputs(self, rows: Sequence[Row]) -> Batch:
        return self.encoder.collate(rows)

    def _batches(self, examples: Examples) -> Iterator[tuple[list[int], Batch]]:
        """Yield row numbers and their inputs, sorted by length so that little is padding."""
        lengths = [len(row.get("input_ids", ())) for row in examples.rows]
        order = np.argsort(lengths, kind="stable")[::-1].tolist()
        for start in range(0, len(order), _EVAL_BATCH):
            picked = order[start : start + _EVAL_BATCH]
            yield picked, self.on_device(self._inputs([examples.rows[at] for at in picked]))

    def inputs(self, examples: Examples) -> Iterator[Batch]:
        """Yield batches of the examples' inputs, without their answers, in no set order."""
        return (batch for _, batch in self._batches(examples))

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        """Return the loss to train on. ``net`` is this learner's, as Accelerate wrapped it."""
        return self._task_loss(net, batch) + sum(each.penalty() for each in self._driven)

    @abstractmethod
    def _task_loss(self, net: nn.Module, batch: Batch) -> Tensor:
        """Return the mean loss on a training batch, without the method's penalty."""

    @torch.no_grad()
    def mean_loss(self, examples: Examples) -> float:
        """Return the loss for each example or, in generation, for each token of the answers."""
        self.net.eval()
        order, targets = np.argsort(examples.lengths(), kind="stable"), examples.targets()
        total = 0.0
        for start in range(0, len(order), _LOSS_BATCH):
            part = order[start : start + _LOSS_BATCH]
            batch = self.on_device(self.collate([examples.rows[at] for at in part]))
            total += int(targets[part].sum()) * self._task_loss(self.net, batch).item()
        if not np.isfinite(total):
            raise Diverged
        return total / int(targets.sum())

    @abstractmethod
    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        """Return a class number, a value or a text for each example."""

    def logits(self, examples: Examples) -> Tensor:
        """Return the head's outputs, in float64."""
        return torch.stack(self._each(examples, lambda b: self.net(**b)["logits"].cpu().double()))

    def head_inputs(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Return what the head's output layer reads of each example, and their labels."""
        labels = torch.tensor([row["label"] for row in examples.rows])
        return self._read_by(self.head.output, self.net, examples), labels

    def _read_by(self, layer: nn.Module, net: nn.Module, examples: Examples) -> Tensor:
        def read(batch: Batch) -> Tensor:
            return read_by(layer, net, batch)[0].to("cpu", copy=True)

        net.eval()
        return torch.stack(self._each(examples, read))

    @torch.no_grad()
    def _each(self, examples: Examples, answer: Callable[[Batch], Iterable[Any]]) -> list[Any]:
        self.net.eval()
        answers: dict[int, Any] = {}
        with self._autocast():
            for picked, batch in self._batches(examples):
                answers.update(zip(picked, answer(batch), strict=True))
        return [answers[at] for at in range(len(answers))]

    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        """Prepare to train a task, given its training examples."""
        if not resumed:
            for each in self._driven:
                each.begin_task(self.inputs(examples))

    def end_task(self, examples: Examples) -> None:
        """Finish a task, given its training examples."""
        with self._autocast():
            if self.spec.training.refit_means:
                ab.fit_means(self.model, self.inputs(examples))
            for each in self._driven:
                each.end_task(self.inputs(examples))

    def next_task(self) -> None:
        """Open the next task."""
        self.task += 1
        process.reseed(self.spec.seed, "task", self.task)
        classes = self.problem.classes
        new = classes[self.task] - classes[self.task - 1] if classes else 0
        self._open_task(new)
        if new and self.spec.training.zero_rows:
            self.head.clear()

    def _open_task(self, new_classes: int) -> None:
        if self.method.continual:
            ab.next_task(self.model, new_classes)
        elif new_classes:
            self.head.grow(new_classes)

    def trainable(self) -> list[nn.Parameter]:
        """Return the weights that the current task trains."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def sizes(self) -> dict[str, int]:
        """Count the values that the current task trains outside the head, and those of the head."""
        head = {id(weight) for weight in self.head.weights()}
        own = sum(weight.numel() for weight in self.trainable() if id(weight) not in head)
        return {"trainable": own, "head": self.head.size()}

    def save_weights(self, folder: Path) -> None:
        """Write what training has changed."""
        folder.mkdir(parents=True, exist_ok=True)
        if self.model is self.core:
            save_model(self.model, str(folder / "model.safetensors"))
        else:
            # PEFT's model card is blank, and takes longer to write than a small adapter.
            with patch.object(self.model, "create_or_update_model_card"):
                self.model.save_pretrained(folder, save_embedding_layers=False)

    def load_weights(self, folder: Path, task: int = 0) -> None:
        """Load what :meth:`save_weights` wrote during the given task."""
        while self.task < task and not self.method.continual:
            self.next_task()
        self.task = task  # a continual method's file brings its own tasks
        plain = self.model is self.core
        path = folder / ("model.safetensors" if plain else "adapter_model.safetensors")
        config = folder / "adapter_config.json"
        # PEFT would look for a missing file on the hub.
        if broken := damaged([path] if plain else [path, config]):
            raise InputError(f"{broken} is missing, cut short or damaged. Restore it.")
        try:
            if plain:
                load_model(self.model, path)
            else:
                self.model.load_adapter(
                    folder, "default", torch_device="cpu", strict_adapter_check="error"
                )
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError, TypeError, KeyError, SafetensorError) as error:
            files = path if plain else f"{path} or {config.name}"
            raise InputError(f"{files} is damaged, or was made for another model.") from error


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
    def fix(self, features: Tensor, labels: Tensor) -> None:
        """Set the rows as :meth:`set_means` does, at a length that a loss can train against."""
        self.set_means(features, labels, earlier=0)
        self.output.weight.mul_(_SHARPNESS / features.float().norm(dim=1).mean().item())


def _linears(modules: list[nn.Module]) -> list[Any]:
    inside = (layer for module in modules for layer in module.modules())
    return [layer for layer in inside if isinstance(layer, nn.Linear | GrowingLinear)]


@torch.no_grad()
def _prepare_head(base: models.Base, *, pass_through: bool) -> None:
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
