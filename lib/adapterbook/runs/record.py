"""A run's record: its spec, its outcome, and what it ran on."""

import json
import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue

from adapterbook import __version__
from adapterbook.errors import InputError
from adapterbook.runs.files import check_format, validated
from adapterbook.runs.outcome import Outcome
from adapterbook.runs.places import CHECKOUT
from adapterbook.runs.spec import Frozen, Spec

FORMAT = 1
LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets", "numpy", "scikit-learn")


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
    def score(self) -> float:
        """The score on the spec's split, or NaN if the run diverged."""
        return self.outcome.metrics.get(self.spec.split, math.nan)

    @property
    def floor(self) -> float:
        """The score of the best constant answer on the spec's split."""
        return self.outcome.metrics.get(f"floor_{self.spec.split}", math.nan)

    @classmethod
    def of(cls, spec: Spec, outcome: Outcome) -> Self:
        """Describe a run that this process has just trained."""
        libraries = {"adapterbook": __version__, "python": platform.python_version()}
        for name in LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                libraries[name] = metadata.version(name)
        return cls(
            spec=spec,
            outcome=outcome,
            libraries=libraries,
            commit=_commit(),
            hardware=_hardware(spec.device),
        )

    def text(self) -> str:
        """Return the record as stored: every field of the spec but the data's folder."""
        fields = self.model_dump(mode="json", exclude={"spec": {"data": {"folder"}}})
        return _layout(fields) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a record whole, or raise an error that names the file."""
        remedy = "Restore it from version control, or delete it and the run will be trained again."
        try:
            fields = json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"The record {path} is truncated or damaged. {remedy}") from None
        if isinstance(fields, dict):
            check_format(fields.get("format"), FORMAT, f"The record {path}")
        try:
            record = validated(cls, fields, f"The record {path} is damaged")
        except InputError as error:
            raise InputError(f"{error} {remedy}") from None
        if record.spec.key != path.stem:
            raise InputError(f"The record {path} holds another run's spec. {remedy}")
        return record


def _layout(value: JsonValue, indent: str = "") -> str:
    """JSON with a line for each field, and a list of numbers on one line."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _commit() -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(CHECKOUT), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (CHECKOUT / ".git").exists() and (CHECKOUT / "lib" / "adapterbook").is_dir():
            changed = git("status", "--porcelain", "--", "lib")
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
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        found["cpu"] = next(line.split(":")[1].strip() for line in lines if "model name" in line)
    if torch := sys.modules.get("torch"):
        found["threads"] = torch.get_num_threads()
        if device == "cuda":
            found["gpu"] = torch.cuda.get_device_name()
    return found
