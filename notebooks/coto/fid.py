"""FID (Heusel et al., 2017) and LPIPS (Zhang et al., 2018), as TorchMetrics computes them.

The libraries would download their networks' weights as pickles. Here they come from a folder of
safetensors files instead.
"""

from pathlib import Path
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model
from torch import Tensor

from adapterbook.errors import InputError

_BATCH = 8
_REMEDY = "Make both files as book/rerunning.md says, under FID and LPIPS."


class Measures:
    """Both measures, between sets of pictures whose values run from -1 to 1.

    Args:
        folder: Holds ``inception.safetensors`` and ``lpips.safetensors``.
        device: Where the networks run.
    """

    def __init__(self, folder: str, device: torch.device | str = "cpu") -> None:
        try:
            import torch_fidelity  # noqa: F401
            from torchmetrics.functional.image.lpips import _NoTrainLpips
            from torchmetrics.image.fid import FrechetInceptionDistance
        except (ImportError, RuntimeError) as error:  # a mismatched torchvision raises the latter
            raise InputError(
                "FID and LPIPS need the extra adapterbook[fid], with the torchvision that was "
                'built for your torch: in a checkout, run `pip install -e ".[fid]"`. '
                f"The cause: {error}"
            ) from error

        # FID keeps its sums in float64, which MPS lacks.
        self.device = torch.device("cpu" if torch.device(device).type == "mps" else device)
        inception, lpips = (Path(folder, f"{name}.safetensors") for name in ("inception", "lpips"))
        self._lpips = _NoTrainLpips(pretrained=False, pnet_rand=True, net="alex").to(self.device)
        try:
            load_model(self._lpips, lpips)
            with patch("torch.load", lambda path, **_: load_file(path)):  # it takes only a path
                # Without antialiasing, pictures are resized as in the original TensorFlow code.
                self._fid = FrechetInceptionDistance(
                    2048, feature_extractor_weights_path=str(inception), antialias=False
                ).to(self.device)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{inception} or {lpips} is missing or damaged. {_REMEDY}") from error

    @torch.no_grad()
    def fid(self, made: Tensor, real: Tensor) -> float:
        """Return the Fréchet distance between the sets' 2,048 Inception features."""
        self._fid.reset()
        for pictures, is_real in ((made, False), (real, True)):
            for some in pictures.split(_BATCH):
                self._fid.update(((some + 1) * 127.5).round().byte().to(self.device), is_real)
        return float(self._fid.compute())

    @torch.no_grad()
    def lpips(self, made: Tensor, real: Tensor) -> float:
        """Return the mean LPIPS over all pairs of a made picture and a real one."""
        distances = [
            self._lpips(picture.to(self.device).expand_as(some), some)
            for some in real.to(self.device).split(_BATCH)
            for picture in made
        ]
        return float(torch.cat(distances).mean())
