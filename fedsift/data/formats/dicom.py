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
from fedsift.data.formats.pixels import TOO_LARGE, chosen_frame, stretched
from fedsift.data.samples import Column, Media
from fedsift.errors import UserError

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_NOT_DICOM = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".csv", ".npy"}


def is_dicom(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".dcm", ".dicom", ".ima") or suffix in _NOT_DICOM or not path.is_file():
        return suffix in (".dcm", ".dicom", ".ima")
    with path.open("rb") as file:
        return has_mark(file.read(132))


def has_mark(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def patients(columns: Iterable[Column]) -> list[str] | None:
    """For each sample, a hash of its DICOM file's patient. None if that tells no two apart."""
    for column in (column for column in columns if column.kind == "image"):
        found = [_patient(media.path) if media else "" for media in column.values]
        if len(set(found) - {""}) > 1:
            return found
    return None


def _patient(path: Path) -> str:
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
    return patient and hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16]


def read_dicom(media: Media) -> Array:
    """(rows, columns) or (rows, columns, 3) bytes."""
    require("pydicom", "DICOM")
    import pydicom

    syntax = ""
    try:
        with warnings.catch_warnings(action="ignore"):  # of fields that break the standard
            data = pydicom.dcmread(media.source, force=True, defer_size=2**16)
            if not any(name in data for name in _PIXELS) or "Rows" not in data:
                raise UserError("it is a DICOM file without an image. Name such files in 'ignore'.")
            if "TransferSyntaxUID" not in data.file_meta:
                implicit, little = data.original_encoding
                data.file_meta.TransferSyntaxUID = pydicom.uid.UID(
                    "1.2.840.10008.1.2" + ("" if implicit else ".1" if little else ".2")
                )
            syntax = f" ({data.file_meta.TransferSyntaxUID.name})"
            if data.Rows * data.Columns > limits.PIXELS:
                raise UserError(TOO_LARGE)
            return _shown(data, chosen_frame(int(data.get("NumberOfFrames") or 1), media.frame))
    except (UserError, OSError):
        raise
    except Exception:  # pydicom and its decoders raise every kind, with the header's text in it
        raise UserError(
            f"it cannot be read as a DICOM image{syntax}. Export it uncompressed."
        ) from None


def _shown(data: Any, frame: int) -> Array:
    from pydicom import pixels

    stored, colours = pixels.pixel_array(data, index=frame), data.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, data)[..., :3]
    if stored.ndim == 3:
        return stored if stored.dtype == "u1" else stretched(stored.astype("f4"))
    for group in (
        *data.get("SharedFunctionalGroupsSequence", ()),
        *data.get("PerFrameFunctionalGroupsSequence", ())[frame : frame + 1],
    ):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            data.update(next(iter(group.get(name, ())), {}))
    values, ends = pixels.apply_modality_lut(stored, data), np.zeros(0)
    if data.get("VOILUTSequence"):
        values, ends = (
            pixels.apply_voi(v.astype("i4"), data) for v in (values, np.array([-(2**24), 2**24]))
        )
    elif data.get("WindowCenter") is not None and np.ravel(data.get("WindowWidth") or 0)[0] >= 1:
        values, ends = (pixels.apply_windowing(v, data) for v in (values, np.array([-1e30, 1e30])))
    sign = -1 if colours == "MONOCHROME1" else 1
    values = sign * values.astype("f4")
    if isinstance(padding := data.get("PixelPaddingValue"), int):
        values[stored == padding] = np.nan
    return stretched(values, *np.sort(sign * ends.astype("f4")))
