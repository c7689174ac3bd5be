"""What the chapters on sequences of classes share: their runs, metrics and tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from adapterbook import report
from adapterbook.report import Estimate, continual
from adapterbook.runs import Lab, Record, Spec, Tuning
from adapterbook.runs.spec import Method

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Records by label.
Runs = Mapping[str, Sequence[Record]]
#: What differs in the protocol when the same rows are cut into another number of tasks.
CUT = ("fingerprint", "split_hash", "task_order")
#: What differs between seeds that stop early, since each has drawn other classes.
EARLY = ("scored_rows",)
JOINT = "Joint training"
#: The methods that are scored after every task, and so have an AAA and an FM.
FOLLOWED = ("sd_lora", "inf_lora", "One LoRA", "ranpac")
_OWN_HEADS = ("class_means", "aper", "ranpac", "ease")
#: What is measured of some methods' final runs, beside the cost of a prediction.
_PROBES = {"task_arithmetic": ["without_memory"], "moe_lora": ["gates"]}


def tune(lab: Lab, *labels: str) -> dict[str, Tuning]:
    """Choose some methods' rates, on the validation data of the first tasks."""
    return retune(lab, lab.specs(*labels))


def retune(
    lab: Lab, specs: Mapping[str, Spec], rates: Sequence[float] | None = None
) -> dict[str, Tuning]:
    """Do so for any specs. A head whose scores are no probabilities chooses by accuracy."""
    tuned: dict[str, Tuning] = {}
    for by in ("validation_loss", "score"):
        some = {k: spec for k, spec in specs.items() if _computes_head(spec) == (by == "score")}
        tuned |= lab.tune(at_the_end(some), rates, first_tasks=lab.extra["tuned_on"], by=by)
    return {label: replace(tuned[label], base=spec) for label, spec in specs.items()}


def _computes_head(spec: Spec) -> bool:
    return spec.method.name in _OWN_HEADS or spec.method.options.get("head") == "means"


def at_the_end(specs: Mapping[str, Spec | Tuning]) -> dict[str, Spec]:
    """Score these after the last task alone, which saves a third of a run."""
    plain = {k: each.spec if isinstance(each, Tuning) else each for k, each in specs.items()}
    return {k: spec.but(data=spec.data.but(final_only=True)) for k, spec in plain.items()}


def chosen(lab: Lab, tuned: Mapping[str, Tuning]) -> dict[str, Spec]:
    """Return the specs of final runs, after a second round on the whole sequence.

    It chooses O-LoRA's penalty, and offers a third of their rate to the methods that overwrite
    one set of weights, since what they forget shows late.
    """
    specs = {label: tuning.spec for label, tuning in tuned.items()}
    for label, spec in specs.items():
        if label == "o_lora":
            tried = [spec.with_options(penalty=each) for each in lab.extra["penalties"]]
        elif label in ("full", "One LoRA") and len(tuned[label].trials) > 1:
            lower = spec.training.but(lr=float(f"{spec.training.lr / 3:.3g}"))
            tried = [spec, spec.but(training=lower)]
        else:
            continue
        trials = lab.pilot(at_the_end({each.key: each for each in tried}), seeds=1)
        merits = [np.nan_to_num(tuned[label].merit(run), nan=-np.inf) for (run,) in trials.values()]
        specs[label] = tried[int(np.argmax(merits))]
    specs |= at_the_end({label: specs[label] for label in specs if label not in FOLLOWED})
    return {
        label: spec.but(probes=("inference", *_PROBES.get(spec.method.name, ())))
        for label, spec in specs.items()
    }


def bounds(lab: Lab) -> dict[str, Spec]:
    """Return the floor, class means, and the ceiling: one LoRA that sees all classes at once."""
    joint = lab.tune({JOINT: lab.spec(JOINT).in_tasks(1)})[JOINT].spec
    return {"class_means": lab.spec("class_means"), JOINT: joint}


def elsewhere(lab: Lab, other: Mapping[str, Any], *labels: str) -> dict[str, Spec]:
    """Tune some methods and the ceiling again for other data, and show that data's gate."""
    specs = {label: moved(lab.spec(label), other) for label in (*labels, "class_means", JOINT)}
    limits = {"class_means": specs.pop("class_means"), JOINT: specs.pop(JOINT).in_tasks(1)}
    limits[JOINT] = lab.tune({JOINT: limits[JOINT]})[JOINT].spec
    found = {k: spec.but(probes=()) for k, spec in chosen(lab, retune(lab, specs)).items()}
    floor, joint = lab.pilot(at_the_end(limits)).values()
    words = f"on {other['data']['name']}, joint training beats class means"
    report.gate(words, joint, less=floor, vary=CUT, above=5, scale=lab.scale)
    return at_the_end(found | limits)


def moved(spec: Spec, other: Mapping[str, Any]) -> Spec:
    """Return a spec as it is on one of the settings' ``datasets``."""
    training = spec.training.but(steps=round(spec.training.steps * other.get("length", 1)))
    model = other.get("model", spec.model)
    return spec.but(model=model, data=spec.data.but(**other["data"]), training=training)


def unadapted(spec: Spec) -> Spec:
    """Return the frozen model under the same head. Only an adapter can hold the library's."""
    if spec.method.options.get("head") == "means":
        return spec.but(training=spec.training.but(steps=0))
    return spec.but(method=Method(name="frozen"), training=spec.training.but(head_lr=None))


def gated(lab: Lab) -> tuple[dict[str, list[Record]], dict[str, Any]]:
    """Show the set-up's gates. Return the runs of :func:`bounds`, and arguments for a claim."""
    limits = bounds(lab)
    pilots = lab.pilot(at_the_end(limits | tune(lab, "One LoRA", "Old terms frozen")))
    tests = {
        "joint training beats class means": (JOINT, "class_means", 5),
        "joint training beats one LoRA that meets the tasks in turn": (JOINT, "One LoRA", 5),
        "a LoRA for each task beats class means": ("Old terms frozen", "class_means", 3),
    }
    gates = [
        report.gate(words, pilots[ahead], less=pilots[behind], vary=CUT, above=by, scale=lab.scale)
        for words, (ahead, behind, by) in tests.items()
    ]
    runs = lab.final(limits)
    return runs, {"scale": lab.scale, "gates": gates, "frozen": runs["class_means"]}


def first_task(lab: Lab, specs: Mapping[str, Spec]) -> dict[str, list[Record]]:
    """Pilot some methods, and class means, on the first task alone."""
    cut = {"first_tasks": 1, "eval_shots": lab.extra["gate_shots"]}
    every = {**specs, "class_means": lab.spec("class_means")}
    return lab.pilot({k: s.but(data=s.data.but(**cut), probes=()) for k, s in every.items()})


def gap(runs: Runs, first: str, second: str) -> Estimate:
    """Estimate one label's score less another's, over their shared seeds and the test rows."""
    count = min(len(runs[first]), len(runs[second]))
    return report.paired(runs[first][:count], runs[second][:count], vary=CUT, test_noise=True)


def leads(cases: Mapping[str, Runs], label: str) -> pd.DataFrame:
    """Tabulate a label's lead in Acc over each other one, with a column for each case."""
    found = {
        case: {report.title(k): gap(runs, label, k).brief for k in runs if k != label}
        for case, runs in cases.items()
    }
    return pd.DataFrame(found).fillna("-").rename_axis(f"{report.title(label)}'s lead over")


def levels(limits: Runs) -> dict[str, Any]:
    """Return arguments that draw the floor and the ceiling in a figure of Acc."""
    means = {label: fmean(run.score for run in runs) for label, runs in limits.items()}
    return {"levels": means, "colours": {JOINT: "#222222"}}


def measure(curve: str, metric: Callable[[Any], float]) -> Callable[[Record], float]:
    """Return what applies a metric to a record's curve, and gives NaN if it has none."""

    def of(record: Record) -> float:
        known = (
            record.finished and curve in record.outcome.curves and not record.spec.data.final_only
        )
        return metric(record.outcome.curves[curve]) if known else math.nan

    return of


#: A record's AAA, FM, and forgetting of its first task. A run of one task has none.
aaa = measure("overall", fmean)
fm = measure("scores", continual.fm)
fm_first = measure("scores", lambda scores: continual.forgetting(scores)[0])
#: The mean of each task's score just after it was learnt.
learnt = measure("scores", lambda rows: fmean(row[-1] for row in rows))
#: The three figures that these chapters report, as measures for ``report.results``.
MEASURES: dict[str, Any] = {"Acc": "score", "AAA": aaa, "FM": fm}


def table(runs: Runs, vary: Collection[str] = ()) -> pd.DataFrame:
    """Tabulate Acc, AAA and FM beside the rate, the sizes and the passes through the backbone."""
    shown = report.summary(runs, vary)
    shown = shown.rename(columns={shown.columns[0]: "Acc"}).drop(columns="floor")
    frame = report.table(runs, vary, AAA=aaa, FM=fm, passes=_passes)
    shown = shown.join(report.means(frame, ["AAA", "FM", "passes"], form={"passes": ".0f"}))
    first = ["Acc", "AAA", "FM", "stored kB", "passes"]  # a narrow page scrolls to the rest
    return shown[[*first, *shown.columns.drop(first)]]


def accuracies(runs: Runs) -> pd.DataFrame:
    """Tabulate Acc alone, beside the rate and the sizes."""
    return table(runs).drop(columns=["AAA", "FM", "passes"])


def _passes(record: Record) -> float:
    probes: Any = record.outcome.probes
    return probes.get("inference", {}).get("passes", math.nan)


def best(runs: Runs, labels: Sequence[str]) -> str:
    """Return the label whose runs have the best mean score on validation data."""

    def validation(label: str) -> float:
        return fmean(record.outcome.metrics.get("validation", -math.inf) for record in runs[label])

    return max(labels, key=validation)


def mean_matrix(records: Sequence[Record], *path: str) -> Any:
    """Average a matrix over seeds, with NaN at the end of short rows, or for an unfinished run."""
    if not all(record.finished for record in records):
        return math.nan
    matrices = (report.found(record, *path) for record in records)
    return np.mean([pd.DataFrame(map(pd.Series, rows)) for rows in matrices], axis=0)


def plot_anytime(runs: Runs, limits: Runs) -> Axes:
    """Draw the accuracy over all classes so far, beside the floor's, and the last ceiling."""
    limits = report.first(limits, len(next(iter(runs.values()))))
    frame = report.curves({**runs, "class_means": limits["class_means"]}, "overall")
    ylabel = "Test accuracy on the classes so far"
    return report.lines(
        frame, **levels({JOINT: limits[JOINT]}), xlabel="Tasks learnt", ylabel=ylabel
    )


def theirs(metric: str, *tables: str) -> pd.DataFrame:
    """Return SD-LoRA's published figures, with a row for each method."""
    rows = pd.concat(report.published("sd_lora", name) for name in tables)
    rows = rows[rows["metric"] == metric]
    wide = rows.pivot_table("value", "method", "setting", aggfunc="first", sort=False)
    wide = wide.rename_axis(index=None, columns=f"Published {metric}")
    return wide.map("{:.2f}".format, na_action="ignore").fillna("-")
