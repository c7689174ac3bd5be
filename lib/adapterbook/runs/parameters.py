"""Notebook parameters: their names, and their values when they arrive as text."""

import ast
import re
import sys
from collections.abc import Sequence
from io import UnsupportedOperation
from typing import Any, Literal, Self, TextIO

from pydantic import (
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    field_validator,
)

from adapterbook.errors import InputError, unknown
from adapterbook.runs.files import parse_yaml
from adapterbook.runs.spec import Frozen, Precision

#: Parameters whose values are text, even when they look like numbers.
TEXT = ("scale", "model", "dataset", "precision", "device", "results_dir")
#: The papermill parameter that holds the :class:`Session`. A notebook need not list it.
SESSION = "adapterbook_session"
#: The media type of an output that shows nothing.
UNSEEN = "application/x-adapterbook"


class Overrides(Frozen):
    """The parameters that every chapter has. ``None`` leaves the settings as they are."""

    seeds: PositiveInt | None = None
    model: str | None = None
    dataset: str | None = None
    steps: NonNegativeInt | None = None
    lr: PositiveFloat | None = None
    rank: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    precision: Precision | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] | None = None
    fresh: StrictBool | None = None
    results_dir: str | None = None

    @field_validator("seeds", "steps", "lr", "rank", "batch_size", mode="before")
    @classmethod
    def _not_a_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"Input should be a number, not {value}")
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
        cells = _namespace().get("In", [])
    for index, cell in enumerate(cells):
        if index and cell.startswith("# Parameters\n"):
            known = assigned(cells[index - 1])
            if "scale" in known:
                for name in assigned(cell):
                    if name not in (*known, SESSION):
                        raise unknown("parameter", name, known)
                return


class Session(Frozen):
    """How runs are carried out: the flags of ``adapterbook run``. None changes a result."""

    #: Runs at a time. ``None`` suits the machine, and 0 trains in this process.
    workers: NonNegativeInt | None = None
    #: Processes that share each run.
    processes: PositiveInt = 1
    #: Settings for ``sbatch``. With any, runs go to Slurm.
    slurm: dict[str, JsonValue] | None = None
    dry_run: bool = False
    #: Names one ``adapterbook run``, so that ``fresh`` retrains a shared run only once.
    token: str | None = None

    @classmethod
    def current(cls) -> Self:
        """Return the session that papermill has given this notebook, or else the default one."""
        return cls.model_validate(_namespace().get(SESSION, {}))


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def _namespace() -> dict[str, Any]:
    return _shell().user_ns if _shell() else {}


def in_kernel() -> bool:
    """Say whether this process is a notebook's kernel."""
    return hasattr(_shell(), "kernel")


def is_watched() -> bool:
    """Say whether someone sees the running cell. Papermill shows none, and takes no input."""
    return in_kernel() and _shell().kernel.get_parent().get("content", {}).get("allow_stdin", False)


def terminal() -> TextIO:
    """Return the stderr that this process was started with, of which a notebook stores nothing."""
    if not in_kernel():
        return sys.stderr
    try:  # a kernel that captures the descriptor keeps a copy of the original
        return open(sys.stderr.fileno(), "w", errors="replace", closefd=False)
    except UnsupportedOperation:
        return sys.__stderr__ or sys.stderr


def mark(kind: str, value: JsonValue, text: str | None = None, **more: JsonValue) -> None:
    """Leave a note in a notebook's output, for the commands that read executed notebooks."""
    if in_kernel():
        from IPython.display import display

        shown = {"text/plain": text, "text/markdown": text} if text else {UNSEEN: ""}
        display(shown, raw=True, metadata={"adapterbook": {kind: value, **more}})
