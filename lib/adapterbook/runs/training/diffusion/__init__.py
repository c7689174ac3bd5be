"""Diffusion models in the one training path. Only loading a model imports diffusers."""

from adapterbook.runs.training.diffusion.painter import Painter

__all__ = ["Painter"]
