"""From what the user named to a table: a file, a folder or a hub data set."""

import io
import os
import re
from difflib import get_close_matches
from pathlib import Path

import chardet

from adapterbook.data.sources import listing, walk
from adapterbook.data.user.delimited import read_delimited
from adapterbook.data.user.names import IMAGE_SUFFIXES, SPLIT_NAMES, SPLITS, plain, split_of
from adapterbook.data.user.records import read_hub, read_json, read_parquet
from adapterbook.data.user.table import Options, Table, within
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq", *_JSON)
_PACKED = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".7z")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
#: What spreadsheets and editors write. Offered all, chardet finds UTF-7 and HZ in plain ASCII.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc-jp", "koi8-r", "iso8859-2", "mac-roman"),
)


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
            raise missing(path)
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
    within("bytes", path.stat().st_size, str(path))
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path} is one image. Name a folder that has a folder for each class.")
    if is_parquet(path):
        read_parquet(path, table, split)
        return
    lines = _read_lines(path, table)
    (read_json if is_json(path, lines[0]) else read_delimited)(lines, path, table, split)


def is_parquet(path: Path) -> bool:
    """Tell a Parquet file from one of text. A file that is neither is refused."""
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the data to one first.")
    with path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    if suffix in _PACKED or start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV UTF-8, or unpack it.")
    return start == b"PAR1" or suffix in (".parquet", ".pq")


def is_json(path: Path, first_line: str) -> bool:
    """Tell JSON from delimited text."""
    return path.suffix.lower() in _JSON or bool(
        re.match(r'\s*(\[\s*(\{|$)|\{\s*("|$))', first_line)
    )


def missing(path: Path) -> InputError:
    """Build the error for a path that does not exist."""
    hint = f" Did you mean {near}?" if (near := _nearest(path)) else ""
    return InputError(f"There is no file or folder {path}.{hint}")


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
        _read_class_folders(folder, table)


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


def encoding_of(data: bytes, path: Path, table: Table) -> str:
    """Name the encoding of a file's bytes, and note it if it is a guess."""
    if (encoding := table.options.encoding) is None:
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
        )
        encoding = found["encoding"] or "utf-8"  # it names none for control characters
        if not (encoding.startswith("utf") or data.isascii()):
            table.notes.append(f"{path} was read as {encoding}. If that is wrong, give --encoding.")
    table.read["encoding"] = encoding
    return encoding


def _read_lines(path: Path, table: Table) -> list[str]:
    """Decode a file into lines. A code fence around it is blanked."""
    data = path.read_bytes()
    within("lines", max(data.count(b"\n"), data.count(b"\r")), str(path))
    encoding = encoding_of(data, path, table)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line} is not valid {encoding}. Save it as UTF-8, or give --encoding."
        ) from None
    lines = list(io.StringIO(text.lstrip("\ufeff").rstrip(" \r\n\x1a"), newline=None))
    if not lines:
        raise InputError(f"{path} is empty. Export it again.")
    is_fenced = lines[0].startswith("```") and lines[-1] == "```"
    return ["\n", *lines[1:-1]] if is_fenced else lines


def _read_class_folders(root: Path, table: Table) -> None:
    """Add every image below a folder to the table, with the folder that names its class."""
    paths: dict[Path, list[str]] = {}  # for each image, the folders on the way to it
    for file in walk(root):
        if file.suffix.lower() in IMAGE_SUFFIXES:
            paths[file] = list(file.relative_to(root).parts[:-1])
        else:
            table.leave_out("not an image", file)
    splits = _take_splits(paths)
    for file in sorted(paths.keys() - splits.keys()):
        table.leave_out("file outside the split folders", file)
    for split in set(splits.values()):
        own = [paths[file] for file in splits if splits[file] == split and paths[file]]
        while own and all(len(path) > 1 and path[0] == own[0][0] for path in own):
            for path in own:  # one folder around all classes, as in train/images/cat
                del path[0]
    # With a/cat, a/dog and b/cat, either level may be the classes, so both are offered.
    nested = {tuple(paths[file][:2]) for file in splits if len(paths[file]) > 1}
    is_shared = 1 < len({inner for _, inner in nested}) < len(nested)
    is_doubtful = is_shared or any(split_of(outer) for outer, _ in nested)
    levels = ("folder", "subfolder") if is_doubtful else ("folder",)
    for file, split in splits.items():
        if paths[file]:
            table.add([("image", file), *zip(levels, paths[file], strict=False)], str(file), split)
        else:
            table.leave_out("file outside the class folders", file)
    if not table:
        raise InputError(
            f"{root} has no images in class folders (cat/1.jpg, or train/cat/1.jpg), and no train "
            "file. Folders named for splits are no classes. Sort the images so, or name a table."
        )
    used = {folder for file in paths for folder in file.parents}
    for outer in {root} | {file.parent.parent for file in paths if file.parent != root}:
        for folder in sorted(set(outer.glob("*/")) - used):
            table.leave_out("folder that is hidden or has no images", folder)
    table.read["format"] = "image folders"
    table.classes.update(levels)


def _take_splits(paths: dict[Path, list[str]]) -> dict[Path, str | None]:
    """Find the level of folders that is named for splits, and take it out of the paths."""
    for level in (0, 1):
        named = {path[level]: split_of(path[level]) for path in paths.values() if path[level:]}
        found = [split for split in named.values() if split]
        if len(set(found)) > 1 and 2 * len(found) >= len(named):  # trains alone may be a class
            inside = [file for file, path in paths.items() if path[level:] and named[path[level]]]
            return {file: named[paths[file].pop(level)] for file in inside}
    return dict.fromkeys(paths)
