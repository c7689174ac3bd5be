"""Training one run into the store, in whichever process that happens."""

import errno
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from adapterbook.errors import InputError
from adapterbook.runs import cells, studies
from adapterbook.runs.files import file_hash, write_whole, writing
from adapterbook.runs.places import book_root
from adapterbook.runs.record import Outcome, Record
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen, Spec
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Note, Store

#: Starts a worker. ``-P`` keeps a user's files from shadowing libraries.
WORKER = (sys.executable, "-P", "-c", "from adapterbook.runs.workers import main; main()")
#: Why a run failed: bad input, a disk that takes no more, or anything else.
Cause = Literal["input", "disk", "other"]
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class Job(Frozen):
    """One run to be trained. It travels as JSON, and reports through files in the store."""

    spec: Spec
    store: Store
    #: The book in use, beside whose notebooks a worker finds their Python files.
    book: Path = Field(default_factory=book_root)
    processes: PositiveInt = 1
    #: If set, the run counts as done only once it has been trained under this token.
    fresh: str | None = None
    #: Whether the run's weights are needed, so that its record alone is not enough.
    weights: bool = False
    #: The hash of a record's file that is out of date, and so does not count.
    stale: str | None = None
    #: The code of its study, and of the methods that a notebook has registered, by name.
    study: cells.Code | None = None
    methods: dict[str, cells.Code] = Field(default_factory=dict)

    def done(self) -> bool:
        """Say whether the run is on record."""
        if self.fresh and self._read("fresh") != f"{self.fresh} done":
            return False
        if not (path := self.store.locate(self.spec.key)) or self._is_stale():
            return False
        if self.weights and not self.store.has_weights(self.spec):
            return not Record.read(path).finished
        return True

    def fraction(self) -> float:
        """Return the share of its steps that the run has taken."""
        with suppress(ValueError):
            return min(float(self._read("steps")), 1.0)
        return 0.0

    def failure(self) -> tuple[str, Cause]:
        """Return why the run left no record.

        Raises:
            OSError: The run could not say why, because its folder cannot be written to.
        """
        with suppress(ValueError, KeyError):
            error = json.loads(self._read("error"))
            return error["message"], error["cause"]
        self._note("Its process ended without a result; it may have run out of memory.", "other")
        return self.failure()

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
                    self.store.clear(self.spec, keep=bool(self.stale))
                    write_whole(marker, f"{self.fresh} started")
                elif self.store.adapter(self.spec).exists() and not self._under_way():
                    self.store.clear(self.spec, keep=True)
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
        for name, code in self.methods.items():
            if name not in METHODS or METHODS[name].code != code:
                code.run()
        if self.study:
            cells.known[self.study.hash] = self.study
            inputs = Checker(self.store).study_inputs(self.spec)
            outcome = studies.measure(self.spec, self.store)
            self._record(outcome.but(data={**outcome.data, "inputs": inputs}))
            return
        from adapterbook.runs.training import train

        first_rank = os.environ.get("RANK", "0") == "0"
        steps, reported = self.store.note(self.spec, "steps"), 0.0

        def progress(step: int, total: int) -> None:
            nonlocal reported
            if first_rank and (step == total or time.monotonic() > reported + 0.3):
                reported = time.monotonic()
                draft = steps.with_suffix(".draft")
                with writing(steps):
                    draft.write_text(str(step / max(total, 1)))
                draft.replace(steps)
                if on_step:
                    on_step()

        workdir = self.store.workdir(self.spec)
        workdir.mkdir(parents=True, exist_ok=True)
        probes = cells.edited_probes(self.spec.probes)
        outcome = train(self.spec, workdir, progress)
        if probes:
            outcome = outcome.but(data={**outcome.data, "probes": probes})
        if first_rank:
            self.store.seal(self.spec)
            self._record(outcome)

    def note_failure(self, error: Exception) -> None:
        """Leave the error for whoever asked for the run, and its traceback in the run's log."""
        with (
            suppress(OSError),
            self.store.note(self.spec, "log").open("a", encoding="utf-8") as log,
        ):
            traceback.print_exception(error, file=log)
        if isinstance(error, InputError):
            self._note(str(error), "input")
        elif isinstance(error, OSError) and error.errno in _UNWRITABLE:
            self._note(str(error), "disk")
        else:
            self._note(f"{type(error).__name__}: {error}", "other")

    def _note(self, message: str, cause: Cause) -> None:
        text = json.dumps({"message": message, "cause": cause})
        write_whole(self.store.note(self.spec, "error"), text)

    def _is_stale(self) -> bool:
        path = self.store.locate(self.spec.key)
        return bool(self.stale and path and file_hash(path) == self.stale)

    def _under_way(self) -> bool:
        """Say whether an interrupted attempt has left checkpoints."""
        return (self.store.workdir(self.spec) / "checkpoints").exists()

    def _record(self, outcome: Outcome) -> None:
        """Store the outcome. A run that was trained again just for its weights keeps its record."""
        new, old = Record.of(self.spec, outcome), None
        with suppress(InputError):  # ``fresh`` replaces a damaged record
            old = self.store.but(book=None).get(self.spec)
        if not old or self.stale or old.result != new.result:
            self.store.retire(self.spec)
        elif not self.fresh:
            return
        self.store.put(new)

    def _launch_ranks(self) -> int:
        torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={self.processes}", "--no-python"]
        rank = [*WORKER, str(os.getpid()), self.model_dump_json()]
        with self.store.note(self.spec, "log").open("a") as log:
            return subprocess.call(
                [*torchrun, *rank], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _read(self, kind: Note) -> str:
        try:
            return self.store.note(self.spec, kind).read_text(errors="replace")
        except FileNotFoundError:
            return ""
