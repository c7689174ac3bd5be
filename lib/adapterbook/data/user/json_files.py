"""JSON and JSON Lines files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from adapterbook.data.user.delimited import add_sheet
from adapterbook.data.user.faults import within
from adapterbook.data.user.names import split_of
from adapterbook.data.user.records import add_record
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # tabs and line breaks may stand in strings


def read_json(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a file's records to the table. Its content, not its name, tells JSON from JSON Lines."""
    lines = ["\n" if line.startswith("//") else line for line in lines]
    filled = [number for number, line in enumerate(lines, 1) if line.strip()]
    table.read["format"] = "json"
    with suppress(InputError):
        if len(filled) > 1 and _parse(lines[filled[0] - 1], path, 1) is not None:
            table.read["format"] = "jsonl"
    if table.read["format"] == "jsonl":
        within("rows", len(filled), str(path))
        for n in filled:
            add_record(_parse(lines[n - 1], path, n), f"{path}, line {n}", table, split)
        return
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


def _is_nested(value: Any) -> bool:
    """Whether a value holds records or columns, rather than plain cells."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(each, list | dict) for each in inner)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip(", \n"))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"(column {error.colno}). Correct or remove it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {line} cannot be read as JSON: {error}.") from None


def _add_all(value: Any, origin: str, table: Table, split: str | None) -> None:
    records = value if isinstance(value, list) else _records(value, origin)
    within("rows", len(records), table.source)
    if records and all(isinstance(row, list) for row in records):
        add_sheet(([text_of(cell) for cell in row] for row in records), origin, table, split)
        return
    for number, record in enumerate(records, 1):
        add_record(record, f"{origin} {number}", table, split)


def _records(value: Any, origin: str) -> list[Any]:
    """Find the records in each of the usual shapes, those that pandas writes among them."""
    with suppress(AttributeError, TypeError, ValueError):
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1:
            return lists[0]
        if all(isinstance(inner, dict) for inner in value.values()):
            index = dict.fromkeys(key for inner in value.values() for key in inner)
            if all(key.isdigit() for key in index):
                return [{name: column.get(key) for name, column in value.items()} for key in index]
            return list(value.values())
        if not lists and {"columns", "data"} <= value.keys():
            return [dict(zip(map(str, value["columns"]), r, strict=True)) for r in value["data"]]
        if not lists and all(isinstance(column, list) for column in value.values()):
            return [dict(zip(value, r, strict=True)) for r in zip(*value.values(), strict=True)]
    raise InputError(f"{origin}s cannot be found. Save one list of them, or columns of one length.")
