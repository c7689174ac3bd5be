"""Tables from records."""

import math
from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from adapterbook.errors import InputError, unknown
from adapterbook.report.style import title
from adapterbook.runs import Record, Tuning

#: Records by label, as ``Lab.final`` and ``Lab.tune`` return them, or a flat list.
Runs = Mapping[str, Iterable[Record] | Tuning] | Iterable[Record]


def grouped(runs: Runs) -> dict[str, list[Record]]:
    """Put records under their labels. In a flat list, a record's label is its method."""
    groups: dict[str, list[Record]] = {}
    if isinstance(runs, Mapping):
        for label, group in runs.items():
            groups[label] = list(group.trials if isinstance(group, Tuning) else group)
    else:
        for record in runs:
            groups.setdefault(record.spec.method.name, []).append(record)
    if not groups or not all(groups.values()):
        raise InputError("There are no records to report. Pass what the lab's runs returned.")
    return groups


def _protocol(record: Record) -> dict[str, object]:
    spec, outcome = record.spec, record.outcome
    return {
        "model": spec.model,
        "model_revision": outcome.model_revision,
        "dataset": spec.data.name,
        "fingerprint": outcome.data.get("fingerprint"),
        "split_hash": outcome.data.get("split_hash"),
        "task_order": outcome.data.get("task_order"),
        "split": spec.split,
        "metric": outcome.metric or None,
        "device": spec.device,
        "precision": spec.precision,
    }


def check_protocol(records: Iterable[Record], vary: Collection[str] = ()) -> None:
    """Refuse records whose scores cannot be compared.

    Args:
        records: The records of one table, figure or difference.
        vary: Parts of the protocol that differ on purpose, such as ``task_order``.
    """
    protocols = [_protocol(record) for record in records]
    names = list(protocols[0]) if protocols else []
    for name in vary:
        if names and name not in names:
            raise unknown("part of the protocol", name, names)
    seen = {
        name: sorted({str(protocol[name]) for protocol in protocols if protocol[name] is not None})
        for name in names
        if name not in vary
    }
    if mixed := {name: values for name, values in seen.items() if len(values) > 1}:
        detail = "; ".join(f"{name}: {' and '.join(values[:3])}" for name, values in mixed.items())
        raise InputError(
            f"These runs follow different protocols ({detail}). Report them apart, or retrain "
            f"them with fresh = True. If the difference is the point, pass vary={list(mixed)}."
        )


def table(runs: Runs, vary: Collection[str] = ()) -> pd.DataFrame:
    """Return one row for each run. A diverged run keeps its row, with no score."""
    groups = grouped(runs)
    check_protocol((record for group in groups.values() for record in group), vary)
    return pd.DataFrame(
        {
            "label": label,
            "method": record.spec.method.name,
            "seed": record.spec.seed,
            "lr": record.spec.training.lr,
            "steps": record.spec.training.steps,
            "status": record.outcome.status,
            "score": record.score,
            "floor": record.floor,
            "trainable": record.outcome.sizes.get("trainable", math.nan),
            "head": record.outcome.sizes.get("head", math.nan),
            "stored_bytes": record.outcome.sizes.get("stored_bytes", math.nan),
            "seconds": record.outcome.seconds,
            **{name: _protocol(record)[name] for name in vary},
        }
        for label, group in groups.items()
        for record in group
    )


def summary(runs: Runs, vary: Collection[str] = ()) -> pd.DataFrame:
    """Return a table to print: for each label, its mean, every seed, its floor and its sizes.

    A label with a diverged seed has no mean, since a mean of the others would flatter it.
    """
    groups = grouped(runs)
    metric = next(iter(groups.values()))[0].outcome.metric or "score"
    rows = {}
    for label, part in table(groups, vary).groupby("label", sort=False):
        if part["seed"].duplicated().any() and not vary:
            raise InputError(
                f"{label} has several runs of one seed. Give each variant its own label, "
                "or use table()."
            )
        scores = part.sort_values("seed", kind="stable")["score"]
        rates = dict.fromkeys(part.loc[part["steps"] > 0, "lr"])
        rows[title(str(label))] = {
            f"mean {metric}": _number(scores.mean(skipna=False), ".1f"),
            "each seed": ", ".join(_number(score, ".1f", "diverged") for score in scores),
            "floor": _number(part["floor"].mean(), ".1f"),
            "rate": ", ".join(f"{rate:g}" for rate in rates) or "-",
            "trainable": _number(part["trainable"].mean(), ",.0f"),
            "stored kB": _number(part["stored_bytes"].mean() / 1000, ",.1f"),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def _number(value: float, form: str, absent: str = "-") -> str:
    return absent if math.isnan(value) else format(value, form)
