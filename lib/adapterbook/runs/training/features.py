"""With a frozen backbone, each example passes through it once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adapterbook.runs.training.encoding import Batch, Row


class HeadOnly(nn.Module):
    """A model's head, which reads stored features in place of the model's inputs."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(features)}


def collate(rows: Sequence[Row]) -> Batch:
    """Batch stored features."""
    return {"features": torch.stack([row["features"] for row in rows])}


def read_by(layer: nn.Module, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run the model. Return what a layer of its head needs of each example, and the logits."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(**batch)["logits"]
    (found,) = seen
    if found.ndim != 3 or "attention_mask" not in batch:
        return found, logits
    if any(layer.children()):  # a head of several layers, as RoBERTa's, reads the first token
        return found[:, :1], logits
    last = batch["attention_mask"].sum(dim=1) - 1  # a decoder keeps the scores of the last
    return found[torch.arange(len(found)), last], logits
