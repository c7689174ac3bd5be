"""Writing files whole, and reading them with errors that a user can act on."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import yaml
from pydantic import BaseModel, JsonValue, ValidationError

from adapterbook.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def write_whole(path: Path, text: str) -> None:
    """Replace ``path`` in one step, so that no reader, and no crash, meets half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def layout(value: JsonValue, indent: str = "") -> str:
    """JSON with a line for each field, and a list of numbers on one line."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def check_format(found: object, supported: int, name: object) -> None:
    """Refuse a stored format that a later release wrote."""
    if isinstance(found, int) and found > supported:
        raise InputError(
            f"{name} is in format {found}, and this release reads up to format {supported}. "
            "Upgrade adapterbook."
        )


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
