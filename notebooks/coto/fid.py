"""FID (Heusel et al., 2017) and LPIPS (Zhang et al., 2018), as TorchMetrics computes them.

Their weights come as PyTorch files, which the libraries would unpickle without restriction. So
each file must have its pinned SHA-256, and torch is made to read it with ``weights_only=True``.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.runs.files import file_hash

SHA256 = {
    "inception": "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    "alexnet": "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
    "lpips": "df73285e35b22355a2df87cdb6b70b343713b667eddbda73e1977e0c860835c0",
}
_BATCH = 8


class Measures:
    """Both measures, between sets of pictures whose values run from -1 to 1.

    Building one downloads any missing weights, and fails if a library or a file is unusable.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        try:
            from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3
            from torchmetrics.functional.image import lpips
            from torchmetrics.image.fid import FrechetInceptionDistance
            from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
            from torchvision.models import AlexNet_Weights
        except (ImportError, RuntimeError) as error:  # a mismatched torchvision raises the latter
            raise InputError(
                "FID and LPIPS need the extra adapterbook[fid], with the torchvision that was "
                'built for your torch: in a checkout, run `pip install -e ".[fid]"`. '
                f"The cause: {error}"
            ) from error
        inception = checked(fetched(URL_INCEPTION_V3), SHA256["inception"])
        # LPIPS takes no paths. These are the two files that it opens.
        checked(fetched(AlexNet_Weights.DEFAULT.url), SHA256["alexnet"])
        checked(Path(lpips.__file__).with_name("lpips_models") / "alex.pth", SHA256["lpips"])

        # FID keeps its sums in float64, which MPS lacks.
        self.device = torch.device("cpu" if torch.device(device).type == "mps" else device)
        with weights_only():
            # Without antialiasing, pictures are resized as in the original TensorFlow code.
            self._fid = FrechetInceptionDistance(
                2048, feature_extractor_weights_path=str(inception), antialias=False
            ).to(self.device)
            self._lpips = LearnedPerceptualImagePatchSimilarity("alex").to(self.device)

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
        self._lpips.reset()
        for some in real.to(self.device).split(_BATCH):
            for picture in made:
                self._lpips.update(picture.to(self.device).expand_as(some), some)
        return float(self._lpips.compute())


def fetched(url: str) -> Path:
    """Return a file's place in torch's own cache, and download it if it is not there."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"Cannot download {url}. Fetch it elsewhere, and save it as {path}. "
                f"The cause: {error}"
            ) from error
    return path


def checked(path: Path, sha256: str) -> Path:
    """Refuse any file but the one with this hash."""
    if not path.is_file() or file_hash(path) != sha256:
        raise InputError(
            f"{path} should have the SHA-256 {sha256}, and was not opened. Delete it if it is a "
            "download, or else install its package again."
        )
    return path


@contextmanager
def weights_only() -> Iterator[None]:
    """Make ``torch.load`` read only tensors, even for a caller that asks for more."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with patch.dict(os.environ, forced):
        yield
