"""What each column of a recording is."""

import re
from pathlib import PurePath

import numpy as np

from fedsift.common.words import in_counting_order
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.formats.times import Clock, read_clock
from fedsift.data.numbering import jointly_numbered
from fedsift.data.planning import channels, identifiers
from fedsift.data.planning.clocks import plan_clocks
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.roles import ignored, plan_roles
from fedsift.errors import UserError
from fedsift.values import Decision, ReadingPlan, Role

_SPANS: dict[Role, str] = {
    "start": r"(?<![a-z])(start|begin|onset|from)",
    "end": r"(?<![a-z])(end|stop|offset|finish|until|to(?![a-z]))",
    "duration": r"duration|length",
}
_SENSOR_HEADER = re.compile(
    r"sensor|channel|signal|variable|parameter|metric|measure|type|tag|item|code"
)
_MOST_SENSORS = 64


def plan_recording(
    sheet: Sheet, file: PurePath, expected: Expected | None, placement: str = ""
) -> ReadingPlan:
    """Each column of numbers that is no clock or role is a channel.

    `file` is its path within the site, and `placement` what `file-names` reads as its sensor.
    """
    decisions = [*plan_roles(sheet.names, sheet.reading), *ignored(sheet.ignored)]
    has_label = any(decision.role == "label" for decision in decisions)
    names = undecided(sheet, decisions)
    if expected:
        known = filter(None, map(expected.decision, names))
        decisions += [each for each in known if each.role in ("channel", "sensor")]
    decimals = [title for title in names if re.fullmatch(r"-?\d+\.\d+(e.\d+)?", title)]
    if decimals and not has_label:
        raise UserError(
            f"{sheet.path}: its first row looks like data, such as {decimals[0]}. Give it a header."
        )
    if has_label and (spans := _plan_spans(sheet, names)):
        return ReadingPlan(decisions=[*decisions, *spans])

    clocks = expected.plan.columns("clock") if expected else []
    decisions += plan_clocks(sheet, undecided(sheet, decisions), clocks)
    plan = ReadingPlan(decisions=decisions)
    if not plan.column("sensor"):
        decisions += _plan_sensor_column(sheet, plan)
    if any(decision.role == "sensor" for decision in decisions):
        return ReadingPlan(decisions=decisions)

    if not expected:
        decisions += _plan_patients(sheet, decisions)
    numeric = []
    for name in undecided(sheet, decisions):
        if sheet.is_numeric(name):
            numeric.append(name)
            continue
        decisions.append(Decision(role="unused", name=name, reason="it holds words"))
        if not (expected and expected.decision(name)):
            cause = f"column '{name}' is not numbers, so it is no channel and is left out."
            sheet.note(f"{cause} Set ignore={name}, or label-column or group-column.", doubt=True)
    if expected:
        decisions += _plan_numbered_channels(numeric, expected)
        numeric = sorted(set(numeric) & set(undecided(sheet, decisions)))
    prefix = f"{placement}_" if placement else ""
    for modality, columns in channels.modalities(numeric, sheet.units, file).items():
        decisions += [
            Decision(
                role="channel",
                name=column,
                reason="its header",
                setting="ignore",
                modality=prefix + modality,
                channel=prefix + channel,
            )
            for channel, column in columns.items()
        ]
    return ReadingPlan(decisions=decisions)


def _plan_numbered_channels(names: list[str], expected: Expected) -> list[Decision]:
    """A signal from an array has no names for its channels. It takes the columns named after it."""
    decisions = []
    for modality, shape in expected.shapes.items():
        title = re.compile(rf"{re.escape(modality.casefold())}([_ .-]?(\d+|[xyz]))?")
        columns = in_counting_order([name for name in names if title.fullmatch(name)])
        if shape.kind != "signal" or shape.named or len(columns) != len(shape.channels):
            continue
        for index, column in enumerate(columns):
            channel = f"{modality}_{index:05}"
            decisions.append(
                Decision(role="channel", name=column, modality=modality, channel=channel)
            )
    return decisions


def undecided(sheet: Sheet, decisions: list[Decision]) -> list[str]:
    return sorted(set(sheet.names) - {decision.name for decision in decisions})


def _plan_patients(sheet: Sheet, decisions: list[Decision]) -> list[Decision]:
    """Leave out the columns that name patients, and stop if several have no group."""
    names = [name for name in undecided(sheet, decisions) if identifiers.is_personal(name)]
    names = [name for name in names if 0 < sheet.words(name).change_rate < 0.05]
    if names and not any(decision.role == "group" for decision in decisions):
        sheet.problems.append(identifiers.ungrouped(sheet, names[0], "names several patients"))
    reason = "it looks like an identifier"
    return [Decision(role="unused", name=name, reason=reason, setting="ignore") for name in names]


def _plan_spans(sheet: Sheet, names: list[str]) -> list[Decision]:
    """The columns of a list of labels that says when each starts, and when it ends."""
    decisions = []
    for role, pattern in _SPANS.items():
        if name := next(filter(re.compile(pattern).search, names), ""):
            decisions.append(Decision(role=role, name=name, reason="its name"))
    if len(names) == 1 and [decision.role for decision in decisions] in (["end"], ["duration"]):
        raise UserError(f"{sheet.path} does not say when its labels start. Add a column 'start'.")
    is_list = len(decisions) > 1 and decisions[0].role == "start"
    return decisions if is_list and not any(map(channels.is_sensor, names)) else []


def _plan_sensor_column(sheet: Sheet, plan: ReadingPlan) -> list[Decision]:
    """In long form a row is one reading, and a column says of which sensor."""
    names = undecided(sheet, plan.decisions)
    for name in map(str.casefold, sheet.reading.sensor_column):
        if name in names:
            reason = "a setting names it"
            return [Decision(role="sensor", name=name, reason=reason, setting="sensor-column")]
    clock = read_clock(sheet, plan.column("clock")) if plan.column("clock") else None
    if clock is None or sheet.reading.sensor_column:
        return []

    is_rising = (clock.steps > 0).all()
    for name in [*names, *sheet.ignored]:
        is_named, has_words = _SENSOR_HEADER.search(name), sheet.plain(name) is None
        if not ((is_named and has_words) if is_rising else (is_named or has_words)):
            continue
        if not has_words and len(np.unique(sheet.numbers(name)[:1000])) > _MOST_SENSORS:
            continue
        words = sheet.words(name)
        if not 1 < len(words.filled) <= _MOST_SENSORS:
            continue
        takes_turns, repeats = words.change_rate > 0.05, _repeats_with(clock, words)
        if is_named and name in names and (repeats or (takes_turns and has_words)):
            reason = "its sensors share the rows"
            return [Decision(role="sensor", name=name, reason=reason, setting="sensor-column")]
        if repeats and (is_named or takes_turns):
            sheet.complain(
                0,
                f"its times repeat for each word of column '{name}'. If those are sensors, set"
                f" sensor-column={name}, and do not ignore it. If they are people, sort by it and"
                f" set group-column={name}.",
            )
    return []


def _repeats_with(clock: Clock, words: Words) -> bool:
    rows = len(clock.seconds)
    times = jointly_numbered([clock.seconds], rows)
    return bool(times.max() < 0.75 * rows < jointly_numbered([times, words.codes], rows).max())
