"""Downloads public files of data, and reads each one's layout into rows."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from urllib.request import urlopen
from zipfile import ZipFile

from huggingface_hub import cached_assets_path

from adapterbook.data.samples import JPEG, Row
from adapterbook.data.task import short_hash

Labels = Sequence[str]
_YAHOO = (
    "I will give you a pair of question and answer, please categorize the topic discussed within."
)


def download(address: str, reader: str, labels: Labels = ()) -> list[Row]:
    """Read a public file. Its address pins a commit, so a cached copy cannot go stale.

    After a ``#``, the address says which part of the file the reader is to take.
    """
    url, _, part = address.partition("#")
    path = cached_assets_path("adapterbook") / short_hash(url)
    if path.exists():
        return list(READERS[reader](path.read_bytes(), part, labels))
    with urlopen(url, timeout=60) as reply:
        content = reply.read()
    rows = list(READERS[reader](content, part, labels))  # so that no error page is kept
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)
    return rows


def _llm_adapters(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    for row in json.loads(content):
        if "original_text" in row:  # MAWPS's training file
            yield row["original_text"], row["equation"], str(row["ans"])
        else:
            yield row["instruction"], row.get("output") or "", str(row["answer"])


def _sapt(content: bytes, part: str, labels: Labels, references: bool = False) -> Iterator[Row]:
    task = json.loads(content)
    instruction = (task["Definition"] or [""])[0].strip()
    for row in task["Instances"]:
        answers = row["output"] if isinstance(row["output"], list) else [row["output"]]
        first = instruction, row["input"], answers[0]
        yield (*first, answers) if references else first


def _yahoo(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    for row in json.loads(content).values():
        yield _YAHOO, row["ori"], labels[int(row["label"])]


def _gsm8k(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    for row in map(json.loads, content.splitlines()):
        yield row["question"], row["answer"]


def _banking77(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    for row in csv.DictReader(io.StringIO(content.decode(), newline="")):
        yield row["text"], labels.index(row["category"])


def _glue(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    """Read JSON or, where ``part`` numbers the columns of the texts and the label, GLUE's TSV."""
    if part:
        lines = [line.split("\t") for line in content.decode().rstrip("\r\n").split("\n")]
        rows = [[line[int(at)] for at in part.split(",")] for line in lines]
    else:
        rows = [list(filter(None, row.values())) for row in json.loads(content).values()]
    for *texts, label in rows:
        if label in labels:
            yield *texts, labels.index(label)
        elif re.fullmatch(r"[\d.]+", label):  # else it is the header
            yield *texts, int(label) if labels else float(label)


def _qqp(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    """Both copies of QQP have kept the quoting of a TSV file."""
    if isinstance(rows := json.loads(content), list):  # O-LoRA's prompts
        for row in rows:
            pair = row["sentence"].removeprefix("first sentence: ").split("\nsecond sentence: ")
            yield *map(_unquoted, pair), int(row["label"] == "True")
    else:
        for *pair, label in _glue(content, part, labels):
            yield *map(_unquoted, pair), label


def _unquoted(text: str) -> str:
    is_quoted = text.startswith('"') and text.endswith('"')
    return text[1:-1].replace('""', '"') if is_quoted else text


def _pictures(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    """Read a ZIP file's pictures. The pattern ``part`` has the class's name or number as a group.

    GTSRB's test pictures lie in one folder, and a table in the archive gives their classes.
    """
    archive = ZipFile(io.BytesIO(content))
    classes = {label: index for index, label in enumerate(labels)}
    for path in archive.namelist():
        if path.endswith("/GT-final_test.csv"):
            table = csv.DictReader(archive.read(path).decode().splitlines(), delimiter=";")
            classes |= {row["Filename"]: int(row["ClassId"]) for row in table}
    for path in archive.namelist():
        if found := re.search(part, path):
            yield archive.read(path), int(found[1]) if found[1].isdigit() else classes[found[1]]


def _picture(content: bytes, part: str, labels: Labels) -> Iterator[Row]:
    if not content.startswith(JPEG):
        raise ValueError("the file is not a JPEG picture")
    yield (content,)


READERS: dict[str, Callable[[bytes, str, Labels], Iterator[Row]]] = {
    "llm_adapters": _llm_adapters,
    "long_sequence": _sapt,
    "superni": partial(_sapt, references=True),
    "yahoo": _yahoo,
    "gsm8k": _gsm8k,
    "banking77": _banking77,
    "glue": _glue,
    "qqp": _qqp,
    "pictures": _pictures,
    "picture": _picture,
}
