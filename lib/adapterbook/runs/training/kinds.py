"""Runs a class-incremental baseline through the one training path."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from adapterbook.baselines.incremental.base import Data, Images, Memos
from adapterbook.errors import InputError
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import adapting, process
from adapterbook.runs.training.encoding import Batch, Examples, Row
from adapterbook.runs.training.learner import Diverged, Head, Learner, Problem
from adapterbook.runs.training.models import Base

_WEIGHTS = "baseline.safetensors"


class Baseline(Learner):
    """A learner whose method has its own head, and its own work at each end of a task."""

    def __init__(self, spec: Spec, problem: Problem, revision: str | None = None) -> None:
        name = spec.method.name
        if problem.kind != "image_classification":
            raise InputError(f"{name} classifies images, and this task is {problem.kind}.")
        if spec.training.head != "trained":
            raise InputError(f"{name} has its own head. Leave head out.")
        super().__init__(spec, problem, revision)

    def _adapt(self, base: Base) -> None:
        self.model = self.net = adapting.baseline(self.spec).on(base.model, self.spec.data.tasks)
        self.model.backbone.checkpointing = self.spec.training.checkpointing
        self.head = Head(self.model, self.core)
        self.head.modules = [self.model.head]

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
        process.reseed(self.spec.seed, stage, self.task)
        shuffled = Examples([examples.rows[at] for at in torch.randperm(len(examples.rows))])

        def batches() -> Iterator[Images]:
            for picked, batch in self._batches(shuffled):
                labels = torch.tensor([shuffled.rows[at]["label"] for at in picked])
                memos: Any = batch["memos"]
                yield Images(batch["pixel_values"], labels.to(self.device), memos)

        return batches

    @torch.no_grad()
    def begin_task(self, examples: Examples, *, resumed: bool) -> None:
        data = self._data(examples, "begin")
        self.model.warm(data)
        if not resumed:
            self.model.begin_task(data)

    @torch.no_grad()
    def end_task(self, examples: Examples) -> None:
        try:
            self.model.end_task(self._data(examples, "end"))
        except torch.linalg.LinAlgError as error:  # the features are no longer finite
            raise Diverged from error

    def next_task(self) -> None:
        classes = self.problem.classes
        if (new := classes[self.task + 1] - classes[self.task]) <= 0:
            raise InputError(f"{self.spec.method.name} needs new classes in every task.")
        process.reseed(self.spec.seed, "task", self.task + 1)
        self.model.next_task(new)
        if self.spec.training.zero_rows:
            self.head.clear()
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
        save_file(stored, folder / _WEIGHTS)

    def load_weights(self, folder: Path, task: int = 0) -> None:
        path = folder / _WEIGHTS
        try:
            self.model.restore(load_file(path))
        except (OSError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is missing, cut short or made for another model.") from error
        self._follow()
