"""Scores out of 100, and the floor under each.

A reply to a word problem is marked by the final answer in it. No reply is ever run as code.
"""

import ast
import math
import operator
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from statistics import fmean, mode
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from sklearn.metrics import matthews_corrcoef

from adapterbook.data.task import cells
from adapterbook.errors import InputError

TOLERANCE = 1e-3
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?", re.ASCII)
_EQUATION = re.compile(r"(?:[A-Za-z]+ *=)? *([\d.+\-*/() ]{1,200})", re.ASCII)
_STATED = re.compile(r"(?i:answer|option|choice)(?: is)?:? *\(?([A-E])\b|\(([A-E])\)|^([A-E])\W*$")
_DECORATION = re.compile(r"\\left|\\right|\\!|\\?\$|\\?%|\^\{?\\circ\}?|\s|\.$")
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}

#: A number, a letter or a formula. ``None`` stands for a reply that gives none.
Answer = float | str | None
Reader = Callable[[str], Answer]
_PUNCTUATION = re.compile(rf"(?![-+*/.]\d)[{re.escape(string.punctuation)}]")
_CANDIDATES = 10  # constant answers tried for Rouge-L's floor


class Question(NamedTuple):
    """What a reply is marked against: the right answer, and the test set that it belongs to."""

    answer: str
    group: str


def equation(reply: str) -> float | None:
    """Work out a first line such as ``x=(7+8)/3``: four operations, in at most 200 characters."""
    found = _EQUATION.fullmatch(reply.strip().partition("\n")[0].strip())
    try:
        value = _value(ast.parse(found[1], mode="eval").body) if found else math.nan
    except (SyntaxError, ArithmeticError):
        return None
    return value if math.isfinite(value) else None


def last_step(reply: str) -> float | None:
    """Work out the end of a first line such as ``48/2=24; x=48+24``."""
    return equation(reply.strip().partition("\n")[0].rpartition(";")[2])


def chain(solution: str) -> str | None:
    """Cut one of GSM8K's solutions down to its calculator's steps, for :func:`last_step`.

    There is none if the last step does not give the final answer.
    """
    *earlier, last = re.findall(r"<<(.+?)>>", solution) or [""]
    steps = "; ".join([*earlier, f"x={last.partition('=')[0]}"])
    return steps if _is_right(last_step(steps), _as_answer(reference(solution))) else None


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    return math.nan


def last_number(reply: str) -> float | None:
    """Return the last number, ignoring commas, as LIFT's authors do."""
    found = _NUMBER.findall(reply.replace(",", ""))
    return float(found[-1]) if found else None


def stated(reply: str) -> Answer:
    """Return what follows the last "answer is", which is how MetaMathQA's solutions end."""
    _, cue, rest = reply.rpartition("answer is")
    return _as_answer(rest.lstrip(":").strip().partition("\n")[0]) if cue else None


def reference(solution: str) -> str:
    """Return the final answer of a data set's own solution, in whichever way that marks it."""
    for cue in ("The answer is:", "####"):  # MetaMathQA's and GSM8K's
        if cue in solution:
            return solution.rpartition(cue)[2].strip()
    _, boxed, rest = solution.rpartition("\\boxed")  # MATH's
    if not boxed:
        return solution.strip()
    if not rest.startswith("{"):
        return rest.partition("$")[0].strip()
    depths = list(accumulate({"{": 1, "}": -1}.get(letter, 0) for letter in rest))
    return rest[1 : depths.index(0) if 0 in depths else None]


def final_choice(reply: str) -> str | None:
    """Return the last choice from A to E that a reply states, or puts in brackets."""
    found = _STATED.findall(reply.strip())
    return "".join(found[-1]) if found else None


def first_letter(reply: str) -> str | None:
    """Return the first capital from A to E, even inside a word, as LIFT's authors do."""
    found = re.search("[A-E]", reply)
    return found[0] if found else None


def _as_answer(text: str) -> Answer:
    """Read a number or, failing that, spell a formula in one way."""
    plain = re.sub(r"\\[dt]frac", r"\\frac", _DECORATION.sub("", text))
    number = re.sub(r",(?=\d{3}\b)", "", plain)
    return float(number) if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", number) else plain or None


#: How each metric reads a reply to a question that offers no choices.
READERS: dict[str, Reader] = {
    "equation_accuracy": equation,
    "chain_accuracy": last_step,
    "number_accuracy": last_number,
    "stated_accuracy": stated,
}


def _is_right(given: Answer, wanted: Answer) -> bool:
    if isinstance(given, float) and isinstance(wanted, float):
        return abs(given - wanted) <= TOLERANCE
    return given is not None and given == wanted


def by_set(
    metric: str,
    replies: Sequence[str],
    gold: Sequence[Question],
    train: Sequence[Question] | None = None,
) -> dict[str, Any]:
    """Mark each test set, out of 100.

    A set has its ``rows``, its ``score``, the share of replies left ``unparsed``, and the
    ``floor`` of its commonest answer, or of the commonest in ``train``. One with choices also has
    its score by ``first_letter``.
    """
    sets: dict[str, list[tuple[str, Answer]]] = {}
    for reply, question in zip(replies, gold, strict=True):
        sets.setdefault(question.group, []).append((reply, _as_answer(question.answer)))
    seen = [_as_answer(question.answer) for question in train or ()]
    return {name: _marks(metric, rows, seen) for name, rows in sets.items()}


def _marks(metric: str, rows: list[tuple[str, Answer]], seen: list[Answer]) -> dict[str, float]:
    wanted = [answer for _, answer in rows]
    choices = [metric != "stated_accuracy" and answer in tuple("ABCDE") for answer in wanted]

    def read(choose: Reader) -> list[Answer]:
        pairs = zip(rows, choices, strict=True)
        return [(choose if choice else READERS[metric])(reply) for (reply, _), choice in pairs]

    given = read(final_choice)
    marks = {
        "rows": len(rows),
        "score": 100 * fmean(map(_is_right, given, wanted)),
        "unparsed": 100 * given.count(None) / len(rows),
        "floor": 100 * wanted.count(mode(seen or wanted)) / len(rows),
    }
    if any(choices):
        marks["first_letter"] = 100 * fmean(map(_is_right, read(first_letter), wanted))
    return marks


def _accuracy(predictions: Sequence[int], gold: Sequence[int]) -> float:
    return float(np.mean(np.equal(predictions, gold)))


def _matthews(predictions: Sequence[int], gold: Sequence[int]) -> float:
    return matthews_corrcoef(gold, predictions) if len({*gold, *predictions}) > 1 else 0.0


def _pearson(predictions: Sequence[float], gold: Sequence[float]) -> float:
    """A constant has no correlation with anything, so it scores zero."""
    varied = np.ptp(predictions) > 0 and np.ptp(gold) > 0
    return np.corrcoef(predictions, gold)[0, 1] if varied else 0.0


def _plain(text: str) -> str:
    """Ignore case, punctuation and spacing, as SuperNI's scorer does, but keep -1.5 from 15."""
    return " ".join(_PUNCTUATION.sub("", text.lower()).split()) or text.strip()


def _exact_match(predictions: Sequence[str], gold: Sequence[list[str]]) -> float:
    pairs = zip(predictions, gold, strict=True)
    return float(np.mean([_plain(text) in map(_plain, answers) for text, answers in pairs]))


class _Words:
    """Rouge's own tokens. It drops other scripts, which are split into letters here."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer  # slow to import

        self.latin = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = []
        for word in text.lower().split():
            if any(letter.isalpha() and letter > "\u024f" for letter in word):
                words += [letter for letter in word if letter.isalnum()]
            else:
                words += self.latin.tokenize(word)
        return words


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words())


def _rouge_l(predictions: Sequence[str], gold: Sequence[list[str]]) -> float:
    pairs = zip(predictions, gold, strict=True)
    best = [_rouge().score_multi(answers, text)["rougeL"].fmeasure for text, answers in pairs]
    return float(np.mean(best))


def _denoising(losses: Sequence[float], prompts: Sequence[str]) -> float:
    """The noise's power over that of the error in predicting it. A point is a decibel."""
    return float(-np.log10(np.mean(losses)) / 10)


def _solved(metric: str, predictions: Sequence[str], gold: Sequence[Question]) -> float:
    """Each set counts equally."""
    return fmean(marks["score"] for marks in by_set(metric, predictions, gold).values()) / 100


METRICS: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": _accuracy,
    "matthews": _matthews,
    "pearson": _pearson,
    "exact_match": _exact_match,
    "rouge_l": _rouge_l,
    "denoising": _denoising,
    **{metric: partial(_solved, metric) for metric in READERS},
}


def check(metric: str) -> None:
    """Refuse a metric that cannot be computed."""
    if metric not in METRICS:
        raise InputError(
            f"This data is scored by {metric!r}, which this version cannot compute. "
            f"Choose data that is scored by one of: {', '.join(METRICS)}."
        )


def gold(rows: Dataset) -> list[Any]:
    """Return each row's label or prompt, or the list of answers that count as right."""
    if "answer" not in rows.column_names:
        return list(cells(rows, "label" if "label" in rows.column_names else "text"))
    if "group" in rows.column_names:
        pairs = zip(cells(rows, "references"), cells(rows, "group"), strict=True)
        return [Question(answer, group) for (answer,), group in pairs]
    if "references" in rows.column_names:
        return list(cells(rows, "references"))
    return [[answer] for answer in cells(rows, "answer")]


def score(metric: str, predictions: Sequence[Any], gold: Sequence[Any]) -> float:
    """Score predictions. A text is compared with the best of its references."""
    check(metric)
    if len(predictions) != len(gold):
        raise ValueError(f"{len(predictions)} predictions for {len(gold)} rows")
    return 100 * float(METRICS[metric](predictions, gold))


def each_score(metric: str, predictions: Sequence[Any], gold: Sequence[Any]) -> list[float]:
    """Score each row, so that the mean over a test set is its :func:`score`.

    A correlation or a logarithm is no mean over rows. There a row gets its jackknife pseudo-value,
    which shows how far the score moves when that row is left out.
    """
    pairs, count = list(zip(predictions, gold, strict=True)), len(gold)
    if metric not in ("matthews", "pearson", "denoising") or count == 1:
        return [score(metric, [given], [wanted]) for given, wanted in pairs]
    places = {pair: at for at, pair in enumerate(pairs)}  # equal rows move it equally
    without = {
        pair: score(metric, np.delete(predictions, at).tolist(), np.delete(gold, at).tolist())
        for pair, at in places.items()
    }
    rest = np.array([without[pair] for pair in pairs])
    values: list[float] = (
        score(metric, predictions, gold) + (count - 1) * (rest.mean() - rest)
    ).tolist()
    return values


def floor(metric: str, gold: Sequence[Any], train: Sequence[Any] | None = None) -> float:
    """Score the best constant answer: for Rouge-L, the best of the ten commonest references.

    It is the best on ``train``, the training rows' answers, or else on the scored rows themselves.
    """
    if metric == "denoising":
        return 0.0  # a guess of no noise errs by all of it
    if metric in READERS:
        return fmean(
            each["floor"] for each in by_set(metric, [""] * len(gold), gold, train).values()
        )
    seen = train or gold
    if metric == "exact_match":
        answers = Counter(text for row in seen for text in set(map(_plain, row)))
    elif metric == "rouge_l":
        answers = Counter(text for row in seen for text in row)
    else:
        answers = Counter(seen)
    tried = dict(answers.most_common(_CANDIDATES if metric == "rouge_l" else 1))
    best = max(tried, key=lambda answer: score(metric, [answer] * len(seen), seen))
    return score(metric, [best] * len(gold), gold)
