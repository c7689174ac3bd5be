"""A model under one method, with all that depends on the kind of task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from transformers import GenerationConfig, LogitsProcessorList

import adapterbook as ab
from adapterbook.data.cutting import label_array
from adapterbook.data.task import Kind, Task
from adapterbook.errors import InputError
from adapterbook.methods.bridge import head_modules, method_of
from adapterbook.methods.heads import GrowingHead, GrowingLinear
from adapterbook.methods.targets import find_heads
from adapterbook.runs.files import damaged
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.training import adapting, encoding, models, process
from adapterbook.runs.training.encoding import IGNORE, Batch, Examples, Row, crop_and_flip
from adapterbook.runs.training.models import Base


def answer_loss(model: Any, output_layer: nn.Module, batch: Batch, *, routed: bool) -> Tensor:
    """Return the model's own loss, computing logits only where an answer token is predicted.

    In a small model the output layer is a good part of the work, and most tokens are prompt.

    Args:
        model: A decoder-only model, wrapped or not.
        output_layer: Its projection onto the vocabulary.
        batch: ``input_ids``, ``attention_mask`` and ``labels``.
        routed: Whether the model routes on its prompt, whose end it can no longer read from labels.
    """
    inputs = dict(batch)
    labels = inputs.pop("labels")
    if routed:
        inputs["prompt_mask"] = (labels == IGNORE) & inputs["attention_mask"].bool()
    targets = labels[:, 1:]
    wanted = targets != IGNORE

    def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0][:, :-1][wanted][None]  # (1, answer tokens, width)

    with output_layer.register_forward_pre_hook(select):
        logits = model(**inputs, use_cache=False).logits
    return cross_entropy(logits[0].float(), targets[wanted])


class HeadOnly(nn.Module):
    """A model's head, which reads stored features in place of the model's inputs."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(features)}


def collate(rows: Sequence[Row]) -> Batch:
    """Batch stored features."""
    return {"features": torch.stack([row["features"] for row in rows])}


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


#: A fixed head's logits are about this multiple of the cosine to each class's mean.
_SHARPNESS = 20.0


def _linears(modules: list[nn.Module]) -> list[Any]:
    inside = (layer for module in modules for layer in module.modules())
    return [layer for layer in inside if isinstance(layer, nn.Linear | GrowingLinear)]


@torch.no_grad()
def prepare_head(base: Base, *, pass_through: bool) -> None:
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


class Head:
    """The trained copy of a model's head. A model that generates has an empty one.

    Args:
        model: The PEFT model or, in full fine-tuning, ``core`` itself.
        core: The Transformers model.
    """

    def __init__(self, model: Any, core: Any) -> None:
        self._model, self._core = model, core
        plain = [getattr(core, name) for name in find_heads(core)]
        self.modules: list[nn.Module] = plain if model is core else head_modules(core)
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

    def next_task(self, new_classes: int, *, continual: bool) -> None:
        """Grow the head. Every method gets the continual ones' frozen rows and masked loss."""
        if continual:
            ab.next_task(self._model, new_classes)
        elif new_classes:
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


_EVAL_BATCH, _LOSS_BATCH = 32, 8


class Diverged(Exception):
    """The loss, the weights or the outputs are no longer finite."""


def _finite(tokens: Tensor, scores: Tensor) -> Tensor:
    """Stop a generation whose scores are NaN, which would otherwise pass for a bad answer."""
    if scores.isnan().any():
        raise Diverged
    return scores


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


def _check(spec: Spec, problem: Problem) -> None:
    """Refuse a head or an augmentation that does not suit the data."""
    head, kind = spec.training.head, problem.kind
    if not problem.labels and (head != "trained" or spec.method.name == "class_means"):
        what = "Prompts" if head == "prompts" else "Class means"
        raise InputError(f"{what} need classes, and this task is {kind}.")
    if head in ("fixed", "prompts") and (
        len(problem.classes) > 1 or spec.method.name == "class_means"
    ):
        raise InputError(f"head={head!r} suits neither sequences nor class_means. Use 'means'.")
    if spec.training.zero_rows and (head != "trained" or not problem.labels):
        raise InputError("zero_rows needs classes, and head='trained'. Leave it out.")
    if spec.training.augment and kind != "image_classification":
        raise InputError(f"augment crops images, and this task is {kind}. Leave it out.")
    if spec.training.replay and kind != "generation":
        raise InputError(f"replay needs answers in text, and this task is {kind}. Leave it out.")
    if spec.training.refit_means and spec.method.name != "pfd":
        raise InputError(f"refit_means is for PFD, not {spec.method.name}. Leave it out.")


class Learner:
    """A model in its first task.

    Attributes:
        model: What is saved: a PEFT model or, in full fine-tuning, a plain one.
        net: What is trained and scored: the model or, on a frozen backbone, its head alone.
        own: The model's method, if that is of this package and not of PEFT.
    """

    own: Any = None

    def __init__(self, spec: Spec, problem: Problem, revision: str | None = None) -> None:
        self.spec, self.problem, self.kind, self.task = spec, problem, problem.kind, 0
        self.method = METHODS[spec.method.name]
        self.device = process.join(spec.device)
        self.frozen = spec.method.name in ("frozen", "class_means")
        self.by_means = spec.method.name == "class_means" or spec.training.head == "means"
        _check(spec, problem)
        fixed, prompted = spec.training.head == "fixed", spec.training.head == "prompts"
        headless = fixed or prompted or self.kind == "generation"
        idle = spec.method.name == "class_means" or (self.frozen and headless)
        self.steps = 0 if idle else spec.training.steps

        # Full fine-tuning keeps float32 weights, since its steps would vanish in bf16.
        half = spec.precision == "bf16" and spec.method.name != "full"
        first = problem.labels[: problem.classes[0]] if problem.classes else ()
        process.reseed(spec.seed, "head")
        dtype = torch.bfloat16 if half else torch.float32
        prompt = spec.training.prompt if prompted else None
        base = models.load_base(spec.model, self.kind, first, dtype, revision, prompt)
        self.revision, self.core = base.revision, base.model
        if not spec.training.dropout:
            models.remove_dropout(base.model)
        self.encoder = self._encoder(base)
        prepare_head(base, pass_through=fixed or spec.method.name == "class_means")
        self.core.to(self.device)
        process.reseed(spec.seed, "adapter")
        self._adapt(base)
        self.own = method_of(self.model)
        if spec.training.zero_rows:
            self.head.clear()

    def _adapt(self, base: models.Base) -> None:
        spec = self.spec
        self.model = self.net = adapting.adapt(base, spec, self.kind)
        self.head = Head(self.model, self.core)
        if spec.training.checkpointing:
            self.core.gradient_checkpointing_enable({"use_reentrant": False})
        if self.frozen and not (spec.training.augment and self.steps) and self._head_suffices():
            self.net = HeadOnly(self.head.modules[0])

    def _encoder(self, base: models.Base) -> Any:
        data, config = self.spec.data, base.model.config
        if self.kind == "image_classification":
            settings = base.processor | ({} if data.normalise else {"do_normalize": False})
            images = encoding.Images(settings, config, data.image_size)
            models.fit_positions(base.model, images.size)
            return images
        if self.kind != "generation":
            return encoding.Texts(base.processor, data.max_length)
        # No sampling, whatever the checkpoint prefers.
        base.model.generation_config = GenerationConfig(
            num_beams=data.beams,
            eos_token_id=base.processor.eos_token_id,
            pad_token_id=base.processor.pad_token_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        )
        return encoding.Prompts(base.processor, config, data)

    def _head_suffices(self) -> bool:
        """Say whether all that trains is one head, whose stored input gives the model's logits."""
        if len(self.head.modules) != 1 or self.sizes()["trainable"]:
            return False
        if self.kind == "image_classification":
            return True
        rows = self.encoder.encode(Dataset.from_dict({"text": ["a longer text", "a"]})).rows
        self.model.eval()
        with torch.no_grad(), self._autocast():
            (head,), batch = self.head.modules, self._on_device(self.encoder.collate(rows))
            stored, logits = read_by(head, self.model, batch)
            return torch.allclose(head(stored), logits, rtol=0.02, atol=1e-5)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.spec.precision == "bf16")

    def _on_device(self, batch: Batch) -> Batch:
        return {name: values.to(self.device) for name, values in batch.items()}

    def _inputs(self, rows: Sequence[Row]) -> Batch:
        return collate(rows) if "features" in rows[0] else self.encoder.collate(rows)

    def _batches(self, examples: Examples) -> Iterator[tuple[list[int], Batch]]:
        """Yield row numbers and their inputs, sorted by length so that little is padding."""
        lengths = [len(row.get("input_ids", ())) for row in examples.rows]
        order = np.argsort(lengths, kind="stable")[::-1].tolist()
        for start in range(0, len(order), _EVAL_BATCH):
            picked = order[start : start + _EVAL_BATCH]
            yield picked, self._on_device(self._inputs([examples.rows[at] for at in picked]))

    def inputs(self, examples: Examples) -> Iterator[Batch]:
        """Yield batches of the examples' inputs, without their answers, in no set order."""
        return (batch for _, batch in self._batches(examples))

    def _read_by(self, layer: nn.Module, net: nn.Module, examples: Examples) -> Tensor:
        def read(batch: Batch) -> Tensor:
            return read_by(layer, net, batch)[0].to("cpu", copy=True)

        net.eval()
        return torch.stack(self._each(examples, read))

    def encode(self, rows: Dataset) -> Examples:
        """Do, once, all the work on a split that does not depend on what is trained."""
        examples: Examples = self.encoder.encode(rows)
        if self.net is not self.model:
            stored = self._read_by(self.head.modules[0], self.model, examples)
            examples.rows = [{"features": row} for row in stored]
        if "label" in rows.column_names and self.kind != "generation":
            labels = label_array(rows)
            if self.kind == "regression":
                labels = (labels - self.problem.offset) / self.problem.scale
            for row, label in zip(examples.rows, labels.tolist(), strict=True):
                row["label"] = label
        return examples

    def collate(self, rows: Sequence[Row]) -> Batch:
        """Build a training batch."""
        if self.kind == "generation":
            return self.encoder.with_answers(rows)
        return {**self._inputs(rows), "labels": torch.tensor([row["label"] for row in rows])}

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        """Return the mean loss of ``net``, which is this learner's as a trainer wrapped it."""
        if self.spec.training.augment:  # here, where the step has seeded the generator
            batch = {**batch, "pixel_values": crop_and_flip(batch["pixel_values"])}
        return self._loss(net, batch) + (self.own.penalty() if self.own else 0.0)

    def _loss(self, net: nn.Module, batch: Batch) -> Tensor:
        with self._autocast():
            if self.kind == "generation" and self.encoder.causal:
                routed = self.spec.method.name in ("pfd", "sapt")
                return answer_loss(net, self.core.get_output_embeddings(), batch, routed=routed)
            if self.net is self.model:
                return net(**batch).loss
            logits, labels = net(batch["features"])["logits"].float(), batch["labels"]
        if self.kind == "regression":
            return mse_loss(logits[:, 0], labels)
        return cross_entropy(logits[:, self.head.closed :], labels - self.head.closed)

    @torch.no_grad()
    def mean_loss(self, examples: Examples) -> float:
        """Return the loss for each example or, in generation, for each token of the answers."""
        self.net.eval()
        rows = [examples.rows[at] for at in np.argsort(examples.lengths(), kind="stable")]
        total = count = 0.0
        for start in range(0, len(rows), _LOSS_BATCH):
            part = rows[start : start + _LOSS_BATCH]
            size = sum(len(row.get("answer", [0])) for row in part)
            total += size * self._loss(self.net, self._on_device(self.collate(part))).item()
            count += size
        if not np.isfinite(total):
            raise Diverged
        return total / count

    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        """Return a class number, a value or a text for each example."""
        if self.kind != "generation":
            return self._decide(self.logits(examples))
        limit = new_tokens or self.spec.data.max_answer_length
        return self._each(examples, lambda batch: self._generate(batch, limit))

    def logits(self, examples: Examples) -> Tensor:
        """Return the head's outputs, in float64."""
        return torch.stack(self._each(examples, lambda b: self.net(**b)["logits"].cpu().double()))

    @torch.no_grad()
    def _each(self, examples: Examples, answer: Callable[[Batch], Iterable[Any]]) -> list[Any]:
        self.net.eval()
        answers: dict[int, Any] = {}
        with self._autocast():
            for picked, batch in self._batches(examples):
                answers.update(zip(picked, answer(batch), strict=True))
        return [answers[at] for at in range(len(answers))]

    def _decide(self, logits: Tensor) -> list[Any]:
        if not logits.isfinite().all():
            raise Diverged
        if self.kind == "regression":
            return (self.problem.offset + self.problem.scale * logits[:, 0]).tolist()
        return logits.argmax(dim=1).tolist()

    def _generate(self, batch: Batch, limit: int) -> list[str]:
        tokens = self.model.generate(
            **batch,
            max_new_tokens=limit,
            do_sample=False,
            use_cache=True,
            logits_processor=LogitsProcessorList([_finite]),
        )
        new = tokens[:, batch["input_ids"].shape[1] if self.encoder.causal else 1 :]
        texts = self.encoder.tokenizer.batch_decode(new, skip_special_tokens=True)
        return [text.strip() for text in texts]

    def head_inputs(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Return what the head's output layer reads of each example, and their labels."""
        labels = torch.tensor([row["label"] for row in examples.rows])
        return self._read_by(self.head.output, self.net, examples), labels

    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        """Prepare to train a task, given its training examples."""
        if self.spec.training.head == "fixed":
            if not resumed:
                self.head.fix(*self.head_inputs(examples))
            for weight in self.head.weights():
                weight.requires_grad_(False)

    def end_task(self, examples: Examples) -> None:
        """Finish a task, given its training examples."""
        with self._autocast():
            if self.spec.training.refit_means:
                ab.fit_means(self.model, self.inputs(examples))
            if self.own:
                self.own.end_task(self.inputs(examples))
        if self.by_means:
            earlier = self.problem.classes[: self.task].count(self.problem.classes[self.task])
            self.head.set_means(*self.head_inputs(examples), earlier)

    def next_task(self) -> None:
        """Open the next task."""
        self.task += 1
        classes = self.problem.classes
        process.reseed(self.spec.seed, "task", self.task)
        new = classes[self.task] - classes[self.task - 1] if classes else 0
        self.head.next_task(new, continual=self.method.continual)
        if new and self.spec.training.zero_rows:
            self.head.clear()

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
            self.model.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card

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
