"""The front page's figure: each published effect beside ours.

It is HTML, so that it takes the theme's colours, and its labels wrap on a phone.
"""

import html
import math
from collections.abc import Callable, Sequence

from adapterbook.book.wording import BESIDE, TESTED, Claim, link, measured, stated
from adapterbook.errors import InputError

_KEY = (
    '<span class="theirs">&#9670;</span> published, one mark for each model or data set; '
    '<span class="ours">&#9679;</span> ours, with its 95% interval. Differences are in points.'
)


def published(claim: Claim) -> list[float]:
    """Return the published effects that are in the unit of a claim's test."""
    try:
        return [float(word) for word in claim.get("effects", "").split()]
    except ValueError:
        raise InputError(f"In book/claims.csv, {claim['id']} needs numbers as effects.") from None


def _ours(claim: Claim) -> list[float]:
    """Return our effect and its interval, if they count as evidence."""
    counts = claim["verdict"] in (*TESTED, BESIDE) and claim["interval"]
    return [claim["effect"], *claim["interval"]] if counts else []


def figure(claims: Sequence[Claim]) -> str:
    """Draw a row for each claim that has such an effect. Its notebook must be in the book."""
    shown = [claim for claim in claims if published(claim)]
    values = [0, *(value for claim in shown for value in (*published(claim), *_ours(claim)))]
    step = 5 * math.ceil((max(values) - min(values)) / 35) or 1
    low, high = math.floor(min(values) / step), math.floor(max(values) / step) + 1
    ticks = range(low * step, high * step + 1, step)

    def x(value: float) -> str:
        return f"{100 * (value / step - low) / (high - low):.2f}%"

    numbers = "".join(f'<text x="{x(tick)}" y="50%">{tick}</text>' for tick in ticks)
    axis = f'<div class="axis"><span></span><svg aria-hidden="true">{numbers}</svg></div>'
    rows = (_row(claim, ticks, x) for claim in shown)
    parts = [f"<figcaption>{_KEY}</figcaption>", axis, *rows, axis]
    return "\n".join(['<figure class="effects">', *parts, "</figure>"])


def _row(claim: Claim, ticks: range, x: Callable[[float], str]) -> str:
    marks = [
        f'<line class="{"grid" if tick else "zero"}" x1="{x(tick)}" x2="{x(tick)}" y2="100%"/>'
        for tick in ticks
    ]
    marks += [f'<text class="theirs" x="{x(at)}" y="32%">&#9670;</text>' for at in published(claim)]
    ours = "no evidence"
    if values := _ours(claim):
        effect, low, high = map(x, values)
        marks.append(f'<line class="ours" x1="{low}" x2="{high}" y1="66%" y2="66%"/>')
        marks.append(f'<circle class="ours" cx="{effect}" cy="66%" r="4.5"/>')
        ours = measured(claim)
    label = html.escape(stated(claim))
    alt = html.escape(f"Published: {claim['published']}. Ours: {ours}.")
    return (
        f"<div><span>{link(claim, label) if claim['notebook'] else label} "
        f"<small>{claim['verdict']}</small></span>"
        f'<svg role="img" aria-label="{alt}"><title>{alt}</title>{"".join(marks)}</svg></div>'
    )
