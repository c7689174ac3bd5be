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
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_no_number, is_number, labels_of
from adapterbook.errors import InputError, unknown

_SAMPLE = 10_000  # rows on which a column is judged
_FEW = 20  # whole numbers, up to which they are classes whatever the column's name
_FLAGS = "Flags: --task, --text-column, --pair-column, --label-column, --header-row."


@dataclass(eq=False)
class Column:
    """A sample of one column, and what it looks like."""

    name: str
    cells: list[Any]
    declared: bool  # to hold classes, by the source

    def __post_init__(self) -> None:
        self.plain = names.plain(self.name)
        self.holds_images = any(isinstance(cell, bytes | Path) for cell in self.cells)
        self.holds_lists = any(isinstance(cell, list) for cell in self.cells)
        self.labels = labels_of("image" if self.holds_images else c for c in self.cells)[0]
        self.texts = [label for label in self.labels if label]
        self.distinct = set(self.texts)
        self.is_image = self.holds_images or self.share(rf".*({'|'.join(images.SUFFIXES)})") > 0.9
        self.is_shared = len(self.distinct) <= len(self.texts) / 3

    def __str__(self) -> str:
        return f"{self.name!r} ({f'such as {self.texts[0][:40]!r}' if self.texts else 'empty'})"

    def is_called(self, options: frozenset[str]) -> bool:
        """Whether any word of the name is among the options."""
        return not options.isdisjoint(names.words(self.name))

    def share(self, pattern: str) -> float:
        """The share of the values that have this form."""
        found = [bool(re.fullmatch(pattern, text, re.IGNORECASE)) for text in self.texts]
        return sum(found) / max(len(found), 1)

    @cached_property
    def words(self) -> float:
        """The mean length in words. Scripts that have no spaces count two letters as one."""
        wide = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
        texts = self.texts[:500]
        return sum(len(t.split()) + len(wide.findall(t)) / 2 for t in texts) / len(texts)

    @cached_property
    def is_numeric(self) -> bool:
        texts = [text for text in self.texts[:500] if not is_no_number(text)]
        return sum(map(is_number, texts)) > 0.8 * len(texts)

    @property
    def repeats(self) -> bool:
        """Whether it has few, short values, as classes do."""
        return (self.is_shared or len(self.distinct) <= 2) and self.words <= 6

    @property
    def is_id(self) -> bool:
        if self.is_called(names.CLASSES) or self.plain in names.TARGETS | names.TEXTS:
            return False
        if self.plain.rpartition("_")[2] in names.IDS:
            return True
        if len(self.distinct) < len(self.texts) or self.is_called(names.NUMBERS):
            return False
        if self.share(r"\d{1,19}") == 1:
            return self.texts == sorted(self.texts, key=int)
        return self.words < 2 and self.share(r"\S*\d\S*") == 1 and not self.is_numeric


def infer(table: Table) -> tuple[Kind, dict[str, str]]:
    """Decide the task, and name the column of each role.

    The roles are ``text`` or ``image``; ``label`` or ``answer``; and perhaps ``text_pair``,
    ``instruction``, ``references`` and ``task``.
    """
    rows = sorted(random.Random(0).sample(range(len(table)), min(len(table), _SAMPLE)))
    columns = [
        Column(name, [cells[row] for row in rows], name in table.classes)
        for name, cells in table.columns.items()
    ]
    text, pair, label, task = given = [_find(n, columns, table) for n in table.options.columns]
    free = [c for c in columns if c not in given and c.texts and (c.is_image or not c.is_id)]
    label = label or _one(_targets(free, table), columns, table, "the labels", "--label-column")
    extras = {c.plain: c for c in free if c is not label}
    if text is None:
        found = _inputs([c for c in free if c not in (label, extras.get("references"))], table)
        pairs = [(a, b) for a, b in permutations(found, 2) if names.are_pair(a.name, b.name)]
        if len(pairs) == 1:
            text, pair = pairs[0][0], pair or pairs[0][1]
        else:
            what = "the images" if table.options.task == "image_classification" else "the input"
            text = _one(found, columns, table, what, "--text-column (and --pair-column)")
    kind = _kind(text, label, table)

    roles = {"image" if kind == "image_classification" else "text": text, "text_pair": pair}
    if kind == "generation":
        if text.plain == "instruction" and pair:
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


def _find(name: str | None, columns: list[Column], table: Table) -> Column | None:
    if name is None:
        return None
    column = next((c for c in columns if fold(c.name) == fold(name)), None)
    if column is None:
        raise InputError(f"{table.source}: {unknown('column', name, table.columns)} {_FLAGS}")
    if not column.texts:
        raise InputError(f"{table.source}: the column {column.name!r} is empty. Name another.")
    return column


def _one(found: list[Column], every: list[Column], table: Table, what: str, flag: str) -> Column:
    if len(found) != 1:
        listed = ", ".join(map(str, (found or every)[:20]))
        raise InputError(
            f"{table.source}: which column holds {what}? "
            f"{'Candidates:' if found else 'None stands out among'} {listed}. "
            f"Say which with {flag}. {_FLAGS}"
        )
    return found[0]


def _targets(free: list[Column], table: Table) -> list[Column]:
    """Give the columns of the first tier that has any."""
    task = table.options.task
    free = [c for c in free if not c.is_image and (task != "regression" or c.is_numeric)] or free
    hints = names.CLASSES | names.NUMBERS | names.WRITINGS
    tiers = (
        [c for c in free if task == "generation" and c.plain in names.ANSWERS],
        [c for c in free if c.plain in names.TARGETS],
        [c for c in free if c.declared or (c.is_called(hints) and not c.is_called(names.TEXTS))],
        [c for c in free if (c.repeats or c.is_numeric) and len(c.distinct) > 1],
        [c for c in free if c.repeats],
    )
    found = next((tier for tier in tiers if tier), [])
    # Columns that say the same, such as a class's number and its name, are no choice at all.
    combinations = len(set(zip(*(column.labels for column in found), strict=True)))
    if all(c.repeats and len(set(c.labels)) == combinations for c in found):
        return sorted(found, key=lambda c: (c.is_numeric, not c.declared, c.name))[:1]
    return found


def _inputs(free: list[Column], table: Table) -> list[Column]:
    """Give the columns that may be the input, or make it as a pair."""
    task = table.options.task
    pictures = [c for c in free if c.is_image]
    if task == "image_classification" or (pictures and task is None):
        captions = [c for c in free if c.plain in names.TEXTS and task is None]
        return [c for c in pictures if c.holds_images] or pictures + captions
    texts = [c for c in free if not (c.is_image or c.is_numeric or c.declared or c.holds_lists)]
    texts = [c for c in texts if len(c.distinct) > 1] or texts
    varied = [c for c in texts if not c.repeats] or texts
    # An instruction that each task's rows share is not the input.
    varied = [c for c in varied if c.plain != "instruction" or not c.is_shared] or varied
    texts = [c for c in texts if c.plain != "instruction" or c in varied]
    paired = [c for p in permutations(texts, 2) if names.are_pair(p[0].name, p[1].name) for c in p]
    named = [c for c in varied if c.is_called(names.TEXTS) or c.plain in names.ANSWERS]
    return list(dict.fromkeys(paired)) or named or [c for c in varied if c.words >= 3] or varied


def _kind(text: Column, label: Column, table: Table) -> Kind:
    task = table.options.task
    if text.holds_images and task not in (None, "image_classification"):
        raise InputError(f"{text.name!r} holds images, which --task {task} cannot use.")
    if task == "image_classification" and not text.is_image:
        raise InputError(f"{table.source}: {text} holds neither images nor paths to them.")
    if label.is_image:
        raise InputError(f"{table.source}: {label} holds images, and no labels. {_FLAGS}")
    # A list of labels, tags or tokens is one target in several parts. Answers are alternatives.
    are_answers = label.is_called(frozenset({"answer", "answers"})) and not text.holds_lists
    if label.holds_lists and not (are_answers and task in (None, "generation")):
        table.check_single(label.name)
    elif any(isinstance(cell, list) and len(cell) > 1 for cell in table.columns[label.name]):
        return "generation"
    if task:
        return cast(Kind, task)
    is_dealt = (table.options.tasks or 1) > 1
    kind = "text_classification" if label.declared or is_dealt else _kind_of(label)
    if text.is_image and kind != "regression":
        return "image_classification"
    if kind and not text.is_image:
        return kind
    flags = "text_classification, --task regression or --task generation"
    raise InputError(
        f"{table.source}: does {label} hold classes? It has {len(label.distinct):,} different "
        f"values in {len(label.texts):,} rows. Say --task "
        f"{'image_classification if so: images take only classes' if text.is_image else flags}. "
        + _FLAGS
    )


def _kind_of(label: Column) -> Kind | None:
    """What a column's values are for; ``None`` where they could be for either of two tasks."""
    is_class, is_amount = label.is_called(names.CLASSES), label.is_called(names.NUMBERS)
    few = len(label.distinct) <= _FEW
    are_figures = label.words <= 3 and label.share(r"\W*\w{0,3}\W*\d.*") > 0.8  # 12 kg, USD 5
    if label.is_numeric and label.plain.rpartition("_")[2] not in names.WRITINGS:
        if label.share(r"0\d+"):  # codes, such as 007
            return "text_classification"
        if fractions := label.share(r".*[.,]\d.*"):
            if is_class and label.repeats and "label" not in names.words(label.name):
                return "text_classification"  # under "category", 1.1 and 1.2 are codes too
            is_slip = few and (fractions <= 0.05 or len(label.distinct) <= 2)
            return None if is_slip and not is_amount else "regression"
        if (label.repeats and (few or is_class)) or (few and is_class and not is_amount):
            return "text_classification"
        return "regression" if is_amount else None
    if label.is_called(names.WRITINGS):
        most = min(len(label.texts) / 10, 5 if are_figures else _SAMPLE)
        if label.repeats and len(label.distinct) <= most:
            return "text_classification"
        return None if are_figures and label.share(r"-?\d+") < 0.8 else "generation"
    if are_figures and not (label.repeats and (few or is_class)):
        return None
    if label.repeats or (is_class and (label.words <= 3 or label.is_shared)):
        return "text_classification"
    return None if is_class or is_amount or label.is_shared else "generation"
