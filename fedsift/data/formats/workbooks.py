"""A workbook's sheet as CSV text."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from fedsift import limits
from fedsift.errors import UserError

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def worksheet(path: Path, is_header: Callable[[list[str]], bool], most_rows: int | None) -> str:
    """Convert a workbook's one visible, filled sheet; or the one that has the header."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.SHEET_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of 1 GiB. Split it.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(map(any, islice(_rows(sheet), 200)))]
            headed = [sheet for sheet in filled if any(map(is_header, islice(_rows(sheet), 50)))]
            sheets = headed or filled
            if len(sheets) > 1:
                titles = " and ".join(repr(sheet.title) for sheet in sheets[:2])
                raise UserError(f"{path} has the sheets {titles}. Hide all but one, or save each.")
            text = io.StringIO()
            for sheet in sheets:
                csv.writer(text).writerows(islice(_unmerged_rows(sheet), most_rows))
            return text.getvalue()
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError):
        raise UserError(
            f"{path} cannot be read as a workbook. Save it as .xlsx, without a password."
        ) from None


def _unmerged_rows(sheet: Any) -> Iterator[list[str]]:
    """A merged cell holds its value in each of its rows. Read-only, openpyxl does not list them."""
    from openpyxl.utils import range_boundaries

    merged_from = defaultdict(list)
    with sheet._get_source() as source:
        for cells in _MERGED.findall(source.read()):
            column, top, _, bottom = range_boundaries(cells.decode())
            merged_from[top].append((column - 1, bottom))
    carried: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(_rows(sheet), 1):
        for column, (text, bottom) in carried.items():
            if number <= bottom and row:
                row += [""] * (column + 1 - len(row))
                row[column] = text
        for column, bottom in merged_from.get(number, ()):
            carried[column] = "".join(row[column : column + 1]), bottom
        yield row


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
