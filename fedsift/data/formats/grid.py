"""The rows and columns of a CSV file or a workbook, below whatever stands above its header."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.formats.cells import NO_NUMBER, Words
from fedsift.data.formats.names import normal
from fedsift.errors import UserError

SUFFIXES = (".csv", ".tsv", ".xlsx")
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
                    chunksize=max(1000, chunks.CELLS // 4 // width),
                )
        except UnicodeDecodeError:
            raise _not_text(self.path) from None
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


def open_grid(path: Path, labels: Collection[str], text: Text | None = None) -> Grid:
    """Open a file, or `text` in its place. `labels` are the names the label's column may have."""
    if text is None and path.suffix.lower() == ".xlsx":
        text = Text(_worksheet(path, labels))
    if text is None and path.stat().st_size > limits.SHEET_BYTES:
        raise UserError(f"{path} is over the limit of 1 GiB for a CSV file. Split it.")
    opener: Callable[[], TextIO] = partial(path.open, encoding="utf-8-sig")
    if text is not None:
        opener = partial(io.StringIO, text.content, None)
    try:
        grid = _find_header(path, opener, labels, text.separators if text else SEPARATORS)
    except UnicodeDecodeError:
        raise _not_text(path) from None
    if not grid.head:
        raise UserError(f"{path} is empty. Give it a header and at least one row.")
    return grid


def _find_header(
    path: Path, opener: Callable[[], TextIO], labels: Collection[str], separators: str
) -> Grid:
    """Try each separator, and keep the one that gives the best header.

    The best names the label; then, has no other separator left in its cells; then, is widest.
    """
    with opener() as file:
        start = file.read(2**16)
    occurring = [separator for separator in separators if separator in start]
    ranked = []
    for separator in occurring or [","]:
        with opener() as file:
            records = enumerate(_records(file, separator), 1)
            rows = list(islice(((number, cells) for number, cells in records if any(cells)), 50))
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


def _not_text(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")


def _worksheet(path: Path, labels: Collection[str]) -> str:
    """Convert a workbook's one visible, filled sheet to CSV; or the one that names the label."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.SHEET_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of 1 GiB. Split it.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(map(any, islice(_rows(sheet), 200)))]
            sheets = [sheet for sheet in filled if _names_label(sheet, labels)] or filled
            if len(sheets) > 1:
                titles = " and ".join(repr(sheet.title) for sheet in sheets[:2])
                raise UserError(f"{path} has the sheets {titles}. Hide all but one.")
            text = io.StringIO()
            csv.writer(text).writerows(row for sheet in sheets for row in _rows(sheet))
            return text.getvalue()
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError):
        raise UserError(
            f"{path} cannot be read as a workbook. Save it as .xlsx, without a password."
        ) from None


def _names_label(sheet: Any, labels: Collection[str]) -> bool:
    return any(_names_any(row, labels) for row in islice(_rows(sheet), 50))


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # many programs record them wrongly
    for row in sheet.iter_rows(values_only=True):
        cells = [_cell_text(value) for value in row]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _cell_text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        return str(pd.Timedelta(value))
    return "" if value is None else str(value).strip()
