"""From what the user named to a table: a file, a folder or a hub data set."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from adapterbook.data.folders import listing
from adapterbook.data.user import images
from adapterbook.data.user.arrow import read_hub, read_parquet
from adapterbook.data.user.class_folders import read_class_folders
from adapterbook.data.user.decoding import read_lines
from adapterbook.data.user.delimited import read_delimited
from adapterbook.data.user.faults import within
from adapterbook.data.user.json_files import read_json
from adapterbook.data.user.names import SPLIT_NAMES, SPLITS, plain, split_of
from adapterbook.data.user.options import Options
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq", *_JSON)
_PACKED = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".7z")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)


def read_source(source: str | Path, options: Options) -> Table:
    """Read every row of a source."""
    path, table = Path(os.path.expanduser(source)), Table(str(source), options)
    try:
        if not table.source.strip():
            raise InputError("Name the data: a file, a folder of images or a hub data set.")
        if path.is_dir():
            _read_folder(path, table)
        elif path.exists():
            _read_file(path, table, None)
        elif _may_be_on_hub(table.source, path):
            read_hub(table.source, table)
        else:
            hint = f" Did you mean {near}?" if (near := _nearest(path)) else ""
            raise InputError(f"There is no file or folder {path}.{hint}")
    except OSError as error:
        raise InputError(f"{error.filename or source} cannot be read: {error.strerror}.") from None
    if not table:
        raise InputError(f"{source} has no rows of data. Export it again.")
    _take_split_column(table)
    if not {"train", None} & set(table.splits):
        raise InputError(f"{source} has no train split. Add one, or name one split as the data.")
    return table


def _may_be_on_hub(source: str, path: Path) -> bool:
    is_file = path.suffix.lower() in (*_TABLES, *_PACKED, ".txt")
    return bool(_HUB_NAME.fullmatch(source)) and not (
        is_file or path.parent.is_dir() or ((near := _nearest(path)) and near.exists())
    )


def _nearest(path: Path) -> Path | None:
    """The existing path that differs from this one by a few slips."""
    if path.exists() or path == path.parent:
        return path
    parent = _nearest(path.parent)
    if parent is None or not parent.is_dir():
        return None
    close = get_close_matches(path.name, os.listdir(parent), n=1, cutoff=0.7)
    return parent / close[0] if close else None


def _read_file(path: Path, table: Table, split: str | None) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the data to one first.")
    within("bytes", path.stat().st_size, str(path))
    with path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    if suffix in _PACKED or start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV UTF-8, or unpack it.")
    if suffix in images.SUFFIXES:
        raise InputError(f"{path} is one image. Name a folder that has a folder for each class.")
    if start == b"PAR1" or suffix in (".parquet", ".pq"):
        read_parquet(path, table, split)
        return
    lines = read_lines(path, table)
    is_json = suffix in _JSON or re.match(r'\s*(\[\s*(\{|$)|\{\s*("|$))', lines[0])
    (read_json if is_json else read_delimited)(lines, path, table, split)


def _read_folder(folder: Path, table: Table) -> None:
    entries = listing(folder)
    files = [entry for entry in entries if entry.suffix.lower() in _TABLES]
    given = {file: split for file in files if (split := split_of(file.stem))}
    trains = [entry for entry in entries if entry.name.lower() == "train" and entry.is_dir()]
    if "train" in given.values() and not any(any(each.glob("[!.]*/")) for each in trains):
        within("bytes", sum(file.stat().st_size for file in given), str(folder))
        for file in sorted(given, key=lambda file: SPLITS.index(given[file])):
            _read_file(file, table, given[file])
        for file in sorted(set(files) - set(given)):
            table.leave_out("file that is not a split", file)
    elif len(entries) == 1 and any(entries[0].glob("*/")) and not entries[0].is_symlink():
        _read_folder(entries[0], table)  # as unpacking an archive leaves it
    else:
        read_class_folders(folder, table)


def _take_split_column(table: Table) -> None:
    """Let a column such as ``split``, whose values name splits, give them."""
    for name in [n for n in table.columns if plain(n) in ("split", "set", "subset", "partition")]:
        texts = [text_of(cell).lower() for cell in table.columns[name]]
        if not any(table.splits) and "train" in map(SPLIT_NAMES.get, texts):
            for place, text in zip(table.places, texts, strict=True):
                if text and text not in SPLIT_NAMES:
                    raise InputError(f"{place}: {text[:40]!r} is not train, validation or test.")
            table.splits = [SPLIT_NAMES.get(text) for text in texts]
            table.read["split_column"] = name
            del table.columns[name]
