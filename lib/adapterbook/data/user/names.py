"""What the name of a column, a file or a folder says about it."""

import re

from adapterbook.data.pixels import IMAGES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ANSWERS = _names("answer answers answers_text output completion response")
#: Names that settle which column is the target.
TARGETS = ANSWERS | _names("label labels class target y gold_label")
#: Names under which a list holds answers that are each right.
ALTERNATIVES = _names("answer answers answer_text answers_text")
CLASSES = _names(
    "label labels class category sentiment intent topic emotion tag tags genre polarity"
)
NUMBERS = _names("score rating stars price similarity value amount grade cost salary")
WRITINGS = ANSWERS | _names("summary translation reply solution highlights")
TEXTS = _names(
    "text sentence input inputs prompt question query review content message comment body tweet "
    "document article description utterance source problem dialogue instruction"
)
PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("claim", "evidence"),
    ("text", "text_pair"),
    ("instruction", "input"),
    ("instruction", "context"),
)
IDS = _names("id ids idx index uuid guid key url link date time timestamp at filename path")
KNOWN = TARGETS | CLASSES | NUMBERS | WRITINGS | TEXTS | {"id"} | {n for p in PAIRS for n in p}
IMAGE_SUFFIXES = (*IMAGES, ".heic", ".heif")  # the last two, to be refused by name
#: The roles of the columns that a model reads.
INPUTS = ("image", "text", "text_pair", "instruction")
SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}


def words(name: str) -> list[str]:
    """Cut ``reviewText2``, ``Review text 2`` or ``review_text_2`` into the same words."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def plain(name: str) -> str:
    """Spell a name as the lists above do, without the number that marks a repeated one."""
    return "_".join(words(re.sub(r" \(\d+\)$", "", name)))


def split_of(name: str) -> str | None:
    """The split in a name such as ``Train``, ``seg_test`` or ``valset``."""
    found = (SPLIT_NAMES.get(re.sub("(data)?(set)?$", "", word)) for word in words(name))
    return next(filter(None, found), None)


def partners(name: str) -> set[str]:
    """The plain names that make a pair of texts when they follow this one."""
    stem, joint, last = name.rpartition("_")
    numbered = {stem + joint + b for a, b in ("12", "ab") if a == last and stem != "column"}
    return numbered | {second for first, second in PAIRS if first == name}
