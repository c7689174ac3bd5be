"""Building the book's HTML, and copying the book out of the package."""

import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from nbformat import NotebookNode

from adapterbook.book import answers, effects, opening, site, stored, verdicts
from adapterbook.book.wording import Claim
from adapterbook.errors import InputError
from adapterbook.runs.files import parse_yaml, read_text, write_whole
from adapterbook.runs.places import PACKAGED, PARTS, book_root, shipped
from adapterbook.runs.settings import merged
from adapterbook.runs.store import Store
from adapterbook.runs.written import Written

_IGNORED = "/_build/\n/_runs/\n.ipynb_checkpoints/\n"


class BuildFailed(RuntimeError):
    """Jupyter Book reported a warning or an error, or a link leads nowhere."""


def _files(root: Path) -> list[Path]:
    """List the book's files, relative to its root."""
    paths = [path for part in PARTS for path in (root / part, *(root / part).rglob("*"))]
    names = [path.relative_to(root) for path in paths if path.is_file()]
    return [name for name in names if not any(p.startswith((".", "__")) for p in name.parts)]


def _substitutions(
    root: Path, notebooks: Mapping[Path, NotebookNode], claims: Sequence[Claim]
) -> dict[str, str]:
    """Return the notebooks' verdicts, as texts for any page to use."""
    toc = read_text(root / "_toc.yml")
    shown = re.findall(r"^[ -]*file: (\S+?)(?:\.ipynb)?\s", f"{toc}\n", re.MULTILINE)
    pages = {
        name.as_posix(): stored.title(notebook) or name.stem
        for name, notebook in notebooks.items()
        if name.with_suffix("").as_posix() in shown
    }
    linked = [
        {**claim, "notebook": claim["notebook"] if claim["notebook"] in pages else None}
        for claim in claims
    ]
    texts = verdicts.substitutions(linked, pages)
    if not (root / answers.FILE).is_file():
        return texts | {"effects": effects.figure(linked)}
    found = answers.Answers(answers.read(root), notebooks, linked)
    return texts | {
        "effects": effects.figure(found.drawn()),
        "answers": found.table(),
        "findings": found.findings(),
    }


def _config(root: Path, texts: Mapping[str, str]) -> str:
    """Return ``_config.yml``, with those substitutions."""
    toc, path = read_text(root / "_toc.yml"), root / "_config.yml"
    config = parse_yaml(read_text(path), path)
    for file, content in ((path, config or {}), (root / "_toc.yml", parse_yaml(toc, "_toc.yml"))):
        if not isinstance(content, dict):
            raise InputError(f"{file} must hold names and values. Restore it.")
    return yaml.safe_dump(merged(config or {}, {"parse": {"myst_substitutions": texts}}))


def _reason(log: str) -> str:
    """Return Jupyter Book's warnings, and the errors of its tracebacks without their frames."""
    log = re.sub(r"\x1b\[[0-9;]*m", "", log)
    warnings, *crashes = re.split(r"Traceback \(most recent|Exception occurred:", log)
    if not crashes:
        return warnings.strip()
    errors = re.findall(r"^[\w.]+(?:Error|Exception|Malformed\w*): .+", crashes[0], re.MULTILINE)
    return "\n".join([warnings.strip(), *(errors or crashes[0].splitlines()[-3:])]).strip()


def build(results_dir: str | Path | None = None, say: Callable[[str], None] = print) -> Path:
    """Build the HTML from the notebooks as last executed, and return its front page.

    Warnings and broken links are errors. A failed build leaves the previous HTML in place. Files
    that the user has added to it or changed are kept, and ``say`` takes a line on each of the
    latter.
    """
    root = book_root()
    store = Store.open(results_dir)
    notebooks = stored.current(root, store.folder)
    for path, notebook in notebooks.items():
        if found := stored.errors(notebook):
            raise InputError(
                f"{root / path} holds {', '.join(found)}. "
                f"Run `adapterbook run {path.as_posix()}`, and build again."
            )
    claims = verdicts.read(notebooks)
    texts = _substitutions(root, notebooks, claims)
    opened = {
        name: opening.opened(root, name, notebook, claims, store)
        for name, notebook in notebooks.items()
    }
    output = (Path.cwd() if root == PACKAGED else root) / "_build"
    output.mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        source = Path(scratch).resolve() / "source"
        for name in _files(root):
            if name in opened:
                stored.write(opened[name], source / name)
            elif not name.is_relative_to("book/results"):
                write_whole(source / name, (root / name).read_bytes())
        write_whole(source / "_config.yml", _config(root, texts))
        jupyter_book = [
            sys.executable,
            "-P",
            "-c",
            "from jupyter_book.cli.main import main; main()",
        ]
        flags = ["-W", "--keep-going", "--all", "-q"]
        done = subprocess.run(
            [*jupyter_book, "build", str(source), *flags], capture_output=True, text=True
        )
        html = source / "_build" / "html"
        if done.returncode or not (html / "index.html").is_file():
            report = _reason(done.stderr or done.stdout).replace(str(source), str(root))
            raise BuildFailed(f"The book did not build in {output}:\n{report}")
        site.finish(html, opened.values(), texts)
        if broken := site.broken_links(html):
            raise BuildFailed("\n".join([f"The book did not build in {output}:", *broken]))
        files = (path for path in html.rglob("*") if path.is_file())
        pages = {path.relative_to(html.parent).as_posix(): path for path in files}
        with Written(output, say) as written:
            for place, path in pages.items():
                written.put(place, path.read_bytes())
            written.prune(pages)
    return output / "html" / "index.html"


def unused(root: Path) -> list[Path]:
    """List the book's records that none of its notebooks asked for."""
    used: set[str] = set()
    for path in stored.find(root):
        if (keys := stored.records(stored.read(root / path))) is None:
            raise InputError(
                f"{path} does not say which records it uses. "
                f"Run `adapterbook run {path.as_posix()} --publish` first."
            )
        used.update(keys)
    return [path for path in sorted(root.glob("book/results/*.json")) if path.stem not in used]


def init(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the book into ``folder``, and return the files written and those left as they were."""
    source = shipped()
    names = _files(source)
    for name in names:
        for parent in (folder / name).parents:
            if parent.is_file():
                raise InputError(f"{parent} is a file, and the book needs a folder there.")
    kept = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    written = [name for name in names if name not in kept]
    for name in written:
        write_whole(folder / name, (source / name).read_bytes())
    if not (folder / ".gitignore").exists():
        write_whole(folder / ".gitignore", _IGNORED)
    return written, kept
