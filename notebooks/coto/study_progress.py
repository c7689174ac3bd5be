"""Two adapters, as they were during training."""

import adapterbook as ab
from adapterbook.runs.training.bench import Trained


def progress(first: Trained, second: Trained) -> dict[str, list[float]]:
    """At each snapshot, score the first run alone, pruned, and fused with the second."""
    bench, steps = first.open(), list(first.snapshots())
    found: dict[str, list[float]] = {"steps": [*steps], "alone": [], "pruned": [], "fused": []}
    for step in steps:
        pair = bench.load([run.at(step / first.spec.training.steps) for run in (first, second)])
        bench.model.set_adapter(pair[0])
        found["alone"].append(bench.score())
        ab.prune(bench.model, "every_other", adapter=pair[0])
        found["pruned"].append(bench.take("pruned"))
        ab.merge(bench.model, pair, method="fusion")
        found["fused"].append(bench.take("merged"))
    return found
