"""The set-up that a page's records really had, as a table, beside its ``paper`` scale."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from adapterbook.book.wording import plain, table
from adapterbook.runs.estimate import task_count
from adapterbook.runs.record import Record
from adapterbook.runs.registry import METHODS
from adapterbook.runs.settings import Arm, Settings, load_settings, settings_file
from adapterbook.runs.spec import Data, Spec

_SHOWN = 6  # values in a cell
_HEADS = {
    "fixed": "the frozen model's class means",
    "anchored": "anchored at class means",
    "prompts": "the text tower",
}


def _data(spec: Spec) -> str:
    data = spec.data
    shots = "row a class" if data.shots == 1 else "rows a class"
    sizes = {"classes": data.classes, shots: data.shots}
    given = (f"{size} {what}" for what, size in sizes.items() if size)
    first, *others = data.name.split("+")
    family = "".join(first.rpartition("/")[:2])
    return ", ".join([" + ".join([first, *(name.removeprefix(family) for name in others)]), *given])


def _steps(spec: Spec) -> str:
    return f"{spec.training.steps:,}{' a task' if task_count(spec) > 1 else ''}"


def _size(spec: Spec) -> str:
    data = spec.data
    if data.image_size:
        return f"{data.image_size:,} pixels"
    usual = data.max_length == Data.model_fields["max_length"].default  # as any set of images has
    return "the default" if usual else f"up to {data.max_length:,} tokens"


def _blocks(spec: Spec) -> str | None:
    known = METHODS.get(spec.method.name)  # a record opens without its method
    if not spec.training.steps or (known and known.trains == "head"):
        return None
    chosen = spec.method.options.get("layers_to_transform")
    if chosen is None:
        text = "all"
    elif isinstance(chosen, list) and set(chosen) == set(range(-len(chosen), 0)):
        text = f"the top {len(chosen)}"
    else:
        text = str(chosen).strip("[]")
    return f"{text} of a model cut to {spec.training.blocks}" if spec.training.blocks else text


_ALWAYS: dict[str, Callable[[Spec], object]] = {
    "Model": lambda spec: spec.model.rpartition("/")[2],
    "Data": _data,
    "Tasks": task_count,
    "Steps": _steps,
    "Batch": lambda spec: spec.training.batch_size,
    "Adapted blocks": _blocks,
    "Precision": lambda spec: spec.precision,
    "Protocol": lambda spec: spec.protocol,
}
#: These are shown where the two scales differ.
_IF_DIFFERENT: dict[str, Callable[[Spec], object]] = {
    "Rank, where set": lambda spec: spec.method.options.get("r"),
    "Size of an input": _size,
    "Beams": lambda spec: spec.data.beams,
    "Head": lambda spec: _HEADS.get(spec.training.head, spec.training.head),
    "Optimiser": lambda spec: {"adamw": "AdamW", "sgd": "SGD"}[spec.training.optimizer],
    "Schedule": lambda spec: spec.training.schedule,
    "Gradients clipped at": lambda spec: spec.training.clip or "no limit",
    "The model's dropout": lambda spec: "kept" if spec.training.dropout else "removed",
    "Augmentation": lambda spec: "crops and flips" if spec.training.augment else "none",
}


def _cell(fact: Callable[[Spec], object], specs: Iterable[tuple[Spec, float]]) -> str:
    """List a fact's values: numbers in order, and words by the time that was spent on them."""
    spent: dict[object, float] = defaultdict(float)
    for spec, seconds in specs:
        if (value := fact(spec)) is not None:
            spent[value] += seconds
    if numbers := sorted(value for value in spent if isinstance(value, int)):
        return ", ".join(map(str, [*numbers, *(value for value in spent if value not in numbers)]))
    values = [str(value) for value in sorted(spent, key=lambda value: -spent[value])]
    if len(values) > _SHOWN:
        values[_SHOWN - 2 :] = [f"and {len(values) - _SHOWN + 2} more"]
    return "; ".join(values) or "-"


def _rows(records: Sequence[Record]) -> str:
    parts = []
    for split in ("train", "test"):
        counts = (record.outcome.data.get("rows") for record in records)
        found = [each.get(split) for each in counts if isinstance(each, dict)]
        if sizes := [size for size in found if isinstance(size, int) and size]:
            span = "\N{EN DASH}".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
            parts.append(f"{span} to {split}")
    return ", ".join(parts) or "-"


def _planned(settings: Settings, methods: Iterable[str]) -> list[tuple[Spec, float]]:
    """Return the specs that settings give some methods, which need not be installed."""
    specs = []
    for name in methods:
        arms = [arm for label, arm in settings.methods.items() if (arm.name or label) == name]
        for arm in arms or [Arm()]:
            fields = settings.model_dump(include={"protocol", "model", "precision"}) | {
                "data": {**dict(settings.data), **arm.data},
                "method": {"name": name, "options": arm.options, "version": 1},
                "training": {**dict(settings.training), **arm.training},
            }
            specs.append((Spec.model_validate(fields), 1.0))
    return specs


def _ours(records: Sequence[Record]) -> dict[str, str]:
    specs = [(record.spec, record.outcome.seconds) for record in records]
    facts = {name: _cell(fact, specs) for name, fact in (_ALWAYS | _IF_DIFFERENT).items()}
    seeds = {record.spec.seed for record in records}
    return facts | {"Rows": _rows(records), "Seeds": f"{len(seeds)} in all"}


def _theirs(path: Path, scale: str, methods: Sequence[str]) -> dict[str, str]:
    """Say how a chapter's ``paper`` scale differs from another."""
    paper = load_settings(path, "paper")
    small, large = (_planned(each, methods) for each in (load_settings(path, scale), paper))
    facts = dict.fromkeys(_ALWAYS, "the same")
    for name, fact in (_ALWAYS | _IF_DIFFERENT).items():
        if _cell(fact, large) != _cell(fact, small):
            facts[name] = _cell(fact, large)
    rows = "from the whole set" if paper.data.whole else "from the book's sample"
    return facts | {"Rows": rows, "Seeds": f"{paper.seeds} a comparison"}


def describe(root: Path, records: Sequence[Record], scales: Mapping[str, str]) -> str:
    """Tabulate a page's runs, with a column for each model and one for each chapter's paper scale.

    Args:
        root: The book.
        records: All that the page used. Its final runs are described, if it has any.
        scales: The scale of each chapter that the page opened.
    """
    trained = [each for each in records if each.spec.training.steps and not each.spec.study]
    runs = [each for each in trained if each.spec.split == "test"] or trained or records
    models = sorted({run.spec.model for run in runs})
    methods = sorted({run.spec.method.name for run in runs})
    ours = [_ours([run for run in runs if run.spec.model == model]) for model in models]
    theirs = [_theirs(settings_file(root, name), at, methods) for name, at in scales.items()]

    names = ["Model", "Data", "Tasks", "Rows", "Steps", "Batch", "Seeds", *_ALWAYS]
    names += [name for name in _IF_DIFFERENT if any(name in column for column in theirs)]
    rows = (
        [name, *(plain(column.get(name, "the same")) for column in (*ours, *theirs))]
        for name in dict.fromkeys(names)
        if name != "Tasks" or any(column[name] != "1" for column in ours)
    )
    papers = [f"The `paper` scale{f' of `{name}`' if len(scales) > 1 else ''}" for name in scales]
    return table(["", *["Here"] * len(ours), *papers], rows)
