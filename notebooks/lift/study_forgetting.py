"""A language model's loss on text that has nothing to do with its task."""

from typing import Any

from adapterbook.data.loading import load
from adapterbook.data.task import cells
from adapterbook.errors import InputError
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.evaluation import fastest
from adapterbook.runs.training.learner import Learner


def forgetting(run: Trained, text: str, rows: int, length: int) -> dict[str, Any]:
    """Give the ``loss`` for each token, on the first ``length`` tokens of a set's inputs."""
    learner = run.open().learner
    with fastest(learner):
        return {"loss": learner.mean_loss(plain_text(learner, text, rows, length))}


def plain_text(learner: Learner, name: str, rows: int, length: int) -> Examples:
    """Encode a data set's inputs with no prompt, so that every token but the first is predicted."""
    if learner.kind != "generation" or not learner.encoder.causal:
        raise InputError("This study reads plain text, so it needs a decoder-only language model.")
    texts = load(name, max_train=rows)[0].train
    if "text" not in texts.column_names:
        raise InputError(f"{name} holds no text. Name another data set.")
    ids = learner.encoder.tokenizer(list(cells(texts, "text")))["input_ids"]
    return Examples([{"input_ids": each[:1], "answer": each[1:length]} for each in ids if each[1:]])
