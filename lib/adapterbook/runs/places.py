"""Where the book lies, whatever the working directory."""

import os
from pathlib import Path

from adapterbook.errors import InputError

#: The copy of the book that a wheel carries. An editable install has none.
PACKAGED = Path(__file__).resolve().parents[1] / "_book"
CHECKOUT = Path(__file__).resolve().parents[3]
#: The files and folders that make up the book.
PARTS = ("_config.yml", "_toc.yml", "book", "notebooks")


def is_book(folder: Path) -> bool:
    """Say whether ``folder`` is a checkout, or a copy made by ``adapterbook init``."""
    return (folder / "_toc.yml").is_file() and (folder / "book" / "claims.csv").is_file()


def shipped() -> Path:
    """Return the book that came with this installation."""
    for folder in (PACKAGED, CHECKOUT):
        if is_book(folder):
            return folder
    raise InputError("This installation of adapterbook holds no book. Install it again.")


def book_root() -> Path:
    """Find the book in use.

    It is the first of: ``ADAPTERBOOK_ROOT``; the book around the running notebook; the book
    around the working directory; the one that came with the installation.
    """
    if named := os.environ.get("ADAPTERBOOK_ROOT"):
        if not is_book(Path(named)):
            raise InputError(
                f"ADAPTERBOOK_ROOT names {named}, which holds no book. "
                f"Unset it, or run `adapterbook init {named}`."
            )
        return Path(named).resolve()
    for start in (*_running_notebook(), Path.cwd()):
        for folder in (start, *start.parents):
            if is_book(folder):
                return folder
    return shipped()


def books() -> list[Path]:
    """List where a notebook's code is looked for: the book in use, and the installed one."""
    return list(dict.fromkeys([book_root(), *filter(is_book, (PACKAGED, CHECKOUT))]))


def own_folder(root: Path, results_dir: str | Path | None = None) -> Path:
    """Return the folder for the user's own records, weights and executed notebooks."""
    if results_dir is None:
        return (Path.cwd() if root == PACKAGED else root) / "_runs"
    folder = Path(results_dir).expanduser().resolve()
    if folder == root or any(folder.is_relative_to(root / part) for part in PARTS):
        raise InputError(
            f"results_dir {results_dir} would overwrite the book's own files. Choose another "
            "folder; `adapterbook run --publish` is the way to update the book."
        )
    if folder.is_file():
        raise InputError(f"results_dir {results_dir} is a file. Name a folder.")
    return folder


def _running_notebook() -> list[Path]:
    """A kernel is not told its notebook: JupyterLab sets a variable, papermill has an argument."""
    if "JPY_PARENT_PID" not in os.environ:
        return []
    import psutil

    try:
        parent = psutil.Process(os.getppid())
        words, folder = parent.cmdline(), Path(parent.cwd())
    except psutil.Error:
        words, folder = [], Path.cwd()
    named = [word for word in words if word.endswith(".ipynb")][:1]
    paths = [folder / name for name in (*named, os.environ.get("JPY_SESSION_NAME", ""))]
    return [path.resolve().parent for path in paths if path.is_file()]
