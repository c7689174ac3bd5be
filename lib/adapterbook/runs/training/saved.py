"""The folder that a run leaves behind, and how to use it.

It is an ordinary PEFT adapter (after full fine-tuning, an ordinary model) with one more file,
``run.json``, which says how to prepare inputs and what the outputs mean. A class-incremental
baseline leaves its own tensors, which only this module reads.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import datasets
from PIL import Image

from adapterbook.data.pixels import upright_rgb
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import write_whole, writing
from adapterbook.runs.inputs import tasks_of
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import process
from adapterbook.runs.training.diffusion import Painter
from adapterbook.runs.training.evaluation import Exam, evaluate, fastest
from adapterbook.runs.training.incremental import Baseline
from adapterbook.runs.training.learner import Diverged, Learner, Problem
from adapterbook.runs.training.models import name_classes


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
        with writing(folder):
            if learner.model is learner.core:
                if learner.problem.labels:
                    name_classes(learner.core.config, learner.problem.labels)
                whole = {"max_shard_size": "1000GB", "save_original_format": False}
                learner.core.save_pretrained(draft, **whole)
            else:
                learner.save_weights(draft)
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


def reopen(folder: Path, device: str | None = None) -> Learner:
    """Return the learner that wrote a folder."""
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
    learner = learner_for(spec.but(device=device or spec.device), problem, revision)
    if revision not in (learner.revision, (learner.revision or "").partition("+")[0]):
        raise InputError(
            f"{spec.model} has changed since {folder} was trained on it. Restore its weights, "
            "config and tokenizer or image processor, or train again."
        )
    learner.load_weights(folder)
    return learner


@contextmanager
def _in_use(adapter: str | PathLike[str], device: str | None) -> Iterator[Learner]:
    with process.quiet():
        try:
            yield reopen(Path(adapter), device)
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
    with _in_use(adapter, device) as learner:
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
    with _in_use(adapter, device) as learner:
        spec = learner.spec.but(split=split or learner.spec.split)
        if folder is not None:
            spec = spec.but(data=spec.data.but(folder=str(folder)))
        exams = [Exam.of(learner, task, spec.split) for task in tasks_of(spec)]
        with fastest(learner):
            return evaluate(learner, exams)[1]
