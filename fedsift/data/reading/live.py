"""Rows as they arrive on a stream, read as a file's are. Only what is not yet answered is held."""

import re
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

from fedsift.data.formats.grid import SEPARATORS, Text
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.clocks import find_clocks
from fedsift.data.reading.listing import read_listing
from fedsift.data.reading.recordings import cut_into_windows, next_window
from fedsift.data.reading.streams import Stream, read_stream
from fedsift.data.samples import Numbered, Problem, Samples
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Reading, Shape

SOURCE = Path("stdin")
_LONGEST_ROW = 2**24
_GLANCE = 20
"""Lines within which the header must come."""
_PATIENCE = 20_000
"""Lines within which a coarse clock must tick twice, to tell the rate."""


def read_live(
    source: BufferedIOBase, reading: Reading, known: Mapping[str, Shape]
) -> Iterator[Samples]:
    """Each batch as soon as it is whole. One without samples tells of rows that are left out."""
    unused = ["label", "split", *reading.label_column, *reading.split_column]
    reading = reading.but(ignore=[*reading.ignore, *unused], label_column=[], split_column=[])
    windowed = all(shape.kind == "signal" for shape in known.values())
    reader = (_Windows if windowed else _Rows)(reading, known)
    for lines in _arrivals(source):
        reader.lines += lines
        yield from reader.ready(ended=not lines)
    reader.end()


def _arrivals(source: BufferedIOBase) -> Iterator[list[str]]:
    """Whole lines, and at the end none."""
    rest = b""
    while chunk := source.read1(2**18):
        whole, end, rest = (rest + chunk).rpartition(b"\n")
        if len(rest) > _LONGEST_ROW:
            raise UserError("A row on stdin is over the limit of 16 MiB. End each with a newline.")
        if end:
            yield whole.decode("utf-8-sig", "replace").split("\n")
    yield from [[rest.decode("utf-8-sig", "replace")]] * bool(rest)
    yield []


class _Reader:
    def __init__(self, reading: Reading, known: Mapping[str, Shape]) -> None:
        self._reading, self._known = reading, known
        self.lines: list[str] = []
        self._head: list[str] = []
        self._header, self._passed = "", 0
        """The lines between the head and `lines`."""

    def _sheet(self, lines: list[str], passed: int) -> Sheet:
        text = Text("\n".join([*self._head, *lines]), SEPARATORS, passed)
        return Sheet(SOURCE, self._reading, dtype="f8", text=text)

    def _screen(self) -> Iterator[Samples]:
        """Blank the lines that were cut short, or whose open quote would swallow the next."""
        header, faults = self._header.rstrip(SEPARATORS + " \r"), []
        separator = max(SEPARATORS, key=header.count)
        width = _cells(header, separator)
        for at, line in enumerate(self.lines):
            if line.count('"') % 2 or (line.strip() and _cells(line, separator) < width):
                self.lines[at], row = "", len(self._head) + self._passed + at + 1
                faults.append(
                    Problem(f"{SOURCE}, row {row}", "it is cut short, or has an open quote.")
                )
        yield from [_left_out(faults)] * bool(faults)

    def _pass(self, count: int) -> None:
        self.lines, self._passed = self.lines[count:], self._passed + count


class _Rows(_Reader):
    """Each row is a sample."""

    def ready(self, ended: bool) -> Iterator[Samples]:
        if self._head or self._find_header():
            yield from self._screen()
            yield from self._read(self.lines, self._passed)
            self._pass(len(self.lines))

    def end(self) -> None:
        if not self._head:
            raise UserError(f"stdin has no header with any of {', '.join(self._titles())}.")

    def _titles(self) -> list[str]:
        each = (tables.by_column(s.channels) if s.flexible else [m] for m, s in self._known.items())
        return [title for titles in each for title in titles]

    def _find_header(self) -> bool:
        for at, line in enumerate(self.lines[:_GLANCE]):
            cells = line.casefold().translate(dict.fromkeys(map(ord, SEPARATORS), "\n"))
            if {cell.strip(' "\r') for cell in cells.split("\n")} & set(self._titles()):
                self._head, self.lines, self._passed = [line], self.lines[at + 1 :], at
                self._header = line
                return True
        if len(self.lines) >= _GLANCE:
            self.end()
        return False

    def _read(self, lines: list[str], passed: int) -> Iterator[Samples]:
        """A batch with a fault is halved until the rows that have it stand alone."""
        if not any(line.strip(SEPARATORS + " \r") for line in lines):
            return
        try:
            samples = read_listing(sheet := self._sheet(lines, passed), self._known)
            if isinstance(samples.ids, Numbered):
                samples = replace(samples, ids=Numbered([""], sheet.lines - 2))
            faults = [problem for problem in samples.problems if problem.fatal]
            if not samples.columns:
                raise UserError("it has none of the model's inputs.")
        except UserError as error:
            faults = [Problem(f"{SOURCE}, row {passed + 2}", str(error))]
        if not faults:
            yield samples
        elif len(lines) == 1:
            yield _left_out(faults)
        else:
            half = len(lines) // 2
            yield from self._read(lines[:half], passed)
            yield from self._read(lines[half:], passed + half)


class _Windows(_Reader):
    """Each row is a step in time. A window is named by the time of its first row."""

    _needed, _ahead, _answered = 0, 0, False
    """Lines to wait for, and before those, lines that no window needs."""

    _rate = 0.0

    def ready(self, ended: bool) -> Iterator[Samples]:
        self._pass(skipped := min(self._ahead, len(self.lines)))
        self._ahead -= skipped
        if len(self.lines) < (self._needed if self._head else self._reading.window + 1) and not (
            ended and self._head and not self._answered
        ):
            return
        if not self._head:
            yield from self._screen()
            self._find_header()
        try:
            sheet, stream = yield from self._sound_rows()
        except UserError:
            if any(line.strip(SEPARATORS + " \r") for line in self.lines):
                raise
            self._pass(len(self.lines))
            return
        start, length, self._rate = next_window(stream, self._reading, self._known)
        untold = stream.clock and stream.clock.timed and not self._rate
        if untold and not (ended or self._answered or len(self.lines) > _PATIENCE):
            self._needed = len(self.lines) * 9 // 8 + 1
            return
        if len(samples := cut_into_windows(SOURCE, [stream], self._reading, self._known)):
            assert samples.spans is not None
            clock, self._answered = stream.clock and stream.clock.name, True
            rows = samples.spans[:, 0].tolist()
            times = [sheet.words(clock)[r] if clock else str(self._step(sheet, r)) for r in rows]
            silent = [Problem(samples.where(0), "the window has no readings.")]
            yield replace(samples, ids=times) if samples.columns else _left_out(silent)
        kept = max(len(sheet) - start, 0)
        self._pass(self._position(sheet, start) if kept else len(self.lines))
        self._ahead, self._needed = max(start - len(sheet), 0), len(self.lines) + length - kept

    def end(self) -> None:
        if not self._answered:
            raise UserError(f"stdin ended before one window of {self._reading.window} rows.")

    def _find_header(self) -> None:
        """Which columns are clocks is settled here, since one window's rows may mislead."""
        sheet = self._sheet(self.lines, 0)
        clock, clocks = find_clocks(sheet, sorted(sheet.names))
        best = [clock.name] if clock and clock.name else []
        named = [*best, *sorted(clocks & set(sheet.names))]
        self._reading = self._reading.but(time_column=named or ["none"])
        top = sheet.lines[0] - 1
        self._head, self.lines = self.lines[:top], self.lines[top:]
        self._header = self._head[sheet.header_row - 1]

    def _sound_rows(self) -> Generator[Samples, None, tuple[Sheet, Stream]]:
        yield from self._screen()
        sheet, stream = self._stream()
        if not sheet.faulty:
            return sheet, stream
        yield _left_out([problem for problem in sheet.problems if problem.fatal])
        for row in sheet.faulty:
            self.lines[self._position(sheet, row)] = ""
        return self._stream()

    def _stream(self) -> tuple[Sheet, Stream]:
        sheet = self._sheet(self.lines, self._passed)
        return sheet, replace(read_stream(sheet, SOURCE), open_ended=True, rate=self._rate)

    def _step(self, sheet: Sheet, row: int) -> int:
        return int(sheet.lines[row]) - len(self._head) - 1

    def _position(self, sheet: Sheet, row: int) -> int:
        return self._step(sheet, row) - self._passed


def _cells(line: str, separator: str) -> int:
    return re.sub(r'"[^"]*"', "", line).count(separator) + 1


def _left_out(faults: list[Problem]) -> Samples:
    return Samples(str(SOURCE), [], [], {}, problems=[replace(each, rows=()) for each in faults])
