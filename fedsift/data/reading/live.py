"""Rows as they arrive on a stream, read as a file's are. Only what is not yet answered is held."""

import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from fedsift.data.formats.grid import SEPARATORS, Text
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import Numbered
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.recordings import plan_recording
from fedsift.data.planning.roles import without_labels
from fedsift.data.reading.listing import read_listing
from fedsift.data.reading.streams import Stream, read_stream
from fedsift.data.reading.windows import cut_into_windows, next_window
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Reading

SOURCE = Path("stdin")
_LONGEST_ROW = 2**24
_HEADER_LINES = 20
"""Lines within which the header must come."""
_RATE_LINES = 20_000
"""Lines within which a coarse clock must tick twice, to tell the rate."""


def read_live(source: BufferedIOBase, reading: Reading, expected: Expected) -> Iterator[Samples]:
    """Yield samples as soon as their rows have come. An empty batch tells of rows left out."""
    reading = without_labels(reading)
    windowed = all(shape.kind == "signal" for shape in expected.shapes.values())
    reader = _Windows(reading, expected) if windowed else _Rows(reading, expected)
    for lines in _arrivals(source):
        reader.lines += lines
        yield from reader.ready(ended=not lines)
    reader.end()


def _arrivals(source: BufferedIOBase) -> Iterator[list[str]]:
    """Yield batches of whole lines as they arrive, and an empty batch at the end."""
    rest = b""
    while chunk := source.read1(2**18):
        whole, end, rest = (rest + chunk).rpartition(b"\n")
        if len(rest) > _LONGEST_ROW:
            raise UserError("A row on stdin is over the limit of 16 MiB. End each with a newline.")
        if end:
            yield whole.decode("utf-8-sig", "replace").split("\n")
    if rest:
        yield [rest.decode("utf-8-sig", "replace")]
    yield []


class _Reader:
    """Holds a stream's first lines, down to its header, and the lines that are still needed."""

    def __init__(self, reading: Reading, expected: Expected) -> None:
        self._reading = reading
        self._expected = expected
        self.lines: list[str] = []
        self._head: list[str] = []
        self._header = ""
        self._passed = 0
        """How many lines came between the head and `lines`."""

    def _sheet(self, lines: list[str], passed: int) -> Sheet:
        text = Text("\n".join([*self._head, *lines]), SEPARATORS, passed)
        return Sheet(SOURCE, self._reading, dtype="f8", source=text)

    def _blank_broken_lines(self) -> Iterator[Samples]:
        """Blank and report the lines that were cut short, or whose open quote would run on."""
        header = self._header.rstrip(SEPARATORS + " \r")
        separator = max(SEPARATORS, key=header.count)
        width = _count_cells(header, separator)
        cause = "it is cut short, or has an open quote."
        faults = []
        for index, line in enumerate(self.lines):
            if line.count('"') % 2 or (line.strip() and _count_cells(line, separator) < width):
                self.lines[index] = ""
                row = len(self._head) + self._passed + index + 1
                faults.append(Problem(f"{SOURCE}, row {row}", cause))
        if faults:
            yield _left_out(faults)

    def _drop(self, count: int) -> None:
        self.lines = self.lines[count:]
        self._passed += count


class _Rows(_Reader):
    """Each row is a sample."""

    def ready(self, ended: bool) -> Iterator[Samples]:
        if self._head or self._find_header():
            yield from self._blank_broken_lines()
            yield from self._read(self.lines, self._passed)
            self._drop(len(self.lines))

    def end(self) -> None:
        if not self._head:
            raise UserError(f"stdin has no header with any of {', '.join(self._titles())}.")

    def _titles(self) -> list[str]:
        """The names of the columns that the model reads."""
        titles: list[str] = []
        for modality, shape in self._expected.shapes.items():
            titles += tables.by_column(shape.channels) if shape.flexible else [modality]
        return titles

    def _find_header(self) -> bool:
        """Take the first line that names one of the model's columns as the header."""
        for index, line in enumerate(self.lines[:_HEADER_LINES]):
            cells = {cell.strip(' "\r') for cell in re.split(f"[{SEPARATORS}]", line.casefold())}
            if cells & set(self._titles()):
                self._header = line
                self._head = [line]
                self.lines = self.lines[index + 1 :]
                self._passed = index
                return True
        if len(self.lines) >= _HEADER_LINES:
            self.end()
        return False

    def _read(self, lines: list[str], passed: int) -> Iterator[Samples]:
        """Read lines as samples. A batch with a fault is halved until the bad rows stand alone."""
        if _are_blank(lines):
            return
        try:
            sheet = self._sheet(lines, passed)
            samples = read_listing(sheet, self._expected)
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

    def __init__(self, reading: Reading, expected: Expected) -> None:
        super().__init__(reading, expected)
        self._to_skip = 0
        """Lines still to come that no window needs, as when the stride is over the window."""
        self._needed = 0
        """How many lines to hold before the next window is whole."""
        self._answered = False
        self._rate = 0.0

    def ready(self, ended: bool) -> Iterator[Samples]:
        skipped = min(self._to_skip, len(self.lines))
        self._drop(skipped)
        self._to_skip -= skipped
        needed = self._needed if self._head else self._reading.window + 1
        last_chance = ended and self._head and not self._answered
        if len(self.lines) < needed and not last_chance:
            return
        if not self._head:
            yield from self._blank_broken_lines()
            self._find_header()
        try:
            sheet, stream = yield from self._read_sound_rows()
        except UserError:
            if not _are_blank(self.lines):
                raise
            self._drop(len(self.lines))
            return
        start, length, self._rate = next_window(stream, self._reading, self._expected)
        rate_unknown = stream.clock and stream.clock.timed and not self._rate
        if rate_unknown and not (ended or self._answered or len(self.lines) > _RATE_LINES):
            self._needed = len(self.lines) * 9 // 8 + 1
            return
        samples = cut_into_windows(SOURCE, stream, self._reading, self._expected)
        if len(samples):
            self._answered = True
            if samples.columns:
                yield self._placed(samples, sheet, stream)
            else:
                yield _left_out([Problem(samples.where(0), "the window has no readings.")])
        kept = max(len(sheet) - start, 0)
        self._drop(self._position(sheet, start) if kept else len(self.lines))
        self._to_skip = max(start - len(sheet), 0)
        self._needed = len(self.lines) + length - kept

    def end(self) -> None:
        if not self._answered:
            raise UserError(f"stdin ended before one window of {self._reading.window} rows.")

    def _find_header(self) -> None:
        """Find the header, and settle which columns are clocks: one window's rows may mislead."""
        sheet = self._sheet(self.lines, 0)
        plan = plan_recording(sheet, SOURCE, self._expected)
        if plan.column("sensor"):
            raise UserError("stdin has a row per reading. Give a column for each channel.")
        others = [each.name for each in plan.having("unused") if each.setting == "time-column"]
        named = [*plan.columns("clock"), *others]
        self._reading = self._reading.but(time_column=named or ["none"])
        top = sheet.lines[0] - 1
        self._head = self.lines[:top]
        self.lines = self.lines[top:]
        self._header = self._head[sheet.header_row - 1]

    def _read_sound_rows(self) -> Generator[Samples, None, tuple[Sheet, Stream]]:
        """Yield reports of the faulty lines, and return what is read of the others."""
        yield from self._blank_broken_lines()
        sheet, stream = self._stream()
        if not sheet.faulty:
            return sheet, stream
        yield _left_out([problem for problem in sheet.problems if problem.fatal])
        for row in sheet.faulty:
            self.lines[self._position(sheet, row)] = ""
        return self._stream()

    def _stream(self) -> tuple[Sheet, Stream]:
        sheet = self._sheet(self.lines, self._passed)
        return sheet, replace(
            read_stream(sheet, SOURCE, self._expected), open_ended=True, rate=self._rate
        )

    def _placed(self, windows: Samples, sheet: Sheet, stream: Stream) -> Samples:
        """Each window is named by its first time as it was written, or without a clock its step."""
        assert windows.spans is not None
        rows = windows.spans - [0, 1]
        if stream.clock and stream.clock.name:
            times = sheet.words(stream.clock.name)
            return replace(windows, ids=[times[row] for row in rows[:, 0].tolist()])
        steps = np.asarray(sheet.lines)[rows] - len(self._head) - 1
        return replace(windows, ids=[*map(str, steps[:, 0])], times=steps.astype(object))

    def _step(self, sheet: Sheet, row: int) -> int:
        """A row's index among all the lines that have come after the head."""
        return int(sheet.lines[row]) - len(self._head) - 1

    def _position(self, sheet: Sheet, row: int) -> int:
        """A row's index in `lines`."""
        return self._step(sheet, row) - self._passed


def _are_blank(lines: list[str]) -> bool:
    return not any(line.strip(SEPARATORS + " \r") for line in lines)


def _count_cells(line: str, separator: str) -> int:
    return re.sub(r'"[^"]*"', "", line).count(separator) + 1


def _left_out(faults: list[Problem]) -> Samples:
    """An empty batch that reports these faults."""
    problems = [replace(fault, rows=()) for fault in faults]
    return Samples(str(SOURCE), [], [], {}, problems=problems)
