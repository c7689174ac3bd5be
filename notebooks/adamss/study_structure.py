"""Whether the rows of a pretrained weight lie near several subspaces."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adapterbook.methods import adamss
from adapterbook.methods.adamss import truncated_svd, with_bias
from adapterbook.methods.base import generator
from adapterbook.methods.targets import find_targets
from adapterbook.runs.training import saved
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.models import load_base

_POINTS, _PIXELS = 24, 48


@torch.no_grad()
def structure(
    run: Trained,
    thresholds: Sequence[float],
    targets: Sequence[str] = ("query",),
    basis_rank: int = 100,
    groups: int = 10,
) -> dict[str, Any]:
    """Segment each target of a run's base model as AdaMSS does, beside a Gaussian matrix.

    ``pretrained`` and ``gaussian`` each have, for every layer: ``counts``, the estimated subspaces
    at each threshold; the Laplacian's ``eigenvalues`` at ``places``, counted from the least; the
    ``sizes`` of the groups; and the share of Z's squares, off its diagonal, that lies ``within``
    the groups, and ``by_chance`` within random groups of those sizes. ``heads`` is the share
    of rows that lie in the commonest group of their attention head. The first layer also has a
    ``picture`` of Z, sorted by group, in thousandths.
    """
    task = saved.tasks_of(run.spec)[0]
    model = load_base(run.spec.model, task.kind, task.labels).model
    found: dict[str, list[dict[str, Any]]] = {"pretrained": [], "gaussian": []}
    for name in find_targets(model, targets):
        weight, stream = with_bias(model.get_submodule(name)), generator(run.spec.seed, name)
        pair = {"pretrained": weight, "gaussian": torch.randn(weight.shape, generator=stream)}
        heads = torch.arange(len(weight)) * model.config.num_attention_heads // len(weight)
        for kind, each in pair.items():
            left = truncated_svd(each, min(basis_rank, *each.shape), run.spec.seed)[0]
            about = _describe(left, thresholds, groups, heads, stream, pictured=not found[kind])
            found[kind].append(about)
    return found


def _describe(
    left: Tensor,
    thresholds: Sequence[float],
    count: int,
    heads: Tensor,
    stream: torch.Generator,
    pictured: bool,
) -> dict[str, Any]:
    values, vectors = torch.linalg.eigh(adamss.laplacian(left))
    groups = adamss.normalised_cut(vectors, min(count, len(left)), seed=0)
    squares = (left @ left.T).square().fill_diagonal_(0)
    places = torch.logspace(0, 1, _POINTS, base=len(values)).round().long().unique()

    def within(labels: Tensor) -> float:
        return (squares[labels[:, None] == labels].sum() / squares.sum()).item()

    about = {
        "counts": [adamss.count_subspaces(values, threshold) for threshold in thresholds],
        "places": places.tolist(),
        "eigenvalues": [round(value, 4) for value in values[places - 1].clamp(min=0).tolist()],
        "sizes": groups.bincount().tolist(),
        "heads": sum(int(groups[heads == h].bincount().max()) for h in heads.unique()) / len(left),
        "within": within(groups),
        "by_chance": within(groups[torch.randperm(len(groups), generator=stream)]),
    }
    if pictured:
        order = groups.argsort(stable=True)
        pooled = F.adaptive_avg_pool2d(squares[order][:, order][None], min(_PIXELS, len(order)))
        about["picture"] = (1000 * pooled[0].sqrt()).round().int().tolist()
    return about
