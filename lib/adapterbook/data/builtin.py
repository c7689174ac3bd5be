"""Data that needs no folder and no network."""

import io
from functools import cache
from itertools import product

import datasets
import numpy as np
from datasets import Dataset
from PIL import Image
from sklearn.datasets import load_digits

CLASSES = 10
VIEWS = ("plain", "inverted", "turned")
_ROWS = 40  # for each generated class


def pictures(pixels: np.ndarray, labels: np.ndarray) -> Dataset:
    """Return an array of pictures, with values from 0 to 255, as rows."""
    images = []
    for picture in pixels.clip(0, 255).astype(np.uint8):
        # Uncompressed, so that the fingerprint does not depend on the machine's zlib.
        Image.fromarray(picture).save(file := io.BytesIO(), "BMP")
        images.append({"bytes": file.getvalue(), "path": None})
    rows = Dataset.from_dict({"image": images, "label": labels.tolist()})
    return rows.cast_column("image", datasets.Image())


@cache
def digits(view: int = 0) -> Dataset:
    """Return scikit-learn's 1,797 handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak).

    Each of ``VIEWS`` has its own ten classes. Turned digits lie on their side, orange on blue.
    """
    found = load_digits()
    ink = found.images * 255 / 16
    turned = np.rot90(ink, axes=(1, 2))[..., None]
    pixels = (ink, 255 - ink, turned * (1, 0.3, 0) + (255 - turned) * (0, 0.3, 1))[view]
    return pictures(pixels, found.target + CLASSES * view)


@cache
def images() -> Dataset:
    """Return noisy copies of one pattern of colours for each class."""
    random = np.random.RandomState(0)
    patterns = random.uniform(0, 255, (CLASSES, 2, 2, 3)).repeat(8, axis=1).repeat(8, axis=2)
    labels = np.arange(CLASSES * _ROWS) % CLASSES
    return pictures(patterns[labels] + random.normal(0, 40, (len(labels), 16, 16, 3)), labels)


def texts() -> Dataset:
    """Return strings of unequal length, in which each class favours two letters."""
    random = np.random.RandomState(0)
    labels = np.arange(CLASSES * _ROWS) % CLASSES
    rows = []
    for label in labels:
        letters = [chr(ord("a") + 2 * label + offset) for offset in (0, 1)] * 4 + ["y", "z"]
        rows.append("".join(random.choice(letters, random.randint(8, 20))))
    return Dataset.from_dict({"text": rows, "label": labels.tolist()})


def pairs() -> Dataset:
    """Return the same strings, each cut into two texts."""
    rows = texts().to_dict()
    halves = {"text": [row[:4] for row in rows["text"]]}
    halves["text_pair"] = [row[4:] for row in rows["text"]]
    return Dataset.from_dict(rows | halves)


def sums(task: int) -> Dataset:
    """Return sums such as ``3333+00``. The answer is the last digit plus the task's own number.

    The digit is repeated so that a tiny random model can find it.
    """
    cases = list(product(range(1, 5), range(6, 14), range(1, 5)))
    return Dataset.from_dict(
        {
            "instruction": [chr(ord("A") + task % 26) * 10] * len(cases),
            "text": [str(digit) * size + "+" + "0" * zeros for digit, size, zeros in cases],
            "answer": [str(digit + task) for digit, _, _ in cases],
        }
    )


def problems(name: str, split: str) -> Dataset:
    """Return questions such as ``3 and 4``, whose answer is the equation for their sum.

    ``generated/small`` has some of its test questions among its training rows,
    ``generated/large`` has larger numbers, and ``generated/choices`` wants a letter.
    """
    group = name.removeprefix("generated/")
    cases = list(product(range(1, 8) if group == "small" else range(8, 11), range(1, 7)))
    cases = cases[:36] if split == "train" else cases[-12:]
    mark = "?" if group == "choices" else ""
    finals = ["AB"[a % 2] if group == "choices" else str(a + b) for a, b in cases]
    return Dataset.from_dict(
        {
            "text": [f"{a} and {b}{mark}" for a, b in cases],
            "answer": [f"{a}+{b}" for a, b in cases],
            "references": [[final] for final in finals],
            "group": [group] * len(cases),
        }
    )
