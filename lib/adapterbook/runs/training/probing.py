"""A head that is a linear probe: fitted before a task, and fixed while the adapter trains."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

import adapterbook as ab
from adapterbook.errors import InputError
from adapterbook.methods.class_means import Moments
from adapterbook.runs.files import damaged, write_whole
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.fitting import Sketch, logistic, ridge
from adapterbook.runs.training.learner import Learner, finite

FILE = "sketch.safetensors"


class Probe:
    """Sets a learner's head, for ``head="probe"``.

    Attributes:
        sketch: What is kept of the features of the tasks that have ended.
        shared: A file through which runs on the same rows share the frozen model's probe.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.sketch: Sketch | None = None
        self.shared: Path | None = None
        #: The open task's features, as of when the sketch was last brought up to date.
        self._seen: Tensor | None = None

    def begin_task(self, examples: Examples, resumed: bool) -> None:
        """Fit the head to the model as it is, and freeze it."""
        learner = self.learner
        if not resumed:
            first = self.sketch is None and not learner.task
            if learner.method.continual and learner.trained_before and learner.steps:
                self._read(examples)  # opening a task may itself move the features
                ab.next_task(learner.model)
            if first and self.shared and learner.steps and not damaged([self.shared]):
                learner.head.set(**load_file(self.shared))
            else:
                rows = self._fit(examples, self._read(examples))
                if first and self.shared and learner.frozen:
                    write_whole(self.shared, save(rows))
        for module in (*learner.head.modules, getattr(learner.core.base_model, "pooler", None)):
            if module is not None:
                module.requires_grad_(False)

    def end_task(self, examples: Examples) -> None:
        """Follow what training has changed, and add the task to the sketch."""
        learner, x = self.learner, self._seen
        keeps = learner.spec.training.sketch
        # A fixed head would leave earlier classes behind, and a number at the wrong scale.
        refits = learner.steps and (self.sketch is not None or not learner.problem.labels)
        if refits or (keeps and (learner.steps or x is None)):
            x = self._read(examples)
        if x is not None and refits:
            self._fit(examples, x)
        if x is not None and keeps:
            self.sketch = self._joined(examples, x)
        self._seen = None

    def _read(self, examples: Examples) -> Tensor:
        """Take the rows' features, and move the sketch as they have moved."""
        x, targets = self.learner.head_inputs(self.learner.lowered(examples))
        x = finite(x.float())
        if not self.learner.problem.labels:
            x = torch.cat([x, targets.float()[:, None]], dim=1)
        if self.sketch is not None and self._seen is not None:
            self.sketch = self.sketch.moved(self._seen, x)
        self._seen = x
        return x

    def _joined(self, examples: Examples, x: Tensor) -> Sketch:
        classes = self.learner.problem.labels
        labels = torch.tensor([row["label"] if classes else 0 for row in examples.rows])
        return Sketch.of(x, labels, self.learner.head.output.out_features, self.sketch)

    def _fit(self, examples: Examples, x: Tensor) -> dict[str, Tensor]:
        head = self.learner.head
        intercept = head.output.bias is not None
        if self.learner.problem.labels:
            labels = torch.tensor([row["label"] for row in examples.rows])
            weight, bias = logistic(x, labels, head.output.out_features, self.sketch, intercept)
        else:
            weight, bias = ridge(self._joined(examples, x), intercept)
        head.set(weight, bias)
        return {"weight": weight.contiguous(), "bias": bias.contiguous()}

    def save(self, folder: Path) -> None:
        """Write the sketch. Only a checkpoint within a task holds any single row's features."""
        if self.sketch is not None:
            tensors = {**self.sketch.moments._asdict(), "spreads": self.sketch.spreads}
            if self._seen is not None:
                tensors["seen"] = self._seen
            write_whole(folder / FILE, save({n: t.contiguous() for n, t in tensors.items()}))

    def load(self, folder: Path, *, needed: bool) -> None:
        """Read the sketch, if there is one or it is ``needed``."""
        if not (needed or (folder / FILE).exists()):
            return
        if damaged([folder / FILE]):
            raise InputError(f"{folder / FILE} is missing, cut short or damaged. Restore it.")
        tensors = load_file(folder / FILE)
        moments = Moments(*(tensors[name] for name in Moments._fields))
        self.sketch, self._seen = Sketch(moments, tensors["spreads"]), tensors.get("seen")
