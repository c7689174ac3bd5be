"""Run the GPU tests, then each method's step at a 1B Llama's shapes, in under ten minutes.

It runs from a checkout, with no network, and needs only torch, transformers, peft and pytest.
Each result is written as soon as it is known, and a failure costs only its own part.
"""

import argparse
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
METHODS = ("coto", "lift", "adamss", "sd_lora", "pfd")
#: Seconds for the whole command, and for any one part of it.
TOTAL_SECONDS, PART_SECONDS = 570, 150


class Worker:
    """A process that does one part after another.

    It is replaced after a failure, since an error in a CUDA kernel spoils every later call.
    """

    grace = 5.0

    def __init__(self, log: Path, seconds: float) -> None:
        self.log, self.deadline = log, time.monotonic() + seconds
        self.failed: list[str] = []
        self._pool: ProcessPoolExecutor | None = None

    def do(self, name: str, function: Callable[..., Any], *arguments: Any, limit: float) -> Any:
        """Return what the function returns, or note why it failed and return ``None``."""
        start = time.monotonic()
        if start >= self.deadline:
            return self._fail(name, "no time was left")
        limit = min(limit, self.deadline - start)
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        try:
            result = self._pool.submit(function, *arguments).result(limit)
        except TimeoutError:
            return self._fail(name, f"it was stopped after {limit:.0f} seconds")
        except Exception as error:
            return self._fail(name, "".join(traceback.format_exception(error.__cause__ or error)))
        note(self.log, f"done: {name}, in {time.monotonic() - start:.0f} seconds")
        return result

    def stop(self) -> None:
        """End the process. It is killed unless it leaves within a few seconds."""
        if self._pool:
            self._pool.shutdown(wait=False)
            for child in multiprocessing.active_children():
                if child.pid == self._pid:
                    child.join(self.grace)
                    child.kill()
            self._pool = None

    def _fail(self, name: str, reason: str) -> None:
        self.failed.append(name)
        note(self.log, f"FAILED: {name}: {reason}")
        self.stop()


def note(log: Path, text: str) -> None:
    """Print a line, and add it to the log."""
    print(text, flush=True)
    with log.open("a", encoding="utf-8") as file:
        print(text, file=file)


class _Outcomes:
    """A pytest plugin that logs each test as it ends, with the errors that it measured."""

    def __init__(self, log: Path) -> None:
        self.log = log

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            errors = "".join(f", {name} {value:.2g}" for name, value in report.user_properties)
            why = report.longrepr[-1] if report.skipped else report.longreprtext
            test = report.nodeid.rpartition("::")[2]
            note(self.log, f"  {report.outcome}: {test}{errors} {why}".rstrip())

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            note(self.log, report.longreprtext)


def run_tests(keywords: str, device: str, log: Path) -> None:
    """Run the GPU tests that match ``keywords``, and raise unless pytest succeeds."""
    import pytest

    words = [str(CHECKOUT / "tests" / "methods" / "test_gpu.py"), "-k", keywords]
    words += ["-p", "no:cacheprovider", "-p", "no:terminal", "--capture=sys"]
    words += ["--rehearse"] if device == "cpu" else []
    if code := pytest.main(words, plugins=[_Outcomes(log)]):
        raise RuntimeError(f"pytest ended with {code!r}.")


def prepare(device: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a benchmark that has no samples yet, and each arm's rival.

    Its fields are those of ``notebooks/costs.py``, which cannot be imported without pydantic.
    """
    import torch

    from adapterbook import __version__
    from adapterbook.formats import FORMAT
    from benchmarks import llama

    hardware = {"system": f"{platform.system()} {platform.machine()}"}
    if device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"torch {torch.__version__} finds no CUDA device. Add --rehearse to use the CPU."
            )
        hardware |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    libraries = {"adapterbook": __version__, "python": platform.python_version()}
    libraries |= {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
    setting = _shape(device).setting
    benchmark = {
        "format": FORMAT,
        "name": "llama_1b" if device == "cuda" else "llama_rehearsal",
        "measurements": [
            {"name": name, "setting": setting, "unit": unit, "samples": {}}
            for name, unit in llama.UNITS.items()
        ],
        "libraries": libraries,
        "commit": _commit(),
        "hardware": hardware,
    }
    return benchmark, {name: arm.rival for name, arm in llama.ARMS.items()}


def measure(arm: str, device: str) -> dict[str, list[float]]:
    """Measure one arm. Only the worker imports torch."""
    from benchmarks import llama

    return llama.measure(arm, _shape(device), device)


def _shape(device: str) -> Any:
    from benchmarks import llama

    return llama.ONE_BILLION if device == "cuda" else llama.TINY


def _commit() -> str | None:
    describe = ["git", "describe", "--always", "--exclude=*", "--abbrev=40", "--dirty=+changes"]
    if (CHECKOUT / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(describe, cwd=CHECKOUT, text=True).strip()
    return None


def run(worker: Worker, device: str, folder: Path) -> None:
    """Do every part, the most needed first."""
    if not (prepared := worker.do("start", prepare, device, limit=TOTAL_SECONDS)):
        return
    benchmark, rivals = prepared
    note(worker.log, f"{benchmark['hardware']}\n{benchmark['libraries']}")
    for method in METHODS:
        keywords = f"{method} and not extra"
        worker.do(f"tests of {method}", run_tests, keywords, device, worker.log, limit=PART_SECONDS)
    for arm, rival in rivals.items():
        found = worker.do(f"steps of {arm}", measure, arm, device, limit=PART_SECONDS) or {}
        for measurement in benchmark["measurements"]:
            name, samples = measurement["name"], measurement["samples"]
            if name in found:
                samples[arm] = found[name]
                line = f"  {name}: {median(found[name]):.4g} {measurement['unit']}"
                if arm != rival and rival in samples:
                    line += f", {median(found[name]) / median(samples[rival]):.2f} of LoRA's"
                note(worker.log, line)
        if found:
            draft = folder / "benchmark.draft"
            draft.write_text(json.dumps(benchmark, indent=1) + "\n", encoding="utf-8")
            draft.replace(folder / f"{benchmark['name']}.json")
    name = "tests that need further packages"
    worker.do(name, run_tests, "extra", device, worker.log, limit=TOTAL_SECONDS)


def main() -> None:
    """Run the command. It exits with 1 if any part has failed."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and a tiny model")
    parser.add_argument(
        "--out",
        type=Path,
        default=CHECKOUT / "_runs" / "benchmarks",
        metavar="DIR",
        help="the folder for gpu.log and llama_1b.json; by default _runs/benchmarks",
    )
    arguments = parser.parse_args()
    log = arguments.out.resolve() / ("rehearsal.log" if arguments.rehearse else "gpu.log")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        note(log, time.strftime("Started at %Y-%m-%d %H:%M:%S."))
    except OSError as error:
        parser.error(f"Cannot write {log}: {error.strerror}. Name another folder with --out.")
    sys.path.insert(0, str(CHECKOUT / "lib"))
    os.environ.update(HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    worker = Worker(log, TOTAL_SECONDS)
    try:
        run(worker, "cpu" if arguments.rehearse else "cuda", log.parent)
    finally:
        worker.stop()
    note(log, f"Failed: {'; '.join(worker.failed)}." if worker.failed else "Nothing failed.")
    print(f"The results are in {log.parent}.")
    sys.exit(1 if worker.failed else 0)


if __name__ == "__main__":
    main()
