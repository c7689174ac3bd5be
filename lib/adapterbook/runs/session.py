"""How runs are carried out. Nothing here changes what a run computes."""

import os
from pathlib import Path
from typing import Self

from pydantic import JsonValue, NonNegativeInt, PositiveInt

from adapterbook.runs.spec import Frozen, Spec

VARIABLE = "_ADAPTERBOOK_SESSION"


class Session(Frozen):
    """The flags of ``adapterbook run``, which reach a notebook's kernel through its environment."""

    #: Runs at a time. ``None`` suits the machine, and 0 trains in this process.
    workers: NonNegativeInt | None = None
    #: Processes that share each run.
    processes: PositiveInt = 1
    #: Settings for ``sbatch``. With any, runs go to Slurm.
    slurm: dict[str, JsonValue] | None = None
    dry_run: bool = False
    #: Names this invocation, so that ``fresh`` retrains a run that chapters share only once.
    token: str | None = None
    #: A file that gains a :class:`Request` for each run that a notebook asks for.
    ledger: Path | None = None

    @classmethod
    def current(cls) -> Self:
        """Return the session of this process."""
        return cls.model_validate_json(os.environ.get(VARIABLE, "{}"))


class Request(Frozen):
    """A line of the ledger."""

    spec: Spec
    missing: bool
