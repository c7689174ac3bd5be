"""Images as cameras, scanners and drawing programs save them."""

import hashlib
import io
import warnings
from pathlib import Path

from PIL import Image, features

from adapterbook.data.folders import IMAGES
from adapterbook.data.pixels import upright_rgb
from adapterbook.data.user.faults import explained, within

SUFFIXES = (*IMAGES, ".heic", ".heif")  # the last two, to be refused by name
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
#: A larger image is reduced until its short side is this, which is more than most models look at.
SHORT_SIDE = 384
_HUGE = 30_000_000  # pixels, past which a JPEG is decoded at a fraction of its size
_TINY = 32 * 32  # pixels, up to which a file is not compressed, and so is the same on any machine


def open_image(source: str | Path | bytes, where: str | None = None) -> Image.Image:
    """Open a file, or its bytes, as upright 8-bit RGB. A message calls it ``where``."""
    where = where or ("The image" if isinstance(source, bytes) else str(source))
    formats = [name for name in _FORMATS if name != "AVIF" or "avif" in features.modules]
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with (
        explained(f"{where} cannot be read as an image", "Remove it, or save it as JPEG or PNG."),
        warnings.catch_warnings(action="ignore"),  # odd metadata; our own limit on size
        Image.open(file, formats=formats) as raw,
    ):
        within("pixels", raw.width * raw.height, where)
        if raw.width * raw.height > _HUGE:
            raw.draft(None, (SHORT_SIDE, SHORT_SIDE))
        image = upright_rgb(raw)
    scale = SHORT_SIDE / min(image.size)
    if scale < 1:
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    image.info.clear()
    return image


def prepare(source: str | Path | bytes, where: str) -> tuple[bytes, bytes]:
    """Give an image as a small file that needs no further care, and a digest of its pixels."""
    image = open_image(source, where)
    file = io.BytesIO()
    if image.width * image.height <= _TINY:
        image.save(file, "BMP")
    elif min(image.size) < SHORT_SIDE:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=95)
    digest = hashlib.blake2b(repr(image.size).encode() + image.tobytes(), digest_size=16)
    return file.getvalue(), digest.digest()
