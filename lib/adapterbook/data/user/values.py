"""Cells as people type or save them: texts, labels, numbers and images."""

import hashlib
import io
import json
import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, features

from adapterbook.data.pixels import upright_rgb
from adapterbook.data.user.table import Table, explained, within
from adapterbook.errors import InputError

# Terminal colours, control characters, zero-width marks and halves of surrogate pairs.
_DEBRIS = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff\ud800-\udfff]")
_SHEET_ERROR = re.compile(r"#(N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!)")
_NO_NUMBER = re.compile(r"|-+|\?|n/?a|null|none|[+-]?(nan|inf|infinity|∞)", re.IGNORECASE)
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,](?:0|00|0{4,})")
_EXPONENT = re.compile(r"-?\d(\.\d+)?e[+-]\d\d?")
_AMOUNT = re.compile(r"(\D*?)((?:(?<!\w)[.,])?\d[\d.,' ]*(?:e[+-]?\d+)?)(\D*)")
_SIGNS = str.maketrans("\u2212\u2013\u2019", "--'")
_NUMBER = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}]\d\d)*([{other} ']\d{{3}})+)(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}

#: Where a spreadsheet would start a formula. Excel splits at semicolons in some countries.
_FORMULA = re.compile(r"^(?=[\t\r\n])|(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_SIGNED = re.compile(r"[+-]\d[\d.,]*([eE][+-]?\d+)?")

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
#: A larger image is reduced until its short side is this, which is more than most models look at.
SHORT_SIDE = 384
_HUGE = 30_000_000  # pixels, past which a JPEG is decoded at a fraction of its size
_TINY = 32 * 32  # pixels, up to which a file is not compressed, and so is the same on any machine


def text_of(cell: Any) -> str:
    """Give a cell as text, without the traces of the system that saved it."""
    if isinstance(cell, list) and len(cell) < 2:
        return text_of(cell[0]) if cell else ""
    if not isinstance(cell, str):
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        nested = isinstance(cell, list | dict)
        cell = json.dumps(cell, ensure_ascii=False, default=str) if nested else str(cell)
    if not cell.isprintable():
        cell = _DEBRIS.sub("", cell).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", cell).strip()


def indented(cell: Any) -> str:
    """Give a cell as text that keeps its indentation, as code must. One stray space is none."""
    text = text_of(cell)
    indent = re.match(r"(?:\s*\n)?( {2,}|\t+)", cell) if text and isinstance(cell, str) else None
    return indent[1] + text if indent else text


def inert(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would compute. A number stays a number."""
    return text if _SIGNED.fullmatch(text) else _FORMULA.sub("'", text)


def fold(text: str) -> str:
    """Reduce a text to what is left when case, spacing and letter width are ignored."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _spelling(text: str) -> str:
    """Tidy a label. ``1.0`` becomes ``1``; ``007`` and ``NA`` stay as they are."""
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    if _EXPONENT.fullmatch(text.lower()) and float(text).is_integer():
        return str(int(float(text)))
    return "" if _SHEET_ERROR.fullmatch(text) else " ".join(text.split())


def class_key(label: str) -> str:
    """Reduce a label to what all spellings of its class share."""
    return re.sub(r"(?<=\w\w)\.$", "", fold(label))


def labels_of(cells: Iterable[Any]) -> tuple[list[str], dict[str, list[str]]]:
    """Give each cell its label (``""`` if it has none), and each label its other spellings."""
    texts = [text_of(cell) for cell in cells]
    counts = Counter(texts)
    tidy = {text: _spelling(text) for text in counts}
    if any(re.search(r"\d[.,]\d", name) for name in tidy.values()):  # codes: 250.0 is not 250.00
        shared = Counter(tidy.values())
        tidy |= {text: text for text in tidy if _WHOLE.fullmatch(text) and shared[tidy[text]] > 1}
    groups = defaultdict(list)
    for text in sorted(counts, key=lambda text: (counts[text], -len(text), text), reverse=True):
        groups[class_key(tidy[text])].append(text)  # the commonest first
    labels = {text: tidy[group[0]] for group in groups.values() for text in group}
    merged = {
        label: sorted(set(group) - {label})
        for group in groups.values()
        if (label := labels[group[0]]) and len(group) > 1
    }
    return [labels[text] for text in texts], merged


def in_order(labels: Iterable[str]) -> list[str]:
    """Sort labels whatever their case, with 2 before 10."""

    def key(label: str) -> tuple[list[str], str]:
        return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", fold(label))], label

    return sorted(labels, key=key)


def is_no_number(text: str) -> bool:
    """Whether this is one of the usual ways to say that a number is missing."""
    return bool(_NO_NUMBER.fullmatch(text) or _SHEET_ERROR.fullmatch(text))


def is_number(text: str) -> bool:
    """Whether this is a number, with at most a sign of currency or per cent."""
    unit, values = _amount(text)
    return bool(values) and (unit == "%" or _is_currency(unit))


def _is_currency(unit: str) -> bool:
    return all(unicodedata.category(sign) == "Sc" for sign in unit)


def _amount(text: str) -> tuple[str, dict[str, float]]:
    """Give what stands around a number, and its value under each decimal mark that fits."""
    if len(text) > 100 or not (match := _AMOUNT.fullmatch(fold(text).translate(_SIGNS))):
        return "", {}
    before, digits, after = map(str.strip, match.groups())
    sign = "-" if "-" in before or after == "-" or ("(" in before and ")" in after) else ""
    return re.sub(r"[-() ]", "", before.replace("+", "") + after), {
        mark: float(sign + re.sub(rf"[^\de+\-{mark}]", "", digits).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(digits)
    }


def numbers_of(table: Table, column: str) -> list[float | None]:
    """Read a column of numbers in one unit and one decimal mark; ``None`` is a missing one."""
    cells = [c if isinstance(c, int | float) else text_of(c) for c in table.columns[column]]
    found = {c: _amount(c) for c in cells if isinstance(c, str) and not is_no_number(c)}

    def show(text: str) -> str:
        return f"{table.places[cells.index(text)]} has {text[:60]!r}"

    units: dict[str, str] = {}  # for each unit, its first cell
    only: dict[str, str] = {}  # for each mark, the first cell that no other can read
    for text, (unit, values) in found.items():
        if not values:
            raise InputError(
                f"{show(text)} in {column!r}, which is not a number. Correct or empty that cell, "
                "or name another --task or --label-column."
            )
        units.setdefault(unit, text)
        if len(values) == 1:
            only.setdefault(min(values), text)
    if all(map(_is_currency, units)):
        units.pop("", None)
    for what, seen in (("unit", units), ("decimal mark", only)):
        if len(seen) > 1:
            first, second, *_ = map(show, seen.values())
            raise InputError(f"{first}, but {second}. Write every number with one {what}.")
    mark = table.options.decimal or next(iter(only), None)
    for other in only.keys() - {mark}:
        raise InputError(f"{show(only[other])}, which does not fit --decimal {mark!r}.")
    doubtful = next((t for t, (_, values) in found.items() if len(set(values.values())) > 1), None)
    if mark is None and doubtful:
        # Whatever separates fields by commas, JSON included, writes its decimals with a point.
        if table.read.get("separator", ",") != "," or any("," in text for text in found):
            raise InputError(
                f"{show(doubtful)}. Is that mark for decimals or for thousands? "
                "Give the decimal mark with --decimal . or --decimal ,"
            )
        table.notes.append(f"{show(doubtful)}, read as a decimal. If it is not, give --decimal ,")
    if mark == ",":
        table.read["decimal"] = mark
    read = {text: values[mark or "."] for text, (_, values) in found.items()}
    numbers = (read.get(cell, math.nan) if isinstance(cell, str) else cell for cell in cells)
    return [float(number) if abs(number) < 1e38 else None for number in numbers]  # NaN fails too


def open_image(source: str | Path | bytes, where: str | None = None) -> Image.Image:
    """Open a file, or its bytes, as upright 8-bit RGB. A message calls it ``where``."""
    where = where or ("The image" if isinstance(source, bytes) else str(source))
    formats = [name for name in _FORMATS if name != "AVIF" or "avif" in features.modules]
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with (
        explained(f"{where} cannot be read as an image", "Remove it, or save it as JPEG or PNG."),
        warnings.catch_warnings(action="ignore"),  # odd metadata; our own limit on size
        Image.open(file, formats=formats) as raw,
    ):
        within("pixels", raw.width * raw.height, where)
        if raw.width * raw.height > _HUGE:
            raw.draft(None, (SHORT_SIDE, SHORT_SIDE))
        image = upright_rgb(raw)
    scale = SHORT_SIDE / min(image.size)
    if scale < 1:
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    image.info.clear()
    return image


def prepare_image(source: str | Path | bytes, where: str) -> tuple[bytes, bytes]:
    """Give an image as a small file that needs no further care, and a digest of its pixels."""
    image = open_image(source, where)
    file = io.BytesIO()
    if image.width * image.height <= _TINY:
        image.save(file, "BMP")
    elif min(image.size) < SHORT_SIDE:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=95)
    digest = hashlib.blake2b(repr(image.size).encode() + image.tobytes(), digest_size=16)
    return file.getvalue(), digest.digest()
