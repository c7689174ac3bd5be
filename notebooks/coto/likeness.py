"""How far generated pictures lie from real ones, as a vision transformer sees them.

These are the formulas of FID (Heusel et al., 2017) and LPIPS (Zhang et al., 2018) on another
network, so their values cannot be compared with published ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from adapterbook.errors import InputError
from adapterbook.runs.training import encoding, models

_DEPTHS = 5  # layers that the perceptual distance reads, as in LPIPS
_BATCH = 8


class Features(NamedTuple):
    """What a network makes of a set of pictures."""

    #: Each picture's class token, shape ``(pictures, width)``.
    whole: Tensor
    #: The set's mean of each patch's unit-length features, shape ``(layers, patches, width)``.
    patches: Tensor


def frechet(first: Tensor, second: Tensor) -> float:
    r"""Return the Fréchet distance between Gaussians fitted to two sets of rows.

    It is :math:`\|\mu_1 - \mu_2\|^2 + \mathrm{tr}(\Sigma_1 + \Sigma_2 - 2\sqrt{\Sigma_1\Sigma_2})`.
    With :math:`\Sigma_i = X_i^\top X_i`, the root's trace is the sum of the singular values of
    :math:`X_1 X_2^\top`. That stays exact with fewer rows than columns.
    """
    first, second = first.double(), second.double()
    x, y = ((rows - rows.mean(dim=0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    spread = x.square().sum() + y.square().sum() - 2 * torch.linalg.svdvals(x @ y.T).sum()
    return float((first.mean(dim=0) - second.mean(dim=0)).square().sum() + spread)


def perceptual(first: Tensor, second: Tensor) -> float:
    r"""Return LPIPS with equal channel weights, averaged over all pairs from two sets.

    For unit vectors :math:`\|a - b\|^2 = 2 - 2 a \cdot b`, so the sets' means are enough.
    """
    return float((2 - 2 * (first * second).sum(dim=2)).mean(dim=1).sum())


class Viewer:
    """A frozen vision transformer, which sees every picture at ``size`` pixels."""

    def __init__(self, name: str, size: int | None, device: torch.device) -> None:
        base = models.load_base(name, "image_classification", ("first", "second"))
        if base.model.config.model_type not in models.RESIZABLE:
            raise InputError(f"{name} is not a ViT, DeiT or DINOv2. Choose another network.")
        self.inputs = encoding.Images(base.processor, base.model.config, size)
        models.fit_positions(base.model, self.inputs.size)
        self.patches = (self.inputs.size // base.model.config.patch_size) ** 2
        self.model, self.revision = base.model.base_model.to(device).eval(), base.revision

    @torch.no_grad()
    def features(self, pictures: Tensor) -> Features:
        """Look at pictures whose values run from -1 to 1."""
        inputs, whole, patches = self.inputs, [], torch.zeros(())
        for some in pictures.split(_BATCH):
            pixels = interpolate((some + 1) / 2, inputs.size, mode="bicubic", antialias=True)
            pixels = (pixels.clamp(0, 1) - inputs.mean) / inputs.std
            seen = self.model(pixels.to(self.model.device), output_hidden_states=True)
            whole.append(seen.last_hidden_state[:, 0].cpu())
            depths = torch.linspace(1, len(seen.hidden_states) - 1, _DEPTHS).round().int().unique()
            layers = torch.stack([seen.hidden_states[at][:, -self.patches :] for at in depths])
            patches = patches + normalize(layers, dim=-1).sum(dim=1).cpu()
        return Features(torch.cat(whole), patches / len(pictures))
