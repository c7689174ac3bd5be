"""A run's record: its spec, its outcome, and what it ran on."""

import json
import math
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue

from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import layout, validated
from adapterbook.runs.outcome import Outcome
from adapterbook.runs.provenance import provenance
from adapterbook.runs.spec import PLACES, Frozen, Spec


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
        """The score of the best constant answer on the spec's split."""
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
