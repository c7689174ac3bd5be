"""From a text file's bytes to its lines."""

import codecs
import re
from pathlib import Path

from adapterbook.data.user.options import within
from adapterbook.data.user.table import Table
from adapterbook.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
#: What spreadsheets write when they do not write Unicode. The earlier wins a tie.
_LEGACY = (
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950"),
    *("cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac_roman"),
)


def read_lines(path: Path, table: Table, encoding: str | None) -> list[str]:
    """Decode a file into lines that keep their ends. A code fence around it is blanked."""
    data = path.read_bytes()
    within("lines", data.count(b"\n"), str(path))
    encoding = encoding or _unicode(data)
    if encoding is None:
        encoding = _legacy(data, path)
        table.notes.append(
            f"{path} is not Unicode, and was read as {encoding}. If its letters look wrong, "
            "give --encoding or save it as UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line} is not valid {encoding}. Save it as UTF-8, or give --encoding."
        ) from None
    del data
    table.read["encoding"] = encoding
    # str.splitlines would also break at form feeds and at Unicode's separators.
    lines = re.findall(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n", text.lstrip("\ufeff").rstrip(" \r\n\x1a"))
    if len(lines) > 1 and lines[0].startswith("```") and lines[-1].strip() == "```":
        lines = ["\n", *lines[1:-1]]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty. Export it again.")
    return lines


def _unicode(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:4000:2].count(0), data[1:4000:2].count(0)
    if max(even, odd) > max(min(len(data), 4000) / 20, 5 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        # UTF-8 with a damaged byte must be named as such, not turned into nonsense.
        text = data.decode("utf-8", "replace")
        damaged = text.count("\ufffd")
        sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
        return "utf-8" if sound > 2 * damaged else None
    return "utf-8"


def _legacy(data: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    sample = b"\n".join([line for line in data.splitlines() if not line.isascii()][:2000])
    western = sample.decode("cp1252", "replace")
    # Detectors mistake a few accents or curly quotes, by far the commonest case, for other
    # alphabets. Those show instead as runs of accents, or as symbols in the middle of words.
    if not re.search(r"[À-ÿ]{4}|[^\0-\x7f]{5}|\w[¡-¬®-³µ-¿ŒŸ]\w|[\ufffdƒ†‡\u02c6]", western):
        return "cp1252"
    matches = from_bytes(sample, cp_isolation=list(_LEGACY), preemptive_behaviour=False)
    if (best := matches.best()) is None:
        if "\ufffd" in western:
            raise InputError(
                f"{path} is in no known encoding. Save it as UTF-8, or give --encoding."
            )
        return "cp1252"
    return next((name for name in _LEGACY if name in best.could_be_from_charset), best.encoding)
