"""Two adapters, as they were during training."""

from collections.abc import Sequence

import adapterbook as ab
from adapterbook.runs.studies.bench import Bench, Trained


def progress(runs: Sequence[Trained]) -> dict[str, list[float]]:
    """At each snapshot, score the first run alone, pruned, and fused with the second."""
    bench, steps = Bench(runs[0]), list(runs[0].snapshots())
    found: dict[str, list[float]] = {"steps": [*steps], "alone": [], "pruned": [], "fused": []}
    for step in steps:
        pair = bench.load([run.at(step / runs[0].spec.training.steps) for run in runs])
        bench.model.set_adapter(pair[0])
        found["alone"].append(bench.score())
        ab.prune(bench.model, "every_other", adapter=pair[0])
        found["pruned"].append(bench.take("pruned"))
        ab.merge(bench.model, pair, method="fusion")
        found["fused"].append(bench.take("merged"))
    return found
