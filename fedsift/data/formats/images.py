"""Decoding one image, in any format, to upright 8-bit RGB."""

import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedsift import limits
from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.columns import Media
from fedsift.data.formats.dicom import has_mark, is_dicom, read_dicom
from fedsift.data.formats.pixels import TOO_LARGE, chosen_frame, stretched
from fedsift.errors import UserError

_TAGS = ExifTags.Base


def read_image(media: Media) -> Image.Image:
    """Decode an image to RGB. One of over 8 bits is stretched from darkest to brightest."""
    dicom = is_dicom(media.path) if media.content is None else has_mark(media.content)
    image = Image.fromarray(read_dicom(media)) if dicom else _decoded(media)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, "f4")
        if media.stretch == "extremes":
            values = np.nan_to_num(values, posinf=0, neginf=0)
            image = Image.fromarray(stretched(values, values.min(), values.max()))
        else:
            image = Image.fromarray(stretched(values))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if media.box:
        image = image.crop(media.box)
    return image.convert("RGB")


def read_pixels(media: Media, side: int) -> Array:
    """Decode an image to (side, side, 3) bytes. It is resized whole, and not cropped."""
    return np.array(read_image(media).resize((side, side), Image.Resampling.BICUBIC))


def _decoded(media: Media) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(media.source)
        with file:
            frames = _frames(file)
            file.seek(frames[chosen_frame(len(frames), media.frame)])
            if file.width * file.height > limits.PIXELS:
                raise UserError(TOO_LARGE)
            deep = _is_deep_colour(file) and not media.stretch
            return ImageOps.exif_transpose(_deep_colour(file, media) if deep else file)
    except Image.DecompressionBombError:
        raise UserError(TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError):
        raise UserError("it cannot be read as an image. Replace or remove it.") from None


def _frames(file: Any) -> list[int]:
    """List a file's frames, without the previews that phones and scanners add."""
    count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
    if file.format != "TIFF" or count == 1:
        return list(range(count))
    pages = []
    for page in range(count):
        file.seek(page)
        is_preview_or_mask = file.tag_v2.get(_TAGS.NewSubfileType, 0) & 0b101
        if not is_preview_or_mask:
            pages.append(page)
    return pages or [0]


def _is_deep_colour(file: Any) -> bool:
    if file.mode not in ("RGB", "RGBA", "LA"):
        return False
    if file.format == "TIFF":
        return bool(max(file.tag_v2.get(_TAGS.BitsPerSample, (8,))) > 8)
    return file.format == "PNG" and ";16" in str(file.tile)


def _deep_colour(file: Any, media: Media) -> Image.Image:
    """Decode 16-bit colour. Pillow keeps only the high byte: 16 of a 12-bit camera's levels."""
    require("imagecodecs", "16-bit colour")
    import imagecodecs

    content = media.content or media.path.read_bytes()
    if file.format == "PNG":
        values = imagecodecs.png_decode(content)
    else:
        values = imagecodecs.tiff_decode(content, index=file.tell())
        if file.tag_v2.get(_TAGS.PlanarConfiguration) == 2:
            values = np.moveaxis(values, 0, -1)
    colours = 3 if values.shape[2] >= 3 else 1
    alphas = 1 if "A" in file.mode else 0
    colour = stretched(values[..., :colours].astype("f4"))
    alpha = (values[..., colours : colours + alphas] >> 8).astype("u1")
    image = Image.fromarray(np.dstack([colour, alpha]))
    image.getexif()[_TAGS.Orientation] = file.getexif().get(_TAGS.Orientation, 1)
    return image
