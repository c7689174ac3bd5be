"""A frozen vision transformer, with every place open at which a baseline acts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from adapterbook.errors import InputError
from adapterbook.methods.base import precise

#: By site, such as ``value_3`` or ``mlp_0``: what to add to that part's output, given its input.
Changes = Mapping[str, Callable[[Tensor], Tensor]]
#: By block: rows to put before its keys, then as many for its values. Shape ``(batch, rows, d)``.
Prefixes = Mapping[int, Tensor]
_ROLES = ("query", "key", "value")


class Backbone(nn.Module):
    """The body of a ViT or DINOv2 classifier.

    Its feature is what the model's own head reads, so that all methods are scored on the same one:
    the class token, and in DINOv2 the mean of the patches beside it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        kind = model.config.model_type
        if kind not in ("vit", "dinov2"):
            raise InputError(f"This baseline needs a ViT or DINOv2 model, not {kind}.")
        self.net: Any = model.base_model.requires_grad_(False)
        self.dino = kind == "dinov2"
        self.blocks = list(self.net.encoder.layer if self.dino else self.net.layers)
        self.width, self.heads = model.config.hidden_size, model.config.num_attention_heads
        self.features = model.classifier.in_features
        self.checkpointing = False

    def sites(self, *roles: str) -> list[str]:
        """Name the places of some roles, in every block."""
        return [f"{role}_{index}" for index in range(len(self.blocks)) for role in roles]

    def projection(self, site: str) -> nn.Linear:
        """Return the query, key or value layer at a site."""
        role, index = site.split("_")
        return getattr(self.blocks[int(index)].attention, f"{role[0]}_proj")

    def forward(
        self,
        pixels: Tensor,
        changes: Changes | None = None,
        prefixes: Prefixes | None = None,
        prompts: Tensor | None = None,
    ) -> Tensor:
        """Return each image's feature.

        ``prompts`` are further input tokens. The mean of their outputs stands for the class token.
        """
        dtype = self.net.layernorm.weight.dtype
        with torch.autocast(pixels.device.type, torch.bfloat16, dtype == torch.bfloat16):
            h = self.net.embeddings(pixels.to(dtype))
            patches = h.shape[1] - 1
            if prompts is not None:
                h = torch.cat([prompts.to(h), h], dim=1)
            for index in range(len(self.blocks)):
                block = partial(self._block, index, changes or {}, (prefixes or {}).get(index))
                saving = self.checkpointing and torch.is_grad_enabled()
                h = checkpoint(block, h, use_reentrant=False) if saving else block(h)
            h = precise(self.net.layernorm(h))
        first = h[:, 0] if prompts is None else h[:, : prompts.shape[1]].mean(dim=1)
        return torch.cat([first, h[:, -patches:].mean(dim=1)], dim=1) if self.dino else first

    def _block(self, index: int, changes: Changes, prefix: Tensor | None, h: Tensor) -> Tensor:
        block = self.blocks[index]

        def changed(role: str, x: Tensor, y: Tensor) -> Tensor:
            site = f"{role}_{index}"
            return y + changes[site](x).to(y) if site in changes else y

        x = block.norm1(h) if self.dino else block.layernorm_before(h)
        q, k, v = (changed(role, x, self.projection(f"{role}_{index}")(x)) for role in _ROLES)
        if prefix is not None:
            keys, values = prefix.to(k).expand(len(h), -1, -1).tensor_split(2, dim=1)
            k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        mixed = block.attention.o_proj(mixed)
        h = h + (block.layer_scale1(mixed) if self.dino else mixed)
        y = block.mlp(block.norm2(h) if self.dino else block.layernorm_after(h))
        return h + changed("mlp", h, block.layer_scale2(y) if self.dino else y)
