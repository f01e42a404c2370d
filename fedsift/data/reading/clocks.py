"""A recording's clocks: known by their names or by what they hold, and read as seconds."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fedsift.common.records import Array
from fedsift.data.formats import cells
from fedsift.data.formats.cells import MISSING, Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.channels import is_axis, unit_of

GAP = 5
"""A step in time this many times the usual one is a pause in the recording."""

_ALWAYS_CLOCKS = ("time", "timestamp")
_TIME_NAME = re.compile(r"time|epoc|elapsed|date|clock|stamp|second")
_SUBJECT_NAME = re.compile(r"^(subject|patient|participant|user|person|activity)[\W_]?(id|no|nr)?$")
_TIME_OR_COUNTER_NAME = re.compile(
    r"time|epoch|elapsed|date|clock|stamp|second|milli|micro|nano|unix|tick|(?<![a-z])"
    r"(t|ts|s|secs?|ms|us|ns|utc|index|idx|n|no|nr|row|id|sample|frame|packet|counter|seq)(?![a-z])"
)
_SECONDS_PER_UNIT = {
    r"ns|nano\w*|nsecs?": 1e-9,
    r"[uµμ]s|micro\w*|usecs?": 1e-6,
    r"ms|milli\w*|msecs?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hours?": 3600.0,
}
_DIAL = re.compile(r"(?:(-?\d+) days?,? \+?)?(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d+)?)")
"""A time of day or a duration: days and hours if it has them, then minutes and seconds."""
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.])\d\d?\2\d\d(\d\d)?|\d\d?[- ][a-z]{3,9}\.?[- ]\d{2,4}"
    r"|([a-z]{3},? )?[a-z]{3,9} \d\d?,?( [\d:]+)? \d{4})([t _,].*)?"
    r"|\d\d?:\d\d(:\d\d)?([.,:]\d+)? ?([ap]m)?",
    re.IGNORECASE,
)
_SPREADSHEET_1970 = 25569
"""The number that a spreadsheet gives to 1 January 1970."""


def is_time(text: str) -> bool:
    return bool(_DATE.fullmatch(text) or _DIAL.fullmatch(text))


@dataclass(frozen=True)
class Clock:
    """The time of each of a recording's rows, from the column `name`."""

    name: str
    seconds: Array
    dated: bool = False
    """It counts from 1970, so it can be compared with any other such clock."""
    timed: bool = True
    """Off for a counter, which tells no rate."""
    guess: str = ""
    """The unit, if nothing but the size of its steps tells it."""
    step_quantile: float = 0.9
    """The quantile of the steps that is the usual one. Packets bring rows in bursts."""

    @cached_property
    def steps(self) -> Array:
        return np.diff(self.seconds)

    @cached_property
    def step(self) -> float:
        """The usual time from one row to the next."""
        forward = self.steps[self.steps > 0]
        if not len(forward):
            return np.inf
        if self.step_quantile == 0.5:
            return float(np.quantile(forward, 0.5))
        return float(np.quantile(forward, self.step_quantile, method="lower"))

    @cached_property
    def pauses(self) -> Array:
        """The rows before which time leaps, or steps back."""
        return np.flatnonzero((self.steps > GAP * self.step) | (self.steps < 0)) + 1

    def rate(self, start: int, end: int) -> float:
        """Rows per second, from the first to the last tick: a coarse clock repeats its times."""
        ticks = start + 1 + np.flatnonzero(self.steps[start : end - 1] > 0)
        if len(ticks) < 2 or not self.timed:
            return 0.0
        return float((ticks[-1] - ticks[0]) / (self.seconds[ticks[-1]] - self.seconds[ticks[0]]))


def find_clocks(sheet: Sheet, names: list[str]) -> tuple[Clock | None, set[str]]:
    """The best clock among these columns, and all of them that tell the time in some way."""
    declared = [name.casefold() for name in sheet.reading.time_column]
    if declared or sheet.reading.legacy:
        columns = [name for name in declared or _ALWAYS_CLOCKS if name in names]
        if not columns and declared not in ([], ["none"]):
            sheet.note(f"it has no column '{declared[0]}', which 'time-column' names.", doubt=True)
        clock = next(_read_clocks(sheet, columns), None)
    else:
        columns = [name for name in names if name in _ALWAYS_CLOCKS or _is_clock(sheet, name)]
        for name in columns:
            if not _TIME_OR_COUNTER_NAME.search(name):
                cause = f"column '{name}' runs like a clock, so it is no input. See 'time-column'."
                sheet.note(cause)
        clock = _best_clock(sheet, columns)
    if clock and (clock.steps < 0).sum() > (clock.steps > 0).sum():
        row = int((clock.steps < 0).argmax()) + 1
        sheet.complain(row, "time runs backwards. Sort the rows by time.")
    if clock and clock.guess and not sheet.reading.legacy:
        sheet.note(
            f"'{clock.name}' is taken to be in {clock.guess}. A header like 'time (s)' says so."
        )
    if clock is None or not clock.timed:
        clock = _clock_from_title(sheet) or clock
    return clock, {*columns, *_ALWAYS_CLOCKS}


def _best_clock(sheet: Sheet, names: list[str]) -> Clock | None:
    """Choose by `_merit`. Text is far slower to read, so it is read only if it could be better."""
    numeric = [name for name in names if sheet.plain(name) is not None]
    clocks = list(_read_clocks(sheet, numeric))
    best = max(clocks, key=_merit, default=None)
    if best and all(_merit(best)):
        return best
    clocks += _read_clocks(sheet, [name for name in names if name not in numeric])
    return max(clocks, key=_merit, default=None)


def _clock_from_title(sheet: Sheet) -> Clock | None:
    """Make a clock from a rate above the header, which is all that some loggers write."""
    stated = re.findall(r"(?<![\d.,])(\d+(?:\.\d+)?) ?hz", sheet.title.casefold())
    rates = set(map(float, stated)) - {0}
    if len(rates) != 1 or sheet.reading.legacy:
        return None
    return Clock("", np.arange(len(sheet)) / rates.pop(), step_quantile=0.5)


def _merit(clock: Clock) -> tuple[bool, ...]:
    """Ranks clocks. The best surely tells the time, and ticks at most rows."""
    sure = clock.dated or bool(_TIME_NAME.search(clock.name))
    fine = bool(2 * np.count_nonzero(clock.steps) > len(clock.steps))
    return sure and fine, clock.timed, fine, clock.dated


def _is_clock(sheet: Sheet, name: str) -> bool:
    """Whether a column is times, or rising numbers: even, from 1970, or with a clock's name."""
    if _SUBJECT_NAME.search(name) or _is_measurement(name):
        return False
    values = sheet.plain(name)
    if values is None:
        words = sheet.words(name)
        if words.filled and words.mostly(is_time):
            return True
        if not sheet.is_numeric(name):
            return False
        values = _parse_numbers(words)
    values = values[:5000]
    known = values[np.isfinite(values)]
    steps = np.diff(known)
    rising = steps[steps > 0]
    if is_axis(name) or len(known) < 0.9 * len(values) or not len(rising):
        return False
    if (steps < 0).sum() > 0.1 * len(rising):
        return False
    if _TIME_OR_COUNTER_NAME.search(name) or _epoch_unit(known):
        return True
    even = np.abs(steps / np.median(rising) - 1) < 0.5
    return len(steps) >= 20 and np.mean(even) >= 0.9


def _is_measurement(name: str) -> bool:
    """Whether a header states a unit that is not of time, and does not name a clock."""
    unit = unit_of(name)
    if not unit or re.fullmatch("|".join(_SECONDS_PER_UNIT), unit) or _TIME_NAME.search(name):
        return False
    return not _TIME_OR_COUNTER_NAME.search(name.replace(unit, ""))


def _read_clocks(sheet: Sheet, names: list[str]) -> Iterator[Clock]:
    for name in names:
        if clock := _read_clock(sheet, name):
            yield clock


def _read_clock(sheet: Sheet, name: str) -> Clock | None:
    """Read a column as a clock. A row without a time gets that of the row before it."""
    values = sheet.plain(name)
    are_numbers, dated = True, False
    if values is None:
        words = sheet.words(name)
        are_numbers = sheet.is_numeric(name) and not words.mostly(is_time)
        if are_numbers:
            values = _parse_numbers(words)
        else:
            values, dated = _parse_times(words, unwrap=not sheet.reading.legacy)
        for row in np.flatnonzero(np.isnan(values) & words.present).tolist():
            if words[row].casefold() not in MISSING:
                cause = f"'{words[row]}' is not a time. Write seconds, or 2026-01-31 12:00:00."
                sheet.complain(row, cause)
    known = np.isfinite(values)
    if not known.any():
        return None
    if not known.all():
        known_rows = np.where(known, np.arange(len(values)), known.argmax())
        values = values[np.maximum.accumulate(known_rows)]
    if sheet.reading.legacy:
        return Clock(name, values, dated, timed=False, step_quantile=0.5)
    return _numeric_clock(sheet, name, values) if are_numbers else Clock(name, values, dated)


def _numeric_clock(sheet: Sheet, name: str, values: Array) -> Clock | None:
    """Turn numbers into seconds: by the header's unit, else by their size, else by their steps."""
    epoch_unit = _epoch_unit(values)
    unit = _stated_unit(sheet, name) or epoch_unit
    if unit:
        return Clock(name, values * unit, dated=unit == epoch_unit)
    step = Clock(name, values, step_quantile=0.5).step
    if step == 1 or not np.isfinite(step):
        declared = name in _ALWAYS_CLOCKS or sheet.reading.time_column
        is_counter = declared or (np.diff(values) >= 0).all()
        return Clock(name, values, timed=False) if is_counter else None
    if step < 2e-4 and are_spreadsheet_dates(values):
        seconds = (values - _SPREADSHEET_1970) * 86400
        return Clock(name, seconds, dated=True, guess="a spreadsheet's days")
    power = min(3, max(0, int(np.ceil(np.log10(step) / 3 + 1e-9))))  # so that a step is under 1 s
    guess = ("", "milliseconds", "microseconds", "nanoseconds")[power]
    return Clock(name, values / 1000**power, guess=guess)


def _stated_unit(sheet: Sheet, name: str) -> float:
    """The unit in seconds that a header, or the row below it, states. Zero if there is none."""
    text = " ".join([unit_of(name) or name, sheet.units.get(name, "").casefold()])
    for spellings, seconds in _SECONDS_PER_UNIT.items():
        if re.search(f"(?<![a-z])({spellings})(?![a-z])|^timestamp({spellings})$", text):
            return seconds
    return 0.0


def are_spreadsheet_dates(values: Array) -> bool:
    """Whether these could be dates between 1995 and 2040, as a spreadsheet counts them."""
    return bool(34_700 < np.nanmin(values) <= np.nanmax(values) < 51_200)


def _epoch_unit(values: Array) -> float:
    """The unit in which these are Unix times between 1995 and 2065. Zero if there is none."""
    low, high = np.nanmin(values), np.nanmax(values)
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 8e8 < low * unit <= high * unit < 3e9:
            return unit
    return 0.0


def _parse_numbers(words: Words) -> Array:
    try:
        return cells.numbers(words.texts, comma_is_usual=True)[words.codes]
    except cells.UnclearMarkError:
        return np.full(len(words.codes), np.nan)


def _parse_times(words: Words, unwrap: bool) -> tuple[Array, bool]:
    """Parse times as seconds, and tell whether they are dates."""
    texts = pd.Series(words.texts, dtype=object)
    first = next(iter(words.filled), "")
    if re.search(r":\d\d(,|:\d\d:)\d", first):  # a comma or a colon before the decimals
        texts = texts.str.replace(r"(?<=:\d\d),(?=\d)|(?<=:\d\d:\d\d):(?=\d)", ".", regex=True)
    if words.mostly(lambda cell: _DIAL.fullmatch(re.sub(r"(?<=:\d\d:\d\d):", ".", cell))):
        return _parse_dials(texts, words.codes, unwrap), False
    has_date = re.search(r"[-/ ][\da-z]+[-/ .]|\.\d+\.", first, re.IGNORECASE)
    return _parse_dates(texts, words.codes), bool(has_date)


def _parse_dials(texts: pd.Series, codes: Array, unwrap: bool) -> Array:
    """Parse times such as 12:30:05. With `unwrap`, they run on past the hour or midnight."""
    parts = texts.str.extract(f"^{_DIAL.pattern}$").astype("f8").to_numpy()
    times = (np.nan_to_num(parts[:, :2]) @ [86400, 3600] + parts[:, 2:] @ [60, 1])[codes]
    _, hours, minutes, seconds = parts.T
    period = 86400
    if np.isnan(hours).all():
        whole = not (np.nan_to_num(seconds) % 1).any()
        if whole and np.nanmax(minutes) < 24:
            times = 60 * times  # they are hours and minutes
        else:
            period = 3600
    if unwrap and np.nanmax(times) < period:
        known = np.isfinite(times)
        wraps = np.diff(times[known], prepend=0) < -0.9 * period
        times[known] += period * np.cumsum(wraps)
    return times


def _parse_dates(texts: pd.Series, codes: Array) -> Array:
    """Parse dates month first or day first, whichever leaps less. The wrong way leaps a month."""
    first = next(filter(is_time, texts), "")
    with warnings.catch_warnings(action="ignore"):
        if re.match(r"\d{4}\D", first):
            return _unix_times(texts, "ISO8601", day_first=False)[codes]
        candidates = []
        for day_first in (False, True):
            date_format = guess_datetime_format(first, day_first) or "mixed"
            candidates.append(_unix_times(texts, date_format, day_first)[codes])
    return min(candidates, key=lambda seconds: np.nansum(np.abs(np.diff(seconds))))


def _unix_times(texts: pd.Series, date_format: str, day_first: bool) -> Array:
    """Parse dates in one format, and those that do not fit it each in its own."""

    def parse(texts: pd.Series, form: str) -> Array:
        dates = pd.to_datetime(texts, errors="coerce", format=form, utc=True, dayfirst=day_first)
        return np.array((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), "f8")

    seconds = parse(texts, date_format)
    failed = np.isnan(seconds)
    if failed.any():
        seconds[failed] = parse(texts[failed], "mixed")
    return seconds
