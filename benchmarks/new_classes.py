"""Accuracy after a sequence of new classes, with default configs under the stock ``Trainer``."""

from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
import transformers as tf
from datasets import Dataset
from peft import get_peft_model
from torch import Tensor
from torch.nn.functional import normalize

import adapterbook as ab
from adapterbook.data.loading import load
from adapterbook.methods.class_means import Moments
from adapterbook.notebooks.costs import Measurement
from adapterbook.runs.training.encoding import Images, Texts
from adapterbook.runs.training.models import fit_positions, load_base
from benchmarks.harness import MODELS, Bench

RATES, EPOCHS, BATCH, PIXELS = (1e-4, 3e-4, 1e-3), 2, 16, 56
#: The most training rows of a class. Some of Banking77's have fewer.
SHOTS = 50
CONFIGS = {"sd_lora": ab.SDLoraConfig, "pfd": ab.PFDConfig}
#: For each kind of input, the model and the data.
STREAMS: dict[str, Any] = {
    "text": ("minilm", {"name": "banking77", "tasks": 7}),
    "images": ("dinov2", {"name": "cifar100", "classes": 50, "tasks": 5, "shots": 30}),
}
Rows = list[dict[str, Any]]


class Stream:
    """A sequence of tasks, as a model's inputs."""

    def __init__(self, bench: Bench, kind: str) -> None:
        self.bench, (self.model, self.data) = bench, STREAMS[kind]
        if bench.smoke:
            name = "generated/texts" if kind == "text" else "generated/images"
            self.data = {"name": name, "classes": 4, "tasks": 2, "shots": 2}
        self.tasks = load(**self.data, test=True)
        base = self.base()
        self.encoder: Any = (
            Texts(base.processor, 128)
            if kind == "text"
            else Images(base.processor, base.model.config, None if bench.smoke else PIXELS)
        )
        self.train = [self.rows(_few(task.train)) for task in self.tasks]
        self.test = [row for task in self.tasks for row in self.rows(task.test)]

    def base(self) -> Any:
        """Load the model with the first task's classes, and seed what follows."""
        tf.set_seed(0)
        base = load_base(self.bench.name(self.model), MODELS[self.model][2], self.tasks[0].labels)
        if not self.bench.smoke:
            fit_positions(base.model, PIXELS)
        return base

    def rows(self, split: Dataset) -> Rows:
        """Encode a split."""
        rows = self.encoder.encode(split).rows
        return [row | {"label": label} for row, label in zip(rows, split["label"], strict=True)]

    def collate(self, rows: Rows) -> dict[str, Tensor]:
        """Make a batch."""
        return self.encoder.collate(rows) | {"labels": torch.tensor([r["label"] for r in rows])}

    @torch.no_grad()
    def read(self, rows: Rows, call: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """Return what ``call`` gives for each row, and the rows' labels."""
        rows = sorted(rows, key=lambda row: len(row.get("input_ids", ())))
        batches = [self.collate(rows[at : at + 64]) for at in range(0, len(rows), 64)]
        labels = torch.cat([batch.pop("labels") for batch in batches])
        return torch.cat([call(**batch) for batch in batches]), labels

    def measured(self, arms: dict[str, tuple[Tensor, Tensor]]) -> Measurement:
        """Turn each arm's logits and labels into its accuracy over all classes."""
        hits = {name: logits.argmax(1) == labels for name, (logits, labels) in arms.items()}
        rows = f"{sum(map(len, self.train))} training and {len(self.test)} test rows"
        setting = f"{self.bench.name(self.model)}, {self.data}, {rows}"
        samples = {name: [100 * int(hit.sum()) / len(hit)] for name, hit in hits.items()}
        return Measurement(name="accuracy", setting=setting, unit="percent", samples=samples)


def _few(split: Dataset) -> Dataset:
    drawn = pd.Series(list(split["label"])).sample(frac=1, random_state=0)
    return split.select(sorted(drawn.groupby(drawn).head(SHOTS).index))


def frozen(kind: str, bench: Bench) -> Iterator[Measurement]:
    """Class means on the model as it is: by plain cosine, and by the library's head."""
    stream = Stream(bench, kind)
    model, seen = stream.base().model.eval(), []
    output = [m for m in model.classifier.modules() if isinstance(m, torch.nn.Linear)][-1]
    output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    def features(**batch: Tensor) -> Tensor:
        tokens = model(**batch, output_hidden_states=True).hidden_states[-1]
        tokens = getattr(model.base_model, "layernorm", torch.nn.Identity())(tokens)
        mask = batch.get("attention_mask", torch.ones(tokens.shape[:2]))[..., None]
        return torch.cat([tokens[:, 0], (tokens * mask).sum(1) / mask.sum(1), seen.pop()], dim=1)

    train, labels = stream.read([row for task in stream.train for row in task], features)
    test, truth = stream.read(stream.test, features)
    width, arms = model.config.hidden_size, {}
    parts = {
        "first token": slice(width),
        "mean of tokens": slice(width, 2 * width),
        "head's input": slice(2 * width, None),
    }
    for name, part in parts.items():
        moments = Moments.of(train[:, part], labels, len(stream.tasks[-1].labels))
        arms[f"{name}, cosine"] = test[:, part] @ normalize(moments.means).T, truth
        arms[f"{name}, whitened"] = test[:, part] @ moments.rows().T, truth
    yield stream.measured(arms)


def trained(kind: str, method: str, bench: Bench) -> Iterator[Measurement]:
    """The guide's recipe, at each rate."""
    stream = Stream(bench, kind)
    yield stream.measured({f"{rate:g}": _learn(stream, method, rate) for rate in RATES})


def _learn(stream: Stream, method: str, rate: float) -> tuple[Tensor, Tensor]:
    model = get_peft_model(stream.base().model, CONFIGS[method]())
    for task, rows in zip(stream.tasks, stream.train, strict=True):
        if new := task.labels[model.config.num_labels :]:
            ab.next_task(model, labels=new)
        with TemporaryDirectory() as folder:
            args = tf.TrainingArguments(
                folder,
                learning_rate=rate,
                num_train_epochs=EPOCHS,
                per_device_train_batch_size=BATCH,
                remove_unused_columns=False,
                use_cpu=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            callbacks = [ab.Callback()]
            tf.Trainer(model, args, stream.collate, rows, callbacks=callbacks).train()
    return stream.read(stream.test, lambda **batch: model.eval()(**batch).logits)
