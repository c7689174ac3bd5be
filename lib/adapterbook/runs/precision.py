"""Chooses the precision of runs that leave it open. Importing this loads no torch.

Arms are compared seed by seed, so seeds may differ in precision, but the arms of one seed may not.
A seed that has runs on record therefore keeps their precision, on any machine. A new seed takes the
fastest that its device has.
"""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from adapterbook.runs.machine import has_bf16
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store


class Precisions:
    """Settles specs by the records of a store. It reads them once, so make one for each batch.

    Args:
        store: Holds the records. Without one, every seed is new.
        on_slurm: Whether the runs go to other machines, whose GPUs are taken to have bf16.
    """

    def __init__(self, store: Store | None = None, on_slurm: bool = False) -> None:
        self.store, self.on_slurm = store, on_slurm

    def settle(self, spec: Spec) -> Spec:
        """Return the spec with ``fp32`` or ``bf16`` in place of ``auto``."""
        if spec.study:
            others = tuple(map(self.settle, spec.study.others))
            spec = spec.but(study=spec.study.but(others=others))
        if spec.precision != "auto":
            return spec
        seed = _seed(spec.model_dump(mode="json"))
        for counts in self._recorded:
            if lead := counts[seed, "bf16"] - counts[seed, "fp32"]:
                return spec.but(precision="bf16" if lead > 0 else "fp32")
        fast = (self.on_slurm and spec.device == "cuda") or has_bf16(spec.device)
        return spec.but(precision="bf16" if fast else "fp32")

    @cached_property
    def _recorded(self) -> list[Counter[object]]:
        """Count each seed's runs by precision: first the book's, and then the user's own."""
        folders: dict[Path, Counter[object]] = {}
        for path in reversed(self.store.paths() if self.store else []):
            folders.setdefault(path.parent, Counter())[_read(path)] += 1
        return list(folders.values())


def _seed(spec: Mapping[str, Any]) -> tuple[object, ...]:
    """Return what all runs share that could be paired with this one."""
    data = spec["data"]["name"], spec["data"].get("image_size")
    return spec.get("protocol", 1), spec["model"], data, spec["device"], spec["seed"]


@cache  # a record's name is a hash of these fields, so they cannot change
def _read(path: Path) -> object:
    with suppress(OSError, ValueError, KeyError, TypeError):  # whoever asks for it is told
        spec = json.loads(path.read_bytes())["spec"]
        return _seed(spec), spec["precision"]
    return None
