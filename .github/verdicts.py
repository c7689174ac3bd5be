"""Draw the README's picture from the notebooks' verdicts: `python .github/verdicts.py`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from adapterbook import report
from adapterbook.book.verdicts import collect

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

with TemporaryDirectory() as empty:  # so that your own runs are left out
    verdicts = {claim["id"]: claim["verdict"] for claim in collect(empty)}
papers: dict[str, list[str]] = {}
for name, verdict in verdicts.items():
    papers.setdefault(report.title(name.partition(".")[0].replace("-", "_")), []).append(verdict)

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
# A test reads the verdicts back, and fails once the picture is out of date.
figure.savefig(
    Path(__file__).with_suffix(".png"), dpi=160, metadata={"Description": json.dumps(verdicts)}
)
