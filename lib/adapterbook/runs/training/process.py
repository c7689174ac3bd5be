"""What a run needs from its process: silence, seeds, its peers and its peak memory."""

import ctypes
import gc
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Self

import datasets
import numpy as np
import psutil
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState

from adapterbook.errors import InputError
from adapterbook.runs.training import kept


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the libraries' bars, logs and warnings, and restore them afterwards."""
    logs = transformers.utils.logging
    level, verbosity = logging.root.manager.disable, logs.get_verbosity()
    bars = [bar for bar in (logs, datasets) if bar.is_progress_bar_enabled()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        for bar in bars:
            bar.disable_progress_bar()
        try:
            yield
        finally:
            for bar in bars:
                bar.enable_progress_bar()
            logging.disable(level)
            logs.set_verbosity(verbosity)


def reseed(*path: int | str) -> None:
    """Seed torch for one purpose, so that what was drawn before does not matter."""
    words = [part if isinstance(part, int) else int.from_bytes(part.encode()) for part in path]
    seed = int(np.random.SeedSequence(words).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def join(kind: str) -> torch.device:
    """Return this process's device, after meeting its peers if it was launched with any."""
    if not getattr(torch, kind).is_available():
        raise InputError(f"This machine has no {kind} device. Ask for device='cpu'.")
    # An earlier run in this process may have used another device.
    AcceleratorState._reset_state(reset_partial_state=True)
    # NCCL would wait for ten minutes, and the first rank may take longer to write a checkpoint.
    return torch.device(PartialState(cpu=kind == "cpu", timeout=timedelta(hours=2)).device)


def ranks() -> tuple[int, int]:
    """Return this process's rank, and how many share the run."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def agree(flag: bool, device: torch.device) -> bool:
    """Wait for every rank, and say whether any raised the flag."""
    if not dist.is_initialized():
        return flag
    total = torch.tensor(int(flag), device=device)
    dist.all_reduce(total)
    return bool(total)


class PeakMemory:
    """The peak since entry: of allocated memory on CUDA, and otherwise of resident memory.

    The system's own high-water mark would be that of the largest run in a reused worker, so
    resident memory is sampled. What the worker keeps for later runs does not count.
    """

    _settled = 0  # resident bytes after the last sweep

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._process, self._peak, self._done = psutil.Process(), 0, threading.Event()

    def _sweep(self) -> None:
        """Give back what earlier runs left. That is slow, so a few megabytes are overlooked."""
        resident = self._process.memory_info().rss
        if self.device.type == "cpu" and abs(resident - PeakMemory._settled) < 2**24:
            return
        gc.collect()
        if sys.platform == "linux":
            with suppress(AttributeError):  # glibc keeps freed pages unless it is asked
                ctypes.CDLL(None).malloc_trim(0)
        PeakMemory._settled = self._process.memory_info().rss

    def __enter__(self) -> Self:
        self._sweep()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(0.02):
            self.read()

    def read(self) -> int:
        """Return the peak so far, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        self._peak = max(self._peak, self._process.memory_info().rss - kept.held())
        return self._peak
