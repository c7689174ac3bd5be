"""The one way in which a decoded image becomes the pixels that a model sees."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


def upright_rgb(image: Image) -> Image:
    """Turn an open image as its EXIF says, and copy it as 8-bit RGB laid over white."""
    import numpy as np
    from PIL import Image, ImageOps

    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow's own conversion would clip deep images to white.
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0)
        tops = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        top = next((top for top in tops if values.max() <= top), values.max())
        levels = values // 256 if top == 65535 else (values * (255 / top)).round()
        image = Image.fromarray(levels.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
