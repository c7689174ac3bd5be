"""What this machine offers and how this process was started, found without importing torch."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

from adapterbook.errors import InputError

#: Memory to allow each CPU worker, when choosing how many to start.
WORKER_BYTES = 3 * 2**30
#: The instruction sets that decide speed and rounding, each with Linux's flags for it.
_INSTRUCTIONS = {
    "avx2": {"avx2"},
    "avx512": {"avx512f"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "amx": {"amx_tile"},
}


@cache
def instructions(cpuinfo: Path = Path("/proc/cpuinfo")) -> tuple[str, ...] | None:
    """Name the processor's instruction sets, or return ``None`` if the system does not say."""
    try:
        flags = set(cpuinfo.read_text().split())
    except OSError:
        return None
    return tuple(name for name, any_of in _INSTRUCTIONS.items() if flags & any_of)


@cache
def _ask_torch() -> list[list[int]]:
    """Return the generation and the bytes of each GPU that torch can use."""
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
        return []
    each = "map(c.get_device_properties, range(c.device_count()))"
    found = f"[[gpu.major, gpu.total_memory] for gpu in {each}]"
    ask = [sys.executable, "-P", "-c", f"from torch import cuda as c; print('GPUs:', {found})"]
    answer = subprocess.run(ask, capture_output=True, text=True, check=False).stdout
    return json.loads(answer.partition("GPUs:")[2].partition("\n")[0] or "[]")


def gpus() -> tuple[str, ...]:
    """Name the GPUs that torch can use, as ``CUDA_VISIBLE_DEVICES`` would."""
    count, visible = len(_ask_torch()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(visible.split(",")[:count] if visible else map(str, range(count)))


def has_bf16(device: str) -> bool:
    """Say whether this machine's devices of one kind have instructions for bf16 products."""
    if device == "cuda":
        return bool(_ask_torch()) and all(major >= 8 for major, _ in _ask_torch())
    return device == "cpu" and "bf16" in (instructions() or ())


def memory(device: str) -> int | None:
    """Return the bytes of this machine's smallest GPU, if it has one, or of its main memory."""
    if device == "cuda":
        return min((size for _, size in _ask_torch()), default=None)
    return psutil.virtual_memory().total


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


#: Set by torchrun, by DeepSpeed's launcher, and by ``accelerate launch`` even for one process.
_MARKS = (
    *("TORCHELASTIC_RUN_ID", "FORK_LAUNCHED", "ACCELERATE_CONFIG_DS_FIELDS"),
    *("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_USE_FULLGRAPH"),
)
_SWITCHES = tuple(
    f"ACCELERATE_USE_{name}"
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG", "SAGEMAKER")
)
#: From this value up, Accelerate takes a process for one rank of several.
_COUNTS = {
    "LOCAL_RANK": 0,
    **dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"), 2),
}


def refuse_launcher() -> None:
    """Raise if a launcher started this process.

    Each rank would start workers of its own, which would wait for peers that never come. And a
    launcher's precision or compiler would change runs whose records do not say so.
    """
    for name, value in os.environ.items():
        counted = name in _COUNTS and value.isdecimal() and int(value) >= _COUNTS[name]
        if counted or name in _MARKS or (name in _SWITCHES and value.lower() in ("true", "1")):
            raise InputError(
                "adapterbook starts its own workers, and cannot train under accelerate launch, "
                f"torchrun or mpirun ({name} is set to {value!r}). Start it directly, with that "
                "variable unset. --workers trains several runs at a time, and `adapterbook run "
                "--processes N` shares each run among N devices."
            )
