"""Adapters of several tasks, merged into one."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import adapterbook as ab
from adapterbook.errors import InputError
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.evaluation import floor


def multi_task(*runs: Trained, clusterings: int = 1) -> dict[str, Any]:
    """Give each task's accuracy under its own adapter, with none, and under each merge of all.

    A task keeps its own head. LoRA-LEGO's score is the mean over ``clusterings``.
    """
    found = []
    for run in runs:
        bench = run.open()
        if not bench.learner.problem.labels:
            raise InputError(f"{run.spec.data.name} has no classes, so it has no accuracy.")
        bench.exams = [replace(exam, metric="accuracy") for exam in bench.exams]
        others = iter(bench.load([other.adapter for other in runs if other is not run]))
        names = ["default" if each is run else next(others) for each in runs]
        scores = {"floor": floor(bench.learner, bench.exams), "own": bench.score()}
        scores["head alone"] = bench.score_without_adapters()
        for method in ("fusion", "ensemble", "lego"):
            each = []
            for index in range(clusterings if method == "lego" else 1):
                seed = runs[0].spec.seed * clusterings + index  # every task gets the same merge
                ab.merge(bench.model, names, method=method, head="default", seed=seed)
                each.append(bench.take("merged"))
            scores[method] = fmean(each)
        found.append(scores)
    return {"tasks": found}
