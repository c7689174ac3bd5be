"""Columns and task are inferred, or asked about."""

import json

import pytest

from adapterbook.data.user import Options, inspect, load
from adapterbook.errors import InputError

CELLS = {
    "prose": lambda i: f"a few words about {i}",
    "other": lambda i: f"something else on {i}",
    "class": lambda i: "ab"[i % 2],
    "bit": lambda i: i % 2,
    "third": lambda i: "xyz"[i % 3],
    "float": lambda i: i * 7 % 60 / 8,
    "whole": lambda i: i * 7 % 60,
    "count": lambda i: i,
    "code": lambda i: f"r-{i * 7 % 60}",
    "section": lambda i: f"1.{i % 3 + 1}",
    "slip": lambda i: i % 2 if i else 0.1,
    "constant": lambda i: "Answer the question in a sentence",
}


def table(columns):
    kinds = dict(column.split(":") for column in columns.split())
    return [{name: CELLS[kind](i) for name, kind in kinds.items()} for i in range(60)]


@pytest.mark.parametrize(
    ("columns", "task", "roles"),
    [
        ("n:count ref:code Satz:prose Urteil:class", "text", "text:Satz label:Urteil"),
        ("user_id:third reviewText:prose stars:bit", "text", "text:reviewText label:stars"),
        ("text:prose label:bit label_text:class", "text", "text:text label:label"),
        ("input:prose output:class label:bit", "text", "text:input label:output"),
        ("text:prose category:section", "text", "text:text label:category"),
        ("s2:other s1:prose label:bit idx:count", "text", "text:s1 text_pair:s2 label:label"),
        (
            "hypothesis:prose premise:other label:third",
            "text",
            "text:premise text_pair:hypothesis label:label",
        ),
        ("text:prose label:float", "regression", "text:text label:label"),
        ("text:prose price:whole", "regression", "text:text label:price"),
        ("question:prose answer:whole topic:class", "generation", "text:question answer:answer"),
        ("article:prose summary:other", "generation", "text:article answer:summary"),
        (
            "instruction:constant input:prose output:other",
            "generation",
            "text:input instruction:instruction answer:output",
        ),
    ],
)
def test_inferred(write, columns, task, roles):
    summary = inspect(write(table(columns)))
    assert summary["task"].removesuffix("_classification") == task
    assert summary["columns"] == dict(role.split(":") for role in roles.split())


@pytest.mark.parametrize(
    ("columns", "question", "answer", "task"),
    [
        ("text:prose mood:class size:third", "'mood'.*'size'", {"label_column": "SIZE"}, "text"),
        ("en:prose fr:other", "'en'.*'fr'", {"label_column": "fr"}, "generation"),
        ("top:prose rest:other label:bit", "'top'.*'rest'", {"text_column": "rest"}, "text"),
        ("text:prose label:slip", "--task regression", {"task": "regression"}, "regression"),
        ("text:prose label:bit Label:third", "'Label .2.'", {"label_column": "label"}, "text"),
        ("text:prose label:whole", "--task regression", {"task": "regression"}, "regression"),
    ],
)
def test_asked_and_answered(write, columns, question, answer, task):
    path = write(table(columns))
    with pytest.raises(InputError, match=rf"\?.*{question}.*--label-column"):
        inspect(path)
    assert inspect(path, Options(**answer))["task"].removesuffix("_classification") == task


def test_bad_overrides(write):
    path = write(table("text:prose label:class"))
    for options, message in [
        ({"label_column": "lable"}, "Did you mean 'label'"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"task": "image_classification"}, "holds the images"),
        ({"text_column": "text", "label_column": "text"}, "two roles"),
        ({"tasks": 2, "task_column": "label"}, "not both"),
        ({"tasks": 2}, "has 2 classes"),
        ({"encoding": "utf-9"}, "Unknown encoding"),
    ]:
        with pytest.raises(InputError, match=message):
            inspect(path, Options(**options))


def test_an_instruction_without_input_is_the_prompt(write):
    rows = table("instruction:prose input:other output:other")
    for row in rows[::2]:
        row["input"] = ""
    assert inspect(write(rows))["head"][:2] == [
        {"instruction": "", "text": rows[0]["instruction"], "answer": rows[0]["output"]},
        {
            "instruction": rows[1]["instruction"],
            "text": rows[1]["input"],
            "answer": rows[1]["output"],
        },
    ]


def test_chats(write):
    def chat(i):
        turns = [("user", f"What follows {i}?"), ("assistant", f"It is {i + 1}.")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    path = write(json.dumps([chat(i) for i in range(20)]), "chat.json")
    assert inspect(path)["head"][0] == {"text": "What follows 0?", "answer": "It is 1."}


def test_questions_with_a_context_and_several_answers(write):
    rows = [
        {
            "context": f"It is at {i}.",
            "question": f"Where is {i}?",
            "answers": {"text": [f"at {i}", "here"]},
        }
        for i in range(20)
    ]
    (task,), _ = load(write(json.dumps(rows), "data.json"))
    every = [row for split in (task.train, task.validation, task.test) for row in split]
    first = {"text": "Where is 0?\n\nIt is at 0.", "answer": "at 0", "references": ["at 0", "here"]}
    assert first in every


def test_one_task_is_no_sequence_and_so_needs_no_classes(write):
    assert inspect(write(table("text:prose score:float")), Options(tasks=1))["task"] == "regression"


def test_a_task_that_compare_cannot_run_is_refused():
    with pytest.raises(InputError, match="image_generation"):
        Options(task="image_generation")
