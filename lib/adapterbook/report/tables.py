"""Records as DataFrames, and the tables that are printed from them.

Every frame that is made of records has the columns ``label``, ``method``, ``seed``, ``lr`` and
``status``. A run that did not finish keeps its rows, with NaN for its measurements.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, combinations
from typing import Any

import pandas as pd

from adapterbook.errors import InputError, unknown
from adapterbook.report.style import title
from adapterbook.runs.places import book_root
from adapterbook.runs.record import Record
from adapterbook.runs.tuning import Tuning

#: Records by label, as ``Lab.final`` and ``Lab.tune`` return them, or a flat list.
Runs = Mapping[str, Iterable[Record] | Tuning] | Iterable[Record]
#: A function of a finished record, or a path for :func:`found`: one name, or a tuple of steps.
Measure = Callable[[Record], Any] | str | tuple[str | int, ...]
#: The parts of the protocol that a seed draws under protocol 2.
_DRAWN = ("fingerprint", "split_hash", "task_order")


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


def first(runs: Runs, count: int) -> dict[str, list[Record]]:
    """Keep each label's first seeds."""
    return {label: records[:count] for label, records in grouped(runs).items()}


def pairs(runs: Runs) -> dict[str, list[Record]]:
    """List every pair of each label's runs end to end, for a study with ``together=2``.

    Compare such studies with :func:`paired`, which allows for the runs that they share.
    """
    return {label: [*chain(*combinations(each, 2))] for label, each in grouped(runs).items()}


def found(record: Record, *path: str | int) -> Any:
    """Return one of a run's results, or NaN if the run did not finish.

    The path begins with the name of a probe or a study's result, a curve, a metric, a size, or
    ``score``, sought in that order. Further steps index into it: ``"bytes", "optimiser"``.
    """
    if not record.finished:
        return math.nan
    outcome = record.outcome
    value: Any = {
        "score": record.score,
        **outcome.sizes,
        **outcome.metrics,
        **outcome.curves,
        **outcome.probes,
    }
    for step in path:
        if isinstance(value, dict) and step not in value:
            raise unknown("result", str(step), value)
        value = value[step]
    return value


def measured(record: Record, measure: Measure) -> Any:
    """Apply a measure to a record. A run that did not finish gives NaN."""
    if not record.finished:
        return math.nan
    if callable(measure):
        return measure(record)
    return found(record, measure) if isinstance(measure, str) else found(record, *measure)


def _protocol(record: Record) -> dict[str, object]:
    spec, outcome = record.spec, record.outcome
    return {
        "protocol": spec.protocol,
        "model": spec.model,
        "model_revision": outcome.model_revision,
        "dataset": spec.data.name,
        "fingerprint": outcome.data.get("fingerprint"),
        "split_hash": outcome.data.get("split_hash"),
        "task_order": outcome.data.get("task_order"),
        "scored_rows": outcome.marks and outcome.marks.rows,
        "split": spec.split,
        "metric": outcome.metric or None,
        "device": spec.device,
        "precision": spec.precision,
    }


def check_protocol(records: Iterable[Record], vary: Collection[str] = ()) -> None:
    """Refuse records whose scores cannot be compared.

    What a seed draws, and its precision, are compared only within that seed.

    Args:
        records: The records of one table, figure or difference.
        vary: Parts of the protocol that differ on purpose, such as ``task_order``.
    """
    seen: dict[tuple[str, int | None], set[str]] = {}
    for record in records:
        protocol = _protocol(record)
        for name in set(vary) - set(protocol):
            raise unknown("part of the protocol", name, protocol)
        for name, value in protocol.items():
            if value is not None and name not in vary:
                drawn = name == "precision" or (record.spec.protocol == 2 and name in _DRAWN)
                seen.setdefault((name, record.spec.seed if drawn else None), set()).add(str(value))
    if mixed := {name: sorted(values) for (name, _), values in seen.items() if len(values) > 1}:
        detail = "; ".join(f"{name}: {' and '.join(values[:3])}" for name, values in mixed.items())
        raise InputError(
            f"These runs follow different protocols ({detail}). Report them apart, or retrain "
            f"them with fresh = True. If the difference is the point, pass vary={list(mixed)}."
        )


def _rows(runs: Runs, vary: Collection[str]) -> list[tuple[Record, dict[str, Any]]]:
    """Return each record with the columns that describe it."""
    groups = grouped(runs)
    check_protocol((record for group in groups.values() for record in group), vary)
    return [
        (record, {"label": label, **_columns(record, vary)})
        for label, group in groups.items()
        for record in group
    ]


def _columns(record: Record, vary: Collection[str]) -> dict[str, Any]:
    return {
        "method": record.spec.method.name,
        "seed": record.spec.seed,
        "lr": record.spec.training.lr,
        "steps": record.spec.training.steps,
        "status": record.outcome.status,
        "score": record.score,
        "floor": record.floor,
        "protocol": record.spec.protocol,
        "trainable": record.outcome.sizes.get("trainable", math.nan),
        "head": record.outcome.sizes.get("head", math.nan),
        "stored_bytes": record.outcome.sizes.get("stored_bytes", math.nan),
        "seconds": record.outcome.seconds,
        **{name: _protocol(record)[name] for name in vary},
    }


def table(runs: Runs, vary: Collection[str] = (), **measures: Measure) -> pd.DataFrame:
    """Return one row for each run. A run that did not finish keeps its row, with no score.

    The columns are ``label``, ``method``, ``seed``, ``lr``, ``steps``, ``status``, ``score``,
    ``floor``, ``protocol``, ``trainable``, ``head``, ``stored_bytes`` and ``seconds``.

    Args:
        runs: Records by label, tunings by label, or a list of records.
        vary: Parts of the protocol that differ on purpose. Each becomes a column.
        **measures: More columns. Each is a function of a finished record, or a path for
            :func:`found`, as in ``table(runs, fused="fused", state=("bytes", "optimiser"))``.
    """
    return pd.DataFrame(
        row | {name: measured(record, measure) for name, measure in measures.items()}
        for record, row in _rows(runs, vary)
    )


def results(
    runs: Runs,
    measures: Mapping[Any, Measure] | Sequence[str] = ("score",),
    name: str = "measure",
    vary: Collection[str] = (),
) -> pd.DataFrame:
    """Return one row for each run and measure, with the measurement in the column ``value``.

    Args:
        runs: As for :func:`table`, whose columns this frame has too.
        measures: The names of results, or measures under any keys: ``{0: "score", 50: "0.5"}``.
        name: The column that takes those names or keys.
        vary: Parts of the protocol that differ on purpose.
    """
    if not isinstance(measures, Mapping):
        measures = {each: each for each in measures}
    rows = _rows(runs, vary)
    return pd.DataFrame(
        row | {name: key, "value": measured(record, measure)}
        for key, measure in measures.items()
        for record, row in rows
    )


def curves(
    runs: Runs,
    curve: Measure = "loss",
    x: Measure | Iterable[float] | None = None,
    vary: Collection[str] = (),
) -> pd.DataFrame:
    """Return one row for each run and point of a curve, in the columns ``x`` and ``value``.

    A run that did not finish has what it logged of a named curve, and then a row of NaN.

    Args:
        runs: As for :func:`table`, whose columns this frame has too.
        curve: A measure that gives a list of values, or a dict or Series of values by place.
        x: The places of a list's values, or a measure that gives them. A tuple counts as a
            path. By default the places are 1, 2, 3 and so on.
        vary: Parts of the protocol that differ on purpose.
    """

    def points(record: Record) -> list[tuple[Any, Any]]:
        values: Any = []
        if record.finished:
            values = measured(record, curve)
        elif isinstance(curve, str):
            values = record.outcome.curves.get(curve, [])
        if isinstance(values, Mapping | pd.Series):
            return list(values.items())
        if callable(x) or isinstance(x, str | tuple):
            places = measured(record, x) if record.finished else []
        else:
            places = range(1, len(values) + 1) if x is None else x
        known = list(zip(places, values, strict=False))
        return known if record.finished else [*known, (math.nan, math.nan)]

    described = _rows(runs, vary)
    rows = [
        row | {"x": place, "value": value}
        for record, row in described
        for place, value in points(record)
    ]
    columns = dict.fromkeys([*described[0][1], "x", "value"])
    return pd.DataFrame(rows, columns=list(columns)).astype({"value": float})


def stack(frames: Mapping[Any, pd.DataFrame], name: str | Sequence[str]) -> pd.DataFrame:
    """Join frames end to end, with their keys in a new column. Tuples take a list of names."""
    names = [name] if isinstance(name, str) else list(name)
    return pd.concat(frames, names=names).reset_index(names).reset_index(drop=True)


def less_first(frame: pd.DataFrame, value: str = "value") -> pd.Series:
    """Return a column less its value in the first label's row of the same seed and place ``x``."""
    keys = [name for name in ("seed", "x") if name in frame]
    own = frame.loc[frame["label"] == frame["label"].iloc[0], [*keys, value]]
    return frame[value] - frame[keys].merge(own, "left", validate="m:1")[value].to_numpy()


def unfinished(frame: pd.DataFrame) -> str:
    """Count a frame's runs that did not finish, as in ``1 diverged, 2 failed``.

    Rows that share a seed and a learning rate count as one run.
    """
    if "status" not in frame:
        return ""
    runs = frame.filter(["status", "seed", "lr"]).drop_duplicates()
    counts = runs["status"].value_counts(sort=False).drop("finished", errors="ignore")
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def mean_by(frame: pd.DataFrame, keys: Sequence[str], value: str) -> pd.Series:
    """Average a column in groups. A group with a NaN has no mean, since the rest would flatter."""
    groups = frame.groupby(list(keys), sort=False)[value]
    return groups.mean().where(groups.count() == groups.size())


def means(
    frame: pd.DataFrame,
    values: str | Sequence[str] = "value",
    *,
    index: str | Sequence[str] = "label",
    columns: str | None = None,
    form: str | Mapping[str, str] = ".1f",
) -> pd.DataFrame:
    """Return a table of means to print, in the frame's own order and with the methods' titles.

    The cells are text, so that tables join. Where runs did not finish, a cell counts them, as in
    ``1 diverged``. Any other cell without a mean shows a dash.

    Args:
        frame: Any long frame, such as that of :func:`results` or :func:`published`.
        values: The column to average, or several.
        index: The column whose entries become the rows, or several.
        columns: The column whose entries become the columns.
        form: The format of all values, or formats by the name of a column in ``values``.
    """
    names = [values] if isinstance(values, str) else list(values)
    forms = dict.fromkeys(names, form) if isinstance(form, str) else form
    keys = [index] if isinstance(index, str) else list(index)
    if columns:
        keys.append(columns)
    notes = [unfinished(part) or "-" for _, part in frame.groupby(keys, sort=False)]
    cells = {}
    for name in names:
        mean = mean_by(frame, keys, name)
        cells[name] = _text(mean, forms.get(name, ".1f")).where(mean.notna(), notes)
    shown = pd.DataFrame(cells)
    if columns:
        order = pd.MultiIndex.from_product([names, frame[columns].unique()])
        rows = shown.index.droplevel(columns).unique()
        shown = shown.unstack(columns).reindex(index=rows, columns=order).fillna("-")
        if isinstance(values, str):
            shown = shown[values]
    shown = shown.rename(index=title, columns=title)
    return shown.rename_axis(index=[None] * shown.index.nlevels)


def summary(runs: Runs, vary: Collection[str] = ()) -> pd.DataFrame:
    """Return a table to print: for each label, its mean, every seed, its floor and its sizes.

    A label with an unfinished seed has no mean, since a mean of the others would flatter it.
    """
    groups = grouped(runs)
    metric = next(iter(groups.values()))[0].outcome.metric or "score"
    frame = table(groups, vary)
    repeated = frame.loc[frame.duplicated(["label", "seed"]), "label"]
    if len(repeated) and not vary:
        raise InputError(
            f"{repeated.iloc[0]} has several runs of one seed. Give each variant its own label, "
            "or use table()."
        )
    frame["each"] = _text(frame["score"], ".1f").where(
        frame["status"] == "finished", frame["status"]
    )
    frame["rate"] = _text(frame["lr"].where(frame["steps"] > 0), "g")
    labels = frame.groupby("label", sort=False)
    in_order = frame.sort_values("seed", kind="stable").groupby("label", sort=False)
    columns = {
        f"mean {metric}": _text(mean_by(frame, ["label"], "score"), ".1f"),
        "each seed": in_order["each"].agg(", ".join),
        "floor": _text(labels["floor"].mean(), ".1f"),
        "rate": labels["rate"].unique().map(", ".join),
        "trainable": _text(labels["trainable"].mean(), ",.0f"),
        "stored kB": _text(labels["stored_bytes"].mean() / 1000, ",.1f"),
    }
    shown = pd.DataFrame(columns).reindex(list(groups))
    return shown.set_axis([title(str(label)) for label in groups])


def _text(numbers: pd.Series, form: str) -> pd.Series:
    return numbers.map(lambda number: "-" if pd.isna(number) else format(number, form))


def published(paper: str, table: str) -> pd.DataFrame:
    """Return the rows of one of a paper's tables, from ``book/published``.

    The columns are ``model``, ``dataset``, ``method``, ``setting``, ``metric``, ``value`` and
    ``std``.
    """
    files = {path.stem: path for path in (book_root() / "book" / "published").glob("*.csv")}
    if paper not in files:
        raise unknown("paper", paper, files)
    try:
        rows = pd.read_csv(files[paper]).set_index("table")
    except (ValueError, KeyError):
        raise InputError(f"{files[paper]} is cut short or damaged. Restore it.") from None
    if table not in rows.index:
        raise unknown(f"table of {paper}", table, set(rows.index))
    return rows.loc[[table]].reset_index(drop=True)
