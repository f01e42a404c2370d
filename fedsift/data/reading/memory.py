"""Samples that a program holds: data frames, arrays, texts, images and the bytes of files."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.formats.grid import Text
from fedsift.data.formats.names import missing_numbers, normal
from fedsift.data.formats.pictures import encoded, picture
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.recordings import cut_into_windows
from fedsift.data.reading.signals import signal_column
from fedsift.data.reading.streams import read_stream
from fedsift.data.reading.table import table_with
from fedsift.data.samples import Column, Media, Problem, Samples, fill_gaps
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Reading, Shape

_NOT_INPUT = ("label", "split", "group")


def read_memory(data: Any, reading: Reading, known: Mapping[str, Shape]) -> Samples:
    """`known` are the model's modalities."""
    data = _as_frame(data)
    reader = _Reader(reading, known)
    if isinstance(data, pd.DataFrame) and _has_names(data.columns):
        return reader.frame(data)
    if not isinstance(data, Mapping):
        if len(known) > 1:
            example = ", ".join(f"{name!r}: ..." for name in known)
            raise UserError(f"The model has several modalities. Give a dict, as in {{{example}}}.")
        data = dict.fromkeys(known, data)
    return reader.modalities(data)


class _Reader:
    def __init__(self, reading: Reading, known: Mapping[str, Shape]) -> None:
        self._reading, self._known = reading, known
        self._problems: list[Problem] = []
        self._ids: list[str] = []
        self._keys: Array | None = None

    def frame(self, frame: pd.DataFrame) -> Samples:
        """A row for each sample; or for a model of signals, for each step in time."""
        titles = {_folded(title): title for title in frame.columns}
        found = {m: frame[titles[m]] for m, s in self._known.items() if m in titles}
        found = {m: cells for m, cells in found.items() if cells.dtype.kind not in "fiub"}
        kinds = [shape.kind for shape in self._known.values()]
        if not found and set(kinds) == {"signal"}:
            return self._recording(frame, "data")
        rest = frame.drop(columns=[titles[name] for name in found])
        for name, shape in self._known.items():
            wanted = shape.kind == "table" and (shape.named or len(kinds) == 1)
            if wanted and (not found or titles.keys() & tables.by_column(shape.channels)):
                found[name] = rest
        if not any(values is rest for values in found.values()):
            self._unused(rest, ())
        return self.modalities(found)

    def modalities(self, data: Mapping[Any, Any]) -> Samples:
        data = {name: values for name, values in data.items() if values is not None}
        for name, shape in self._known.items():
            titles = tables.by_column(shape.channels) if shape.flexible else {}
            if name not in data and (loose := [key for key in data if _folded(key) in titles]):
                data[name] = _of_columns({key: data.pop(key) for key in loose})
        columns = {}
        for name in (name for name in self._known if name in data):
            if column := self._column(name, self._known[name], data[name]):
                columns[name] = column
        count, *others = {len(column.values) for column in columns.values()} or {0}
        if others:
            counts = ", ".join(f"'{name}' has {len(c.values)}" for name, c in columns.items())
            raise UserError(
                f"Every modality needs one entry per sample, but {counts}. A gap is None or NaN."
            )
        ids = self._ids if len(self._ids) == count else [*map(str, range(count))]
        samples = Samples("data", ids, [()] * count, columns, problems=self._problems)
        for name in sorted(map(str, set(data) - set(columns))):
            samples = samples.noting(f"the model does not use '{name}'.")
        return samples

    def _column(self, name: str, shape: Shape, values: Any) -> Column | None:
        if shape.kind == "table":
            values = _of_columns(values) if isinstance(values, dict) else _as_frame(values)
        steps = shape.kind == "signal" and getattr(values, "dtypes", None) is not np.dtype(object)
        if isinstance(values, pd.DataFrame | pd.Series) and not steps:
            self._named(name, [*map(str, values.index)], np.array([*map(str, values.index)]))
        if shape.kind == "table":
            return self._table(name, shape, values)
        if shape.kind == "signal":
            return self._signal(name, shape, values)
        items = _images(name, values) if isinstance(values, np.ndarray) else _items(values)
        if shape.kind != "text":
            return Column.of_items(shape.kind, [self._media(name, shape, each) for each in items])
        if odd := [each for each in items if not isinstance(each, str | None)]:
            raise UserError(f"'{name}' must be texts, and one is a {type(odd[0]).__name__}.")
        return Column.of_items("text", items)

    def _table(self, name: str, shape: Shape, values: Any) -> Column | None:
        titles = []
        if isinstance(values, pd.DataFrame) and _has_names(values.columns):
            if shape.named and _needs_reading(values, shape, self._reading):
                sheet = Sheet(Path(name), self._reading, text=_text(values, "(row)"))
                table = table_with(sheet, shape.channels)
                self._problems += sheet.problems
                self._unused(values, tables.by_column(shape.channels))
                return table
            titles = [*map(_folded, values.columns)] * shape.named
            if not shape.named:
                values = values[[each for each in values if _folded(each) not in _NOT_INPUT]]
                self._note(f"the model has no names for the columns of '{name}'; order counts.")
        array = np.atleast_2d(self._numbers(name, values))
        if array.ndim != 2:
            raise UserError(f"'{name}' has the shape {array.shape}. Give (samples, columns).")
        return Column.of_array(array, titles)

    def _signal(self, name: str, shape: Shape, values: Any) -> Column | None:
        if isinstance(values, pd.DataFrame):
            timed = _is_timed(values)
            fits, named = len(values.columns) == len(shape.channels), _has_names(values.columns)
            if timed and fits and not (named and shape.named):
                numbered = [f"{name}_{at:05}" for at in range(len(shape.channels))]
                values = values.set_axis(shape.channels if shape.named else numbered, axis=1)
            if timed or (named and (shape.named or not fits)):
                samples = self._recording(values, name)
                self._problems += samples.problems
                return samples.columns.get(name)
        elif isinstance(values, list | tuple) and any(isinstance(v, pd.DataFrame) for v in values):
            raise UserError(
                f"'{name}' is a list of data frames. Give each by itself, or as arrays."
            )
        elif isinstance(values, str | os.PathLike) or _is_uneven(values):
            return self._signals(name, shape, _items(values))
        array, channels = self._numbers(name, values), len(shape.channels)
        if channels == 1 and array.ndim < 3 and array.shape[1:] in ((), (shape.length,)):
            array = array[..., None]
        if array.ndim not in (2, 3) or array.shape[-1] != channels:
            swapped = " It seems transposed." * (array.shape[-2:-1] == (channels,))
            raise UserError(
                f"'{name}' has the shape {array.shape}. Give (time, {channels}), or for several"
                f" windows (n, {shape.length}, {channels}).{swapped}"
            )
        if array.ndim == 2:
            array = array[None] if shape.ragged else self._windows(name, array, shape.length)
        return Column.of_array(array)

    def _signals(self, name: str, shape: Shape, items: list[Any]) -> Column:
        """One for each sample: files, or arrays of any lengths."""
        if all(isinstance(each, str | os.PathLike | None) for each in items):

            def complain(row: int, error: UserError) -> None:
                self._problems.append(Problem(str(items[row]), str(error), rows=(row,)))

            paths = [each and Path(each) for each in items]
            return signal_column(paths, self._reading, shape.rate, complain)
        arrays = [None if each is None else self._numbers(name, each) for each in items]
        for row, array in ((row, each) for row, each in enumerate(arrays) if each is not None):
            if not array.ndim or not len(array) or array[0].size != len(shape.channels):
                wanted = f"(time, {len(shape.channels)})"
                raise UserError(f"'{name}' has a signal of shape {array.shape}. Give {wanted}.")
            if not shape.ragged and len(array) != shape.length:
                raise UserError(f"'{name}' has a window of {len(array)} steps, not {shape.length}.")
            arrays[row] = fill_gaps(array.reshape(len(array), -1))
        return Column.of_items("signal", arrays, [*map(str, range(len(shape.channels)))])

    def _windows(self, name: str, signal: Array, length: int) -> Array:
        if len(signal) < length:
            raise UserError(f"'{name}' has {len(signal)} steps, and a window needs {length}.")
        stride = max(self._reading.stride * length // self._reading.window, 1)
        windows = sliding_window_view(signal, (length, signal.shape[1]))[::stride, 0]
        if windows.nbytes > limits.ARRAY_BYTES:
            raise UserError(
                f"The windows of '{name}' are over the limit of 4 GiB. Give it in parts."
            )
        self._ids = [str(at * stride) for at in range(len(windows))]
        return np.array(windows)

    def _recording(self, frame: pd.DataFrame, name: str) -> Samples:
        index = frame.index.name or "time"
        text = _text(frame, index if _is_timed(frame) and index not in frame.columns else None)
        stream = read_stream(Sheet(Path(name), self._reading, text=text), Path(name))
        samples = cut_into_windows(Path(name), [stream], self._reading, self._known)
        if not len(samples):
            window = self._reading.window
            raise UserError(
                f"The data frame has no unbroken stretch of {window} steps for a window."
            )
        assert samples.spans is not None
        times = stream.clock.seconds[samples.spans - [0, 1]] if stream.clock else None
        self._named(name, [*samples.ids], times)
        return samples

    def _named(self, name: str, ids: list[str], keys: Array | None) -> None:
        """`keys` are an index, or each window's first and last time. All modalities' must agree."""
        earlier, self._ids = self._keys, self._ids or ids
        if keys is None or earlier is None or keys.shape != earlier.shape:
            self._keys = earlier if keys is None else keys
        elif (keys != earlier if keys.ndim == 1 else abs(keys - earlier) > np.diff(keys) / 2).any():
            raise UserError(
                f"'{name}' has another index or other times than the modalities before it. Align"
                " them, or give one data frame."
            )

    def _unused(self, frame: pd.DataFrame, used: Collection[str]) -> None:
        if unused := sorted({*map(_folded, frame.columns)} - {*used, *_NOT_INPUT}):
            self._note(f"the model does not use {', '.join(map(repr, unused))}.")

    def _numbers(self, name: str, values: Any) -> Array:
        try:
            if isinstance(values, pd.DataFrame):
                values = values.to_numpy("f4", na_value=np.nan)
            array = np.asarray(values, "f4")
        except (TypeError, ValueError):
            raise UserError(
                f"'{name}' must be numbers: an array, or a data frame with the model's columns."
            ) from None
        if not array.size:
            raise UserError(f"'{name}' is empty.")
        codes = missing_numbers(name, self._reading)
        return np.where(np.isin(array, np.array(codes, "f4")), np.nan, array) if codes else array

    def _media(self, name: str, shape: Shape, item: Any) -> Media | None:
        if item is None or isinstance(item, str | os.PathLike):
            return Media.of(Path(item), self._reading) if item else None
        if shape.kind == "image" and isinstance(item, np.ndarray | Image.Image):
            if isinstance(item, np.ndarray) and item.dtype.kind == "f" and np.isnan(item).all():
                return None
            item = encoded(item if isinstance(item, Image.Image) else picture(name, item))
        elif hasattr(item, "read"):
            item = item.read()
        if not isinstance(item, bytes | bytearray | memoryview):
            also = ", a PIL image or an array" * (shape.kind == "image")
            kind = type(item).__name__
            raise UserError(f"'{name}' cannot be a {kind}. Give a path, a file's bytes{also}.")
        return Media.of(Path(name), self._reading, bytes(item))

    def _note(self, cause: str) -> None:
        self._problems.append(Problem("data", cause, fatal=False))


def _folded(title: object) -> str:
    return normal(str(title)).strip().casefold()


def _has_names(titles: Any) -> bool:
    return any(isinstance(title, str) for title in titles)


def _is_timed(frame: pd.DataFrame) -> bool:
    return isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) or bool(frame.index.name)


def _as_frame(data: Any) -> Any:
    """Rows that name their cells, or one such row, as a data frame. Anything else as it is."""

    def is_row(row: Any) -> bool:
        return hasattr(row, "_fields") or (isinstance(row, pd.Series) and _has_names(row.index))

    rows = [data] if is_row(data) else data
    if (
        isinstance(rows, list | tuple)
        and rows
        and all(isinstance(r, dict) or is_row(r) for r in rows)
    ):
        return pd.DataFrame(list(rows)).infer_objects()
    return data


def _of_columns(columns: dict[Any, Any]) -> pd.DataFrame:
    """A single value stands for every row."""
    try:
        return pd.DataFrame(columns if any(map(np.ndim, columns.values())) else [columns])
    except ValueError:
        raise UserError("The table's columns must be of one length, or single values.") from None


def _text(frame: pd.DataFrame, index: str | None) -> Text:
    return Text(frame.to_csv(index=bool(index), index_label=index))


def _needs_reading(frame: pd.DataFrame, shape: Shape, reading: Reading) -> bool:
    """Whether it has words, categories or codes, which are read as a file's are."""
    worded = any(dtype.kind not in "fiub" for dtype in frame.dtypes)
    return worded or any(map(tables.category_of, shape.channels)) or bool(reading.missing)


def _items(values: Any) -> list[Any]:
    """One entry for each sample, and None for a gap."""
    single = isinstance(values, str | bytes | bytearray | memoryview) or hasattr(values, "read")
    items = [values] if single or not np.iterable(values) else list(values)
    gaps = (isinstance(e, str | float | type(pd.NA)) and (pd.isna(e) or e == "") for e in items)
    return [None if gap else each for each, gap in zip(items, gaps, strict=True)]


def _is_uneven(values: Any) -> bool:
    """Whether these are signals that make no one array: files, gaps, or of different lengths."""
    if not isinstance(values, list | tuple | pd.Series) or not len(values):
        return False
    arrays = [each.shape for each in values if getattr(each, "ndim", 0)]
    files = any(isinstance(each, str | os.PathLike) for each in values)
    return (
        files
        or (len(set(arrays)) > 1 or 0 < len(arrays) < len(values))
        or (isinstance(values, pd.Series) and bool(arrays))
    )


def _images(name: str, array: Array) -> list[Any]:
    if array.dtype.kind not in "fiub":
        return _items(array.tolist())
    if array.ndim == 3 and len(array) == 3 and array.shape[2] > 4:
        raise UserError(
            f"'{name}' may be three grey images or one with its colours first. Give a list of"
            " images, each (height, width) or (height, width, 3)."
        )
    return [array] if array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= 4) else list(array)
