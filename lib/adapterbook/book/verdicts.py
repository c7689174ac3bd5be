"""The verdicts that the notebooks have stored, as rows, as text and as Markdown."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterbook.book import stored
from adapterbook.book.wording import DECISIVE, TESTED, Claim, amounts, link, plain, stated, table
from adapterbook.errors import InputError, unknown
from adapterbook.formats import check_format
from adapterbook.report.claims import questions, rule
from adapterbook.report.intervals import LEVEL, critical, holm, p_value, signed
from adapterbook.runs.places import book_root, own_folder

_MEASURED = ("verdict", "effect", "interval", "seeds", "detectable", "scale")
#: What a mark may lack, and ``holm``: whether a decisive verdict survives Holm's correction.
_FURTHER = ("p", "reason", "protocol", "holm")
_VERDICTS = (*TESTED, "descriptive", "by construction", "out of reach", "withdrawn", "untested")


def collect(results_dir: str | Path | None = None) -> list[dict[str, Any]]:
    """List every claim, with what its notebook last computed, or as ``untested``."""
    root = book_root()
    return read(stored.current(root, own_folder(root, results_dir)))


def read(notebooks: Mapping[Path, Any]) -> list[dict[str, Any]]:
    """Return what :func:`collect` does, for notebooks that have been read already."""
    blank = {**dict.fromkeys(_MEASURED + _FURTHER), "verdict": "untested", "notebook": None}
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
            row.update(p=mark.get("p", _p_of_interval(row)), reason=mark.get("reason"))
            if row["verdict"] in TESTED:  # a mark that does not say has protocol 2 only by a gate
                row["protocol"] = mark.get("protocol", 2 if stored.marks(notebook, "gate") else 1)
    for own in _by_paper(list(rows.values())).values():
        tested = [row for row in own if row["verdict"] in TESTED]
        adjusted = holm([1.0 if row["p"] is None else row["p"] for row in tested])
        for row, p in zip(tested, adjusted, strict=True):
            if row["verdict"] in DECISIVE and row["p"] is not None:
                row["holm"] = p < 1 - LEVEL
    return list(rows.values())


def _p_of_interval(row: Claim) -> float | None:
    """Recover the p-value of a mark that holds only Student's interval."""
    expect, bound, _ = rule(row)
    if not (expect and row["interval"] and row["verdict"] in TESTED):
        return None
    freedom = row["seeds"] - 1
    error = (row["interval"][1] - row["effect"]) / critical(freedom)
    return p_value(row["effect"], error, freedom, expect, bound)


def _by_paper(claims: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    papers: dict[str, list[dict[str, Any]]] = {}
    for claim in claims:
        papers.setdefault(claim["id"].partition(".")[0].replace("-", "_"), []).append(claim)
    return papers


def _holm(claim: Claim) -> str:
    return {True: "survives", False: "fails", None: ""}[claim.get("holm")]


def as_text(rows: Sequence[dict[str, Any]]) -> str:
    """Lay claims out in columns, and then their reasons and caveats, and a count of verdicts."""
    lines = [["id", "verdict", "effect", "interval", "seeds", "Holm", "notebook"]]
    for row in rows:
        effect = "-" if row["effect"] is None else signed(row["effect"], row["interval"])
        interval = " to ".join(signed(end, row["interval"]) for end in row["interval"] or ()) or "-"
        rest = (str(each or "-") for each in (row["seeds"], _holm(row), row["notebook"]))
        lines.append([row["id"], row["verdict"], effect, interval, *rest])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if reasons := [f"{row['id']}: {row['reason']}" for row in rows if row.get("reason")]:
        body += ["", *reasons]
    return "\n".join([*body, "", _count(rows).replace("\N{NO-BREAK SPACE}", " ")])


def substitutions(claims: Sequence[dict[str, Any]], pages: Mapping[str, str]) -> dict[str, str]:
    """Return ``PAPER_count`` and ``PAPER_table`` for each paper, and ``all_count``.

    Args:
        claims: What :func:`collect` returns.
        pages: The title of each notebook that the book shows, by its path.
    """
    texts = {"all_count": f"{len(claims)} claims: {_count(claims)}"}
    for paper, own in _by_paper(claims).items():
        head = ["Claim, as tested", "Published", "Ours", "Verdict and evidence"]
        texts[f"{paper}_table"] = table(head, (_row(claim, pages) for claim in own))
        texts[f"{paper}_count"] = _count(own)
    return texts


def _count(claims: Sequence[Claim]) -> str:
    counts = Counter(claim["verdict"] for claim in claims)
    return ", ".join(
        f"{counts[name]}\N{NO-BREAK SPACE}{name}" for name in _VERDICTS if counts[name]
    )


def _row(claim: Claim, pages: Mapping[str, str]) -> list[str]:
    test = "" if claim["primary_test"] == "descriptive" else f"Test: {claim['primary_test']}"
    if test and claim.get("margin"):
        test += f"; margin {claim['margin']}"
    asked = plain(test)
    if claim["reason"]:
        asked += f'<span class="reason">{plain(claim["reason"])}</span>'
    effect, spread = amounts(claim)
    verdict = (
        f'<span class="verdict {claim["verdict"].replace(" ", "-")}">{claim["verdict"]}</span>'
    )
    if claim["scale"] not in (None, "cpu"):
        verdict += f" at {claim['scale']} scale"
    if claim["protocol"]:
        verdict += f"<small>protocol {claim['protocol']}</small>"
    if _holm(claim):
        verdict += f"<small>{_holm(claim)} Holm's correction</small>"
    chapter = claim["notebook"]
    cells = [
        (plain(stated(claim)), asked),
        (plain(claim.get("published") or "-"), plain(claim.get("source") or "")),
        (plain(effect or "-"), spread),
        (verdict, link(claim, plain(pages[chapter])) if chapter in pages else ""),
    ]
    return [f"{a}<small>{b}</small>" if b else a for a, b in cells]
