"""A claim's verdict in words. Every page that quotes a verdict takes its text from here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from adapterbook.report.intervals import signed

Claim = Mapping[str, Any]
DECISIVE = ("supported", "contradicted", "not reproduced")
#: How a finding begins, for each verdict that is evidence. The claim's statement follows.
TESTED = {
    "supported": "We find that",
    "contradicted": "Our runs go against the claim that",
    "not reproduced": "We rule out an effect large enough to matter, for the claim that",
    "inconclusive": "We cannot tell whether",
}
#: In place of a verdict, for a measure that only stands beside a claim's test.
BESIDE = "no verdict"


def plain(text: str) -> str:
    """Escape what Markdown would read as markup."""
    return re.sub(r"([\\`*_$|<>\[\]{}])", r"\\\1", re.sub(r"[ \t\n\r]+", " ", text).strip())


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def stated(claim: Claim) -> str:
    """Return a claim as it was tested or, if it has no such statement, its question."""
    text = claim.get("statement") or claim["question"]
    return str(text[0].upper() + text[1:])


def anchor(claim: Claim) -> str:
    """Name the place, in a claim's page, of the figure that decides it."""
    return f"claim-{claim['id'].replace('.', '-')}"


def link(claim: Claim, text: str) -> str:
    """Link from a page in ``book`` to that figure. MyST links only to headings, so this is HTML."""
    return (
        f'<a href="../{claim["notebook"].removesuffix(".ipynb")}.html#{anchor(claim)}">{text}</a>'
    )


def amounts(claim: Claim) -> tuple[str, str]:
    """Return a claim's effect with its unit, and its interval. Either may be empty."""
    if claim["effect"] is None:
        return "", ""
    effect = f"{signed(claim['effect'], claim['interval'])} {claim.get('unit', '')}".strip()
    if not claim["interval"]:
        return effect, ""
    low, high = (signed(end, claim["interval"]) for end in claim["interval"])
    return effect, f"{low} to {high}, n\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}{claim['seeds']}"


def measured(claim: Claim) -> str:
    """Return both, as a phrase."""
    effect, interval = amounts(claim)
    return f"{effect} (95% interval {interval})" if interval else effect or "no estimate"


def caveats(claim: Claim) -> str:
    """Return what a reader must know beside a verdict, if anything."""
    holm = "It does not survive Holm's correction." if claim["holm"] is False else ""
    return f"{claim['reason'] or ''} {holm}".strip()


def spoken(claim: Claim) -> str:
    """Put a verdict in a sentence or two of plain text."""
    verdict = claim["verdict"]
    statement = claim.get("statement") or claim["primary_test"]
    if verdict in TESTED:
        text = f"{TESTED[verdict]} {statement}: {measured(claim)}."
    elif verdict == "descriptive":
        text = claim["question"] + (f" Measured: {measured(claim)}." if amounts(claim)[0] else "")
    else:
        text = f"There is no verdict on whether {statement}."
    return f"{text} {caveats(claim)}".strip()


def finding(claim: Claim) -> str:
    """Put it in Markdown, after the verdict's name."""
    scale = "" if claim["scale"] in (None, "cpu") else f" at {claim['scale']} scale"
    return f"**{claim['verdict'].capitalize()}{scale}.** {plain(spoken(claim))}"
