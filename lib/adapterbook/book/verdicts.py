"""The verdicts that the notebooks have stored, as rows, as text and as Markdown."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.formats import check_format
from adapterbook.report.claims import questions
from adapterbook.report.intervals import signed
from adapterbook.runs.places import book_root, own_folder

Claim = Mapping[str, Any]
_MEASURED = ("verdict", "effect", "interval", "seeds", "detectable", "scale")
_VERDICTS = ("supported", "contradicted", "inconclusive", "descriptive", "untested")


def collect(results_dir: str | Path | None = None) -> list[dict[str, Any]]:
    """List every claim, with what its notebook last computed, or as ``untested``."""
    from adapterbook.book import stored

    root = book_root()
    return read(stored.current(root, own_folder(root, results_dir)))


def read(notebooks: Mapping[Path, Any]) -> list[dict[str, Any]]:
    """Return what :func:`collect` does, for notebooks that have been read already."""
    from adapterbook.book import stored

    blank = {**dict.fromkeys(_MEASURED), "verdict": "untested", "notebook": None}
    rows: dict[str, dict[str, Any]] = {
        name: {"id": name, **blank, **fields} for name, fields in questions().items()
    }
    for path, notebook in notebooks.items():
        for mark in stored.marks(notebook, "claim"):
            check_format(mark["format"], f"A verdict in {path}")
            if mark["id"] not in rows:
                raise InputError(f"{path}: {unknown('claim', mark['id'], rows)}")
            row = rows[mark["id"]]
            if row["notebook"]:
                raise InputError(
                    f"{mark['id']} has two verdicts, in {row['notebook']} and {path}. Keep one."
                )
            row.update({key: mark[key] for key in _MEASURED}, notebook=path.as_posix())
    return list(rows.values())


def as_text(rows: Sequence[dict[str, Any]]) -> str:
    """Lay claims out in columns, with a count of each verdict."""
    lines = [["id", "verdict", "effect", "interval", "seeds", "notebook"]]
    for row in rows:
        effect = "-" if row["effect"] is None else signed(row["effect"], row["interval"])
        interval = " to ".join(signed(end, row["interval"]) for end in row["interval"] or ()) or "-"
        rest = (str(row[key] or "-") for key in ("seeds", "notebook"))
        lines.append([row["id"], row["verdict"], effect, interval, *rest])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    counts = Counter(row["verdict"] for row in rows)
    return "\n".join([*body, "", ", ".join(f"{count} {name}" for name, count in counts.items())])


def substitutions(claims: Sequence[Claim], pages: Mapping[str, str]) -> dict[str, str]:
    """Return ``PAPER_count`` and ``PAPER_table`` for each paper, and ``all_count``.

    Args:
        claims: What :func:`collect` returns.
        pages: The title of each notebook that the book shows, by its path.
    """
    papers: dict[str, list[Claim]] = {}
    for claim in claims:
        papers.setdefault(claim["id"].partition(".")[0].replace("-", "_"), []).append(claim)
    texts = {"all_count": f"{len(claims)} claims: {_count(claims)}"}
    for paper, own in papers.items():
        head = ["| Claim and test | Published | Ours | Verdict and chapter |", "|---|---|---|---|"]
        texts[f"{paper}_table"] = "\n".join([*head, *(_row(claim, pages) for claim in own)])
        texts[f"{paper}_count"] = _count(own)
    return texts


def _count(claims: Sequence[Claim]) -> str:
    counts = Counter(claim["verdict"] for claim in claims)
    return ", ".join(
        f"{counts[name]}\N{NO-BREAK SPACE}{name}" for name in _VERDICTS if counts[name]
    )


def _row(claim: Claim, pages: Mapping[str, str]) -> str:
    test = "" if claim["primary_test"] == "descriptive" else claim["primary_test"]
    effect = spread = ""
    if claim["effect"] is not None:
        effect = signed(claim["effect"], claim["interval"])
    if claim["interval"]:
        low, high = (signed(end, claim["interval"]) for end in claim["interval"])
        spread = f"{low} to {high}, n\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}{claim['seeds']}"
    verdict = f'<span class="verdict {claim["verdict"]}">{claim["verdict"]}</span>'
    if claim["scale"] not in (None, "cpu"):
        verdict += f" at {claim['scale']} scale"
    chapter = claim["notebook"]
    cells = [
        (_plain(claim["question"]), _plain(test)),
        (_plain(claim.get("published") or "-"), _plain(claim.get("source") or "")),
        (effect or "-", spread),
        (verdict, f"[{_plain(pages[chapter])}](/{chapter})" if chapter in pages else ""),
    ]
    return "| " + " | ".join(f"{a}<small>{b}</small>" if b else a for a, b in cells) + " |"


def _plain(text: str) -> str:
    """Escape what Markdown would read as markup."""
    return re.sub(r"([\\`*_$|<>\[\]{}])", r"\\\1", " ".join(text.split()))
