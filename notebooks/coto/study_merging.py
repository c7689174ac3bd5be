"""Adapters of one task, merged."""

from collections.abc import Mapping
from typing import Any

import adapterbook as ab
from adapterbook.runs.training.bench import Trained


def merging(*runs: Trained, merges: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Score each of some merges, given by name as the arguments of :func:`adapterbook.merge`."""
    bench = runs[0].open()
    names = ["default", *bench.load([run.adapter for run in runs[1:]])]
    scores = {}
    for label, arguments in merges.items():
        ab.merge(bench.model, names, seed=runs[0].spec.seed, **arguments)
        scores[label] = bench.take("merged")
    return scores
