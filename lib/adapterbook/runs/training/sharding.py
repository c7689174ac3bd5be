"""Full fine-tuning of a large model, sharded over a run's processes by FSDP2.

A sharded twin of the model trains. The model itself holds no weights meanwhile, and gets them back
once the optimiser has gone. So scoring, saving and the head are as they are in one process.
"""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from adapterbook.methods.blocks import stacks
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import process
from adapterbook.runs.training.learner import Learner

#: Up to this many parameters, a copy on each device takes at most 8 GB with its optimiser's state.
LARGEST_COPIED = 500_000_000


def suits(spec: Spec, parameters: int, processes: int) -> bool:
    """Say whether a run is sharded, if its processes have GPUs. Accelerate shards on no CPU."""
    trains_all = METHODS[spec.method.name].trains == "model"
    return trains_all and processes > 1 and parameters > LARGEST_COPIED


def plugin(learner: Learner) -> FullyShardedDataParallelPlugin | None:
    """Return what tells Accelerate to gather one block at a time, if sharding suits the run."""
    core = learner.core
    if not suits(learner.spec, sum(w.numel() for w in core.parameters()), process.ranks()[1]):
        return None
    blocks = {type(block).__name__ for name in stacks(core) for block in core.get_submodule(name)}
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=sorted(blocks),
    )


@contextmanager
def twin(learner: Learner, accelerator: Accelerator) -> Iterator[Learner]:
    """Give a learner with a sharded model, to train in this one's place."""
    weights, sharded = dict(learner.net.named_parameters()), copy.copy(learner)
    parts = learner.core, learner.head
    taken = {id(w): nn.Parameter(w.data, w.requires_grad) for w in weights.values()}
    sharded.core, sharded.head = copy.deepcopy(parts, taken)
    del taken
    for weight in weights.values():
        weight.data = weight.new_zeros(()).expand(weight.shape)
    # Accelerate would put the embeddings apart, which fails where more layers share them, as in T5.
    hidden: Any = dict.fromkeys(("get_input_embeddings", "get_output_embeddings"), lambda: None)
    with patch.multiple(sharded.core, create=True, **hidden):
        sharded.net = sharded.model = accelerator.prepare(sharded.core)
    sharded.keeps_casts = False  # they would add up to the whole model in bf16

    @torch.no_grad()
    def gather(device: torch.device | str | None) -> None:
        for name, part in sharded.net.named_parameters():
            whole = part.full_tensor()
            if device:
                weights[name].data = whole.to(device, copy=True)  # without the shards' padding
        for name, buffer in sharded.net.named_buffers():
            learner.net.get_buffer(name).copy_(buffer)

    before = learner.gather
    learner.gather = lambda: gather(None if process.ranks()[0] else "cpu")
    try:
        yield sharded
        gc.collect()  # the optimiser
        gather(learner.device)
    finally:
        learner.gather = before
        vars(sharded).clear()


def sharded_like(state: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Cut the moments in a checkpoint's optimiser state as the optimiser's weights are cut."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]

    def cut(value: Any, weight: torch.Tensor) -> Any:
        if isinstance(weight, DTensor) and value.ndim:
            return distribute_tensor(value, weight.device_mesh, weight.placements)
        return value

    moments = state["state"].items()
    found = {at: {name: cut(v, weights[at]) for name, v in own.items()} for at, own in moments}
    return {**state, "state": found}
