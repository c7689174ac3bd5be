"""Who does the work in one adapter."""

from typing import Any, Literal

import adapterbook as ab
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import evaluate


def shapley(
    run: Trained,
    players: Literal["block", "module"] = "block",
    method: Literal["permutation", "multilinear", "exact"] = "permutation",
    evaluations: int = 200,
    rows: int | None = None,
    at: float = 1.0,
) -> dict[str, Any]:
    """Share out the score on at most ``rows`` rows, after a share ``at`` of the run's steps."""
    bench = run.open(rows)
    bench.model.set_adapter(*bench.load([run.at(at)]))
    found = ab.shapley_values(
        bench.model,
        lambda: evaluate(bench.learner, bench.exams)[1],
        players=players,
        method=method,
        evaluations=evaluations,
        seed=run.spec.seed,
    )
    return {name: getattr(found, name) for name in ("values", "errors", "full", "empty")}
