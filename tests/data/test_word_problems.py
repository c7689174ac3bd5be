"""Reading replies, and keeping leaked questions out of a test."""

import random

import pytest
from datasets import Dataset

from adapterbook.data import cutting, loading, scoring
from adapterbook.data.cutting import among
from adapterbook.data.loading import load
from adapterbook.data.scoring import Question, floor, gold, score
from adapterbook.data.task import describe


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("X=((22.0-14.0)/4.0)", 2),
        (" x = 2+3*4\nOutput: 1", 14),
        ("number=1.5/-3", -0.5),
        ("8-2-1", 5),
        *((text, None) for text in ("", "x=", "x=1/0", "x=(1+2", "x=9**9**9", "x=7//2", "x=2(3)")),
        *((text, None) for text in ("x=()", "...", "x=1=1", "x+1=3", "print(1)", "x=1e999", "٣")),
        ("1+" * 100 + "1", None),
        ("-" * 199 + "1", -1),
        ("(" * 200, None),
    ],
)
def test_equations(reply, value):
    assert scoring.equation(reply) == value


def test_no_string_of_symbols_raises_or_warns(recwarn):
    stream = random.Random(0)
    texts = ("".join(stream.choices("019.+-*/() ", k=stream.randint(1, 9))) for _ in range(3000))
    kinds = {type(scoring.equation(text)) for text in texts}
    assert (kinds, list(recwarn)) == ({float, type(None)}, [])


def test_free_text():
    assert scoring.last_number("3 boxes, so 1,250.0") == 1250
    assert scoring.last_number("It is -4.") == -4
    assert scoring.last_number("no idea") is None
    reply = "Assume so. The answer is (C)"
    assert (scoring.first_letter(reply), scoring.final_choice(reply)) == ("A", "C")
    assert scoring.final_choice("Not (B), so the answer is D.") == "D"
    assert scoring.final_choice("The answer is Bob's age") is None
    assert scoring.final_choice("E") == "E"


@pytest.mark.parametrize(
    ("solution", "reply", "right"),
    [
        ("2+2 #### 1,000", "The answer is: $1000.", True),
        ("#### 4\nThe answer is: 0", "so the answer is 0\nMore", True),
        (r"So $\boxed{\dfrac{1}{2}}$, as {said}.", r"The answer is: \frac{1}{2}", True),
        (r"$\boxed 2$.", r"The answer is: \frac{1}{2}", False),
        (r"\boxed{C}", "The answer is: C", True),
        (r"\boxed{(1,200)}", "The answer is: (1200)", False),
        ("#### 4", "4", False),
    ],
)
def test_stated_answers(solution, reply, right):
    asked = [Question(scoring.reference(solution), "math")]
    assert score("stated_accuracy", [reply], asked) == 100 * right


def test_sets_count_equally_and_each_has_its_marks():
    asked = [Question(a, "sums") for a in ("2", "2.0", "0.3333", "5")] + [Question("C", "choices")]
    given = ["it is 2", "2.002", "0.333", "none", "Assume (C)"]
    assert scoring.by_set("number_accuracy", given, asked) == {
        "sums": {"rows": 4, "score": 50, "unparsed": 25, "floor": 50},
        "choices": {"rows": 1, "score": 100, "unparsed": 0, "floor": 100, "first_letter": 0},
    }
    assert score("number_accuracy", given, asked) == floor("number_accuracy", asked) == 75


def test_a_suite_tests_only_what_its_training_set_lacks():
    source, asked = loading.questions("generated/equations")
    (task,) = load("generated/equations", test=True)
    assert (task.leaked, len(task.test)) == (6, len(asked) - 6)
    assert not among(task.test, source).any()
    parts = [task.train, task.validation, task.solved]
    assert sorted(text for part in parts for text in part["text"]) == sorted(source["text"])

    (tuning,) = load("generated/equations")
    assert tuning.test is tuning.solved is None
    assert describe([tuning])["split_hash"] == describe([task])["split_hash"]


def test_each_test_set_is_thinned_apart():
    (task,) = load("generated/equations", test=True, max_eval=7, max_validation=2)
    groups = [question.group for question in gold(task.test)]
    assert [groups.count(name) for name in ("small", "large", "choices")] == [6, 7, 7]
    assert len(task.validation) == len(task.solved) == 2


def test_metamath_is_read_from_its_own_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(tmp_path))
    files = {
        "metamathqa/train": {
            "query": [f"q {n}" for n in range(20)],
            "response": ["So.\n#### 3\nThe answer is: 3"] * 20,
        },
        "gsm8k/main/test": {"question": ["Q  7?", "new"], "answer": ["#### 1", "#### 2"]},
        "math/test": {"problem": ["hard"], "solution": [r"\boxed{x^{2}}"]},
    }
    for name, columns in files.items():
        Dataset.from_dict(columns).to_parquet(tmp_path / f"{name}.parquet")
    (task,) = load("suites/metamath", test=True, whole=True)
    assert gold(task.test) == [("2", "gsm8k"), ("x^{2}", "math")]
    assert (task.leaked, gold(task.validation)[0].answer) == (1, "3")
    assert task.test[0]["instruction"].endswith("### Instruction:")


def test_a_question_is_known_however_its_thousands_are_written():
    asked = Dataset.from_dict({"text": ["Add 3,884 cars.", "Add 38.84 cars.", "Add 38,84 cars."]})
    seen = Dataset.from_dict({"text": ["add 3884 cars ."]})
    assert among(asked, seen).tolist() == [True, False, False]


def test_a_reworded_question_has_leaked_and_one_with_other_numbers_has_not():
    known = "Sam bought 0.33 pound of nuts and 2 pears. How much did he buy?"
    asked = [known.replace(*pair) for pair in (("pound", "of a pound"), ("2", "3"), ("2", "2.0"))]
    asked.append("A pipe of 0.33 metres is cut in 2. How long is each part?")
    rows, train = Dataset.from_dict({"text": asked}), Dataset.from_dict({"text": [known]})
    assert cutting.leaked(rows, train).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("solution", "steps"),
    [
        ("Half is 48/2 = <<48/2=24>>24.\nBoth are <<48+24=72>>72.\n#### 72", "48/2=24; x=48+24"),
        ("<<600*2=1200>>1,200\n#### 1,200", "x=600*2"),
        ("<<7/2=3.5>>3.5, so 4 boxes\n#### 4", None),
        ("Twice 3 is 6.\n#### 6", None),
    ],
)
def test_a_solution_is_cut_to_the_steps_that_give_its_answer(solution, steps):
    assert scoring.chain(solution) == steps


def test_a_chain_is_marked_by_its_last_step():
    assert scoring.last_step("2*3=7; x=7+1\n; x=0") == 8
    assert scoring.last_step("X=(3.0+6.0)") == 9
    assert scoring.last_step("2*3=6; 6+1=7") is scoring.last_step("2*3=6;") is None


def test_the_suite_of_chains_trains_on_both_sets_and_only_on_solved_problems(monkeypatch):
    def rows(name, source, split, whole):
        chains = [f"<<{n}+1={n + 1}>>\n#### {n + 1 + n % 2}" for n in range(20)]
        answers = chains if name == "gsm8k/main" else [f"x={n}" for n in range(20)]
        columns = {"text": [f"{name} {n + 100 * len(name)}" for n in range(20)], "answer": answers}
        return Dataset.from_dict(columns | {"references": [["0"]] * 20, "group": [name] * 20})

    monkeypatch.setattr(loading, "task_rows", rows)
    wanted = [f"x={n}+1" for n in range(0, 20, 2)] + [f"x={n}" for n in range(20)]
    assert list(loading.questions("suites/chains")[0]["answer"]) == wanted
