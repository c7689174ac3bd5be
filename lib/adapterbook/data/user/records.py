"""JSON and JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapterbook.data.user.chats import chat_cells, is_chat
from adapterbook.data.user.delimited import add_sheet
from adapterbook.data.user.names import split_of
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # tabs and line breaks may stand in strings


def read_json(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a file's records to the table. Its content, not its name, tells JSON from JSON Lines."""
    lines = ["\n" if line.startswith("//") else line for line in lines]
    filled = {n: line.strip().rstrip(",") for n, line in enumerate(lines, 1) if line.strip()}
    if len(filled) > 1 and _is_whole(filled[min(filled)]):
        table.read["format"] = "jsonl"
        for number, line in filled.items():
            add_record(_parse(line, path, number), f"{path}, line {number}", table, split)
        return
    table.read["format"] = "json"
    value = _parse("".join(lines), path, 1)
    parts = {k: v for k, v in value.items() if _is_nested(v)} if isinstance(value, dict) else {}
    if not any(map(split_of, parts)):
        _add_all(value, f"{path}, record", table, split)
        return
    for name, part in parts.items():
        if split_of(name):
            _add_all(part, f"{path}, {name} record", table, split_of(name))
        else:
            table.leave_out("key that is not a split", f"{path}, {name}")


def add_record(record: Any, place: str, table: Table, split: str | None) -> None:
    """Add a record to the table. A nested key becomes the column ``outer.inner``."""
    if not isinstance(record, dict):
        raise InputError(
            f'{place} is not an object such as {{"text": ..., "label": ...}}: {str(record)[:60]!r}.'
        )
    cells = dict(_flat(record, ""))
    for name in [name for name, cell in cells.items() if is_chat(cell)]:
        cells.update(chat_cells(name, cells.pop(name), place))
    table.add(cells.items(), place, split)


def _flat(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, cell in record.items():
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # an image
            yield prefix + name, cell["bytes"] or (cell["path"] and Path(str(cell["path"])))
        elif isinstance(cell, dict):
            yield from _flat(cell, f"{prefix}{name}.")
        else:
            yield prefix + name, cell


def _is_nested(value: Any) -> bool:
    """Whether a value holds records or columns, rather than plain cells."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(each, list | dict) for each in inner)


def _is_whole(line: str) -> bool:
    """Whether a file's first line is a record by itself."""
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"(column {error.colno}). Correct or remove it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {line} cannot be read as JSON: {error}.") from None


def _add_all(value: Any, origin: str, table: Table, split: str | None) -> None:
    records = _records(value, origin) if isinstance(value, dict) else value
    if not isinstance(records, list):
        return
    if records and all(isinstance(row, list) for row in records):
        add_sheet(([text_of(cell) for cell in row] for row in records), origin, table, split)
        return
    for number, record in enumerate(records, 1):
        add_record(record, f"{origin} {number}", table, split)


def _records(value: dict[str, Any], origin: str) -> list[Any]:
    """Find the records in each of the usual shapes, those that pandas writes among them."""
    lists = [k for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1:
        return value[lists[0]]
    if all(isinstance(inner, dict) for inner in value.values()):
        index = dict.fromkeys(key for inner in value.values() for key in inner)
        if all(key.isdigit() for key in index):
            return [{name: column.get(key) for name, column in value.items()} for key in index]
        return list(value.values())
    try:
        if not lists and {"columns", "data"} <= value.keys():
            return [dict(zip(map(str, value["columns"]), r, strict=True)) for r in value["data"]]
        if not lists and all(isinstance(column, list) for column in value.values()):
            return [dict(zip(value, r, strict=True)) for r in zip(*value.values(), strict=True)]
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{origin}s cannot be found among {', '.join(value)[:200]}. Save one list of records, or "
        "columns of equal length."
    )
