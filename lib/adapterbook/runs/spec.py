"""A run's spec: everything that decides its result.

A spec's key is a hash of the fields that differ from their defaults. A field can therefore be
added without orphaning stored records, but a default must never change.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from adapterbook.data.task import short_hash
from adapterbook.errors import InputError, unknown
from adapterbook.runs import cells
from adapterbook.runs.registry import registration


def _canonical(value: Any) -> Any:
    """Spell equal values alike: ``1.0`` as ``1``, a tuple as a list, keys in order."""
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _canonical(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"A method's options must be finite, not {value}.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


#: The hash of code that a notebook defines. A record that has none leaves the field out.
CodeHash = Annotated[str | None, Field(exclude_if=lambda value: value is None)]
Precision = Literal["auto", "fp32", "bf16"]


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
    #: Read every row of a named set, unchecked, in place of the book's sample of it.
    whole: bool = False
    #: Keep this many classes, the first in the order that ``order_seed`` draws.
    classes: PositiveInt | None = None
    #: Training rows for each class.
    shots: PositiveInt | None = None
    #: The most rows that a task keeps for training, and for validation and each test set.
    max_train: PositiveInt | None = None
    max_eval: PositiveInt | None = None
    #: The most validation rows, in place of ``max_eval``.
    max_validation: PositiveInt | None = None
    #: Of word problems, the most validation rows of each set that the model replies to. Replies are
    #: slow, and the loss that chooses a rate needs none: it takes every validation row.
    max_replies: PositiveInt | None = Field(default=None, exclude_if=lambda value: value is None)
    #: The most validation rows of each class, and the most test rows. With it, these and ``shots``
    #: are drawn before the classes are cut, so that any number of tasks share the same rows.
    eval_shots: PositiveInt | None = None
    #: Cut the classes into this many tasks.
    tasks: PositiveInt = 1
    #: Stop after this many tasks of a sequence, as tuning does.
    first_tasks: PositiveInt | None = None
    #: Score a sequence only after its last task, which leaves ``scores`` with that one row.
    final_only: bool = False
    split_seed: NonNegativeInt = 0
    order_seed: NonNegativeInt = 0
    #: Under protocol 2, give every seed the same order of classes or tasks.
    keep_order: bool = Field(default=False, exclude_if=lambda value: not value)
    image_size: PositiveInt | None = None
    #: Whether pixels are standardised as the model's authors did, or left between 0 and 1.
    normalise: bool = True
    #: Limits in tokens. The input, the instruction and the answer are cut separately.
    max_length: PositiveInt = 128
    max_instruction_length: NonNegativeInt = 128
    max_answer_length: PositiveInt = 32
    #: How many tokens of a long prompt's input come from its end, where the question often is.
    keep_end: NonNegativeInt = 0
    #: The words between a prompt and its answer.
    cue: str = "\nOutput:"
    #: The width of the search for an answer. One beam is greedy decoding.
    beams: PositiveInt = 1


class Method(Frozen):
    """A method by its registered name, with the arguments of its config."""

    name: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    #: The version of the method's numerics. Left out, it is the current one.
    version: PositiveInt = 1
    #: The hash of its code, if a notebook has registered it.
    code: CodeHash = None

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("name"), str):
            return values
        if "version" not in values:  # a stored spec has one, and so opens without its method
            registered = registration(values["name"])
            code = registered.code and registered.code.hash
            values = {"version": registered.version, "code": code, **values}
        return {**values, "options": _canonical(values.get("options", {}))}

    def but(self, **changes: Any) -> Self:
        """Return a validated copy. Another method does not inherit this one's version."""
        if changes.get("name", self.name) != self.name:
            return type(self)(**{"options": self.options, **changes})
        return super().but(**changes)

    def __hash__(self) -> int:
        return hash((self.name, self.version, tuple(self.options)))


class Training(Frozen):
    """The optimiser and its schedule. In a sequence, these hold for each task."""

    steps: NonNegativeInt
    lr: PositiveFloat
    head_lr: PositiveFloat | None = None
    #: The rate of SD-LoRA's magnitudes. Under Adam, each moves by at most about this in a step.
    alpha_lr: PositiveFloat | None = None
    #: The rate of SAPT's query network. Its inputs are large, so that a block's rate unsettles it.
    router_lr: PositiveFloat | None = None
    #: Examples in one optimiser step, over all processes and accumulated micro-batches.
    batch_size: PositiveInt = 16
    accumulate: PositiveInt = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    #: SGD takes the first as its momentum.
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(default=0.0, ge=0, lt=1)
    clip: PositiveFloat | None = None
    checkpointing: bool = False
    #: Whether the pretrained model keeps its own dropout, which slows a run of one epoch.
    dropout: bool = True
    #: Cut the model off after this many blocks. Its adapter then suits only a model so cut.
    blocks: PositiveInt | None = Field(default=None, exclude_if=lambda value: value is None)
    #: With ``means``, a task ends by setting its classes' head rows to their unit mean features.
    #: With ``fixed``, they are set so from the frozen model before training, and never change.
    #: With ``anchored``, a task's rows are set so before it, stay fixed while it trains, and are
    #: set again after it. A method that changes no feature then equals ``class_means``.
    #: With ``prompts``, CLIP's text tower reads ``prompt``, with each class's name for the braces.
    #: With ``probe``, the head is a logistic or ridge regression on the model's features, which is
    #: fitted before each task and stays fixed while the adapter trains.
    head: Literal["trained", "means", "fixed", "anchored", "prompts", "probe"] = "trained"
    #: Keep a sketch of a probe's features, so that a later task can refit it without their rows.
    sketch: bool = Field(default=False, exclude_if=lambda value: not value)
    prompt: str = "a photo of a {}."
    #: Start new classes' rows of a trained head at zero. A short task cannot undo a random start.
    zero_rows: bool = False
    #: Train on random crops of the images, mirrored half of the time.
    augment: bool = False
    #: Mix this share of each earlier task's training rows into a task's own. Generation only.
    replay: float = Field(default=0.0, ge=0, le=1)
    #: End each of PFD's tasks by taking its means again, from the model as it then is.
    refit_means: bool = False
    #: Train AdaMSS, SD-LoRA or PFD under CoTo's gates. A stock adapter takes the method ``coto``.
    gated: bool = False
    #: Keep the weights at this many evenly spaced steps, for studies to read.
    snapshots: NonNegativeInt = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accumulate > self.batch_size:
            raise InputError("accumulate cannot exceed batch_size, which counts the whole step.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must lie in [0, 1), unlike {self.betas}.")
        if self.sketch and self.head != "probe":
            raise InputError("sketch needs head='probe'. Leave it out.")
        if "{}" not in self.prompt:
            raise InputError(f"The prompt {self.prompt!r} needs {{}} where the class's name goes.")
        return self


class Study(Frozen):
    """A measurement of a run's trained weights, alone or with those of other runs."""

    name: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    others: tuple["Spec", ...] = ()
    version: PositiveInt = 1
    #: The hash of its code. Left out, it is that of the book's study of this name.
    code: CodeHash = None

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(name := values.get("name"), str):
            return values
        if not {"version", "code"} & set(values):  # a stored spec opens without its study
            values = {**values, "code": cells.in_key(name, cells.of_name(name))}
        return {**values, "options": _canonical(values.get("options", {}))}

    def __hash__(self) -> int:
        return hash((self.name, self.version, tuple(self.options), self.others))


#: Under protocol 2, the seeds from here on tune and pass gates, and those below take the test.
FIRST_PILOT = 1000
_WARMUP, _CLIP = 0.1, 1.0
_FOLDER = {"data": {"folder"}}
#: The fields of a spec that say where things lie on one machine. No key or record holds them.
PLACES: dict[str, Any] = {**_FOLDER, "study": {"others": {"__all__": _FOLDER}}}


class Spec(Frozen):
    """One run or, with ``study``, one measurement of its weights."""

    #: Under protocol 2, training has warm-up and clipping, and the seed also draws the training
    #: rows and the order of the tasks. The record has more in it: see :class:`Outcome`.
    protocol: Literal[1, 2] = Field(default=1, exclude_if=lambda value: value == 1)
    model: str
    data: Data
    method: Method
    training: Training
    seed: NonNegativeInt = 0
    device: Literal["cpu", "cuda", "mps"] = "cpu"
    #: ``auto`` becomes one of the others before the run starts: see :mod:`.precision`.
    precision: Precision = "fp32"
    #: Tuning runs are scored on validation data alone; final runs on test data too.
    split: Literal["validation", "test"] = "validation"
    #: Further measurements of the trained model, by name.
    probes: tuple[str, ...] = ()
    study: Study | None = None
    #: The relative size of noise on the pretrained weights, which stands in for other rounding.
    nudge: NonNegativeFloat = Field(default=0.0, exclude_if=lambda value: not value)
    #: The adapter folder that the run goes on from. Its classes come first among the run's own.
    start: str | None = Field(default=None, exclude_if=lambda value: value is None)

    @field_validator("probes")
    @classmethod
    def _in_order(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(names)))

    @field_validator("training")
    @classmethod
    def _steadied(cls, training: Training, fields: ValidationInfo) -> Training:
        if fields.data.get("protocol") != 2:
            return training
        return training.but(warmup=training.warmup or _WARMUP, clip=training.clip or _CLIP)

    @model_validator(mode="after")
    def _fresh_seed(self) -> Self:
        if self.protocol == 2 and self.split == "test" and self.seed >= FIRST_PILOT:
            raise InputError(
                f"Seed {self.seed} is a pilot's, and cannot open the test split. "
                f"Take a seed below {FIRST_PILOT}."
            )
        return self

    @property
    def is_pilot(self) -> bool:
        """Whether the run follows protocol 2, on validation data and a seed that no test has."""
        return self.protocol == 2 and self.seed >= FIRST_PILOT

    def with_options(self, **options: Any) -> Self:
        """Change some of the method's options, and keep the rest."""
        return self.but(method=self.method.but(options=self.method.options | options))

    def in_tasks(self, count: int) -> Self:
        """Cut the same classes into another number of tasks, with as many steps in all."""
        steps = math.ceil(self.training.steps * self.data.tasks / count)
        return self.but(data=self.data.but(tasks=count), training=self.training.but(steps=steps))

    @property
    def runs(self) -> tuple["Spec", ...]:
        """The runs whose weights a study reads. A run reads none."""
        return (self.but(study=None), *self.study.others) if self.study else ()

    @property
    def key(self) -> str:
        """The name of this run's record."""
        return short_hash(self.model_dump(mode="json", exclude_defaults=True, exclude=PLACES))


Study.model_rebuild()
