"""CSV as people save it: any usual separator, a title on top, blank rows, decimal commas."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.data.samples import Labels, Problem, is_ignored, normal, parse_labels
from fedsift.errors import UserError
from fedsift.records import Array

_SEPARATORS = ",;\t|"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NUMERIC = r"[-+−(<>~'$€£ ]*\d[\d.,'’ \u00a0\u202f]*(?:e[-+]?\d+)?[-%)$€£ ]*"
TIME = ("time", "timestamp")
_SIDES = {"train": False, "training": False, "test": True, "testing": True}


@dataclass
class Sheet:
    """Columns of stripped text under lower-case names, and what was wrong with them."""

    path: Path
    separator: str
    cells: dict[str, list[str]]
    lines: list[int]
    problems: list[Problem] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.lines[row]}"

    def complain(self, row: int, cause: str) -> None:
        self.problems.append(Problem(self.where(row), cause))

    def labels(self, multi_label: bool) -> list[Labels]:
        cells = self.cells.get("label", [""] * len(self.lines))
        parsed = {cell: parse_labels(cell, multi_label) for cell in set(cells)}
        return [parsed[cell] for cell in cells]

    def test(self) -> Array | None:
        if not any(self.cells.get("split", ())):
            return None
        test, unknown = parse_split(self.cells["split"])
        for row in unknown:
            self.complain(row, f"split is '{self.cells['split'][row]}'. Write train or test.")
        return test

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column's cells are meant as numbers, well spelled or not."""
        filled = [cell.lower() for cell in self.cells[name] if cell.lower() not in _MISSING]
        return 2 * sum(bool(re.fullmatch(_NUMERIC, cell)) for cell in filled[:1000]) >= len(
            filled[:1000]
        )

    def numbers(self, name: str) -> Array:
        """A column as float64, NaN where empty. Other cells are reported, never guessed at."""
        text = pd.Series(self.cells[name], dtype=object).str.replace("−", "-")
        commas = text[text.str.contains(",", regex=False)]
        if len(commas):
            grouped = commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
            if text.str.contains(".", regex=False).any() or (grouped and self.separator != ";"):
                row = int(commas.index[0])
                self.complain(
                    row,
                    f"in column '{name}', the comma in '{text[row]}' may mark decimals or"
                    " thousands. Save it with one decimal mark and no thousands separators.",
                )
                return np.full(len(text), np.nan)
            text = text.str.replace(",", ".")
        values = np.array(pd.to_numeric(text, errors="coerce"), "f8")
        for row in np.flatnonzero(~(np.abs(values) < 1e14)).tolist():
            if (cell := self.cells[name][row]).lower() not in _MISSING:
                self.complain(
                    row,
                    f"'{cell}' in column '{name}' is not a plain number below 1e14."
                    " Correct it, or leave the cell empty.",
                )
            values[row] = np.nan
        return values


def parse_split(cells: Sequence[str]) -> tuple[Array, list[int]]:
    """Which rows are test samples, and which say neither train nor test."""
    sides = [_SIDES.get(cell.strip().lower()) for cell in cells]
    return np.array(sides, bool), [row for row, side in enumerate(sides) if side is None]


def read_sheet(path: Path, ignore: Sequence[str] = (), header: bool = True) -> Sheet:
    """Read a CSV file. With `header` off, a first row of numbers is data and not names."""
    if path.stat().st_size > limits.ARRAY_BYTES // 4:
        raise UserError(f"{path} is over the limit of 1 GiB for a CSV file. Split it.")
    try:
        separator, top = _find_header(path)
        rows = list(islice(_rows(path, separator, strict=True), top, None))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if not rows:
        raise UserError(f"{path} is empty. Give it a header and at least one row.")
    titles = rows[0][1]
    indexed = not titles[0] and [row[0] for _, row in rows[1:3]] == ["0", "1"]
    if header or indexed or not all(re.fullmatch(_NUMERIC, c.lower()) for c in titles if c):
        names = [normal(title).casefold() for title in titles]
        rows = [(line, row) for line, row in rows[1:] if row != titles]
    else:
        names = [f"{index:05}" for index in range(len(titles))]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path} has two columns named '{twice[0]}'. Rename one.")

    sheet = Sheet(path, separator, {}, [line for line, _ in rows])
    for index, (_, row) in enumerate(rows):
        if any(row[len(names) :]):
            sheet.complain(index, "it has more cells than the header. Put such text in quotes.")
    for position, name in enumerate(names):
        cells = [row[position] if position < len(row) else "" for _, row in rows]
        if name and not name.startswith("unnamed: ") and not is_ignored(name, ignore):
            sheet.cells[name] = cells
        elif not name and any(cells):
            cause = f"column {position + 1} has no name and is left out."
            sheet.problems.append(Problem(str(path), cause, fatal=False))
    return sheet


def _rows(path: Path, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise UserError(f"{path}, row {line}: {error}. Check its quotes.") from None


def _find_header(path: Path) -> tuple[str, int]:
    """The separator, and how many filled rows stand above the header.

    The header is the row that names `label`. Without one it is the first row as wide as the
    table. A row that still holds another separator after splitting was split by the wrong one.
    """
    choices = []
    for separator in _SEPARATORS:
        rows = [row for _, row in islice(_rows(path, separator, strict=False), 50)]
        if not rows:
            return separator, 0
        # pandas leaves the first cell of its header empty.
        widths = [sum(map(bool, row[1:])) + 1 for row in rows]
        usual = Counter(widths).most_common(1)[0][0]
        named = [i for i, row in enumerate(rows) if "label" in map(str.casefold, row)]
        wide = [i for i, width in enumerate(widths) if width >= usual]
        top = next((i for i in named if i in wide), (named or wide)[0])
        clean = not re.search(r"[;\t|]", "".join(rows[top]))
        choices.append(((bool(named), clean, widths[top]), separator, top))
    _, separator, top = max(choices, key=lambda choice: choice[0])
    return separator, top
