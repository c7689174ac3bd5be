"""Splits and sequences."""

import json
import random
from collections import Counter

import pytest

from adapterbook.data.task import load_tasks, save_tasks
from adapterbook.data.user import Options, inspect, load
from adapterbook.errors import InputError

SPLITS = ("train", "validation", "test")


def texts(tasks):
    return {s: sorted(t for task in tasks for t in getattr(task, s)["text"]) for s in SPLITS}


def test_stratified_seeded_and_blind_to_row_order(write, reviews):
    rows = reviews(200, "aaaaaaaabc")
    tasks, _ = load(write(rows))
    assert Counter(tasks[0].test["label"]) == {0: 24, 1: 3, 2: 3}
    assert Counter(tasks[0].validation["label"]) == {0: 24, 1: 3, 2: 3}
    assert texts(load(write(rows[::-1]))[0]) == texts(tasks)
    assert texts(load(write(rows), Options(seed=1))[0]) != texts(tasks)


def test_three_inputs_a_class_are_enough_and_copies_do_not_count(write, reviews):
    assert inspect(write(reviews(6)))["splits"] == dict.fromkeys(SPLITS, 2)
    with pytest.raises(InputError, match=r"too small to split\. It has 2 different"):
        inspect(write(reviews(4) * 5))


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_never_straddle_splits_classes_or_tasks(write, seed):
    draw = random.Random(seed)
    rows = []
    for _ in range(400):
        respell = draw.choice([str, str.upper, lambda text: text.replace(" ", "  ") + "."])
        text = respell(f"some words on {draw.randrange(150)}")
        rows.append({"text": text, "label": draw.choice("ab"), "site": draw.choice("xy")})
    tasks, summary = load(write(rows), Options(task_column="site", seed=seed))
    numbers = [{t.rstrip(".").split()[-1] for t in split} for split in texts(tasks).values()]
    assert sum(map(len, numbers)) == len(set.union(*numbers)) == 400 - summary["duplicates"]
    assert sum(map(len, texts(tasks).values())) == 400


def test_a_much_copied_input_stays_in_train(write, reviews):
    tasks, _ = load(write(reviews(40) + [{"text": "no comment", "label": "neg"}] * 40))
    assert texts(tasks)["train"].count("no comment") == 40


@pytest.mark.parametrize("form", ["files", "column", "json"])
def test_given_splits_are_respected(write, reviews, form):
    rows = reviews(40)
    train, test = rows[:31], rows[30:]
    if form == "files":
        write(test, "set/test.csv")
        path = write(train, "set/reviews_train.csv").parent
    elif form == "column":
        path = write(
            [{**r, "split": "Train"} for r in train] + [{**r, "split": "test"} for r in test]
        )
    else:
        path = write(json.dumps({"train": train, "test": test}), "data.json")
    tasks, summary = load(path)
    assert texts(tasks)["test"] == sorted(row["text"] for row in test)
    assert summary["splits"] == {"train": 26, "validation": 4, "test": 10}
    assert summary["left_out"]["also in the test split"]["count"] == 1


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["ab", "ab"], ["ab", "ab"]),
        (["yz", "ab"], ["yz", "yzab"]),
        (["ab", "cd", "ad"], ["ab", "abcd", "abcd"]),
        (["ab", "bc"], ["abc", "abc"]),
    ],
)
def test_a_task_adds_classes_or_adds_none(write, classes, expected):
    rows = [
        {"text": f"{label} words {number} {i}", "label": label, "stage": f"s{9 - number}"}
        for number, labels in enumerate(classes)
        for label in labels
        for i in range(8)
    ]
    tasks, _ = load(write(rows), Options(task_column="stage"))
    assert ["".join(task.labels) for task in tasks] == expected
    assert tasks[0].name == "s9"
    for task in tasks:
        assert all(task.labels[row["label"]] == row["text"][0] for row in task.train)


def test_classes_are_dealt_into_tasks(write, reviews):
    tasks, summary = load(write(reviews(70, "abcdefg")), Options(tasks=3))
    assert [sorted(set(task.test["label"])) for task in tasks] == [[0, 1, 2], [3, 4], [5, 6]]
    assert tasks[2].labels[:5] == tasks[1].labels
    assert [len(task["labels"]) for task in summary["sequence"]] == [3, 2, 2]


def test_a_sequence_of_generation_tasks_can_be_saved(write, tmp_path):
    rows = [{"prompt": f"say {i}", "response": f"I say {i}", "task": 10 - i % 2} for i in range(40)]
    tasks, _ = load(write(rows), Options(task_column="task"))
    assert [(task.name, task.kind) for task in tasks] == [("9", "generation"), ("10", "generation")]
    name = save_tasks(tasks, tmp_path / "saved")
    assert texts(load_tasks(name, tmp_path / "saved", test=True)) == texts(tasks)
