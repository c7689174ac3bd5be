"""The methods under Transformers' ``Trainer``."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_callback import TrainerCallback

from adapterbook.errors import InputError
from adapterbook.methods.base import distributed, generator
from adapterbook.methods.bridge import method_of
from adapterbook.methods.coto import CoTo, remove_gates
from adapterbook.methods.pfd import PFD
from adapterbook.methods.sharding import expect_sharding
from adapterbook.methods.stepping import Attachment, attach, check_whole, progress_of, unwrapped


class Callback(TrainerCallback):
    """Drive LIFT's refreshes, AdaMSS's freezing or CoTo's gates in ``Trainer``.

    Under SD-LoRA and PFD it sets the head from the training data, and after a later task leaves the
    model in eval mode. It is harmless on any other model. What the method is doing is added to
    ``state.log_history``, under keys that start with ``adapterbook/``. Only later callbacks see
    them in their logs.

    Args:
        coto: Gates for the adapter, if :class:`CoTo` suits it.
    """

    def __init__(self, coto: CoTo | None = None) -> None:
        self._coto = coto
        self._attachment: Attachment | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # DistributedDataParallel, which comes next, needs the same shapes on all ranks.
        if distributed() and (method := method_of(kwargs["model"])) is not None:
            method.initialise()
            method.agree()
        if self._coto is not None or method_of(kwargs["model"]) is not None:
            expect_sharding(kwargs["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer, coto = kwargs["model"], unwrapped(kwargs["optimizer"]), self._coto
        if coto is None and method_of(model) is None:
            remove_gates(model)
            return
        check_whole(bool(args.n_gpu > 1 or args.deepspeed))
        _check_packing(model, args)
        if isinstance(coto, CoTo) and coto.seed is None:
            coto = replace(coto, seed=args.seed)
        if state.global_step == 0:  # a Trainer that trains again keeps its optimiser
            progress_of(optimizer).update(done=0, memory={})
        progress_of(optimizer, done=state.global_step)
        if (head := _head(model)) is not None:
            # A stream is sampled as it trains, since it may not come twice. That needs its labels.
            stream = isinstance(kwargs["train_dataloader"].dataset, IterableDataset)
            if not stream or args.label_smoothing_factor:
                _set_head(head, kwargs["train_dataloader"], args, state.max_steps)
        self._attachment = attach(model, kwargs["optimizer"], state.max_steps, coto)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment is not None and "loss" in kwargs["logs"]:
            stats = {f"adapterbook/{k}": value for k, value in self._attachment.stats().items()}
            kwargs["logs"].update(stats)
            state.log_history[-1].update(stats)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment is not None:
            self._attachment.remove()
            self._attachment = None
        if (head := _head(kwargs["model"])) is not None:
            if head.blind and not head.labelled:  # a stream, under a loss of the user's own
                _set_head(head, kwargs["train_dataloader"], args, state.max_steps)
            head.finish()
            if head.start:  # in train mode it would go on leaving out the old classes
                kwargs["model"].eval()


def _check_packing(model: Any, args: Any) -> None:
    cuts = getattr(args, "packing", False) and args.packing_strategy != "bfd"
    if cuts and isinstance(method_of(model), PFD):
        raise InputError(
            f"packing_strategy={args.packing_strategy!r} cuts answers off from their prompts, by "
            "which PFD routes them. Use packing_strategy='bfd'."
        )


def _head(model: Any) -> Any:
    head = getattr(method_of(model), "head", None)
    return None if head is None or head.output is None else head


def _set_head(head: Any, loader: Any, args: Any, steps: int) -> None:
    """Show a head the training data, in one shuffled order on every rank and at every resume."""
    loader, size = getattr(loader, "base_dataloader", loader), args.per_device_train_batch_size
    order, most = None, steps * args.gradient_accumulation_steps
    if not isinstance(data := loader.dataset, IterableDataset):
        order, most = torch.randperm(len(data), generator=generator(0, "sample")).tolist(), None

    def batches() -> Iterator[Any]:  # starting a loader draws a seed, so it waits for `fill`
        yield from DataLoader(data, size, sampler=order, collate_fn=loader.collate_fn)

    sample = head.new_sample()
    pooled, sample.pooled = sample.pooled, False
    sample.fill(islice(batches(), most))
    sample.pooled = pooled
    head.take(sample, args.label_smoothing_factor)
