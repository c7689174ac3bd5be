"""Carrying out jobs as a Slurm array, through submitit."""

import inspect
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import DelayedSubmission
from submitit.slurm.slurm import _make_sbatch_string

from adapterbook.errors import InputError, unknown
from adapterbook.runs.estimate import Needs
from adapterbook.runs.job import WORKER, Job
from adapterbook.runs.machine import thread_limits
from adapterbook.runs.workers import Tick

SETTINGS = {*inspect.signature(_make_sbatch_string).parameters, "cluster"} - {
    # One run is one task; --processes starts its ranks.
    *("command", "folder", "map_count", "nodes", "ntasks_per_node")
}
QUEUE_POLL_SECONDS = 15
#: The main memory to ask for each process of a run whose needs are not known.
_UNKNOWN = 32 * 2**30
_REQUEUES = 1000  # no limit, since a job that gets nowhere ends itself


class Task:
    """What a Slurm job does. Shortly before its time is up, submitit calls :meth:`checkpoint`."""

    def __init__(self, minutes: int) -> None:
        self.minutes = minutes

    def __call__(self, text: str) -> int:
        """Train the job that this is the JSON of."""
        self.start, self.resumed = time.monotonic(), _checkpoints(text)
        # Submitit would outlive a pre-emption, and report its worker's death as the job's end.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        limits = [f"{name}={value}" for name, value in thread_limits().items()]
        return subprocess.call(["env", *limits, *WORKER, text])

    def checkpoint(self, text: str) -> DelayedSubmission | None:
        """Go back into the queue, unless the next turn would only repeat this one."""
        had_time = time.monotonic() - self.start > 30 * self.minutes  # half of it, in seconds
        if had_time and _checkpoints(text) == self.resumed:
            message = (
                f"Slurm's {self.minutes} minutes passed with no new checkpoint, and scoring and "
                "studies take none. Raise --slurm time=MINUTES."
            )
            Job.model_validate_json(text).note_failure(InputError(message))
            return None
        return DelayedSubmission(Task(self.minutes), text)


def _checkpoints(text: str) -> list[str]:
    job = Job.model_validate_json(text)
    return sorted(path.name for path in job.store.workdir(job.spec).glob("checkpoints/[0-9]*"))


def _memory(jobs: Sequence[Job]) -> str:
    """Return the main memory to ask for. A gated or missing model is refused before any waiting."""
    from adapterbook.runs.training import needs_of  # which loads torch

    most, processes = 0, jobs[0].processes
    for needs in needs_of([job.spec for job in jobs], processes):
        if isinstance(needs, InputError):
            raise needs
        most = max(most, needs.host if isinstance(needs, Needs) else processes * _UNKNOWN)
    return f"{math.ceil(most / 2**30)}G"


def check(settings: Mapping[str, Any]) -> None:
    """Refuse settings that cannot work, before any notebook starts."""
    for name in settings:
        if name not in SETTINGS:
            raise unknown("Slurm setting", name, SETTINGS)
    cluster = settings.get("cluster", "slurm")
    if cluster not in ("slurm", "local"):
        raise unknown("cluster", cluster, ("slurm", "local"))
    if not isinstance(minutes := settings.get("time", 1), int) or minutes < 1:
        raise InputError(f"The Slurm setting time is a whole number of minutes, not {minutes!r}.")
    if not isinstance(settings.get("additional_parameters", {}), dict):
        raise InputError("The Slurm setting additional_parameters is a mapping, like {nice: 5}.")
    if cluster == "slurm" and not shutil.which("sbatch"):
        raise InputError("sbatch was not found. Run on a Slurm login node, or leave out --slurm.")


def run_on_slurm(
    jobs: Sequence[Job], settings: Mapping[str, Any], workers: int | None, tick: Tick
) -> None:
    """Submit the jobs and wait for them. The store must lie on a file system that nodes share.

    Each job is a command with JSON as its argument, and its result is its record. An interrupt
    cancels the jobs; if this process is killed outright they go on, and still write their records.
    """
    check(settings)
    first, options = jobs[0], {"time": 240, **settings}
    folder = first.store.folder / "slurm"
    gpus = {"gpus_per_node": first.processes} if first.spec.device == "cuda" else {}
    local = options.pop("cluster", "slurm") == "local"
    executor: submitit.Executor
    if local:
        executor = submitit.LocalExecutor(folder)
        executor.update_parameters(timeout_min=options["time"], **gpus)
    else:
        if {"gres", "gpus_per_task"} & set(options):
            gpus = {}
        defaults = {"job_name": "adapterbook", "cpus_per_task": first.processes, **gpus}
        flags, memory = {"requeue": True, **options.pop("additional_parameters", {})}, _memory(jobs)
        if not any(name.startswith("mem") for name in (*options, *flags)):  # Slurm takes only one
            defaults["mem"] = memory
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_REQUEUES)
        defaults |= {"array_parallelism": workers or 256, "additional_parameters": flags}
        executor.update_parameters(**defaults | options)

    try:
        texts = [job.model_dump_json() for job in jobs]
        submitted = executor.map_array(Task(options["time"]), texts)
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"Slurm refused the jobs: {error}\nCheck the --slurm settings.") from None

    try:
        asked = time.monotonic()
        while True:
            ended = [
                job
                for job, handle in zip(jobs, submitted, strict=True)
                if (handle.done() if local else handle.paths.result_pickle.exists())
            ]
            tick(ended)
            if len(ended) == len(jobs):
                return
            if not local and time.monotonic() > asked + QUEUE_POLL_SECONDS:
                asked = time.monotonic()
                if not _queued(submitted[0].job_id.split("_")[0]):
                    return
            time.sleep(0.5)
    except BaseException:
        for handle in submitted:
            handle.cancel(check=False)
        raise


def _queued(array: str) -> bool:
    """Ask the queue, which also knows of cancelled jobs on clusters that keep no accounts."""
    command = ["squeue", "--noheader", "--format=%F", f"--user={os.getuid()}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.returncode != 0 or array in answer.stdout.split()
