"""What a run reads from this machine: its data, and a model in a folder. This loads no torch."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from adapterbook.data.sources import SUITES, members, walk
from adapterbook.data.task import Task, describe, short_hash
from adapterbook.runs.files import file_hash, joint_hash
from adapterbook.runs.spec import Data, Spec

#: The files that configure a model, its tokenizer and its image processor.
_SETTINGS = (
    *("*config.json", "*index.json", "*token*.json", "*vocab*.json", "*vocab*.txt", "merges.txt"),
    *("dict.txt", "tekken.json", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.tokenizer"),
)
#: The fields of a data spec that leave its rows as they are.
_ENCODING = {
    *("max_length", "max_instruction_length", "max_answer_length", "keep_end"),
    *("image_size", "normalise", "cue", "beams", "final_only", "max_replies"),
}


def model_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """List a model's weights, and the files with its settings."""
    find = folder.rglob if (folder / "model_index.json").is_file() else folder.glob
    settings = {path for pattern in _SETTINGS for path in find(pattern) if path.is_file()}
    return sorted(find("*.safetensors")), sorted(settings)


def revision(folder: Path) -> str:
    """Return what stands for the revision of a model in a folder: ``sha256:WEIGHTS+SETTINGS``.

    An older file may hold the weights' part alone, so compare with ``startswith``.
    """
    weights, settings = model_files(folder)
    meanings = {path.relative_to(folder).as_posix(): _meaning(path) for path in settings}
    return f"sha256:{joint_hash(weights)}+{short_hash(meanings)}"


def _meaning(path: Path) -> object:
    """Return what a file of settings says, whichever version of a library laid it out."""
    if path.name.endswith("config.json"):
        with suppress(ValueError, TypeError):
            return {**json.loads(path.read_bytes()), "transformers_version": None}
    return file_hash(path)


def tasks_of(spec: Spec) -> list[Task]:
    """Load a run's data. The test split stays closed unless the spec asks for it.

    A process keeps its last few data sets, for as long as their files stay as they were.
    """
    files = [path for part in data_files(spec.data.name).values() for path in part]
    if spec.data.folder:
        files += Path(spec.data.folder).absolute().glob("*")
    return list(_load(*_rows(spec), stamp(files)))


def _rows(spec: Spec) -> tuple[Data, bool, int | None]:
    """Return all that decides a run's rows: the cut, whether the test is open, and the draw."""
    draw = spec.seed if spec.protocol == 2 else None
    return Data(**spec.data.model_dump(exclude=_ENCODING)), spec.split == "test", draw


@lru_cache(4)
def _load(data: Data, test: bool, draw: int | None, mark: str) -> list[Task]:
    from adapterbook.data.loading import load

    return load(**data.model_dump(exclude=_ENCODING), test=test, draw=draw)


def data_files(name: str) -> dict[str, list[Path]]:
    """List the files under ``ADAPTERBOOK_DATA`` of each set that a data set is made from."""
    if not (named := os.environ.get("ADAPTERBOOK_DATA")):
        return {}
    root, parts = Path(named).expanduser(), members(name)
    if "+" in name and (root / name).is_dir():
        parts = [name]
    elif name.startswith(("dtd10/", "dtd10_original/")):
        parts = [name.partition("/")[0]]
    elif name.startswith("suites/"):
        parts = [*SUITES[name].train, *SUITES[name].tests] if name in SUITES else parts
    return {part: list(walk(root / part)) if (root / part).is_dir() else [] for part in parts}


def stamp(files: list[Path]) -> str:
    """Return a mark that any write to these files changes."""
    stats = ((str(path), path.stat()) for path in files if path.is_file())
    return short_hash([(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats])


def fingerprint(spec: Spec, mark: str) -> str:
    """Hash the rows that a run would read. They are read once for each :func:`stamp`."""
    return _fingerprint(*_rows(spec), mark)


@lru_cache(1024)
def _fingerprint(data: Data, test: bool, draw: int | None, mark: str) -> str:
    return describe(_load(data, test, draw, mark))["fingerprint"]
