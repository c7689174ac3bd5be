import pytest
from datasets import Dataset

from adapterbook.data.scoring import floor, gold, score
from adapterbook.errors import InputError


@pytest.mark.parametrize(
    ("metric", "predictions", "answers", "expected"),
    [
        ("accuracy", [0, 1, 1, 2], [0, 1, 2, 2], 75),
        ("matthews", [1, 1, 0, 0], [1, 0, 0, 0], 100 * 2 / 12**0.5),
        ("pearson", [1.0, 2.0, 3.0], [1.0, 3.0, 2.0], 50),
        ("pearson", [1.0, 1.0], [1.0, 3.0], 0),
        ("exact_match", [" Very  good!", "a cat", ""], [["very good"], ["cat"], ["?"]], 100 / 3),
        ("exact_match", ["15", "3", "2."], [["1.5"], ["-3"], ["two", "2"]], 100 / 3),
        # The longest common subsequence is "cat run": two of three tokens, and of four.
        ("rouge_l", ["Cats are running"], [["dog", "the cat will run"]], 100 * 4 / 7),
        ("rouge_l", ["你好", ""], [["你好"], ["a"]], 50),
    ],
)
def test_scores_by_hand(metric, predictions, answers, expected):
    assert score(metric, predictions, answers) == pytest.approx(expected)


def test_floors_are_the_best_constant_answer():
    assert floor("accuracy", [0, 2, 2, 1]) == 50
    assert floor("matthews", [0, 1, 1]) == floor("pearson", [0.0, 1.0, 1.0]) == 0
    assert floor("exact_match", [["no"], ["no"], ["Yes"], ["yes."], ["YES"]]) == 60
    assert floor("rouge_l", [["x"], ["a b"], ["a c"]]) == pytest.approx(50)


def test_references_replace_the_answer():
    assert gold(Dataset.from_dict({"answer": ["a"]})) == [["a"]]
    assert gold(Dataset.from_dict({"answer": ["a"], "references": [["b", "c"]]})) == [["b", "c"]]


def test_a_metric_that_cannot_be_computed_is_refused():
    with pytest.raises(InputError, match="'bleu'"):
        score("bleu", ["a"], [["a"]])
