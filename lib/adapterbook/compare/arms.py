"""What is compared: the methods, the default models, and the learning rates to try."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from adapterbook.data.task import Kind, Task, cells
from adapterbook.errors import InputError, unknown
from adapterbook.report import title


@dataclass(frozen=True)
class Arm:
    """How one method takes part in a comparison."""

    options: dict[str, Any] = field(default_factory=dict)
    #: The middle of its grid of learning rates, as a multiple of LoRA's.
    rate: float = 1.0
    #: Whether it is compared on one task, and on a sequence of tasks.
    single: bool = True
    sequence: bool = True
    needs_classes: bool = False
    #: Whether it is compared even if the user did not ask for it.
    always: bool = False
    #: A control leaves the model as it is. These words describe it in a sentence.
    control: str | None = None
    takes_steps: bool = True
    #: How often it decomposes the model's weights in a short run.
    decompositions: int = 0


_LORA = {"r": 8, "lora_alpha": 16}
#: From the simplest method on, since a tie goes to the earlier one.
ARMS = {
    "frozen": Arm(control="the frozen model", always=True),
    "class_means": Arm(
        control="the frozen model with class means",
        single=False,
        needs_classes=True,
        takes_steps=False,
    ),
    "lora": Arm(_LORA, always=True),
    "coto": Arm(_LORA, rate=1.3, sequence=False),
    # Nothing scales the updates of LIFT and AdaMSS, so short runs need higher learning rates.
    "lift": Arm({"r": 8}, rate=3, sequence=False, decompositions=5),
    "adamss": Arm({"r": 3}, rate=2.5, sequence=False, decompositions=1),
    "sd_lora": Arm({"r": 8}, rate=1.5, single=False),
    # The noise protects the means that PFD stores, which come from the user's own texts.
    "pfd": Arm(_LORA | {"noise": 1.0}, single=False),
}
#: The method that every other one is measured against.
BASELINE = "lora"
CONTROLS = tuple(name for name, arm in ARMS.items() if arm.control)

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
#: For each kind of task: its default model, and the one that the smoke scale uses.
MODELS: dict[Kind, tuple[str, str]] = {
    "text_classification": (_MINILM, "tiny/roberta"),
    "regression": (_MINILM, "tiny/roberta"),
    "image_classification": ("facebook/dinov2-small", "tiny/dinov2"),
    "generation": ("google-t5/t5-small", "tiny/t5"),
}
#: These replace the default models for text that those have no tokens for.
_ANY_SCRIPT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ANY_ANSWER = "HuggingFaceTB/SmolLM2-135M"
_OTHER_SCRIPT = re.compile(r"[^\W\d\x00-\u024f\u1e00-\u1eff]")
_NOT_IN_T5 = re.compile(r"[\n{}<\\^~`]|[^\W\d\x00-\x7fàáâäçèéêîóôöùûüßășşțţÄÉÎÖÜ]")

#: For each default model, the middle of LoRA's grid and the learning rate of the head.
_RATES: dict[Kind, tuple[float, float]] = {
    "text_classification": (5e-3, 2e-2),
    "regression": (5e-3, 5e-3),
    "image_classification": (1.5e-3, 2e-3),
    "generation": (5e-3, 0),
}
_RATIO = 3.0  # between neighbours on a grid
_SHORT_RUN = 100  # steps, beyond which the learning rates fall
_NARROW = 384  # the width of the default encoders


@dataclass(frozen=True)
class Traits:
    """What a plan must know about its model. The defaults describe the default models."""

    targets: tuple[str, ...] = ("query", "value")
    #: Whether it reads images of any size.
    resizable: bool = True
    #: Multiplies every learning rate.
    caution: float = 1.0

    @classmethod
    def of(cls, model: str, task: Task) -> Self:
        """Describe a model. Only one that is not a default is loaded, and torch with it."""
        if model in MODELS[task.kind]:
            return cls()
        from adapterbook.methods.targets import find_targets
        from adapterbook.runs.training import models, process

        with process.quiet():
            base = models.load_base(model, task.kind, task.labels).model
        targets = cls.targets
        try:
            find_targets(base, targets)
        except InputError:  # query, key and value may be one layer
            try:
                targets = tuple(sorted({name.rpartition(".")[2] for name in find_targets(base)}))
            except InputError:
                raise InputError(
                    f"{model} has no attention layers that the methods know. Choose another model."
                ) from None
        # The default models are narrow, and bear unusually high learning rates.
        caution = min(_NARROW / getattr(base.config, "hidden_size", _NARROW), 1) / 2
        return cls(targets, base.config.model_type in models.RESIZABLE, caution)


def usual_model(kind: Kind, smoke: bool) -> str:
    """Return the default model for English data."""
    small, tiny = MODELS[kind]
    return tiny if smoke else small


def default_model(tasks: Sequence[Task], smoke: bool) -> str:
    """Return a small model that can read the data's texts, and write its answers."""
    kind = tasks[0].kind
    if smoke or kind == "image_classification":
        return usual_model(kind, smoke)

    def column(name: str) -> list[str]:
        having = (task.train for task in tasks if name in task.train.column_names)
        return [text for rows in having for text in cells(rows, name)]

    texts = column("text") + column("text_pair")
    foreign = sum(4 * len(_OTHER_SCRIPT.findall(text)) > len(text) for text in texts)
    answers = column("answer")
    unwritable = sum(bool(_NOT_IN_T5.search(answer.strip())) for answer in answers)
    if foreign > len(texts) / 20 or unwritable > len(answers) / 20:
        return _ANY_ANSWER if kind == "generation" else _ANY_SCRIPT
    return usual_model(kind, smoke)


def choose(asked: str | Sequence[str] | None, kind: Kind, sequence: bool) -> tuple[str, ...]:
    """Return the methods to compare: by default, all that suit the data."""
    suited = [name for name, arm in ARMS.items() if (arm.sequence if sequence else arm.single)]
    if not kind.endswith("classification"):
        suited = [name for name in suited if not ARMS[name].needs_classes]
    if asked is None:
        return tuple(suited)
    spellings = {name.replace("_", ""): name for name in ARMS}
    chosen = {name for name in suited if ARMS[name].always}
    for word in filter(str.strip, asked.split(",") if isinstance(asked, str) else asked):
        name = spellings.get("".join(filter(str.isalnum, word.lower())))
        if name is None:
            raise unknown("method", word.strip(), suited)
        if name not in suited:
            what = f"a sequence of {kind.replace('_', ' ')} tasks" if sequence else "one task"
            hint = "" if sequence else " --task-column or --tasks makes a sequence."
            raise InputError(
                f"{title(name)} is not compared on {what}. Choose from: {', '.join(suited)}.{hint}"
            )
        chosen.add(name)
    return tuple(name for name in suited if name in chosen)


def phrase(method: str) -> str:
    """Name a method within a sentence."""
    return ARMS[method].control or title(method)


def trains(method: str, kind: Kind) -> bool:
    """Say whether a method takes steps. In generation, a control has no head to train."""
    return ARMS[method].takes_steps and not (method in CONTROLS and kind == "generation")


def head_rate(method: str, kind: Kind, traits: Traits) -> float | None:
    """Return the head's learning rate beside an adapter. A control tunes its own instead."""
    _, head = _RATES[kind]
    if method in CONTROLS or not head:
        return None
    return float(f"{head * traits.caution:.2g}")


def grid(method: str, kind: Kind, traits: Traits, trials: int, steps: int) -> tuple[float, ...]:
    """Return the learning rates that a method tries first."""
    adapter, head = _RATES[kind]
    middle = 2 * head if method in CONTROLS else adapter * ARMS[method].rate
    middle *= traits.caution * min(1, _SHORT_RUN / steps) ** 0.5
    return tuple(float(f"{middle * _RATIO ** (i - (trials - 1) / 2):.2g}") for i in range(trials))
