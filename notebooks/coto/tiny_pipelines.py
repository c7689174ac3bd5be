"""Tiny random models of the real ones' classes. Their weights are the same in every run."""

from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from adapterbook.errors import unknown

from .pipelines import Latents, Pipeline, Pixels

_WIDTH = 16
_LAYERS = {"block_out_channels": (_WIDTH, _WIDTH), "layers_per_block": 1, "norm_num_groups": 4}


def pipeline(name: str, dtype: torch.dtype) -> Pipeline:
    """Build ``tiny/ddpm`` or ``tiny/sdxl``."""
    builders = {"tiny/ddpm": _ddpm, "tiny/sdxl": _sdxl}
    if name not in builders:
        raise unknown("diffusion model", name, builders)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return builders[name](dtype)


def _ddpm(dtype: torch.dtype) -> Pipeline:
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **_LAYERS,
    )
    return Pixels(unet.to(dtype).eval(), diffusers.DDIMScheduler())


def _sdxl(dtype: torch.dtype) -> Pipeline:
    import diffusers

    tokenizer = _tokenizer()
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        num_hidden_layers=2,
        num_attention_heads=2,
        **dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), _WIDTH),
    )
    models = {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2),
            attention_head_dim=2,
            use_linear_projection=True,
            cross_attention_dim=2 * _WIDTH,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + _WIDTH,
            **_LAYERS,
        ),
        "vae": diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            scaling_factor=2.0,
            **_LAYERS,
        ),
        "text_encoder": transformers.CLIPTextModel(text),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(text),
    }
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        timestep_spacing="leading",
        steps_offset=1,
    )
    parts = diffusers.StableDiffusionXLPipeline(
        **{name: model.to(dtype).eval() for name, model in models.items()},
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        scheduler=scheduler,
        add_watermarker=False,
    )
    return Latents(parts)


def _tokenizer() -> Any:
    """Return CLIP's tokenizer, with one token for each byte."""
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=48)
