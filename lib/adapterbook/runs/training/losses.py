"""The loss of a decoder-only model, without the logits that it does not use."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from adapterbook.runs.training.encoding import IGNORE, Batch


def answer_loss(model: Any, output_layer: nn.Module, batch: Batch, *, routed: bool) -> Tensor:
    """Return the model's own loss, computing logits only where an answer token is predicted.

    In a small model the output layer is a good part of the work, and most tokens are prompt.

    Args:
        model: A decoder-only model, wrapped or not.
        output_layer: Its projection onto the vocabulary.
        batch: ``input_ids``, ``attention_mask`` and ``labels``.
        routed: Whether the model routes on its prompt, whose end it can no longer read from labels.
    """
    inputs = dict(batch)
    labels = inputs.pop("labels")
    if routed:
        inputs["prompt_mask"] = (labels == IGNORE) & inputs["attention_mask"].bool()
    targets = labels[:, 1:]
    wanted = targets != IGNORE

    def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0][:, :-1][wanted][None]  # (1, answer tokens, width)

    with output_layer.register_forward_pre_hook(select):
        logits = model(**inputs, use_cache=False).logits
    return cross_entropy(logits[0].float(), targets[wanted])
