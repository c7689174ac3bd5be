"""From raw cells to examples, and from examples to tasks with train, validation and test rows."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from hashlib import blake2b
from pathlib import Path
from typing import Any

from adapterbook.data.task import Kind
from adapterbook.data.user.names import INPUTS, SPLITS
from adapterbook.data.user.table import Table, within
from adapterbook.data.user.values import (
    fold,
    in_order,
    indented,
    labels_of,
    numbers_of,
    prepare_image,
    text_of,
)
from adapterbook.errors import InputError

HELD_OUT = 0.15  # the share of validation, and of test, where the user gave none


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
    fields = inputs_of({role: table.columns[column] for role, column in roles.items()}, kind)
    if kind == "generation":
        fields |= _answers(table.columns[roles["answer"]])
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


def inputs_of(cells: dict[str, list[Any]], kind: Kind) -> dict[str, list[Any]]:
    """Clean the cells of the roles that a model reads."""
    tidy = indented if kind == "generation" else text_of
    fields: dict[str, list[Any]] = {
        role: list(map(tidy, cells[role]) if role != "image" else cells[role])
        for role in INPUTS
        if role in cells
    }
    if kind == "generation":
        _join_prompts(fields)
    return fields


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
        cells[row], keys[row] = prepare_image(cell, where)
        size += len(cells[row])
        within("bytes of reduced images", size, table.source)
    return keys


@dataclass
class Part:
    """One task: its name, every class seen so far, and the rows of each split."""

    name: str
    labels: tuple[str, ...]
    rows: dict[str, list[int]]


def cut(examples: Examples, test: bool, more: bool) -> list[Part]:
    """Cut examples into tasks and splits. The order of the rows does not affect the splits.

    Without ``test``, only the user's own test rows make that split. As ``more`` data for a trained
    model, the rows may all be of one class.
    """
    table, options = examples.table, examples.table.options
    targets = examples.fields["answer" if examples.kind == "generation" else "label"]
    distinct = {targets[row] for row in examples.keys}
    if examples.has_classes:
        within("classes", len(distinct), table.source)
    if len(distinct) == 1 and not (more and examples.has_classes):
        raise InputError(
            f"{table.places[min(examples.keys)]} and every other row have the single "
            f"{'class' if examples.has_classes else 'value'} {distinct.pop()!r}, which leaves "
            "nothing to learn. Add examples of another, or give --label-column."
        )
    if options.tasks and options.tasks > 1:
        order = _deal_classes(examples, options.tasks, options.seed)
    else:
        order = list(dict.fromkeys(examples.tasks[row] for row in examples.keys))
        within("tasks", len(order), f"The task column of {table.source}")
        if options.task_column and len(order) == 1:
            raise InputError(f"Every row has the one task {order[0]!r}. Leave out --task-column.")
        if all(name.isdecimal() for name in order):
            order = in_order(order)
    split_of = _assign(examples, options.seed, test)
    parts = {name: Part(name, (), {split: [] for split in SPLITS}) for name in order}
    for row, key in examples.keys.items():
        parts[examples.tasks[row]].rows[split_of[key]].append(row)
    if examples.has_classes:
        _number_classes(examples, list(parts.values()))
    return list(parts.values())


def _deal_classes(examples: Examples, count: int, seed: int) -> list[str]:
    if not examples.has_classes:
        raise InputError(f"--tasks deals out classes; for {examples.kind}, give --task-column.")
    labels = examples.fields["label"]
    classes = in_order({labels[row] for row in examples.keys})
    if len(classes) < 2 * count:
        raise InputError(
            f"{examples.table.source} has {len(classes)} classes, and --tasks {count} needs two a "
            f"task. Give at most --tasks {len(classes) // 2}."
        )
    random.Random(seed).shuffle(classes)
    task_of = {label: f"task {i * count // len(classes) + 1}" for i, label in enumerate(classes)}
    examples.tasks = [task_of.get(label, "") for label in labels]
    return list(dict.fromkeys(task_of.values()))


def _number_classes(examples: Examples, parts: list[Part]) -> None:
    labels = examples.fields["label"]
    own = [{labels[row] for rows in part.rows.values() for row in rows} for part in parts]
    seen: list[str] = []
    for part, classes in zip(parts, own, strict=True):
        new = classes.difference(seen)
        if new and new != classes:
            examples.table.notes.append(
                f"The task {part.name!r} has both new and earlier classes, so all tasks share one "
                "list of classes from the start."
            )
            for each in parts:
                each.labels = tuple(in_order(set().union(*own)))
            return
        if len(new) == 1 and len(parts) > 1:
            raise InputError(
                f"{examples.table.places[part.rows['train'][0]]}: the task {part.name!r} "
                f"has the single class {min(classes)!r}. Add another, or join it to a task."
            )
        seen += in_order(new)
        part.labels = tuple(seen)


def _given(examples: Examples) -> dict[bytes, str]:
    """Fix the inputs that the user held out. A copy in an earlier split is left out."""
    table = examples.table
    held: dict[bytes, str] = {}
    for split in SPLITS[1:]:
        held |= {key: split for row, key in examples.keys.items() if table.splits[row] == split}
    for row, key in list(examples.keys.items()):
        if key in held and held[key] != table.splits[row]:
            table.leave_out(f"also in the {held[key]} split", table.places[row])
            del examples.keys[row]
    return held


def _assign(examples: Examples, seed: int, test: bool) -> dict[bytes, str]:
    """Give each distinct input one split, which then holds in every class and task."""
    split_of = _given(examples)
    given = {(examples.tasks[r], split_of[k]) for r, k in examples.keys.items() if k in split_of}
    strata: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row in examples.keys:
        label = examples.fields["label"][row] if examples.has_classes else ""
        strata[examples.tasks[row], label].append(row)
    held = ("test", "validation") if test else ("validation",)
    # The smallest go first, as they have the fewest inputs to spare.
    for (task, label), rows in sorted(strata.items(), key=lambda item: (len(item[1]), item[0])):
        sizes = Counter(examples.keys[row] for row in rows)
        have: Counter[str | None] = Counter()
        for key, size in sizes.items():
            have[split_of.get(key)] += size
        free = [key for key in sizes if key not in split_of]
        free.sort(key=lambda key: blake2b(str(seed).encode() + key, digest_size=8).digest())
        wanted = [split for split in held if (task, split) not in given]
        pool = len(rows) - sum(have[split] for split in SPLITS[1:] if split not in wanted)
        target = max(1, round(HELD_OUT * pool))
        # An input with very many copies would swamp a held-out split, so it comes last.
        free.sort(key=lambda key: sizes[key] <= target)
        for index, split in enumerate(wanted):
            spare = sum(not have[later] for later in ("train", *wanted[index + 1 :]))
            while have[split] < target and len(free) > spare:
                if have[split] and sizes[free[-1]] > target:
                    break
                key = free.pop()
                split_of[key] = split
                have[split] += sizes[key]
        split_of |= dict.fromkeys(free, "train")
        have["train"] += len(free)
        if not all(have[split] for split in ("train", *wanted)):
            raise _too_small(examples, task, label, rows[0], len(sizes))
    return split_of


def _too_small(examples: Examples, task: str, label: str, row: int, size: int) -> InputError:
    what = f"the class {label!r}" if label else "the data"
    others = set(examples.fields["label"]) - {label} if label else ()
    hint = "".join(f" Is it a slip for {x!r}?" for x in get_close_matches(label, others, 1, 0.75))
    return InputError(
        f"{examples.table.places[row]}: {what}{f' of {task!r}' if task != 'data' else ''} is too "
        f"small to split. It has {size} different input(s).{hint} Give it one for each of train, "
        "validation and, in a comparison, test, that appears nowhere else, or remove it."
    )
