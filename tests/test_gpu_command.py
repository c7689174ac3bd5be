"""``python -m benchmarks.gpu``, rehearsed on the CPU where only what it needs can be imported."""

import os
import re
import subprocess
import sys
import time
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM, LlamaConfig

from adapterbook.notebooks import costs
from benchmarks import gpu, llama
from toy_book import CHECKOUT


def with_requirements(*names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, *wanted.extras)) not in found:
            found[key] = metadata.distribution(wanted.name)
            waiting += [
                need
                for need in map(Requirement, found[key].requires or [])
                if not need.marker
                or any(need.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras))
            ]
    return found.values()


@pytest.fixture
def bare_python(tmp_path):
    """Run a Python that finds four packages and what they require. ``-S`` blocks all the others."""
    (site := tmp_path / "site").mkdir()
    for package in with_requirements("torch", "transformers", "peft", "pytest"):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    (site / "pydantic").unlink(missing_ok=True)  # only some releases of Typer bring it
    environment = {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}

    def run(*words):
        command = [sys.executable, "-S", *map(str, words)]
        return subprocess.run(
            command, cwd=CHECKOUT, env=environment, capture_output=True, text=True
        )

    return run


def test_the_rehearsal_needs_four_packages_and_writes_a_benchmark(
    bare_python, tmp_path, monkeypatch
):
    for name in ("pydantic", "datasets", "submitit", "sklearn", "xdist", "adapterbook"):
        assert f"No module named '{name}'" in bare_python("-c", f"import {name}").stderr
    done = bare_python("-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    log = (tmp_path / "rehearsal.log").read_text()
    for method in gpu.METHODS:
        for precision in ("fp32", "bf16"):
            assert f"passed: test_training_matches_the_cpu[{precision}-llama-{method}]" in log
    assert all("extra" in test for test in re.findall(r"skipped: (\w+)", log))
    monkeypatch.setattr(costs, "folders", lambda: (tmp_path, tmp_path))
    steps = costs.Benchmark.read("llama_rehearsal")["step"]
    assert all(steps.ratio(name, arm.rival) > 0 for name, arm in llama.ARMS.items())


def test_a_part_that_raises_dies_or_hangs_costs_only_itself(tmp_path):
    worker = gpu.Worker(tmp_path / "log", 60)
    worker.grace = 0
    try:
        first = worker.do("first", os.getpid, limit=30)
        assert worker.do("second", os.getpid, limit=30) == first
        assert worker.do("raises", int, "x", limit=30) is None
        assert worker.do("dies", os._exit, 1, limit=30) is None
        assert worker.do("hangs", time.sleep, 600, limit=0.1) is None
        assert worker.do("after", os.getpid, limit=30) not in (first, None)
        worker.deadline = time.monotonic()
        assert worker.do("late", os.getpid, limit=30) is None
    finally:
        worker.stop()
    assert worker.failed == ["raises", "dies", "hangs", "late"]
    assert "invalid literal" in (tmp_path / "log").read_text()


def test_the_benchmark_is_written_as_it_goes_and_outlasts_an_arm_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "folders", lambda: (tmp_path, tmp_path))
    first, failing, *rest = llama.ARMS
    stored = []

    class Scripted(gpu.Worker):
        def do(self, name, function, *arguments, limit):
            if function is gpu.measure and arguments[0] != failing:
                return {"step": [1.0], "peak": [2]}
            if function is gpu.measure:
                stored.extend(costs.Benchmark.read("llama_rehearsal")["peak"].samples)
            return function(*arguments) if function is gpu.prepare else None

    gpu.run(Scripted(tmp_path / "log", 60), "cpu", tmp_path)
    assert stored == [first]
    assert list(costs.Benchmark.read("llama_rehearsal")["peak"].samples) == [first, *rest]


def test_the_model_has_the_size_of_llama_1b():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**llama.ONE_BILLION.config))
    assert round(model.num_parameters() / 1e9, 2) == 1.24
