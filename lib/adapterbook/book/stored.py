"""Notebooks as they are stored: found by name, cleaned after a run, and checked."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import write_whole
from adapterbook.runs.parameters import UNSEEN, assigned

INJECTED = "injected-parameters"
_BAR = re.compile(r"\d+%\||\d(it/s|s/it)\b|\r(?!\n)")
_PATH = re.compile(r"(?<![\w:/.<])/(home|Users|root|tmp|work|var|opt|mnt|usr)/|\b[A-Z]:\\\w")


def find(root: Path, chapters: Sequence[str] = ()) -> list[Path]:
    """List the notebooks of some chapters, or of all, relative to the book's root.

    A chapter is a notebook (``tour``, ``coto/merging``) or a folder of them (``coto``).
    """
    known: dict[str, list[Path]] = {}
    paths = [path.relative_to(root) for path in sorted(root.glob("notebooks/**/*.ipynb"))]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    for path in paths:
        parts = path.with_suffix("").parts[1:]
        for depth in range(len(parts)):
            known.setdefault("/".join(parts[: depth + 1]), []).append(path)
    chosen: list[Path] = []
    for chapter in chapters:
        name = Path(chapter).as_posix().removeprefix("notebooks/").removesuffix(".ipynb")
        if name not in known:
            raise unknown("chapter", chapter, known)
        chosen += known[name]
    return list(dict.fromkeys(chosen)) if chapters else paths


def read(path: Path) -> NotebookNode:
    """Read a notebook, or raise an error that names it."""
    try:
        notebook: NotebookNode = nbformat.read(path, as_version=4)
    except (ValueError, AttributeError, KeyError, TypeError, nbformat.ValidationError):
        raise InputError(
            f"The notebook {path} is truncated or damaged. Restore it; or, if `adapterbook run` "
            "wrote it, delete it and run again."
        ) from None
    check_format(notebook.metadata.get("adapterbook", {}).get("format"), path)
    return notebook


def write(notebook: NotebookNode, path: Path) -> None:
    """Write a notebook whole."""
    write_whole(path, nbformat.writes(notebook) + "\n")


def title(notebook: NotebookNode) -> str | None:
    """Return a notebook's first heading."""
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return found[1] if (found := re.search(r"^# (.+)", prose, re.MULTILINE)) else None


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    """List the cells that have a tag."""
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def parameter_names(notebook: NotebookNode) -> list[str]:
    """List the names in the parameters cell."""
    return [name for cell in tagged(notebook, "parameters") for name in assigned(cell.source)]


def drop_injected(notebook: NotebookNode) -> None:
    """Remove the cell that papermill added, which would otherwise outlive its run."""
    notebook.cells = [c for c in notebook.cells if INJECTED not in c.metadata.get("tags", ())]


def outputs(notebook: NotebookNode) -> Iterator[NotebookNode]:
    """Yield every output of every cell."""
    for cell in notebook.cells:
        yield from cell.get("outputs", ())


def note(output: NotebookNode) -> dict[str, Any]:
    """Return what the library noted in one output."""
    found: dict[str, Any] = output.get("metadata", {}).get("adapterbook", {})
    return found


def marks(notebook: NotebookNode, kind: str) -> list[Any]:
    """List what the library noted in a notebook's outputs: its ``scale``, or each ``claim``."""
    return [each[kind] for each in map(note, outputs(notebook)) if kind in each]


def trains(notebook: NotebookNode) -> bool:
    """Say whether a notebook opens a ``Lab``."""
    code = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    return any(re.search(r"Lab(\.of)?\(", source) for source in code)


def note_records(notebook: NotebookNode, keys: Iterable[str]) -> None:
    """Note the runs that a notebook asked for. They go in an output, which any rerun replaces."""
    for output in outputs(notebook):
        if "scale" in note(output):
            note(output)["records"] = sorted(keys)
            return


def records(notebook: NotebookNode) -> list[str] | None:
    """List the keys of a notebook's runs, or return ``None`` if it was stored without them."""
    has_runs = trains(notebook) or marks(notebook, "scale")
    return next(iter(marks(notebook, "records")), None if has_runs else [])


def glued(notebook: NotebookNode) -> dict[str, Any]:
    """Return the values that a notebook has glued, by name."""
    values = {}
    for output in outputs(notebook):
        if scrap := output.get("metadata", {}).get("scrapbook"):
            text = output["data"].get(f"{scrap['mime_prefix']}text/plain", "")
            try:
                values[scrap["name"]] = ast.literal_eval(text)
            except (ValueError, SyntaxError):
                values[scrap["name"]] = text
    return values


def fingerprint(notebook: NotebookNode) -> str:
    """Hash what a notebook's author wrote."""
    cells = [c for c in notebook.cells if INJECTED not in c.metadata.get("tags", ())]
    return hashlib.sha256("\0".join(cell.source for cell in cells).encode()).hexdigest()[:16]


def clean(notebook: NotebookNode) -> None:
    """Remove what changes from run to run: times, paths, widgets, and all that went to stderr."""
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    notebook.metadata.pop("papermill", None)
    notebook.metadata.pop("widgets", None)
    notebook.metadata.update(
        kernelspec=kernel, language_info={"name": "python"}, adapterbook={"format": FORMAT}
    )
    count = 0
    for cell in notebook.cells:
        cell.metadata.pop("papermill", None)
        cell.metadata.pop("execution", None)
        if not cell.metadata.get("tags"):
            cell.metadata.pop("tags", None)
        if cell.cell_type != "code":
            continue
        cell.execution_count = count = count + 1
        kept: list[NotebookNode] = []
        for output in cell.outputs:
            blank = output.get("data") in ({}, {UNSEEN: ""})
            if output.get("name") == "stderr" or blank or _is_widget(output):
                continue
            if "execution_count" in output:
                output.execution_count = count
            if kept and output.output_type == kept[-1].output_type == "stream":
                kept[-1].text += output.text
            else:
                kept.append(output)
        cell.outputs = kept


def errors(notebook: NotebookNode) -> list[str]:
    """List why a notebook cannot go into a book."""
    found = [f"a stored {out.ename}" for out in outputs(notebook) if out.output_type == "error"]
    return found + (["results at smoke scale"] if "smoke" in marks(notebook, "scale") else [])


def blemishes(notebook: NotebookNode) -> list[str]:
    """List why a notebook cannot be published."""
    found = errors(notebook)
    if tagged(notebook, INJECTED):
        found.append("injected parameters")
    if any({"papermill", "execution"} & set(part.metadata) for part in (notebook, *notebook.cells)):
        found.append("timestamps")
    for output in outputs(notebook):
        shown = [str(v) for kind, v in output.get("data", {}).items() if "text/" in kind]
        text = "\n".join([output.get("text", ""), *shown])
        if _BAR.search(text) or _is_widget(output):
            found.append("a progress bar")
        elif output.get("name") == "stderr" or re.search(r"\wWarning: ", text):
            found.append("a warning")
        if path := _PATH.search(text):
            found.append(f"a path ({path.group()})")
    return list(dict.fromkeys(found))


def current(root: Path, own: Path) -> dict[Path, NotebookNode]:
    """Return each notebook as last executed: the user's copy, or else the book's.

    The user's copy is passed over if the notebook has been edited since it was made.
    """
    notebooks = {}
    for path in find(root):
        notebook = notebooks[path] = read(root / path)
        if (own / path).is_file():
            mine = read(own / path)
            if fingerprint(mine) == fingerprint(notebook) and "smoke" not in marks(mine, "scale"):
                notebooks[path] = mine
    return notebooks


def _is_widget(output: NotebookNode) -> bool:
    return "application/vnd.jupyter.widget-view+json" in output.get("data", {})
