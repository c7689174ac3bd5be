"""What training hands to the record store."""

import math
from typing import Any, Literal

from pydantic import Field, JsonValue

from adapterbook.runs.spec import Frozen


class Outcome(Frozen):
    """The measurements of one run."""

    #: Only the first two are ever stored. A run that ended in an error has ``failed``, and one that
    #: a dry run found missing is ``untrained``.
    status: Literal["finished", "diverged", "failed", "untrained"]
    #: The name of the score, such as ``accuracy``. Scores run to 100, and higher is better.
    metric: str
    #: ``validation`` and, in a final run, ``test``: the score, over all tasks in a sequence.
    #: Beside them stand ``floor_validation`` and ``floor_test``, for the best constant answer.
    #: Word problems add ``answer_loss``. A diverged run has none.
    metrics: dict[str, float] = Field(default_factory=dict)
    #: ``loss`` for each step (``None`` where not finite) and, in a sequence, ``scores``:
    #: row ``t`` holds the score on each task so far, after training task ``t``.
    curves: dict[str, JsonValue] = Field(default_factory=dict)
    #: What the spec's probes or study found. Word problems add ``sets``: each one's marks.
    probes: dict[str, JsonValue] = Field(default_factory=dict)
    #: ``trainable`` (values, head apart), ``head`` (values), ``stored_bytes`` (the saved file).
    #: A class-incremental baseline adds ``statistics``: the values that it keeps about old data.
    sizes: dict[str, int] = Field(default_factory=dict)
    #: The data's ``fingerprint``, ``split_hash``, ``task_order``, ``rows`` and ``truncated``.
    #: A model in a folder adds ``model_settings``, and a study its ``inputs``: both are hashes.
    data: dict[str, JsonValue] = Field(default_factory=dict)
    model_revision: str | None = None
    optimizer: str | None = None
    train_seconds: float
    seconds: float
    peak_memory_bytes: int


def rounded(value: Any) -> Any:
    """Keep six digits, which keeps records small. JSON has no place for what is not finite."""
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    if not isinstance(value, float):
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else None
