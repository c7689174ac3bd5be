"""What a measurement was made with."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from adapterbook import __version__
from adapterbook.runs.places import CHECKOUT

LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets", "numpy", "scikit-learn")


def provenance(device: str) -> dict[str, Any]:
    """Return this process's ``libraries``, ``commit`` and ``hardware``."""
    libraries = {"adapterbook": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    return {"libraries": libraries, "commit": _commit(), "hardware": _hardware(device)}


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
        found["kernels"] = torch.backends.cpu.get_cpu_capability()
        if device == "cuda":
            found["gpu"] = torch.cuda.get_device_name()
    return found
