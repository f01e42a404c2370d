"""What a sample is: a row of a table, a window of a recording, or a whole one."""

import re

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.sheet import Sheet
from fedsift.data.formats.times import Clock, read_clock
from fedsift.data.planning import channels
from fedsift.data.planning.clocks import plan_clocks, tells_time
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.identifiers import is_personal, patient_by_likeness
from fedsift.data.planning.recordings import undecided
from fedsift.data.planning.roles import plan_roles
from fedsift.errors import UserError
from fedsift.values import Form, Reading, ReadingPlan
from fedsift.values.reading import USUAL_WINDOW

_LONGEST_TAKE = 4
"""In windows. A longer recording is cut up, though its path gives it one label."""


def what_a_recording_is(
    lengths: list[int], paths: ReadingPlan, reading: Reading, expected: Expected | None
) -> Form:
    """Whether recordings of these lengths are a sample each. `paths` is what their paths tell."""
    if reading.sample in ("window", "file"):
        return reading.sample
    if expected:
        ragged = [shape.length for shape in expected.shapes.values() if shape.ragged]
        is_take = max(lengths) <= _LONGEST_TAKE * max(ragged, default=0)
        return "file" if is_take else "window"
    has_label = any(decision.role == "label" for decision in paths.decisions)
    return (
        "file" if has_label and np.median(lengths) <= _LONGEST_TAKE * reading.window else "window"
    )


def what_a_sample_is(sheet: Sheet) -> tuple[Form, str]:
    """Whether a sheet's rows are samples, or steps in time; and why."""
    sheet = sheet.take(np.arange(len(sheet)))  # whose problems are dropped
    plan = ReadingPlan(decisions=plan_roles(sheet.names, sheet.reading))
    label = plan.column("label")
    if label and sheet.words(label).change_rate > max(0.2, 1 / sheet.reading.window):
        return "row", "the label changes from row to row"

    names = undecided(sheet, plan.decisions)
    clocks = plan_clocks(sheet, names, [])
    clock = next((read_clock(sheet, each.name) for each in clocks if each.role == "clock"), None)
    has_clock = bool(clock and tells_time(clock) and _is_regular(clock))
    if clock and ((has_clock and clock.timed and clock.step < 60) or sheet.reading.time_column):
        return "window", "it has a clock"
    names = undecided(sheet, [*plan.decisions, *clocks])
    numeric = [name for name in names if sheet.is_numeric(name)]
    if 2 * sum(map(channels.is_sensor, numeric)) > len(numeric):
        return "window", "its columns are a sensor's"

    personal = [*plan.columns("group"), *filter(is_personal, [*names, *sheet.ignored])]
    if any(sheet.words(name).change_rate > 0.05 for name in personal):
        return "row", "its patient changes every few rows"
    if has_clock:
        return "window", "it has a clock"
    if patient_by_likeness(sheet, [*undecided(sheet, plan.decisions), *sheet.ignored]):
        return "row", "its patient changes every few rows"
    stretches = sheet.words(label).codes if label else np.zeros(len(sheet), int)
    varying = [values for values in map(sheet.numbers, numeric[:50]) if _wanders(values)]
    if 2 * sum(_follows(values, stretches) for values in varying) > len(varying):
        return "window", "its rows follow from each other"
    if len(names) == len(numeric) == 1 or sheet.reading.window != USUAL_WINDOW:
        return "window", "it has one column, or 'window' is set"
    if 1 < len(names) == len(numeric) and len({re.sub(r"\d+", "", name) for name in names}) == 1:
        raise UserError(
            f"{sheet.path} may be a table that is sorted by its label, or a recording without a"
            " clock. Set sample=row or sample=window."
        )
    return "row", "it has no clock, and its rows do not follow from each other"


def _is_regular(clock: Clock) -> bool:
    """Whether it ticks as a device's does, and not as the dates on which patients came."""
    rising = clock.steps[clock.steps > 0]
    if not len(rising) or (clock.steps < 0).sum() > 0.1 * len(rising):
        return False
    if clock.timed and not clock.guess and clock.step < 60:
        return True
    usual = np.median(rising)
    is_even = np.mean((rising > usual / 2) & (rising < 4 * usual)) > 0.8
    return bool(
        is_even and (len(rising) > 0.9 * len(clock.steps) or clock.guess.endswith("seconds"))
    )


def _wanders(values: Array) -> bool:
    """Whether a column goes both up and down, which one that the rows are sorted by does not."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(min((steps > 0).sum(), (steps < 0).sum()) > len(steps) / 500)


def _follows(values: Array, stretches: Array) -> bool:
    """Whether a value, or its size, is correlated with the last few, within one label."""
    values, stretches = values[~np.isnan(values)], stretches[~np.isnan(values)]

    def centred(series: Array) -> Array:
        means = np.bincount(stretches, series) / np.bincount(stretches).clip(1)
        return series - means[stretches]

    bar = max(0.2, 4 / len(values) ** 0.5)
    return any(
        abs(series[lag:] @ series[:-lag]) > bar * (series @ series)
        for series in (centred(values), centred(np.abs(centred(values))))
        for lag in (1, 2, 3)
    )
