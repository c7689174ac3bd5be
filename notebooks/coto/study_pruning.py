"""One adapter, pruned."""

from collections.abc import Sequence

import adapterbook as ab
from adapterbook.runs.training.bench import Trained


def pruning(
    run: Trained, keep: Sequence[str] = (), sparsity: Sequence[float] = ()
) -> dict[str, float]:
    """Score the adapter under each pattern in ``keep``, and at each ``sparsity``."""
    bench, scores = run.open(), {}
    for pattern in keep:
        ab.prune(bench.model, pattern)
        scores[pattern] = bench.take("pruned")
    for share in sparsity:
        ab.prune(bench.model, sparsity=share)
        scores[f"{share:g}"] = bench.take("pruned")
    return scores
