"""A chapter's settings: one YAML file for all three scales."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from adapterbook.errors import InputError, unknown
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import parse_yaml, read_text, validated
from adapterbook.runs.spec import Data, Frozen, Precision, Training

SCALES = ("smoke", "cpu", "paper")


class Arm(Frozen):
    """One entry of ``methods``: a method, and how its runs differ from the scale's."""

    #: The registered method. Left out, it is the entry's label.
    name: str | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    data: dict[str, JsonValue] = Field(default_factory=dict)
    training: dict[str, JsonValue] = Field(default_factory=dict)
    rates: tuple[PositiveFloat, ...] | None = None
    probes: tuple[str, ...] = ()
    #: Leave its rank alone, whatever the ``rank`` parameter says. This suits "LoRA, rank 1".
    keep_rank: bool = False


class Settings(Frozen):
    """A chapter at one scale."""

    #: The protocol of every run. ``book/reading.md`` describes both.
    protocol: Literal[1, 2] = 1
    model: str
    data: Data
    training: Training
    precision: Precision = "auto"
    #: How many seeds a final comparison has.
    seeds: PositiveInt = 3
    #: The grid of learning rates, and how many trials each method may add to it.
    rates: tuple[PositiveFloat, ...] = ()
    widen: NonNegativeInt = 2
    #: Take those trials even if no best rate lies at an edge. A method's rate then never depends on
    #: which others were tuned with it.
    always_widen: bool = False
    #: What protocol 1 chooses a rate by. Word problems have an ``answer_loss``, which is the less
    #: noisy. Protocol 2 chooses by ``validation_loss``.
    tune_by: Literal["score", "answer_loss"] = "score"
    methods: dict[str, Arm] = Field(default_factory=dict)
    #: Values particular to the chapter, which parameters of the same names override.
    extra: dict[str, JsonValue] = Field(default_factory=dict)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay ``changes`` over ``base``: mappings are merged, and anything else is replaced."""
    result = dict(base)
    for name, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both else value
    return result


def settings_file(root: Path, chapter: str) -> Path:
    """Find ``notebooks/CHAPTER.yml`` or ``notebooks/CHAPTER/settings.yml``.

    A section on other models and data, such as ``coto/generation``, may have its own file.
    """
    folder = root / "notebooks"
    files = {
        path.relative_to(folder).with_suffix("").as_posix().removesuffix("/settings"): path
        for path in (*folder.glob("*.yml"), *folder.glob("*/*.yml"))
    }
    if chapter not in files:
        raise unknown("chapter", chapter, files)
    return files[chapter]


def load_settings(path: Path, scale: str) -> Settings:
    """Read one scale. All are validated, so that a smoke test finds a slip in any of them."""
    if scale not in SCALES:
        raise unknown("scale", scale, SCALES)
    sections = parse_yaml(read_text(path), path)
    if not isinstance(sections, dict):
        raise InputError(f"{path} must hold the sections {', '.join(SCALES)}.")
    check_format(sections.pop("format", FORMAT), path)
    for name, section in sections.items():
        if name not in ("common", *SCALES):
            raise InputError(f"{path}: {unknown('section', name, ('common', *SCALES))}")
        if not isinstance(section, dict | None):
            raise InputError(f"{path}: the section {name} must hold names and values.")
    if absent := [name for name in SCALES if name not in sections]:
        raise InputError(f"{path} has no section for {' or '.join(absent)}. Add it.")
    common, scales = sections.get("common") or {}, {}
    for name in SCALES:
        source = f"{path}, {name} scale"
        values = merged(common, sections[name] or {})
        if name == "paper":  # the papers use whole data sets
            values = merged({"data": {"whole": True}}, values)
        if name == "smoke":  # a tiny model gains nothing from bf16
            values = {"precision": "fp32", **values}
        settings = scales[name] = validated(Settings, values, source)
        for label, arm in settings.methods.items():
            validated(Data, {**dict(settings.data), **arm.data}, f"{source}, {label}")
            validated(Training, {**dict(settings.training), **arm.training}, f"{source}, {label}")
    return scales[scale]
