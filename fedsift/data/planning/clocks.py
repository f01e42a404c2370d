"""Which of a recording's columns are clocks: by a setting, by their names, or by what they hold."""

import re

import numpy as np

from fedsift.data.formats.names import unit_of
from fedsift.data.formats.sheet import Sheet
from fedsift.data.formats.times import (
    SECONDS_PER_UNIT,
    Clock,
    as_numbers,
    epoch_unit,
    is_time,
    read_clock,
)
from fedsift.data.planning.channels import is_axis
from fedsift.values import Decision

_ALWAYS_CLOCKS = ("time", "timestamp")
_TIME_NAME = re.compile(r"time|epoc|elapsed|date|clock|stamp|second")
_SUBJECT_NAME = re.compile(r"^(subject|patient|participant|user|person|activity)[\W_]?(id|no|nr)?$")
_TIME_OR_COUNTER_NAME = re.compile(
    r"time|epoch|elapsed|date|clock|stamp|second|milli|micro|nano|unix|tick|counter|packet"
    r"|(?<![a-z])"
    r"(t|ts|s|secs?|ms|us|ns|utc|index|idx|n|no|nr|row|id|sample|frame|seq)(?![a-z])"
)


def plan_clocks(sheet: Sheet, names: list[str], known: list[str]) -> list[Decision]:
    """The best clock among these columns, and as unused, the others that tell the time in some way.

    `known` are those that a model has had for clocks.
    """
    declared = [name.casefold() for name in sheet.reading.time_column]
    columns = [name for name in declared or known if name in names]
    reason = "a setting names it" if declared else "the model says so"
    if declared and not columns and declared != ["none"]:
        sheet.note(f"it has no column '{declared[0]}', which 'time-column' names.", doubt=True)
    best = next(filter(None, (read_clock(sheet, name) for name in columns)), None)
    if not declared:
        columns += [name for name in names if name in _ALWAYS_CLOCKS or _is_clock(sheet, name)]
    if not (declared or best):
        best, reason = _best_clock(sheet, columns), "it runs like one"

    decisions = []
    if best:
        unit = f"; in {best.guess}, by its steps" if best.guess and best.timed else ""
        decisions.append(
            Decision(role="clock", name=best.name, reason=reason + unit, setting="time-column")
        )
    for name in sorted({*columns, *_ALWAYS_CLOCKS}.intersection(names)):
        if not (best and name == best.name):
            reason = "it is another clock, or a counter"
            decisions.append(
                Decision(role="unused", name=name, reason=reason, setting="time-column")
            )
    return decisions


def _best_clock(sheet: Sheet, names: list[str]) -> Clock | None:
    """Choose by `_merit`. Text is far slower to read, so it is read only if it could be better."""
    clocks: list[Clock] = []
    for name in sorted(dict.fromkeys(names), key=lambda name: sheet.plain(name) is None):
        if sheet.plain(name) is None and any(all(_merit(clock)) for clock in clocks):
            break
        clock = read_clock(sheet, name)
        if clock and (clock.timed or name in _ALWAYS_CLOCKS or (clock.steps >= 0).all()):
            clocks.append(clock)
    return max(clocks, key=_merit, default=None)


def tells_time(clock: Clock) -> bool:
    """Whether it surely does, by its dates or its name, and is not a mere row number."""
    return clock.dated or bool(_TIME_NAME.search(clock.name)) or clock.name in ("t", "ts", "ms")


def _merit(clock: Clock) -> tuple[bool, ...]:
    """Ranks clocks. The best surely tells the time, and ticks at most rows."""
    fine = bool(2 * np.count_nonzero(clock.steps) > len(clock.steps))
    return tells_time(clock) and fine, clock.timed, fine, clock.dated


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
        values = as_numbers(sheet, name)
    values = values[:5000]
    known = values[np.isfinite(values)]
    steps = np.diff(known)
    rising = steps[steps > 0]
    if is_axis(name) or len(known) < 0.9 * len(values) or not len(rising):
        return False
    if (steps < 0).sum() > 0.1 * len(rising):
        return False
    if _TIME_OR_COUNTER_NAME.search(name) or epoch_unit(known):
        return True
    even = np.abs(steps / np.median(rising) - 1) < 0.5
    return len(steps) >= 20 and np.mean(even) >= 0.9


def _is_measurement(name: str) -> bool:
    """Whether a header states a unit that is not of time, and does not name a clock."""
    unit = unit_of(name)
    if not unit or re.fullmatch("|".join(SECONDS_PER_UNIT), unit) or _TIME_NAME.search(name):
        return False
    return not _TIME_OR_COUNTER_NAME.search(name.replace(unit, ""))
