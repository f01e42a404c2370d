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
from fedsift.data.columns import Column, Media, fill_gaps
from fedsift.data.formats.names import missing_by_channel, normal
from fedsift.data.formats.pictures import encoded, picture
from fedsift.data.formats.sheet import Sheet
from fedsift.data.planning.expected import Expected
from fedsift.data.reading import objects
from fedsift.data.reading.signals import signal_column
from fedsift.data.reading.streams import read_stream
from fedsift.data.reading.table import table_with
from fedsift.data.reading.windows import cut_into_windows
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Reading, Shape

_NOT_INPUT = ("label", "split", "group")


def read_memory(data: Any, reading: Reading, expected: Expected) -> Samples:
    """Read a program's data as samples for a model."""
    data = objects.rows_as_frame(data)
    reader, known = _Reader(reading, expected), expected.shapes
    if isinstance(data, pd.DataFrame) and objects.has_names(data.columns):
        return reader.frame(data)
    if not isinstance(data, Mapping):
        if len(known) > 1:
            example = ", ".join(f"{name!r}: ..." for name in known)
            raise UserError(f"The model has several modalities. Give a dict, as in {{{example}}}.")
        data = dict.fromkeys(known, data)
    return reader.modalities(data)


class _Reader:
    """Reads one call's modalities, and gathers their problems and the samples' ids."""

    def __init__(self, reading: Reading, expected: Expected) -> None:
        self._reading = reading
        self._expected, self._known = expected, expected.shapes
        self._problems: list[Problem] = []
        self._ids: list[str] = []
        self._keys: Array | None = None

    def frame(self, frame: pd.DataFrame) -> Samples:
        """Read a data frame with a row for each sample; or for a model of signals, each step."""
        titles = {_folded(title): title for title in frame.columns}
        data = {
            name: frame[titles[name]]
            for name in self._known
            if name in titles and frame[titles[name]].dtype.kind not in "fiub"
        }
        if not data and {shape.kind for shape in self._known.values()} == {"signal"}:
            return self._recording(frame, "data")
        rest = frame.drop(columns=[titles[name] for name in data])
        rest_is_used = False
        for name, shape in self._known.items():
            takes_columns = shape.kind == "table" and (shape.named or len(self._known) == 1)
            if takes_columns and (not data or titles.keys() & tables.by_column(shape.channels)):
                data[name] = rest
                rest_is_used = True
        if not rest_is_used:
            self._note_unused(rest, ())
        return self.modalities(data)

    def modalities(self, data: Mapping[Any, Any]) -> Samples:
        """Read values by modality. A table's columns may also be keys of their own."""
        data = {name: values for name, values in data.items() if values is not None}
        for name, shape in self._known.items():
            if shape.flexible and name not in data:
                titles = tables.by_column(shape.channels)
                if loose := [key for key in data if _folded(key) in titles]:
                    data[name] = objects.columns_as_frame({key: data.pop(key) for key in loose})
        columns = {}
        for name, shape in self._known.items():
            if name in data and (column := self._column(name, shape, data[name])):
                columns[name] = column
        counts = {name: len(column.values) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"'{name}' has {count}" for name, count in counts.items())
            raise UserError(
                f"Every modality needs one entry per sample, but {listed}. A gap is None or NaN."
            )
        count = max(counts.values(), default=0)
        ids = self._ids if len(self._ids) == count else list(map(str, range(count)))
        samples = Samples("data", ids, [()] * count, columns, problems=self._problems)
        for name in sorted(map(str, set(data) - set(columns))):
            samples = samples.noting(f"the model does not use '{name}'.")
        return samples

    def _column(self, name: str, shape: Shape, values: Any) -> Column | None:
        if shape.kind == "table" and isinstance(values, dict):
            values = objects.columns_as_frame(values)
        elif shape.kind == "table":
            values = objects.rows_as_frame(values)
        if isinstance(values, pd.DataFrame | pd.Series):
            rows_are_steps = shape.kind == "signal" and values.dtypes is not np.dtype(object)
            if not rows_are_steps:
                index = list(map(str, values.index))
                self._set_ids(name, index, np.array(index))
        if shape.kind == "table":
            return self._table(name, shape, values)
        if shape.kind == "signal":
            return self._signal(name, shape, values)
        if isinstance(values, np.ndarray):
            items = objects.array_as_items(name, values)
        else:
            items = objects.as_items(values)
        if shape.kind != "text":
            return Column.of_items(shape.kind, [self._media(name, shape, item) for item in items])
        for item in items:
            if not isinstance(item, str | None):
                raise UserError(f"'{name}' must be texts, and one is a {type(item).__name__}.")
        return Column.of_items("text", items)

    def _table(self, name: str, shape: Shape, values: Any) -> Column | None:
        titles = []
        if isinstance(values, pd.DataFrame) and objects.has_names(values.columns):
            if not shape.named:
                values = values[[title for title in values if _folded(title) not in _NOT_INPUT]]
                self._note(f"the model has no names for the columns of '{name}'; order counts.")
            elif _needs_parsing(values, shape, self._reading):
                sheet = Sheet(Path(name), self._reading, source=_with_index(values, "(row)"))
                table = table_with(sheet, shape.channels)
                self._problems += sheet.problems
                self._note_unused(values, tables.by_column(shape.channels))
                return table
            else:
                titles = list(map(_folded, values.columns))
        array = np.atleast_2d(self._numbers(name, values))
        if array.ndim != 2:
            raise UserError(f"'{name}' has the shape {array.shape}. Give (samples, columns).")
        return Column.of_array(array, titles)

    def _signal(self, name: str, shape: Shape, values: Any) -> Column | None:
        if isinstance(values, pd.DataFrame):
            timed = objects.is_timed(values)
            named = objects.has_names(values.columns)
            fits = len(values.columns) == len(shape.channels)
            if timed and fits and not (named and shape.named):
                numbered = [f"{name}_{index:05}" for index in range(len(shape.channels))]
                values = values.set_axis(shape.channels if shape.named else numbered, axis=1)
            if timed or (named and (shape.named or not fits)):
                samples = self._recording(values, name)
                self._problems += samples.problems
                return samples.columns.get(name)
        elif isinstance(values, list | tuple) and any(
            isinstance(value, pd.DataFrame) for value in values
        ):
            raise UserError(
                f"'{name}' is a list of data frames. Give each by itself, or as arrays."
            )
        elif isinstance(values, str | os.PathLike) or objects.are_separate_signals(values):
            return self._separate_signals(name, shape, objects.as_items(values))
        array = self._numbers(name, values)
        channels = len(shape.channels)
        if channels == 1 and array.ndim < 3 and array.shape[1:] in ((), (shape.length,)):
            array = array[..., None]
        if array.ndim not in (2, 3) or array.shape[-1] != channels:
            swapped = " It seems transposed." if array.shape[-2:-1] == (channels,) else ""
            raise UserError(
                f"'{name}' has the shape {array.shape}. Give (time, {channels}), or for several"
                f" windows (n, {shape.length}, {channels}).{swapped}"
            )
        if array.ndim == 2:
            array = array[None] if shape.ragged else self._windows(name, array, shape.length)
        return Column.of_array(array)

    def _separate_signals(self, name: str, shape: Shape, items: list[Any]) -> Column:
        """Read a signal for each sample, from files or from arrays of any lengths."""
        if all(isinstance(item, str | os.PathLike | None) for item in items):

            def complain(row: int, error: UserError) -> None:
                self._problems.append(Problem(str(items[row]), str(error), rows=(row,)))

            paths = [Path(item) if item else None for item in items]
            return signal_column(paths, self._reading, shape, complain)
        arrays = [None if item is None else self._numbers(name, item) for item in items]
        for row, array in enumerate(arrays):
            if array is None:
                continue
            if not array.ndim or not len(array) or array[0].size != len(shape.channels):
                wanted = f"(time, {len(shape.channels)})"
                raise UserError(f"'{name}' has a signal of shape {array.shape}. Give {wanted}.")
            if not shape.ragged and len(array) != shape.length:
                raise UserError(f"'{name}' has a window of {len(array)} steps, not {shape.length}.")
            arrays[row] = fill_gaps(array.reshape(len(array), -1))
        return Column.of_items("signal", arrays, list(map(str, range(len(shape.channels)))))

    def _windows(self, name: str, signal: Array, length: int) -> Array:
        """Cut (time, channels) into windows, which are named by their first steps."""
        if len(signal) < length:
            raise UserError(f"'{name}' has {len(signal)} steps, and a window needs {length}.")
        stride = max(self._reading.stride * length // self._reading.window, 1)
        windows = sliding_window_view(signal, (length, signal.shape[1]))[::stride, 0]
        if windows.nbytes > limits.ARRAY_BYTES:
            raise UserError(
                f"The windows of '{name}' are over the limit of 4 GiB. Give it in parts."
            )
        self._ids = [str(index * stride) for index in range(len(windows))]
        return np.array(windows)

    def _recording(self, frame: pd.DataFrame, name: str) -> Samples:
        """Read a data frame with a row for each step in time, as a recording's file is read."""
        index = frame.index.name or "time"
        index_is_clock = objects.is_timed(frame) and index not in frame.columns
        rows = _with_index(frame, index) if index_is_clock else frame
        stream = read_stream(
            Sheet(Path(name), self._reading, source=rows), Path(name), self._expected
        )
        samples = cut_into_windows(Path(name), stream, self._reading, self._expected)
        if not len(samples):
            window = self._reading.window
            raise UserError(
                f"The data frame has no unbroken stretch of {window} steps for a window."
            )
        assert samples.spans is not None
        times = stream.clock.seconds[samples.spans - [0, 1]] if stream.clock else None
        self._set_ids(name, list(samples.ids), times)
        return samples

    def _set_ids(self, name: str, ids: list[str], keys: Array | None) -> None:
        """Keep the first modality's ids, and refuse one whose samples are not the same.

        `keys` are a data frame's index, or each window's first and last time.
        """
        if not self._ids:
            self._ids = ids
        if keys is None:
            return
        if self._keys is None or keys.shape != self._keys.shape:
            self._keys = keys
            return
        if keys.ndim == 1:
            differ = keys != self._keys
        else:
            half_window = np.diff(keys) / 2
            differ = abs(keys - self._keys) > half_window
        if differ.any():
            raise UserError(
                f"'{name}' has another index or other times than the modalities before it. Align"
                " them, or give one data frame."
            )

    def _note_unused(self, frame: pd.DataFrame, used: Collection[str]) -> None:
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
        channels = self._known[name].channels
        if array.shape[-1:] != (len(channels),):
            channels = channels[:1]
        for codes in missing_by_channel(name, channels, self._reading):
            array = np.where(array == codes, np.float32("nan"), array)
        return array

    def _media(self, name: str, shape: Shape, item: Any) -> Media | None:
        """Refer to a path; or hold an image, an array or an open file as a file's bytes."""
        if item is None or isinstance(item, str | os.PathLike):
            return Media.of(Path(item), self._reading) if item else None
        if shape.kind == "image" and isinstance(item, np.ndarray | Image.Image):
            if isinstance(item, np.ndarray) and item.dtype.kind == "f" and np.isnan(item).all():
                return None
            item = encoded(item if isinstance(item, Image.Image) else picture(name, item))
        elif hasattr(item, "read"):
            item = item.read()
        if not isinstance(item, bytes | bytearray | memoryview):
            also = ", a PIL image or an array" if shape.kind == "image" else ""
            kind = type(item).__name__
            raise UserError(f"'{name}' cannot be a {kind}. Give a path, a file's bytes{also}.")
        return Media.of(Path(name), self._reading, bytes(item))

    def _note(self, cause: str) -> None:
        self._problems.append(Problem("data", cause, fatal=False))


def _folded(title: object) -> str:
    return normal(str(title)).strip().casefold()


def _with_index(frame: pd.DataFrame, title: Any) -> pd.DataFrame:
    """The frame with its index as a first column, so that no row is empty."""
    return frame.set_axis(frame.index.to_flat_index().rename(title)).reset_index()


def _needs_parsing(frame: pd.DataFrame, shape: Shape, reading: Reading) -> bool:
    """Whether a table has words, categories or missing codes, which are read as a file's are."""
    worded = any(dtype.kind not in "fiub" for dtype in frame.dtypes)
    return worded or any(map(tables.category_of, shape.channels)) or bool(reading.missing)
