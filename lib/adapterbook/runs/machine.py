"""What this machine offers, found without importing torch here."""

import os
import shutil
import subprocess
import sys
from functools import cache

import psutil

from adapterbook.errors import InputError

#: Memory to allow each CPU worker, when choosing how many to start.
WORKER_BYTES = 2 * 2**30


@cache
def gpus() -> tuple[str, ...]:
    """Name the GPUs that torch can use, as ``CUDA_VISIBLE_DEVICES`` would."""
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
        return ()
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(ask, capture_output=True, text=True, check=False).stdout.split()
    count = int(answer[-1]) if answer else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(visible.split(",")[:count] if visible else map(str, range(count)))


def thread_limits() -> dict[str, str]:
    """Give a worker one thread, unless the user has set ``OMP_NUM_THREADS``.

    A fixed count also keeps results from depending on how many runs share the machine.
    """
    threads = os.environ.get("OMP_NUM_THREADS") or "1"
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
    return dict.fromkeys(names, threads)


def slots(device: str, workers: int | None, processes: int) -> list[dict[str, str]]:
    """Return the environment of each worker: by default one a GPU, or one a core."""
    limits = thread_limits()
    if device == "cuda":
        groups = len(gpus()) // processes
        if not groups:
            raise InputError(
                f"Each run needs {processes} CUDA device(s), and torch finds {len(gpus())}. "
                "Set device to 'cpu', lower --processes, or send the runs to --slurm."
            )
        starts = [index % groups * processes for index in range(workers or groups)]
        names = [",".join(gpus()[start : start + processes]) for start in starts]
        return [{**limits, "CUDA_VISIBLE_DEVICES": name} for name in names]
    if workers is None and device == "cpu":
        from joblib import cpu_count  # unlike os.cpu_count, it honours a container's quota

        cores = cpu_count() // max(int(limits["OMP_NUM_THREADS"].split(",")[0]), 1)
        workers = min(cores, psutil.virtual_memory().available // WORKER_BYTES) // processes
    return [{**limits, "CUDA_VISIBLE_DEVICES": ""} for _ in range(workers or 1)]
