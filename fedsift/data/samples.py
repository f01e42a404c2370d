"""One site's samples in memory. Images and audio stay on disk and are held as references."""

import hashlib
import io
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.schema import tables
from fedsift.values import Kind, Reading, Shape

Labels = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """Something to say of data. Only a `fatal` one stops a run; a `doubt` may be a mistake."""

    where: str
    cause: str
    fatal: bool = True
    doubt: bool = False
    rows: tuple[int, ...] | None = None
    """If the other samples are sound: those that it spoils. None are, if it has kept them out."""

    @classmethod
    def doubting(cls, where: str, cause: str) -> "Problem":
        return cls(where, cause, fatal=False, doubt=True)

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


@dataclass(frozen=True)
class Media:
    """An image or audio file, or the (left, top, right, bottom) box of an image."""

    path: Path
    box: tuple[int, int, int, int] | None = None
    frame: str = ""
    """Which of several to use."""
    legacy: bool = False
    content: bytes | None = field(default=None, repr=False)
    """Of a file that is held in memory. Then `path` is only its name."""

    @classmethod
    def of(cls, path: Path, reading: Reading, content: bytes | None = None) -> "Media":
        return cls(path, None, reading.frames, reading.legacy, content)

    def open(self) -> io.BufferedIOBase:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    @property
    def source(self) -> Any:
        """For a decoder, which takes a path or a file."""
        return self.path if self.content is None else self.open()


@dataclass(frozen=True, eq=False)
class Numbered(Sequence[str]):
    """A text for each sample that ends in a number, made only when it is asked for."""

    stems: list[str]
    numbers: Array
    which: Array | None = None
    """Each sample's stem, if there are several."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Any:
        which = None if self.which is None else self.which[rows]
        if isinstance(rows, int | np.integer):
            return f"{self.stems[which or 0]}{self.numbers[rows]}"
        return Numbered(self.stems, self.numbers[rows], which)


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
        """From a value, or None, for each sample."""
        shapes = {item.shape for item in items if isinstance(item, np.ndarray)}
        if len(shapes) != 1:
            return cls(kind, np.fromiter(items, object, len(items)), list(channels))
        gap = np.full(shapes.pop(), np.nan, "f4")
        values = np.array([gap if item is None else item for item in items], "f4")
        return cls(kind, values, list(channels))

    @classmethod
    def of_array(cls, array: Array, channels: Sequence[str] = ()) -> "Column":
        """A signal from (n, time, channels), or a table from (n, features)."""
        array = array.astype("f4", copy=False)
        names = list(channels) or [str(index) for index in range(array.shape[-1])]
        if array.ndim == 3 and len(gappy := np.flatnonzero(np.isnan(array).any(axis=(1, 2)))):
            array = array.copy()
            for row in gappy:
                array[row] = fill_gaps(array[row])
        return cls("table" if array.ndim == 2 else "signal", array, names)

    @property
    def dense(self) -> bool:
        return self.values.dtype != object

    @cached_property
    def present(self) -> Array:
        if self.dense:
            return np.asarray(self.known.any(axis=1))
        return np.array([value is not None for value in self.values], bool)

    @cached_property
    def known(self) -> Array:
        """(n, channels): whether a sample has any value in a channel or a table's column."""
        if self.dense:  # a signal's gaps are filled, so its first step tells
            return np.asarray(
                ~np.isnan(self.values if self.values.ndim == 2 else self.values[:, 0])
            )
        known = np.zeros((len(self.values), len(self.channels)), bool)
        for row in np.flatnonzero(self.present) if self.channels else ():
            known[row] = ~np.isnan(self.values[row]).all(axis=0)
        return known

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each value's content; empty where there is none."""
        return list(self.digesting())

    def digesting(self) -> Iterator[bytes]:
        pairs = zip(self.values, self.present, strict=True)
        return (_digest(value) if present else b"" for value, present in pairs)

    @cached_property
    def copies(self) -> Array:
        """A number for each sample, equal where their values are."""
        if self.kind != "table" or not self.dense:
            return numbered(self.digests)
        return np.asarray(
            pd.util.hash_pandas_object(pd.DataFrame(self.values, copy=False), index=False)
        )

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
        """A table with named columns, with the channels of `shape`. Any other column as it is."""
        if not (shape.flexible and self.dense and self.kind == "table"):
            return self
        if self.channels == shape.channels:
            return self
        values = tables.aligned(self.values, self.channels, shape.channels)
        return Column("table", values, shape.channels)

    def without(self, cells: Array) -> "Column":
        """The column with NaN wherever `cells`, of the shape of `known`, is true."""
        if self.dense:
            hidden = cells if self.values.ndim == 2 else cells[:, None]
            return replace(self, values=np.where(hidden, np.float32("nan"), self.values))
        values = self.values.copy()
        for row in np.flatnonzero(cells.any(axis=1)):
            left = (self.known[row] & ~cells[row]).any()
            values[row] = np.where(cells[row], np.float32("nan"), values[row]) if left else None
        return replace(self, values=values)


@dataclass(frozen=True)
class Samples:
    source: str
    ids: Sequence[str]
    """What `predict` calls each sample."""
    labels: list[Labels]
    columns: dict[str, Column]
    places: Sequence[str] | None = None
    """File and row of each sample, where the id does not say."""
    test: Array | None = None
    groups: list[str] | None = None
    spans: Array | None = None
    """Start and end of each sample on one clock, for windows of a recording."""
    multi_label: bool = False
    hidden: Array | None = None
    """Samples whose labels an experiment took away. Under `multi_label` nothing else shows it."""
    problems: list[Problem] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({label for labels in set(self.labels) for label in labels})

    @cached_property
    def kinds(self) -> Array:
        """A number for each sample, equal where their labels are."""
        return numbered(self.labels)

    @cached_property
    def labelled(self) -> Array:
        """With several labels per sample, an empty set of them is a label too."""
        known = np.fromiter(map(bool, self.labels), bool, len(self)) | self.multi_label
        return known if self.hidden is None else known & ~self.hidden

    @property
    def train_rows(self) -> Array:
        """The labelled ones. Unlabelled samples are never test samples."""
        return np.flatnonzero(self.labelled if self.test is None else self.labelled & ~self.test)

    @property
    def unlabelled_rows(self) -> Array:
        return np.flatnonzero(~self.labelled)

    @property
    def test_rows(self) -> Array:
        return np.arange(0) if self.test is None else np.flatnonzero(self.test)

    @cached_property
    def digests(self) -> list[bytes]:
        """Equal for two samples exactly when all their modalities are."""
        return list(self._digesting())

    def _digesting(self) -> Iterator[bytes]:
        columns = (self.columns[name] for name in sorted(self.columns))
        each = (c.digesting() if c.kind == "table" else c.digests for c in columns)
        return (hashlib.sha256(b"|".join(parts)).digest() for parts in zip(*each, strict=True))

    @cached_property
    def copies(self) -> Array:
        """A number for each sample, equal where all their modalities are."""
        return together([column.copies for column in self.columns.values()], len(self))

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """Of the labelled samples and of the others. Any sample, label or split changes one."""
        if self.labelled.all():
            return self._fingerprint(), ""
        parts = np.flatnonzero(self.labelled), self.unlabelled_rows
        return self.take(parts[0])._fingerprint(), self.take(parts[1])._fingerprint()

    def _fingerprint(self) -> str:
        about = repr((self.labels, self.test_rows.tolist(), sorted(self.columns))).encode()
        digest = hashlib.sha256(about)
        for each in self._digesting():
            digest.update(each)
        return digest.hexdigest()

    def where(self, row: int) -> str:
        return self.places[row] if self.places else f"{self.source}/{self.ids[row]}"

    def targets(self, classes: Sequence[str]) -> Array:
        index = {label: position for position, label in enumerate(classes)}
        distinct = dict.fromkeys(self.labels)
        targets = np.zeros((len(distinct), len(classes)), bool)
        for kind, labels in enumerate(distinct):
            targets[kind, [index[label] for label in labels]] = True
        return targets[self.kinds]

    def take(self, rows: Iterable[int], keep_empty: bool = False) -> "Samples":
        """These samples only. A modality that none of them has is dropped, unless `keep_empty`."""
        chosen = rows if isinstance(rows, np.ndarray) and len(rows) else np.fromiter(rows, int)

        def pick(values: Any) -> Any:
            if isinstance(values, list):
                return [values[row] for row in chosen.tolist()]
            return None if values is None else values[chosen]

        columns = {name: replace(c, values=pick(c.values)) for name, c in self.columns.items()}
        return replace(
            self,
            columns={m: c for m, c in columns.items() if keep_empty or c.present.any()},
            **{
                name: pick(getattr(self, name))
                for name in ("ids", "labels", "places", "test", "groups", "spans", "hidden")
            },
        )

    def noting(self, cause: str, doubt: bool = False) -> "Samples":
        note = Problem(self.source, cause, fatal=False, doubt=doubt)
        return replace(self, problems=[*self.problems, note])


def numbered(keys: Collection[Hashable]) -> Array:
    """A number for each key, counted from zero in the order in which they first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(numbers.__getitem__, keys), int, len(keys))


def together(numberings: Iterable[Array], count: int) -> Array:
    """The same, for the keys that several numberings make together."""
    found = np.zeros(count, int)
    for numbers in numberings:
        found = pd.factorize(found * count + pd.factorize(numbers)[0])[0]
    return found


def rows_by(numbers: Array) -> list[Array]:
    """The rows that share each number, in the order in which the numbers first appear."""
    codes = pd.factorize(numbers)[0]
    ends = np.cumsum(np.bincount(codes))[:-1]
    return np.split(np.argsort(codes, kind="stable"), ends) if len(codes) else []


def fill_gaps(signal: Array) -> Array:
    """Interpolate over NaN along time. A channel that has no value at all stays NaN."""
    gaps = np.isnan(signal)
    if not gaps.any():
        return signal
    filled, time = signal.copy(), np.arange(len(signal))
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
