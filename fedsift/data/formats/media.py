"""What kind of file something is, and decoding a sound."""

from math import gcd
from pathlib import Path

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.columns import Media
from fedsift.data.formats.dicom import is_dicom
from fedsift.errors import UserError
from fedsift.values import Kind

KINDS: dict[str, Kind] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"), "image"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".mp3"), "audio"),
    **dict.fromkeys((".csv", ".tsv", ".npy", ".parquet", ".edf"), "signal"),
}
AUDIO_SECONDS = 30


def kind_of(path: Path) -> Kind | None:
    """Tell a file's kind by its suffix. DICOM files often have none, so their content tells."""
    return KINDS.get(path.suffix.lower()) or ("image" if is_dicom(path) else None)


def read_audio(media: Media, rate: int) -> Array:
    """Decode the first half minute of a sound, in mono at `rate`."""
    require("soundfile", "Audio")
    import soundfile
    from scipy.signal import resample_poly

    try:
        with soundfile.SoundFile(media.source) as file:
            file_rate = file.samplerate
            sound = file.read(AUDIO_SECONDS * file_rate, "float32", always_2d=True).mean(axis=1)
    except soundfile.SoundFileError:
        raise UserError("it cannot be read as audio. Replace or remove it.") from None
    if not len(sound):
        raise UserError("it holds no sound. Replace or remove it.")
    common = gcd(rate, file_rate)
    return np.asarray(resample_poly(sound, rate // common, file_rate // common), "f4")
