"""One learner for each kind of task. That of diffusion models is in ``notebooks/coto``."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import DynamicLayer, GenerationConfig, LogitsProcessorList

import adapterbook as ab
from adapterbook.baselines.incremental.base import Data, Images, Memos, gather
from adapterbook.data.cutting import label_array
from adapterbook.errors import InputError
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import adapting, encoding, kept, models, process
from adapterbook.runs.training.encoding import IGNORE, PADDING, Batch, Examples, Row, grouped
from adapterbook.runs.training.head import Head, read_by
from adapterbook.runs.training.learner import TOKENS, Diverged, Learner, Problem, finite
from adapterbook.runs.training.lower import with_lower
from adapterbook.runs.training.probing import Probe

_BASELINE_WEIGHTS = "baseline.safetensors"


class HeadOnly(nn.Module):
    """A model's head, which reads stored features in place of the model's inputs."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(features)}


class Predictor(Learner):
    """A model that answers through a head. Unless a subclass says otherwise, it reads text.

    With a frozen backbone, each example passes through it once, and the head trains on the result.
    """

    task_type: str | None = "SEQ_CLS"

    def __init__(self, spec: Spec, problem: Problem, revision: str | None = None) -> None:
        super().__init__(spec, problem, revision)
        inputs_vary = spec.training.augment and self.steps
        one_head = len(self.head.modules) == 1 and not self.sizes()["trainable"]
        if spec.training.head == "probe":
            self.probe = Probe(self)
        elif self.frozen and one_head and not inputs_vary and self._head_suffices():
            self.net = HeadOnly(self.head.modules[0])

    def _head_suffices(self) -> bool:
        """Say whether the head's stored input gives the model's logits."""
        rows = self.encoder.encode(Dataset.from_dict({"text": ["a longer text", "a"]})).rows
        self.model.eval()
        with torch.no_grad(), self._autocast():
            (head,), batch = self.head.modules, self.on_device(self.encoder.collate(rows))
            stored, logits = read_by(head, self.model, batch)
            return torch.allclose(head(stored), logits, rtol=0.02, atol=1e-5)

    def _encoder(self, base: models.Base) -> Any:
        return encoding.Texts(base.processor, self.spec.data.max_length)

    def encode(self, rows: Dataset) -> Examples:
        examples = super().encode(rows)
        if self.net is not self.model:
            stored = kept.get(
                examples.key and (examples.key, "features", self.spec.seed),  # it draws a pooler
                lambda: self._read_by(self.head.modules[0], self.model, examples),
                lambda features: features.nbytes,
            )
            examples.rows = [{"features": row} for row in stored]
        if "label" in rows.column_names:
            for row, label in zip(examples.rows, self._labels(rows).tolist(), strict=True):
                row["label"] = label
        return examples

    def _labels(self, rows: Dataset) -> np.ndarray:
        return label_array(rows)

    def _inputs(self, rows: Sequence[Row]) -> Batch:
        if "features" in rows[0]:
            return {"features": torch.stack([row["features"] for row in rows])}
        return with_lower(super()._inputs(rows), rows)

    def collate(self, rows: Sequence[Row]) -> Batch:
        return {**self._inputs(rows), "labels": torch.tensor([row["label"] for row in rows])}

    def _task_loss(self, net: nn.Module, batch: Batch) -> Tensor:
        with self._autocast():
            if self.net is self.model:
                return net(**batch).loss
            logits = net(batch["features"])["logits"].float()
        return self._head_loss(logits, batch["labels"])

    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        if self.probe:
            self.probe.begin_task(examples, resumed)
        super().begin_task(examples, resumed=resumed)

    def end_task(self, examples: Examples) -> None:
        super().end_task(examples)
        if self.probe:
            self.probe.end_task(examples)

    def _open_task(self, new_classes: int) -> None:
        if not self.probe:
            super()._open_task(new_classes)
        elif new_classes:  # the probe opens a continual method's task, once it has seen the rows
            self.head.widen(self.problem.labels[: self.problem.classes[self.task]])

    @abstractmethod
    def _head_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss that the whole model would compute from these logits."""


class Regressor(Predictor):
    """Gives a text a number. It trains on standardised targets."""

    def _labels(self, rows: Dataset) -> np.ndarray:
        return (label_array(rows) - self.problem.offset) / self.problem.scale

    def _head_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return mse_loss(logits[:, 0], labels)

    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        outputs = finite(self.logits(examples))[:, 0]
        return (self.problem.offset + self.problem.scale * outputs).tolist()


class Classifier(Predictor):
    """Gives a text a class, by a head that trains or is set to the classes' means."""

    takes: ClassVar[tuple[str, ...]] = ("zero_rows",)

    def _check(self) -> None:
        super()._check()
        head, in_turn = self.spec.training.head, len(self.problem.classes) > 1
        if head in ("fixed", "prompts") and (in_turn or self.method.trains == "means"):
            raise InputError(f"head={head!r} suits neither sequences nor class_means. Use 'means'.")
        if self.spec.training.zero_rows and head != "trained":
            raise InputError("zero_rows needs head='trained'. Leave it out.")
        if self.spec.method.options.get("head") == "means" and head != "trained":
            raise InputError(
                f"The option head='means' replaces the training's head={head!r}. Leave one out."
            )

    def _head_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits[:, self.head.closed :], labels - self.head.closed)

    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        return finite(self.logits(examples)).argmax(dim=1).tolist()

    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        head = self.spec.training.head
        if head == "fixed" and not resumed:
            self.head.anchor(*self.head_inputs(examples), first=True)
        if head == "anchored" and not resumed:
            self.head.anchor(*self._taught(examples), first=not self.task)
        for weight in self.head.weights() if head in ("fixed", "anchored") else ():
            weight.requires_grad_(False)
        super().begin_task(examples, resumed=resumed)
        if self.spec.method.options.get("head") == "means":  # as ``Callback`` does
            rows = self.lowered(examples).rows
            parts = grouped(examples.tokens(), self._budget())
            with self._autocast():
                batches = (self.collate([rows[at] for at in part]) for part in parts)
                ab.fit_means(self.model, map(self.on_device, batches))

    def _taught(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Return the features that the loss reads of a task's examples, and their labels."""
        return self.head_inputs(self.lowered(examples))

    def end_task(self, examples: Examples) -> None:
        super().end_task(examples)
        if self.spec.training.head == "anchored":
            self.head.anchor(*self._taught(examples), first=False)
        if self.spec.training.head == "means" or self.method.trains == "means":
            earlier = self.problem.classes[: self.task].count(self.problem.classes[self.task])
            self.head.set_means(*self.head_inputs(examples), earlier)


class ImageClassifier(Classifier):
    """Gives an image a class."""

    takes = ("zero_rows", "augment")
    task_type = None

    def _head_suffices(self) -> bool:
        return True

    def _encoder(self, base: models.Base) -> Any:
        data = self.spec.data
        settings = base.processor | ({} if data.normalise else {"do_normalize": False})
        images = encoding.Images(settings, base.model.config, data.image_size)
        models.fit_positions(base.model, images.size)
        return images

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        if self.spec.training.augment:  # here, since only training sees crops
            batch = {**batch, "pixel_values": encoding.crop_and_flip(batch["pixel_values"])}
        return super().loss(net, batch)


class Baseline(ImageClassifier):
    """A class-incremental baseline, which has its own head and its own work at a task's ends."""

    def _check(self) -> None:
        name = self.spec.method.name
        if self.kind != "image_classification":
            raise InputError(f"{name} classifies images, and this task is {self.kind}.")
        allowed = ("trained", "anchored") if adapting.baseline(self.spec).linear else ("trained",)
        if (head := self.spec.training.head) not in allowed:
            raise InputError(f"{name} has its own head, and cannot take {head!r}. Leave head out.")
        super()._check()

    def _adapt(self, base: models.Base) -> Any:
        layers = self.spec.method.options.get("layers_to_transform")
        return adapting.baseline(self.spec).on(base.model, self.spec.data.tasks, layers)

    def _find_head(self) -> Head:
        return Head(self.core, [self.model.head])

    def _run_lower(self, batch: Batch) -> object:
        return self.model.backbone.stem(batch["pixel_values"])

    def _enable_checkpointing(self) -> None:
        self.model.backbone.checkpointing = True

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)  # the backbone does its own

    def _inputs(self, rows: Sequence[Row]) -> Batch:
        memos: Any = Memos([row.setdefault("memo", {}) for row in rows])
        return {**super()._inputs(rows), "memos": memos}

    def collate(self, rows: Sequence[Row]) -> Batch:
        batch = super().collate(rows)
        if self.spec.training.augment:  # each step sees other pictures
            del batch["memos"]
        return batch

    def _data(self, examples: Examples, stage: str) -> Data:
        """Prepare for a stage outside training, which is the same on every rank."""
        self.model.eval()
        examples = self.lowered(examples)
        process.reseed(self.spec.seed, stage, self.task)
        shuffled = Examples([examples.rows[at] for at in torch.randperm(len(examples.rows))])

        def batches() -> Iterator[Images]:
            for picked, batch in self._batches(shuffled):
                labels = torch.tensor([shuffled.rows[at]["label"] for at in picked])
                memos: Any = batch["memos"]
                yield Images(
                    batch["pixel_values"], labels.to(self.device), memos, batch.get("lower")
                )

        return batches

    @torch.no_grad()
    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        data = self._data(examples, "begin")
        self.model.warm(data)
        if not resumed:
            self.model.begin_task(data)
        super().begin_task(examples, resumed=resumed)

    def _taught(self, examples: Examples) -> tuple[Tensor, Tensor]:
        data = self._data(examples, "anchor")
        features, labels = gather(data, self.model.train().features)
        return features.cpu(), labels.cpu()

    @torch.no_grad()
    def end_task(self, examples: Examples) -> None:
        super().end_task(examples)
        try:
            self.model.end_task(self._data(examples, "end"))
        except torch.linalg.LinAlgError as error:  # the features are no longer finite
            raise Diverged from error

    def _open_task(self, new_classes: int) -> None:
        if new_classes <= 0:
            raise InputError(f"{self.spec.method.name} needs new classes in every task.")
        self.model.next_task(new_classes)
        self._follow()

    def _follow(self) -> None:
        self.task = self.model.task
        self.steps = self.spec.training.steps if self.model.trains else 0

    def sizes(self) -> dict[str, int]:
        kept = sum(tensor.numel() for tensor in self.model.statistics())
        return super().sizes() | {"statistics": kept}

    def save_weights(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stored = {name: t.detach().cpu().contiguous() for name, t in self.model.stored().items()}
        save_file(stored, folder / _BASELINE_WEIGHTS)

    def load_weights(self, folder: Path, task: int = 0) -> None:
        path = folder / _BASELINE_WEIGHTS
        try:
            self.model.restore(load_file(path))
        except (OSError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is missing, cut short or made for another model.") from error
        self._follow()


class Writer(Learner):
    """Answers a prompt in text, with a decoder or with an encoder and a decoder."""

    takes = ("replay",)

    def _encoder(self, base: models.Base) -> Any:
        return encoding.Prompts(base.processor, base.model.config, self.spec.data)

    def _adapt(self, base: models.Base) -> Any:
        # No sampling, whatever the checkpoint prefers.
        base.model.generation_config = GenerationConfig(
            num_beams=self.spec.data.beams,
            eos_token_id=base.processor.eos_token_id,
            pad_token_id=base.processor.pad_token_id,
            decoder_start_token_id=getattr(base.model.config, "decoder_start_token_id", None),
        )
        self.task_type = "CAUSAL_LM" if self.encoder.causal else "SEQ_2_SEQ_LM"
        return super()._adapt(base)

    def collate(self, rows: Sequence[Row]) -> Batch:
        return with_lower(self.encoder.with_answers(rows), rows)

    def _task_loss(self, net: nn.Module, batch: Batch) -> Tensor:
        with self._autocast():
            if not self.encoder.causal:
                return net(**batch).loss
            output_layer = self.core.get_output_embeddings()
            return answer_loss(net, output_layer, batch, routed=self.method.routed)

    def row_losses(self, examples: Examples) -> Tensor:
        """Return each example's loss, summed over the tokens of its answer."""

        def read(rows: Sequence[Row]) -> list[Tensor]:
            batch, layer = self.on_device(self.collate(rows)), self.core.get_output_embeddings()
            if self.encoder.causal:
                routed = self.method.routed
                tokens = answer_loss(self.net, layer, batch, routed=routed, reduction="none")
            else:
                wanted = batch["labels"] != IGNORE
                logits = self.net(**batch).logits[wanted].float()
                tokens = cross_entropy(logits, batch["labels"][wanted], reduction="none")
            return [row.sum() for row in tokens.cpu().split([len(r["answer"]) for r in rows])]

        return finite(torch.stack(self._by_rows(self.lowered(examples), read, self._budget() // 4)))

    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        limit = new_tokens or self.spec.data.max_answer_length
        beams = self.spec.data.beams
        # A row can leave its batch once it has ended, unless beams or routes are tied to its place.
        leaving = self.encoder.causal and beams == 1 and not self.method.routed

        def read(rows: Sequence[Row]) -> list[str]:
            batch = self.on_device(self._inputs(rows))
            if leaving:
                new: Any = self._in_stages(batch, limit)
            else:
                start = batch["input_ids"].shape[1] if self.encoder.causal else 1
                new = self._generate(batch, limit).sequences[:, start:]
            texts = self.encoder.tokenizer.batch_decode(new, skip_special_tokens=True)
            return [text.strip() for text in texts]

        widths = np.array([len(row["input_ids"]) + limit for row in examples.rows])
        # A step has a fixed cost, so a batch that soon shrinks is worth more padding.
        return self._by_rows(examples, read, TOKENS // beams, widths, 0.33 if leaving else PADDING)

    def _generate(self, inputs: dict[str, Any], limit: int) -> Any:
        return self.model.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=False,
            use_cache=True,
            return_dict_in_generate=True,
            logits_processor=LogitsProcessorList([_stop_at_nan]),
        )

    def _in_stages(self, batch: Batch, limit: int) -> list[list[int]]:
        """Return each row's new tokens. After 8, 16, 32 and so on, those that have ended leave."""
        inputs: dict[str, Any] = dict(batch)
        rows, done = torch.arange(len(batch["input_ids"])), 0
        replies: list[list[int]] = [[] for _ in rows]
        while done < limit and len(rows):
            count = min(max(done, 8), limit - done)
            made = self._generate(inputs, count)
            new, done = made.sequences[:, inputs["input_ids"].shape[1] :], done + count
            for row, tokens in zip(rows.tolist(), new.tolist(), strict=True):
                replies[row] += tokens
            (left,) = (new != self.encoder.tokenizer.eos_token_id).all(dim=1).nonzero(as_tuple=True)
            mask = torch.cat([inputs["attention_mask"], torch.ones_like(new)], dim=1)
            inputs = {"input_ids": made.sequences[left], "attention_mask": mask[left]}
            rows, cache = rows[left.cpu()], made.past_key_values
            # Any other kind of cache is built again.
            if {type(layer) for layer in getattr(cache, "layers", ())} == {DynamicLayer}:
                cache.batch_select_indices(left)
                inputs["past_key_values"] = cache
        return replies


def _stop_at_nan(tokens: Tensor, scores: Tensor) -> Tensor:
    """Stop a generation whose scores are NaN, which would otherwise pass for a bad answer."""
    if scores.isnan().any():
        raise Diverged
    return scores


def answer_loss(
    model: Any, output_layer: nn.Module, batch: Batch, *, routed: bool, reduction: str = "mean"
) -> Tensor:
    """Return the model's own loss, computing logits only where an answer token is predicted.

    In a small model the output layer is a good part of the work, and most tokens are prompt.

    Args:
        model: A decoder-only model, wrapped or not.
        output_layer: Its projection onto the vocabulary.
        batch: ``input_ids``, ``attention_mask`` and ``labels``.
        routed: Whether the model routes on its prompt, whose end it can no longer read from labels.
        reduction: ``none`` gives each answer token's loss, row after row.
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
    return cross_entropy(logits[0].float(), targets[wanted], reduction=reduction)
