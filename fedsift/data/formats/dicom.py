"""DICOM images as a viewer shows them, and their patients. No other header field is kept."""

import hashlib
import re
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
_IDENTITIES = ("PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID")
_NOBODY = re.compile(r"(anon[a-z]*+|unknown|none|n/?a|removed|redacted|patient|[0x\W_])*+", re.I)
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


def patients(columns: Iterable[Column], named: list[str] | None = None) -> list[str] | None:
    """Whose each sample is: a hash of its DICOM file's patient; else as `named`; else of its study.

    A field counts only if it tells some files apart, which that of anonymised ones does not.
    """
    for column in columns:
        if column.kind != "image":
            continue
        headers = [_identities(media.path if media else None) for media in column.values]
        ids, names, studies, series = zip(*headers, strict=True)
        candidates = (ids, names, named or (), studies, series)
        fields = [field for field in candidates if len(set(field) - {""}) > 1]
        if fields:
            return [next(filter(None, row), "") for row in zip(*fields, strict=True)]
    return named


def _identities(path: Path | None) -> list[str]:
    """A hash of each of a file's `_IDENTITIES`, or nothing where that is blank."""
    if path is None or not is_dicom(path):
        return [""] * len(_IDENTITIES)
    require("pydicom", "DICOM")
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
            texts = [str(header.get(field) or "").strip() for field in _IDENTITIES]
    except Exception:  # decoding it will say what is wrong
        return [""] * len(_IDENTITIES)
    hashes = (hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16] for text in texts)
    return [
        "" if _NOBODY.fullmatch(text) else digest
        for text, digest in zip(texts, hashes, strict=True)
    ]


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
    values = stored.astype("f8")
    if tables := data.get("ModalityLUTSequence"):
        values, _ = _looked_up(values, tables[0])
    else:
        values = values * _number(data, "RescaleSlope", 1) + _number(data, "RescaleIntercept", 0)
    extremes = np.zeros(0)  # the darkest and the brightest that the table or the window can give
    if tables := data.get("VOILUTSequence"):
        values, extremes = _looked_up(values, tables[0])
    elif _number(data, "WindowWidth") > 0 and np.isfinite(_number(data, "WindowCenter")):
        values, extremes = _windowed(values, data), np.array([0, 1])
    is_inverse = "INVERSE" in (data.get("PresentationLUTShape") or "").upper()
    sign = -1 if is_inverse or data.PhotometricInterpretation == "MONOCHROME1" else 1
    for kind in ("", "Float", "DoubleFloat"):
        padding = _number(data, f"{kind}PixelPaddingValue")
        low, high = np.sort([padding, _number(data, f"{kind}PixelPaddingRangeLimit", padding)])
        values[(low <= stored) & (stored <= high)] = np.nan
    return stretched(sign * values.astype("f4"), *np.sort(sign * extremes.astype("f4")))


def _number(data: Any, field: str, default: float = np.nan) -> float:
    """A field's first number. An optional field may be there and be empty."""
    value = data.get(field)
    return default if value is None or value == "" else float(np.ravel(value)[0])


def _looked_up(values: Array, table: Any) -> tuple[Array, Array]:
    """The values through a lookup table, and the least and the most that it gives.

    pydicom's own function wraps round in an index of the table's width.
    """
    count, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        is_narrow = bits == 8 and len(entries) < 2 * (count or 2**16)
        entries = np.frombuffer(entries, "u1" if is_narrow else "<u2")
    entries = np.array(entries, "f8", ndmin=1)
    positions = np.nan_to_num(values - first).round().clip(0, len(entries) - 1).astype(int)
    return entries[positions], np.array([entries.min(), entries.max()])


def _windowed(values: Array, data: Any) -> Array:
    """From 0 to 1 within the window, as in section C.11.2.1.2 of the standard's part 3."""
    centre, width = _number(data, "WindowCenter"), _number(data, "WindowWidth")
    function = data.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return np.asarray(0.5 + 0.5 * np.tanh(2 * (values - centre) / width))
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return np.asarray((values - centre) / width + 0.5)
