"""Data that comes as records, chats included: JSON, JSON Lines, Parquet and hub data sets."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from adapterbook.data.user import names
from adapterbook.data.user.delimited import add_sheet
from adapterbook.data.user.names import split_of
from adapterbook.data.user.table import Table, explained, within
from adapterbook.data.user.values import text_of
from adapterbook.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # tabs and line breaks may stand in strings
_ASSISTANT = ("assistant", "gpt", "model")


def read_json(lines: list[str], path: Path, table: Table, split: str | None) -> None:
    """Add a file's records to the table. Its content, not its name, tells JSON from JSON Lines."""
    lines = ["\n" if line.startswith("//") else line for line in lines]
    filled = [number for number, line in enumerate(lines, 1) if line.strip()]
    table.read["format"] = "jsonl" if is_json_lines(lines, path) else "json"
    if table.read["format"] == "jsonl":
        within("rows", len(filled), str(path))
        for n in filled:
            _add_record(parse(lines[n - 1], path, n), f"{path}, line {n}", table, split)
        return
    value = parse("".join(lines), path, 1)
    parts = {k: v for k, v in value.items() if _is_nested(v)} if isinstance(value, dict) else {}
    if not any(map(split_of, parts)):
        _add_all(value, f"{path}, record", table, split)
        return
    for name, part in parts.items():
        if split_of(name):
            _add_all(part, f"{path}, {name} record", table, split_of(name))
        else:
            table.leave_out("key that is not a split", f"{path}, {name}")


def is_json_lines(lines: list[str], path: Path) -> bool:
    """Whether the first of several lines is JSON by itself."""
    filled = list(islice(filter(str.strip, lines), 2))
    with suppress(InputError):
        return len(filled) > 1 and parse(filled[0], path, 1) is not None
    return False


def _is_nested(value: Any) -> bool:
    """Whether a value holds records or columns, rather than plain cells."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(each, list | dict) for each in inner)


def parse(text: str, path: Path, line: int) -> Any:
    """Parse JSON that starts on the given line of a file."""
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
    records = records_in(value, origin)
    within("rows", len(records), table.source)
    if records and all(isinstance(row, list) for row in records):
        add_sheet(([text_of(cell) for cell in row] for row in records), origin, table, split)
        return
    for number, record in enumerate(records, 1):
        _add_record(record, f"{origin} {number}", table, split)


def records_in(value: Any, origin: str) -> list[Any]:
    """Find the records in each of the usual shapes, those that pandas writes among them."""
    if isinstance(value, list):
        return value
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


def read_parquet(path: Path, table: Table, split: str | None) -> None:
    """Add a Parquet file's rows to the table."""
    import pyarrow.parquet as pq

    table.read["format"] = "parquet"
    with explained(f"{path} is not a sound Parquet file", "Export it again."):
        with pq.ParquetFile(path) as file:
            within("rows", len(table) + file.metadata.num_rows, table.source)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            within("bytes", sum(group.total_byte_size for group in groups), str(path))
            rows = file.read()
        rows.validate(full=True)
        stored = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
        _add_arrow(rows, stored.get("info", {}).get("features", {}), f"{path}, row", table, split)


def read_hub(source: str, table: Table) -> None:
    """Add the rows of ``owner/name`` or ``owner/name:config`` to the table."""
    import datasets

    table.read["format"] = "hub"
    name, _, config = source.partition(":")
    problem = f"There is no file or folder {source!r}, and it could not be loaded from the hub"
    with explained(problem, "Check the path, or write owner/name or owner/name:config."):
        info = datasets.load_dataset_builder(name, config or None).info
        within("bytes", info.download_size or 0, source)
        within("rows", sum(part.num_examples for part in (info.splits or {}).values()), source)
        parts = datasets.load_dataset(name, config or None)
    for title, part in parts.items():
        if split := split_of(title) if len(parts) > 1 else "train":
            rows = part.with_format("arrow")[:]
            _add_arrow(rows, part.features.to_dict(), f"{source}, {title} row", table, split)
        else:
            table.notes.append(f"The split {title!r}, of {len(part):,} rows, is not used.")


def _add_arrow(
    rows: Any, features: dict[str, Any], origin: str, table: Table, split: str | None
) -> None:
    kinds = {k: v for k, v in features.items() if "_type" in v and v["_type"] == "ClassLabel"}
    classes = {column: dict(enumerate(kind["names"])) for column, kind in kinds.items()}
    table.classes.update(classes)
    records = (record for batch in rows.to_batches(10_000) for record in batch.to_pylist())
    for number, record in enumerate(records, 1):
        for column in classes.keys() & record.keys():  # the hub hides a test label as -1
            record[column] = classes[column].get(record[column])
        _add_record(record, f"{origin} {number}", table, split)


def _add_record(record: Any, place: str, table: Table, split: str | None) -> None:
    table.add(cells_of(record, place, table.options.label_column).items(), place, split)


def cells_of(record: Any, place: str, target: str | None, whole: bool = False) -> dict[str, Any]:
    """Return a record's cells. A nested key becomes ``outer.inner``, and a chat becomes text.

    Where no key holds a target, and the chat need not stay ``whole``, its last answer is the
    completion of all the turns before it.
    """
    if not isinstance(record, dict):
        raise InputError(f'{place} is not an object such as {{"text": ..., "label": ...}}.')
    cells = dict(_flat(record, ""))
    chats = {name: _turns(cell, place) for name, cell in cells.items() if is_chat(cell)}
    if {"prompt", "completion"} <= chats.keys():  # TRL's completion may hold several turns
        chats["prompt"] += chats["completion"][:-1]
        del chats["completion"][:-1]
    for name, turns in chats.items():
        has_target = whole or target in cells or any(map(_is_target, cells))
        if not has_target and (len(chats) == 1 or name == "messages"):
            del cells[name]
            name = "prompt"
            cells["completion"] = turns.pop()[1] if turns[-1][0] in _ASSISTANT else None
        is_dialogue = len(turns) > 1 and any(role in _ASSISTANT for role, _ in turns)
        cells[name] = "\n\n".join(f"{who}: {said}" if is_dialogue else said for who, said in turns)
    return cells


def _flat(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, cell in record.items():
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # an image
            yield prefix + name, cell["bytes"] or (cell["path"] and Path(str(cell["path"])))
        elif isinstance(cell, dict):
            yield from _flat(cell, f"{prefix}{name}.")
        else:
            yield prefix + name, cell


def _is_target(name: str) -> bool:
    return names.plain(name) in names.TARGETS | names.WRITINGS


def is_chat(cell: Any) -> bool:
    """Whether a cell is a list of turns, in OpenAI's form or ShareGPT's."""
    first = cell[0] if isinstance(cell, list) and cell else None
    forms = ({"role", "content"}, {"from", "value"})
    return isinstance(first, dict) and any(form <= first.keys() for form in forms)


def _turns(chat: list[Any], place: str) -> list[tuple[str, str]]:
    turns = []
    for turn in chat:
        content = turn.get("content", turn.get("value")) if isinstance(turn, dict) else None
        parts = content if isinstance(content, list) else [content]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if content is None or turn.get("tool_calls") or not all(isinstance(t, str) for t in texts):
            raise InputError(f"{place} has a turn that is not only text. Remove it, or the row.")
        turns.append((str(turn.get("role", turn.get("from"))).lower(), "\n".join(texts)))
    return turns
