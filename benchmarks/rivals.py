"""Plain versions of the methods, written the way their authors describe them."""

import copy
from typing import Any

import torch
from peft import AdamssConfig, get_peft_model
from torch import Tensor, nn

from adapterbook.methods.bridge import adapted_modules, method_of


class LoopedSDLora(nn.Module):
    """SD-LoRA as a loop over tasks, which works out each norm at every call."""

    def __init__(self, base: nn.Module, update: Any, alpha: Tensor) -> None:
        super().__init__()
        ranks = update.ranks[:-1].tolist()
        downs, ups = update.old_A.split(ranks), update.old_B.split(ranks, dim=1)
        self.old = [(A.contiguous(), B.contiguous()) for A, B in zip(downs, ups, strict=True)]
        self.base, self.A, self.B, self.alpha = base, update.A, update.B, alpha

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        for k, (A, B) in enumerate(self.old):
            y = y + self.alpha[k] / (A.norm() * B.norm()) * (x @ A.T @ B.T)
        return y + self.alpha[-1] * (x @ self.A.T @ self.B.T)


def looped_sd_lora(model: Any) -> Any:
    """Return a copy of an SD-LoRA model that loops over its tasks."""
    method = method_of(copy.deepcopy(model))
    for name, update in method.updates.items():
        method.model.set_submodule(
            name, LoopedSDLora(method.bases[name], update, method.first.alpha)
        )
    return method.model


@torch.no_grad()
def peft_adamss(model: Any, base: Any) -> Any:
    """Give PEFT's own AdaMSS, on ``base``, the subspaces and factors of ours."""
    method = method_of(model)
    config = AdamssConfig(
        r=len(method.first.basis),
        num_subspaces=method.config.subspaces,
        subspace_rank=method.config.r,
        target_modules=list(method.updates),
        modules_to_save=method.config.modules_to_save,
    )
    twin = get_peft_model(base, config)
    for name, layer in adapted_modules(twin).items():
        update = method.updates[name]
        rows = [(update.groups == k).nonzero()[:, 0] for k in range(len(update.ranks))]
        downs = update.B.view(len(update.owners), -1).split(update.ranks.tolist())
        ups = update.stacked()[1].split(update.ranks.tolist(), dim=1)
        layer.adamss_newB["default"] = update.basis
        layer.scatter_index["default"] = torch.cat(rows)
        for k, own in enumerate(rows):
            layer.adamss_A["default"][k].data = downs[k].clone()
            layer.adamss_B["default"][k].data = ups[k][own]
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "modules_to" in k}, False)
    return twin
