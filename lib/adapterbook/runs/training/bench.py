"""What a study or a probe is given: a finished run, and its model ready to be scored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from adapterbook.data.task import Kind, Task
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.coto import switched_off
from adapterbook.runs import cells
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import saved
from adapterbook.runs.training.evaluation import Exam, answer, evaluate, fastest, marks
from adapterbook.runs.training.learner import Learner


class Trained(NamedTuple):
    """A finished run, and the folder that it worked in."""

    spec: Spec
    workdir: Path

    @property
    def adapter(self) -> Path:
        """The folder of its final weights."""
        return self.workdir / "adapter"

    def open(self, rows: int | None = None) -> "Bench":
        """Load its model with its final weights, to be scored on at most ``rows`` rows a task."""
        spec, learner = self.spec, saved.reopen(self.adapter, self.spec.device)
        if rows:
            spec = spec.but(data=spec.data.but(max_eval=min(rows, spec.data.max_eval or rows)))
        return Bench(learner, spec)

    def tasks(self) -> list[Task]:
        """Load its data."""
        return saved.tasks_of(self.spec)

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

    Attributes:
        learner: Encodes, predicts and computes losses.
        model: The PEFT model. The run's own adapter is named ``default``.
    """

    def __init__(self, learner: Learner, spec: Spec) -> None:
        self.learner, self.model, self._spec = learner, learner.model, spec

    @cached_property
    def exams(self) -> list[Exam]:
        """Each task's rows and answers."""
        return [Exam.of(self.learner, t, self._spec.split) for t in saved.tasks_of(self._spec)]

    def load(self, folders: Sequence[Path]) -> list[str]:
        """Add the adapters in some folders to the model, and return their names."""
        start = len(self.model.peft_config)
        names = [f"run_{start + index}" for index in range(len(folders))]
        for name, folder in zip(names, folders, strict=True):
            self.model.load_adapter(folder, name, torch_device="cpu")
        return names

    def score(self, *, merge: bool = True) -> float:
        """Score the active adapter. While some of its layers are switched off, do not ``merge``."""
        with fastest(self.learner) if merge else nullcontext():
            return evaluate(self.learner, self.exams)[1]

    def marks(self, *, merge: bool = True) -> dict[str, Any]:
        """Do as :meth:`score`, but give each example's score, in a form for a study to return."""
        with fastest(self.learner) if merge else nullcontext():
            answers = answer(self.learner, self.exams)
        return marks(self.learner, self.exams, answers).model_dump()

    def score_without_adapters(self) -> float:
        """Score the frozen model under the active adapter's head."""
        with switched_off(self.model, adapted_modules(self.model)):
            return self.score(merge=False)

    def take(self, name: str) -> float:
        """Score an adapter that was just made, and delete it."""
        score = self.score()
        self.drop(name)
        return score

    def drop(self, name: str) -> None:
        """Delete an adapter that was just made, and go back to the run's own."""
        self.model.set_adapter("default")
        self.model.delete_adapter(name)


Probe = Callable[[Bench], dict[str, Any]]


def measures(
    what: str, suits: Callable[[Spec], bool], kind: Kind | None = None
) -> Callable[[Probe], Probe]:
    """Mark a probe with the runs that it can measure, so that others are refused before training.

    A probe is a study of one run that is made as the run ends, and kept in the run's own record.
    """

    def mark(function: Probe) -> Probe:
        vars(function).update(what=what, suits=suits, kind=kind)
        return function

    return mark


def probe(name: str, spec: Spec, kind: Kind) -> Probe:
    """Return one of the book's probes, or refuse it for this run."""
    function = getattr(cells.of_name(name, "probe").run(), name)
    if function.kind not in (None, kind) or not function.suits(spec):
        raise InputError(
            f"The {name} probe cannot measure this run of {spec.method.name}, only "
            f"{function.what}. Leave it out."
        )
    return function
