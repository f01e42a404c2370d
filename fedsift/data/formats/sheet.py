"""A sheet as people save it: named columns, without its units, totals and empty rows."""

import copy
import operator
import re
import zlib
from collections import Counter
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.data.formats import cells
from fedsift.data.formats.cells import NO_NUMBER, Words, is_number
from fedsift.data.formats.grid import Row, Text, open_grid
from fedsift.data.formats.names import is_ignored, missing_codes, missing_numbers, normal
from fedsift.data.samples import Problem
from fedsift.errors import UserError
from fedsift.values import Reading

MOST_COMPLAINTS = 1000
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|```", re.IGNORECASE)
_MEASUREMENT = re.compile(r"(?!1/|10[\^*e])[^a-z]?\.?\d|inf")
"""How a value starts. Units such as 1/min and 10^9/l do not."""
_PADDED = re.compile(r"0\d+")


class Sheet:
    """A table's columns under lower-case names, and the problems met in reading them.

    A column that holds only numbers is not made into text unless that is asked for.
    With `header` off, a first row of numbers is data and not names. `source` is read in place of
    the file.
    """

    def __init__(
        self,
        path: Path,
        reading: Reading,
        *,
        header: bool = True,
        dtype: str = "f8",
        source: Text | pd.DataFrame | None = None,
        most_rows: int | None = None,
    ) -> None:
        self.path = path
        self.reading = reading
        self.problems: list[Problem] = []
        self.faulty: set[int] = set()
        """The rows that were complained of."""
        self._passed = source.passed if isinstance(source, Text) else 0
        self.units: dict[str, str] = {}
        self.parsed: dict[tuple[str, str], Any] = {}
        """What each column has been parsed as, so that none is parsed twice."""
        self._whole: tuple[Sheet, Array] | None = None
        labels = [name.casefold() for name in (*reading.label_column, "label")]
        self._grid = open_grid(path, labels, source, most_rows)
        if self._grid.encoding:
            self.note(f"it is not UTF-8, and is read as {self._grid.encoding.replace('_', '-')}.")
        self.title = self._grid.title
        self.header_row, self._titles = self._grid.head[0]
        rows = self._grid.head[1:]
        if _have_row_names(rows, len(self._titles)):
            self._titles = ["", *self._titles]
        self._terminator = self._find_terminator(rows)
        if header or self._looks_like_header(rows):
            names = [normal(title).casefold() for title in self._titles]
            names[-1] = names[-1].rstrip(self._terminator)
            self._first_row = self.header_row + 1
        else:
            names = [f"{position:05}" for position in range(len(self._titles))]
            self._first_row = self.header_row
            rows = self._grid.head
        if not rows:
            raise UserError(f"{path} has a header and no rows. Export it again, or set 'ignore'.")
        self._ignored: dict[str, int] = {}
        self._positions = self._find_positions(names, labels)
        self.names, self.ignored = list(self._positions), list(self._ignored)
        if self._starts_with_units(rows, labels):
            units_row, units = rows[0]
            self.units = dict(zip(names, units, strict=False))
            self._first_row = units_row + 1
            rows = rows[1:]
            self.note("the row below the header holds units, and is skipped.")
        self._load(names, rows, dtype)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Array) -> Self:
        """A sheet of these rows, with no problems yet."""
        part = copy.copy(self)
        part.problems, part.faulty, part.parsed, part._words = [], set(), {}, {}
        part.lines, part._whole = self.lines[rows], (self, rows)
        part._numbers = {position: values[rows] for position, values in self._numbers.items()}
        return part

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.lines[row]}"

    def complain(self, row: int, cause: str, only: Array | None = None) -> None:
        """Report a fault in a row. `only` are the rows that it spoils, if the others are sound."""
        self.faulty.add(row)
        if len(self.problems) < MOST_COMPLAINTS:
            rows = None if only is None else tuple(only.tolist())
            self.problems.append(Problem(self.where(row), cause, rows=rows))
        elif self.problems[-1].rows is not None:
            self.problems.append(Problem(self.where(row), "more rows have faults from here on."))

    def note(self, cause: str, doubt: bool = False) -> None:
        self.problems.append(Problem(str(self.path), cause, fatal=False, doubt=doubt))

    def words(self, name: str) -> Words:
        """The cells as they were typed."""
        position = self._position(name)
        if position not in self._words:
            whole, rows = self._whole or (None, self._kept)
            words = whole.words(name) if whole else self._load_words({position})[position]
            self._words[position] = words.take(rows)
        return self._words[position]

    def has_leading_zeros(self, name: str) -> bool:
        """Whether one of a column's first cells is a number such as 0250."""
        first_cells = _cells_at(self._grid.head[1:], self._position(name))
        return any(map(_PADDED.fullmatch, first_cells))

    def _position(self, name: str) -> int:
        return self._positions[name] if name in self._positions else self._ignored[name]

    def plain(self, name: str) -> Array | None:
        """The column, if it is plain numbers and gaps."""
        return self._numbers.get(self._position(name))

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column's cells are meant as numbers, well spelled or not."""
        if self.plain(name) is not None:
            return True
        return self.bare(name).mostly(is_number, self._missing(name))

    def bare(self, name: str) -> Words:
        """The cells, without a unit that all of them have."""
        return cells.without_unit(self.words(name), self._missing(name))

    def numbers(self, name: str, remedy: str = "") -> Array:
        """Read a column as numbers, with NaN for gaps. Other cells are reported, never guessed."""
        values = self.plain(name)
        if values is None:
            values = self._parsed(name)
        if declared := missing_numbers(name, self.reading):
            values = np.where(np.isin(values, np.array(declared, values.dtype)), np.nan, values)
        wrong = np.abs(values) >= 1e14
        if self.plain(name) is None:
            skip = self._missing(name)
            filled = self.words(name).where(lambda text: text.casefold() not in skip)
            wrong |= filled & np.isnan(self._parsed(name))
        for row in np.flatnonzero(wrong)[:MOST_COMPLAINTS].tolist():
            self.complain(
                row,
                f"'{self.words(name)[row]}' in column '{name}' is not a plain number below 1e14."
                f" Correct it, or name it in the 'missing' setting{remedy}.",
            )
        return np.where(wrong, np.nan, values) if wrong.any() else values

    def _missing(self, name: str) -> set[str]:
        """The texts that mean a missing number in a column."""
        return NO_NUMBER | missing_codes(name, self.reading)

    def _parsed(self, name: str) -> Array:
        """Parse a column of text as numbers, once."""
        if (name, "numbers") not in self.parsed:
            words = self.bare(name)
            try:
                values = cells.numbers(self._ungrouped(words.texts), self._grid.separator == ";")
                if self.reading.stable:
                    cells.check_each_alone(words.texts, values, self._grid.separator == ";")
            except cells.UnclearMarkError as error:
                row = int(np.argmax(words.codes == error.args[0]))
                mark = "comma" if "," in words[row] else "point"
                self.complain(
                    row,
                    f"in column '{name}', the {mark} in '{words[row]}' may mark decimals or"
                    " thousands. Save it with one decimal mark and no thousands separators.",
                )
                values = np.zeros(len(words.texts))
            if bound := next(filter(cells.BOUND.match, words.texts), None):
                self.note(f"in column '{name}', a bound such as '{bound}' is read as that number.")
            self.parsed[name, "numbers"] = values[words.codes]
        return self.parsed[name, "numbers"]

    def _ungrouped(self, texts: list[str]) -> list[str]:
        """Drop the points that mark thousands: among decimal commas, 1.450 is 1450.

        In a file with semicolons and no decimal commas, 1.450 beside 985 is unclear.
        """
        if not self._may_group(texts):
            return texts
        if self._grid.decimal_commas:
            return [text.replace(".", "") if is_number(text) else text for text in texts]
        if any(re.fullmatch(r"\d{3}", text) for text in texts):
            first = next(index for index, text in enumerate(texts) if "." in text)
            raise cells.UnclearMarkError(first)
        return texts

    def _may_group(self, texts: list[str]) -> bool:
        """Whether the points in these texts may mark thousands."""
        return self._grid.separator == ";" and cells.has_point_groups(texts)

    # ---- Finding the table in the grid ----

    def _find_terminator(self, rows: list[Row]) -> str:
        """A second separator with which a logger ends every row, if there is one."""
        endings = {row[-1][-1:] for _, row in rows}
        if endings not in ({";"}, {","}, {"|"}):
            return ""
        return endings.pop()

    def _looks_like_header(self, rows: list[Row]) -> bool:
        """Whether the first row has words, or stands above an index that pandas wrote."""
        if not self._titles[0] and [row[0] for _, row in rows[:2]] == ["0", "1"]:
            return True
        return not all(is_number(title.rstrip(self._terminator)) for title in self._titles if title)

    def _find_positions(self, names: list[str], labels: list[str]) -> dict[str, int]:
        """The position of each column that has a name and is not ignored. Repeats are numbered."""
        positions = {}
        seen: Counter[str] = Counter()
        for position, name in enumerate(names):
            if not name or name.startswith("unnamed: "):
                continue
            seen[name] += 1
            if is_ignored(name, self.reading.ignore):
                self._ignored[_shortened(name)] = position
            elif seen[name] == 1:
                positions[_shortened(name)] = position
            elif name in labels:
                raise UserError(f"{self.path} has two columns named '{name}'. Rename one.")
            else:
                numbered = _shortened(f"{name} #{seen[name]}")
                positions[numbered] = position
                self.note(f"column {position + 1} repeats a name, and is read as '{numbered}'.")
        if len(positions) > limits.CHANNELS + limits.MODALITIES:
            raise UserError(
                f"{self.path} has {len(positions)} columns; the limit is {limits.CHANNELS}."
            )
        return positions

    def _starts_with_units(self, rows: list[Row], labels: list[str]) -> bool:
        """Whether the first row has words, and no number, above the columns of numbers."""
        units = []
        for name, position in self._positions.items():
            first, *below = _cells_at(rows, position)
            if name in labels and first not in NO_NUMBER and first in below:
                return False  # the row has a label, so it is a sample
            numeric = 2 * sum(map(is_number, below)) > len(below)
            if numeric and first.casefold() not in self._missing(name):
                units.append(first)
        return bool(units) and not any(map(_MEASUREMENT.match, units))

    def _load(self, names: list[str], head: list[Row], dtype: str) -> None:
        """Load the columns, and keep the rows that hold data."""
        # Past the header's last column, one more is read to see that it is empty.
        self._width = max(len(names), *(len(row) for _, row in self._grid.head)) + 1
        named = {position for position, name in enumerate(names) if name}
        unnamed = [position for position in range(self._width) if position not in named]
        wanted = {*self._positions.values(), *unnamed}
        worded = self._worded_positions(wanted, head)
        numeric = wanted - worded
        texts, numbers = self._grid.load(self._first_row, self._width, worded, numeric, dtype)
        texts = self._without_terminator(texts) | self._load_words(numeric - set(numbers))

        filled = _filled_rows(texts, numbers)
        if not texts and not filled.all():  # a row of NA is not empty, but only its text shows that
            texts = self._load_words({min(wanted)})
            filled = _filled_rows(texts, numbers)
        self._kept = np.flatnonzero(filled & ~self._repeats_header(texts))
        if len(self._kept) > 2 and self._ends_with_total(texts):
            line = self._kept[-1] + self._first_row
            self.note(f"row {line} is a total or a footer, and is skipped.")
            self._kept = self._kept[:-1]
        if not len(self._kept):
            raise UserError(f"{self.path} has no filled row in the columns that are read.")
        self.lines = self._kept + self._first_row + self._passed
        if len(self._kept) < len(filled):
            texts = {position: words.take(self._kept) for position, words in texts.items()}
            numbers = {position: values[self._kept] for position, values in numbers.items()}
        self._words = texts
        self._numbers = numbers
        self._drop_unnamed(unnamed, len(names))

    def _worded_positions(self, wanted: set[int], head: list[Row]) -> set[int]:
        """The columns to load as text, going by their names and their first cells."""
        reading = self.reading
        names = ("label", "split", "group", "id", "sample", *reading.label_column, *reading.text)
        worded = {position for name, position in self._positions.items() if is_named(name, names)}
        for position in wanted:
            column = _cells_at(head, position)
            if not all(map(_is_plain, column[:10])) or self._may_group(column):
                worded.add(position)
        return worded

    def _load_words(self, positions: set[int]) -> dict[int, Words]:
        if not positions:
            return {}
        texts, _ = self._grid.load(self._first_row, self._width, positions, (), "f4")
        return self._without_terminator(texts)

    def _without_terminator(self, texts: dict[int, Words]) -> dict[int, Words]:
        last = len(self._titles) - 1
        if self._terminator and last in texts:
            texts[last] = texts[last].map(lambda text: text.rstrip(self._terminator + " "))
        return texts

    def _repeats_header(self, texts: dict[int, Words]) -> Array | np.bool:
        """For each row, whether it is the header again, as in files that were joined."""
        positions = self._positions.values()
        has_header = self._first_row > self.header_row
        if not (has_header and positions and set(positions) <= set(texts)):
            return np.False_
        matches = []
        for position in positions:
            title = self._titles[position].rstrip(self._terminator)
            matches.append(texts[position].where(partial(operator.eq, title)))
        return np.all(matches, axis=0)

    def _ends_with_total(self, texts: dict[int, Words]) -> bool:
        """Whether the last row is numbers and a word such as 'total', which no other row has."""
        last = self._kept[-1]
        counts = {words[last]: words.counts[words.codes[last]] for words in texts.values()}
        worded = [text for text in counts if text and not is_number(text)]
        return len(worded) == 1 and counts[worded[0]] == 1 and bool(_TOTAL.fullmatch(worded[0]))

    def _drop_unnamed(self, positions: list[int], header_width: int) -> None:
        """Drop the columns without a name, and report those that hold anything."""
        for position in positions:
            numbers = self._numbers.pop(position, None)
            words = self._words.pop(position, None)
            filled = words.present if words else ~np.isnan(np.asarray(numbers))
            if position >= header_width:
                cause = "it has more cells than the header. Put such text in quotes."
                for row in np.flatnonzero(filled)[:MOST_COMPLAINTS].tolist():
                    self.complain(row, cause)
            elif filled.any():
                self.note(f"column {position + 1} has no name and is left out.")


def _shortened(name: str) -> str:
    """A header within the limit on names. Two that start alike stay apart."""
    if len(name) <= limits.NAME_LENGTH:
        return name
    return f"{name[: limits.NAME_LENGTH // 2].rstrip()}... {zlib.crc32(name.encode()):08x}"


def _filled_rows(texts: dict[int, Words], numbers: dict[int, Array]) -> Array:
    """For each row, whether any of these columns has a value in it."""
    has_number = (~np.isnan(values) for values in numbers.values())
    has_text = (words.present for words in texts.values())
    return reduce(np.logical_or, chain(has_number, has_text))


def _cells_at(rows: list[Row], position: int) -> list[str]:
    return [row[position] if position < len(row) else "" for _, row in rows]


def _is_plain(cell: str) -> bool:
    return cell.casefold() in NO_NUMBER or is_number(cell)


def _have_row_names(rows: list[Row], titles: int) -> bool:
    """Whether each row starts with its number, for which the header has no cell. R writes that."""
    numbers = {cells[0] for _, cells in rows if len(cells) == titles + 1 and cells[0].isdecimal()}
    return len(numbers) == len(rows) > 2 and any(cells[-1] for _, cells in rows)
