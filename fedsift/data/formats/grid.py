"""The rows and columns of a sheet in any format, below whatever stands above its header."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import charset_normalizer
import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.formats.cells import NO_NUMBER, Words
from fedsift.data.formats.frames import READERS, read_frame
from fedsift.data.formats.names import normal
from fedsift.data.formats.workbooks import worksheet
from fedsift.errors import UserError

SUFFIXES = (".csv", ".tsv", ".xlsx", *READERS, ".txt")
_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
"""Beside UTF-8. A few letters among numbers cannot tell the other code pages apart."""
_HEAD_ROWS = 50
SEPARATORS = ",;\t|"
_GAPS = sorted(
    {spell(text) for text in NO_NUMBER for spell in (str, str.upper, str.title)} | {"NaN"}
)
"""The spellings that pandas is to read as NaN in a column of numbers."""

Row = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its stripped cells."""


class Text(NamedTuple):
    """CSV text in memory, which is read in place of a file."""

    content: str
    separators: str = ","
    passed: int = 0
    """Rows of a stream that came between its header and these."""


@dataclass(frozen=True)
class Grid:
    """A CSV file whose separator and header are known. Its columns are loaded on demand."""

    path: Path
    open: Callable[[], TextIO]
    separator: str
    head: list[Row]
    """The header, and the first filled rows below it."""
    title: str = ""
    """What stands above the header."""
    encoding: str = ""
    """If it is not UTF-8."""
    most_rows: int | None = None

    @property
    def decimal_commas(self) -> bool:
        cells = (cell for _, row in self.head for cell in row)
        return self.separator == ";" and any(re.fullmatch(r"-?\d+,\d+", cell) for cell in cells)

    def load(
        self, first: int, width: int, words: Collection[int], numbers: Collection[int], dtype: str
    ) -> tuple[dict[int, Words], dict[int, Array]]:
        """Load the columns at these positions, as words or as numbers, from row `first` on.

        A column in `numbers` that holds anything else is left out.
        """
        text_parts = defaultdict(list)
        number_parts = defaultdict(list)
        not_numbers = set()
        rows = 0
        for chunk in self._chunks(first, width, words, numbers):
            rows += len(chunk)
            if rows > 10 * limits.SAMPLES:
                raise UserError(f"{self.path} has over {10 * limits.SAMPLES:,} rows. Split it.")
            for position, column in chunk.items():
                if position in words:
                    text_parts[position].append(Words.of(column.to_numpy()))
                elif column.dtype.kind in "fi":
                    with np.errstate(over="ignore"):
                        number_parts[position].append(np.array(column, dtype))
                else:
                    not_numbers.add(position)
        # Popping frees a column's parts as soon as they are joined.
        texts = {
            position: Words.joined(text_parts.pop(position, [])).map(str.strip)
            for position in words
        }
        values = {
            position: np.concatenate([np.zeros(0, dtype), *number_parts.pop(position, [])])
            for position in numbers
            if position not in not_numbers
        }
        return texts, values

    def _chunks(
        self, first: int, width: int, words: Collection[int], numbers: Collection[int]
    ) -> Iterator[Any]:
        header = self.separator.join(map(str, range(width))) + "\n"
        try:
            with self.open() as file:
                list(islice(_records(file, self.separator), first - 1))  # skip to row `first`
                yield from pd.read_csv(
                    _WithHeader(header, file),
                    sep=self.separator,
                    decimal="," if self.decimal_commas else ".",
                    header=0,
                    names=range(width),
                    index_col=False,
                    usecols=sorted({*words, *numbers}),
                    dtype=dict.fromkeys(words, object),
                    na_values=dict.fromkeys(numbers, _GAPS),
                    keep_default_na=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                    nrows=self.most_rows,
                    chunksize=max(1000, chunks.CELLS // 4 // width),
                )
        except pd.errors.ParserError as error:
            row = re.search(r"row (\d+)", str(error))
            place = f", row {first + int(row[1]) - 1}" if row else ""
            raise UserError(
                f"{self.path}{place}: a quote is never closed. Check its quotes."
            ) from None


class _WithHeader(io.TextIOBase):
    """A file behind a header of our own, which may be wider than any of its rows."""

    def __init__(self, header: str, file: TextIO) -> None:
        self._header = header
        self._file = file

    def read(self, size: int | None = -1) -> str:
        if self._header:
            header, self._header = self._header, ""
            return header
        return self._file.read(size or -1).replace("\0", " ")  # fixed-width padding


class FrameGrid:
    """A data frame, with the cells that it would have as a CSV file."""

    separator, title, encoding, decimal_commas = ",", "", "", False

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        rows = [frame.columns.map(str), *_as_texts(frame.head(_HEAD_ROWS))]
        stripped = enumerate(([cell.strip() for cell in row] for row in rows), 1)
        self.head: list[Row] = [(number, cells) for number, cells in stripped if any(cells)]

    def load(
        self, first: int, width: int, words: Collection[int], numbers: Collection[int], dtype: str
    ) -> tuple[dict[int, Words], dict[int, Array]]:
        frame = self._frame.iloc[max(first - 2, 0) :]
        frame = frame.set_axis(range(frame.shape[1]), axis=1).reindex(columns=range(width))
        texts = {
            position: Words.of(_as_texts(frame[position])).map(str.strip) for position in words
        }
        values = {}
        for position in numbers:
            with suppress(ValueError, TypeError), np.errstate(over="ignore"):
                if frame[position].dtype.kind not in "bmM":
                    column = pd.to_numeric(frame[position])
                    values[position] = column.to_numpy(dtype, na_value=np.nan)
        return texts, values


def _as_texts(cells: pd.DataFrame | pd.Series) -> Array:
    return np.where(cells.isna(), "", cells.astype(str).to_numpy(object))


def open_grid(
    path: Path, labels: Collection[str], source: Text | pd.DataFrame | None, most_rows: int | None
) -> Grid | FrameGrid:
    """Open a file, or `source` in its place. `labels` are the names the label's column may have."""
    suffix = path.suffix.lower()
    if source is None and suffix == ".xlsx":
        source = Text(worksheet(path, partial(_names_any, names=labels), most_rows))
    elif source is None and path.stat().st_size > limits.SHEET_BYTES:
        raise UserError(f"{path} is over the limit of 1 GiB for a sheet. Split it.")
    elif source is None and suffix in READERS:
        source = read_frame(path)

    grid: Grid | FrameGrid
    if isinstance(source, Text):
        opener = partial(io.StringIO, source.content, None)
        grid = _find_header(path, opener, labels, source.separators)
    elif source is not None:
        grid = FrameGrid(source.iloc[:most_rows])
    else:
        encoding = _encoding_of(path)
        grid = _find_header(path, partial(path.open, encoding=encoding or "utf-8-sig"), labels)
        grid = replace(grid, encoding=encoding, most_rows=most_rows)
    if not grid.head:
        raise UserError(f"{path} is empty. Give it a header and at least one row.")
    return grid


def _encoding_of(path: Path) -> str:
    """Empty for UTF-8."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            while file.read(2**20):
                pass
        return ""
    except UnicodeDecodeError:
        if match := charset_normalizer.from_path(
            path, cp_isolation=_ENCODINGS, threshold=0.5
        ).best():
            return match.encoding
        raise UserError(
            f"{path} is not text in a known encoding. Save it as 'CSV UTF-8'."
        ) from None


def _find_header(
    path: Path, opener: Callable[[], TextIO], labels: Collection[str], separators: str = SEPARATORS
) -> Grid:
    """Try each separator, and keep the one that gives the best header.

    The best names the label; then, has no other separator left in its cells; then, is widest.
    """
    with opener() as file:
        start = file.read(2**16)
    occurring = [separator for separator in separators if separator in start]
    ranked = []
    for separator in occurring or [" " if path.suffix.lower() == ".txt" else ","]:
        with opener() as file:
            records = enumerate(_records(file, separator), 1)
            rows = list(islice((row for row in records if any(row[1])), _HEAD_ROWS))
        if not rows:
            return Grid(path, opener, separator, [])
        top = _header_index(rows, labels)
        header = rows[top][1]
        well_split = not re.search(r"[;\t|]", "".join(header).rstrip(";|"))
        rank = (_names_any(header, labels), well_split, _width(header))
        title = " ".join(cell for _, cells in rows[:top] for cell in cells)
        ranked.append((rank, Grid(path, opener, separator, rows[top:], title)))
    return max(ranked, key=lambda pair: pair[0])[1]


def _header_index(rows: list[Row], labels: Collection[str]) -> int:
    """The row that names the label, or else the first that is as wide as the table."""
    widths = [_width(cells) for _, cells in rows]
    usual = Counter(widths).most_common(1)[0][0]
    wide = [index for index, width in enumerate(widths) if width >= usual]
    naming = [index for index, (_, cells) in enumerate(rows) if _names_any(cells, labels)]
    both = [index for index in naming if index in wide]
    return (both or naming or wide)[0]


def _width(cells: list[str]) -> int:
    """Count the filled cells. The first always counts, since pandas leaves it empty in a header."""
    return 1 + sum(map(bool, cells[1:]))


def _names_any(row: list[str], names: Collection[str]) -> bool:
    return any(normal(cell).casefold().rstrip(";") in names for cell in row)


def _records(file: TextIO, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(iter(file.readline, ""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ([cell.strip().strip("\0") for cell in row] for row in reader)
    except csv.Error:  # a field that runs on and on, as with the wrong separator
        return
