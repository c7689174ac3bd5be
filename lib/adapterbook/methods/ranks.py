"""Give all processes the adapter of the first."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from adapterbook.methods.base import distributed


def take_from_first_rank(updates: Iterable[nn.Module]) -> None:
    """Load the first rank's tensors, whatever their sizes, into every other rank's updates."""
    for update in updates if distributed() else ():
        state = {name: of_first_rank(tensor) for name, tensor in update.state_dict().items()}
        if dist.get_rank() > 0:
            update.load_state_dict(state)


def of_first_rank(own: Tensor) -> Tensor:
    """Return what the first rank has in place of this tensor."""
    if not distributed():
        return own
    device = "cuda" if own.is_cpu and dist.get_backend() == "nccl" else own.device
    dist.broadcast(shape := torch.tensor(own.shape, dtype=torch.long, device=device), src=0)
    if dist.get_rank() == 0:
        tensor = own.to(device).contiguous()
    else:
        tensor = own.new_empty(shape.tolist(), device=device)
    if tensor.numel():
        dist.broadcast(tensor, src=0)
    return tensor
