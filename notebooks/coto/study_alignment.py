"""Two adapters, aligned before they are fused."""

from typing import Any

import adapterbook as ab
from adapterbook.runs.training.bench import Trained


def alignment(first: Trained, second: Trained) -> dict[str, Any]:
    """Align the second adapter to the first. Give each module's gaps and P, and the fused score."""
    bench = first.open()
    (other,) = bench.load([second.adapter])
    modules = ab.align(bench.model, other, "default")
    ab.merge(bench.model, ["default", "aligned"], method="fusion")
    found = {name: module._asdict() for name, module in modules.items()}
    return {"modules": found, "fused": bench.take("merged")}
