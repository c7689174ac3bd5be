"""JSON and JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from adapterbook.data.user.options import within
from adapterbook.data.user.table import SPLIT_NAMES, Table
from adapterbook.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # tabs and line breaks may stand in strings


def read_json(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a file's records to the table. Its content, not its name, tells JSON from JSON Lines."""
    filled = [n for n, line in enumerate(lines, 1) if line.strip() and not line.startswith("//")]
    if len(filled) > 1 and _is_whole(lines[filled[0] - 1]):
        within("rows", len(filled), str(path))
        table.read["format"] = "jsonl"
        records = ((n, _parse(lines[n - 1].strip().rstrip(","), path, n)) for n in filled)
        add_records(records, f"{path}, line", table, split)
        return
    table.read["format"] = "json"
    text = "".join("\n" if line.startswith("//") else line.rstrip("\r\n") + "\n" for line in lines)
    value = _parse(text, path, 1)
    parts = {}
    if isinstance(value, dict):
        parts = {k: v for k, v in value.items() if k.lower() in SPLIT_NAMES and _is_nested(v)}
    for name, part in parts.items():
        given = SPLIT_NAMES[name.lower()]
        add_records(enumerate(_records(part, path), 1), f"{path}, {name} record", table, given)
    if not parts:
        add_records(enumerate(_records(value, path), 1), f"{path}, record", table, split)


def add_records(
    records: Iterable[tuple[int, Any]], origin: str, table: Table, split: str | None
) -> None:
    """Add numbered records to the table. A nested key becomes the column ``outer.inner``."""
    columns: dict[str, list[Any]] = {}
    numbers: list[int] = []
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f'{origin} {number} is not an object such as {{"text": ..., "label": ...}}: '
                f"{str(record)[:60]!r}."
            )
        for name, cell in _flat(record):
            if name not in columns:
                columns[name] = []
                within("columns", len(columns), table.source)
            column = columns[name]
            column[len(numbers) :] = [None] * (len(numbers) - len(column))
            column.append(cell)
        numbers.append(number)
    for column in columns.values():
        column.extend([None] * (len(numbers) - len(column)))
    table.add(columns, origin, numbers, split)


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cell in record.items():
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # an image
            yield prefix + name, cell["bytes"] or cell["path"]
        elif isinstance(cell, dict):
            yield from _flat(cell, f"{prefix}{name}.")
        elif name == "messages" and _is_chat(cell):
            answered = cell[-1]["role"] == "assistant"
            yield "prompt", "\n\n".join(turn["content"] for turn in cell[: len(cell) - answered])
            yield "completion", cell[-1]["content"] if answered else None
        else:
            yield prefix + name, cell


def _is_chat(cell: Any) -> bool:
    turns = cell if isinstance(cell, list) and cell else [None]
    return all(isinstance(t, dict) and "role" in t and type(t.get("content")) is str for t in turns)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def _is_whole(line: str) -> bool:
    """Whether a file's first line is a record by itself."""
    try:
        _DECODER.decode(line.strip().rstrip(","))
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


def _records(value: Any, path: Path) -> list[Any]:
    """Find the records in each of the usual shapes, those that pandas writes among them."""
    if isinstance(value, list):
        if value and all(isinstance(row, list) and len(row) == len(value[0]) for row in value):
            header = [str(name) for name in value[0]]
            return [dict(zip(header, row, strict=True)) for row in value[1:]]
        return value
    if not isinstance(value, dict) or not value:
        return []
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _records([value["columns"], *value["data"]], path)
    lists = [k for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise InputError(f"{path} has several lists of records ({', '.join(lists)}). Keep one.")
    if lists:
        return value[lists[0]]
    if all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            lengths = ", ".join(f"{name}: {len(column)}" for name, column in value.items())
            raise InputError(f"{path} has columns of unequal lengths ({lengths}).")
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if all(isinstance(inner, dict) for inner in value.values()):
        index = dict.fromkeys(key for inner in value.values() for key in inner)
        if all(key.isdigit() for key in index):
            return [{name: column.get(key) for name, column in value.items()} for key in index]
        return list(value.values())
    return [value]
