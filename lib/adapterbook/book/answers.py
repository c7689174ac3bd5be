"""Whether to use each method, and what else was found, for the front page and the README.

``book/answers.yml`` says which results to quote. The advice follows from their verdicts.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbformat import NotebookNode

from adapterbook.book import opening, stored, wording
from adapterbook.book.wording import Claim, plain
from adapterbook.errors import InputError
from adapterbook.report.claims import AHEAD
from adapterbook.report.style import title
from adapterbook.runs.files import parse_yaml, read_text, validated
from adapterbook.runs.spec import Frozen

FILE = Path("book/answers.yml")
#: The advice for each verdict on "the method beats LoRA". Any other verdict is no evidence.
_ADVICE = {
    "supported": "**Yes,** for {}.",
    "doubtful": "**Perhaps,** for {}. It is ahead of LoRA, with a caveat.",
    "contradicted": "**No:** it is behind LoRA. It is meant for {}.",
    "not reproduced": "**No:** any gain is too small to matter. It is meant for {}.",
    "unlikely": "**Probably not:** we find no gain, with a caveat. It is meant for {}.",
    "inconclusive": "**Not on our evidence:** it cannot be told from LoRA. It is meant for {}.",
}
_NO_EVIDENCE = "**We cannot say.** It is meant for {}."


class Quote(Frozen):
    """A page's own finding or, with ``text``, a sentence of values that the page has glued."""

    page: str
    text: str = ""


class InPoints(Frozen):
    """What stands in the figure of effects for a claim that is tested in another unit."""

    statement: str
    #: The published differences.
    effects: str
    #: The name under which the claim's page has glued ours, and then its interval's ends.
    ours: str


class Answer(Frozen):
    """One method. Its lead over LoRA is a ``claim``, or what ``glue_gap`` left in a ``page``."""

    does: str
    use: str
    measure: str
    claim: str = ""
    page: str = ""
    gap: str = ""
    in_points: InPoints | None = None
    #: Claims that are quoted whatever their verdict, and other findings.
    also: tuple[str | Quote, ...] = ()


class Sources(Frozen):
    """The contents of ``book/answers.yml``."""

    methods: dict[str, Answer]
    beyond: tuple[Quote, ...] = ()


@dataclass(frozen=True)
class Answers:
    """The texts, from a book's notebooks and their claims."""

    sources: Sources
    notebooks: Mapping[Path, NotebookNode]
    claims: Sequence[Claim]
    #: Link to the notebooks' files, as the README does, and not to their pages.
    files: bool = False

    def table(self) -> str:
        """Tabulate what each method does, the advice, and the number behind it."""
        rows = []
        for name, answer in self.sources.methods.items():
            verdict, evidence = self._of_claim(answer) if answer.claim else self._of_gap(answer)
            method = self._link(f"**{title(name)}**", f"{name}/method")
            advice = _ADVICE.get(verdict, _NO_EVIDENCE).format(answer.use)
            rows.append([f"{method} {answer.does}.", advice, evidence])
        return wording.table(["Method", "Use it over a tuned LoRA?", "Its lead over LoRA"], rows)

    def findings(self) -> str:
        """List each paper's decisive verdicts, and the further findings that the file names."""
        groups = {}
        for name, answer in self.sources.methods.items():
            decisive = [
                claim["id"]
                for claim in self.claims
                if claim["id"].startswith(f"{name.replace('_', '-')}.")
                and claim["verdict"] in wording.DECISIVE
                and claim["id"] != answer.claim
            ]
            groups[title(name)] = list(dict.fromkeys([*decisive, *answer.also]))
        groups["Beyond the papers"] = list(self.sources.beyond)
        return "\n\n".join(
            "\n".join([f"**{name}**\n", *(f"- {self._finding(each)}" for each in group)])
            for name, group in groups.items()
            if group
        )

    def drawn(self) -> list[Claim]:
        """Return the claims for the figure of effects, each in points if the file says how."""
        others = {each.claim: each.in_points for each in self.sources.methods.values()}
        return [self._in_points(claim, others.get(claim["id"])) for claim in self.claims]

    def _in_points(self, claim: Claim, other: InPoints | None) -> Claim:
        if not (other and claim["notebook"] and claim["verdict"] in wording.TESTED):
            return claim
        if not (ours := stored.glued(self.notebooks[Path(claim["notebook"])]).get(other.ours)):
            raise _outdated(f"the glued value {other.ours} of {claim['notebook']}")
        found = {"effect": ours[0], "interval": ours[1:], "unit": "points"}
        return {**claim, **dict(other), **found, "verdict": wording.BESIDE}

    def _of_claim(self, answer: Answer) -> tuple[str, str]:
        claim = self._claim(answer.claim)
        verdict, caveats = claim["verdict"], plain(wording.caveats(claim))
        found = plain(wording.measured(claim)) if verdict in wording.TESTED else verdict
        return _judged(verdict, f"{self._see(claim, answer.measure)}: {found}.", caveats)

    def _of_gap(self, answer: Answer) -> tuple[str, str]:
        notebook, measure = self._page(answer.page), self._link(answer.measure, answer.page)
        glued = stored.glued(notebook)
        failed = any(gate["state"] == "failed" for gate in stored.marks(notebook, "gate"))
        if failed and glued.get(answer.gap) not in AHEAD:
            return "out of reach", f"{measure}: out of reach, since a gate failed."
        if glued.get(answer.gap) not in AHEAD:
            raise _outdated(f'report.glue_gap("{answer.gap}", ...) in {answer.page}')
        verdict = ("supported", "contradicted", "inconclusive")[AHEAD.index(glued[answer.gap])]
        found = plain(glued[f"{answer.gap}_gap"]).replace(" (95%", " points (95%")
        caveat = plain(glued.get(f"{answer.gap}_caveat", ""))
        return _judged(verdict, f"{measure}: {found}.", caveat)

    def _finding(self, source: str | Quote) -> str:
        if isinstance(source, str):
            claim = self._claim(source)
            where = self._see(claim, "See the runs.") if claim["notebook"] else ""
            return f"{wording.finding(claim)} {where}".strip()
        notebook = self._page(source.page)
        glued = stored.glued(notebook)

        def value(found: re.Match[str]) -> str:
            if found[1] not in glued:
                raise _outdated(f"the glued value {found[1]} of {source.page}")
            return plain(format(glued[found[1]], found[2]))

        if not (text := source.text or opening.own_finding(notebook)):
            raise _outdated(f"the finding of {source.page}")
        text = re.sub(r"\{glue:text\}`([^`:]+):?([^`]*)`", value, " ".join(text.split()))
        return f"{text} {self._link('See the runs.', source.page)}"

    def _claim(self, name: str) -> Claim:
        if not (claim := next((each for each in self.claims if each["id"] == name), None)):
            raise _outdated(f"the claim {name}")
        return claim

    def _page(self, name: str) -> NotebookNode:
        if (path := Path(f"notebooks/{name}.ipynb")) not in self.notebooks:
            raise _outdated(f"the notebook {name}")
        return self.notebooks[path]

    def _link(self, text: str, page: str) -> str:
        return f"[{text}]({'' if self.files else '../'}notebooks/{page}.ipynb)"

    def _see(self, claim: Claim, text: str) -> str:
        if not claim["notebook"]:
            return text
        return f"[{text}]({claim['notebook']})" if self.files else wording.link(claim, text)


def read(root: Path) -> Sources:
    """Read a book's choice of results to quote."""
    path = root / FILE
    return validated(Sources, parse_yaml(read_text(path), path), path)


def _judged(verdict: str, evidence: str, caveats: str) -> tuple[str, str]:
    softer = {"supported": "doubtful", "not reproduced": "unlikely"} if caveats else {}
    return softer.get(verdict, verdict), f"{evidence} {caveats}".strip()


def _outdated(what: str) -> InputError:
    return InputError(f"{FILE} quotes {what}, which the book no longer has. Change that entry.")
