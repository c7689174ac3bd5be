"""Notebook parameters: their names, and their values when they arrive as text."""

import ast
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, StrictBool, field_validator

from adapterbook.errors import InputError, unknown
from adapterbook.runs.files import parse_yaml
from adapterbook.runs.spec import Frozen

#: Parameters whose values are text, even when they look like numbers.
TEXT = ("scale", "model", "dataset", "device", "results_dir")


class Overrides(Frozen):
    """The parameters that every chapter has. ``None`` leaves the settings as they are."""

    seeds: PositiveInt | None = None
    model: str | None = None
    dataset: str | None = None
    steps: NonNegativeInt | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] | None = None
    fresh: StrictBool | None = None
    results_dir: str | None = None

    @field_validator("seeds", "steps", mode="before")
    @classmethod
    def _not_a_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"Input should be a whole number, not {value}")
        return value


def interpret(name: str, value: Any, text: bool = False) -> Any:
    """Read a value that papermill left as a string: ``false``, ``null``, ``1e-4``, ``[1, 2]``.

    Args:
        name: The parameter.
        value: Its value as it arrived.
        text: Whether the parameter is known to take text.
    """
    if value in ("None", "null", "") or (value == "none" and name in Overrides.model_fields):
        return None  # elsewhere, "none" may be the name of an option
    if text or name in TEXT:
        return None if value is None else str(value)
    if isinstance(value, list | tuple):
        return [interpret(name, item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_yaml(value, name)
    except InputError:
        return value
    if type(parsed) in (int, float):  # YAML would read 010 as 8, and 1:00 as 60
        return value if ":" in value or re.match(r"[-+]?0\w", value) else parsed
    return parsed if isinstance(parsed, bool) or value.lstrip()[:1] in "[{" else value


def assigned(source: str) -> list[str]:
    """List the names that a cell assigns at its top level."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return []
    return [
        node.id
        for statement in statements
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def check_injected(cells: Sequence[str] | None = None) -> None:
    """Refuse a parameter that papermill injected, but that the parameters cell does not have.

    Papermill itself only logs a warning. Its cell starts with a fixed comment and follows the
    parameters cell, so both can be found among the cells that the kernel has run.
    """
    if cells is None:
        ipython = sys.modules.get("IPython")
        shell = ipython.get_ipython() if ipython else None
        cells = shell.user_ns.get("In", []) if shell else []
    for index, cell in enumerate(cells):
        if index and cell.startswith("# Parameters\n"):
            known = assigned(cells[index - 1])
            if "scale" in known:
                for name in assigned(cell):
                    if name not in known:
                        raise unknown("parameter", name, known)
                return
