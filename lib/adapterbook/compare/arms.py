"""What is compared: the methods, the default models, and the learning rates to try."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from adapterbook.data.task import Kind, Task, cells
from adapterbook.errors import InputError, unknown
from adapterbook.report import title
from adapterbook.runs.budget import Shape
from adapterbook.runs.registry import METHODS


@dataclass(frozen=True)
class Arm:
    """How one method takes part in a comparison."""

    options: dict[str, Any] = field(default_factory=dict)
    #: The middle of its grid of learning rates, as a multiple of LoRA's.
    rate: float = 1.0
    #: Whether it is compared by default on one task, and on a sequence of tasks.
    single: bool = True
    sequence: bool = True
    #: How often it decomposes the model's weights in a short run.
    decompositions: int = 0


_LORA = {"r": 8, "lora_alpha": 16}
#: From the simplest method on, since a tie goes to the earlier one.
ARMS = {
    "frozen": Arm(),
    "class_means": Arm(single=False),
    "lora": Arm(_LORA),
    "coto": Arm(_LORA, rate=1.3, sequence=False),
    "lift": Arm({"r": 8}, sequence=False, decompositions=5),
    # Nothing scales AdaMSS's update, so a short run needs a higher learning rate.
    "adamss": Arm({"r": 3}, rate=2.5, sequence=False, decompositions=1),
    "sd_lora": Arm({"r": 8}, rate=1.5, single=False),
    # The noise protects the means that PFD stores, which come from the user's own texts.
    "pfd": Arm(_LORA | {"noise": 1.0}, single=False),
    "full": Arm(rate=0.03, single=False, sequence=False),
}
#: The model as it is, with a linear probe if it has a head, and the method to beat after that.
FLOOR, BASELINE = "frozen", "lora"
#: These leave the model as it is.
CONTROLS = (FLOOR, "class_means")

# A stock classifier reads the first token, which in the six-layer MiniLM says less of the text.
_MINILM = "sentence-transformers/all-MiniLM-L12-v2"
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

#: For each default model, the middle of LoRA's grid of learning rates.
_RATES: dict[Kind, float] = {
    "text_classification": 2e-3,
    "regression": 2e-3,
    "image_classification": 1e-3,
    "generation": 5e-3,
}
_RATIO = 3.0  # between neighbours on a grid
_SHORT_RUN = 100  # steps, beyond which the learning rates fall
_NARROW = 384  # the width of the default encoders


@dataclass(frozen=True)
class Traits:
    """What a plan must know about its model. The defaults describe the default models."""

    targets: tuple[str, ...] = ("query", "value")
    #: Multiplies every learning rate.
    caution: float = 1.0
    shape: Shape = field(default_factory=Shape)

    @classmethod
    def of(cls, model: str, task: Task) -> Self:
        """Describe a model. Only one that is not a default is loaded, and torch with it."""
        if model in MODELS[task.kind]:
            return cls() if model == MODELS[task.kind][0] else cls(shape=Shape(depth=2))
        from adapterbook.methods.blocks import stacks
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
        width = getattr(base.config, "hidden_size", _NARROW)
        caution = min(_NARROW / width, 1) / 2
        depth, *others = list(stacks(base).values()) or [1]
        resizable = base.config.model_type in models.RESIZABLE
        return cls(targets, caution, Shape(1 if others else depth, width, resizable))


def default_model(tasks: Sequence[Task], smoke: bool) -> str:
    """Return a small model that can read the data's texts, and write its answers."""
    kind = tasks[0].kind
    usual, tiny = MODELS[kind]
    if smoke or kind == "image_classification":
        return tiny if smoke else usual

    def column(name: str) -> list[str]:
        having = (task.train for task in tasks if name in task.train.column_names)
        return [text for rows in having for text in cells(rows, name)]

    texts = column("text") + column("text_pair")
    foreign = sum(4 * len(_OTHER_SCRIPT.findall(text)) > len(text) for text in texts)
    answers = column("answer")
    unwritable = sum(bool(_NOT_IN_T5.search(answer.strip())) for answer in answers)
    if foreign > len(texts) / 20 or unwritable > len(answers) / 20:
        return _ANY_ANSWER if kind == "generation" else _ANY_SCRIPT
    return usual


def arm(method: str) -> Arm:
    """Say how a method takes part. One that is not listed has rank 8, and LoRA's rates."""
    return ARMS.get(method) or Arm(dict(METHODS[method].at_rank(8)))


def named(word: str, kind: Kind) -> str:
    """Return the registered method that a word names, unless it cannot do this kind of task."""
    spellings = {_letters(name): name for name in METHODS}
    if (name := word if word in METHODS else spellings.get(_letters(word))) is None:
        raise unknown("method", word.strip(), METHODS)
    if METHODS[name].baseline and kind != "image_classification":
        raise InputError(f"{title(name)} classifies images, and this task is {kind}. Leave it out.")
    if METHODS[name].trains == "means" and not kind.endswith("classification"):
        raise InputError(f"{title(name)} need classes, and this task is {kind}. Leave them out.")
    return name


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))


def choose(asked: str | Sequence[str] | None, kind: Kind, sequence: bool) -> tuple[str, ...]:
    """Return the methods to compare: by default, the book's that suit the data."""
    if asked is None:
        chosen = {name for name, arm in ARMS.items() if (arm.sequence if sequence else arm.single)}
        if not kind.endswith("classification"):
            chosen.discard("class_means")
    else:
        words = filter(str.strip, asked.split(",") if isinstance(asked, str) else asked)
        chosen = {FLOOR, BASELINE, *(named(word, kind) for word in words)}
    return tuple(name for name in {**ARMS, **METHODS} if name in chosen)


def grid(method: str, kind: Kind, traits: Traits, trials: int, steps: int) -> tuple[float, ...]:
    """Return the learning rates that a method tries first."""
    middle = _RATES[kind] * arm(method).rate * traits.caution * min(1, _SHORT_RUN / steps) ** 0.5
    return tuple(float(f"{middle * _RATIO ** (i - (trials - 1) / 2):.2g}") for i in range(trials))
