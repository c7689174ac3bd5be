"""Two adapters, aligned before they are fused."""

from collections.abc import Sequence
from typing import Any

import adapterbook as ab
from adapterbook.runs.studies.bench import Bench, Trained


def alignment(runs: Sequence[Trained]) -> dict[str, Any]:
    """Align the second adapter to the first. Give each module's gaps and P, and the fused score."""
    bench = Bench(runs[0])
    (other,) = bench.load([runs[1].adapter])
    modules = ab.align(bench.model, other, "default")
    ab.merge(bench.model, ["default", "aligned"], method="fusion")
    found = {name: module._asdict() for name, module in modules.items()}
    return {"modules": found, "fused": bench.take("merged")}
