"""Arrays and PIL images as the bytes of a file."""

import io
from contextlib import suppress

from PIL import Image, ImageOps

from fedsift.common.records import Array
from fedsift.data.formats.pixels import stretched
from fedsift.errors import UserError


def picture(name: str, array: Array) -> Image.Image:
    """Make an image of an array. Values outside 0 to 1, or 0 to 255, are stretched."""
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise UserError(
            f"'{name}' has an image of shape {array.shape}. Give (height, width), or"
            " (height, width, 3) in the order red, green, blue."
        )
    if array.dtype != "u1":
        top = 1 if array.dtype.kind in "fb" and array.max() <= 1 else 255
        if array.dtype != "u2" and 0 <= array.min() <= array.max() <= top:
            array = stretched(array.astype("f4"), 0, top)
        else:
            array = stretched(array.astype("f4"))
    return Image.fromarray(array)


def encoded(image: Image.Image) -> bytes:
    """Save an image losslessly, to be read as any file is. Empty if it is closed or broken."""
    file = io.BytesIO()
    with suppress(OSError, ValueError, AssertionError, AttributeError):
        upright = ImageOps.exif_transpose(image)
        if upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
            upright.save(file, "PNG", compress_level=0)
        else:
            upright.save(file, "TIFF", compression=None)
    return file.getvalue()
