"""The folder that a run leaves behind, and how to use it.

It is an ordinary PEFT adapter (after full fine-tuning, an ordinary model) with one more file,
``run.json``, which says how to prepare inputs and what the outputs mean. A class-incremental
baseline leaves its own tensors, which only this module reads.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import datasets
from PIL import Image
from pydantic import ValidationError

from adapterbook.data.loading import load
from adapterbook.data.pixels import upright_rgb
from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import process
from adapterbook.runs.training.diffusion import Painter
from adapterbook.runs.training.evaluation import Exam, evaluate, fastest
from adapterbook.runs.training.incremental import Baseline
from adapterbook.runs.training.learner import Learner, Problem
from adapterbook.runs.training.models import name_classes

FORMAT = 1


def tasks_of(spec: Spec) -> list[Task]:
    """Load a run's data. The test split stays closed unless the spec asks for it."""
    limits = {"max_length", "max_instruction_length", "max_answer_length", "keep_end"}
    cut = spec.data.model_dump(
        exclude={"image_size", "normalise", "cue", "beams", "final_only", *limits}
    )
    return load(**cut, test=spec.split == "test")


def learner_for(spec: Spec, problem: Problem, revision: str | None = None) -> Learner:
    """Build the kind of learner that a problem needs."""
    if problem.kind == "image_generation":
        return Painter(spec, problem, revision)
    return (Baseline if METHODS[spec.method.name].baseline else Learner)(spec, problem, revision)


def save(learner: Learner, folder: Path) -> int:
    """Write the folder, whole or not at all, and return the size of its weights in bytes."""
    learner.head.release()
    if process.ranks()[0] == 0:
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        if learner.model is learner.core:
            if learner.problem.labels:
                name_classes(learner.core.config, learner.problem.labels)
            learner.core.save_pretrained(draft, max_shard_size="1000GB", save_original_format=False)
        else:
            learner.save_weights(draft)
        about = {
            "format": FORMAT,
            "spec": learner.spec.model_dump(mode="json", exclude_defaults=True),
            "revision": learner.revision,
            **learner.problem.model_dump(mode="json", exclude={"classes"}),
        }
        about["spec"]["method"]["version"] = learner.spec.method.version
        (draft / "run.json").write_text(json.dumps(about, indent=1), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    process.agree(True, learner.device)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def reopen(folder: Path, device: str | None = None) -> Learner:
    """Return the learner that wrote a folder."""
    path = folder / "run.json"
    try:
        about = json.loads(path.read_text(encoding="utf-8"))
        if (version := about.pop("format")) > FORMAT:
            newer = f"{path} has format {version}, and this version reads up to {FORMAT}."
            raise InputError(f"{newer} Upgrade adapterbook.")
        spec, revision = Spec(**about.pop("spec")), about.pop("revision")
        problem = Problem(**about, classes=(len(about["labels"]),) if about["labels"] else ())
    except (OSError, json.JSONDecodeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{path} is missing or damaged. Give a run's adapter folder.") from error
    learner = learner_for(spec.but(device=device or spec.device), problem, revision)
    if learner.revision != revision:
        raise InputError(f"{spec.model} has changed since {folder} was trained on it.")
    learner.load_weights(folder)
    return learner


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
    with process.quiet():
        learner = reopen(Path(adapter), device)
        if isinstance(learner, Painter):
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
    with process.quiet():
        learner = reopen(Path(adapter), device)
        spec = learner.spec.but(split=split or learner.spec.split)
        if folder is not None:
            spec = spec.but(data=spec.data.but(folder=str(folder)))
        exams = [Exam.of(learner, task, spec.split) for task in tasks_of(spec)]
        with fastest(learner):
            return evaluate(learner, exams)[1]
