"""Which column plays which role, and what the task is."""

import random
import re
from pathlib import Path
from typing import cast

from adapterbook.data.task import Kind
from adapterbook.data.user import names
from adapterbook.data.user.table import Table
from adapterbook.data.user.values import fold, is_no_number, is_number, labels_of
from adapterbook.errors import InputError, unknown

_SAMPLE = 10_000  # rows on which a column is judged
_FEW = 20  # whole numbers, up to which they are classes whatever the column's name
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # scripts in which two letters are a word
_FLAGS = "Flags: --task, --text-column, --pair-column, --label-column, --header-row."


class Column:
    """What a sample of one column looks like."""

    def __init__(self, table: Table, name: str, rows: list[int]) -> None:
        cells = [table.columns[name][row] for row in rows]
        self.name, self.plain = name, names.plain(name)
        self.declared = name in table.classes
        self.holds_images = any(isinstance(cell, bytes | Path) for cell in cells)
        self.holds_lists = any(isinstance(cell, list) for cell in cells)
        self.labels = labels_of("image" if self.holds_images else cell for cell in cells)[0]
        self.texts = [label for label in self.labels if label]
        self.distinct = len(set(self.texts))
        suffixes = "|".join(names.IMAGE_SUFFIXES)
        self.is_image = self.holds_images or self.share(rf".*({suffixes})") > 0.9
        few = self.texts[:500]
        words = sum(len(text.split()) + len(_UNSPACED.findall(text)) / 2 for text in few)
        self.words = words / max(len(few), 1)
        few = [text for text in few if not is_no_number(text)]
        self.is_numeric = sum(map(is_number, few)) > 0.8 * len(few)
        self.is_shared = self.distinct <= len(self.texts) / 3
        self.repeats = (self.is_shared or self.distinct <= 2) and self.words <= 6  # as classes do

    def __str__(self) -> str:
        return f"{self.name!r} ({f'such as {self.texts[0][:40]!r}' if self.texts else 'empty'})"

    def is_called(self, options: frozenset[str]) -> bool:
        """Whether any word of the name is among the options."""
        return not options.isdisjoint(names.words(self.name))

    def share(self, pattern: str) -> float:
        """The share of the values that have this form."""
        matches = map(re.compile(pattern, re.IGNORECASE).fullmatch, self.texts)
        return sum(map(bool, matches)) / max(len(self.texts), 1)

    @property
    def is_id(self) -> bool:
        if self.is_called(names.CLASSES) or self.plain in names.TARGETS | names.TEXTS:
            return False
        if self.plain.rpartition("_")[2] in names.IDS:
            return True
        if self.distinct < len(self.texts) or self.is_called(names.NUMBERS):
            return False
        if self.share(r"\d{1,19}") == 1:
            return self.texts == sorted(self.texts, key=int)
        return self.words < 2 and self.share(r"[^\s\d]*\d\S*") == 1 and not self.is_numeric


def infer(table: Table, trained: dict[str, str]) -> tuple[Kind, dict[str, str]]:
    """Decide the task, and name the column of each role: ``text`` or ``image``; ``label`` or
    ``answer``; and perhaps ``text_pair``, ``instruction`` and ``task``. More classes or numbers
    for a ``trained`` model come from the columns that it had, unless a flag names others."""
    columns = _columns(table)
    given = [_find(name, columns, table) for name in table.options.columns]
    if "label" in trained:
        had = {r: c for r, c in _namesakes(columns, trained).items() if c and c not in given}
        usual = had.get("text", had.get("image")), had.get("text_pair"), had.get("label"), None
        given = [column or other for column, other in zip(given, usual, strict=True)]
    text, pair, label, task = given
    free = [c for c in columns if c not in given and c.texts and (c.is_image or not c.is_id)]
    if label is None:
        label = _one(_targets(free, table.options.task), "the labels", "--label-column", table)
    free = [column for column in free if column is not label]
    if text is None:
        text, second = _input(free, table.options.task, table)
        pair = pair or second
    kind = _kind(text, label, table)

    roles = {"image" if kind == "image_classification" else "text": text, "text_pair": pair}
    if kind == "image_classification" and pair:
        raise InputError("--pair-column is for texts, and cannot go with images.")
    if kind == "generation" and text.plain == "instruction" and pair:
        roles = {"instruction": text, "text": pair}
    elif kind == "generation":
        roles |= {c.plain: c for c in free if c.plain == "instruction" and c not in (text, pair)}
    roles |= {"answer" if kind == "generation" else "label": label, "task": task}
    return kind, {role: column.name for role, column in roles.items() if column}


def infer_inputs(table: Table, kind: Kind, trained: dict[str, str]) -> dict[str, str]:
    """Name the columns that a trained model reads: by the flags, by the names that they had in
    training, or else as :func:`infer` does."""
    columns, first = _columns(table), "image" if kind == "image_classification" else "text"
    roles = {role: c for role, c in _namesakes(columns, trained).items() if role in names.INPUTS}
    for role, name in zip((first, "text_pair"), table.options.columns, strict=False):
        roles[role] = _find(name, columns, table) or roles.get(role)
    if "instruction" in roles and not roles["instruction"]:
        raise InputError(
            f"The model reads an instruction before each input, and {table.source} has no column "
            "'instruction'. Add one. Its cells may be empty."
        )
    if not roles[first]:
        free = [c for c in columns if c.texts and c not in roles.values()]
        free = [c for c in free if not c.is_id] or free
        # A few rows say little by their shape, so a plain name such as "text" comes first.
        plain = {c.plain for c in free if c.plain in names.TEXTS and first == "text"}
        plain = plain.union(*map(names.partners, plain))
        wordy = [c for c in free if c.words >= 3 or c.is_image or len(columns) == 1]
        named = [c for c in free if c.plain in plain]
        if "instruction" not in roles:
            roles[first], second = _input(named or wordy, kind, table)
            roles["text_pair"] = roles["text_pair"] or second
        elif named:  # an instruction may stand alone
            roles[first] = _input(named, kind, table)[0]
    if trained and ("text_pair" in trained) != bool(roles["text_pair"]):
        reads = "a pair of texts" if "text_pair" in trained else "one input, and no pair"
        raise InputError(
            f"The model reads {reads}, and {table.source} has the columns "
            f"{', '.join(map(repr, table.columns))}. Name them with --text-column and, for a pair, "
            "--pair-column."
        )
    return {role: column.name for role, column in roles.items() if column}


def _namesakes(columns: list[Column], trained: dict[str, str]) -> dict[str, Column | None]:
    """Find each role's column by the name that it had in training. A mere place is no name."""
    by_name = {fold(c.name): c for c in columns if not re.fullmatch(r"column \d+", c.name)}
    return {role: by_name.get(fold(name)) for role, name in trained.items()}


def _columns(table: Table) -> list[Column]:
    rows = sorted(random.Random(0).sample(range(len(table)), min(len(table), _SAMPLE)))
    return [Column(table, name, rows) for name in table.columns]


def _one(found: list[Column], what: str, flag: str, table: Table) -> Column:
    if len(found) != 1:
        raise InputError(
            f"{table.source}: which column holds {what}? "
            f"{'Candidates:' if found else 'None stands out among'} "
            f"{', '.join(map(str, (found or _columns(table))[:20]))}. Say which with {flag}. "
            f"{_FLAGS}"
        )
    return found[0]


def _input(free: list[Column], task: str | None, table: Table) -> tuple[Column, Column | None]:
    """Give the input's column, and the second one of a pair."""
    found = _inputs(free, task)
    if len(found) == 2 and found[1].plain in names.partners(found[0].plain):
        return found[0], found[1]
    what = "the images" if task == "image_classification" else "the input"
    return _one(found, what, "--text-column (and --pair-column)", table), None


def _find(name: str | None, columns: list[Column], table: Table) -> Column | None:
    column = next((c for c in columns if name and fold(c.name) == fold(name)), None)
    if name and not column:
        raise InputError(f"{table.source}: {unknown('column', name, table.columns)} {_FLAGS}")
    if column and not column.texts:
        raise InputError(f"{table.source}: the column {column.name!r} is empty. Name another.")
    return column


def _targets(free: list[Column], task: str | None) -> list[Column]:
    """Give the columns of the first tier that has any."""
    free = [c for c in free if not c.is_image]
    free = [c for c in free if task != "regression" or c.is_numeric] or free
    hints = names.CLASSES | names.NUMBERS | names.WRITINGS
    found = (
        [c for c in free if task == "generation" and c.plain in names.ANSWERS]
        or [c for c in free if c.plain in names.TARGETS]
        or [c for c in free if c.declared or (c.is_called(hints) and not c.is_called(names.TEXTS))]
        or [c for c in free if (c.repeats or c.is_numeric) and c.distinct > 1]
        or [c for c in free if c.repeats]
    )
    # Columns that say the same, such as a class's number and its name, are no choice at all.
    combinations = len(set(zip(*(column.labels for column in found), strict=True)))
    if all(c.repeats and len(set(c.labels)) == combinations for c in found):
        return sorted(found, key=lambda c: (c.is_numeric, not c.declared, c.name))[:1]
    return found


def _inputs(free: list[Column], task: str | None) -> list[Column]:
    """Give the columns that may be the input, or make it as a pair."""
    pictures = [c for c in free if c.is_image]
    if task == "image_classification" or (pictures and task is None):
        captions = [c for c in free if c.plain in names.TEXTS and task is None]
        return [c for c in pictures if c.holds_images] or pictures + captions
    texts = [c for c in free if not (c.is_image or c.is_numeric or c.declared)]
    texts = [c for c in texts if not c.holds_lists] or texts
    texts = [c for c in texts if c.distinct > 1] or texts
    varied = [c for c in texts if not c.repeats] or texts
    # An instruction that each task's rows share is not the input.
    varied = [c for c in varied if c.plain != "instruction" or not c.is_shared] or varied
    texts = [c for c in texts if c.plain != "instruction" or c in varied]
    seconds = {a: partners for a in texts if (partners := names.partners(a.plain))}
    paired = [c for a in seconds for b in texts if b.plain in seconds[a] for c in (a, b)]
    named = [c for c in varied if c.is_called(names.TEXTS) or c.plain in names.ANSWERS]
    return list(dict.fromkeys(paired)) or named or [c for c in varied if c.words >= 3] or varied


def _kind(text: Column, label: Column, table: Table) -> Kind:
    task = table.options.task
    if task and (not text.is_image if task == "image_classification" else text.holds_images):
        raise InputError(f"{table.source}: --task {task} cannot take {text} as its input.")
    if label.is_image:
        raise InputError(f"{table.source}: {label} holds images, and no labels. {_FLAGS}")
    # A list of labels, tags or tokens is one target in several parts. Answers are alternatives.
    are_answers = label.plain in names.ALTERNATIVES and not text.holds_lists
    for place, cell in zip(table.places, table.columns[label.name], strict=True):
        if isinstance(cell, list) and len(cell) > 1:
            if are_answers and task in (None, "generation"):
                return "generation"
            raise InputError(
                f"{place} has several values in {label.name!r}. Labels for tokens, or several for "
                "a row, are not supported. Keep one, join them into a text or, if each is a whole "
                "answer, call the column 'answers'."
            )
    is_dealt = (table.options.tasks or 1) > 1
    kind = task or ("text_classification" if label.declared or is_dealt else _kind_of(label))
    if text.is_image and not task:
        kind = "image_classification" if kind != "regression" else None
    if kind is None:
        flags = "text_classification, --task regression or --task generation"
        raise InputError(
            f"{table.source}: does {label} hold classes? It has {label.distinct:,} different "
            f"values in {len(label.texts):,} rows. Say --task "
            f"{'image_classification if so' if text.is_image else flags}. {_FLAGS}"
        )
    return cast(Kind, kind)


def _kind_of(label: Column) -> str | None:
    """What a column's values are for; ``None`` where they could be for either of two tasks."""
    is_class, is_amount = label.is_called(names.CLASSES), label.is_called(names.NUMBERS)
    few = label.distinct <= _FEW
    are_figures = label.words <= 3 and label.share(r"\W*+\w{0,3}\W*+\d.*") > 0.8  # 12 kg, USD 5
    if label.is_called(names.WRITINGS) and not (is_amount and are_figures):
        most = min(len(label.texts) / 10, 5 if are_figures else _SAMPLE)
        if label.repeats and label.distinct <= most:
            return "text_classification"
        are_amounts = are_figures and label.share(r".*(\d[.,]\d|[$€£¥₹%]).*") > 0.5
        are_formulas = label.share(r".*(=|[\d)] ?[-+*/] ?[\d(]).*") > 0.5
        return None if are_amounts and not are_formulas else "generation"
    if label.is_numeric or are_figures:
        if label.share(r"0\d+"):  # codes, such as 007
            return "text_classification"
        if label.is_numeric and (fractions := label.share(r".*[.,]\d.*")):
            if is_class and label.repeats and "label" not in names.words(label.name):
                return "text_classification"  # under "category", 1.1 and 1.2 are codes too
            is_slip = few and (fractions <= 0.05 or label.distinct <= 2)
            return None if is_slip and not is_amount else "regression"
        if (label.repeats and (few or is_class)) or (few and is_class and not is_amount):
            return "text_classification"
        return "regression" if is_amount else None
    if label.repeats or (is_class and (label.words <= 3 or label.is_shared)):
        return "text_classification"
    are_lists = label.share(r"\[.*\]") > 0.8  # of tags, as a CSV file holds them
    return None if is_class or is_amount or label.is_shared or are_lists else "generation"
