"""Carrying out jobs as a Slurm array, through submitit."""

import inspect
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from adapterbook.errors import InputError, unknown
from adapterbook.runs.job import WORKER, Job
from adapterbook.runs.machine import thread_limits
from adapterbook.runs.workers import Tick

SETTINGS = {*inspect.signature(_make_sbatch_string).parameters, "cluster"} - {
    # One run is one task; --processes starts its ranks.
    *("command", "folder", "map_count", "nodes", "ntasks_per_node")
}
QUEUE_POLL_SECONDS = 15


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
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**{**defaults, "array_parallelism": workers or 256, **options})

    limits = [f"{name}={value}" for name, value in thread_limits().items()]
    commands = [["env", *limits, *WORKER, job.model_dump_json()] for job in jobs]
    try:
        submitted = executor.map_array(subprocess.call, commands)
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
