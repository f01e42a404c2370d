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

Row = tuple[int, list[str]]
"""Its number, as a spreadsheet shows it, and its stripped cells."""


class Text(NamedTuple):
    """What stands for a file's content."""

    content: str
    separators: str = ","
    passed: int = 0
    """Rows of a stream that came between its header and these."""


@dataclass(frozen=True)
class Grid:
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
        """Columns by position, from row `first` on. Of `numbers`, those that hold nothing else."""
        texts, values, spoiled = defaultdict(list), defaultdict(list), set()
        count = 0
        for chunk in self._chunks(first, width, words, numbers):
            if (count := count + len(chunk)) > 10 * limits.SAMPLES:
                raise UserError(f"{self.path} has over {10 * limits.SAMPLES:,} rows. Split it.")
            for position, column in chunk.items():
                if position in words:
                    texts[position].append(Words.of(column.to_numpy()))
                elif column.dtype.kind in "fi":
                    with np.errstate(over="ignore"):
                        values[position].append(np.array(column, dtype))
                else:
                    spoiled.add(position)
        return (
            {at: Words.joined(texts.pop(at, [])).map(str.strip) for at in words},
            {
                at: np.concatenate([np.zeros(0, dtype), *values.pop(at, [])])
                for at in numbers
                if at not in spoiled
            },
        )

    def _chunks(
        self, first: int, width: int, words: Collection[int], numbers: Collection[int]
    ) -> Iterator[Any]:
        try:
            with self.open() as file:
                list(islice(_records(file, self.separator), first - 1))
                yield from pd.read_csv(
                    _Headed(self.separator.join(map(str, range(width))) + "\n", file),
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


class _Headed(io.TextIOBase):
    """A file behind a header of our own, which may be wider than any of its rows."""

    def __init__(self, header: str, file: TextIO) -> None:
        self._header, self._file = header, file

    def read(self, size: int | None = -1) -> str:
        header, self._header = self._header, ""
        return header or self._file.read(size or -1).replace("\0", " ")  # fixed-width padding


def open_grid(path: Path, labels: Collection[str], text: Text | None = None) -> Grid:
    """`labels` are the names that the label's column may have. `text` stands for the file's."""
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
    """The header is the row that names the label, or else the first that is as wide as the table.

    A row that still holds another separator after splitting was split by the wrong one.
    """
    with opener() as file:
        start, choices = file.read(2**16), []
    for separator in [each for each in separators if each in start] or ",":
        with opener() as file:
            filled = ((at, row) for at, row in enumerate(_records(file, separator), 1) if any(row))
            rows = list(islice(filled, 50))
        if not rows:
            return Grid(path, opener, separator, [])
        # pandas leaves the first cell of its header empty.
        widths = [sum(map(bool, row[1:])) + 1 for _, row in rows]
        usual = Counter(widths).most_common(1)[0][0]
        named = [i for i, (_, row) in enumerate(rows) if _names_any(row, labels)]
        wide = [i for i, width in enumerate(widths) if width >= usual]
        top = next((i for i in named if i in wide), (named or wide)[0])
        clean = not re.search(r"[;\t|]", "".join(rows[top][1]).rstrip(";|"))
        title = " ".join(cell for _, row in rows[:top] for cell in row)
        choices.append(((bool(named), clean, widths[top]), separator, rows[top:], title))
    return Grid(path, opener, *max(choices, key=lambda choice: choice[0])[1:])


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
    """As CSV: the only visible sheet that holds anything, or the only one that names the label."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.SHEET_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of 1 GiB. Split it.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = [sheet for sheet in sheets if any(map(any, islice(_rows(sheet), 200)))]
            named = [s for s in sheets if any(_names_any(r, labels) for r in islice(_rows(s), 50))]
            if len(sheets := named or sheets) > 1:
                titles = " and ".join(repr(sheet.title) for sheet in sheets[:2])
                raise UserError(f"{path} has the sheets {titles}. Hide all but one.")
            text = io.StringIO()
            csv.writer(text).writerows(row for sheet in sheets for row in _rows(sheet))
            return text.getvalue()
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError):
        raise UserError(
            f"{path} cannot be read as a workbook. Save it as .xlsx, without a password."
        ) from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # many programs record them wrongly
    for row in sheet.iter_rows(values_only=True):
        cells = [_spelled(value) for value in row]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _spelled(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        return str(pd.Timedelta(value))
    return "" if value is None else str(value).strip()
