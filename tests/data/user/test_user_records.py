"""No part of a list or of a chat is lost."""

import json

import pytest

from adapterbook.data.user import LIMITS, Options, inspect
from adapterbook.errors import InputError


@pytest.fixture
def read(write):
    def read(record, **options):
        lines = "".join(json.dumps(record(i)) + "\n" for i in range(20))
        return inspect(write(lines, "data.jsonl"), Options(**options))

    return read


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("task", [None, "generation", "text_classification", "regression"])
@pytest.mark.parametrize("name", ["ner_tags", "labels", "output", "answer"])
def test_token_labels_are_refused(read, name, task):
    with pytest.raises(InputError, match=f"line 1 has several values in '{name}'"):
        read(lambda i: {"tokens": ["in", f"w{i}"], name: [i % 3, 0]}, label_column=name, task=task)


def test_tags_written_as_text_are_asked_about(read):
    with pytest.raises(InputError, match=r"does 'pos' .* hold classes\?"):
        read(lambda i: {"text": f"in w{i}", "pos": str(["ADP", f"X{i}"])}, label_column="pos")


@pytest.mark.parametrize("form", ["X=(({}.0-14.0)/4.0)", "{}.5 * 3", "x={}.5"])
def test_a_formula_is_written_and_is_no_amount(read, form):
    found = read(lambda i: {"prompt": f"what is sum {i}", "completion": form.format(i)})
    assert found["task"] == "generation"


def test_a_list_of_one_label_is_that_label(read):
    summary = read(lambda i: {"text": f"words on {i}", "labels": ["ab"[i % 2]]})
    assert summary["labels"] == {"a": 10, "b": 10}


@pytest.mark.parametrize(
    ("record", "text", "answer"),
    [
        (
            lambda i: {"messages": chat("Hi", "Hello", f"Say {i}", f"I say {i}")},
            "user: Hi\n\nassistant: Hello\n\nuser: Say 0",
            "I say 0",
        ),
        (
            lambda i: {
                "chat": [
                    {"from": "human", "value": f"Say {i}"},
                    {"from": "gpt", "value": f"I say {i}"},
                ]
            },
            "Say 0",
            "I say 0",
        ),
        (
            lambda i: {"messages": chat(parts("Say", f"{i}"), parts("I say", f"{i}"))},
            "Say\n0",
            "I say\n0",
        ),
        (
            lambda i: {
                "prompt": chat("Hi", "Hello", f"Say {i}"),
                "completion": chat("", f"I say {i}")[1:],
            },
            "user: Hi\n\nassistant: Hello\n\nuser: Say 0",
            "I say 0",
        ),
        (
            lambda i: {
                "prompt": chat("Hi"),
                "completion": chat("", "Hello", f"Say {i}", f"I say {i}")[1:],
            },
            "user: Hi\n\nassistant: Hello\n\nuser: Say 0",
            "I say 0",
        ),
    ],
    ids=["turns", "sharegpt", "parts", "prompt and completion", "a completion of several turns"],
)
def test_a_chat_keeps_every_turn(read, record, text, answer):
    assert read(record)["head"][0] == {"text": text, "answer": answer}


@pytest.mark.parametrize(("name", "flag"), [("label", None), ("mood", "mood")])
def test_a_labelled_chat_is_one_text(read, name, flag):
    summary = read(lambda i: {"messages": chat(f"Say {i}", "No"), name: i % 2}, label_column=flag)
    assert summary["head"][0] == {"text": "user: Say 0\n\nassistant: No", "label": "0"}


@pytest.mark.parametrize("content", [None, [{"type": "image_url"}]])
def test_a_turn_that_is_not_text_is_named(read, content):
    with pytest.raises(InputError, match="line 1 has a turn that is not only text"):
        read(lambda i: {"messages": chat(content, f"I say {i}")})


@pytest.mark.parametrize("form", [str, lambda text: ["short", text]], ids=["one", "several"])
def test_the_limit_on_a_cell_holds_for_answers(read, monkeypatch, form):
    monkeypatch.setitem(LIMITS, "characters in a cell", 30)
    with pytest.raises(InputError, match="line 8 is past the limit"):
        read(lambda i: {"question": f"Say {i}", "answer": form("word " * i)})
