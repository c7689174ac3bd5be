"""A model under one method, and its head. :mod:`.kinds` adds what each kind of task needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

import adapterbook as ab
from adapterbook.data.cutting import label_array
from adapterbook.data.task import Kind, Task
from adapterbook.errors import InputError
from adapterbook.methods.base import Driven
from adapterbook.methods.bridge import head_modules, method_of
from adapterbook.methods.targets import find_heads
from adapterbook.runs.files import damaged
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.training import adapting, kept, models, process
from adapterbook.runs.training.encoding import PADDING, Batch, Examples, Row, grouped
from adapterbook.runs.training.head import Head, open_pooler, prepare_head, read_by
from adapterbook.runs.training.lower import Lower

#: The rows that a method sees at a time when it begins or ends a task.
_TASK_BATCH = 32
#: The tokens in a batch of evaluation. A CPU is at its peak with a quarter of them, but for
#: generation, whose steps have one token a row. A loss takes a quarter again, for its logits.
TOKENS = 16384
#: The heads that are set from features, and take no steps.
_SET_HEADS = ("fixed", "anchored", "probe")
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
        gather: Brings the first rank's weights up to date while a sharded twin trains. Every rank
            must call it, before the first saves them.
    """

    #: Which of the fields in ``_NEEDS`` this kind of task takes.
    takes: ClassVar[tuple[str, ...]] = ()
    #: PEFT's name for the kind of task.
    task_type: str | None = None
    #: Turns rows into examples, and examples into batches.
    encoder: Any
    #: What sets the head, under ``head="probe"``.
    probe: Any = None
    #: Whether its adapter has been through an earlier task.
    trained_before = False
    #: Whether a forward pass keeps the bf16 copies of the weights that train, until it ends.
    keeps_casts = True

    def __init__(self, spec: Spec, problem: Problem, revision: str | None = None) -> None:
        self.spec, self.problem, self.kind, self.task = spec, problem, problem.kind, 0
        self.method = METHODS[spec.method.name]
        self.device = process.join(spec.device)
        self.gather: Callable[[], None] = lambda: None
        self._check()

        # Full fine-tuning keeps float32 weights, since its steps would vanish in bf16. Under the
        # blocks that it trains, it reads the same model as every adapter.
        full = self.method.trains == "model"
        whole = full and spec.method.options.get("layers_to_transform") is None
        half = spec.precision == "bf16" and not whole
        process.reseed(spec.seed, "head")
        self._source: Hashable = None
        base = self._load(torch.bfloat16 if half else torch.float32, revision)
        self.revision, self.core = base.revision, base.model
        if spec.nudge:
            process.reseed(spec.seed, "nudge", str(spec.nudge))
            for weight in self.core.parameters():
                weight.data = weight.data + spec.nudge * weight.data * torch.randn_like(weight)

        process.reseed(spec.seed, "adapter")
        self.model = self.net = self._adapt(base)
        self.head = self._find_head()
        self._lower = self._find_lower()
        if full and half:
            for name, weight in self.core.named_parameters():
                if not (self._lower and name in self._lower.weights):
                    weight.data = weight.data.float()
        if spec.training.checkpointing:
            self._enable_checkpointing()
        self.driver = adapting.driver(spec, self.model)
        self._driven: list[Driven] = [each for each in (method_of(self.model), self.driver) if each]
        if spec.training.zero_rows:
            self.head.clear()

        head_trains = self.head.modules and spec.training.head not in _SET_HEADS
        idle = self.method.trains == "means" or (self.frozen and not head_trains)
        self.steps = 0 if idle else spec.training.steps

    @property
    def frozen(self) -> bool:
        """Whether the method leaves the backbone as it was."""
        return self.method.trains in ("head", "means")

    def _check(self) -> None:
        """Refuse settings that do not suit the data."""
        training = self.spec.training
        if training.head == "probe" and (
            "generation" in self.kind or self.method.trains == "means"
        ):
            raise InputError("head='probe' suits neither generation nor class_means. Leave it out.")
        if not self.problem.labels and (
            training.head not in ("trained", "probe") or self.method.trains == "means"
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
        spec = self.spec
        arguments = spec.model, self.kind, first, dtype, revision, prompt, training.blocks
        base = kept.base(spec.seed, *arguments)
        nudge = spec.nudge and (spec.nudge, spec.seed)
        self._source = base.revision, *arguments, nudge, spec.precision, spec.device
        if (spec.precision, spec.device) == ("bf16", "cpu"):  # where the fused kernel is slow
            base.model.set_attn_implementation("eager")
        if not training.dropout:
            models.remove_dropout(base.model)
        self.encoder = self._encoder(base)
        is_set = training.head in _SET_HEADS or self.method.trains == "means"
        prepare_head(base, pass_through=is_set)
        if training.head == "probe":
            base = open_pooler(base)
        base.model.to(self.device)
        return base

    @abstractmethod
    def _encoder(self, base: models.Base) -> Any:
        """Return what prepares this model's inputs."""

    def _adapt(self, base: models.Base) -> Any:
        return adapting.adapt(base, self.spec, self.task_type)

    def _find_head(self) -> Head:
        plain = [getattr(self.core, name) for name in find_heads(self.core)]
        return Head(self.core, plain if self.model is self.core else head_modules(self.core))

    def _find_lower(self) -> Lower | None:
        options: dict[str, Any] = self.spec.method.options
        layers = options.get("layers_to_transform")
        if layers is None or options.get("modules_to_save") or self.kind == "image_generation":
            return None
        return Lower.under(self.core, layers)

    def _enable_checkpointing(self) -> None:
        self.core.gradient_checkpointing_enable({"use_reentrant": False})

    def _autocast(self) -> torch.autocast:
        half = self.spec.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, half, self.keeps_casts)

    def on_device(self, batch: Batch) -> Batch:
        """Move a batch to the learner's device."""
        return {name: values.to(self.device) for name, values in batch.items()}

    def encode(self, rows: Dataset) -> Examples:
        """Do, once, all the work on a split that does not depend on what is trained."""
        data = self.spec.data.but(final_only=False)
        return kept.examples((self._source, data), rows, self.encoder.encode)

    @torch.no_grad()
    def lowered(self, examples: Examples) -> Examples:
        """Add the output of the frozen lower blocks to each row, if there are any and it fits."""
        lower, size = self._lower, 2 if self.spec.precision == "bf16" else 4
        if not lower or not kept.active():
            return examples
        if examples.tokens().sum() * self.core.config.hidden_size * size > kept.LARGEST:
            return examples

        def read(rows: Sequence[Row]) -> list[Any]:
            batch = self.on_device(self.collate(rows))
            if (found := lower.read(lambda: self._run_lower(batch))) is None:
                return [None] * len(rows)
            if "attention_mask" not in batch:
                return list(found.cpu())
            ends = batch["attention_mask"].sum(dim=1).tolist()
            return [row[:end].to("cpu", copy=True) for row, end in zip(found, ends, strict=True)]

        key = examples.key and (examples.key, len(lower.blocks))
        outputs, lower.rest = kept.get(
            key,
            lambda: (self._by_rows(examples, read, self._budget()), lower.rest),
            lambda found: sum(row.nbytes for row in found[0] if row is not None),
        )
        if any(output is None for output in outputs):
            return examples
        pairs = zip(examples.rows, outputs, strict=True)
        return Examples([{**row, "lower": output} for row, output in pairs], examples.truncated)

    def _run_lower(self, batch: Batch) -> object:
        """Send a training batch through the lower blocks, which is where the call is stopped."""
        return self._task_loss(self.net, batch)

    @abstractmethod
    def collate(self, rows: Sequence[Row]) -> Batch:
        """Build a training batch."""

    def _inputs(self, rows: Sequence[Row]) -> Batch:
        return self.encoder.collate(rows)

    def _batches(self, examples: Examples) -> Iterator[tuple[list[int], Batch]]:
        """Yield row numbers and their inputs, sorted by length so that little is padding."""
        lengths = [len(row.get("input_ids", ())) for row in examples.rows]
        order = np.argsort(lengths, kind="stable")[::-1].tolist()
        for start in range(0, len(order), _TASK_BATCH):
            picked = order[start : start + _TASK_BATCH]
            yield picked, self.on_device(self._inputs([examples.rows[at] for at in picked]))

    def _budget(self) -> int:
        return TOKENS // 4 if self.device.type == "cpu" else TOKENS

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
        examples, targets = self.lowered(examples), examples.targets()
        total = 0.0
        for part in grouped(examples.tokens(), self._budget() // 4):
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
        examples = self.lowered(examples)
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

    def _each(self, examples: Examples, answer: Callable[[Batch], Iterable[Any]]) -> list[Any]:
        """Answer each example, in large batches of like length."""

        def read(rows: Sequence[Row]) -> Iterable[Any]:
            return answer(self.on_device(self._inputs(rows)))

        return self._by_rows(examples, read, self._budget())

    @torch.no_grad()
    def _by_rows(
        self,
        examples: Examples,
        read: Callable[[Sequence[Row]], Iterable[Any]],
        budget: int,
        widths: np.ndarray | None = None,
        padding: float = PADDING,
    ) -> list[Any]:
        self.net.eval()
        answers: dict[int, Any] = {}
        with self._autocast():
            for picked in grouped(examples.tokens() if widths is None else widths, budget, padding):
                answers.update(zip(picked, read([examples.rows[at] for at in picked]), strict=True))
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
        self.task, self.trained_before = self.task + 1, True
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
