"""The training loop, which every method and every kind of task shares."""

import gc
import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed
from numpy.random import RandomState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import adapterbook as ab
from adapterbook.errors import InputError
from adapterbook.methods.stepping import progress_of
from adapterbook.runs.registry import resolve
from adapterbook.runs.spec import Training
from adapterbook.runs.training import adapting, process, sharding
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.learner import Diverged, Learner

#: Called after each step with the steps done, that step's logs, and the optimiser.
OnStep = Callable[[int, dict[str, Any], Optimizer], None]
_POOL = 50  # batches sorted together


def fit(
    learner: Learner,
    examples: Examples,
    on_step: OnStep,
    *,
    start: int = 0,
    optimizer_state: dict[str, Any] | None = None,
) -> None:
    """Train the learner's current task with a fresh optimiser, or go on from step ``start``.

    Raises:
        Diverged: The loss or the weights stopped being finite.
    """
    accelerator = Accelerator(
        cpu=learner.spec.device == "cpu",
        mixed_precision="no",  # the learner does its own
        fsdp_plugin=sharding.plugin(learner),
        # CoTo and PFD leave adapters out of a step.
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        ],
    )
    try:
        with sharding.twin(learner, accelerator) if accelerator.is_fsdp2 else nullcontext() as twin:
            _take_steps(twin or learner, accelerator, examples, on_step, start, optimizer_state)
    except torch.linalg.LinAlgError:  # a method met the bad weights before the loss did
        _check_weights(learner)
        raise
    finally:
        if process.ranks()[1] > 1:  # neither DDP's hooks nor the shards may last into the next task
            del accelerator
            gc.collect()
    _check_weights(learner)


def _take_steps(
    learner: Learner,
    accelerator: Accelerator,
    examples: Examples,
    on_step: OnStep,
    start: int,
    optimizer_state: dict[str, Any] | None,
) -> None:
    spec, training = learner.spec, learner.spec.training
    rank, world = process.ranks()
    if training.batch_size < world:
        raise InputError("batch_size must be at least the number of processes.")
    parts = min(training.accumulate, training.batch_size // world)  # so that every rank has a row
    seed = spec.seed % 2**32
    set_seed(seed)
    batches = plan(examples.lengths(), training.steps, training.batch_size, (seed, learner.task))
    targets = examples.targets()

    optimizer = optimizer_for(learner)
    schedule = LambdaLR(optimizer, lambda step: rate(training, start + step))
    if optimizer_state is not None:
        optimizer.load_state_dict(sharding.sharded_like(optimizer_state, optimizer))
    progress_of(optimizer)["done"] = start

    # From here on, optimizer.step() also draws CoTo's gates, refreshes LIFT's mask, and so on.
    attachment = ab.attach(learner.net, optimizer, training.steps, adapting.gates(spec))
    if learner.driver:
        attachment.drive(learner.driver)

    net = learner.net if accelerator.is_fsdp2 else accelerator.prepare(learner.net)
    net.train().zero_grad()
    # Walking a small model's modules at every step would take a fifth of the step.
    weights = list(net.parameters())
    learner.core.config.use_cache = False
    try:
        for step in range(start, training.steps):
            # Each step is seeded afresh, so that a checkpoint needs no generator's state.
            process.reseed(spec.seed, "step", learner.task, rank, step)
            losses = []
            for index, part in enumerate(np.array_split(batches[step], parts), 1):
                mine = np.array_split(part, world)[rank]
                batch = learner.on_device(learner.collate([examples.rows[at] for at in mine]))
                # Micro-batches and ranks are averaged, so each is weighted by its size.
                share = targets[mine].sum() / targets[batches[step]].sum()
                # Under FSDP, a rank that waited with its gradients would hold all of them.
                syncs = index == parts or accelerator.is_fsdp2
                with nullcontext() if syncs else accelerator.no_sync(net):
                    loss = learner.loss(net, batch) * float(share * parts * world)
                    accelerator.backward(loss / parts)
                losses.append(loss.detach())

            # With no limit this only turns a norm that overflows into NaN, which ends the run.
            accelerator.clip_grad_norm_(weights, training.clip or math.inf)
            optimizer.step()
            schedule.step()
            for weight in weights:
                weight.grad = None

            mean_loss = accelerator.reduce(torch.stack(losses).mean(), "mean").item()
            stats = {f"adapterbook/{name}": value for name, value in attachment.stats().items()}
            on_step(step + 1, {"loss": mean_loss, **stats}, optimizer)
            if not math.isfinite(mean_loss):
                raise Diverged
    finally:
        attachment.remove()


def _check_weights(learner: Learner) -> None:
    if not all(weight.isfinite().all() for weight in learner.trainable()):
        raise Diverged


def plan(lengths: np.ndarray, steps: int, batch_size: int, seed: tuple[int, ...]) -> np.ndarray:
    """Return the rows of every step, shape ``(steps, batch_size)``.

    Each epoch is shuffled and cut into pools. A pool is sorted by length before it is cut into
    batches, which spares most padding, and the batches are shuffled again. The rows that do not
    fill a batch sit that epoch out.
    """
    random = RandomState(seed)
    size = max(len(lengths) // batch_size, 1) * batch_size
    batches: list[np.ndarray] = []
    while len(batches) < steps:
        order = np.resize(random.permutation(len(lengths)), size)
        pool = np.arange(size) // (_POOL * batch_size)
        order = order[np.lexsort((lengths[order], pool))]
        batches.extend(random.permutation(order.reshape(-1, batch_size)))
    return np.array(batches[:steps], dtype=int).reshape(steps, batch_size)


def rate(training: Training, step: int) -> float:
    """Return the share of the learning rate that a step uses, counting from zero."""
    warmup = math.ceil(training.warmup * training.steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (step - warmup) / max(training.steps - warmup, 1)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shares[training.schedule]


def optimizer_for(learner: Learner) -> Optimizer:
    """Build a fresh optimiser for the current task. Checkpoints rely on its groups' order."""
    training, method = learner.spec.training, learner.method
    head = {id(weight) for weight in learner.head.weights()}

    def learning_rate(name: str, weight: torch.Tensor) -> float:
        if id(weight) in head:
            return training.head_lr or training.lr
        for pattern, setting in method.rate_groups.items():
            if re.search(pattern, name):
                if isinstance(setting, str):
                    return getattr(training, setting) or training.lr
                return setting * training.lr
        return training.lr

    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, weight in learner.net.named_parameters():
        if weight.requires_grad:
            spared = name.endswith("bias") or "norm" in name.lower() or "ln_" in name
            decay = 0.0 if spared else training.weight_decay
            groups.setdefault((learning_rate(name, weight), decay), []).append(weight)
    listed = [
        {"params": weights, "lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]
    if method.optimizer:
        return resolve(method.optimizer)(learner.net, listed, training.betas)
    if training.optimizer == "sgd":
        return torch.optim.SGD(listed, momentum=training.betas[0])
    return torch.optim.AdamW(listed, betas=training.betas, fused=True)
