"""What a run writes, and how it is read back. Each folder appears whole, and holds no pickle.

A finished run leaves an ordinary PEFT adapter (after full fine-tuning, an ordinary model) with one
more file, ``run.json``, which says how to prepare inputs and what the outputs mean. A
class-incremental baseline leaves its own tensors, which only this package reads. On the way, a run
writes checkpoints by elapsed time: the same weights, with the optimiser's state and the history.
"""

import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import datasets
import torch
from PIL import Image
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

import adapterbook as ab
from adapterbook.data.pixels import upright_rgb
from adapterbook.data.task import Kind
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.methods.targets import block_of
from adapterbook.runs.files import damaged, write_whole, writing
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.precision import Precisions
from adapterbook.runs.registry import registration, resolve
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import bf16, kinds, process
from adapterbook.runs.training.evaluation import Exam, evaluate, fastest
from adapterbook.runs.training.learner import Diverged, Learner, Problem
from adapterbook.runs.training.models import name_classes

#: Seconds between checkpoints, so that a short run writes none.
INTERVAL = 60.0
_LEARNERS: dict[Kind, type | str] = {
    "text_classification": kinds.Classifier,
    "image_classification": kinds.ImageClassifier,
    "regression": kinds.Regressor,
    "generation": kinds.Writer,
    "image_generation": "adapterbook.notebooks.coto.painter.Painter",
}


def learner_for(spec: Spec, problem: Problem, revision: str | None = None) -> Learner:
    """Build the kind of learner that a problem needs."""
    kind = kinds.Baseline if registration(spec.method.name).baseline else _LEARNERS[problem.kind]
    return resolve(kind)(Precisions().settle(spec), problem, revision)


def save(learner: Learner, folder: Path) -> int:
    """Write the folder, whole or not at all, and return the size of its weights in bytes."""
    learner.head.release()
    if process.ranks()[0] == 0:
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        with writing(folder):
            if learner.model is learner.core:
                if learner.problem.labels:
                    name_classes(learner.core.config, learner.problem.labels)
                whole = {"max_shard_size": "1000GB", "save_original_format": False}
                learner.core.save_pretrained(draft, **whole)
                # Frozen lower blocks may be in bf16, which would round the others as they load.
                learner.core.config.dtype = torch.float32
                learner.core.config.save_pretrained(draft)
            else:
                learner.save_weights(draft)
            if learner.probe:
                learner.probe.save(draft)
        about = {
            "format": FORMAT,
            "spec": learner.spec.model_dump(mode="json", exclude_defaults=True),
            "revision": learner.revision,
            **learner.problem.model_dump(mode="json", exclude={"classes"}),
        }
        about["spec"]["method"]["version"] = learner.spec.method.version
        write_whole(draft / "run.json", json.dumps(about, indent=1))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    process.agree(True, learner.device)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def described(folder: Path) -> tuple[Spec, Problem, str | None]:
    """Return the spec, the problem and the model's revision of the run that wrote a folder."""
    path = folder / "run.json"
    version = None
    try:
        about = json.loads(path.read_bytes())
        version = about.pop("format")
        spec, revision = Spec(**about.pop("spec")), about.pop("revision")
        problem = Problem(**about, classes=(len(about["labels"]),) if about["labels"] else ())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is missing or damaged. Give a run's adapter folder.") from error
    finally:
        check_format(version, path)
    return _as_trained(spec, folder), problem, revision


def _on_same_model(spec: Spec, problem: Problem, revision: str | None, folder: Path) -> Learner:
    learner = learner_for(spec, problem, revision)
    if revision not in (learner.revision, (learner.revision or "").partition("+")[0]):
        raise InputError(
            f"{spec.model} has changed since {folder} was trained on it. Restore its weights, "
            "config and tokenizer or image processor, or train again."
        )
    return learner


def reopen(folder: Path, device: str | None = None) -> Learner:
    """Return the learner that wrote a folder."""
    spec, problem, revision = described(folder)
    learner = _on_same_model(spec.but(device=device or spec.device), problem, revision, folder)
    learner.load_weights(folder)
    return learner


def started(spec: Spec, problem: Problem) -> Learner:
    """Build a run's learner: a new one, or one that goes on from the folder ``spec.start``."""
    if spec.start is None:
        return learner_for(spec, problem)
    earlier, known, revision = described(folder := Path(spec.start))
    has_adapter = registration(earlier.method.name).trains != "head"
    if (
        (known.kind, known.labels) != (problem.kind, problem.labels[: len(known.labels)])
        or (has_adapter and earlier.method != spec.method)
        or (known.kind != "generation" and spec.training.head != "probe")
    ):
        raise InputError(
            f"To go on from {folder}, a run needs its method, its kind of task, its classes before "
            "any new ones and, unless it generates, head='probe'."
        )
    learner = _on_same_model(spec, known, revision, folder)
    if has_adapter:
        learner.load_weights(folder)
        learner.trained_before = True
    if known.labels:
        learner.problem = problem
        learner.head.widen(problem.labels[: problem.classes[0]])
    if learner.probe:
        learner.probe.load(folder, needed=True)
    elif has_adapter and learner.method.continual and learner.steps:
        ab.next_task(learner.model)
    return learner


def _as_trained(spec: Spec, folder: Path) -> Spec:
    """Drop a ``layers_to_transform`` that stands beside full names, where PEFT has ignored it."""
    options = dict(spec.method.options)
    if options.pop("layers_to_transform", None) is not None:
        with suppress(OSError, ValueError):  # loading the weights says what is wrong
            config = json.loads((folder / "adapter_config.json").read_bytes())
            ignored = any(map(block_of, config["target_modules"]))
            if ignored and config["layers_to_transform"] is not None:
                return spec.but(method=spec.method.but(options=options))
    return spec


@contextmanager
def in_use(adapter: str | PathLike[str], device: str | None) -> Iterator[Learner]:
    """Open a run's folder to be answered or scored."""
    with process.quiet():
        try:
            learner = reopen(Path(adapter), device)
            with bf16.products(learner.spec):
                yield learner
        except Diverged:
            raise InputError(
                f"The model outputs NaN or infinity under the weights in {adapter}. "
                "Restore them, or train again."
            ) from None


def predict(
    adapter: str | PathLike[str], inputs: Mapping[str, Sequence[Any]], *, device: str | None = None
) -> list[Any]:
    """Return a run's answers: class names, numbers or texts.

    Args:
        adapter: The folder that the run left.
        inputs: Columns of equal length: ``image`` (paths or PIL images), or ``text`` and, if the
            run had them, ``text_pair`` or ``instruction``.
        device: ``cpu``, ``cuda`` or ``mps``. By default, the run's own.
    """
    with in_use(adapter, device) as learner:
        if learner.kind == "image_generation":
            raise InputError("This adapter makes pictures. Sample it with the generation study.")
        needed = "image" if learner.kind == "image_classification" else "text"
        if not isinstance(inputs, Mapping) or isinstance(inputs.get(needed, ""), str):
            raise InputError(f"Give the inputs as columns, like {{{needed!r}: [first, second]}}.")
        if not len(inputs[needed]):
            return []
        if needed == "image":
            cells = [_image_cell(each) for each in inputs["image"]]
            columns = datasets.Features({"image": datasets.Image()})
            rows = datasets.Dataset.from_dict({"image": cells}, columns)
        else:
            names = {"text", "text_pair", "instruction"} & set(inputs)
            rows = datasets.Dataset.from_dict({name: list(inputs[name]) for name in names})
        with fastest(learner):
            answers = learner.predict(learner.encode(rows))
    labels = learner.problem.labels
    return [labels[index] for index in answers] if labels else answers


def _image_cell(image: Any) -> Any:
    """``datasets`` saves an image that has no file again, and would lose its EXIF and palette."""
    if isinstance(image, Image.Image) and not getattr(image, "filename", ""):
        return upright_rgb(image)
    return str(image) if isinstance(image, PathLike) else image


def score(
    adapter: str | PathLike[str],
    split: Literal["validation", "test"] | None = None,
    *,
    folder: str | PathLike[str] | None = None,
    device: str | None = None,
) -> float:
    """Score a run's folder again. On the same machine this gives the reported score exactly.

    Args:
        adapter: The folder that the run left.
        split: By default, the split that the run reported.
        folder: Where the run's prepared data lies, if it has moved.
        device: ``cpu``, ``cuda`` or ``mps``. By default, the run's own.
    """
    with in_use(adapter, device) as learner:
        spec = learner.spec.but(split=split or learner.spec.split)
        if folder is not None:
            spec = spec.but(data=spec.data.but(folder=str(folder)))
        exams = [Exam.of(learner, task, spec.split) for task in tasks_of(spec)]
        with fastest(learner):
            return evaluate(learner, exams)[1]


class History(BaseModel):
    """Where a run stands, and what it has measured so far."""

    task: int = 0
    step: int = 0
    trained: bool = False  # whether only the scoring of this task remains
    logs: list[dict[str, Any]] = Field(default_factory=list)
    scores: list[list[float]] = Field(default_factory=list)
    overall: list[float] = Field(default_factory=list)
    truncated: dict[str, int] = Field(default_factory=dict)
    train_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_bytes: int = 0


class Checkpoints:
    """The checkpoints of one run. One that has another ``identity`` is never resumed."""

    def __init__(self, folder: Path, identity: str, learner: Learner) -> None:
        self.folder, self.identity, self.learner = folder, identity, learner
        self._next = time.monotonic() + INTERVAL

    def due(self) -> bool:
        """Say whether it is time for a checkpoint. Every rank must ask."""
        return process.agree(time.monotonic() >= self._next, self.learner.device)

    def save(self, history: History, optimizer: torch.optim.Optimizer | None) -> None:
        """Write a checkpoint, and only then remove the one before it."""
        start = time.monotonic()
        self.learner.gather()
        tensors: dict[str, torch.Tensor] = {}
        packed = optimizer and _pack(optimizer.state_dict(), tensors)
        if process.ranks()[0] == 0:
            draft, earlier = self.folder / "draft", self._finished()
            shutil.rmtree(draft, ignore_errors=True)
            state = {
                "format": FORMAT,
                "identity": self.identity,
                "history": history.model_dump(),
                "optimizer": packed,
            }
            with writing(draft):
                self.learner.save_weights(draft)
                if self.learner.probe:
                    self.learner.probe.save(draft)
                save_file(tensors, draft / "optimizer.safetensors")
                (draft / "state.json").write_text(json.dumps(state))
            draft.rename(self.folder / str(int(earlier[-1].name) + 1 if earlier else 0))
            for folder in earlier:
                shutil.rmtree(folder)
        process.agree(True, self.learner.device)  # so that every rank knows how long that took
        now = time.monotonic()
        self._next = now + INTERVAL * max(1.0, (now - start) / 3)  # a slow disk costs 5% at most

    def restore(self) -> tuple[History, dict[str, Any] | None]:
        """Load the last checkpoint into the learner. Return its history and optimiser state."""
        if not (finished := self._finished()):
            return History(), None
        folder = finished[-1]
        try:
            state = json.loads((folder / "state.json").read_text())
            check_format(state["format"], "it")
            if not self.identity.startswith(state["identity"]):  # see ``inputs.revision``
                return History(), None
            history = History(**state["history"])
            optimizer = _unpack(state["optimizer"], load_file(folder / "optimizer.safetensors"))
            self.learner.load_weights(folder, history.task)
            if self.learner.probe:
                self.learner.probe.load(folder, needed=False)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            remedy = f"Delete {self.folder} to start the run again."
            place = damaged(sorted(folder.iterdir())) or folder
            raise InputError(f"Cannot resume from {place}: {error}. {remedy}") from error
        return history, optimizer

    def clear(self) -> None:
        """Remove every checkpoint. Renaming comes first, so that no half of one can be found."""
        if process.ranks()[0] == 0:
            for folder in self._finished():
                shutil.rmtree(self.folder / "draft", ignore_errors=True)
                folder.rename(self.folder / "draft")
            shutil.rmtree(self.folder, ignore_errors=True)

    def _finished(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*"), key=lambda folder: int(folder.name))


def _pack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Describe nested state in JSON, moving its tensors to the first rank's ``tensors``."""
    if isinstance(value, torch.Tensor):
        name, whole = (
            str(len(tensors)),
            value.full_tensor() if isinstance(value, DTensor) else value,
        )
        if process.ranks()[0] == 0:
            tensors[name] = whole.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_pack(item, tensors) for item in value]}
    return value


def _unpack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {key: _unpack(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
    return value
