"""Plumbing for the studies in CoTo's notebooks: checks of their input, and conversions."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from adapterbook.data.task import Task, cells
from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.options import Count, Index, check
from adapterbook.runs.training.bench import Bench, Trained
from adapterbook.runs.training.saved import learner_for

_THUMBNAIL = 96  # pixels, at most


@torch.no_grad()
def factors(
    bench: Bench, names: Sequence[str], runs: Sequence[Trained]
) -> tuple[Tensor, list[int]]:
    """Return the raw factors of some LoRAs, and the seeds of their runs.

    The matrix has a row for each adapter, and then a row for where each of those seeds starts.
    """
    vectors = [_flattened(bench.model, name) for name in names]
    starts = {run.spec.seed: run.spec for run in runs}
    for spec in starts.values():
        vectors.append(_flattened(learner_for(spec, bench.learner.problem).model, "default"))
    if len(set(map(len, vectors))) > 1:
        raise InputError("Distances need adapters of one rank, on the same modules.")
    return torch.stack(vectors), list(starts)


def _flattened(model: Any, name: str) -> Tensor:
    layers = adapted_modules(model).values()
    if not all(name in getattr(layer, "lora_A", ()) for layer in layers):
        raise InputError("Distances compare LoRAs on the same modules, with or without CoTo.")
    weights = [part[name].weight for layer in layers for part in (layer.lora_A, layer.lora_B)]
    return torch.cat([weight.flatten() for weight in weights]).double()


def check_sampling(
    samples: int, steps: int, network: str, network_size: int | None, keep: int
) -> None:
    """Refuse options of the generation study that cannot work."""
    check("samples", samples, Count)
    check("steps", steps, Count)
    check("network", network, str)
    check("network_size", network_size, Count | None)
    check("keep", keep, Index)
    if samples < 2:
        raise InputError("samples must be at least 2, since a covariance needs two pictures.")


def concepts_of(runs: Sequence[Trained]) -> list[Task]:
    """Load the concept that each run has learnt."""
    tasks = [task for run in runs for task in run.tasks()]
    if any(task.kind != "image_generation" for task in tasks):
        raise InputError("The generation study takes runs of a diffusion model.")
    return tasks


def prompt_of(concept: Task) -> str:
    """Return the prompt that a concept was trained with."""
    return next(cells(concept.train, "text"))


def real_pictures(painter: Any, concept: Task) -> Tensor:
    """Return all the pictures that a run read, held-out ones included, at the samples' size."""
    splits = filter(None, (concept.train, concept.validation, concept.test))
    return torch.cat([painter.pictures(rows) for rows in splits])


def thumbnail(picture: Tensor) -> str:
    """Encode a picture, whose values run from -1 to 1, as a small PNG file in base64."""
    image = Image.fromarray(((picture + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()
