"""Rows without labels."""

import json
import tracemalloc

import pandas as pd
import pytest

from adapterbook.data.user import Options, delimited, stream
from adapterbook.data.user.stream import Stream
from adapterbook.errors import InputError

TEXTS = ["Where is my card, please?", "Déjà payé, et très déçu du café", "one, two and three more"]
FRAME = pd.DataFrame({"id": [1, 2, 3], "Note": TEXTS})


def inputs(path, trained=None, kind="text_classification", **options):
    stream = Stream(path, Options(**options), kind, trained or {"text": "note"})
    ((_, found),) = stream.batches(100)
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", FRAME.to_csv(index=False)),
        ("a.csv", "Export\n\n" + FRAME.to_csv(index=False, sep=";")),
        ("a.csv", FRAME.to_csv(index=False).encode("cp1252")),
        ("a.tsv", FRAME.to_csv(index=False, sep="\t").encode("utf-16")),
        ("a.csv", FRAME.rename(columns={"Note": "message"}).to_csv(index=False)),
        ("a.csv", FRAME["Note"].to_csv(index=False)),
        ("a.csv", FRAME["Note"].to_csv(index=False, header=False)),
        ("a.csv", "\n".join(["note", *TEXTS])),
        ("a.csv", "\n".join(["text", *TEXTS])),
        ("a.csv", "\n".join(["# Export", "note", *TEXTS])),
        ("a.csv", "# Export\n# May\n" + FRAME.rename(columns={"Note": "text"}).to_csv(index=False)),
        ("a.txt", "\r\n".join(TEXTS)),
        ("a.jsonl", FRAME.to_json(orient="records", lines=True)),
        ("a.json", FRAME.to_json()),
        ("a.csv", f"```csv\n{FRAME.to_csv(index=False)}```"),
        ("a.json", json.dumps(TEXTS)),
        ("a.parquet", FRAME.to_parquet()),
    ],
    ids=range(17),
)
def test_every_form_gives_the_same_texts(write, name, content):
    assert inputs(write(content, name)) == {"text": TEXTS}


def test_one_record_is_one_row(write):
    assert inputs(write('{"note": "hello"}', "a.jsonl")) == {"text": ["hello"]}


def test_doubts_are_asked(write):
    with pytest.raises(InputError, match="--header-row"):
        inputs(path := write("hello\nthere"))
    assert inputs(path, header_row=0) == {"text": ["hello", "there"]}
    with pytest.raises(InputError, match="which column holds the input"):
        inputs(write("id,received\n1,May\n2,June\n3,July"))
    with pytest.raises(InputError, match="a pair of texts"):
        inputs(write(FRAME.to_csv()), {"text": "note", "text_pair": "reply"})


def test_a_value_or_a_place_is_not_taken_for_the_trained_columns_name(write):
    frame = pd.DataFrame({"id": [1, 2, 3], "body": TEXTS, "type": ["fault", "question", "fault"]})
    assert inputs(write(frame.to_csv(index=False)), {"text": "question"}) == {"text": TEXTS}
    lines = [TEXTS[0], "note", TEXTS[1]]
    assert inputs(write("\n".join(lines), "a.txt")) == {"text": lines}
    bare = write(frame[["body", "id"]].to_csv(index=False, header=False))
    assert inputs(bare, {"text": "column 2"}, header_row=0) == {"text": TEXTS}


def test_no_part_of_a_prompt_is_dropped(write):
    def read(**record):
        trained = {"instruction": "instruction", "text": "input"}
        return inputs(write(json.dumps(record), "a.jsonl"), trained, "generation")

    assert read(instruction="Do", source="this") == {"text": ["this"], "instruction": ["Do"]}
    assert read(instruction="Do") == {"text": ["Do"], "instruction": [""]}
    with pytest.raises(InputError, match="no column 'instruction'"):
        read(input="this")


def test_a_corrupt_image_shows_before_any_answer(write):
    with pytest.raises(InputError, match="cannot be read as an image"):
        Stream(write("no image", "a.png").parent, Options(), "image_classification", {})


def test_a_labelled_chat_stays_whole(write):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]
    path = write(json.dumps({"messages": chat}), "a.jsonl")
    for kind in ("text_classification", "generation"):
        assert inputs(path, {"text": "messages"}, kind) == {"text": ["user: Hi\n\nassistant: No"]}
    assert inputs(path, {"text": "prompt"}, "generation") == {"text": ["Hi"]}


@pytest.mark.parametrize("line", ["{0},a text {0}\n", '{{"note": "a text {0}"}}\n'])
def test_memory_does_not_grow_with_the_rows(write, line, monkeypatch):
    monkeypatch.setattr(stream, "_HEAD", 20)
    monkeypatch.setattr(stream, "_BLOCK", 1000)
    monkeypatch.setattr(delimited, "_SAMPLE", 20)

    def peak(rows):
        header = "" if line[1] == "{" else "id,note\n"
        path = write(header + "".join(line.format(f"{i:0500}") for i in range(rows)), "a.txt")
        tracemalloc.start()
        opened = Stream(path, Options(encoding="utf-8"), "regression", {"text": "note"})
        assert sum(len(batch) for batch, _ in opened.batches(20)) == rows
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(300) * 1.2 > peak(1500)
