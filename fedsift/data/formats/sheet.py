"""A sheet as people save it: named columns, without its units, totals and empty rows."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.formats import cells
from fedsift.data.formats.cells import NO_NUMBER, Words, is_number
from fedsift.data.formats.grid import Row, Text, open_grid
from fedsift.data.formats.names import is_ignored, is_named, missing_codes, missing_numbers, normal
from fedsift.data.samples import Problem
from fedsift.errors import UserError
from fedsift.values import Reading

MOST_COMPLAINTS = 1000
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|```", re.IGNORECASE)


class Sheet:
    """Columns under lower-case names. Those that hold only numbers are never made into text.

    With `header` off, a first row of numbers is data and not names.
    """

    def __init__(
        self,
        path: Path,
        reading: Reading,
        *,
        header: bool = True,
        dtype: str = "f8",
        text: Text | None = None,
    ) -> None:
        self.path, self.reading = path, reading
        self.problems: list[Problem] = []
        self.faulty: set[int] = set()
        """The rows that were complained of."""
        self._passed = text.passed if text else 0
        self.units: dict[str, str] = {}
        self._parsings: dict[str, Array] = {}
        labels = [name.casefold() for name in (*reading.label_column, "label")]
        self._grid = open_grid(path, labels, text)
        (top, titles), *rows = self._grid.head
        self.title, self.header_row = self._grid.title, top
        self._titles, self._tail = titles, self._trailing(rows)
        indexed = not titles[0] and [row[0] for _, row in rows[:2]] == ["0", "1"]
        if header or indexed or not all(is_number(c.rstrip(self._tail)) for c in titles if c):
            names, self._first = [normal(title).casefold() for title in titles], top + 1
            names[-1] = names[-1].rstrip(self._tail)
        else:
            names, self._first, rows = [f"{i:05}" for i in range(len(titles))], top, self._grid.head
        if not rows:
            raise UserError(f"{path} has a header and no rows. Export it again, or set 'ignore'.")
        self._positions = self._named(names)
        self.names = list(self._positions)
        if self._is_units(rows, labels):
            self.units = dict(zip(names, rows[0][1], strict=False))
            self._first, rows = rows[0][0] + 1, rows[1:]
            self.note("the row below the header holds units, and is skipped.")
        self._load(names, rows, dtype)

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.lines[row]}"

    def complain(self, row: int, cause: str, only: Array | None = None) -> None:
        """It spoils `only` these rows, if it is certain that the others are sound."""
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
        at = self._positions[name]
        if at not in self._words:
            self._words[at] = self._texts([at])[at].take(self._kept)
        return self._words[at]

    def plain(self, name: str) -> Array | None:
        """The column, if it is plain numbers and gaps."""
        return self._numbers.get(self._positions[name])

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column's cells are meant as numbers, well spelled or not."""
        skip = NO_NUMBER | missing_codes(name, self.reading)
        return self.plain(name) is not None or self.bare(name).mostly(is_number, skip)

    def bare(self, name: str) -> Words:
        """The cells, without a unit that all of them have."""
        skip = NO_NUMBER | missing_codes(name, self.reading)
        words = self.words(name)
        return words if self.reading.legacy else cells.without_unit(words, skip)

    def numbers(self, name: str, remedy: str = "") -> Array:
        """With NaN for what is missing. Other cells are reported, never guessed at."""
        codes, values = missing_codes(name, self.reading), self.plain(name)
        if values is None:
            values = self._parsed(name)
        if declared := missing_numbers(name, self.reading):
            values = np.where(np.isin(values, np.array(declared, values.dtype)), np.nan, values)
        wrong = np.abs(values) >= 1e14
        if self.plain(name) is None:
            skip = NO_NUMBER | codes
            typed = self.words(name).where(lambda text: text.casefold() not in skip)
            wrong |= typed & np.isnan(self._parsed(name))
        for row in np.flatnonzero(wrong)[:MOST_COMPLAINTS].tolist():
            self.complain(
                row,
                f"'{self.words(name)[row]}' in column '{name}' is not a plain number below 1e14."
                f" Correct it, or name it in the 'missing' setting{remedy}.",
            )
        return np.where(wrong, np.nan, values) if wrong.any() else values

    def _parsed(self, name: str) -> Array:
        if name not in self._parsings:
            words = self.bare(name)
            try:
                values = cells.numbers(self._ungrouped(words.texts), self._grid.separator == ";")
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
            self._parsings[name] = values[words.codes]
        return self._parsings[name]

    def _ungrouped(self, texts: list[str]) -> list[str]:
        """Among decimal commas, 1.450 is 1450. Beside 985 and semicolons, it may be."""
        if not self._may_group(texts):
            return texts
        if self._grid.decimal_commas:
            return [text.replace(".", "") if is_number(text) else text for text in texts]
        if any(re.fullmatch(r"\d{3}", text) for text in texts):
            raise cells.UnclearMarkError(next(at for at, text in enumerate(texts) if "." in text))
        return texts

    def _may_group(self, texts: list[str]) -> bool:
        semicolons = self._grid.separator == ";" and not self.reading.legacy
        return semicolons and cells.has_point_groups(texts)

    # ---- Finding the table in the grid ----

    def _trailing(self, rows: list[Row]) -> str:
        """Another separator with which a logger ends every row."""
        ends = {row[-1][-1:] for _, row in rows}
        return "" if self.reading.legacy or ends not in ({";"}, {","}, {"|"}) else ends.pop()

    def _named(self, names: list[str]) -> dict[str, int]:
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            remedy = "If it has no header, add one." if is_number(twice[0]) else "Rename one."
            raise UserError(f"{self.path} has two columns named '{twice[0]}'. {remedy}")
        found = {
            name: position
            for position, name in enumerate(names)
            if name
            and not name.startswith("unnamed: ")
            and not is_ignored(name, self.reading.ignore)
        }
        if len(found) > limits.CHANNELS + limits.MODALITIES:
            raise UserError(
                f"{self.path} has {len(found)} columns; the limit is {limits.CHANNELS}."
            )
        return found

    def _is_units(self, rows: list[Row], labels: list[str]) -> bool:
        """Whether the first row has words, and no number, above the columns of numbers."""
        first = {name: _cell(rows[0], at) for name, at in self._positions.items()}
        below = {name: [_cell(row, at) for row in rows[1:]] for name, at in self._positions.items()}
        numeric = [name for name in first if 2 * sum(map(is_number, below[name])) > len(rows) - 1]
        skipped = {name: NO_NUMBER | missing_codes(name, self.reading) for name in numeric}
        units = [first[name] for name in numeric if first[name].casefold() not in skipped[name]]
        labelled = any(first.get(n, "") not in NO_NUMBER and first[n] in below[n] for n in labels)
        measured = any(re.match(r"(?!1/|10[\^*e])[^a-z]?\.?\d|inf", unit) for unit in units)
        return bool(units) and not (labelled or measured or self.reading.legacy)

    def _load(self, names: list[str], head: list[Row], dtype: str) -> None:
        """Past the header's last column, one more is read to see that it is empty."""
        self._width = max(len(names), *(len(row) for _, row in self._grid.head)) + 1
        unnamed = [at for at in range(self._width) if at >= len(names) or not names[at]]
        wanted = {*self._positions.values(), *unnamed}
        reading = self.reading
        typed = ("label", "split", "group", "id", "sample", *reading.label_column, *reading.text)
        words = {at for name, at in self._positions.items() if is_named(name, typed)}
        words |= {at for at in wanted if not all(_is_plain(_cell(row, at)) for row in head[:10])}
        words |= {at for at in wanted if self._may_group([_cell(row, at) for row in head])}
        texts, numbers = self._grid.load(self._first, self._width, words, wanted - words, dtype)
        texts = self._trimmed(texts) | self._texts(wanted - words - set(numbers))

        filled = np.zeros(
            len(next(iter(numbers.values() or [w.codes for w in texts.values()]))), bool
        )
        for values in numbers.values():
            filled |= ~np.isnan(values)
        if not texts and not filled.all():  # NA is a gap in a row, and no empty row
            texts = self._texts([min(wanted)])
        for column in texts.values():
            filled |= column.present
        titled = [at for at in self._positions.values() if at in texts]
        if len(titled) == len(self._positions) and self._first > self._grid.head[0][0]:
            again = [texts[at].where(self._titles[at].rstrip(self._tail).__eq__) for at in titled]
            filled &= ~np.all(again, axis=0) if again else True  # of files that were joined
        self._kept = np.flatnonzero(filled)
        if len(self._kept) > 2 and not reading.legacy and self._is_total(texts):
            self.note(f"row {self._kept[-1] + self._first} is a total or a footer, and is skipped.")
            self._kept = self._kept[:-1]
        if not len(self._kept):
            raise UserError(f"{self.path} has no filled row in the columns that are read.")
        self.lines = self._kept + self._first + self._passed
        whole = len(self._kept) == len(filled)
        self._words = {at: w if whole else w.take(self._kept) for at, w in texts.items()}
        self._numbers = {at: v if whole else v[self._kept] for at, v in numbers.items()}
        self._check_unnamed(unnamed, len(names))

    def _texts(self, positions: list[int] | set[int]) -> dict[int, Words]:
        if not positions:
            return {}
        return self._trimmed(self._grid.load(self._first, self._width, set(positions), (), "f4")[0])

    def _trimmed(self, texts: dict[int, Words]) -> dict[int, Words]:
        last = len(self._titles) - 1
        if self._tail and last in texts:
            texts[last] = texts[last].map(lambda text: text.rstrip(self._tail + " "))
        return texts

    def _is_total(self, texts: dict[int, Words]) -> bool:
        """Whether the last row is numbers, and the word 'total', which no other row has."""
        last = {
            words[self._kept[-1]]: words.counts[words.codes[self._kept[-1]]]
            for words in texts.values()
        }
        named = [(text, count) for text, count in last.items() if text and not is_number(text)]
        return len(named) == 1 and named[0][1] == 1 and bool(_TOTAL.fullmatch(named[0][0]))

    def _check_unnamed(self, positions: list[int], titles: int) -> None:
        for at in positions:
            numbers, words = self._numbers.pop(at, None), self._words.pop(at, None)
            filled = words.present if words else ~np.isnan(np.asarray(numbers))
            if at < titles and filled.any():
                self.note(f"column {at + 1} has no name and is left out.")
            for row in np.flatnonzero(filled)[:MOST_COMPLAINTS].tolist() if at >= titles else ():
                self.complain(row, "it has more cells than the header. Put such text in quotes.")


def _cell(row: Row, position: int) -> str:
    return row[1][position] if position < len(row[1]) else ""


def _is_plain(cell: str) -> bool:
    return cell.casefold() in NO_NUMBER or is_number(cell)
