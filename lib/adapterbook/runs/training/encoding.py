"""Turns rows into examples once, and examples into batches at each step."""

import io
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from adapterbook.data.pixels import upright_rgb
from adapterbook.data.task import cells, image_bytes
from adapterbook.errors import InputError
from adapterbook.runs.spec import Data

IGNORE = -100
#: The share of a row that may be padding, in a batch that is large enough to end.
PADDING = 0.1
#: CLIP-LoRA's crops: the range of their area, and the largest log of their aspect ratio.
_AREA, _ASPECT = (0.08, 1.0), math.log(4 / 3)
Row = dict[str, Any]
Batch = dict[str, Tensor]


@dataclass
class Examples:
    """Encoded rows, and how many had their ``input``, ``instruction`` or ``answer`` cut."""

    rows: list[Row]
    truncated: Counter[str] = field(default_factory=Counter)
    #: Names these very rows among what a process keeps, if they are kept.
    key: Hashable = None

    def lengths(self) -> np.ndarray:
        """Return the number of tokens in each row."""
        return np.array(
            [len(row.get("input_ids", ())) + len(row.get("answer", ())) for row in self.rows]
        )

    def tokens(self) -> np.ndarray:
        """Do as :meth:`lengths`, but count an image by its patches of 16 pixels, and 1 at least."""
        patches = [np.size(row.get("pixels", ())) // (3 * 16 * 16) for row in self.rows]
        return np.maximum(self.lengths() + np.array(patches, dtype=int), 1)

    def targets(self) -> np.ndarray:
        """Return how many terms each row gives the loss: one, or one for each answer token."""
        return np.array([len(row.get("answer", [0])) for row in self.rows])


def pad(rows: Sequence[Sequence[int]], value: int, *, left: bool = False) -> Tensor:
    """Stack sequences of unequal length."""
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        start = len(target) - len(row) if left else 0
        target[start : start + len(row)] = row
    return torch.from_numpy(padded)


def _tokens(rows: Sequence[list[int]], value: int, *, left: bool = False) -> Batch:
    mask = pad([[1] * len(row) for row in rows], 0, left=left)
    return {"input_ids": pad(rows, value, left=left), "attention_mask": mask}


class Images:
    """Resizes the short side, crops the centre, and normalises as the model's authors did."""

    def __init__(self, settings: dict[str, Any], config: Any, size: int | None) -> None:
        native = settings.get("crop_size") or settings.get("size")
        native = min(filter(None, native.values())) if isinstance(native, dict) else native
        self.size: int = size or native or config.image_size
        plain = not settings.get("do_normalize", True)
        self.mean = torch.tensor(0.0 if plain else settings.get("image_mean", 0.5)).view(-1, 1, 1)
        self.std = torch.tensor(1.0 if plain else settings.get("image_std", 0.5)).view(-1, 1, 1)

    def encode(self, rows: Dataset) -> Examples:
        batches = rows.select_columns("image").with_format("arrow").iter(256)
        found = (cell for batch in batches for cell in batch["image"].to_pylist())
        return Examples([{"pixels": self._pixels(cell, at)} for at, cell in enumerate(found)])

    def _pixels(self, cell: dict[str, Any], index: int) -> np.ndarray:
        try:
            image = upright_rgb(Image.open(io.BytesIO(image_bytes(cell))))
            return np.asarray(ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC))
        except Exception as error:  # each of Pillow's decoders fails in its own way
            place = cell["path"] or f"in row {index + 1}"
            raise InputError(f"Cannot read the image {place}. Replace or remove it.") from error

    def collate(self, rows: Sequence[Row]) -> Batch:
        pixels = torch.from_numpy(np.stack([row["pixels"] for row in rows])).permute(0, 3, 1, 2)
        return {"pixel_values": (pixels.contiguous() / 255 - self.mean) / self.std}


class Texts:
    """Encodes a text or a pair, for classification and regression."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, min(limit, tokenizer.model_max_length)

    def encode(self, rows: Dataset) -> Examples:
        names = [name for name in ("text", "text_pair") if name in rows.column_names]
        columns = [list(cells(rows, name)) for name in names]
        if self.limit <= self.tokenizer.num_special_tokens_to_add(pair=len(names) > 1):
            raise InputError(f"max_length={self.limit} leaves no room for the text. Raise it.")
        options = {"return_attention_mask": False, "split_special_tokens": True}
        examples = Examples([])
        for start in range(0, len(rows), 1000):
            chunk = [column[start : start + 1000] for column in columns]
            found = self.tokenizer(*chunk, truncation=False, **options)
            if cut := sum(len(ids) > self.limit for ids in found["input_ids"]):
                examples.truncated["input"] += cut
                found = self.tokenizer(*chunk, truncation=True, max_length=self.limit, **options)
            values = zip(*found.values(), strict=True)
            examples.rows += [dict(zip(found, row, strict=True)) for row in values]
        return examples

    def collate(self, rows: Sequence[Row]) -> Batch:
        padding = self.tokenizer.pad_token_id
        batch = _tokens([row["input_ids"] or [padding] for row in rows], padding)
        if "token_type_ids" in rows[0]:
            batch["token_type_ids"] = pad([row["token_type_ids"] or [0] for row in rows], 0)
        return batch


class Prompts:
    """Encodes an instruction, an input on the next line, the data's cue, and the answer.

    Each part has its own limit, so that a long instruction cannot crowd out the input.
    """

    def __init__(self, tokenizer: Any, config: Any, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self.causal = not config.is_encoder_decoder
        self.positions = getattr(config, "max_position_embeddings", None)
        marked, (plain, self.cue, self.newline) = (
            tokenizer("x")["input_ids"],
            self._ids(["x", data.cue, "\n"]),
        )
        at = marked.index(plain[0])
        self.start = marked[:at]
        self.end = [] if self.causal else marked[at + len(plain) :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        found = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True)
        return list(found["input_ids"])

    def encode(self, rows: Dataset) -> Examples:
        examples = Examples([])

        def column(name: str, part: str, limit: int, before: str = "") -> list[list[int]]:
            if name not in rows.column_names:
                return [[]] * len(rows)
            found = self._ids([before + (text or "") for text in cells(rows, name)])
            examples.truncated += Counter({part: sum(len(ids) > limit for ids in found)})
            return found

        data = self.data
        for instruction, text, answer in zip(
            column("instruction", "instruction", data.max_instruction_length),
            column("text", "input", data.max_length),
            column("answer", "answer", data.max_answer_length, " " * self.causal),
            strict=True,
        ):
            lead = instruction[: data.max_instruction_length]
            lead += self.newline if lead else []
            start = max(data.max_length - data.keep_end, 0)
            kept = text[:start] + text[max(start, len(text) - data.max_length + start) :]
            prompt = self.start + lead + kept + self.cue + self.end
            # A cut answer has no end token, or the model would learn to stop in the middle.
            whole = len(answer) <= data.max_answer_length
            target = answer[: data.max_answer_length] + [self.tokenizer.eos_token_id] * whole
            examples.rows.append({"input_ids": prompt, "answer": target})
            needed = len(prompt) + (data.max_answer_length + 1) * self.causal
            if self.positions and needed > self.positions:
                raise InputError(
                    f"An example needs {needed} tokens, and the model reads {self.positions}. "
                    "Lower max_length, max_instruction_length or max_answer_length."
                )
        return examples

    def collate(self, rows: Sequence[Row]) -> Batch:
        """Batch prompts for generation."""
        prompts = [row["input_ids"] for row in rows]
        return _tokens(prompts, self.tokenizer.pad_token_id, left=self.causal)

    def with_answers(self, rows: Sequence[Row]) -> Batch:
        """Batch prompts and answers for training. Only the answers carry labels."""
        if not self.causal:
            return {**self.collate(rows), "labels": pad([row["answer"] for row in rows], IGNORE)}
        whole = [row["input_ids"] + row["answer"] for row in rows]
        labels = [[IGNORE] * len(row["input_ids"]) + row["answer"] for row in rows]
        return {**_tokens(whole, self.tokenizer.pad_token_id), "labels": pad(labels, IGNORE)}


def crop_and_flip(pixels: Tensor) -> Tensor:
    """Stretch a random rectangle of each image to its full size, and mirror half of them."""
    area, aspect, across, down, side = torch.rand(5, len(pixels))
    area = _AREA[0] + (_AREA[1] - _AREA[0]) * area
    aspect = (_ASPECT * (2 * aspect - 1)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    maps = torch.zeros(len(pixels), 2, 3)
    maps[:, 0, 0], maps[:, 1, 1] = torch.where(side < 0.5, -width, width), height
    maps[:, 0, 2], maps[:, 1, 2] = (1 - width) * (2 * across - 1), (1 - height) * (2 * down - 1)
    grid = affine_grid(maps.to(pixels), list(pixels.shape), align_corners=False)
    return grid_sample(pixels, grid, "bicubic", padding_mode="border", align_corners=False)


def grouped(widths: np.ndarray, budget: int, padding: float = PADDING) -> Iterator[list[int]]:
    """Yield batches of row numbers, widest first, each of at most ``budget`` padded tokens.

    A batch of 16 rows or more also ends before a row that would have more than ``padding``.
    """
    batch: list[int] = []
    for row in np.argsort(-widths, kind="stable").tolist():
        widest = widths[batch[0]] if batch else 0
        if (len(batch) + 1) * widest > budget or (
            len(batch) >= 16 and widths[row] < (1 - padding) * widest
        ):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch
