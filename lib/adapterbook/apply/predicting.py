"""``adapterbook predict``: a user's rows with a model's answers, a batch at a time."""

import csv
import errno
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

import datasets
import pyarrow.parquet as pq
from tqdm import tqdm

from adapterbook.apply.card import FILE, About
from adapterbook.compare import plan
from adapterbook.data.user import Options
from adapterbook.data.user.stream import Stream
from adapterbook.data.user.values import fold, inert
from adapterbook.errors import InputError, unknown
from adapterbook.runs.files import writing
from adapterbook.runs.machine import gpus, refuse_launcher

_FORMATS, _DEVICES = (".csv", ".tsv", ".jsonl"), ("cpu", "cuda", "mps")
#: The rows that are in memory at a time.
_TEXTS, _IMAGES = 1024, 128


def predict(
    folder: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    say: Callable[[str], None] = print,
    **options: Any,
) -> None:
    """Write each row of some data with its ``prediction`` and, for a class, its ``confidence``.

    Args:
        folder: What :func:`train` or :func:`~adapterbook.compare.compare` wrote.
        data: A file, or a folder of images. It needs no labels.
        out: A new ``.csv``, ``.tsv`` or ``.jsonl`` file. By default, CSV goes to standard output.
        device: ``cpu``, ``cuda`` or ``mps``. By default, a CUDA device if there is one.
        say: Takes each line of the account.
        **options: ``text_column``, ``pair_column``, ``header_row`` and ``encoding``.

    Raises:
        InputError: If the folder or the data is faulty, or ``out`` exists.
    """
    refuse_launcher()
    path = None if out is None else Path(out).expanduser()
    if path and path.suffix.lower() not in _FORMATS:
        raise InputError(f"The name of {out} must end in one of: {', '.join(_FORMATS)}.")
    if path and os.path.lexists(path):
        raise InputError(f"{out} would be overwritten. Delete it, or name another --out.")
    if device in (None, "auto"):
        device = "cuda" if gpus() else "cpu"
    if device not in _DEVICES:
        raise unknown("device", device, _DEVICES)
    adapter, columns = _adapter(Path(folder).expanduser())
    from adapterbook.runs.training import saved

    stream = Stream(data, Options.of(options), saved.described(adapter)[1].kind, columns)
    roles = ", ".join(f"{role} = {name!r}" for role, name in stream.roles.items())
    say(f"Rows: {stream.count:,}. Columns: {roles}.")
    for note in stream.table.notes:
        say(f"Note: {note}")
    for reason, found in stream.table.left_out.items():
        say(f"Left out, {reason}: {found['count']:,} (first: {found['first'][0]}).")
    with _output(path) as file, saved.in_use(adapter, device) as learner, saved.fastest(learner):
        wanted = ["prediction", "confidence"] if learner.problem.labels else ["prediction"]
        added = [_unused(name, stream.names) for name in wanted]
        if added != wanted:
            say(f"The data has such columns already, so the model's are {added}.")
        put = _writer(file, path.suffix.lower() if path else ".csv", [*stream.names, *added])
        size, blank, cut = _IMAGES if "image" in stream.roles else _TEXTS, 0, 0
        pause = 1 if sys.stderr.isatty() else 10
        # On a terminal, a bar would run into the rows.
        with tqdm(
            total=stream.count, unit=" rows", mininterval=pause, disable=file.isatty()
        ) as bar:
            for rows, inputs in stream.batches(size):
                answers, truncated = _answers(learner, inputs)
                for at, row in enumerate(rows):
                    put(row.record | dict(zip(added, answers.get(at, (None, None)), strict=False)))
                blank, cut = blank + len(rows) - len(answers), cut + truncated
                bar.update(len(rows))
    if blank:
        say(f"{blank:,} row(s) have no input, and so no prediction.")
    if cut:
        say(f"{cut:,} input(s) were cut to {learner.spec.data.max_length} tokens, as in training.")
    if path:
        say(f"Wrote {path}.")


def _adapter(folder: Path) -> tuple[Path, dict[str, str]]:
    """Return the adapter to use, and the names of its columns if the folder has them."""
    if (folder / FILE).exists():
        return folder, About.read(folder).columns
    for place in (folder / "recommended", folder / "adapter", folder):
        if (place / "run.json").exists():
            return place, _compared(place.parent)
    raise InputError(
        f"{folder} holds no trained model. Name a folder that `adapterbook train` or `adapterbook "
        "compare` has finished, and then the data."
    )


def _compared(folder: Path) -> dict[str, str]:
    """Return a comparison's columns. If its plan lacks their names, its rows show the roles."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((folder / plan.FILE).read_bytes())["columns"])
    with suppress(OSError, ValueError):
        roles = pq.read_schema(folder / "data" / "0-train.parquet").names
        return {role: role if role == "instruction" else "" for role in roles}
    return {}


def _unused(name: str, taken: Iterable[str]) -> str:
    """Number a column's name if the user has one like it."""
    names = (f"{name} ({number})" if number > 1 else name for number in range(1, sys.maxsize))
    return next(each for each in names if each not in map(fold, taken))


def _answers(learner: Any, inputs: dict[str, list[Any]]) -> tuple[dict[int, tuple[Any, ...]], int]:
    """Answer the rows that have their inputs, by their places. Count those that were cut, too."""
    from adapterbook.runs.training.learner import finite

    needed = [cells for role, cells in inputs.items() if role != "instruction"]
    places = [at for at, cells in enumerate(zip(*needed, strict=True)) if all(cells)]
    if not places:
        return {}, 0
    rows = datasets.Dataset.from_dict(
        {r: [cells[at] for at in places] for r, cells in inputs.items()}
    )
    if "image" in inputs:
        rows = rows.cast_column("image", datasets.Image())
    examples, labels = learner.encode(rows), learner.problem.labels
    if labels:
        shares, classes = finite(learner.logits(examples)).softmax(dim=1).max(dim=1)
        pairs = zip(classes.tolist(), shares.tolist(), strict=True)
        answers: list[tuple[Any, ...]] = [(labels[at], round(share, 4)) for at, share in pairs]
    else:
        found = learner.predict(examples)
        answers = [(each if isinstance(each, str) else float(f"{each:.7g}"),) for each in found]
    return dict(zip(places, answers, strict=True)), examples.truncated["input"]


@contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """Open standard output, or a file that appears only once it is whole."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="")
        yield sys.stdout
        return
    draft = path.with_name(f".{path.name}.{uuid4().hex}.tmp")
    encoding = "utf-8" if path.suffix.lower() == ".jsonl" else "utf-8-sig"  # as Excel needs
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding=encoding, errors="replace", newline="") as file:
                yield file
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, "")
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)


def _writer(file: TextIO, suffix: str, names: list[str]) -> Callable[[dict[str, Any]], object]:
    """Return what writes one row. A table's header is written at once."""
    if suffix == ".jsonl":
        return lambda row: file.write(_json(row) + "\n")
    separator = "\t" if suffix == ".tsv" else ","
    table = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.writerow(map(inert, names))
    return lambda row: table.writerow(_cell(row.get(name)) for name in names)


def _json(value: Any) -> str:
    """Write JSON. The bytes of an image have no place in it."""
    return json.dumps(
        value, ensure_ascii=False, default=lambda odd: None if isinstance(odd, bytes) else str(odd)
    )


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float | bytes):
        return None if isinstance(value, bytes) else value
    return inert(_json(value) if isinstance(value, list | dict) else str(value))
