"""Cells as people type them: texts, labels and numbers."""

import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from adapterbook.data.user.table import Table
from adapterbook.errors import InputError

# Terminal colours, control characters, zero-width marks and halves of surrogate pairs.
_DEBRIS = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff\ud800-\udfff]")
_SHEET_ERROR = re.compile(r"#(N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!)")
_NO_NUMBER = re.compile(r"|-+|\?|n/?a|null|none|[+-]?(nan|inf|infinity|∞)", re.IGNORECASE)
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,](?:0|00|0{4,})")
_EXPONENT = re.compile(r"-?\d(\.\d+)?e[+-]\d\d?")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def text_of(cell: Any) -> str:
    """Give a cell as text, without the traces of the system that saved it."""
    if not isinstance(cell, str):
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        nested = isinstance(cell, list | dict)
        cell = json.dumps(cell, ensure_ascii=False, default=str) if nested else str(cell)
    if not cell.isprintable():
        cell = _DEBRIS.sub("", cell).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", cell).strip()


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


def labels_of(cells: Iterable[Any]) -> tuple[list[str], dict[str, list[str]]]:
    """Give each cell its label, under that label's commonest spelling; ``""`` if it has none.

    Returns:
        The labels, and for each label the other spellings that were merged into it.
    """
    texts = [text_of(cell) for cell in cells]
    tidy = {text: _spelling(text) for text in set(texts)}
    keys = {text: re.sub(r"(?<=\w\w)\.$", "", fold(name)) for text, name in tidy.items()}
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in Counter(texts).items():
        spellings[keys[text]][tidy[text]] += count
    best = {key: max(seen, key=lambda s: (seen[s], -len(s), s)) for key, seen in spellings.items()}
    merged = {
        best[key]: sorted(set(seen) - {best[key]})
        for key, seen in spellings.items()
        if len(seen) > 1
    }
    return [best[keys[text]] for text in texts], merged


def in_order(labels: Iterable[str]) -> list[str]:
    """Sort labels whatever their case, with 2 before 10."""

    def key(label: str) -> tuple[list[str], str]:
        return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", fold(label))], label

    return sorted(labels, key=key)


def is_no_number(text: str) -> bool:
    """Whether this is one of the usual ways to say that a number is missing."""
    return bool(_NO_NUMBER.fullmatch(text) or _SHEET_ERROR.fullmatch(text))


def readings(text: str) -> dict[str, float]:
    """Give a text's value under each decimal mark that makes it a number."""
    text = fold(text).replace("\u2212", "-").replace("\u2019", "'").strip("$€£¥% ")
    return {
        mark: float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }


def numbers_of(table: Table, column: str, decimal: str | None) -> list[float | None]:
    """Read a column of numbers under one decimal mark; ``None`` stands for a missing one."""
    cells = table.columns[column]
    found: dict[str, dict[str, float]] = {}
    only: dict[str, int] = {}  # for each mark, the first row that no other can read
    doubtful = None
    for row, cell in enumerate(cells):
        if cell is None or isinstance(cell, int | float) or (text := text_of(cell)) in found:
            continue
        found[text] = values = readings(text)
        if not values and not is_no_number(text):
            raise InputError(
                f"{table.where(row)}: {text[:60]!r} in column {column!r} is not a number. "
                "Correct or empty that cell, or name another --task or --label-column."
            )
        if len(values) == 1:
            only.setdefault(next(iter(values)), row)
        elif len(set(values.values())) > 1 and doubtful is None:
            doubtful = row

    def show(row: int) -> str:
        return f"{table.where(row)} has {text_of(cells[row])!r}"

    if len(only) == 2:
        raise InputError(f"{show(only['.'])}, but {show(only[','])}. Use one decimal mark.")
    mark = decimal or next(iter(only), None)
    for other in only.keys() - {mark}:
        raise InputError(f"{show(only[other])}, which does not fit --decimal {mark!r}.")
    if mark is None and doubtful is not None:
        # Whatever separates fields by commas, JSON included, writes its decimals with a point.
        if table.read.get("separator", ",") != "," or any("," in text for text in found):
            raise InputError(
                f"{show(doubtful)}. Is that mark for decimals or for thousands? "
                "Give the decimal mark with --decimal . or --decimal ,"
            )
        table.notes.append(f"{show(doubtful)}, read as a decimal. If it is not, give --decimal ,")
    if mark == ",":
        table.read["decimal"] = mark

    def value(cell: Any) -> float | None:
        if not isinstance(cell, int | float):
            cell = found.get(text_of(cell), {}).get(mark or ".", math.nan)
        return float(cell) if abs(cell) < 1e38 else None  # NaN fails this too

    return [value(cell) for cell in cells]
