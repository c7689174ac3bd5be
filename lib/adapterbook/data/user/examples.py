"""From raw cells to examples."""

from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from adapterbook.data.task import Kind
from adapterbook.data.user import images
from adapterbook.data.user.faults import within
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, indented, labels_of, numbers_of, text_of
from adapterbook.errors import InputError


@dataclass
class Examples:
    """Clean values for every row of a table, and the rows that can be used."""

    table: Table
    kind: Kind
    fields: dict[str, list[Any]]  # the columns of a task's splits, with classes still by name
    tasks: list[str]  # of each row
    keys: dict[int, bytes]  # for each usable row, a digest that its duplicates share

    @property
    def has_classes(self) -> bool:
        return self.kind.endswith("classification")


def clean(table: Table, kind: Kind, roles: dict[str, str]) -> Examples:
    """Clean each role's cells, and leave out the rows that lack one."""
    cells = {role: table.columns[column] for role, column in roles.items()}
    tidy = indented if kind == "generation" else text_of
    fields: dict[str, list[Any]] = {
        role: list(map(tidy, cells[role]) if role != "image" else cells[role])
        for role in ("image", "text", "text_pair", "instruction")
        if role in cells
    }
    if kind == "generation":
        _join_prompts(fields)
        fields |= _answers(cells["answer"])
    else:
        fields["label"] = (numbers_of if kind == "regression" else _names)(table, roles["label"])
    tasks = _names(table, roles["task"]) if "task" in roles else ["data"] * len(table)

    lacking: dict[int, str] = {}
    for role, values in (*fields.items(), ("task", tasks)):
        for row, value in enumerate(values):
            if isinstance(value, str | list):
                size = max(map(len, value), default=0) if role == "references" else len(value)
                within("characters in a cell", size, table.places[row])
            if value in (None, "") and role != "instruction":
                lacking.setdefault(row, role.replace("text_pair", "second text"))
    for row in sorted(lacking):
        table.leave_out(f"no {lacking[row]}", table.places[row])
    rows = [row for row in range(len(table)) if row not in lacking]
    if not rows:
        raise InputError(f"{table.places[0]} has no {lacking[0]}, and no other row is complete.")
    if "image" in fields:
        return Examples(table, kind, fields, tasks, _prepare_images(table, fields["image"], rows))
    inputs = [fields[role] for role in ("text", "text_pair") if role in fields]
    return Examples(table, kind, fields, tasks, {r: _key([i[r] for i in inputs]) for r in rows})


def _key(texts: list[str]) -> bytes:
    """Inputs are duplicates whatever their case, spacing, last stop or order in a pair."""
    folded = sorted(fold(text).replace(" ", "").rstrip(".!?") for text in texts)
    return blake2b("\0".join(folded).encode(), digest_size=16).digest()


def _names(table: Table, column: str) -> list[str]:
    labels, merged = labels_of(table.columns[column])
    for label in sorted(merged)[:20]:
        table.notes.append(f"{', '.join(map(repr, merged[label][:5]))} counted as {label!r}.")
    return labels


def _join_prompts(fields: dict[str, list[Any]]) -> None:
    """Make each prompt one text. An instruction that has no input is itself the prompt."""
    if "text_pair" in fields:
        pairs = zip(fields["text"], fields.pop("text_pair"), strict=True)
        fields["text"] = [f"{first}\n\n{second}".strip("\n") for first, second in pairs]
    for row, instruction in enumerate(fields.get("instruction", ())):
        if not fields["text"][row]:
            fields["text"][row], fields["instruction"][row] = instruction, ""


def _answers(cells: list[Any]) -> dict[str, list[Any]]:
    """Of a list of answers, the first is learnt and all are accepted."""
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    references = [list(dict.fromkeys(filter(None, map(indented, each)))) for each in lists]
    fields = {"answer": [each[0] if each else "" for each in references]}
    has_lists = any(isinstance(cell, list) for cell in cells)
    return {**fields, "references": references} if has_lists else fields


def _prepare_images(table: Table, cells: list[Any], rows: list[int]) -> dict[int, bytes]:
    """Decode one image at a time, and keep only its reduced copy."""
    within("images", len(rows), table.source)
    source = Path(table.source).expanduser()
    folder = source if source.is_dir() else source.parent
    keys, size = {}, 0
    for row in rows:
        cell, where = cells[row], table.places[row]
        if not isinstance(cell, bytes) and table.read["format"] != "image folders":
            if table.read["format"] == "hub" and isinstance(cell, str):
                raise InputError(f"{where} names an image but does not hold it. Download them.")
            cell = folder / str(cell).strip().replace("\\", "/")
            where = f"{where}: {cell}"
        cells[row], keys[row] = images.prepare(cell, where)
        size += len(cells[row])
        within("bytes of reduced images", size, table.source)
    return keys
