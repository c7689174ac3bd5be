"""Which column plays which role, and what the task is."""

import random
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, cast

from adapterbook.data.task import Kind
from adapterbook.data.user import images, names
from adapterbook.data.user.options import Options
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_no_number, labels_of, readings
from adapterbook.errors import InputError, unknown

_SAMPLE = 10_000  # rows on which a column is judged
_FEW = 20  # whole numbers, up to which they are classes whatever the column's name
_FLAGS = "Flags: --task, --text-column, --pair-column, --label-column, --task-column, --tasks."


@dataclass(eq=False)
class Column:
    """A sample of one column, and what it looks like."""

    name: str
    cells: list[Any]
    declared: bool  # to hold classes, by the source

    def __str__(self) -> str:
        example = "images" if self.is_image else f"such as {self.texts[0][:40]!r}"
        return f"{self.name!r} ({example})"

    def is_called(self, options: frozenset[str]) -> bool:
        """Whether any word of the name is among the options."""
        return not options.isdisjoint(names.words(self.name))

    @cached_property
    def labels(self) -> list[str]:
        return labels_of("image" if isinstance(c, bytes | Path) else c for c in self.cells)[0]

    @cached_property
    def texts(self) -> list[str]:
        return [label for label in self.labels if label]

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.texts)

    @cached_property
    def words(self) -> float:
        """The mean length in words. Scripts that have no spaces count two letters as one."""
        wide = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
        texts = self.texts[:500]
        return sum(len(t.split()) + len(wide.findall(t)) / 2 for t in texts) / len(texts)

    @cached_property
    def is_image(self) -> bool:
        cells = [cell for cell in self.cells if cell]
        paths = sum(isinstance(c, str) and c.lower().endswith(images.SUFFIXES) for c in cells)
        return any(isinstance(cell, bytes | Path) for cell in cells) or paths > 0.9 * len(cells)

    @cached_property
    def is_numeric(self) -> bool:
        texts = [text for text in self.texts[:500] if not is_no_number(text)]
        return sum(bool(readings(text)) for text in texts) > 0.8 * len(texts)

    @property
    def repeats(self) -> bool:
        """Whether it has few, short values, as classes do."""
        return len(self.distinct) <= max(2, len(self.texts) / 3) and self.words <= 6

    @cached_property
    def is_id(self) -> bool:
        if self.is_called(names.CLASSES) or names.plain(self.name) in names.TARGETS | names.TEXTS:
            return False
        if not names.IDS.isdisjoint(names.words(self.name)[-1:]):
            return True
        if len(self.distinct) < len(self.texts) or self.is_called(names.NUMBERS):
            return False
        if all(text.isdecimal() and len(text) < 20 for text in self.texts):
            return self.texts == sorted(self.texts, key=int)
        coded = all(re.search(r"\d", text) and " " not in text for text in self.texts)
        return coded and self.words < 2 and not self.is_numeric


def infer(table: Table, options: Options) -> tuple[Kind, dict[str, str]]:
    """Decide the task, and name the column of each role.

    The roles are ``text`` or ``image``; ``label`` or ``answer``; and perhaps ``text_pair``,
    ``instruction``, ``references`` and ``task``.
    """
    rows = sorted(random.Random(0).sample(range(len(table)), min(len(table), _SAMPLE)))
    columns = {
        name: Column(name, [cells[row] for row in rows], name in table.classes)
        for name, cells in table.columns.items()
    }
    asked = (options.text_column, options.pair_column, options.label_column, options.task_column)
    text, pair, label, task = given = [_find(name, columns, table) for name in asked]
    taken = [column.name for column in given if column]
    if len(set(taken)) < len(taken):
        raise InputError(f"One column is given two roles: {', '.join(taken)}. {_FLAGS}")
    free = [c for c in columns.values() if c.name not in taken and c.texts]
    free = [c for c in free if c.is_image or not c.is_id]
    if len(free) + bool(text) + bool(label) < 2:
        found = ", ".join(
            repr(c.name) + (" (empty)" if not c.texts else " (ids)" if c.is_id else "")
            for c in columns.values()
        )
        raise InputError(
            f"{table.source} needs a column of inputs and one of labels or answers. "
            f"It has {found}. {_FLAGS}"
        )

    label = label or _target(free, table, options.task)
    extras = {names.plain(c.name): c for c in free if c is not label}
    free = [c for c in free if c is not label and c is not extras.get("references")]
    if text is None:
        text, second = _inputs(free, table, options.task)
        pair = pair or second
    kind = _kind(text, label, table, options)

    roles = {"image" if kind == "image_classification" else "text": text, "text_pair": pair}
    if kind == "generation":
        if names.plain(text.name) == "instruction" and pair:
            roles = {"instruction": text, "text": pair}
        elif extras.get("instruction") not in (text, pair):
            roles["instruction"] = extras.get("instruction")
        roles |= {"answer": label, "references": extras.get("references")}
    elif kind == "image_classification" and pair:
        raise InputError("--pair-column is for texts, and cannot go with images.")
    else:
        roles["label"] = label
    roles["task"] = task
    return kind, {role: column.name for role, column in roles.items() if column}


def _find(name: str | None, columns: dict[str, Column], table: Table) -> Column | None:
    if name is None:
        return None
    column = next((c for c in columns.values() if fold(c.name) == fold(name)), None)
    if column is None:
        raise InputError(f"{table.source}: {unknown('column', name, columns)}")
    if not column.texts:
        raise InputError(f"{table.source}: the column {column.name!r} is empty. Name another.")
    return column


def _ask(table: Table, what: str, candidates: list[Column], flags: str) -> InputError:
    listed = ", ".join(map(str, candidates[:20])) or "none stands out among " + ", ".join(
        map(repr, table.columns)
    )
    return InputError(
        f"{table.source}: which column holds {what}? Candidates: {listed}. "
        f"Say which with {flags}. {_FLAGS}"
    )


def _target(free: list[Column], table: Table, task: str | None) -> Column:
    """Take the one column of the first tier that has any."""
    free = [column for column in free if not column.is_image]
    fitting = [c for c in free if task != "regression" or c.is_numeric]
    hints = names.CLASSES | names.NUMBERS | names.WRITINGS
    tiers = (
        [c for c in fitting if task == "generation" and names.plain(c.name) in names.ANSWERS],
        [c for c in fitting if names.plain(c.name) in names.TARGETS],
        [c for c in fitting if c.declared or (c.is_called(hints) and not c.is_called(names.TEXTS))],
        [c for c in fitting if (c.repeats or c.is_numeric) and len(c.distinct) > 1],
        [c for c in fitting if c.repeats],
    )
    found = next((tier for tier in tiers if tier), [])
    if not found:
        raise _ask(table, "the labels or answers", free, "--label-column")
    # Columns that say the same, such as a class's number and its name, are no choice at all.
    combinations = len(set(zip(*(column.labels for column in found), strict=True)))
    if len(found) > 1 and not all(c.repeats and len(set(c.labels)) == combinations for c in found):
        raise _ask(table, "the labels or answers", found, "--label-column")
    return min(found, key=lambda column: (column.is_numeric, not column.declared, column.name))


def _inputs(free: list[Column], table: Table, task: str | None) -> tuple[Column, Column | None]:
    pictures = [column for column in free if column.is_image]
    if task == "image_classification" or (pictures and task is None):
        held = [c for c in pictures if not any(isinstance(cell, str) for cell in c.cells)]
        named = [c for c in free if names.plain(c.name) in names.TEXTS]
        found = held or (pictures + named if task is None else pictures)
        if len(found) != 1:
            raise _ask(table, "the images", found, "--text-column")
        return found[0], None
    texts = [c for c in free if not (c.is_image or c.is_numeric or c.declared)]
    texts = [c for c in texts if len(c.distinct) > 1] or texts
    varied = [c for c in texts if not c.repeats] or texts
    if len(varied) > 1:  # an instruction that each task's rows share is not the input
        varied = [c for c in varied if c.name.lower() != "instruction" or not _is_shared(c)]
    pairs = [(a, b) for a, b in permutations(texts, 2) if names.are_pair(a.name, b.name)]
    pairs = [(a, b) for a, b in pairs if a in varied or names.plain(a.name) != "instruction"]
    if len(pairs) == 1:
        return pairs[0]
    named = [column for column in varied if column.is_called(names.TEXTS)]
    prose = [column for column in varied if column.words >= 3]
    found = [] if pairs else named or prose or varied
    if len(found) != 1:
        raise _ask(table, "the text", varied, "--text-column (and --pair-column for a pair)")
    return found[0], None


def _is_shared(column: Column) -> bool:
    return len(column.distinct) <= len(column.texts) / 3


def _kind(text: Column, label: Column, table: Table, options: Options) -> Kind:
    holds_images = any(isinstance(cell, bytes | Path) for cell in text.cells)
    if holds_images and options.task not in (None, "image_classification"):
        raise InputError(f"{text.name!r} holds images, which --task {options.task} cannot use.")
    if options.task == "image_classification" and not text.is_image:
        raise InputError(f"{table.source}: {text} holds neither images nor paths to them.")
    if label.is_image:
        raise InputError(f"{table.source}: {label} cannot be the labels. {_FLAGS}")
    if options.task:
        return cast(Kind, options.task)
    if text.is_image:
        return "image_classification"
    if label.declared or (options.tasks or 1) > 1:
        return "text_classification"
    is_class, is_answer = label.is_called(names.CLASSES), label.is_called(names.WRITINGS)
    if label.is_numeric and not is_answer:
        if kind := _kind_of_numbers(label):
            return kind
    elif is_answer:
        is_choice = label.repeats and len(label.distinct) <= len(label.texts) / 10
        is_choice &= not label.is_numeric or len(label.distinct) <= 5
        return "text_classification" if is_choice else "generation"
    elif label.repeats or (is_class and (label.words <= 3 or _is_shared(label))):
        return "text_classification"
    elif not is_class and not _is_shared(label):
        return "generation"
    other = "regression" if label.is_numeric else "generation"
    raise InputError(
        f"{table.source}: does {label} hold classes? It has {len(label.distinct):,} different "
        f"values in {len(label.texts):,} rows. Say --task text_classification or --task {other}. "
        + _FLAGS
    )


def _kind_of_numbers(label: Column) -> Kind | None:
    """Whether numbers are classes or amounts; ``None`` where they could be either."""
    is_class, few = label.is_called(names.CLASSES), len(label.distinct) <= _FEW
    if any(re.fullmatch(r"0\d+", value) for value in label.distinct):  # codes, such as 007
        return "text_classification"
    if fractions := sum(bool(re.search(r"[.,]\d", value)) for value in label.texts):
        if is_class and label.repeats and "label" not in names.words(label.name):
            return "text_classification"  # under "category", 1.1 and 1.2 are codes too
        # Among a few whole numbers, a rare fraction may be a slip.
        doubtful = few and (fractions <= len(label.texts) / 20 or len(label.distinct) <= 2)
        return None if doubtful and not label.is_called(names.NUMBERS) else "regression"
    if label.repeats and (few or is_class):
        return "text_classification"
    if label.is_called(names.NUMBERS):
        return "regression"
    return "text_classification" if is_class and few else None
