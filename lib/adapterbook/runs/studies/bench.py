"""One model that holds the adapters of several runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.coto import switched_off
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import saved
from adapterbook.runs.training.evaluation import Exam, evaluate, fastest
from adapterbook.runs.training.learner import Learner


class Trained(NamedTuple):
    """A finished run, and the folder that it worked in."""

    spec: Spec
    workdir: Path

    @property
    def adapter(self) -> Path:
        """The folder of its final weights."""
        return self.workdir / "adapter"

    def reopen(self) -> Learner:
        """Load its model, with its final weights."""
        return saved.reopen(self.adapter, self.spec.device)

    def snapshots(self) -> dict[int, Path]:
        """Return the folders of its earlier weights, by step."""
        found = {int(folder.name): folder for folder in self.workdir.glob("snapshots/[0-9]*")}
        if not found:
            raise InputError("This study reads earlier weights. Train with snapshots above 0.")
        return dict(sorted(found.items()))

    def at(self, share: float) -> Path:
        """Return the folder of its weights after a share of its steps."""
        if share == 1:
            return self.adapter
        steps, wanted = self.snapshots(), share * self.spec.training.steps
        nearest = min(steps, key=lambda step: abs(step - wanted))
        if abs(nearest - wanted) >= 1:
            raise InputError(f"No snapshot lies at step {wanted:g}, only at {list(steps)}.")
        return steps[nearest]


class Bench:
    """A run's model, ready to be scored on that run's split.

    Args:
        run: Gives the model, the data, and the adapter named ``default``.
        rows: Score on at most this many rows of each task.
    """

    def __init__(self, run: Trained, rows: int | None = None) -> None:
        spec, self.learner = run.spec, run.reopen()
        self.model = self.learner.model
        if rows:
            spec = spec.but(data=spec.data.but(max_eval=min(rows, spec.data.max_eval or rows)))
        self.exams = [Exam.of(self.learner, task, spec.split) for task in saved.tasks_of(spec)]

    def load(self, folders: Sequence[Path]) -> list[str]:
        """Add some adapters, and return their names."""
        start = len(self.model.peft_config)
        names = [f"run_{start + index}" for index in range(len(folders))]
        for name, folder in zip(names, folders, strict=True):
            self.model.load_adapter(folder, name, torch_device="cpu")
        return names

    def score(self) -> float:
        """Score the active adapter."""
        with fastest(self.learner):
            return evaluate(self.learner, self.exams)[1]

    def score_without_adapters(self) -> float:
        """Score the frozen model under the active adapter's head."""
        with switched_off(self.model, adapted_modules(self.model)):
            return evaluate(self.learner, self.exams)[1]

    def take(self, name: str) -> float:
        """Score an adapter that was just made, and delete it."""
        score = self.score()
        self.model.set_adapter("default")
        self.model.delete_adapter(name)
        return score
