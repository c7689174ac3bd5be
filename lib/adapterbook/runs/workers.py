"""Carrying out jobs on this machine: in this process, or in a pool of workers."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import psutil

from adapterbook.runs.inputs import stamp
from adapterbook.runs.job import Job
from adapterbook.runs.machine import slots

#: Called every so often with the jobs that have ended, well or badly.
Tick = Callable[[Sequence[Job]], None]


def run_here(jobs: Sequence[Job], tick: Tick) -> None:
    """Train the jobs one after another in this process, where a debugger can follow them."""
    ended: list[Job] = []
    for job in jobs:
        job.run(on_step=lambda: tick(ended))
        ended.append(job)


# Each worker is a pool of one, so that it has its own GPU, and its death costs only its own job.
# Workers outlive a batch of jobs, because each takes seconds to import its libraries.
_pools: dict[int, Any] = {}
_setting: list[object] = []


@atexit.register
def stop_workers() -> None:
    """End all workers, and free the memory that they hold."""
    while _pools:
        _pools.popitem()[1].shutdown(kill_workers=True)


def run_in_workers(jobs: Sequence[Job], workers: int | None, tick: Tick) -> None:
    """Spread jobs for one kind of device over local workers."""
    from joblib.externals.loky import BrokenProcessPool

    environments = slots(jobs[0].spec.device, workers, jobs[0].processes)
    # A changed environment needs new workers. Importing scikit-learn sets KMP_ variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    beside = stamp(sorted(jobs[0].book.glob("notebooks/**/*.py")))  # and so does edited code
    if _setting != (setting := [inherited, environments[0], os.getcwd(), jobs[0].book, beside]):
        stop_workers()
        _setting[:] = setting

    waiting, ended = list(reversed(jobs)), list[Job]()
    idle = list(reversed(range(len(environments))))
    running: dict[Future[None], tuple[int, Job]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                slot, job = idle.pop(), waiting.pop()
                running[_submit(slot, environments[slot], job)] = slot, job
            for future in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                slot, job = running.pop(future)
                with suppress(BrokenProcessPool, OSError):  # the job then has no record
                    future.result()
                idle.append(slot)
                ended.append(job)
            tick(ended)
    except BaseException:
        stop_workers()
        raise


def _submit(slot: int, environment: dict[str, str], job: Job) -> Future[None]:
    """Hand a job to a worker, starting one if there is none or the last one has died."""
    # Unlike the standard library's pool, loky's does not run the user's script again in a worker.
    from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
    from joblib.externals.loky.backend import resource_tracker

    with suppress(KeyError, BrokenProcessPool):
        return _pools[slot].submit(_work, job.model_dump_json())
    # If a kernel is shut down before its workers, loky's tracker cleans up. It need not say so.
    with patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
    own_folders = ["", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))]
    _pools[slot] = ProcessPoolExecutor(
        max_workers=1,
        env={**environment, "PYTHONUTF8": "1", "PYTHONSAFEPATH": "1"},
        initializer=_start,
        initargs=(os.getpid(), own_folders),
    )
    return _pools[slot].submit(_work, job.model_dump_json())


def _start(owner: int, own_folders: Sequence[str]) -> None:
    from joblib.externals.loky import process_executor

    if os.name == "posix":
        os.setsid()  # Ctrl-C goes to the owner, which stops its workers
    _follow(owner)
    sys.path.sort(key=lambda folder: folder in own_folders)  # a user's file shadows no library
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # a larger model is no leak


def _work(text: str) -> None:
    job = Job.model_validate_json(text)
    _enter(job)
    _load_libraries()
    job.run()
    gc.collect()


def main() -> None:
    """Train the job that is the last argument: for Slurm or, after an owner's id, as one rank."""
    *owner, text = sys.argv[1:]
    job = Job.model_validate_json(text)
    _enter(job)
    if not owner:
        job.run()
        return
    _follow(int(owner[0]))
    try:
        job.train()
    except Exception as error:
        job.note_failure(error)
        sys.exit(1)


def _follow(owner: int) -> None:
    """Exit as soon as the owner has gone, however it went. The run's checkpoint stays."""

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(owner)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _enter(job: Job) -> None:
    """Use the job's book, and send all output, that of compiled libraries included, to its log."""
    os.environ["ADAPTERBOOK_ROOT"] = str(job.book)
    sys.stdout.flush()
    sys.stderr.flush()
    with job.store.note(job.spec, "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


@cache
def _load_libraries() -> None:
    """Import the training path, and put its objects out of the garbage collector's sight.

    Each run ends with a full collection, which would otherwise outlast a tiny run.
    """
    gc.disable()
    with suppress(Exception):  # the job meets the same error, and reports it
        import_module("adapterbook.runs.training")
    gc.freeze()
    gc.enable()
