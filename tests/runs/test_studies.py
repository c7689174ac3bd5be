"""Studies measure trained weights, and are records like any other."""

import math
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch

from adapterbook.book.verify import differences
from adapterbook.errors import InputError
from adapterbook.runs import Record, Study
from adapterbook.runs.parameters import Session
from adapterbook.runs.record import Marks
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from training_specs import make, weights

OPTIONS = {"r": 2, "lora_alpha": 4, "target_modules": ["query", "key", "value"]}
FIRST, SECOND = (
    make("dinov2", "lora", OPTIONS, steps=12, head="fixed", snapshots=2, seed=seed)
    for seed in (0, 1)
)


def study(name, first, *others, **options):
    return first.but(study=Study(name=name, options=options, others=others))


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(Store(folder=tmp_path_factory.mktemp("runs")), Session(workers=0))


def found(runner, *arguments, **options):
    return runner.run([study(*arguments, **options)])[0].outcome.probes


def scores(runner, *specs):
    return [pytest.approx(record.score, abs=1e-3) for record in runner.run(specs)]


def test_the_ends_of_a_merge_are_the_runs(runner):
    ends = {"a": {"weights": [1, 0], "method": "fusion"}, "b": {"weights": [0, 1]}}
    merges = {**ends, "against": {"weights": [-3, 4], "head": "default"}}
    got = found(runner, "merging", FIRST, SECOND, merges=merges)
    assert [got["a"], got["b"]] == scores(runner, FIRST, SECOND)
    assert got["against"] < got["a"]


def test_marks_describe_the_adapter_that_was_made(runner):
    merges = {"against": {"weights": [-3, 4], "head": "default"}}
    merged = found(runner, "merging", FIRST, SECOND, merges=merges, marks=True)
    pruned = found(runner, "pruning", FIRST, keep=["all"], sparsity=[0.9], marks=True)
    for got in (merged, pruned):
        for label, marks in got["marks"].items():
            assert fmean(Marks.model_validate(marks).scores) == pytest.approx(got[label], abs=1e-3)
    assert merged["against"] < pruned["all"]


def test_a_soup_of_loras_is_their_ensemble(runner):
    pair = [make("dinov2", "lora", OPTIONS, steps=6, seed=seed) for seed in (0, 1)]
    got = found(runner, "soup", *pair)["score"]
    assert got == found(runner, "merging", *pair, merges={"e": {}})["e"]
    assert got not in scores(runner, *pair)
    with pytest.raises(InputError, match="adapters merge"):
        found(runner, "soup", *[make("dinov2", "pfd")] * 2)


@pytest.mark.parametrize("name", ["dora", "pissa", "lift", "adamss"])
def test_a_soup_of_one_run_twice_is_that_run(name, runner):
    spec = make("dinov2", name, {"r": 2})
    assert [found(runner, "soup", spec, spec)["score"]] == scores(runner, spec)


def test_pruning_agrees_with_the_probe_that_switches_blocks_off(runner):
    (probed,) = runner.run([FIRST.but(probes=["pruning"])])
    got = found(runner, "pruning", FIRST, keep=["all", "every_other"], sparsity=[0])
    assert got["all"] == got["0"] == pytest.approx(probed.score, abs=1e-3)
    assert got["every_other"] == pytest.approx(probed.outcome.probes["pruning"]["every_other"])


def test_shapley_values_share_out_the_gain_over_the_frozen_model(runner):
    got = found(runner, "shapley", FIRST)
    frozen = make("dinov2", "frozen", head="fixed")
    assert [got["full"], got["empty"]] == scores(runner, FIRST, frozen)
    assert sum(got["values"].values()) == pytest.approx(got["full"] - got["empty"], abs=1e-3)


def test_progress_ends_at_the_finished_adapters(runner):
    got = found(runner, "progress", FIRST, SECOND)
    assert got["steps"] == [6, 12]
    assert [got["alone"][-1]] == scores(runner, FIRST)
    fused = found(runner, "merging", FIRST, SECOND, merges={"f": {"method": "fusion"}})
    assert got["fused"][-1] == fused["f"]
    with pytest.raises(InputError, match="No snapshot lies at step 3"):
        found(runner, "shapley", FIRST, at=0.25)


def test_distances_match_the_saved_factors(runner):
    got = found(runner, "distances", FIRST, SECOND)
    a, b = (weights(runner.store.workdir(spec)) for spec in (FIRST, SECOND))
    names = [name for name in a if "lora_A" in name]
    updates = [[2 * w[name.replace("_A", "_B")] @ w[name] for w in (a, b)] for name in names]
    gaps = [(x - y).norm() for x, y in updates]
    cosines = [torch.cosine_similarity(x.flatten(), y.flatten(), dim=0) for x, y in updates]
    apart = math.sqrt(sum((a[name] - b[name]).square().sum() for name in a if "lora_" in name))
    assert got["distance"][0][1] == pytest.approx(np.mean(gaps), rel=1e-4)
    assert got["cosine"][0][1] == pytest.approx(np.mean(cosines), rel=1e-3)
    assert got["factors"][0][1] == pytest.approx(apart, rel=1e-4)


def test_a_run_that_barely_moves_lies_at_its_start(runner):
    still = [spec.but(training=spec.training.but(lr=1e-7)) for spec in (FIRST, SECOND)]
    got = found(runner, "distances", *still)
    assert got["seeds"] == [0, 1]
    assert max(got["factors"][0][2], got["factors"][1][3]) < 1e-3 < got["factors"][0][3]


def test_alignment_narrows_every_gap(runner):
    modules = found(runner, "alignment", FIRST, SECOND)["modules"]
    assert len(modules) == 6
    assert all(0 < each["gap_after"] < each["gap_before"] for each in modules.values())


def test_each_task_keeps_its_head_in_a_merge(runner):
    data = {"name": "generated/texts", "classes": 2}
    tasks = [make("deberta-v2", data={**data, "order_seed": seed}, steps=30) for seed in (0, 1)]
    got, marks = found(runner, "multi_task", *tasks, marks=True).values()
    merged = [task[merge] for task in got for merge in ("fusion", "ensemble", "lego")]
    assert fmean(Marks(**marks).scores) == pytest.approx(fmean(merged), abs=0.05)
    assert [task["own"] for task in got] == scores(runner, *tasks)
    assert all(task["ensemble"] > task["floor"] + 20 for task in got)


def test_a_study_on_record_needs_no_weights_and_a_new_one_retrains_them(tmp_path):
    runner = Runner(Store(folder=tmp_path), Session(workers=0))
    spec = study("pruning", FIRST, keep=["query"])
    (before,) = runner.run([spec])
    shutil.rmtree(tmp_path / "weights")
    assert runner.run([spec]) == [before] == [Record.read(runner.store.locate(spec.key))]
    assert not (tmp_path / "weights").exists()
    (after,) = runner.run([study("pruning", FIRST, keep=["query", "key"])])
    assert after.outcome.probes["query"] == before.outcome.probes["query"]
    assert differences(before, before, 0) == []
    assert differences(before, after, 100) == [f"key was None, now {after.outcome.probes['key']}"]


def test_a_study_of_a_diverged_run_has_diverged(runner):
    wild = make("vit", "lora", steps=9, lr=1e30, optimizer="sgd")
    (record,) = runner.run([study("merging", wild, wild.but(seed=1), merges={"a": {}})])
    assert (record.outcome.status, record.outcome.probes) == ("diverged", {})


def test_a_check_of_a_study_allows_each_result_a_point_of_its_own_size(runner):
    (record,) = runner.run([study("pruning", FIRST, keep=["query"])])

    def having(score, auc, count, other):
        probes = {"score": score, "auc": auc, "bytes": {"adapter": count, "other": other}}
        return record.but(outcome=record.outcome.but(probes=probes))

    before = having(55, 0.5, 400_000, 10**9)
    assert differences(before, having(55.9, 0.509, 409_000, 0), 1) == []
    changed = differences(before, having(56.1, 0.52, 420_000, 10**9), 1)
    assert [line.partition(" was")[0] for line in changed] == ["auc", "bytes adapter", "score"]


def test_slips_in_a_study_are_found_before_anything_is_trained(tmp_path):
    runner = Runner(Store(folder=tmp_path), Session(workers=0))
    with pytest.raises(InputError, match=r"missing a required.*merges"):
        found(runner, "merging", FIRST, SECOND)
    with pytest.raises(InputError, match=r"pruning.*group of 2"):
        found(runner, "pruning", FIRST, SECOND)
    with pytest.raises(InputError, match="same model"):
        found(runner, "soup", FIRST, SECOND.but(model="tiny/vit"))
    assert not any(tmp_path.iterdir())


def test_slips_are_named(runner):
    with pytest.raises(ValueError, match="merging"):
        Study(name="mergeing")
    with pytest.raises(InputError, match="sparsity"):
        found(runner, "pruning", FIRST, sparcity=[0.5])
    with pytest.raises(InputError, match=r"alignment.*group of 1"):
        found(runner, "alignment", FIRST)
