"""What is compared: the default models, the methods, and where each method's rates lie."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adapterbook.data.task import Kind, Task, cells
from adapterbook.errors import InputError, unknown
from adapterbook.report.style import title

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
#: For each kind of task: its default model, and the one that the smoke scale uses.
MODELS: dict[Kind, tuple[str, str]] = {
    "text_classification": (_MINILM, "tiny/roberta"),
    "regression": (_MINILM, "tiny/roberta"),
    "image_classification": ("facebook/dinov2-small", "tiny/dinov2"),
    "generation": ("google-t5/t5-small", "tiny/t5"),
}
#: In their place, for text that they have no tokens for.
_ANY_SCRIPT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ANY_ANSWER = "HuggingFaceTB/SmolLM2-135M"
_OTHER_SCRIPT = re.compile(r"[^\W\d\x00-\u024f\u1e00-\u1eff]")
_NOT_IN_T5 = re.compile(r"[\n{}<\\^~`]|[^\W\d\x00-\x7fàáâäçèéêîóôöùûüßășşțţÄÉÎÖÜ]")
#: The methods that leave the model as it is.
CONTROLS = ("frozen", "class_means")
_RATIO = 3.0  # between neighbours on a grid


@dataclass(frozen=True)
class Arm:
    """A method's options, and the middle of its grid as a multiple of LoRA's."""

    rate: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)


_LORA = {"r": 8, "lora_alpha": 16}
# Nothing scales the updates of LIFT and AdaMSS, so at this budget they want higher rates.
ARMS = {
    "frozen": Arm(),
    "class_means": Arm(),
    "lora": Arm(1, _LORA),
    "coto": Arm(1.3, _LORA),
    "lift": Arm(3, {"r": 8}),
    "adamss": Arm(2.5, {"r": 3}),
    "sd_lora": Arm(1.5, {"r": 8}),
    "pfd": Arm(1, _LORA | {"noise": 1.0}),  # its adapter is made from the user's own texts
}
#: For the default model: the middle of LoRA's grid, and the rate of the head beside an adapter.
_RATES: dict[Kind, tuple[float, float]] = {
    "text_classification": (5e-3, 2e-2),
    "regression": (5e-3, 5e-3),
    "image_classification": (1.5e-3, 2e-3),
    "generation": (5e-3, 0),
}


@dataclass(frozen=True)
class Traits:
    """What a plan must know about its model. The defaults are those of the default models."""

    targets: tuple[str, ...] = ("query", "value")
    #: Whether it reads images of any size.
    resizable: bool = True
    #: Multiplies every rate.
    caution: float = 1.0


def default_model(tasks: Sequence[Task], smoke: bool) -> str:
    """Return a small model that can read the data's texts, and write its answers."""
    kind = tasks[0].kind
    if smoke or kind == "image_classification":
        return MODELS[kind][smoke]

    def column(name: str) -> list[str]:
        having = (task.train for task in tasks if name in task.train.column_names)
        return [text for rows in having for text in cells(rows, name)]

    texts = column("text") + column("text_pair")
    foreign = sum(4 * len(_OTHER_SCRIPT.findall(text)) > len(text) for text in texts)
    answers = column("answer")
    unwritable = sum(bool(_NOT_IN_T5.search(answer.strip())) for answer in answers)
    if foreign > len(texts) / 20 or unwritable > len(answers) / 20:
        return _ANY_ANSWER if kind == "generation" else _ANY_SCRIPT
    return MODELS[kind][0]


def choose(asked: str | Sequence[str] | None, kind: Kind, sequence: bool) -> tuple[str, ...]:
    """Return the methods to compare, which always include the frozen model and LoRA."""
    suited = ["frozen", "lora", "coto", "lift", "adamss"]
    if sequence:
        means = ["class_means"] * kind.endswith("classification")
        suited = ["frozen", *means, "lora", "sd_lora", "pfd"]
    if asked is None:
        return tuple(suited)
    spellings = {name.replace("_", ""): name for name in ARMS}
    chosen = {"frozen", "lora"}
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


def trains(method: str, kind: Kind) -> bool:
    """Say whether a method takes steps, and so has a rate to tune."""
    return method != "class_means" and (method, kind) != ("frozen", "generation")


def head_rate(method: str, kind: Kind, traits: Traits) -> float | None:
    """Return the rate of the head, the same beside every adapter. A frozen model's is tuned."""
    return None if method in CONTROLS else float(f"{_RATES[kind][1] * traits.caution:.2g}") or None


def grid(method: str, kind: Kind, traits: Traits, trials: int, steps: int) -> tuple[float, ...]:
    """Return a method's first rates. Those of long runs lie lower."""
    adapter, head = _RATES[kind]
    middle = 2 * head if method in CONTROLS else adapter * ARMS[method].rate
    middle *= traits.caution * min(1, 100 / steps) ** 0.5
    return tuple(float(f"{middle * _RATIO ** (i - (trials - 1) / 2):.2g}") for i in range(trials))
