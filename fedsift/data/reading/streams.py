"""One file of a continuous recording: its signals, clock and roles."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.formats.times import Clock, read_clock, stated_unit
from fedsift.data.numbering import rows_by
from fedsift.data.planning import channels
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.recordings import plan_recording
from fedsift.data.reading.roles import Roles, read_roles
from fedsift.data.samples import Problem
from fedsift.errors import UserError
from fedsift.values import ReadingPlan

_SLIP_ROWS = 3


@dataclass
class Stream:
    """A recording, with a (rows, channels) array for each modality."""

    path: Path
    name: PurePath
    """Its path within the site."""
    lines: Array
    """Each row's number in the file."""
    signals: dict[str, Array]
    channels: dict[str, list[str]]
    clock: Clock | None
    roles: Roles
    problems: list[Problem]
    units: dict[str, str]
    """Of the modalities whose headers state one."""
    plan: ReadingPlan
    joined: set[str] = field(default_factory=set)
    """Modalities from other files. They are NaN wherever those were not recording."""
    open_ended: bool = False
    """Whether more rows will come."""
    rate: float = 0.0
    """The rate of earlier rows, in case these are too few to tell it."""

    def note(self, cause: str, doubt: bool = False) -> None:
        self.problems.append(Problem(str(self.path), cause, fatal=False, doubt=doubt))


def read_stream(
    sheet: Sheet, name: PurePath, expected: Expected | None, placement: str = ""
) -> Stream:
    """Read a sheet as a recording, or as a list of labels with their times."""
    plan = plan_recording(sheet, name, expected, placement)
    if plan.column("sensor"):
        stream = read_stream(_widened(sheet, plan), name, expected, placement)
        long_form = ReadingPlan(decisions=plan.having("sensor"))
        return replace(stream, plan=ReadingPlan.joined([long_form, stream.plan]))

    columns: dict[str, dict[str, str]] = {}
    for decision in sorted(plan.having("channel"), key=lambda decision: decision.channel):
        columns.setdefault(decision.modality, {})[decision.channel] = decision.name
    signals, units = {}, {}
    for modality, titles in columns.items():
        signals[modality] = np.empty((len(sheet), len(titles)), "f4")
        for position, title in enumerate(titles.values()):
            signals[modality][:, position] = sheet.numbers(title)
        stated = {channels.known_unit(title, sheet.units) for title in titles.values()}
        if len(stated) == 1:
            units[modality] = stated.pop()

    roles = read_roles(sheet, plan, expected)
    if roles.label and signals and expected and not expected.needs_labels:
        roles.label = _without_slips(roles.label)
    stream = Stream(
        path=sheet.path,
        name=name,
        lines=sheet.lines,
        signals=signals,
        channels={modality: list(titles) for modality, titles in columns.items()},
        clock=None if plan.column("start") else clock_of(sheet, plan),
        roles=roles,
        problems=sheet.problems,
        units=units,
        plan=plan,
    )
    return _as_changes(sheet, stream) if plan.column("start") else stream


def clock_of(sheet: Sheet, plan: ReadingPlan) -> Clock | None:
    """The plan's clock; or one from a rate above the header, as some loggers write it."""
    clock = read_clock(sheet, plan.column("clock")) if plan.column("clock") else None
    if clock and (clock.steps < 0).sum() > (clock.steps > 0).sum():
        row = int((clock.steps < 0).argmax()) + 1
        sheet.complain(row, "time runs backwards. Sort the rows by time.")
    if clock and clock.guess not in ("", "steps", "seconds"):
        sheet.note(
            f"'{clock.name}' is taken to be in {clock.guess}. A header like 'time (s)' says so."
        )
    stated = re.findall(r"(?<![\d.,])(\d+(?:\.\d+)?) ?hz", sheet.title.casefold())
    rates = set(map(float, stated)) - {0}
    if len(rates) == 1 and not (clock and clock.timed):
        return Clock("", np.arange(len(sheet)) / rates.pop(), step_quantile=0.5)
    return clock


def _widened(sheet: Sheet, plan: ReadingPlan) -> Sheet:
    """A sheet in long form with a column for each sensor, at the times of the fastest."""
    sensors, clock = sheet.words(plan.column("sensor")), clock_of(sheet, plan)
    if clock is None:
        raise UserError(f"{sheet.path} has a row per reading and no clock. Set 'time-column'.")
    sensors = sensors.map(str.casefold)
    by_sensor = [rows for rows in rows_by(sensors.codes) if sensors[rows[0]]]
    lead = max(by_sensor, key=len)
    kept = plan.columns("label", "class", "group", "split", "clock")
    wide = {name: sheet.words(name).take(lead).tolist() for name in kept}
    decided = {decision.name for decision in plan.decisions}
    readings = [name for name in sheet.names if name not in decided and sheet.is_numeric(name)]
    for name in readings:
        values = sheet.numbers(name)
        for rows in by_sensor:
            rows = rows[~np.isnan(values[rows])]
            if not len(rows):
                continue
            title = sensors[rows[0]] + (f" {name}" if len(readings) > 1 else "")
            times, wanted = clock.seconds[rows], clock.seconds[lead]
            if np.array_equal(times, wanted):
                wide[title] = values[rows].tolist()
            elif (np.diff(times) >= 0).all():
                wide[title] = np.interp(wanted, times, values[rows], np.nan, np.nan).tolist()
            else:
                raise UserError(
                    f"{sheet.path}: the times of '{title}' step back. Sort it, or split it."
                )
    widened = Sheet(sheet.path, sheet.reading.but(sensor_column=[]), source=pd.DataFrame(wide))
    widened.lines, widened.problems, widened.units = sheet.lines[lead], sheet.problems, sheet.units
    return widened


def _as_changes(sheet: Sheet, stream: Stream) -> Stream:
    """Turn labels with a start and an end into a row for each change of label."""
    plan, labels = stream.plan, stream.roles.label
    start = read_clock(sheet, plan.column("start"))
    end = read_clock(sheet, plan.column("end")) if plan.column("end") else None
    if not (start and labels and (end or plan.column("duration"))):
        raise UserError(f"{sheet.path}: its starts or ends are no times. Correct them.")
    if end:
        ends = end.seconds * (start.unit / end.unit if end.guess else 1)
    else:
        unit = stated_unit(sheet, plan.column("duration")) or (1 if start.dated else start.unit)
        ends = start.seconds + unit * np.nan_to_num(sheet.numbers(plan.column("duration")))
    order = np.argsort(start.seconds, kind="stable")
    times = np.c_[start.seconds, ends][order].ravel()
    for position in np.flatnonzero(np.diff(times) < -1e-6)[:1].tolist():
        cause = "it ends before it starts, or after the next label does. Correct its times."
        sheet.complain(int(order[position // 2]), cause)
    rows = order.repeat(2)
    codes = np.where(np.arange(len(rows)) % 2, len(labels.texts), labels.codes[rows])
    roles = Roles(
        label=Words([*labels.texts, ""], codes),
        group=stream.roles.group and stream.roles.group.take(rows),
        side=stream.roles.side and stream.roles.side.take(rows),
        multi_label=stream.roles.multi_label,
    )
    shift = None if start.day_first is None else (start.day_first - start.seconds)[rows]
    times = np.maximum.accumulate(times)
    clock = replace(start, seconds=times, day_first=None if shift is None else times + shift)
    return replace(stream, lines=stream.lines[rows], clock=clock, roles=roles)


def in_one_unit(streams: list[Stream], expected: Expected | None) -> dict[str, str]:
    """Convert each modality to a model's unit, or else to the first that is stated."""
    shapes = expected.shapes if expected else {}
    units: dict[str, str] = {name: shape.unit for name, shape in shapes.items() if shape.unit}
    for stream in streams:
        for modality, unit in stream.units.items():
            if not unit:
                continue
            factor = channels.conversion(unit, units.setdefault(modality, unit))
            if factor != 1:
                stream.signals[modality] *= factor
                stream.note(f"'{modality}' is converted from {unit} to {units[modality]}.")
    return units


def _without_slips(labels: Words) -> Words:
    """Give a row whose label hardly occurs that of its neighbour, so that it cuts no window."""
    sound = np.flatnonzero(labels.counts[labels.codes] > _SLIP_ROWS)
    if len(sound) in (0, len(labels.codes)):
        return labels
    before = np.searchsorted(sound, np.arange(len(labels.codes)), "right") - 1
    return labels.take(sound[before.clip(0)])
