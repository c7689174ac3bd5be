"""Reads one split of a named set: from the local folder, the hub, or the authors' files."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from huggingface_hub import cached_assets_path

from adapterbook.data import cutting, scoring
from adapterbook.data.pixels import IMAGES
from adapterbook.data.sources import VARIABLE, Source, listing, local_folder, walk
from adapterbook.data.task import read_split, short_hash
from adapterbook.errors import InputError

_SUPERNI_PROMPT = "Definition: {}\n\nNow complete the following example -"


def fetch(name: str, source: Source, split: str) -> Dataset:
    """Read a split under the source's own column names.

    A local folder for the set is never mixed with another source: a split that it lacks is an
    error.
    """
    if folder := local_folder(name):
        path = folder / f"{split}.parquet"
        rows = read_split(path, "Supply it again.")
        if missing := set(source.columns.values()) - set(rows.column_names):
            raise InputError(f"{path} lacks the columns {', '.join(sorted(missing))}.")
        return rows
    problem = f"The data set {name!r} is not available."
    columns = ", ".join(dict.fromkeys(source.columns.values()))
    remedy = (
        f"set {VARIABLE} to a folder that holds {name}/{split}.parquet, with the columns {columns}."
    )
    if not source.hub and split not in source.urls:
        raise InputError(f"{problem} It has no public source: {remedy}")
    try:
        if source.hub:
            return datasets.load_dataset(*source.hub, split=split)
        return _download(source.urls[split])
    except Exception as error:  # the hub's clients raise many unrelated types
        place = f"the Hugging Face hub ({source.hub[0]})" if source.hub else source.urls[split]
        raise InputError(
            f"{problem} It could not be read from {place}: {type(error).__name__}. "
            f"Connect to that source, or {remedy}"
        ) from error


def task_rows(name: str, source: Source, split: str) -> Dataset:
    """Fetch a split and give it the columns of a task."""
    found = fetch(name, source, split)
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


def _download(url: str) -> Dataset:
    """Read an authors' file. Its address pins a commit, so a cached copy cannot go stale."""
    path = cached_assets_path("adapterbook") / f"{short_hash(url)}.json"
    if path.exists():
        return _from_json(json.loads(path.read_bytes()))
    with urlopen(url, timeout=60) as reply:
        content = reply.read()
    rows = _from_json(json.loads(content))
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)
    return rows


def _from_json(content: Any) -> Dataset:
    if isinstance(content, list):  # LLM-Adapters, whose MAWPS training file has other keys
        return Dataset.from_list(
            [
                {
                    "instruction": row.get("instruction") or row["original_text"],
                    "output": row.get("output") or row.get("equation", ""),
                    "answer": str(row["answer"] if "answer" in row else row["ans"]),
                }
                for row in content
            ]
        )
    instruction = (content["Definition"] or [""])[0].strip()  # SAPT
    rows = []
    for row in content["Instances"]:
        answers = row["output"] if isinstance(row["output"], list) else [row["output"]]
        given = {"instruction": instruction, "input": row["input"]}
        rows.append({**given, "output": answers[0], "references": answers})
    return Dataset.from_list(rows)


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
