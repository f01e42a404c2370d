"""DICOM images as a viewer shows them, and their patients. No other header field is kept."""

import hashlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fedsift import limits
from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.columns import Column, Media
from fedsift.data.formats.pixels import TOO_LARGE, chosen_frame, stretched
from fedsift.errors import UserError

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SUFFIXES = (".dcm", ".dicom", ".ima")
_NOT_DICOM = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".csv", ".npy"}


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM, by its suffix or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES:
        return True
    if suffix in _NOT_DICOM or not path.is_file():
        return False
    with path.open("rb") as file:
        return has_mark(file.read(132))


def has_mark(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def patients(columns: Iterable[Column]) -> list[str] | None:
    """For each sample, a hash of its DICOM file's patient. None if that tells no two apart."""
    for column in columns:
        if column.kind == "image":
            hashes = [_patient_hash(media.path) if media else "" for media in column.values]
            if len(set(hashes) - {""}) > 1:
                return hashes
    return None


def _patient_hash(path: Path) -> str:
    if not is_dicom(path):
        return ""
    require("pydicom", "DICOM")
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
            patient = str(header.get("PatientID") or header.get("PatientName") or "").strip()
    except Exception:  # decoding it will say what is wrong
        return ""
    return hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16] if patient else ""


def read_dicom(media: Media) -> Array:
    """Decode a DICOM image to bytes of shape (rows, columns) or (rows, columns, 3)."""
    require("pydicom", "DICOM")
    import pydicom

    syntax = ""
    try:
        with warnings.catch_warnings(action="ignore"):  # of fields that break the standard
            data = pydicom.dcmread(media.source, force=True, defer_size=2**16)
            if not any(name in data for name in _PIXELS) or "Rows" not in data:
                raise UserError("it is a DICOM file without an image. Name such files in 'ignore'.")
            if "TransferSyntaxUID" not in data.file_meta:
                data.file_meta.TransferSyntaxUID = _transfer_syntax(*data.original_encoding)
            syntax = f" ({data.file_meta.TransferSyntaxUID.name})"
            if data.Rows * data.Columns > limits.PIXELS:
                raise UserError(TOO_LARGE)
            frame = chosen_frame(int(data.get("NumberOfFrames") or 1), media.frame)
            return _as_displayed(data, frame)
    except (UserError, OSError):
        raise
    except Exception:  # pydicom and its decoders raise every kind, with the header's text in it
        raise UserError(
            f"it cannot be read as a DICOM image{syntax}. Export it uncompressed."
        ) from None


def _transfer_syntax(implicit: bool | None, little_endian: bool | None) -> Any:
    from pydicom import uid

    if implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian


def _as_displayed(data: Any, frame: int) -> Array:
    """Apply a file's palette, rescaling, window and inversion to one frame."""
    from pydicom import pixels

    stored = pixels.pixel_array(data, index=frame)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, data)[..., :3]
    if stored.ndim == 3:
        return stored if stored.dtype == "u1" else stretched(stored.astype("f4"))
    # An enhanced file keeps its rescaling and window in groups, for all frames or for each.
    shared = data.get("SharedFunctionalGroupsSequence", ())
    of_frame = data.get("PerFrameFunctionalGroupsSequence", ())[frame : frame + 1]
    for group in (*shared, *of_frame):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            data.update(next(iter(group.get(name, ())), {}))
    values = pixels.apply_modality_lut(stored, data)
    extremes = np.zeros(0)  # the darkest and the brightest that the window can give
    if data.get("VOILUTSequence"):
        values = pixels.apply_voi(values.astype("i4"), data)
        extremes = pixels.apply_voi(np.array([-(2**24), 2**24], "i4"), data)
    elif data.get("WindowCenter") is not None and np.ravel(data.get("WindowWidth") or 0)[0] >= 1:
        values = pixels.apply_windowing(values, data)
        extremes = pixels.apply_windowing(np.array([-1e30, 1e30]), data)
    sign = -1 if data.PhotometricInterpretation == "MONOCHROME1" else 1
    values = sign * values.astype("f4")
    padding = data.get("PixelPaddingValue")
    if isinstance(padding, int):
        values[stored == padding] = np.nan
    return stretched(values, *np.sort(sign * extremes.astype("f4")))
