"""Loads a diffusion model from the hub or a folder: safetensors only, and no remote code."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from adapterbook.errors import InputError
from adapterbook.runs import inputs
from adapterbook.runs.training.diffusion import tiny
from adapterbook.runs.training.diffusion.pipelines import Latents, Pipeline, Pixels
from adapterbook.runs.training.models import explained
from adapterbook.runs.training.tiny import PREFIX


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
            if name.startswith(PREFIX) and not Path(name).is_dir():
                return tiny.pipeline(name, dtype), None
            return _read(diffusers, name, dtype, revision)
    finally:
        if bars:
            logs.enable_progress_bar()


def _read(
    diffusers: Any, name: str, dtype: torch.dtype, revision: str | None
) -> tuple[Pipeline, str]:
    local = Path(name).is_dir()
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
