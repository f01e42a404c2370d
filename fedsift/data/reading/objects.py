"""Telling apart the Python objects in which a program may hand over samples."""

import os
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.errors import UserError


def has_names(titles: Any) -> bool:
    """Whether an index or a data frame's columns are named, and not only numbered."""
    return any(isinstance(title, str) for title in titles)


def is_timed(frame: pd.DataFrame) -> bool:
    """Whether a data frame's index may be a clock: it holds times, or has a name."""
    return isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) or bool(frame.index.name)


def rows_as_frame(data: Any) -> Any:
    """Make a data frame of rows that name their cells, or of one. Anything else is unchanged."""
    rows = [data] if _is_named_row(data) else data
    if not isinstance(rows, list | tuple) or not rows:
        return data
    if all(isinstance(row, dict) or _is_named_row(row) for row in rows):
        return pd.DataFrame(list(rows)).infer_objects()
    return data


def _is_named_row(row: Any) -> bool:
    return hasattr(row, "_fields") or (isinstance(row, pd.Series) and has_names(row.index))


def columns_as_frame(columns: dict[Any, Any]) -> pd.DataFrame:
    """Make a data frame of named columns. A single value stands for every row."""
    try:
        return pd.DataFrame(columns if any(map(np.ndim, columns.values())) else [columns])
    except ValueError:
        raise UserError("The table's columns must be of one length, or single values.") from None


def as_items(values: Any) -> list[Any]:
    """List an entry for each sample, with None for a gap."""
    single = isinstance(values, str | bytes | bytearray | memoryview) or hasattr(values, "read")
    items = [values] if single or not np.iterable(values) else list(values)
    return [None if _is_gap(item) else item for item in items]


def _is_gap(item: Any) -> bool:
    return isinstance(item, str | float | type(pd.NA)) and (pd.isna(item) or item == "")


def array_as_items(name: str, array: Array) -> list[Any]:
    """List an entry for each sample. An array of numbers is one image, or a stack of them."""
    if array.dtype.kind not in "fiub":
        return as_items(array.tolist())
    if array.ndim == 3 and len(array) == 3 and array.shape[2] > 4:
        raise UserError(
            f"'{name}' may be three grey images or one with its colours first. Give a list of"
            " images, each (height, width) or (height, width, 3)."
        )
    single = array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= 4)
    return [array] if single else list(array)


def are_separate_signals(values: Any) -> bool:
    """Whether these are signals that make no one array: files, gaps, or of different lengths."""
    if not isinstance(values, list | tuple | pd.Series):
        return False
    if any(isinstance(value, str | os.PathLike) for value in values):
        return True
    shapes = [value.shape for value in values if getattr(value, "ndim", 0)]
    if not shapes:
        return False
    return isinstance(values, pd.Series) or len(set(shapes)) > 1 or len(shapes) < len(values)
