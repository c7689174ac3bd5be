"""Writing files whole, and reading them with errors that a user can act on."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import yaml
from pydantic import BaseModel, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open

from adapterbook.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name ``path`` in any failure to write. The system's own error, on a full disk, names none."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(error.errno or errno.EIO, cause, str(path)) from error
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from error


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace ``path`` in one step, so that no reader, and no crash, meets half a file."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """Read a file of the book's, which is in UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is damaged, or is not in UTF-8. Restore or convert it.") from None


def damaged(paths: Iterable[Path]) -> Path | None:
    """Return the first of some files that is missing, or is broken JSON or safetensors."""
    for path in paths:
        try:
            path.stat()
            if path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix == ".json":
                content = json.loads(path.read_bytes())
                may_be_empty = "_tokens" in path.name  # a tokenizer's added or special ones
                if not isinstance(content, dict | list) or not (content or may_be_empty):
                    return path
        except (OSError, ValueError, SafetensorError):
            return path
    return None


def file_hash(path: Path) -> str:
    """Return a file's SHA-256. A large file is read once, until it is written to."""
    stat = path.stat()
    read = _hash if stat.st_size > 2**24 else _hash.__wrapped__
    return read(path.resolve(), stat.st_ino, stat.st_size, stat.st_ctime_ns)


@lru_cache(1024)
def _hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_hash(paths: Iterable[Path]) -> str:
    """Hash the contents of several files, in order."""
    return hashlib.sha256(bytes.fromhex("".join(map(file_hash, paths)))).hexdigest()[:16]


def layout(value: JsonValue, indent: str = "") -> str:
    """JSON with a line for each field, and a list of numbers on one line."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def explain(error: ValidationError) -> str:
    """Put a validation error in one line for each fault."""
    faults = []
    for fault in error.errors():
        place = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if fault["type"] not in ("value_error", "missing"):
            message += f", not {fault['input']!r:.60}"
        faults.append(f"{place}: {message}." if place else f"{message}.")
    return "\n".join(faults)


def validated(model: type[Model], values: Any, source: object) -> Model:
    """Validate ``values``, naming ``source`` in any error."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error)}") from None


class _Loader(yaml.SafeLoader):
    """Safe YAML in which ``1e-3`` is a number, and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"the key {key!r} appears twice{node.start_mark}")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML, naming ``source`` in any error."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None
