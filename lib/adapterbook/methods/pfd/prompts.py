"""Which tokens of a batch are each example's prompt. PFD never routes by an answer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from adapterbook.errors import InputError

_EMPTY = (
    "An example has an empty prompt, so PFD has nothing to route by. Set its labels to -100 on the "
    "prompt, or pass a prompt_mask. Under TRL, use prompt-completion data with the loss on the "
    "completion only, or chats with assistant_only_loss=True."
)


class Packing(NamedTuple):
    """Where the examples lie in rows that hold several each."""

    #: ``(examples, longest prompt)``, the place of each prompt token in the flattened rows.
    places: Tensor
    #: ``(rows, tokens)``, the example whose route each token takes.
    owners: Tensor

    def prompts(self, rows: Tensor) -> Tensor:
        """Turn ``(rows, tokens, ...)`` into one padded row for each example's prompt."""
        return rows.flatten(0, 1)[self.places.to(rows.device)]


def prompt_mask(given: Any, attention: Any, labels: Tensor | None) -> Tensor | None:
    """Mark the real tokens that come before the answer."""
    if not (isinstance(attention, Tensor) and attention.ndim == 2):
        if attention is not None and given is None:
            raise InputError("PFD cannot read padding from this attention mask. Pass prompt_mask.")
        attention = None
    if given is None and labels is not None:
        given = (labels != -100).cumsum(1) == 0
    if given is None and attention is None:
        return None
    mask = torch.as_tensor(attention if given is None else given).bool()
    if attention is not None:
        mask = mask.to(attention.device) & attention[:, : mask.shape[1]].bool()
    if not mask.any(1).all():
        raise InputError(_EMPTY)
    return mask


def unpack(starts: Tensor, given: Any, labels: Tensor | None) -> tuple[Tensor, Packing]:
    """Find the prompts in packed rows, and return their padded mask and their places.

    ``starts`` is true on the first token of each sequence. A sequence that has no answer under
    ``labels``, or no prompt under ``given``, is padding.
    """
    shape, starts = starts.shape, starts.flatten()
    sequence, firsts = starts.cumsum(0) - 1, starts.nonzero()[:, 0]
    if given is not None:
        prompt = torch.as_tensor(given).to(starts).flatten()
    elif labels is None:
        prompt = torch.ones_like(starts)
    else:
        answer = labels.to(starts.device).flatten() != -100
        answers = answer.cumsum(0)
        prompt = answers == (answers - answer.long())[firsts][sequence]
        answered = torch.bincount(sequence[answer], minlength=len(firsts)) > 0
        # A packed sequence's first label is always -100, so one token alone marks no prompt.
        if (torch.bincount(sequence[prompt], minlength=len(firsts))[answered] < 2).any():
            raise InputError(_EMPTY)
        prompt &= answered[sequence] | ~answered.any()
    lengths = torch.bincount(sequence[prompt], minlength=len(firsts))
    if not lengths.any():
        raise InputError(_EMPTY)
    mask = torch.arange(int(lengths.max()), device=starts.device) < lengths[lengths > 0, None]
    places = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, prompt.nonzero())
    owners = ((lengths > 0).cumsum(0) - 1).clamp(min=0)[sequence]
    return mask, Packing(places, owners.view(shape))
