"""The rank and the size of what training changed."""

from typing import Any

import torch

from adapterbook.methods.targets import block_of
from adapterbook.runs.training.bench import Trained

from .changes import changes
from .spectra import effective_rank, eigenspace_overlap

#: The bins of the histogram, as powers of ten. The outer two take whatever lies beyond them.
EDGES = torch.linspace(-7, 1, 33)


def update(run: Trained, every: int = 1, directions: int = 128) -> dict[str, Any]:
    """Describe the change to each projection, in every so-many blocks.

    ``layers`` has each one's effective ``rank``, the most that it could be (``full_rank``), its
    ``norm`` over the weight's, and the ``overlap`` of the weight's top ``directions`` before and
    after. ``counts`` is a histogram of the changed entries' sizes, between the powers of ten in
    ``edges``, and ``unchanged`` counts the rest.
    """
    learner = run.open().learner

    def pick(names: list[str]) -> list[str]:
        blocks = list(dict.fromkeys(map(block_of, names)))[::every]
        return [name for name in names if block_of(name) in blocks]

    layers, counts, unchanged = {}, torch.zeros(len(EDGES) - 1, dtype=torch.long), 0
    for name, before, after in changes(learner, pick, ["attention", "mlp"]):
        change = after - before
        layers[name] = {
            "rank": effective_rank(change),
            "full_rank": min(change.shape),
            "norm": (change.norm() / before.norm()).item(),
            "overlap": eigenspace_overlap(before, after, directions),
        }
        sizes = change[change != 0].abs().log10()
        counts += torch.bucketize(sizes, EDGES[1:-1]).bincount(minlength=len(counts))
        unchanged += change.numel() - len(sizes)
    histogram = {"edges": EDGES.tolist(), "counts": counts.tolist(), "unchanged": unchanged}
    return {"layers": layers, **histogram}
