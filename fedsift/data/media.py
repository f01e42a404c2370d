"""Decoding one file: an image, a sound or a signal."""

import warnings
from math import gcd
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedsift import limits
from fedsift.data.samples import Media, fill_gaps
from fedsift.data.sheet import TIME, read_sheet
from fedsift.errors import UserError
from fedsift.protocol import Kind
from fedsift.records import Array

KINDS: dict[str, Kind] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".mp3"), "audio"),
    **dict.fromkeys((".csv", ".tsv", ".npy"), "signal"),
}
AUDIO_SECONDS = 30


def read_image(media: Media) -> Image.Image:
    """Upright 8-bit RGB. A deeper image is stretched from its darkest to its brightest value."""
    too_large = f"it is over the limit of {limits.PIXELS:,} pixels. Scale it down or tile it."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            file = Image.open(media.path)
        with file:
            if file.width * file.height > limits.PIXELS:
                raise UserError(too_large)
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except (OSError, ValueError, SyntaxError):
        raise UserError("it cannot be read as an image. Replace or remove it.") from None
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, "f4"), posinf=0, neginf=0)
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
        image = Image.fromarray(values.round().astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return (image.crop(media.box) if media.box else image).convert("RGB")


def read_pixels(media: Media, side: int) -> Array:
    """(side, side, 3) bytes. The whole picture is resized; nothing is cropped away."""
    return np.array(read_image(media).resize((side, side), Image.Resampling.BICUBIC))


def read_audio(media: Media, rate: int) -> Array:
    """The first half minute, in mono at `rate`."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        with soundfile.SoundFile(media.path) as file:
            found = file.samplerate
            sound = file.read(AUDIO_SECONDS * found, "float32", always_2d=True).mean(axis=1)
    except soundfile.SoundFileError:
        raise UserError("it cannot be read as audio. Replace or remove it.") from None
    if not len(sound):
        raise UserError("it holds no sound. Replace or remove it.")
    common = gcd(rate, found)
    return np.asarray(resample_poly(sound, rate // common, found // common), "f4")


def read_signal(path: Path) -> tuple[Array, list[str]]:
    """(time, channels) and the channels' names, from `.npy` or from CSV with a row per step."""
    names: list[str] = []
    if path.suffix.lower() == ".npy":
        if path.stat().st_size > limits.ARRAY_BYTES:
            raise UserError("it is over the limit of 4 GiB. Cut it into shorter signals.")
        try:
            values = np.array(np.load(path, mmap_mode="r"), "f4")
        except (ValueError, EOFError):
            raise UserError("it is not a NumPy array of numbers. Save it with np.save.") from None
        values = values[:, None] if values.ndim == 1 else values
    else:
        sheet = read_sheet(path, header=False)
        names = sorted(set(sheet.cells) - set(TIME))
        values = np.array([sheet.numbers(name) for name in names], "f4").T
        if fatal := [problem for problem in sheet.problems if problem.fatal]:
            raise UserError(str(fatal[0]))
    if values.ndim != 2 or not values.size:
        raise UserError(f"its shape is {values.shape}. Save it as (time, channels).")
    return fill_gaps(values), names or [str(index) for index in range(values.shape[1])]
