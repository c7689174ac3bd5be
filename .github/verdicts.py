"""Write the README's results, and draw its picture: `python .github/verdicts.py`.

Both come from the published notebooks. A test fails once either is out of date.
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from adapterbook import report
from adapterbook.book import answers, stored
from adapterbook.book.verdicts import read, substitutions

ROOT, PICTURE = Path(__file__).parents[1], Path(__file__).with_suffix(".png")
START, END = "<!-- Written by .github/verdicts.py -->\n", "<!-- End of what it writes -->\n"
SHADES = {
    "supported": "#0072b2",
    "contradicted": "#d55e00",
    "not reproduced": "#e69f00",
    "inconclusive": "#a6a6a6",
    "descriptive": "#efe3b8",
    "by construction": "#bfdff2",
    "out of reach": "#cc79a7",
    "withdrawn": "#4d4d4d",
    "untested": "white",
}


def results():
    """Return the README as it should be, and each claim's verdict."""
    notebooks = {path: stored.read(ROOT / path) for path in stored.find(ROOT)}
    claims = read(notebooks)
    found = answers.Answers(answers.read(ROOT), notebooks, claims, files=True)
    parts = [
        found.table(),
        f"From the papers we drew [{substitutions(claims, {})['all_count']}](book/claims.md).",
        "<details><summary>What else held, and what did not</summary>",
        found.findings(),
        "</details>",
    ]
    before, rest = (ROOT / "README.md").read_text("utf-8").split(START)
    text = "\n".join([before + START, *(f"{part}\n" for part in parts), END + rest.split(END)[1]])
    return text, {claim["id"]: claim["verdict"] for claim in claims}


def draw(verdicts):
    """Draw a box for each claim. The file also keeps the verdicts, for the test to read."""
    papers: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        papers.setdefault(report.title(name.partition(".")[0].replace("-", "_")), []).append(
            verdict
        )

    report.use_style()
    figure, ax = plt.subplots(figsize=(6.8, 2.7))
    for paper, own in papers.items():
        shades = [SHADES[verdict] for verdict in sorted(own, key=list(SHADES).index)]
        ax.barh([paper] * len(own), 1, 0.7, range(len(own)), color=shades, edgecolor="#333333")
    ax.set(title=f"The {len(verdicts)} claims, tested on small models", xlabel="Claims")
    ax.invert_yaxis()
    ax.grid(visible=False)
    keys = [
        Patch(facecolor=shade, edgecolor="#333333", label=f"{count} {verdict}")
        for verdict, shade in SHADES.items()
        if (count := list(verdicts.values()).count(verdict))
    ]
    figure.legend(handles=keys, loc="outside right center", fontsize=10)
    figure.savefig(PICTURE, dpi=160, metadata={"Description": json.dumps(verdicts)})


if __name__ == "__main__":
    readme, verdicts = results()
    (ROOT / "README.md").write_text(readme, "utf-8")
    draw(verdicts)
