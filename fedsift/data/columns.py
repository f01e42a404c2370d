"""The values of one modality. Images and audio stay on disk and are held as references."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.data.numbering import numbered
from fedsift.schema import tables
from fedsift.values import Kind, Reading, Shape


@dataclass(frozen=True)
class Media:
    """An image or audio file, or the (left, top, right, bottom) box of an image."""

    path: Path
    box: tuple[int, int, int, int] | None = None
    frame: str = ""
    """Which frame or page of several to use: "first" or "middle"."""
    stretch: str = ""
    """See `Reading.stretch`."""
    content: bytes | None = field(default=None, repr=False)
    """The bytes of a file that is held in memory. Then `path` is only its name."""

    @classmethod
    def of(cls, path: Path, reading: Reading, content: bytes | None = None) -> "Media":
        return cls(path, None, reading.frames, reading.stretch, content)

    def open(self) -> io.BufferedIOBase:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    @property
    def source(self) -> Any:
        """What to give a decoder: the path, or the content as an open file."""
        return self.path if self.content is None else self.open()


@dataclass(frozen=True)
class Column:
    """One modality, as one array with a row per sample.

    A table is (n, features) and a signal (n, time, channels), in float32. A row that is all NaN
    lacks the modality. Texts, `Media` and signals of unequal length are objects, or None.
    """

    kind: Kind
    values: Array
    channels: list[str] = field(default_factory=list)
    rate: float = 0.0
    unit: str = ""

    @classmethod
    def of_items(cls, kind: Kind, items: Sequence[Any], channels: Sequence[str] = ()) -> "Column":
        """Make a column from a value, or None, for each sample. Equal shapes are stacked."""
        shapes = {item.shape for item in items if isinstance(item, np.ndarray)}
        if len(shapes) != 1:
            return cls(kind, np.fromiter(items, object, len(items)), list(channels))
        gap = np.full(shapes.pop(), np.nan, "f4")
        values = np.array([gap if item is None else item for item in items], "f4")
        return cls(kind, values, list(channels))

    @classmethod
    def of_array(cls, array: Array, channels: Sequence[str] = ()) -> "Column":
        """Make a table from (n, features), or a signal without gaps from (n, time, channels)."""
        array = array.astype("f4", copy=False)
        names = list(channels) or [str(index) for index in range(array.shape[-1])]
        if array.ndim == 3:
            rows_with_gaps = np.flatnonzero(np.isnan(array).any(axis=(1, 2)))
            if len(rows_with_gaps):
                array = array.copy()
            for row in rows_with_gaps:
                array[row] = fill_gaps(array[row])
        return cls("table" if array.ndim == 2 else "signal", array, names)

    @property
    def dense(self) -> bool:
        return self.values.dtype != object

    @cached_property
    def present(self) -> Array:
        """(n,): whether a sample has the modality."""
        if self.dense:
            return np.asarray(self.known.any(axis=1))
        return np.array([value is not None for value in self.values], bool)

    @cached_property
    def known(self) -> Array:
        """(n, channels): whether a sample has any value in a channel or a table's column."""
        if self.dense:  # a signal's gaps are filled, so its first step tells
            first = self.values if self.values.ndim == 2 else self.values[:, 0]
            return np.asarray(~np.isnan(first))
        known = np.zeros((len(self.values), len(self.channels)), bool)
        if self.channels:
            for row in np.flatnonzero(self.present):
                known[row] = ~np.isnan(self.values[row]).all(axis=0)
        return known

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each value's content; empty where there is none."""
        return list(self.iter_digests())

    def iter_digests(self) -> Iterator[bytes]:
        pairs = zip(self.values, self.present, strict=True)
        return (_digest(value) if present else b"" for value, present in pairs)

    @cached_property
    def copies(self) -> Array:
        """A number for each sample, equal where their values are."""
        if self.kind != "table" or not self.dense:
            return numbered(self.digests)
        table = pd.DataFrame(self.values, copy=False)
        return np.asarray(pd.util.hash_pandas_object(table, index=False))

    def shape(self) -> Shape:
        shape = Shape(kind=self.kind, channels=self.channels, rate=self.rate).but(unit=self.unit)
        if self.kind != "signal":
            return shape
        if self.dense:
            return shape.but(length=self.values.shape[1])
        lengths = [len(value) for value in self.values[self.present]]
        return shape.but(length=int(np.median(lengths)), ragged=len(set(lengths)) > 1)

    def readings(self, rows: Array) -> Array:
        """(n, channels): a table's rows, or every time step of these rows' signals."""
        if self.dense:
            chosen = self.values if len(rows) == len(self.values) else self.values[rows]
            return chosen if chosen.ndim == 2 else chosen.reshape(-1, len(self.channels))
        return np.concatenate([np.empty((0, len(self.channels)), "f4"), *self.values[rows]])

    def within(self, low: Array, high: Array) -> "Column":
        """The column with each channel's values outside these bounds taken as missing."""

        def cut(values: Array) -> Array:
            return np.where((values < low) | (values > high), np.float32("nan"), values)

        if self.dense:
            return replace(self, values=self.of_array(cut(self.values)).values)
        items = [None if value is None else fill_gaps(cut(value)) for value in self.values]
        return replace(self, values=self.of_items(self.kind, items).values)

    def aligned(self, shape: Shape) -> "Column":
        """Give a table with named columns the channels of `shape`. Other columns are unchanged."""
        if not (shape.flexible and self.dense and self.kind == "table"):
            return self
        if self.channels == shape.channels:
            return self
        values = tables.aligned(self.values, self.channels, shape.channels)
        return Column("table", values, shape.channels)

    def followed_by(self, others: Sequence["Column | None"], sizes: Sequence[int]) -> "Column":
        """The column with these others' rows below its own. None stands for so many gaps."""
        items: list[Any] = []
        for other, size in zip([self, *others], [0, *sizes], strict=True):
            if other is None:
                items += [None] * size
                continue
            pairs = zip(other.aligned(self.shape()).values, other.present, strict=True)
            items += [value if present else None for value, present in pairs]
        return replace(self, values=self.of_items(self.kind, items).values)

    def without(self, cells: Array) -> "Column":
        """The column with NaN wherever `cells`, of the shape of `known`, is true."""
        if self.dense:
            hidden = cells if self.values.ndim == 2 else cells[:, None]
            return replace(self, values=np.where(hidden, np.float32("nan"), self.values))
        values = self.values.copy()
        for row in np.flatnonzero(cells.any(axis=1)):
            if (self.known[row] & ~cells[row]).any():
                values[row] = np.where(cells[row], np.float32("nan"), values[row])
            else:
                values[row] = None
        return replace(self, values=values)


def fill_gaps(signal: Array) -> Array:
    """Interpolate over NaN along time. A channel that has no value at all stays NaN."""
    gaps = np.isnan(signal)
    if not gaps.any():
        return signal
    filled = signal.copy()
    time = np.arange(len(signal))
    for channel in np.flatnonzero(gaps.any(axis=0) & ~gaps.all(axis=0)):
        known = ~gaps[:, channel]
        filled[:, channel] = np.interp(time, time[known], signal[known, channel])
    return filled


def resample(signal: Array, length: int) -> Array:
    """Stretch or shrink (time, channels) to `length` steps, linearly."""
    if len(signal) == length:
        return signal
    position = np.linspace(0, len(signal) - 1, length, dtype="f4")
    low = position.astype(int)
    share = (position - low)[:, None].astype("f4")
    high = np.minimum(low + 1, len(signal) - 1)
    return signal[low] * (1 - share) + signal[high] * share


def _digest(value: Any) -> bytes:
    if isinstance(value, Media):
        with value.open() as file:
            value = f"{hashlib.file_digest(file, 'sha256').hexdigest()} {value.box}{value.frame}"
    return hashlib.sha256(value.encode() if isinstance(value, str) else value.tobytes()).digest()
