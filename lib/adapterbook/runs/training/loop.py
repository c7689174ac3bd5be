"""Trains one task, on the Transformers ``Trainer``."""

import gc
import math
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from adapterbook.errors import InputError
from adapterbook.runs.spec import Training
from adapterbook.runs.training import adapting, process
from adapterbook.runs.training.encoding import Examples
from adapterbook.runs.training.learner import Diverged, Learner

#: Called after each step with the steps done, that step's logs, and the optimiser.
OnStep = Callable[[int, dict[str, Any], Optimizer], None]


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
    spec, training = learner.spec, learner.spec.training
    if training.batch_size < training.accumulate * process.ranks()[1]:
        raise InputError("batch_size must be at least accumulate times the number of processes.")
    optimizer = optimizer_for(learner)
    schedule = LambdaLR(optimizer, lambda step: rate(training, start + step))
    with (
        tempfile.TemporaryDirectory() as scratch
    ):  # the Trainer insists on one, and leaves it empty
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=training.steps,
            gradient_accumulation_steps=training.accumulate,
            max_grad_norm=training.clip or 0.0,
            seed=spec.seed % 2**32,
            use_cpu=spec.device == "cpu",
            ddp_find_unused_parameters=True,  # CoTo and PFD leave adapters out of a step
            ddp_broadcast_buffers=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # several GPUs take several processes
        trainer = _Trainer(
            learner,
            _MicroBatches(learner, examples, start),
            args=arguments,
            optimizers=(optimizer, schedule),
            callbacks=[
                _Resume(optimizer, start, optimizer_state),
                adapting.callback(spec),
                _Report(learner, optimizer, on_step),
            ],
        )
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
        except torch.linalg.LinAlgError:  # a method met the bad weights before the loss did
            _check_weights(learner)
            raise
        finally:
            del trainer
            if process.ranks()[1] > 1:
                gc.collect()  # the old wrapper's gradient hooks must not outlive it
    _check_weights(learner)


def _check_weights(learner: Learner) -> None:
    if not all(weight.isfinite().all() for weight in learner.trainable()):
        raise Diverged


def rate(training: Training, step: int) -> float:
    """Return the share of the learning rate that a step uses, counting from zero."""
    warmup = math.ceil(training.warmup * training.steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (step - warmup) / max(training.steps - warmup, 1)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shares[training.schedule]


def optimizer_for(learner: Learner) -> Optimizer:
    """Build a fresh optimiser for the learner's current task."""
    training = learner.spec.training
    head = {id(weight) for weight in learner.head.weights()}
    own_rates = {r"\balpha$": training.alpha_lr, r"\.query\.\d\.": training.router_lr}
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, weight in learner.net.named_parameters():
        if weight.requires_grad:
            own = next((lr for pattern, lr in own_rates.items() if re.search(pattern, name)), None)
            lr = (training.head_lr if id(weight) in head else own) or training.lr
            spared = name.endswith("bias") or "norm" in name.lower() or "ln_" in name
            groups.setdefault((lr, 0.0 if spared else training.weight_decay), []).append(weight)
    listed = [
        {"params": weights, "lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]
    if learner.method.optimizer:
        return resolve_name(learner.method.optimizer)(learner.net, listed, training.betas)
    if training.optimizer == "sgd":
        return torch.optim.SGD(listed, momentum=training.betas[0])
    return torch.optim.AdamW(listed, betas=training.betas, fused=True)


class _MicroBatches(torch.utils.data.Dataset[dict[str, Any]]):
    """This rank's part of each step, with its share of the step's examples or answer tokens."""

    def __init__(self, learner: Learner, examples: Examples, start: int) -> None:
        spec = learner.spec
        self.learner, self.rows, self.accumulate = learner, examples.rows, spec.training.accumulate
        self.counts = np.array([len(row.get("answer", [0])) for row in examples.rows])
        seed = (spec.seed % 2**32, learner.task)
        self.steps = plan(examples.lengths(), spec.training.steps, spec.training.batch_size, seed)
        self.steps = self.steps[start:]

    def __len__(self) -> int:
        return len(self.steps) * self.accumulate

    def __getitem__(self, index: int) -> dict[str, Any]:
        rank, world = process.ranks()
        step = self.steps[index // self.accumulate]
        part = np.array_split(step, self.accumulate)[index % self.accumulate]
        mine = np.array_split(part, world)[rank]
        # The Trainer averages over micro-batches and ranks, as though all were equally large.
        share = self.counts[mine].sum() / self.counts[step].sum() * self.accumulate * world
        return {**self.learner.collate([self.rows[at] for at in mine]), "share": float(share)}


class _Trainer(Trainer):
    def __init__(self, learner: Learner, batches: _MicroBatches, **arguments: Any) -> None:
        super().__init__(model=learner.net, train_dataset=batches, **arguments)
        self.learner = learner
        self.losses: list[torch.Tensor] = []
        self.model_accepts_loss_kwargs = False

    def get_train_dataloader(self) -> DataLoader[dict[str, Any]]:
        return DataLoader(self.train_dataset, batch_size=None)

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        batch = dict(inputs)
        share = batch.pop("share")
        loss = self.learner.loss(model, batch) * share
        self.losses.append(loss.detach())
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # the Trainer's own mean counts the steps before a restart too
            logs["loss"] = self.accelerator.reduce(torch.stack(self.losses).mean(), "mean").item()
            self.losses.clear()
        super().log(logs, *args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # counting them walks every parameter at every step


class _Resume(TrainerCallback):
    """Puts the optimiser and the step count back, before the methods' callback reads them."""

    def __init__(self, optimizer: Optimizer, start: int, state: dict[str, Any] | None) -> None:
        self.optimizer, self.start, self.saved = optimizer, start, state

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self.start
        if self.saved is not None:
            self.optimizer.load_state_dict(self.saved)


class _Report(TrainerCallback):
    """Seeds each step afresh, so that no generator's state need be saved, and reports its end."""

    def __init__(self, learner: Learner, optimizer: Optimizer, on_step: OnStep) -> None:
        seed, self.optimizer, self.on_step = learner.spec.seed, optimizer, on_step
        self.reseed = partial(process.reseed, seed, "step", learner.task, process.ranks()[0])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reseed(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            kept = {name: logs[name] for name in logs if name.startswith("adapterbook/")}
            self.on_step(state.global_step, {"loss": logs["loss"], **kept}, self.optimizer)
            if not math.isfinite(logs["loss"]):
                raise Diverged


_POOL = 50  # batches sorted together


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
