"""A few pictures of one object or one style, for a diffusion model to learn.

Each picture's ``text`` is the concept's prompt. As in DreamBooth (Ruiz et al., 2023), the prompt
names the concept by a rare word. The concepts are:

* ``dreambooth/SUBJECT``: one of DreamBooth's subjects;
* ``dtd10/CLASS``: the first ten training pictures of a texture, as a style;
* ``dreambooth_original/SUBJECT`` and ``dtd10_original/CLASS``: the same, from the public files;
* ``objects/NOUN`` and ``styles/NAME``: a folder of pictures under ``ADAPTERBOOK_DATA``;
* ``generated/object`` and ``generated/style``, for tests.
"""

from collections.abc import Sequence

import datasets
import numpy as np
from datasets import Dataset

from adapterbook.data import builtin, cutting
from adapterbook.data.fetching import fetch
from adapterbook.data.pixels import IMAGES
from adapterbook.data.sources import SOURCES, VARIABLE, Source, listing, local_folder
from adapterbook.data.task import Task
from adapterbook.errors import InputError, unknown

METRIC = "denoising"
_PHOTO, _STYLE = "a photo of sks {}", "an image in szn style"
#: Some of DreamBooth's subjects, with their class words.
_SUBJECTS = {"dog": "dog", "dog6": "dog", "backpack": "backpack", "teapot": "teapot"}
_TEXTURES = (
    "banded blotchy braided bubbly bumpy chequered cobwebbed cracked crosshatched crystalline"
)
_STYLE_PICTURES = 10
_GENERATED = {"generated/object": _PHOTO.format("disc"), "generated/style": _STYLE}


def load(name: str, test: bool, seed: int, whole: bool) -> Task:
    """Load a concept. A fifth of its pictures, and at least one, go to each held-out split."""
    rows, prompt = _pictures(name, whole)
    rows = cutting.take(rows, np.unique(cutting.identities(rows), return_index=True)[1])
    if len(rows) < 3:
        raise InputError(f"{name} needs three different pictures: to train, to tune and to test.")
    images = {"image": rows.with_format("arrow")["image"].to_pylist(), "text": [prompt] * len(rows)}
    rows = Dataset.from_dict(images).cast_column("image", datasets.Image())
    count = max(len(rows) // 5, 1)
    rest, held = cutting.hold_out(rows, count, False, seed=0)
    train, validation = cutting.hold_out(rest, count, False, seed)
    return Task(name, "image_generation", METRIC, train, validation, held if test else None)


def joint_prompt(prompts: Sequence[str]) -> str:
    """Ask for several concepts at once: ``a photo of sks dog in szn style``."""
    return " ".join([prompts[0], *(text.removeprefix("an image ") for text in prompts[1:])])


def _pictures(name: str, whole: bool) -> tuple[Dataset, str]:
    family, _, which = name.partition("/")
    if name in _GENERATED:
        return _generated(style=which == "style"), _GENERATED[name]
    if family in ("dreambooth", "dreambooth_original"):
        if which not in _SUBJECTS:
            raise unknown("data set", name, [f"{family}/{each}" for each in _SUBJECTS])
        credit, hub = "Ruiz et al. 2023 (CC BY 4.0)", ("google/dreambooth", which)
        source = Source("image_generation", METRIC, credit, {"image": "image"}, hub, test=None)
        return fetch(name, source, "train", whole), _PHOTO.format(_SUBJECTS[which])
    if family in ("dtd10", "dtd10_original"):
        if which not in (textures := _TEXTURES.split()):
            raise unknown("data set", name, [f"{family}/{each}" for each in textures])
        rows = fetch(family, SOURCES[family], "train", whole)
        found = np.flatnonzero(cutting.label_array(rows) == textures.index(which))
        return cutting.take(rows, found[:_STYLE_PICTURES]), _STYLE
    return _folder(name), _PHOTO.format(which) if family == "objects" else _STYLE


def _folder(name: str) -> Dataset:
    folder = local_folder(name)
    files = listing(folder) if folder else []
    if not (paths := [str(path) for path in files if path.suffix.lower() in IMAGES]):
        raise InputError(f"{name} has no pictures. Set {VARIABLE} to a folder with {name}/IMAGE.")
    return Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())


def _generated(*, style: bool) -> Dataset:
    """Return a few pictures of a red disc on black or, as a style, of blue and white stripes."""
    random = np.random.RandomState(0)
    down, across = np.mgrid[:16, :16]
    x, y = random.uniform(6, 9, (2, 5, 1, 1))
    if style:
        pixels = np.where(((across + x) % 4 < 2)[..., None], (0, 60, 255), (200, 255, 255))
    else:
        pixels = (np.hypot(across - x, down - y) < 6)[..., None] * (255, 30, 0)
    return builtin.pictures(
        pixels + random.normal(0, 5, pixels.shape), np.zeros(len(pixels), dtype=int)
    )
