"""Pictures from the sum of several concepts' adapters, and their distance to each concept."""

import base64
import io
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import adapterbook as ab
from adapterbook.data.task import cells
from adapterbook.errors import InputError
from adapterbook.methods.options import Count, Index, check
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained

from .concepts import joint_prompt
from .likeness import Viewer, frechet, perceptual
from .painter import Painter

_THUMBNAIL = 96  # pixels, at most


def generation(
    *runs: Trained,
    samples: int = 16,
    steps: int = 20,
    network: str = "facebook/dinov2-small",
    network_size: int | None = None,
    keep: int = 3,
) -> dict[str, Any]:
    """Add the runs' updates, sample, and compare the samples with each run's own pictures.

    The noise depends on the first run's seed alone, so methods share it. A concept's pictures are
    all those that its run read, held-out ones included, at the size of the samples.

    Args:
        runs: An object's run and then a style's, or one run alone.
        samples: How many pictures to make.
        steps: The sampler's steps.
        network: The vision transformer whose features are compared.
        network_size: The size in pixels at which it sees pictures. By default, its own.
        keep: How many of the samples, from the first, the record keeps.

    Returns:
        ``frechet`` and ``perceptual``, each with a distance for each run; ``real``, how many
        pictures each was measured to; ``pictures``, as small PNG files in base64; the ``prompt``;
        and the ``network_revision``.
    """
    check("samples", samples, Count)
    check("steps", steps, Count)
    check("network", network, str)
    check("network_size", network_size, Count | None)
    check("keep", keep, Index)
    if samples < 2:
        raise InputError("samples must be at least 2, since a covariance needs two pictures.")
    tasks = [task for run in runs for task in saved.tasks_of(run.spec)]
    if any(task.kind != "image_generation" for task in tasks):
        raise InputError("The generation study takes runs of a diffusion model.")

    painter = runs[0].open().learner
    assert isinstance(painter, Painter)
    viewer = Viewer(network, network_size, painter.device)
    if len(runs) > 1:
        names = [f"run_{index}" for index in range(1, len(runs))]
        for name, run in zip(names, runs[1:], strict=True):
            painter.model.load_adapter(run.adapter, name, torch_device="cpu")
        ab.merge(painter.model, ["default", *names], [1] * len(runs), method="ensemble")
    prompt = joint_prompt([next(cells(task.train, "text")) for task in tasks])
    pictures = painter.paint(prompt, samples, steps, runs[0].spec.seed)

    made, real = viewer.features(pictures), []
    for task in tasks:
        splits = filter(None, (task.train, task.validation, task.test))
        real.append(viewer.features(torch.cat([painter.pictures(rows) for rows in splits])))
    return {
        "frechet": [frechet(made.whole, each.whole) for each in real],
        "perceptual": [perceptual(made.patches, each.patches) for each in real],
        "real": [len(each.whole) for each in real],
        "prompt": prompt,
        "network_revision": viewer.revision,
        "pictures": [_thumbnail(picture) for picture in pictures[:keep]],
    }


def _thumbnail(picture: Tensor) -> str:
    image = Image.fromarray(((picture + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()
