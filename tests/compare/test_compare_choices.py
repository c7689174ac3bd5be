"""Plans and recommendations, with no training."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from adapterbook.compare import arms, flow
from adapterbook.compare.advice import advise, lead_span
from adapterbook.compare.result import Comparison, Trials
from adapterbook.runs import Data, Method, Outcome, Record, Spec, Training
from adapterbook.runs.budget import Machine, Shape, Workload
from adapterbook.runs.estimate import Speed
from adapterbook.runs.record import Marks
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


def workload(kind, tokens, rows, tasks=1):
    lengths = {} if kind == "image_classification" else {"text": np.full(9, tokens)}
    if kind == "generation":
        lengths["answer"] = np.full(9, tokens)
    classes = 10 if kind.endswith("classification") else 0
    work = Workload(kind, [(rows, rows // 5, rows // 5)] * tasks, lengths, classes, Shape())
    speeds = dict.fromkeys(arms.choose(None, kind, tasks > 1), Speed(1, 1e-3, 4e-4))
    return work, Machine(speeds, 1)


@pytest.mark.parametrize("kind", arms.MODELS)
@pytest.mark.parametrize("tokens", [5, 40, 5000])
@pytest.mark.parametrize("rows", [50, 1400, 700_000])
def test_a_plan_fits_its_budget_and_what_it_calls_enough_is(kind, tokens, rows):
    work, machine = workload(kind, tokens, rows)
    chosen = work.fit(machine, 60 * flow.MINUTES)
    assert work.seconds(chosen, machine) <= 60 * flow.MINUTES
    if rows < 10_000 and not work.is_enough(chosen):
        assert work.is_enough(work.fit(machine, 60 * work.enough(machine, flow.MINUTES)))


@pytest.mark.parametrize("tasks", [1, 3])
def test_a_budget_goes_to_rows_then_to_steps_then_to_repeats(tasks):
    work, machine = workload("text_classification", 15, 8000 // tasks, tasks)
    efforts = [work.fit(machine, 60 * minutes) for minutes in (2, 7 + tasks, 60, 500)]
    assert efforts[0].rows < efforts[1].rows == 8000 // tasks
    assert efforts[1].steps < work.steps(efforts[1]) <= efforts[2].steps
    assert [(each.seeds, each.trials) for each in efforts[:2]] == [(1, 1)] * 2
    assert min(efforts[3].seeds, efforts[3].trials) >= 3


@pytest.mark.parametrize(("gained", "method"), [(12, "frozen"), (40, "lora")])
def test_one_seed_is_judged_by_its_rows(gained, method):
    floor = np.repeat([0.0, 100.0], [60, 140])
    ours = np.concatenate([np.full(gained, 100.0), floor[gained:-10], np.zeros(10)])
    final = {}
    for name, marks in {"frozen": floor, "lora": ours}.items():
        (run,) = runs(name, [marks.mean()])
        final[name] = [run.but(outcome=run.outcome.but(marks=Marks.of("", [marks.tolist()])))]
    expected = stats.ttest_rel(ours, floor).confidence_interval()
    assert lead_span(final, "lora", "frozen")[1] == pytest.approx(tuple(expected), abs=0.1)
    assert advise(final).method == method


def test_the_book_holds_the_demonstration_so_that_nothing_is_trained_or_timed(tmp_path):
    program = (
        "import sys; from adapterbook.compare import compare\n"
        "sys.modules['adapterbook.runs.training'] = None\n"
        "assert compare(None, results_dir=sys.argv[1], workers=0).winner\n"
        "assert not {'peft', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=CHECKOUT, check=True)
    assert not (tmp_path / "results").exists()


def test_more_minutes_buy_seeds_before_large_images():
    work = Workload("image_classification", [(210, 45, 45)], {}, 10, Shape())
    methods = ("frozen", "lora", "coto", "lift", "adamss")
    machine = Machine(dict.fromkeys(methods, Speed(1, 1.5e-3, 7e-4)), 2)
    efforts = [work.fit(machine, 60 * minutes) for minutes in range(4, 200, 4)]
    assert {effort.pixels for effort in efforts} >= {112, 224}
    assert all(work.is_enough(effort) for effort in efforts if effort.pixels > 112)
