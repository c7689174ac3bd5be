"""A run's record: its spec, its outcome, and what it ran on."""

import base64
import hashlib
import json
import math
import os
import platform
import struct
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue

from adapterbook import __version__
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import layout, validated
from adapterbook.runs.machine import instructions
from adapterbook.runs.places import CHECKOUT
from adapterbook.runs.spec import PLACES, Frozen, Spec


class Marks(Frozen):
    """Each example's score, in an order that depends on neither the seed nor the method."""

    #: A hash of the examples.
    rows: str
    #: How many examples each part has. The run's score is the mean of the parts' means.
    parts: tuple[int, ...]
    #: The scores as little-endian float16, compressed by zlib, in base 64.
    packed: str

    @classmethod
    def of(cls, rows: str, parts: Sequence[Sequence[float]]) -> Self:
        """Pack the scores of each part."""
        scores = [score for part in parts for score in part]
        packed = base64.b64encode(zlib.compress(struct.pack(f"<{len(scores)}e", *scores), 9))
        return cls(rows=rows, parts=tuple(map(len, parts)), packed=packed.decode())

    @property
    def scores(self) -> tuple[float, ...]:
        """The scores of all parts, end to end."""
        try:
            raw = zlib.decompress(base64.b64decode(self.packed))
            return struct.unpack(f"<{sum(self.parts)}e", raw)
        except (ValueError, zlib.error, struct.error):
            raise InputError("A record's marks are damaged. Restore it, or delete it.") from None


class Outcome(Frozen):
    """The measurements of one run."""

    #: Only the first two are ever stored. A run that ended in an error has ``failed``, and one that
    #: a dry run found missing is ``untrained``.
    status: Literal["finished", "diverged", "failed", "untrained"]
    #: The name of the score, such as ``accuracy``. Scores run to 100, and higher is better.
    metric: str
    #: ``validation`` and, in a final run, ``test``: the score, over all tasks in a sequence.
    #: Beside them stand ``floor_validation`` and ``floor_test``, for a constant answer.
    #: Word problems add ``answer_loss``, and protocol 2 adds ``validation_loss`` to a run on
    #: validation data. A diverged run has none.
    metrics: dict[str, float] = Field(default_factory=dict)
    #: The rows that chose the floors' constant answer. Protocol 2 takes the training rows.
    floor_from: Literal["scored rows", "training rows"] = "scored rows"
    #: Under protocol 2, and on a user's data, the score of each example of the spec's split.
    marks: Marks | None = Field(default=None, exclude_if=lambda value: value is None)
    #: ``loss`` for each step (``None`` where not finite) and, in a sequence, ``scores``:
    #: row ``t`` holds the score on each task so far, after training task ``t``.
    curves: dict[str, JsonValue] = Field(default_factory=dict)
    #: What the spec's probes or study found. Word problems add ``sets``: each one's marks.
    probes: dict[str, JsonValue] = Field(default_factory=dict)
    #: ``trainable`` (values, head apart), ``head`` (values), ``stored_bytes`` (the saved file).
    #: A class-incremental baseline adds ``statistics``: the values that it keeps about old data.
    sizes: dict[str, int] = Field(default_factory=dict)
    #: The data's ``fingerprint``, ``split_hash``, ``task_order``, ``rows`` and ``truncated``.
    #: A model in a folder adds ``model_settings``, and a study its ``inputs``: both are hashes.
    data: dict[str, JsonValue] = Field(default_factory=dict)
    model_revision: str | None = None
    optimizer: str | None = None
    #: The model's attention: ``sdpa`` or ``eager``, as Transformers has them, or else ``own``.
    attention: str | None = Field(default=None, exclude_if=lambda value: value is None)
    train_seconds: float
    seconds: float
    peak_memory_bytes: int


def rounded(value: Any) -> Any:
    """Keep six digits, which keeps records small. JSON has no place for what is not finite."""
    if hasattr(value, "tolist"):  # a tensor, or NumPy's numbers and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): rounded(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    if not isinstance(value, float):
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else None


LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets", "numpy", "scikit-learn")


def provenance(device: str) -> dict[str, Any]:
    """Return this process's ``libraries``, ``commit`` and ``hardware``."""
    return {"libraries": _libraries(), "commit": _commit(), "hardware": _hardware(device)}


@cache
def _libraries() -> dict[str, str]:
    libraries = {"adapterbook": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    return libraries


@cache  # a process goes on running the code that it loaded
def _commit() -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(CHECKOUT), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (CHECKOUT / ".git").exists() and (CHECKOUT / "lib" / "adapterbook").is_dir():
            changed = git("status", "--porcelain", "--", "lib", "notebooks/*.py")
            return git("rev-parse", "HEAD") + ("+changes" if changed else "")
        origin = metadata.distribution("adapterbook").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return None


def _hardware(device: str) -> dict[str, JsonValue]:
    found: dict[str, JsonValue] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": platform.processor() or None,
        "processes": int(os.environ.get("WORLD_SIZE", 1)),
    }
    if (offered := instructions()) is not None:
        found["instructions"] = list(offered)
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        found["cpu"] = next(line.split(":")[1].strip() for line in lines if "model name" in line)
    if torch := sys.modules.get("torch"):
        found["threads"] = torch.get_num_threads()
        found["kernels"] = torch.backends.cpu.get_cpu_capability()
        found["rounding"] = _rounding(torch)
        if device == "cuda":
            found["gpu"] = torch.cuda.get_device_name()
    return found


def _rounding(torch: Any) -> str:
    """Hash a fixed calculation, which tells apart kernels that no name does, such as MKL's."""
    x = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    return hashlib.sha256((x @ x.T / 1024).softmax(1).numpy().tobytes()).hexdigest()[:8]


class Record(Frozen):
    """One finished or diverged run."""

    format: int = FORMAT
    spec: Spec
    outcome: Outcome
    libraries: dict[str, str] = Field(default_factory=dict)
    #: The library's commit, ending in ``+changes`` if its source had been edited since.
    commit: str | None = None
    hardware: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def finished(self) -> bool:
        """Whether the run has results."""
        return self.outcome.status == "finished"

    @property
    def score(self) -> float:
        """The score on the spec's split, or NaN if the run diverged."""
        return self.outcome.metrics.get(self.spec.split, math.nan)

    @property
    def floor(self) -> float:
        """The score of a constant answer on the spec's split: see ``Outcome.floor_from``."""
        return self.outcome.metrics.get(f"floor_{self.spec.split}", math.nan)

    @property
    def result(self) -> list[object]:
        """What two trainings of one spec must share to count as the same run."""
        found = self.outcome
        return [found.status, found.metrics, found.data.get("fingerprint"), found.model_revision]

    @classmethod
    def of(cls, spec: Spec, outcome: Outcome) -> Self:
        """Describe a run that this process has just trained."""
        return cls(spec=spec, outcome=outcome, **provenance(spec.device))

    def text(self) -> str:
        """Return the record as stored: every field of the spec but the data's folder."""
        fields = self.model_dump(mode="json", exclude={"spec": PLACES})
        return layout(fields) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a record whole, or raise an error that names the file."""
        remedy = "Restore it from version control, or delete it and the run will be trained again."
        try:
            fields = json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"The record {path} is truncated or damaged. {remedy}") from None
        if isinstance(fields, dict):
            check_format(fields.get("format"), f"The record {path}")
        try:
            record = validated(cls, fields, f"The record {path} is damaged")
        except InputError as error:
            raise InputError(f"{error} {remedy}") from None
        if record.spec.key != path.stem:
            raise InputError(f"The record {path} holds another run's spec. {remedy}")
        return record
