"""``verify`` passes sound records and fails false ones, on real runs of tiny models."""

import json
import os
import subprocess
import sys

import pytest

from adapterbook.book.verify import verify
from adapterbook.errors import InputError
from adapterbook.runs import machine
from adapterbook.runs.parameters import Session
from adapterbook.runs.record import Record
from adapterbook.runs.runner import Runner
from adapterbook.runs.spec import Study
from adapterbook.runs.store import Store
from training_specs import make

HERE = Session(workers=0)
STEADY = make("vit", steps=12, lr=0.003, split="test")
#: At this rate, training amplifies rounding into other scores.
CHAOTIC = make("vit", steps=40, lr=0.1, split="test", schedule="constant", data={"max_eval": 100})
#: In a tiny model, rounding alone decides how AdaMSS groups the rows.
REGROUPED = make("vit", "adamss", steps=6, split="test")
SEQUENCE = make("vit", "sd_lora", steps=6, lr=0.003, split="test", data={"tasks": 2})
OTHER_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
TRAIN = """
import sys
from pathlib import Path
from adapterbook.runs.job import Job
for text in sys.argv[1:]:
    Job.model_validate_json(text).run()
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    runner = Runner(Store(folder=tmp_path_factory.mktemp("runs")), HERE)
    return lambda spec: runner.run([spec])[0]


@pytest.fixture
def check(tmp_path):
    def call(record, tolerance=None):
        (store := Store(folder=tmp_path)).put(record)
        return verify(store, [record.spec.key], 1, tolerance, HERE)[0]

    return call


def foreign(record, **outcome):
    return record.but(hardware={"cpu": "another"}, outcome=record.outcome.but(**outcome))


def raised(record, points):
    return {**record.outcome.metrics, "test": record.score + points}


def test_records_made_with_other_kernels_pass(train, check, tmp_path):
    store, specs = Store(folder=tmp_path / "elsewhere"), (STEADY, CHAOTIC, REGROUPED)
    jobs = [
        json.dumps({"spec": s.model_dump(), "store": {"folder": str(store.folder)}}) for s in specs
    ]
    subprocess.run([sys.executable, "-c", TRAIN, *jobs], env=os.environ | OTHER_KERNELS, check=True)
    steady, chaotic, regrouped = map(store.get, specs)
    if chaotic.hardware == train(CHAOTIC).hardware:
        pytest.skip("this processor has no other kernels")
    assert (
        abs(chaotic.outcome.curves["loss"][-1] - train(CHAOTIC).outcome.curves["loss"][-1]) > 0.01
    )
    first, second = check(steady), check(chaotic)
    assert (first.differences, first.strict, len(first.retrained)) == ([], False, 1)
    assert second.differences == []
    assert len(second.retrained) > 1
    assert check(regrouped).differences == []


def test_a_nudge_of_roundings_size_passes_and_a_large_one_fails(train, check):
    for nudge, passes in ((1e-7, True), (1e-2, False)):
        record = foreign(train(CHAOTIC.but(nudge=nudge))).but(spec=CHAOTIC)
        assert record.outcome.curves != train(CHAOTIC).outcome.curves
        assert (not check(record).differences) == passes


def test_a_record_in_bf16_passes_against_fp32_arithmetic_but_not_with_another_seed(train, check):
    spec = STEADY.but(precision="bf16")
    assert check(foreign(train(STEADY)).but(spec=spec)).differences == []
    assert check(foreign(train(STEADY.but(seed=1))).but(spec=spec)).differences


def test_a_score_may_be_off_by_one_example_and_no_more(train, check):
    record = train(STEADY)
    example = 100 / record.outcome.data["rows"]["test"]
    assert check(foreign(record, metrics=raised(record, example))).differences == []
    false = foreign(record, metrics=raised(record, 2 * example))
    (difference,) = check(false).differences
    assert difference.startswith("test was")
    assert check(false, tolerance=2 * example).differences == []


def test_on_its_own_machine_a_record_must_repeat(train, check):
    record = train(STEADY)
    assert (check(record).strict, check(record).differences) == (True, [])
    false = record.but(outcome=record.outcome.but(metrics=raised(record, 0.1)))
    assert check(false).differences
    assert check(false, tolerance=1).differences == []


@pytest.mark.parametrize(("spec", "step"), [(STEADY, 12), (CHAOTIC, 4)])
def test_an_altered_loss_fails(train, check, spec, step):
    losses = list(train(spec).outcome.curves["loss"])
    losses[step - 1] *= 0.98
    (difference,) = check(foreign(train(spec), curves={"loss": losses})).differences
    assert f"the loss of step {step} " in difference


@pytest.mark.parametrize("spec", [STEADY, CHAOTIC], ids=["steady", "chaotic"])
def test_a_run_with_another_seed_or_rate_fails(train, check, spec):
    reseeded = check(foreign(train(spec.but(seed=1))).but(spec=spec))
    assert "the loss of step 1 " in reseeded.differences[0]
    assert len(reseeded.retrained) == 1
    faster = spec.but(training=spec.training.but(lr=spec.training.lr * 1.02))
    assert "the loss of step" in check(foreign(train(faster)).but(spec=spec)).differences[0]


def test_what_rounding_cannot_touch_must_be_equal(train, check):
    record = train(STEADY)
    outcome = record.outcome
    changes = {
        "floor_test": {"metrics": {**outcome.metrics, "floor_test": record.floor - 0.5}},
        "fingerprint": {"data": {**outcome.data, "fingerprint": "0"}},
        "number of steps": {"curves": {"loss": outcome.curves["loss"][:-1]}},
    }
    for name, change in changes.items():
        assert check(foreign(record, **change)).differences[0].startswith(f"{name} was")


def test_an_altered_score_of_one_task_fails(train, check):
    curves = train(SEQUENCE).outcome.curves
    first, (old, new) = curves["scores"]
    assert check(foreign(train(SEQUENCE))).differences == []
    false = foreign(train(SEQUENCE), curves={**curves, "scores": [first, [old + 10, new]]})
    assert check(false).differences[0].startswith("scores 1 0 was")


def test_a_divergence_must_repeat(train, check):
    wild = train(make("vit", steps=9, lr=1e30, optimizer="sgd"))
    assert not wild.finished
    assert check(foreign(wild)).differences == []
    false = foreign(train(STEADY), status="diverged", metrics={})
    assert check(false).differences == ["status was diverged, now finished"]


def test_a_study_is_checked_with_all_its_runs_nudged(train, check):
    study = Study(name="merging", options={"merges": {"a": {}}}, others=(STEADY.but(seed=1),))
    record = train(STEADY.but(study=study))
    assert check(record).differences == []
    false = check(foreign(record, probes={**record.outcome.probes, "invented": 1}))
    assert false.differences == ["invented was 1, now None"]
    assert [len({run.nudge for run in each.spec.runs}) for each in false.retrained] == [1] * 6


def test_a_record_is_named_by_key_or_file_and_one_that_cannot_be_retrained_says_why(
    train, tmp_path
):
    store, record = Store(folder=tmp_path), train(STEADY)
    store.put(record)
    path = store.locate(STEADY.key)
    assert verify(Store(folder=tmp_path / "empty"), [str(path)], 1, None, HERE)[0].path == path
    with pytest.raises(InputError, match="no record 0123"):
        verify(store, ["0123"], 1, None, HERE)
    store.put(later := record.but(spec=STEADY.but(method=STEADY.method.but(version=99))))
    with pytest.raises(InputError, match="version of the method lora"):
        verify(store, [later.spec.key], 1, None, HERE)


def test_a_record_names_its_instruction_sets(train, tmp_path):
    (tmp_path / "new").write_text("flags : sse avx2 avx512f avx512_bf16 amx_tile")
    (tmp_path / "old").write_text("flags : sse avx avx2")
    assert machine.instructions(tmp_path / "new") == ("avx2", "avx512", "bf16", "amx")
    assert machine.instructions(tmp_path / "old") == ("avx2",)
    assert machine.instructions(tmp_path / "absent") is None
    if sys.platform == "linux":
        hardware = Record.of(STEADY, train(STEADY).outcome).hardware
        assert hardware["instructions"] == list(machine.instructions())
