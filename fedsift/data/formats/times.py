"""A column of times in any spelling, as seconds."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fedsift.common.records import Array
from fedsift.data.formats import cells
from fedsift.data.formats.cells import MISSING
from fedsift.data.formats.names import unit_of
from fedsift.data.formats.sheet import Sheet

GAP = 5
"""A step in time this many times the usual one is a pause in the recording."""

_COUNTER = re.compile(r"count|packet|seq|index|idx")
SECONDS_PER_UNIT = {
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
_ZONE = re.compile(r":\d\d([.,]\d+)? ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)$", re.IGNORECASE)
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
    zoned: bool = False
    """Its dates have a time zone."""
    day_first: Array | None = None
    """The seconds, if its dates may as well be read with the day first."""
    unit: float = 1.0
    """The seconds in one of the column's numbers."""
    guess: str = ""
    """The unit's name, if nothing but the size of the steps tells it."""
    step_quantile: float = 0.9
    """The quantile of the steps that is the usual one. Packets bring rows in bursts."""
    is_text: bool = False
    """Its column holds dates in words, and not numbers."""

    def readings(self, rows: Array) -> Array:
        """The times of these rows: as the column's numbers, as dates, or else in seconds."""
        if self.is_text and self.dated:
            return np.rint(self.seconds[rows] * 1e6).astype("i8").astype("M8[us]")
        return np.asarray(self.seconds[rows] / self.unit)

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


def read_clock(sheet: Sheet, name: str) -> Clock | None:
    """Read a column as a clock. None if it holds no time."""
    if (name, "clock") not in sheet.parsed:
        are_numbers = sheet.plain(name) is not None or (
            sheet.is_numeric(name) and not sheet.words(name).mostly(is_time)
        )
        clock = _of_numbers(sheet, name) if are_numbers else _of_times(sheet, name)
        sheet.parsed[name, "clock"] = clock
    return sheet.parsed[name, "clock"]


def _filled(sheet: Sheet, name: str, values: Array) -> Array | None:
    """A row without a time gets that of the row before it. A cell that is no time is reported."""
    known = np.isfinite(values)
    if known.all():
        return values
    if sheet.plain(name) is None:
        words = sheet.words(name)
        for row in np.flatnonzero(np.isnan(values) & words.present).tolist():
            if words[row].casefold() not in MISSING:
                cause = f"'{words[row]}' is not a time. Write seconds, or 2026-01-31 12:00:00."
                sheet.complain(row, cause)
    known_rows = np.where(known, np.arange(len(values)), known.argmax())
    return values[np.maximum.accumulate(known_rows)] if known.any() else None


def _of_numbers(sheet: Sheet, name: str) -> Clock | None:
    """Turn numbers into seconds: by the header's unit, else by their size, else by their steps."""
    values = _filled(sheet, name, as_numbers(sheet, name))
    if values is None:
        return None
    unix_unit = epoch_unit(values)
    if unit := stated_unit(sheet, name) or unix_unit:
        return Clock(name, values * unit, dated=unit == unix_unit, zoned=True, unit=unit)
    step = Clock(name, values, step_quantile=0.5).step
    if step == 1 or not np.isfinite(step) or (_COUNTER.search(name) and "time" not in name):
        return Clock(name, values, timed=False, guess="steps")
    if step < 2e-4 and are_spreadsheet_dates(values):
        zone = sheet.reading.time_zone
        seconds = _from_zone((values - _SPREADSHEET_1970) * 86400, zone)
        return Clock(
            name, seconds, True, zoned=bool(zone), unit=86400, guess="a spreadsheet's days"
        )
    power = min(3, max(0, int(np.ceil(np.log10(step) / 3 + 1e-9))))  # so that a step is under 1 s
    guess = ("seconds", "milliseconds", "microseconds", "nanoseconds")[power]
    return Clock(name, values / 1000**power, unit=1000**-power, guess=guess)


def stated_unit(sheet: Sheet, name: str) -> float:
    """The unit in seconds that a header, or the row below it, states. Zero if there is none."""
    text = " ".join([unit_of(name) or name, sheet.units.get(name, "").casefold()])
    for spellings, seconds in SECONDS_PER_UNIT.items():
        if re.search(f"(?<![a-z])({spellings})(?![a-z])|^timestamp({spellings})$", text):
            return seconds
    return 0.0


def are_spreadsheet_dates(values: Array) -> bool:
    """Whether these could be dates between 1995 and 2040, as a spreadsheet counts them."""
    return bool(34_700 < np.nanmin(values) <= np.nanmax(values) < 51_200)


def epoch_unit(values: Array) -> float:
    """The unit in which these are Unix times between 1995 and 2065. Zero if there is none."""
    low, high = np.nanmin(values), np.nanmax(values)
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 8e8 < low * unit <= high * unit < 3e9:
            return unit
    return 0.0


def as_numbers(sheet: Sheet, name: str) -> Array:
    """A column's numbers, with NaN for any other cell, of which nothing is reported."""
    if (plain := sheet.plain(name)) is not None:
        return plain
    words = sheet.words(name)
    try:
        return cells.numbers(words.texts, comma_is_usual=True)[words.codes]
    except cells.UnclearMarkError:
        return np.full(len(words.codes), np.nan)


def _of_times(sheet: Sheet, name: str) -> Clock | None:
    words = sheet.words(name)
    texts = pd.Series(words.texts, dtype=object)
    first = next(iter(words.filled), "")
    if any(re.search(r":\d\d(,|:\d\d:)\d", text) for text in words.texts[:300]):
        texts = texts.str.replace(r"(?<=:\d\d),(?=\d)|(?<=:\d\d:\d\d):(?=\d)", ".", regex=True)
    if words.mostly(lambda cell: _DIAL.fullmatch(re.sub(r"(?<=:\d\d:\d\d):", ".", cell))):
        seconds = _filled(sheet, name, _parse_dials(texts, words.codes))
        return None if seconds is None else Clock(name, seconds)

    dated = bool(re.search(r"[-/ ][\da-z]+[-/ .]|\.\d+\.", first, re.IGNORECASE))
    states_zone = bool(_ZONE.search(first) or re.search(r"\b(utc|gmt)\b|_utc", name))
    zone = sheet.reading.time_zone if dated and not states_zone else ""
    likeliest, *others = (_from_zone(times, zone) for times in _parse_dates(texts, words.codes))
    seconds = _filled(sheet, name, likeliest)
    if seconds is None:
        return None
    day_first = seconds + np.nan_to_num(others[0] - likeliest) if others else None
    zoned = states_zone or bool(zone)
    return Clock(name, seconds, dated, zoned=zoned, day_first=day_first, is_text=True)


def _from_zone(seconds: Array, zone: str) -> Array:
    """Unix times, from those of a wall clock in this zone. An hour that comes twice is in order."""
    if not zone:
        return seconds
    has_stepped_back = np.maximum.accumulate(np.diff(seconds, prepend=-np.inf) < -60)
    wall = pd.to_datetime(np.floor(seconds), unit="s")
    local = wall.tz_localize(zone, ambiguous=~has_stepped_back, nonexistent="shift_forward")
    return seconds - (wall - local.tz_convert(None)).total_seconds().to_numpy()


def _parse_dials(texts: pd.Series, codes: Array) -> Array:
    """Parse times such as 12:30:05, so that they run on past the hour or midnight."""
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
    if np.nanmax(times) < period:
        known = np.isfinite(times)
        wraps = np.diff(times[known], prepend=0) < -0.9 * period
        times[known] += period * np.cumsum(wraps)
    return times


def _parse_dates(texts: pd.Series, codes: Array) -> list[Array]:
    """Parse dates month first or day first, whichever leaps less. If both are as good, give both.

    With points, as in 04.03.2030, the day is first.
    """
    first = next(filter(is_time, texts), "")
    with warnings.catch_warnings(action="ignore"):
        if re.match(r"\d{4}\D", first):
            return [_unix_times(texts, "ISO8601", day_first=False)[codes]]
        readings = []
        for day_first in (False, True):
            date_format = guess_datetime_format(first, day_first) or "mixed"
            readings.append(_unix_times(texts, date_format, day_first)[codes])
    leaps = [np.nansum(np.abs(np.diff(seconds))) for seconds in readings]
    if not np.isclose(leaps[0], leaps[1], atol=1):
        return [readings[int(np.argmin(leaps))]]
    are_equal = np.array_equal(readings[0], readings[1], equal_nan=True)
    is_clear = are_equal or re.match(r"\d\d?\.", first)
    return readings[1:] if is_clear else readings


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
