"""Carrying out jobs on this machine: in this process, or in workers."""

import atexit
import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from adapterbook.runs.job import WORKER, Job
from adapterbook.runs.machine import slots

#: Called every so often with the jobs that have ended, well or badly.
Tick = Callable[[Sequence[Job]], None]


def run_here(jobs: Sequence[Job], tick: Tick) -> None:
    """Train the jobs one after another in this process, where a debugger can follow them."""
    ended: list[Job] = []
    for job in jobs:
        job.run(on_step=lambda: tick(ended))
        ended.append(job)


class Worker:
    """A process that trains one job after another. It starts when first needed."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        """Return the process, starting another if the last one died."""
        if self.process is None or self.process.poll() is not None:
            self.close()
            self.process = subprocess.Popen(
                [*WORKER, "serve", str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                encoding="utf-8",
                env={**self.environment, "PYTHONUTF8": "1"},
                start_new_session=True,  # Ctrl-C goes to the owner, which stops its workers
            )
        return self.process

    def run(self, job: Job) -> None:
        """Hand over a job, and wait until it ends or the process dies."""
        process = self.start()
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):
            print(job.model_dump_json(), file=process.stdin, flush=True)
            if process.stdout.readline():
                return
        self.kill()

    def kill(self) -> None:
        """End the process, and any that it started."""
        if (process := self.process) and process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()
            process.wait()

    def close(self) -> None:
        """End the process and release its pipes."""
        self.kill()
        if self.process:
            with suppress(OSError), self.process:
                self.process = None


# Workers outlive a batch of jobs, because each takes seconds to import its libraries.
_workers: list[Worker] = []


@atexit.register
def stop_workers() -> None:
    """End all workers, and free the memory that they hold."""
    while _workers:
        _workers.pop().close()


def run_in_workers(jobs: Sequence[Job], workers: int | None, tick: Tick) -> None:
    """Spread jobs for one kind of device over local workers."""
    wanted = slots(jobs[0].spec.device, workers, jobs[0].processes)
    # A changed environment needs new workers. Importing scikit-learn sets KMP_ variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    inherited["PWD"] = os.getcwd()  # against which a model's folder is found
    environments = [{**inherited, **slot} for slot in wanted]
    if _workers and _workers[0].environment != environments[0]:
        stop_workers()
    _workers.extend(map(Worker, environments[len(_workers) :]))
    team = _workers[: min(len(environments), len(jobs))]

    waiting: SimpleQueue[Job] = SimpleQueue()
    for job in jobs:
        waiting.put(job)
    ended: list[Job] = []

    def feed(worker: Worker) -> None:
        with suppress(Empty):
            while True:
                job = waiting.get_nowait()
                worker.run(job)
                ended.append(job)

    with ThreadPoolExecutor(len(team)) as threads:
        feeders = [threads.submit(feed, worker) for worker in team]
        try:
            while wait(feeders, timeout=0.5).not_done:
                tick(ended)
        except BaseException:
            with suppress(Empty):
                while True:
                    waiting.get_nowait()
            while wait(feeders, timeout=0.05).not_done:
                for worker in team:
                    worker.kill()
            raise
    for feeder in feeders:
        feeder.result()
