"""Plans and recommendations, with no training."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from adapterbook.compare import arms, flow
from adapterbook.compare.advice import advise, lead_span
from adapterbook.compare.plan import LADDER, Machine, Workload
from adapterbook.compare.result import Comparison, Trials
from adapterbook.runs import Data, Method, Outcome, Record, Spec, Training
from toy_book import CHECKOUT


def runs(name, test, validation=None):
    def run(seed, scores):
        spec = Spec(
            model="m",
            data=Data(name="d"),
            method=Method(name=name),
            training=Training(steps=1, lr=1),
            seed=seed,
            split="test",
        )
        outcome = Outcome(
            status="finished",
            metric="accuracy",
            metrics={"test": scores[0], "validation": scores[1], "floor_test": 50},
            data={"rows": {"test": 200}},
            **dict.fromkeys(("train_seconds", "seconds", "peak_memory_bytes"), 1),
        )
        return Record(spec=spec, outcome=outcome)

    return [run(*each) for each in enumerate(zip(test, validation or test, strict=True))]


@pytest.mark.parametrize(
    ("frozen", "lora", "lift", "method", "words"),
    [
        ([60, 61, 60], [70, 71, 72], [80, 81.5, 82], "lift", "Use LIFT."),
        ([60, 61, 60], [80, 81, 82], [70, 71.5, 72], "lora", "Use LoRA."),
        ([60, 61, 60], [70, 71, 72], [73, 70, 74], "lora", "No detectable difference: use LoRA."),
        ([60, 61, 60], [70, 71, 72], [70.5, 71.5, 72.5], "lora", "No detectable"),  # one row
        ([60, 61], [70, 71], [73, 74], "lora", "No detectable"),  # two seeds that agree
        ([80, 81, 80], [70, 71, 72], [73, 70, 74], "frozen", "Nothing beats the frozen model"),
        ([70, 72, 70], [72, 71, 72], [71, 70, 72], "frozen", "Nothing detectably beats"),
        ([70, 70, 70], [60, 70, 65], [80, 73, 90], "lift", "weak"),
        ([50, 51, 50], [52, 51, 50], [53, 53, 53], None, "constant answer"),
    ],
)
def test_advice(frozen, lora, lift, method, words):
    given = {"frozen": frozen, "lora": lora, "lift": lift}
    found = advise({name: runs(name, scores) for name, scores in given.items()})
    assert found.method == method
    assert words in found.headline


def test_more_methods_need_more_evidence():
    final = {"lora": runs("lora", [70, 70, 70]), "lift": runs("lift", [73, 74, 75])}
    assert advise(final).method == "lift"
    others = {name: runs(name, [60, 60, 60]) for name in ("frozen", "coto", "adamss")}
    assert advise(final | others).method == "lora"
    expected = stats.ttest_1samp([3, 4, 5], 0).confidence_interval(1 - 0.05 / 4)
    assert lead_span(final | others, "lift", "lora")[1] == pytest.approx(tuple(expected))


def test_test_scores_choose_neither_the_winner_nor_the_saved_seed():
    final = {
        "lora": runs("lora", test=[99, 90, 95], validation=[70, 72, 71]),
        "lift": runs("lift", test=[70, 80, 60], validation=[72, 71, 73]),
    }
    result = Comparison("d", Path(), {}, None, Trials(final=final))
    vars(result)["advice"] = advise(final)
    kept = {place: (run.spec.method.name, run.spec.seed) for place, run in result.saved.items()}
    assert kept == {"adapter": ("lift", 2), "recommended": ("lora", 1)}


def workload(kind, tokens, rows=1400, tasks=1):
    lengths = {} if kind == "image_classification" else {"text": np.full(9, tokens)}
    if kind == "generation":
        lengths["answer"] = np.full(9, tokens)
    return Workload(
        kind, arms.choose(None, kind, tasks > 1), [(rows, 300, 300)] * tasks, lengths, True
    )


@pytest.mark.parametrize("kind", arms.MODELS)
@pytest.mark.parametrize("tokens", [5, 40, 5000])
@pytest.mark.parametrize("rows", [1400, 700_000])
def test_the_default_plan_is_bounded_whatever_the_length_and_number_of_rows(kind, tokens, rows):
    work = workload(kind, tokens, rows)
    chosen = work.fit(LADDER[1:], Machine.reference(kind), 60 * flow.MINUTES)
    assert chosen.seeds >= 3
    assert work.seconds(chosen, Machine.reference(kind)) < 13 * 60


@pytest.mark.parametrize("tasks", [1, 5])
def test_a_larger_budget_is_used_and_never_passed(tasks):
    work, speed = workload("text_classification", 30, 10**5, tasks), Machine.reference("regression")
    for minutes in (5, 10, 30, 100, 500):
        assert 0.5 < work.seconds(work.fit(LADDER, speed, 60 * minutes), speed) / 60 / minutes <= 1


def test_the_book_holds_the_demonstration_so_that_nothing_is_trained_or_timed(tmp_path):
    program = (
        "import sys; from adapterbook.compare import compare\n"
        "sys.modules['adapterbook.runs.training'] = None\n"
        "assert compare(None, results_dir=sys.argv[1], workers=0).winner\n"
        "assert not {'peft', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=CHECKOUT, check=True)
    assert not (tmp_path / "results").exists()
