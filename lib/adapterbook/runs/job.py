"""Training one run into the store, in whichever process that happens."""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from pydantic import PositiveInt

from adapterbook.errors import InputError
from adapterbook.runs.files import write_whole
from adapterbook.runs.record import Record
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.store import Note, Store

#: Starts a worker. ``-P`` keeps a user's files from shadowing libraries.
WORKER = (sys.executable, "-P", "-m", "adapterbook.runs")


class Job(Frozen):
    """One run to be trained. It travels as JSON, and reports through files in the store."""

    spec: Spec
    store: Store
    processes: PositiveInt = 1
    #: If set, the run counts as done only once it has been trained under this token.
    fresh: str | None = None
    #: Whether a study needs the run's weights, so that its record alone is not enough.
    weights: bool = False

    def done(self) -> bool:
        """Say whether the run is on record."""
        if self.fresh and self._read("fresh") != f"{self.fresh} done":
            return False
        if self.weights and not self.store.adapter(self.spec).is_dir():
            record = self.store.get(self.spec)
            return record is not None and record.outcome.status == "diverged"
        return self.store.locate(self.spec.key) is not None

    def fraction(self) -> float:
        """Return the share of its steps that the run has taken."""
        with suppress(ValueError):
            return min(float(self._read("steps")), 1.0)
        return 0.0

    def failure(self) -> tuple[str, bool]:
        """Return why the run left no record, and whether bad input was the cause."""
        if text := self._read("error"):
            error = json.loads(text)
            return error["message"], error["input"]
        return "Its process ended without a result; it may have run out of memory.", False

    def reset(self) -> None:
        """Forget what an earlier attempt reported."""
        self.store.note(self.spec, "error").unlink(missing_ok=True)
        self.store.note(self.spec, "steps").unlink(missing_ok=True)

    def run(self, on_step: Callable[[], None] | None = None) -> None:
        """Train the run, unless another process has done so. A failure is noted, not raised."""
        try:
            with self.store.claim(self.spec):
                if self.done():
                    return
                marker = self.store.note(self.spec, "fresh")
                if self.fresh and self._read("fresh") != f"{self.fresh} started":
                    shutil.rmtree(self.store.workdir(self.spec), ignore_errors=True)
                    write_whole(marker, f"{self.fresh} started")
                if self.processes == 1 or self.spec.study:
                    self.train(on_step)
                elif self._launch_ranks() != 0:
                    return
                if self.fresh:
                    write_whole(marker, f"{self.fresh} done")
        except Exception as error:
            self.note_failure(error)

    def train(self, on_step: Callable[[], None] | None = None) -> None:
        """Train in this process, which may be one rank of several. Rank 0 writes the record."""
        if self.spec.study:
            from adapterbook.runs.studies import measure

            runs = self.spec.runs
            records = [record for run in runs if (record := self.store.get(run))]
            outcome = measure(self.spec, records, [self.store.workdir(run) for run in runs])
            self.store.put(Record.of(self.spec, outcome))
            return
        from adapterbook.runs.training import train

        first_rank = os.environ.get("RANK", "0") == "0"
        steps, reported = self.store.note(self.spec, "steps"), 0.0

        def progress(step: int, total: int) -> None:
            nonlocal reported
            if first_rank and (step == total or time.monotonic() > reported + 0.3):
                reported = time.monotonic()
                draft = steps.with_suffix(".draft")
                draft.write_text(str(step / max(total, 1)))
                draft.replace(steps)
                if on_step:
                    on_step()

        workdir = self.store.workdir(self.spec)
        workdir.mkdir(parents=True, exist_ok=True)
        outcome = train(self.spec, workdir, progress)
        if first_rank:
            self.store.put(Record.of(self.spec, outcome))

    def note_failure(self, error: Exception) -> None:
        """Leave the error for whoever asked for the run, and its traceback in the run's log."""
        with self.store.note(self.spec, "log").open("a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)
        bad_input = isinstance(error, InputError)
        message = str(error) if bad_input else f"{type(error).__name__}: {error}"
        text = json.dumps({"message": message, "input": bad_input})
        write_whole(self.store.note(self.spec, "error"), text)

    def _launch_ranks(self) -> int:
        torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={self.processes}", "--no-python"]
        rank = [*WORKER, "rank", str(os.getpid()), self.model_dump_json()]
        with self.store.note(self.spec, "log").open("a") as log:
            return subprocess.call(
                [*torchrun, *rank], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _read(self, kind: Note) -> str:
        try:
            return self.store.note(self.spec, kind).read_text()
        except FileNotFoundError:
            return ""
