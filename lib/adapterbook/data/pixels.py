"""The one way in which a decoded image becomes the pixels that a model sees."""

import re
import sys

import numpy as np
from PIL import ExifTags, Image, ImageOps

#: The suffixes of the image files that are read.
IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
)
#: The values that stand for white. Sensors of 8 to 14 bits are saved in 16-bit files too.
_WHITES = (1, 255, 1023, 4095, 16383, 65535)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Copy an open image as 8-bit RGB, turned as its EXIF says and laid over a background."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and 16 in tags.get(ExifTags.Base.BitsPerSample, ()):
        raise OSError("Pillow misreads 16-bit colour in separate planes")
    low = _low_bytes(image)
    image = ImageOps.exif_transpose(image)
    if low is not None:
        pixels = np.array(image)
        pixels[..., :3] = _levels((pixels * 256.0 + np.asarray(low))[..., :3])
        image = Image.fromarray(pixels)
    elif image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white
        image = Image.fromarray(_levels(np.asarray(image)))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    flat = _over(image, "white")
    is_white_ink = np.asarray(flat).min() >= 240 and np.ptp(np.asarray(image)[..., 3]) > 0
    return _over(image, "black") if is_white_ink else flat


def _over(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


def _levels(deep: np.ndarray) -> np.ndarray:
    """Scale values to 8 bits: from the least usual range that they fill, or else from their own."""
    values = deep.astype(np.float32)
    finite = values[np.isfinite(values)]
    least, peak = finite.min(initial=0), finite.max(initial=0)
    values = np.nan_to_num(values).clip(least, peak)
    white = next((white for white in _WHITES if peak <= white), peak)
    share = 1 / 2 if peak > 1 and (finite % 1).any() else 1 / 8  # measurements have no bit depth
    if -least > peak / 8:  # signed, as a CT scan is
        values, white = values - least, peak - least
    elif 0 < peak < share * white:
        white = peak
    levels = values // 256 if white == 65535 else (values * (255 / white)).round()
    return levels.clip(0, 255).astype(np.uint8)


def _low_bytes(image: Image.Image) -> Image.Image | None:
    """Pillow decodes only the high bytes of 16-bit colour. In the other byte order it gives the
    low ones, where most of a 12-bit picture lies."""
    tiles = getattr(image, "tile", None)
    if not tiles or not (found := re.search(r"(RGB[AX]?;16)([BLN])", str(tiles[0].args))):
        return None
    order = sys.byteorder[0].upper() if found[2] == "N" else found[2]
    mode = found[1] + ("L" if order == "B" else "B")
    other = Image.open(image.fp)  # type: ignore[attr-defined]
    other.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in tiles
    ]
    return ImageOps.exif_transpose(other)
