"""A diffusion model's U-Net under one method. Only loading a model imports diffusers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers.utils import cached_file

from adapterbook.data.task import cells
from adapterbook.errors import InputError
from adapterbook.runs import inputs
from adapterbook.runs.registry import METHODS
from adapterbook.runs.training import encoding, models
from adapterbook.runs.training.encoding import Batch, Examples, Row
from adapterbook.runs.training.learner import Learner, finite
from adapterbook.runs.training.models import TINY, explained

from . import tiny_pipelines
from .pipelines import Latents, Pipeline, Pixels

#: A held-out picture is scored at this many evenly spaced levels of noise.
_LEVELS = 8
_SAMPLED_TOGETHER = 16


class Painter(Learner):
    """A learner that is trained to find the noise in pictures. It has one task and no head."""

    def _check(self) -> None:
        spec, training = self.spec, self.spec.training
        suited = ("frozen", *METHODS["coto"].gates, "coto")
        if spec.method.name not in suited:
            raise InputError(
                f"A diffusion model takes {', '.join(suited)}, not {spec.method.name}."
            )
        asked = {
            "head": training.head != "trained",
            "augment": training.augment,
            "probes": spec.probes,
        }
        for name, value in asked.items():
            if value:
                raise InputError(f"A diffusion model takes no {name}. Leave that setting out.")
        super()._check()

    def _load(self, dtype: torch.dtype, revision: str | None) -> models.Base:
        self.pipeline, revision = load_pipeline(self.spec.model, dtype, revision)
        self.pipeline.size = self.spec.data.image_size or self.pipeline.size
        if self.pipeline.size % self.pipeline.stride:
            raise InputError(f"image_size must be a multiple of {self.pipeline.stride} pixels.")
        self.pipeline.to(self.device)
        base = models.Base(self.pipeline.unet, {}, revision)
        self.encoder = self._encoder(base)
        return base

    def _encoder(self, base: models.Base) -> Any:
        return encoding.Images(base.processor, None, self.pipeline.size)

    def _enable_checkpointing(self) -> None:
        self.core.enable_gradient_checkpointing()

    def pictures(self, rows: Dataset) -> Tensor:
        """Return a split's pictures at the model's size, with values from -1 to 1."""
        return self.encoder.collate(self.encoder.encode(rows).rows)["pixel_values"]

    @torch.no_grad()
    def encode(self, rows: Dataset) -> Examples:
        pairs = zip(self.pictures(rows), cells(rows, "text"), strict=True)
        encoded = (self.pipeline.encode(picture, prompt) for picture, prompt in pairs)
        return Examples([{name: part.cpu() for name, part in row.items()} for row in encoded])

    def collate(self, rows: Sequence[Row]) -> Batch:
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _task_loss(self, net: nn.Module, batch: Batch) -> Tensor:
        count = len(batch["clean"])
        # One draw spaces the batch's levels evenly, which steadies the gradient of a small batch.
        depths = (torch.rand(1) + torch.arange(count) / count) % 1
        return self._errors(net, batch, depths, torch.randn(batch["clean"].shape)).mean()

    @torch.no_grad()
    def predict(self, examples: Examples, new_tokens: int | None = None) -> list[Any]:
        """Return each picture's loss, under noise that is the same in every run."""
        self.net.eval()
        generator, losses = torch.Generator().manual_seed(0), []
        depths = (torch.arange(_LEVELS) + 0.5) / _LEVELS
        for row in examples.rows:
            batch = self.on_device(self.collate([row] * _LEVELS))
            noise = torch.randn(batch["clean"].shape, generator=generator)
            losses.append(self._errors(self.net, batch, depths, noise).mean())
        return finite(torch.stack(losses)).tolist()

    def _errors(self, net: nn.Module, batch: Batch, depths: Tensor, noise: Tensor) -> Tensor:
        """Noise each example to a depth from 0 to 1, and return its weighted squared error."""
        pipeline, noise = self.pipeline, noise.to(self.device)
        levels = (depths * len(pipeline.signal)).long().clamp(max=len(pipeline.signal) - 1)
        signal = pipeline.signal[levels].to(noise).view(-1, 1, 1, 1)
        noisy = signal.sqrt() * batch["clean"] + (1 - signal).sqrt() * noise
        with self._autocast():
            guess = pipeline.denoise(net, noisy, levels.to(self.device), batch).float()
        return pipeline.weights[levels].to(noise) * (guess - noise).square().mean(dim=(1, 2, 3))

    @torch.no_grad()
    def paint(self, prompt: str, count: int, steps: int, seed: int) -> Tensor:
        """Sample pictures with values from -1 to 1. Their noise depends on the seed alone."""
        if steps > (levels := len(self.pipeline.signal)):
            raise InputError(f"This model has {levels} levels of noise. Sample in fewer steps.")
        self.net.eval()
        seeds = torch.randint(2**31, (count,), generator=torch.Generator().manual_seed(seed))
        pictures = []
        for some in seeds.split(_SAMPLED_TOGETHER):
            generators = [torch.Generator().manual_seed(each) for each in some.tolist()]
            with self._autocast():
                pictures.append(self.pipeline.sample(prompt, generators, steps).cpu())
        return finite(torch.cat(pictures)).clamp(-1, 1)


def load_pipeline(
    name: str, dtype: torch.dtype, revision: str | None = None
) -> tuple[Pipeline, str | None]:
    """Return a model, and the hub's commit or a hash of the folder's files."""
    try:
        import diffusers
    except ImportError as error:
        raise InputError(
            "Training or sampling a diffusion model needs diffusers. Install the extra "
            'adapterbook[diffusion]: in a checkout, run `pip install -e ".[diffusion]"`.'
        ) from error
    logs = diffusers.utils.logging
    bars = logs.is_progress_bar_enabled()
    logs.disable_progress_bar()
    try:
        with explained(name, "diffusion model", "model_index.json and safetensors weights"):
            if name.startswith(TINY) and not Path(name).is_dir():
                return tiny_pipelines.pipeline(name, dtype), None
            return _read(diffusers, name, dtype, revision)
    finally:
        if bars:
            logs.enable_progress_bar()


def _read(
    diffusers: Any, name: str, dtype: torch.dtype, revision: str | None
) -> tuple[Pipeline, str]:
    local, revision = Path(name).is_dir(), revision or models.REVISIONS.get(name)
    index = Path(cached_file(name, "model_index.json", revision=revision) or "model_index.json")
    revision = None if local else index.parent.name
    safely = {"revision": revision, "use_safetensors": True, "dtype": dtype}
    family = json.loads(index.read_bytes()).get("_class_name")
    pipeline: Pipeline
    if family == "StableDiffusionXLPipeline":
        build = diffusers.StableDiffusionXLPipeline.from_pretrained
        pipeline = Latents(build(name, add_watermarker=False, trust_remote_code=False, **safely))
    elif family in ("DDPMPipeline", "DDIMPipeline"):
        try:  # early models keep all their files side by side
            flat = bool(cached_file(name, "scheduler_config.json", revision=revision))
        except OSError:
            flat = False
        unet, scheduler = (None, None) if flat else ("unet", "scheduler")
        pipeline = Pixels(
            diffusers.UNet2DModel.from_pretrained(name, subfolder=unet, **safely),
            diffusers.DDIMScheduler.from_pretrained(name, subfolder=scheduler, revision=revision),
        )
    else:
        raise InputError(f"{name} is a {family}. Choose a DDPM or a Stable Diffusion XL model.")
    return pipeline, revision or inputs.revision(Path(name))
