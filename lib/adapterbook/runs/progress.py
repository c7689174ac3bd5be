"""One line of progress, which leaves nothing in a stored notebook."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from adapterbook.data.sources import members
from adapterbook.runs.job import Job
from adapterbook.runs.spec import Spec


def in_kernel() -> bool:
    """Say whether this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def duration(seconds: float) -> str:
    """Put a time in the unit that suits it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def total_steps(spec: Spec) -> int:
    """Count a run's optimiser steps, over all the tasks that it learns."""
    if spec.study:
        return 0
    tasks = max(spec.data.tasks, len(members(spec.data.name)))
    return spec.training.steps * min(spec.data.first_tasks or tasks, tasks)


class Progress:
    """Shows runs done and time left, under the running cell or on the terminal."""

    def __init__(self, title: str, jobs: Sequence[Job], terminal: bool) -> None:
        self.title, self.jobs = title, jobs
        self.started = self.shown = time.monotonic()
        #: The time and share done when steps were first seen, so that start-up is not extrapolated.
        self.moving: tuple[float, float] | None = None
        self.stream = sys.__stderr__ if in_kernel() and sys.__stderr__ else sys.stderr
        self.handle: Any = None
        if in_kernel() and not terminal:
            from IPython.display import display

            self.handle = display({}, raw=True, display_id=True)
        self._show(f"{title}: starting {len(jobs)} run(s)")

    def tick(self, ended: Sequence[Job]) -> None:
        """Update the line. A log file gains one every ten seconds."""
        now = time.monotonic()
        due = now >= self.shown + (0.4 if self.handle or self.stream.isatty() else 10)
        if self.moving and not due:
            return
        over = {id(job) for job in ended}
        sizes = [total_steps(job.spec) + 1 for job in self.jobs]
        shares = [1.0 if id(job) in over else job.fraction() for job in self.jobs]
        done = sum(size * share for size, share in zip(sizes, shares, strict=True)) / sum(sizes)
        line = f"{self.title}: {len(over)}/{len(self.jobs)} runs, {done:.0%}"
        if done and self.moving is None:
            self.moving = (now, done)
        elif self.moving and done > self.moving[1]:
            rate = (done - self.moving[1]) / (now - self.moving[0])
            line += f", about {duration((1 - done) / rate)} left"
        if due:
            self.shown = now
            self._show(line)

    def close(self) -> None:
        """Clear the line from a notebook; on a terminal, leave the time taken."""
        if self.handle:
            self.handle.update({}, raw=True)
            return
        done = sum(job.done() for job in self.jobs)
        spent = duration(time.monotonic() - self.started)
        self._show(f"{self.title}: {done}/{len(self.jobs)} runs trained in {spent}", last=True)

    def _show(self, line: str, last: bool = False) -> None:
        if self.handle:
            self.handle.update({"text/plain": line}, raw=True)
        elif self.stream.isatty():
            print(f"\r\x1b[K{line}", end="\n" if last else "", file=self.stream, flush=True)
        else:
            print(line, file=self.stream, flush=True)
