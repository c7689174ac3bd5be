"""Stored benchmark measurements, from which the cost chapter is drawn."""

import json
from pathlib import Path
from statistics import median
from typing import Self

from pydantic import JsonValue

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import layout, validated, write_whole
from adapterbook.runs.places import book_root, own_folder
from adapterbook.runs.record import provenance
from adapterbook.runs.spec import Frozen


class Measurement(Frozen):
    """Every sample of some arms that were measured side by side."""

    name: str
    setting: str
    unit: str = "seconds"
    samples: dict[str, list[float]]

    def median(self, arm: str) -> float:
        """Return an arm's median."""
        if arm not in self.samples:
            raise unknown("arm", arm, self.samples)
        return median(self.samples[arm])

    def ratio(self, arm: str, rival: str) -> float:
        """Return the ratio of two arms' medians."""
        return self.median(arm) / self.median(rival)


class Benchmark(Frozen):
    """One run of one benchmark."""

    format: int = FORMAT
    name: str
    measurements: list[Measurement]
    libraries: dict[str, str]
    commit: str | None
    hardware: dict[str, JsonValue]

    @classmethod
    def of(cls, name: str, measurements: list[Measurement], device: str = "cpu") -> Self:
        """Describe what this process has just measured."""
        return cls(name=name, measurements=measurements, **provenance(device))

    @classmethod
    def read(cls, name: str) -> Self:
        """Read the user's own run of a benchmark, or else the book's."""
        stored = {path.stem: path for folder in folders()[::-1] for path in folder.glob("*.json")}
        if name not in stored:
            raise unknown("stored benchmark", name, stored)
        try:
            fields = json.loads(stored[name].read_bytes())
        except ValueError:
            raise InputError(f"{stored[name]} is damaged. Run that benchmark again.") from None
        if isinstance(fields, dict):
            check_format(fields.get("format"), stored[name])
        return validated(cls, fields, stored[name])

    def write(self, folder: Path) -> None:
        """Store it under its name."""
        write_whole(folder / f"{self.name}.json", layout(self.model_dump(mode="json")) + "\n")

    def __getitem__(self, name: str) -> Measurement:
        found = {measurement.name: measurement for measurement in self.measurements}
        if name not in found:
            raise unknown("measurement", name, found)
        return found[name]


def folders() -> tuple[Path, Path]:
    """Return where the user's own measurements lie, and where the book's do."""
    root = book_root()
    return own_folder(root) / "benchmarks", root / "book" / "benchmarks"
