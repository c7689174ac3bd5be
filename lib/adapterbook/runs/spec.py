"""A run's spec: everything that decides its result.

A spec's key is a hash of the fields that differ from their defaults. A field can therefore be
added without orphaning stored records, but a default must never change.
"""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from adapterbook.errors import unknown


class Frozen(BaseModel):
    """An immutable, validated value whose misspelt fields are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise unknown(f"{cls.__name__} field", name, cls.model_fields)
        return values

    def but(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})


class Data(Frozen):
    """Which data, and how it is cut."""

    name: str
    #: Where a user's prepared data lies. Its fingerprint is in ``name``, so it may move.
    folder: str | None = None
    classes: PositiveInt | None = None
    shots: PositiveInt | None = None
    max_train: PositiveInt | None = None
    max_eval: PositiveInt | None = None
    #: Cut the classes into this many tasks.
    tasks: PositiveInt = 1
    split_seed: NonNegativeInt = 0
    order_seed: NonNegativeInt = 0
    image_size: PositiveInt | None = None
    max_length: PositiveInt = 128
    max_answer_length: PositiveInt = 32


class Method(Frozen):
    """A method by its registered name, with the arguments of its config."""

    name: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    #: The version of the method's numerics. Left out, it is the current one.
    version: PositiveInt = 1


class Training(Frozen):
    """The optimiser and its schedule. In a sequence, these hold for each task."""

    steps: NonNegativeInt
    lr: PositiveFloat
    head_lr: PositiveFloat | None = None
    #: Examples in one optimiser step, over all processes and accumulated micro-batches.
    batch_size: PositiveInt = 16
    accumulate: PositiveInt = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(default=0.0, ge=0, lt=1)
    clip: PositiveFloat | None = None
    checkpointing: bool = False


class Spec(Frozen):
    """One run."""

    model: str
    data: Data
    method: Method
    training: Training
    seed: NonNegativeInt = 0
    device: Literal["cpu", "cuda", "mps"] = "cpu"
    precision: Literal["fp32", "bf16"] = "fp32"
    #: Tuning runs are scored on validation data alone; final runs on test data too.
    split: Literal["validation", "test"] = "validation"
    #: Further measurements of the trained model, by name.
    probes: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The name of this run's record."""
        fields = self.model_dump(mode="json", exclude_defaults=True, exclude={"data": {"folder"}})
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]
