"""A site that a program holds: a data frame is read as `samples.csv` is, and arrays as a `.npz`."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fedsift.common.records import Array
from fedsift.data.formats.names import is_ignored
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.arrays import as_text, image_column, read_arrays
from fedsift.data.reading.listing import read_listing
from fedsift.data.reading.outcomes import with_outcomes
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def read_held(site: str, data: Any, reading: Reading) -> Samples:
    """`data` is a data frame, or a dict with an entry for each modality, the label and the like."""
    return with_outcomes(_read(site, data, reading), reading)


def _read(site: str, data: Any, reading: Reading) -> Samples:
    if isinstance(data, pd.DataFrame):
        return _read_frame(site, data, reading)
    if not isinstance(data, Mapping):
        raise UserError(
            f"Site '{site}' is a {type(data).__name__}. Give a data frame or a dict of arrays for"
            " each site, as in {'site-a': {'acc': windows, 'label': labels}}."
        )
    indexes = [values.index for values in data.values() if isinstance(values, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise UserError(f"Site '{site}' has series with different indexes. Align them first.")
    arrays, images = {}, {}
    for key, values in data.items():
        name = str(key)
        if is_ignored(name, reading.ignore):
            continue
        if isinstance(values, pd.DataFrame):
            raise UserError(
                f"Site '{site}': '{name}' would lose its columns' names. Give the whole site as one"
                " data frame, or this as an array with its columns in the same order everywhere."
            )
        items = values.tolist() if isinstance(values, pd.Series) else values
        if _are_images(items):
            images[name] = image_column(name, items, reading)
        else:
            arrays[name] = _array(site, name, items)
    are_columns = len({array.shape for array in arrays.values()}) == 1 and all(
        array.ndim == 1 for array in arrays.values()
    )
    if are_columns and not images:
        return _read_frame(site, pd.DataFrame(arrays), reading)
    return read_arrays(site, arrays, reading, images)


def _read_frame(site: str, frame: pd.DataFrame, reading: Reading) -> Samples:
    if frame.empty:
        raise UserError(f"Site '{site}' has no samples. Leave it out.")
    for title, cells in frame.items():
        is_plain = cells.dtype != object or all(map(pd.api.types.is_scalar, cells))
        if not is_plain and not is_ignored(str(title), reading.ignore):
            raise UserError(
                f"Site '{site}': column '{title}' holds more than one value in a cell. Write"
                " several labels as 'a|b', and give signals or images in a dict of arrays."
            )
    return read_listing(Sheet(Path(site), reading, dtype="f4", source=frame), None)


def _array(site: str, name: str, values: Any) -> Array:
    """Numbers or text. A gap among numbers is NaN, and among texts it is empty."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError(f"Site '{site}': the samples of '{name}' differ in shape.") from None
    masked = np.ma.getmask(values)
    if array.dtype.kind in "fiub":
        return np.where(masked, np.nan, array) if np.any(masked) else array

    cells = np.asarray(values, object)  # among texts, NumPy makes a word of NaN
    if not all(map(pd.api.types.is_scalar, cells.flat)):
        raise UserError(f"Site '{site}': '{name}' is neither numbers, text nor images.")
    gaps = pd.isna(cells) | masked
    if cells.ndim > 1 and all(isinstance(cell, Real) for cell in cells[~gaps]):
        return np.where(gaps, np.nan, cells).astype("f4")
    texts = [as_text(cell) for cell in np.where(gaps, "", cells).flat]
    return np.array(texts, str).reshape(cells.shape)


def _are_images(values: Any) -> bool:
    """Whether these are PIL images, or numbers of (samples, height, width, colours)."""
    if isinstance(values, list | tuple):
        return any(isinstance(item, Image.Image) or _has_numbers(item, axes=3) for item in values)
    return _has_numbers(values, axes=4)


def _has_numbers(array: Any, axes: int) -> bool:
    return isinstance(array, np.ndarray) and array.ndim == axes and array.dtype.kind in "fiub"
