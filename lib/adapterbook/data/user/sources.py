"""From what the user named to a table: a file, a folder or a hub data set."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from adapterbook.data.folders import listing, walk
from adapterbook.data.user import images, names
from adapterbook.data.user.arrow import read_hub, read_parquet
from adapterbook.data.user.decoding import read_lines
from adapterbook.data.user.delimited import read_delimited
from adapterbook.data.user.options import within
from adapterbook.data.user.records import read_json
from adapterbook.data.user.table import SPLIT_NAMES, SPLITS, Table
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq", *_JSON)
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".7z")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)


def read_source(source: str | Path, encoding: str | None) -> Table:
    """Read every row of a source."""
    path, table = Path(os.path.expanduser(source)), Table(str(source))
    try:
        if not table.source.strip():
            raise InputError("Name the data: a file, a folder of images or a hub data set.")
        if path.is_dir():
            _read_folder(path, table, encoding)
        elif path.exists():
            _read_file(path, table, encoding, None)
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
    return table


def _may_be_on_hub(source: str, path: Path) -> bool:
    is_file = path.suffix.lower() in (*_TABLES, *_WORKBOOKS, *_ARCHIVES, ".txt")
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


def _read_file(path: Path, table: Table, encoding: str | None, split: str | None) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the data to one first.")
    within("bytes", path.stat().st_size, str(path))
    with path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    packed = start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
    if not start:
        raise InputError(f"{path} is empty. Export it again.")
    if suffix in _ARCHIVES or start.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is an archive. Unpack it, and name what was inside.")
    if suffix in _WORKBOOKS or packed:
        raise InputError(f"{path} is a workbook, such as Excel's. Save its sheet as CSV UTF-8.")
    if suffix in images.SUFFIXES:
        raise InputError(f"{path} is one image. Name a folder that has a folder for each class.")
    if start == b"PAR1" or suffix in (".parquet", ".pq"):
        read_parquet(path, table, split)
        return
    lines = read_lines(path, table, encoding)
    is_json = suffix in _JSON or re.match(r'\s*(\[\s*(\{|$)|\{\s*("|$))', lines[0])
    (read_json if is_json else read_delimited)(lines, path, table, split)


def _split_of(path: Path) -> str | None:
    return next((SPLIT_NAMES[word] for word in names.words(path.stem) if word in SPLIT_NAMES), None)


def _read_folder(folder: Path, table: Table, encoding: str | None) -> None:
    entries = listing(folder)
    folders = [entry for entry in entries if entry.is_dir()]
    files = [entry for entry in entries if entry.suffix.lower() in _TABLES and entry.is_file()]
    parts = {entry: SPLIT_NAMES.get(entry.name.lower()) for entry in folders}
    given = {file: split for file in files if (split := _split_of(file))}
    # Trains may be a class; train/ is a split only if it has class folders in it.
    has_splits = any(
        split == "train" and any(entry.is_dir() for entry in listing(part))
        for part, split in parts.items()
    )
    if has_splits:
        for part, split in parts.items():
            if split:
                _read_classes(part, table, split)
            else:
                table.leave_out("folder that is not a split", str(part))
    elif "train" in given.values():
        within("bytes", sum(file.stat().st_size for file in given), str(folder))
        for file in sorted(given, key=lambda file: SPLITS.index(given[file])):
            _read_file(file, table, encoding, given[file])
        for file in sorted(set(files) - set(given)):
            table.leave_out("file that is not a split", str(file))
    elif len(folders) == 1 and any(entry.is_dir() for entry in listing(folders[0])):
        if folders[0].is_symlink() and folder.resolve().is_relative_to(folders[0].resolve()):
            raise InputError(f"{folders[0]} is a link to a folder above it. Remove it.")
        _read_folder(folders[0], table, encoding)  # as unpacking an archive leaves it
    else:
        _read_classes(folder, table, None)
    if not table and not given:
        hint = f" To read a table, name its file, such as {files[0]}." if files else ""
        raise InputError(
            f"{folder} has no images in class folders (such as cat/1.jpg and dog/1.jpg), and no "
            f"train file.{hint}"
        )


def _read_classes(folder: Path, table: Table, split: str | None) -> None:
    table.read["format"] = "image folders"
    table.classes.add("folder")
    for entry in listing(folder):
        if not entry.is_dir():
            table.leave_out("file outside the class folders", str(entry))
            continue
        before = len(table)
        for file in walk(entry):
            if file.suffix.lower() in images.SUFFIXES:
                within("images", len(table) + 1, table.source)
                table.add({"image": [file], "folder": [entry.name]}, str(file), [None], split)
            else:
                table.leave_out("not an image", str(file))
        if len(table) == before:
            table.leave_out("folder with no images", str(entry))


def _take_split_column(table: Table) -> None:
    """Let a column such as ``split``, whose values name splits, give them."""
    for name, cells in table.columns.items():
        if names.plain(name) in ("split", "set", "subset", "partition") and not any(table.splits):
            texts = [text_of(cell).lower() for cell in cells]
            if not any(SPLIT_NAMES.get(text) == "train" for text in texts):
                continue
            for row, text in enumerate(texts):
                if text and text not in SPLIT_NAMES:
                    raise InputError(
                        f"{table.where(row)} has {text[:40]!r} in column {name!r}. "
                        "Write train, validation or test."
                    )
            table.splits = [SPLIT_NAMES.get(text) for text in texts]
            table.read["split_column"] = name
            del table.columns[name]
            return
