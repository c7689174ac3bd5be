"""What the build adds to an experiment's page: its finding, set-up, gates, command and anchors."""

import ast
import html
import json
import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_output

from adapterbook.book import set_up, stored
from adapterbook.book.wording import (
    DECISIVE,
    TESTED,
    Claim,
    anchor,
    finding,
    plain,
    spoken,
    stated,
)
from adapterbook.data import samples
from adapterbook.runs.estimate import duration
from adapterbook.runs.record import Record
from adapterbook.runs.store import Store

#: A cell with this tag, followed by a claim's id, draws the figure that decides the claim.
DECIDES = "decides:"
_FINDING = re.compile(r"^:::\{admonition\} Finding\n(.*?)\n:::$\n*", re.DOTALL | re.MULTILINE)
_HEADING = "## The set-up"
_NO_GATE = "This page makes no check, on pilot runs, that its set-up can tell methods apart."
_FOLDED = {"code_prompt_show": "Show the parameters", "code_prompt_hide": "Hide the parameters"}
_GATE = (
    "A *gate* is a check, on pilot runs before the test, that the set-up can tell methods apart."
)


def own_finding(notebook: NotebookNode) -> str:
    """Return the finding that a notebook's author wrote in its first cell, if any."""
    return (
        found[1] if notebook.cells and (found := _FINDING.search(notebook.cells[0].source)) else ""
    )


def command(path: Path, notebook: NotebookNode) -> str:
    """Return the command that trains a notebook's runs again, as it was last executed."""
    given = {}
    for cell in stored.tagged(notebook, stored.INJECTED):
        for name, value in re.findall(r"^(\w+) = (.+)", cell.source, re.MULTILINE):
            given[name] = ast.literal_eval(value)
    words = ["adapterbook", "run", path.relative_to("notebooks").with_suffix("").as_posix()]
    for name, value in given.items():
        words += ["-p", name, value if isinstance(value, str) else json.dumps(value)]
    return shlex.join([*words, "--fresh"] if stored.trains(notebook) else words)


def opened(
    root: Path, path: Path, notebook: NotebookNode, claims: Sequence[Claim], store: Store
) -> NotebookNode:
    """Return a notebook as the book shows it.

    Args:
        root: The book.
        path: The notebook's place in it.
        notebook: As last executed. It is left as it is.
        claims: Every claim, with its verdict.
        store: Holds the notebook's records.
    """
    page = deepcopy(notebook)
    own = [claim for claim in claims if claim["notebook"] == path.as_posix()]
    for claim in own:
        _point_out(page, claim)
    prose = [cell for cell in page.cells if cell.cell_type == "markdown"]
    if not (prose and prose[0].source.startswith("# ")):
        return page

    first = prose[0]
    own.sort(key=lambda claim: (claim["verdict"] not in DECISIVE, claim["verdict"] not in TESTED))
    lines = [own_finding(page), *map(_finding, own)]
    title, _, rest = _FINDING.sub("", first.source).partition("\n")
    if text := "\n\n".join(filter(None, lines)):
        title += f"\n\n:::{{admonition}} Finding\n:class: finding\n\n{text}\n:::"
    first.source = f"{title}\n{rest}"

    if stored.trains(page) and stored.marks(page, "scale"):
        for parameters in stored.tagged(page, "parameters"):  # only a rerun needs them
            parameters.metadata.tags.append("hide-input")
            parameters.metadata.mystnb = _FOLDED
        section = f"{_HEADING}\n\n{_section(root, path, page, store)}\n"
        heading = re.compile(f"^{_HEADING}$", re.MULTILINE)
        if cell := next((cell for cell in prose if heading.search(cell.source)), None):
            cell.source = heading.sub(lambda _: section, cell.source, count=1)
        else:
            introduction, mark, rest = first.source.partition("\n## ")
            first.source = f"{introduction}\n\n{section}{mark}{rest}"
    return page


def _finding(claim: Claim) -> str:
    theirs = f" Published: {plain(claim['published'])}." if claim.get("published") else ""
    return f'{finding(claim)}{theirs} <a href="#{anchor(claim)}">See the runs.</a>'


def _point_out(page: NotebookNode, claim: Claim) -> None:
    """Put a claim's anchor over its figure or table or, if no cell is tagged, over its verdict."""
    places = [
        (cell, at)
        for kind in ("image/png", "text/html")
        for cell in stored.tagged(page, DECIDES + claim["id"])
        for at, output in enumerate(cell.get("outputs", ()))
        if kind in output.get("data", {}) and not stored.note(output)
    ]
    places += [
        (cell, at)
        for cell in page.cells
        for at, output in enumerate(cell.get("outputs", ()))
        if stored.note(output).get("claim", {}).get("id") == claim["id"]
    ]
    cell, at = places[0]
    if "image/png" in (data := cell.outputs[at].data):  # its plain text becomes the alt text
        data["text/plain"] = f"{data.get('text/plain', '')} {spoken(claim)}".strip()
    text = f'<p class="decides" id="{anchor(claim)}">Claim: {html.escape(stated(claim))}</p>'
    note = {"adapterbook": {"anchor": claim["id"]}}
    cell.outputs.insert(at, new_output("display_data", {"text/html": text}, metadata=note))


def _section(root: Path, path: Path, page: NotebookNode, store: Store) -> str:
    files = [store.locate(key) for key in stored.records(page) or ()]
    records = [Record.read(file) for file in files if file] if all(files) else []
    gates = [
        out.data["text/markdown"] for out in stored.outputs(page) if "gate" in stored.note(out)
    ]
    parts = [_GATE, *gates] if gates else [_NO_GATE]
    parts += ["To train it again:", f"```console\n$ {command(path, page)}\n```"]
    if not records:
        return "\n\n".join(parts)

    scales = dict(zip(stored.marks(page, "chapter"), stored.marks(page, "scale"), strict=False))
    table = set_up.describe(root, records, scales)
    for cell in page.cells:  # the table says what each Lab announced, and says it of the records
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if "chapter" not in stored.note(out)]
    about = (
        "*Here* is read from this page's records. The `paper` scale is its chapter's main set-up "
        "at the size that the papers use, without the further data or variants that a page adds. "
        "A remark that says *as printed* describes the published runs, and does not follow a rerun."
    )
    return "\n\n".join([about, f"```{{div}} set-up\n{table}\n```", *parts, _cost(records)])


def _cost(records: Sequence[Record]) -> str:
    seconds = sum(record.outcome.seconds for record in records)
    machines = sorted({_machine(record) for record in records})
    text = (
        f"Its {len(records):,} runs and studies, tuning included, took {duration(seconds)} in all, "
        f"on {' or '.join(machines)}. Without `--fresh`, the page is redrawn from their records."
    )
    names = sorted({record.spec.data.name for record in records if not record.spec.data.whole})
    if lost := [f"`{name}`" for name in names if samples.is_private(name)]:
        text += (
            f" **No public source has our pictures of {' or '.join(lost)}**, so to train you need "
            "[a public stand-in](/book/data-sets.md#samples-that-cannot-be-downloaded)."
        )
    return text


def _machine(record: Record) -> str:
    about = record.hardware
    if about.get("gpu"):
        return plain(str(about["gpu"]))
    name = plain(str(about.get("cpu") or "an unnamed processor"))
    threads = about.get("threads")
    return f"{threads} thread{'' if threads == 1 else 's'} of {name}" if threads else name
