"""One adapter, pruned."""

from collections.abc import Sequence

import adapterbook as ab
from adapterbook.runs.studies.bench import Bench, Trained, need


def pruning(
    runs: Sequence[Trained], keep: Sequence[str] = (), sparsity: Sequence[float] = ()
) -> dict[str, float]:
    """Score the adapter under each pattern in ``keep``, and at each ``sparsity``."""
    need(runs, 1, 1)
    bench, scores = Bench(runs[0]), {}
    for pattern in keep:
        ab.prune(bench.model, pattern)
        scores[pattern] = bench.take("pruned")
    for share in sparsity:
        ab.prune(bench.model, sparsity=share)
        scores[f"{share:g}"] = bench.take("pruned")
    return scores
