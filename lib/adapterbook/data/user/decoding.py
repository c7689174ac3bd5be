"""From a text file's bytes to its lines."""

import io
from pathlib import Path

import chardet

from adapterbook.data.user.faults import within
from adapterbook.data.user.table import Table
from adapterbook.errors import InputError

#: What spreadsheets and editors write. Offered all, chardet finds UTF-7 and HZ in plain ASCII.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc-jp", "koi8-r", "iso8859-2", "mac-roman"),
)


def read_lines(path: Path, table: Table) -> list[str]:
    """Decode a file into lines. A code fence around it is blanked."""
    data = path.read_bytes()
    within("lines", max(data.count(b"\n"), data.count(b"\r")), str(path))
    if (encoding := table.options.encoding) is None:
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
        )
        encoding = found["encoding"] or "utf-8"  # it names none for control characters
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line} is not valid {encoding}. Save it as UTF-8, or give --encoding."
        ) from None
    table.read["encoding"] = encoding
    if not (table.options.encoding or encoding.startswith("utf") or text.isascii()):
        table.notes.append(f"{path} was read as {encoding}. If that is wrong, give --encoding.")
    lines = list(io.StringIO(text.lstrip("\ufeff").rstrip(" \r\n\x1a"), newline=None))
    if not lines:
        raise InputError(f"{path} is empty. Export it again.")
    is_fenced = lines[0].startswith("```") and lines[-1] == "```"
    return ["\n", *lines[1:-1]] if is_fenced else lines
