"""CLIP-LoRA's augmentation, on a whole batch at once."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

_AREA = (0.08, 1.0)
_ASPECT = math.log(4 / 3)


def crop_and_flip(pixels: Tensor) -> Tensor:
    """Stretch a random rectangle of each image to its full size, and mirror half of them."""
    area, aspect, across, down, side = torch.rand(5, len(pixels))
    area = _AREA[0] + (_AREA[1] - _AREA[0]) * area
    aspect = (_ASPECT * (2 * aspect - 1)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    maps = torch.zeros(len(pixels), 2, 3)
    maps[:, 0, 0], maps[:, 1, 1] = torch.where(side < 0.5, -width, width), height
    maps[:, 0, 2], maps[:, 1, 2] = (1 - width) * (2 * across - 1), (1 - height) * (2 * down - 1)
    grid = affine_grid(maps.to(pixels), list(pixels.shape), align_corners=False)
    return grid_sample(pixels, grid, "bicubic", padding_mode="border", align_corners=False)
