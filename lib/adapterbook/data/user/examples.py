"""From raw cells to examples."""

from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from adapterbook.data.task import Kind
from adapterbook.data.user import images
from adapterbook.data.user.options import within
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, indented, labels_of, numbers_of, text_of
from adapterbook.errors import InputError


@dataclass
class Examples:
    """Clean values for every row of a table, and the rows that can be used.

    Attributes:
        fields: The columns of a task's splits, with classes still by name.
        tasks: Each row's task.
        keys: For each usable row, a digest that its duplicates share.
    """

    table: Table
    kind: Kind
    fields: dict[str, list[Any]]
    tasks: list[str]
    keys: dict[int, bytes]

    @property
    def has_classes(self) -> bool:
        return self.kind.endswith("classification")


def clean(table: Table, kind: Kind, roles: dict[str, str]) -> Examples:
    """Clean each role's cells, and leave out the rows that lack one."""
    cells = {role: table.columns[column] for role, column in roles.items()}
    tidy = indented if kind == "generation" else text_of
    fields: dict[str, list[Any]] = {
        role: [tidy(cell) for cell in cells[role]]
        for role in ("text", "text_pair", "instruction")
        if role in cells
    }
    if kind == "generation":
        _join_prompts(fields)
        fields |= _answers(cells["answer"], cells.get("references"))
    elif kind == "regression":
        fields["label"] = numbers_of(table, roles["label"])
    else:
        fields["label"] = _names(table, roles["label"])
    if "image" in cells:
        fields = {"image": list(cells["image"]), **fields}
    tasks = _names(table, roles["task"]) if "task" in roles else ["data"] * len(table)

    needed = {r: v for r, v in fields.items() if r not in ("instruction", "references")}
    needed["task"] = tasks
    lacking: dict[int, str] = {}
    for role, values in needed.items():
        for row, value in enumerate(values):
            if isinstance(value, str):
                within("characters in a cell", len(value), table.places[row])
            if value is None or value == "":
                lacking.setdefault(row, role)
    for row in sorted(lacking):
        table.leave_out(f"no {lacking[row].replace('text_pair', 'second text')}", table.places[row])
    rows = [row for row in range(len(table)) if row not in lacking]
    if not rows:
        raise InputError(f"{table.places[0]} has no {lacking[0]}, and no other row is complete.")
    if "image" in fields:
        keys = _prepare_images(table, fields["image"], rows)
    else:
        inputs = [fields[role] for role in ("text", "text_pair") if role in fields]
        keys = {row: _key([texts[row] for texts in inputs]) for row in rows}
    return Examples(table, kind, fields, tasks, keys)


def _key(texts: list[str]) -> bytes:
    """Inputs are duplicates whatever their case, spacing, last stop or order in a pair."""
    folded = sorted(fold(text).replace(" ", "").rstrip(".!?") for text in texts)
    return blake2b("\0".join(folded).encode(), digest_size=16).digest()


def _names(table: Table, column: str) -> list[str]:
    table.check_single(column)
    cells = table.columns[column]
    labels, merged = labels_of(next(iter(c), None) if isinstance(c, list) else c for c in cells)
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


def _answers(answers: list[Any], references: list[Any] | None) -> dict[str, list[Any]]:
    """Of a list of answers, the first is learnt and all are accepted."""

    def listed(cell: Any) -> list[str]:
        return [text for text in map(indented, cell if isinstance(cell, list) else [cell]) if text]

    fields: dict[str, list[Any]] = {"answer": [next(iter(listed(cell)), "") for cell in answers]}
    others = references or [None] * len(answers)
    if any(isinstance(cell, list) for cell in answers + others):
        fields["references"] = [
            list(dict.fromkeys(listed(answer) + listed(other)))
            for answer, other in zip(answers, others, strict=True)
        ]
    return fields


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
