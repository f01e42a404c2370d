"""A recording's clocks: known by their names or by what they hold, and read as seconds."""

import re
import warnings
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

_ALWAYS = ("time", "timestamp")
_SURE = re.compile(r"time|epoc|elapsed|date|clock|stamp|second")
_WEARER = re.compile(r"^(subject|patient|participant|user|person|activity)[\W_]?(id|no|nr)?$")
_NAMED = re.compile(
    r"time|epoch|elapsed|date|clock|stamp|second|milli|micro|nano|unix|tick|(?<![a-z])"
    r"(t|ts|s|secs?|ms|us|ns|utc|index|idx|n|no|nr|row|id|sample|frame|packet|counter|seq)(?![a-z])"
)
_UNITS = {
    r"ns|nano\w*|nsecs?": 1e-9,
    r"[uµμ]s|micro\w*|usecs?": 1e-6,
    r"ms|milli\w*|msecs?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hours?": 3600.0,
}
_DIAL = re.compile(r"(?:(-?\d+) days?,? \+?)?(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d+)?)")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.])\d\d?\2\d\d(\d\d)?|\d\d?[- ][a-z]{3,9}\.?[- ]\d{2,4}"
    r"|([a-z]{3},? )?[a-z]{3,9} \d\d?,?( [\d:]+)? \d{4})([t _,].*)?"
    r"|\d\d?:\d\d(:\d\d)?([.,:]\d+)? ?([ap]m)?",
    re.IGNORECASE,
)


def is_time(text: str) -> bool:
    return bool(_DATE.fullmatch(text) or _DIAL.fullmatch(text))


@dataclass(frozen=True)
class Clock:
    name: str
    seconds: Array
    dated: bool = False
    """It counts from 1970, so it can be compared with any other such clock."""
    timed: bool = True
    """Off for a counter, which tells no rate."""
    guess: str = ""
    """The unit, if nothing but the size of its steps tells it."""
    usual: float = 0.5
    """The quantile of the steps that is the usual one. Packets bring rows in bursts."""

    @cached_property
    def steps(self) -> Array:
        return np.diff(self.seconds)

    @cached_property
    def step(self) -> float:
        forward = self.steps[self.steps > 0]
        method = "linear" if self.usual == 0.5 else "lower"
        return float(np.quantile(forward, self.usual, method=method)) if len(forward) else np.inf  # type: ignore[call-overload]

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
    told = [name.casefold() for name in sheet.reading.time_column]
    if sheet.reading.legacy or told:
        found = [name for name in told or _ALWAYS if name in names]
        if not found and told not in ([], ["none"]):
            sheet.note(f"it has no column '{told[0]}', which 'time-column' names.", doubt=True)
        clock = next(filter(None, (_read(sheet, name) for name in found)), None)
    else:
        found = [name for name in names if name in _ALWAYS or _is_clock(sheet, name)]
        for name in (name for name in found if not _NAMED.search(name)):
            sheet.note(f"column '{name}' runs like a clock, so it is no input. See 'time-column'.")
        numeric = [name for name in found if sheet.plain(name) is not None]
        clock = max(
            filter(None, (_read(sheet, name) for name in numeric)), key=_merit, default=None
        )
        if clock is None or not all(_merit(clock)):  # text is far slower to read
            worded = (_read(sheet, name) for name in found if name not in numeric)
            clock = max(filter(None, [clock, *worded]), key=_merit, default=None)
    if clock and (clock.steps < 0).sum() > (clock.steps > 0).sum():
        row = int((clock.steps < 0).argmax()) + 1
        sheet.complain(row, "time runs backwards. Sort the rows by time.")
    if clock and clock.guess and not sheet.reading.legacy:
        sheet.note(
            f"'{clock.name}' is taken to be in {clock.guess}. A header like 'time (s)' says so."
        )
    return clock if clock and clock.timed else _stated(sheet) or clock, {*found, *_ALWAYS}


def _stated(sheet: Sheet) -> Clock | None:
    """Some loggers write no clock, and their rate above the header."""
    rates = {*map(float, re.findall(r"(?<![\d.,])(\d+(?:\.\d+)?) ?hz", sheet.title.casefold()))}
    if len(rates - {0}) != 1 or sheet.reading.legacy:
        return None
    return Clock("", np.arange(len(sheet)) / max(rates))


def _merit(clock: Clock) -> tuple[bool, ...]:
    sure = clock.dated or bool(_SURE.search(clock.name))
    fine = bool(2 * np.count_nonzero(clock.steps) > len(clock.steps))
    return sure and fine, clock.timed, fine, clock.dated


def _is_clock(sheet: Sheet, name: str) -> bool:
    """Times, or numbers that only rise: by even steps, or from 1970, or under a clock's name."""
    unit, values = unit_of(name), sheet.plain(name)
    measured = unit and not re.fullmatch("|".join(_UNITS), unit) and not _SURE.search(name)
    if _WEARER.search(name) or (measured and not _NAMED.search(name.replace(unit, ""))):
        return False
    if values is None:
        words = sheet.words(name)
        if words.filled and words.mostly(is_time):
            return True
        if not sheet.is_numeric(name):
            return False
        values = _numbers(words)
    values = values[:5000]
    steps = np.diff(known := values[np.isfinite(values)])
    rising = steps[steps > 0]
    if is_axis(name) or len(known) < 0.9 * len(values) or not len(rising):
        return False
    if (steps < 0).sum() > 0.1 * len(rising):
        return False
    if _NAMED.search(name) or _epoch_unit(known):
        return True
    return len(steps) >= 20 and np.mean(np.abs(steps / np.median(rising) - 1) < 0.5) >= 0.9


def _read(sheet: Sheet, name: str) -> Clock | None:
    values, legacy, dated = sheet.plain(name), sheet.reading.legacy, None
    if values is None:
        words = sheet.words(name)
        if sheet.is_numeric(name) and not words.mostly(is_time):
            values = _numbers(words)
        else:
            values, dated = _times(words, unwrap=not legacy)
        unread = np.flatnonzero(np.isnan(values) & words.present).tolist()
        for row in (row for row in unread if words[row].casefold() not in MISSING):
            sheet.complain(
                row, f"'{words[row]}' is not a time. Write seconds, or 2026-01-31 12:00:00."
            )
    if not (known := np.isfinite(values)).any():
        return None
    if not known.all():
        values = values[
            np.maximum.accumulate(np.where(known, np.arange(len(values)), known.argmax()))
        ]
    usual = 0.5 if legacy else 0.9
    if dated is not None or legacy:
        return Clock(name, values, bool(dated), timed=not legacy, usual=usual)
    spelled = " ".join([unit_of(name) or name, sheet.units.get(name, "").casefold()])
    stated = [
        unit
        for words, unit in _UNITS.items()
        if re.search(f"(?<![a-z])({words})(?![a-z])|^timestamp({words})$", spelled)
    ]
    epoch = _epoch_unit(values)
    if unit := stated[0] if stated else epoch:
        return Clock(name, values * unit, dated=unit == epoch, usual=usual)
    step = Clock(name, values).step
    if step == 1 or not np.isfinite(step):
        counts = name in _ALWAYS or sheet.reading.time_column or (np.diff(values) >= 0).all()
        return Clock(name, values, timed=False, usual=usual) if counts else None
    if step < 2e-4 and is_serial(values):
        return Clock(
            name, (values - 25569) * 86400, True, guess="a spreadsheet's days", usual=usual
        )
    scale = min(3, max(0, int(np.ceil(np.log10(step) / 3 + 1e-9))))  # so that a step is under 1 s
    guess = ("", "milliseconds", "microseconds", "nanoseconds")[scale]
    return Clock(name, values / 1000**scale, guess=guess, usual=usual)


def is_serial(values: Array) -> bool:
    """Whether these could be dates between 1995 and 2040, as a spreadsheet counts them."""
    return bool(34_700 < np.nanmin(values) <= np.nanmax(values) < 51_200)


def _epoch_unit(values: Array) -> float:
    """Of numbers that are dates between 1995 and 2065, by any usual count."""
    low, high = np.nanmin(values), np.nanmax(values)
    return next((u for u in (1.0, 1e-3, 1e-6, 1e-9) if 8e8 < low * u <= high * u < 3e9), 0.0)


def _numbers(words: Words) -> Array:
    try:
        return cells.numbers(words.texts, comma_is_usual=True)[words.codes]
    except cells.UnclearMarkError:
        return np.full(len(words.codes), np.nan)


def _times(words: Words, unwrap: bool) -> tuple[Array, bool]:
    """Seconds, and whether they are dates. A clock's face starts again each hour or day."""
    text = pd.Series(words.texts, dtype=object)
    first = next(iter(words.filled), "")
    if re.search(r":\d\d(,|:\d\d:)\d", first):
        text = text.str.replace(r"(?<=:\d\d),(?=\d)|(?<=:\d\d:\d\d):(?=\d)", ".", regex=True)
    if not words.mostly(lambda cell: _DIAL.fullmatch(re.sub(r"(?<=:\d\d:\d\d):", ".", cell))):
        return _dates(text, words.codes), bool(
            re.search(r"[-/ ][\da-z]+[-/ .]|\.\d+\.", first, re.I)
        )
    parts = text.str.extract(f"^{_DIAL.pattern}$").astype("f8").to_numpy()
    seconds = (np.nan_to_num(parts[:, :2]) @ [86400, 3600] + parts[:, 2:] @ [60, 1])[words.codes]
    short = np.isnan(parts[:, 1]).all()
    if short and not (np.nan_to_num(parts[:, 3]) % 1).any() and np.nanmax(parts[:, 2]) < 24:
        seconds, short = 60 * seconds, False  # hours and minutes
    period, known = 3600 if short else 86400, np.isfinite(seconds)
    if unwrap and np.nanmax(seconds) < period:
        turns = np.diff(seconds[known], prepend=0) < -0.9 * period
        seconds[known] += period * np.cumsum(turns)
    return seconds, False


def _dates(text: pd.Series, codes: Array) -> Array:
    """Read the wrong way round, day-first or month-first dates leap a month at midnight."""
    first, readings = next((cell for cell in text if is_time(cell)), ""), []
    iso = bool(re.match(r"\d{4}\D", first))
    for day_first in (False,) if iso else (False, True):
        with warnings.catch_warnings(action="ignore"):
            form = "ISO8601" if iso else guess_datetime_format(first, day_first) or "mixed"
            read = pd.to_datetime(text, errors="coerce", format=form, utc=True, dayfirst=day_first)
            seconds = np.array((read - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), "f8")
            if (odd := np.isnan(seconds)).any():
                read = pd.to_datetime(
                    text[odd], errors="coerce", format="mixed", utc=True, dayfirst=day_first
                )
                seconds[odd] = (read - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        readings.append(seconds[codes])
    return min(readings, key=lambda seconds: np.nansum(np.abs(np.diff(seconds))))
