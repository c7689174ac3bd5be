"""The methods under Transformers' ``Trainer``."""

from dataclasses import replace
from typing import Any

from transformers.trainer_callback import TrainerCallback

from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.methods.coto import CoTo, remove_gates
from adapterbook.methods.stepping import Attachment, attach, progress_of, unwrapped


class Callback(TrainerCallback):
    """Drive LIFT's refreshes, AdaMSS's freezing or CoTo's gates in ``Trainer``.

    It is harmless on any other model. What the method is doing is added to ``state.log_history``,
    under keys that start with ``adapterbook/``. Only later callbacks see them in their logs.

    Args:
        coto: Gates for the adapter, if :class:`CoTo` suits it.
    """

    def __init__(self, coto: CoTo | None = None) -> None:
        self._coto = coto
        self._attachment: Attachment | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer, coto = kwargs["model"], unwrapped(kwargs["optimizer"]), self._coto
        if coto is None and method_of(model) is None:
            remove_gates(model)
            return
        if args.n_gpu > 1 or args.fsdp or args.deepspeed:
            raise InputError(
                "These methods do not run under DataParallel, FSDP or DeepSpeed. Start one process "
                "for each GPU with torchrun or accelerate launch, or make only one GPU visible."
            )
        if isinstance(coto, CoTo) and coto.seed is None:
            coto = replace(coto, seed=args.seed)
        if state.global_step == 0:  # a Trainer that trains again keeps its optimiser
            progress_of(optimizer).update(done=0, memory={})
        progress_of(optimizer, done=state.global_step)
        self._attachment = attach(model, optimizer, state.max_steps, coto)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment is not None and "loss" in kwargs["logs"]:
            stats = {f"adapterbook/{k}": value for k, value in self._attachment.stats().items()}
            kwargs["logs"].update(stats)
            state.log_history[-1].update(stats)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment is not None:
            self._attachment.remove()
            self._attachment = None
