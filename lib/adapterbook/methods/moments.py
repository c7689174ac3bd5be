"""What an optimiser keeps for each entry of a parameter, and how one entry starts afresh."""

from typing import Any

from torch import Tensor

from adapterbook.errors import InputError

#: The optimisers whose state for an entry starts at zero, and so can be started again.
_ADAMS = ("adam", "adamw", "nadam", "radam", "lamb", "ademamix")
_OTHERS = ("sgd", "momentum", "lars", "lion", "adamax", "adagrad", "adadelta")
_KNOWN = (*_ADAMS, "rmsprop", "adafactor", *_OTHERS)
#: The names of that state in torch, Transformers and bitsandbytes.
_MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "variance", "sum", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "state1", "state2"),
}
#: An 8-bit moment holds places in a table of values, which each block of entries scales.
_TABLES, _SCALES = {"state1": "qmap1", "state2": "qmap2"}, ("absmax1", "absmax2")


def kind_of(optimizer: Any) -> str:
    """Return the algorithm of an optimiser, or refuse one whose state cannot be restarted."""
    classes = (parent.__name__.lower() for parent in type(optimizer).__mro__)
    for name in (getattr(optimizer, "optimizer_name", ""), *classes):  # the first is bitsandbytes'
        if name in _KNOWN:
            return name
    raise _refusal(optimizer, "its state")


def moments_of(optimizer: Any, parameter: Tensor) -> list[tuple[Tensor, int]]:
    """Return each tensor of state that has a number for each entry, and what it holds for zero."""
    state, found = optimizer.state.get(parameter, {}), []
    for name, moment in state.items():
        is_tensor = isinstance(moment, Tensor)
        if name not in _MOMENTS:
            single = moment.numel() == 1 if is_tensor else isinstance(moment, int | float)
            if not (single or name in (*_TABLES.values(), *_SCALES)):
                raise _refusal(optimizer, f"its {name!r}")
        elif moment is not None:
            plain = type(moment) is Tensor and moment.shape[-1:] == parameter.shape
            if plain and moment.is_floating_point():
                found.append((moment, 0))
            elif plain and _TABLES.get(name) in state:
                found.append((moment, int(state[_TABLES[name]].abs().argmin())))
            else:
                raise _refusal(optimizer, f"its {name!r}")
    return found


def _refusal(optimizer: Any, what: str) -> InputError:
    return InputError(
        f"LIFT cannot train under {type(optimizer).__name__}, since it cannot carry {what} over "
        "to a new mask. Use Adam, AdamW, Adafactor, Lion, RMSprop or SGD, from torch or "
        "bitsandbytes, or fix the mask with LiftConfig(refresh_every=None)."
    )


def second_moment(optimizer: Any, parameter: Tensor) -> tuple[float, float] | None:
    """Return the second moment's decay in the last step, and the weight of all steps in it.

    That is ``None`` if a second moment that starts late makes no step too long: if there is no
    such average, or at the betas of LIFT's paper, where steps peak at 1.1 times the rate.
    """
    if not (t := int(optimizer.state.get(parameter, {}).get("step", 0))):
        return None
    kind, group = kind_of(optimizer), _group_of(optimizer, parameter)
    if kind == "adafactor":
        return 1 - t ** group.get("decay_rate", group.get("beta2_decay", -0.8)), 1.0
    if kind == "rmsprop":
        decay = group["betas"][0] if "betas" in group else group["alpha"]
    elif kind in _ADAMS and (group["betas"][0] < 0.9 or group["betas"][1] > 0.95):
        decay = group["betas"][1]
    else:
        return None
    return float(decay), 1 - float(decay) ** t


def shorten_step(
    optimizer: Any, parameter: Tensor, late: Tensor, before: Tensor, missed: Tensor
) -> None:
    """Make the last step as long as if each second moment had been corrected for its own age.

    An optimiser counts steps for a whole tensor, so it takes the moment of an entry that joined
    late for smaller than it is: at Adam's default betas, such steps reach 6.6 times the rate.

    Args:
        optimizer: The optimiser that has just stepped.
        parameter: What it has moved.
        late: The entries that joined late.
        before: Their values before that step.
        missed: For each, the weight in its moment of the steps before it joined. It is brought up
            to date in place.
    """
    if (average := second_moment(optimizer, parameter)) is None:
        return
    (decay, whole), group = average, _group_of(optimizer, parameter)
    share = ((1 - missed.mul_(decay)) / whole).clamp_(max=1).sqrt_()
    if group.get("decoupled_weight_decay", kind_of(optimizer) != "rmsprop"):
        before = before * (1 - (group["lr"] or 0) * group.get("weight_decay", 0))
    parameter[late] = before.lerp(parameter[late], share)


def _group_of(optimizer: Any, parameter: Tensor) -> dict[str, Any]:
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
