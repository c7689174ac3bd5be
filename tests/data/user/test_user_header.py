"""The header is found, or asked about. No row of data takes its place."""

import json

import pytest

from adapterbook.cli import main
from adapterbook.data.user import Options, inspect
from adapterbook.errors import InputError

CLASSES = "".join(f"some words about {i},{'ab'[i % 2]}\n" for i in range(20))
ANSWERS = "".join(f"some words about {i},quelques mots sur {i}\n" for i in range(20))
WORDS = "".join(f"cat{letter},chat{letter}\n" for letter in "abcdefghijklmnopqrst")
KINDS = "".join(
    f"some words about {i},{('praise', 'question')[i % 2]},{('email', 'phone', 'tweet')[i % 3]}\n"
    for i in range(20)
)


@pytest.mark.parametrize(
    ("text", "label", "header_row", "rows"),
    [
        ("text,kind,channel\n" + KINDS, "kind", 1, 20),
        ("Satz,Art,Weg\nreview,question,tweet\n" + KINDS, "Art", 1, 21),
        ("src,tgt\n" + ANSWERS + "question,answer\n", "tgt", 1, 21),
        ("input,target\nquestion,answer\n" + ANSWERS, None, 1, 21),
        ("text,a\n" + CLASSES, None, 1, 20),
        ("text,2024\n" + CLASSES, None, 1, 20),
        ("0,1\n" + CLASSES, None, 1, 20),
        ("Source,shop\nDate,2024-01-02\ntext,label\n" + CLASSES, None, 3, 20),
        ("Quelle,Laden\nSatz,Art\n" + CLASSES, None, 2, 20),
        ("# a note\n" * 40 + "text,label\n" + CLASSES, None, 41, 20),
        ("text,label\n" + CLASSES.replace("a\n", "a\ntext,label\n", 1), None, 1, 20),
        (("en,fr\nhi,salut\n" + ANSWERS).replace("\n", "\n\n"), "fr", 1, 21),
        ("en,fr\n" + WORDS, "fr", 1, 20),
        ("Great!,a\n" + CLASSES, None, None, 21),
        (ANSWERS.replace("some", "here is a whole sentence of some"), "column 2", None, 20),
    ],
    ids=lambda value: str(value)[:20],
)
def test_found(write, text, label, header_row, rows):
    summary = inspect(write(text), Options(label_column=label))
    assert (summary["read"]["header_row"], summary["rows"]) == (header_row, rows)


@pytest.mark.parametrize(
    ("text", "label", "header_row"),
    [(WORDS, "column 2", 0), ("Source,shop\nprompt,completion\n" + ANSWERS, "completion", 2)],
    ids=["words", "rivals"],
)
def test_asked_and_answered(write, capsys, text, label, header_row):
    path = write(text)
    with pytest.raises(InputError, match=r"the header\?.*--header-row"):
        inspect(path)
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path), "--header-row", str(header_row), "--label-column", label])
    assert json.loads(capsys.readouterr().out)["rows"] == 20


@pytest.mark.parametrize("row", [2, 99])
def test_a_given_row_must_hold_something(write, row):
    with pytest.raises(InputError, match=f"row {row} is empty"):
        inspect(write("text,label\n\n" + CLASSES), Options(header_row=row))


def test_rows_of_json_need_no_header(write):
    rows = [line.split(",") for line in CLASSES.splitlines()]
    assert inspect(write(json.dumps(rows), "rows.json"))["labels"] == {"a": 10, "b": 10}
