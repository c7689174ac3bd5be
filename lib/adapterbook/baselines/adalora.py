"""What drives PEFT's AdaLoRA (Zhang et al., ICLR 2023) in a run."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from peft import AdaLoraConfig

from adapterbook.methods.base import Driver, Step
from adapterbook.methods.bridge import adapted_modules
from adapterbook.methods.options import NonNegative, check_fields

_AVERAGES = ("ipt", "exp_avg_ipt", "exp_avg_unc")


@dataclass
class Allocator(Driver):
    """Keeps AdaLoRA's factors orthogonal, and prunes its ranks.

    PEFT adds the penalty only for some kinds of model, so its gradient is added here for all.
    Pruned ranks stay in the saved file, as zeros.

    Args:
        orthogonality: The weight of that penalty.
    """

    orthogonality: NonNegative = 0.5

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def configure(cls, options: dict[str, Any], steps: int) -> dict[str, Any]:
        """Lower the rank between 10% and 80% of the steps, from a start above the target."""
        times = {"tinit": steps // 10, "tfinal": steps // 5, "deltaT": max(1, steps // 50)}
        # PEFT cannot prune in the first step, before it has any scores.
        options = {"total_step": max(steps, 2), **times, **options}
        target = options.get("target_r", AdaLoraConfig.target_r)
        if isinstance(target, int) and target > options.get("init_r", AdaLoraConfig.init_r):
            options["init_r"] = target * 3 // 2  # the authors' ratio
        return options

    def before_update(self, step: Step) -> None:
        layers = adapted_modules(self.model).values()
        downs = [A for layer in layers for A in layer.lora_A.values()]
        ups = [B for layer in layers for B in layer.lora_B.values()]
        grams = [*(A @ A.T for A in downs), *(B.T @ B for B in ups)]
        penalty = torch.stack([(gram - torch.eye(len(gram)).to(gram)).norm() for gram in grams])
        grads = torch.autograd.grad(self.orthogonality * penalty.mean(), [*downs, *ups])
        for factor, grad in zip([*downs, *ups], grads, strict=True):
            factor.grad += grad

    def after_update(self, step: Step) -> None:
        # The allocator's state lives with the optimiser's, so that a checkpoint holds it.
        memory, model = step.memory, cast(Any, self.model)
        allocator, config = model.base_model.rankallocator, model.active_peft_config
        for name in _AVERAGES:
            averages = memory.get(name, {}).items()
            setattr(allocator, name, {key: value.to(model.device) for key, value in averages})
        config.rank_pattern = memory.get("pattern")
        model.base_model.update_and_allocate(step.done + 1)
        memory.update({name: getattr(allocator, name) for name in _AVERAGES})
        memory["pattern"], config.rank_pattern = config.rank_pattern, None
