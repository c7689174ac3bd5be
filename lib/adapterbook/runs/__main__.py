"""A worker process. Executors start it; it is not a command for users.

* ``serve OWNER`` trains each job that arrives on standard input, and answers with a line.
* ``rank OWNER JOB`` is one of the processes that share a run.
* ``job JOB`` trains one job, for Slurm.
"""

import gc
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from importlib import import_module

import psutil

from adapterbook.runs.job import Job


def _follow(owner: int) -> None:
    """Exit as soon as the owner has gone, however it went. The run's checkpoint stays."""

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(owner)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _log_to(job: Job) -> None:
    """Send all output, that of compiled libraries included, to the run's log."""
    sys.stdout.flush()
    sys.stderr.flush()
    with job.store.note(job.spec, "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


@cache
def _load_libraries() -> None:
    """Import the training path, and put its objects out of the garbage collector's sight.

    Each task starts with a full collection, which would otherwise outlast a tiny run.
    """
    gc.disable()
    with suppress(Exception):  # the job meets the same error, and reports it
        import_module("adapterbook.runs.training")
    gc.freeze()
    gc.enable()


def main(mode: str, *arguments: str) -> None:
    """Act in one of the three modes."""
    if mode == "serve":
        _follow(int(arguments[0]))
        with os.fdopen(os.dup(1), "w") as answers:
            for line in sys.stdin:
                job = Job.model_validate_json(line)
                _log_to(job)
                _load_libraries()
                job.run()
                print("done", file=answers, flush=True)
                gc.collect()
        return
    job = Job.model_validate_json(arguments[-1])
    _log_to(job)
    if mode == "job":
        job.run()
        return
    _follow(int(arguments[0]))
    try:
        job.train()
    except Exception as error:
        job.note_failure(error)
        sys.exit(1)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError:  # not even its log can be written, which the owner will find for itself
        os._exit(1)
