"""A finished comparison."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from adapterbook.compare import figures
from adapterbook.compare.advice import (
    Advice,
    advise,
    complete,
    differences,
    score_span,
    spanned,
    validation,
    winner,
)
from adapterbook.compare.arms import BASELINE, FLOOR
from adapterbook.compare.plan import Plan
from adapterbook.report import means, title
from adapterbook.runs import Record, Spec, Tuning
from adapterbook.runs.files import damaged

SMOKE_WARNING = "Smoke scale: a few steps that only check the set-up. The result means nothing."
_LINES = """\
from pathlib import Path

from adapterbook.runs.training import predict, score

folder = {folder}
adapter = folder / "{place}"

# The reported test score: {score:.2f}
print(score(adapter, folder=folder / "data"))

# One answer for each input. Put your own in the lists.
inputs = {inputs}
print(predict(adapter, inputs))
"""
#: The weights of an adapter, of a model that was trained whole, and of a baseline.
WEIGHTS = ("adapter_model.safetensors", "model.safetensors", "baseline.safetensors")
_METRICS = {"pearson": "Pearson correlation x 100", "rouge_l": "Rouge-L"}


def run_in(adapter: Path) -> str | None:
    """Return the key of the run that left an adapter, if that can be read."""
    try:
        return Spec(**json.loads((adapter / "run.json").read_bytes())["spec"]).key
    except (OSError, ValueError, KeyError, TypeError):
        return None


@dataclass
class Trials:
    """Every run of a comparison.

    Attributes:
        tuned: For each method that has a learning rate, its runs on validation data.
        final: For each method, one run a seed. It has none if no trial gave a score.
        errors: For each run that failed, by its key, the cause.
    """

    tuned: dict[str, Tuning] = field(default_factory=dict)
    final: dict[str, list[Record]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """What :func:`compare` found.

    Attributes:
        name: What the data is called.
        folder: Where the report, the table and the adapter lie.
        summary: How the data was read, as ``adapterbook inspect`` shows it.
        plan: What was trained.
        trials: The record of every run.
    """

    name: str
    folder: Path
    summary: dict[str, Any]
    plan: Plan
    trials: Trials

    @cached_property
    def winner(self) -> str | None:
        """The method with the best mean on validation data, of those whose seeds all finished."""
        return winner(self.trials.final)

    @cached_property
    def advice(self) -> Advice:
        """The recommendation: its ``method``, ``headline`` and ``reasons``."""
        if self.plan.request.scale == "smoke":
            return Advice(None, SMOKE_WARNING)
        if self.trials.final[FLOOR][0].spec.split != "test":
            return Advice(None, "There are no test rows to check the winner on.")
        return advise(self.trials.final)

    @property
    def saved(self) -> dict[str, Record]:
        """The runs to keep, by folder: the winner's best seed, and the recommended method's."""
        methods = {"adapter": self.winner}
        if self.advice.method != self.winner:
            methods["recommended"] = self.advice.method
        final = self.trials.final
        return {place: max(final[m], key=validation) for place, m in methods.items() if m}

    @property
    def place(self) -> str:
        """The folder of the model to use: the recommended one, or else the winner."""
        return "recommended" if "recommended" in self.saved else "adapter"

    @property
    def floor(self) -> str:
        """The name, in tables and figures, of the model as it is."""
        return "Linear probe" if self.plan.specs[FLOOR].training.head == "probe" else "Frozen"

    @property
    def constant(self) -> tuple[str, dict[str, float]]:
        """The name of the best constant answer, and its score on each split."""
        metrics = next(iter(complete(self.trials.final).values()), None)
        found = metrics[0].outcome.metrics if metrics else {}
        scores = {split: found.get(f"floor_{split}", math.nan) for split in ("validation", "test")}
        return "Majority answer" if self.summary["labels"] else "Constant answer", scores

    @property
    def metric(self) -> str:
        """The name of the score."""
        runs = (run for final in self.trials.final.values() for run in final)
        metric = next(filter(None, (run.outcome.metric for run in runs)), "score")
        return _METRICS.get(metric, metric)

    def runs(self) -> pd.DataFrame:
        """Return one row for each method and seed. If tuning failed, one row shows that."""
        trials, rows = self.trials, []
        saved = {record.spec.key: place for place, record in self.saved.items()}
        for name, final in trials.final.items():
            for run in final or [trials.tuned[name].best]:
                spec, outcome = run.spec, run.outcome
                sizes = ("trainable", "head", "stored_bytes")
                rows.append(
                    {
                        "method": name,
                        "seed": spec.seed,
                        "status": run.outcome.status,
                        "metric": outcome.metric,
                        "validation": outcome.metrics.get("validation", math.nan),
                        "test": outcome.metrics.get("test", math.nan),
                        "floor": outcome.metrics.get("floor_test", math.nan),
                        "lr": spec.training.lr if spec.training.steps else math.nan,
                        "steps": spec.training.steps,
                        **{size: outcome.sizes.get(size) for size in sizes},
                        "train_seconds": round(outcome.train_seconds, 2),
                        "saved": saved.get(spec.key, ""),
                        "error": trials.errors.get(spec.key, ""),
                        "scale": self.plan.request.scale,
                        "model": spec.model,
                        "data": self.name,
                    }
                )
        return pd.DataFrame(rows).astype(dict.fromkeys(sizes, "Int64"))

    def table(self) -> pd.DataFrame:
        """Return a table to print, with a row for each floor and each method."""
        runs, final = self.runs(), self.trials.final
        columns = {
            "validation": runs["validation"],
            "rate": runs["lr"],
            "trainable": runs["trainable"],
            "stored kB": runs["stored_bytes"] / 1000,
            "training s": runs["train_seconds"],
        }
        numbers = pd.DataFrame(columns, dtype=float).where(runs["status"] == "finished")
        forms = {"rate": "g", "trainable": ",.0f", "stored kB": ",.0f", "training s": ",.1f"}
        shown = means(numbers.assign(label=runs["method"]), list(columns), form=forms)

        tests = {name: spanned(*score_span(done), "z.1f") for name, done in complete(final).items()}
        each = runs["test"].map("{:.1f}".format).where(runs["test"].notna(), runs["status"])
        seeds = each.groupby(runs["method"]).agg(", ".join)
        shown.insert(1, "test (95% interval)", [tests.get(name, "-") for name in final])
        for at, (other, name) in enumerate([(FLOOR, self.floor.lower()), (BASELINE, "LoRA")], 2):
            leads = {n: spanned(*lead, "+z.1f") for n, lead in differences(final, other).items()}
            shown.insert(at, f"minus {name}", [leads.get(each, "-") for each in final])
        shown.insert(4, "each seed", [seeds[name] for name in final])
        name, scores = self.constant
        cells = [f"{score:.1f}" for score in scores.values()]
        constant = pd.DataFrame([cells], index=[name], columns=shown.columns[:2])
        return pd.concat([constant, shown.rename(index={title(FLOOR): self.floor})]).fillna("-")

    @property
    def has_adapter(self) -> bool:
        """Whether the winner's weights are in the folder. The book keeps only its records."""
        return self.winner is not None and self.holds("adapter")

    def holds(self, place: str) -> bool:
        """Say whether one of the ``saved`` runs lies in its folder, undamaged."""
        folder = self.folder / place
        files = [path for name in WEIGHTS if (path := folder / name).exists()]
        if files in ([], [folder / WEIGHTS[0]]):
            files = [folder / WEIGHTS[0], folder / "adapter_config.json"]
        return run_in(folder) == self.saved[place].spec.key and not damaged(files)

    def loading(self) -> str:
        """Return lines of Python that, run in the working directory, load the saved adapter."""
        if not self.has_adapter:
            return "# No weights were saved. If the runs came from the book, set fresh = True."
        inside = self.folder.is_relative_to(here := Path.cwd().resolve())
        folder = self.folder.relative_to(here) if inside else self.folder
        return self.lines(f"Path({folder.as_posix()!r})")

    def lines(self, folder: str) -> str:
        """Return the lines of :meth:`loading`, given a Python expression for the folder."""
        row, names = self.summary["head"][0], ("instruction", "text", "text_pair")
        texts = {name: [row[name][:60]] for name in names if name in row}
        inputs = repr(texts) if texts else '{"image": [folder / "example.png"]}'
        score = self.saved[self.place].score
        return _LINES.format(folder=folder, place=self.place, score=score, inputs=inputs)

    def pictures(self) -> dict[str, figures.Picture]:
        """Draw the report's figures."""
        floors, trials = (self.constant[0], self.floor), self.trials
        return figures.draw(self.runs(), trials.final, trials.tuned, self.metric, floors)

    def cautions(self) -> list[str]:
        """List what failed, diverged, was cut short or may be badly tuned."""
        trials, lines = self.trials, []
        for name, final in trials.final.items():
            runs = [*(trials.tuned[name].trials if name in trials.tuned else ()), *final]
            errors = [trials.errors[run.spec.key] for run in runs if run.spec.key in trials.errors]
            if errors:
                lines.append(
                    f"{title(name)} failed in {len(errors)} of {len(runs)} runs, which the same "
                    f"command will try again. {errors[0]}"
                )
            if diverged := sum(run.outcome.status == "diverged" for run in runs):
                lines.append(f"{title(name)} diverged in {diverged} of {len(runs)} runs.")
        if edges := [title(n) for n, t in trials.tuned.items() if t.at_edge and trials.final[n]]:
            names = ", ".join(edges)
            lines.append(f"The best learning rate was the lowest or highest tried for: {names}.")
        if self.winner:
            lines += _truncations(self.saved["adapter"])
        return lines


def _truncations(record: Record) -> list[str]:
    """Say how many texts a final run cut short."""
    data = record.spec.data
    found: Any = record.outcome.data
    limits = {"instruction": data.max_instruction_length, "answer": data.max_answer_length}
    used = sum(found["rows"].get(split, 0) for split in ("train", "validation", "test"))
    return [
        f"Truncated: {count:,} of {used:,} {part}s, to {limits.get(part, data.max_length)} tokens."
        for part, count in found["truncated"].items()
        if count
    ]
