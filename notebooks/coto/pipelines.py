"""The two kinds of diffusion model, behind the same few methods."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.runs.training.encoding import Batch


class Pipeline:
    r"""A U-Net that predicts the noise in a picture, with all that stays frozen around it.

    Pictures have the shape ``(count, 3, size, size)`` and values from -1 to 1.

    Attributes:
        signal: :math:`\bar\alpha_t`, the picture's share of the variance at each level of noise.
        weights: What the loss at each level counts for. Their mean is 1.
    """

    def __init__(self, unet: Any, scheduler: Any, size: int, shrinks: int = 1) -> None:
        if (predicts := scheduler.config.prediction_type) != "epsilon":
            raise InputError(f"This model predicts {predicts}. Choose one that predicts noise.")
        self.unet, self.scheduler, self.size = unet, scheduler, size
        #: The side of a picture must be a multiple of this.
        self.stride = shrinks * 2 ** (len(unet.config.block_out_channels) - 1)
        self.signal: Tensor = scheduler.alphas_cumprod.clone()
        self.weights = torch.ones_like(self.signal)

    def to(self, device: torch.device) -> None:
        """Move every part."""
        self.unet.to(device)

    def encode(self, picture: Tensor, prompt: str) -> Batch:
        """Return what is noised, under ``clean``, and the U-Net's conditions, for one picture."""
        raise NotImplementedError

    def denoise(self, net: nn.Module, noisy: Tensor, levels: Tensor, batch: Batch) -> Tensor:
        """Predict the noise with ``net``, which is the U-Net as Accelerate wrapped it."""
        raise NotImplementedError

    def sample(self, prompt: str, generators: Sequence[torch.Generator], steps: int) -> Tensor:
        """Make one picture from each generator's noise."""
        raise NotImplementedError


class Pixels(Pipeline):
    r"""An unconditional model of pixels (Ho et al., 2020), sampled by DDIM. It ignores prompts.

    With no prompt to steer it, what it draws is settled under heavy noise, where the plain loss is
    next to zero. So a level counts for :math:`1 / \bar\alpha_t`, which gives the loss on the
    velocity (Salimans and Ho, 2022), up to a cap.
    """

    _CAP = 100.0

    def __init__(self, unet: Any, scheduler: Any) -> None:
        super().__init__(unet, scheduler, unet.config.sample_size)
        weights = self.signal.reciprocal().clamp(max=self._CAP)
        self.weights = weights / weights.mean()

    def encode(self, picture: Tensor, prompt: str) -> Batch:
        return {"clean": picture}

    def denoise(self, net: nn.Module, noisy: Tensor, levels: Tensor, batch: Batch) -> Tensor:
        return net(noisy, levels, return_dict=False)[0]

    def sample(self, prompt: str, generators: Sequence[torch.Generator], steps: int) -> Tensor:
        noise = [torch.randn(3, self.size, self.size, generator=each) for each in generators]
        pictures = torch.stack(noise).to(self.unet.device)
        self.scheduler.set_timesteps(steps)
        for level in self.scheduler.timesteps:
            guess = self.denoise(self.unet, pictures, level, {}).float()
            step = self.scheduler.step(guess, level, pictures, use_clipped_model_output=True)
            pictures = step.prev_sample
        return pictures


class Latents(Pipeline):
    """Stable Diffusion XL (Podell et al., 2023), with its own sampler and guidance."""

    def __init__(self, parts: Any) -> None:
        shrinks = parts.vae_scale_factor
        super().__init__(parts.unet, parts.scheduler, parts.default_sample_size * shrinks, shrinks)
        self.parts = parts
        parts.set_progress_bar_config(disable=True)

    def to(self, device: torch.device) -> None:
        self.parts.to(device)

    def encode(self, picture: Tensor, prompt: str) -> Batch:
        vae = self.parts.vae
        latent = vae.encode(picture[None].to(vae.device, vae.dtype)).latent_dist.mode()[0].float()
        if vae.config.latents_mean and vae.config.latents_std:
            mean, std = (latent.new_tensor(vae.config[f"latents_{x}"]) for x in ("mean", "std"))
            latent = (latent - mean.view(-1, 1, 1)) / std.view(-1, 1, 1)
        tokens, _, pooled, _ = self.parts.encode_prompt(prompt, do_classifier_free_guidance=False)
        size = self.size
        return {
            "clean": latent * vae.config.scaling_factor,
            "tokens": tokens[0],
            "text_embeds": pooled[0],
            # The original size, the corner of the crop, and the size wanted.
            "time_ids": torch.tensor([size, size, 0, 0, size, size], dtype=torch.float32),
        }

    def denoise(self, net: nn.Module, noisy: Tensor, levels: Tensor, batch: Batch) -> Tensor:
        added = {name: batch[name] for name in ("text_embeds", "time_ids")}
        return net(noisy, levels, batch["tokens"], added_cond_kwargs=added, return_dict=False)[0]

    def sample(self, prompt: str, generators: Sequence[torch.Generator], steps: int) -> Tensor:
        pictures = [  # one at a time, since decoding a large picture takes gigabytes
            self.parts(
                prompt,
                height=self.size,
                width=self.size,
                num_inference_steps=steps,
                generator=generator,
                output_type="pt",
            ).images
            for generator in generators
        ]
        return 2 * torch.cat(pictures).float() - 1
