"""Reads one split of a named set: the book's rows of it, or the whole."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from huggingface_hub import cached_assets_path
from PIL import Image

from adapterbook.data import copies, cutting, samples, scoring
from adapterbook.data.pixels import IMAGES
from adapterbook.data.samples import Row, Sample
from adapterbook.data.sources import VARIABLE, Source, listing, local_folder, walk
from adapterbook.data.task import image_bytes, read_split, short_hash
from adapterbook.errors import InputError, OtherRowsError

_SUPERNI_PROMPT = "Definition: {}\n\nNow complete the following example -"


def fetch(name: str, source: Source, split: str, whole: bool = False) -> Dataset:
    """Read a split under the source's own column names.

    Where the book lists its rows of a set, those are what is read, unless ``whole`` is set. A local
    folder is never mixed with another source: a split that it lacks is an error.
    """
    folder, sample = local_folder(name), samples.find(name)
    columns = list(dict.fromkeys(source.columns.values()))
    if sample and not whole:
        return _sampled(sample, split, folder)
    only_sample = folder and sample and _is_only_sample(folder, sample)
    if folder and not only_sample:
        return _local(folder / f"{split}.parquet", columns)
    problem = f"The data set {name!r} is not available."
    if only_sample:
        problem += f" The whole set is wanted, and {folder} holds only the book's sample."
    remedy = _supply(name, split, columns)
    if source.hub:
        with _downloading(f"the Hugging Face hub ({source.hub[0]})", problem, remedy):
            return datasets.load_dataset(*source.hub, split=split)
    if split not in source.urls:
        raise InputError(f"{problem} It has no public source: {remedy}")
    with _downloading(source.urls[split], problem, remedy):
        return _as_dataset(copies.download(source.urls[split], source.reader), columns)


def _supply(name: str, split: str, columns: list[str]) -> str:
    return (
        f"set {VARIABLE} to a folder that holds {name}/{split}.parquet, "
        f"with the columns {', '.join(columns)}."
    )


@contextmanager
def _downloading(place: str, problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's clients raise many unrelated types
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0].rstrip(":. ")
        raise InputError(
            f"{problem} It could not be read from {place}. The cause: {cause}. "
            f"Connect to that source, or {remedy}"
        ) from error


def _local(path: Path, columns: list[str]) -> Dataset:
    rows = read_split(path, "Supply it again.")
    if missing := set(columns) - set(rows.column_names):
        raise InputError(f"{path} lacks the columns {', '.join(sorted(missing))}.")
    return rows


def local_rows(path: Path, columns: list[str]) -> list[Row]:
    """Read some columns of a Parquet file."""
    table = _local(path, columns).with_format("arrow")[:]
    rows = zip(*(table[name].to_pylist() for name in columns), strict=True)
    return [tuple(image_bytes(v) if isinstance(v, dict) else v for v in row) for row in rows]


def _as_dataset(rows: list[Row], columns: list[str], labels: Sequence[str] = ()) -> Dataset:
    cells = dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
    features = datasets.Features.from_arrow_schema(pa.table(cells).schema)
    for name, value in zip(columns, rows[0], strict=True):
        if isinstance(value, bytes):
            cells[name] = [{"bytes": image, "path": None} for image in cells[name]]
            features[name] = datasets.Image()
        elif isinstance(value, int):
            features[name] = datasets.ClassLabel(names=list(labels))
        elif isinstance(value, float):
            features[name] = datasets.Value("float32")
    return Dataset(pa.table(cells, schema=features.arrow_schema), fingerprint="fetched")


def _is_only_sample(folder: Path, sample: Sample) -> bool:
    if sample.complete or not (path := folder / "train.parquet").is_file():
        return False
    if len(_local(path, sample.columns)) != sample.splits["train"]["count"]:
        return False
    return sample.is_exactly("train", local_rows(path, sample.columns))


def _sampled(sample: Sample, split: str, folder: Path | None) -> Dataset:
    """Pick the book's rows from a local folder or, without one, from the public files."""
    name = sample.name
    otherwise = "To train on other rows under another key, set whole to true in the data settings."
    if not sample.reader:
        family, slash, part = name.partition("/")
        otherwise = (
            f"The book's pictures of {name} were encoded again, so no public source has them. "
            f"Use {family}_original{slash}{part}, which anyone can download. {otherwise}"
        )
    if folder:
        # Some samples cut both their splits from one split of the source.
        paths = dict.fromkeys([folder / f"{split}.parquet", *sorted(folder.glob("*.parquet"))])
        parts = (local_rows(path, sample.columns) for path in paths)
        if sample.reader:
            otherwise = f"Move that folder away, and the rows will be downloaded. {otherwise}"
        try:
            rows = sample.pick(split, parts, str(folder))
        except OtherRowsError as error:
            raise OtherRowsError(f"{error} {otherwise}") from None
    elif sample.reader:
        rows = _downloaded(sample, split)
    else:
        raise InputError(f"The data set {name!r} is not available. {otherwise}")
    if sample.uncompressed:
        rows = [(_bmp(image), label) for image, label in rows]
    return _as_dataset(rows, sample.columns, sample.labels)


@lru_cache(8192)  # enough for one sample, which each cut of it loads again
def _bmp(image: bytes) -> bytes:
    Image.open(io.BytesIO(image)).convert("RGB").save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def _downloaded(sample: Sample, split: str) -> list[Row]:
    """Pick rows from the public files. They are kept, since a search of 50,000 images is slow."""
    kept = cached_assets_path("adapterbook") / f"{short_hash(sample.splits[split])}.parquet"
    with suppress(InputError):  # it is absent or damaged
        return sample.pick(split, [local_rows(kept, sample.columns)], str(kept))
    problem = f"The data set {sample.name!r} is not available."
    addresses, parts = sample.splits[split]["files"], []
    urls = [address.partition("#")[0] for address in addresses]
    for address, url in zip(addresses, urls, strict=True):
        with _downloading(url, problem, _supply(sample.name, split, sample.columns)):
            parts.append(copies.download(address, str(sample.reader), sample.labels))
    try:
        rows = sample.pick(split, [list(chain(*parts))], " with ".join(urls))
    except OtherRowsError as error:
        raise OtherRowsError(f"{error} Delete {kept.parent} to download it again.") from None
    draft = kept.with_suffix(f".{os.getpid()}")
    pq.write_table(_as_dataset(rows, sample.columns, sample.labels).data.table, draft)
    draft.replace(kept)
    return rows


def task_rows(name: str, source: Source, split: str, whole: bool) -> Dataset:
    """Fetch a split and give it the columns of a task."""
    found = fetch(name, source, split, whole)
    if source.kind != "generation":
        found = found.select_columns(list(source.columns.values()))
        found = found.rename_columns({theirs: ours for ours, theirs in source.columns.items()})
        if source.classes:
            return cutting.take(found, np.flatnonzero(cutting.label_array(found) < source.classes))
        return found
    table = found.with_format("arrow")[:]
    rows = {ours: table[theirs].to_pylist() for ours, theirs in source.columns.items()}
    if source.metric in scoring.READERS:
        rows["references"] = [[scoring.reference(text)] for text in rows["references"]]
        rows["group"] = [name.removeprefix("arithmetic/").removesuffix("/main")] * len(found)
    if name.startswith("superni/"):  # SAPT's prompt
        rows["instruction"] = [_SUPERNI_PROMPT.format(text) for text in rows["instruction"]]
        rows["text"] = [f"Input: {text}" for text in rows["text"]]
    return Dataset(pa.table(rows), fingerprint="fetched")


def class_folders(folder: Path, labels: tuple[str, ...] = ()) -> tuple[Dataset, tuple[str, ...]]:
    """List the images in a folder of class folders, which must be among ``labels`` if given."""
    found = {
        child.name: sorted(str(path) for path in walk(child) if path.suffix.lower() in IMAGES)
        for child in listing(folder)
        if child.is_dir()
    }
    found = {label: paths for label, paths in found.items() if paths}
    labels = labels or tuple(found)
    if len(labels) < 2 or not found:
        raise InputError(f"{folder} should hold a folder of images for each of several classes.")
    if strangers := sorted(set(found) - set(labels)):
        raise InputError(f"{folder} has classes with no training images: {', '.join(strangers)}.")
    rows = {
        "image": [path for paths in found.values() for path in paths],
        "label": [labels.index(label) for label, paths in found.items() for _ in paths],
    }
    return Dataset.from_dict(rows).cast_column("image", datasets.Image()), labels
