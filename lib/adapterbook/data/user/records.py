"""From a nested record, a chat included, to a row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapterbook.data.user import names
from adapterbook.data.user.table import Table
from adapterbook.errors import InputError

_ASSISTANT = ("assistant", "gpt", "model")


def add_record(record: Any, place: str, table: Table, split: str | None) -> None:
    """Add a record to the table. A nested key becomes the column ``outer.inner``."""
    if not isinstance(record, dict):
        raise InputError(f'{place} is not an object such as {{"text": ..., "label": ...}}.')
    cells = dict(_flat(record, ""))
    chats = {name: _turns(cell, place) for name, cell in cells.items() if _is_chat(cell)}
    for name, turns in chats.items():
        # Where no key holds a target, the last answer is learnt from all that precedes it.
        has_target = table.options.label_column in cells or any(map(_is_target, cells))
        if not has_target and (len(chats) == 1 or name == "messages"):
            del cells[name]
            name = "prompt"
            cells["completion"] = turns.pop()[1] if turns[-1][0] in _ASSISTANT else None
        is_dialogue = len(turns) > 1 and any(role in _ASSISTANT for role, _ in turns)
        cells[name] = "\n\n".join(f"{who}: {said}" if is_dialogue else said for who, said in turns)
    table.add(cells.items(), place, split)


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


def _is_chat(cell: Any) -> bool:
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
