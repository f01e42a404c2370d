"""Joining the files of several sensors into one recording, by their clocks."""

from dataclasses import replace

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.times import GAP, Clock
from fedsift.data.planning.channels import recording_name
from fedsift.data.reading.streams import Stream
from fedsift.errors import UserError
from fedsift.values import ReadingPlan


def join(streams: list[Stream]) -> list[Stream]:
    """Make one stream of each recording's files: those of its sensors, and of its labels alone."""
    _settle_dates(streams)
    diaries = [stream for stream in streams if stream.roles.label and not stream.signals]
    leads = _join_sensors(
        [stream for stream in streams if stream.signals or not stream.roles.label]
    )
    for diary in diaries:
        for lead in _described_by(diary, leads):
            _add_roles(diary, lead, *_labels_at(diary, lead))
    return leads


def _settle_dates(streams: list[Stream]) -> None:
    """Read a date such as 04/03/2030 in the way that lies nearer to the other files' dates."""
    clocks = [stream.clock for stream in streams if stream.clock and stream.clock.dated]
    clear = np.array([clock.seconds[0] for clock in clocks if clock.day_first is None])
    for stream in streams:
        if stream.clock and stream.clock.day_first is not None and len(clear):
            readings = stream.clock.seconds, stream.clock.day_first
            nearer = min(readings, key=lambda seconds: np.abs(clear - seconds[0]).min())
            stream.clock = replace(stream.clock, seconds=nearer)


def _check_zones(source: Stream, lead: Stream) -> None:
    first, second = source.clock, lead.clock
    if first and second and first.dated and second.dated and first.zoned != second.zoned:
        local, zoned = (lead, source) if first.zoned else (source, lead)
        raise UserError(
            f"{local.path} has times with no time zone, and goes with {zoned.name}, whose times"
            " have one. Set time-zone, as in time-zone=Europe/Paris or time-zone=UTC."
        )


def _described_by(diary: Stream, leads: list[Stream]) -> list[Stream]:
    """The recordings of a file of labels: that of its name, those of its dates, or the only one."""
    timed = [lead for lead in leads if lead.clock and diary.clock]
    name = recording_name(diary.name, ())
    named = [lead for lead in timed if recording_name(lead.name, lead.signals) == name]
    start, end = _time_span(diary)
    dated = [lead for lead in timed if lead.clock and lead.clock.dated and start > 8e8]
    for lead in named or dated:
        _check_zones(diary, lead)
    during = [lead for lead in dated if _time_span(lead)[0] < end and start < _time_span(lead)[1]]
    beside = [lead for lead in timed if lead.name.parent == diary.name.parent]
    if not (named or during or len(beside) == 1):
        raise UserError(
            f"{diary.path} has labels and no channels, and fits no recording by its name or its"
            " times. Name it as in day1_labels.csv beside day1.csv, with a clock in both; or set"
            " 'ignore'."
        )
    return named or during or beside


def _labels_at(diary: Stream, lead: Stream) -> tuple[Array, Array]:
    """For each of the lead's rows, the last row of a list of changes, and whether there is one."""
    assert diary.clock and lead.clock
    _check_order(diary, lead)
    times, lead_times = diary.clock.seconds, _spread_over_ticks(lead.clock)
    if diary.clock.guess and not diary.clock.dated:  # its few steps cannot tell its unit
        times = times / diary.clock.unit * lead.clock.unit
    coverage = np.ptp(times) / np.ptp(lead_times) if len(times) > 1 else 1
    is_too_long = coverage > 30 and (diary.clock.guess or lead_times[0] < 60)
    is_too_short = coverage < 0.02 and diary.clock.guess
    if (is_too_long or is_too_short) and not diary.clock.dated:
        raise UserError(
            f"{diary.path}: its times seem to be in another unit than those of {lead.name}."
            " Write the unit in both headers, as in 'time (s)', or times as in 0:01:30."
        )
    if times[0] > lead_times.max() or (len(times) > 1 and times[-1] < lead_times.min()):
        raise UserError(f"{diary.path} shares no time with {lead.name}. Check both clocks.")
    before = np.searchsorted(times, lead_times, "right") - 1
    return before.clip(0), before >= 0


def _check_order(source: Stream, lead: Stream) -> None:
    assert source.clock
    backwards = source.clock.steps < 0
    if backwards.any():
        row = source.lines[backwards.argmax() + 1]
        raise UserError(
            f"{source.path}, row {row}: time steps back, so it cannot be joined with {lead.name}."
            " Sort it, or split it there."
        )


def _join_sensors(streams: list[Stream]) -> list[Stream]:
    """Lay each sensor's file on the clock of the fastest that was recording with it: the lead.

    Files belong together if they hold different sensors, overlap in time, and have the same name
    but for the sensor's. Clocks that tell the date need no such name, unless several files fit.
    """
    if len({tuple(stream.signals) for stream in streams}) < 2:
        return streams
    names = np.array([recording_name(stream.name, stream.signals) for stream in streams])
    starts, ends = np.array([_time_span(stream) for stream in streams]).T
    dated = np.array([bool(stream.clock and stream.clock.dated) for stream in streams])
    sensors = [frozenset(stream.signals) for stream in streams]
    merged: set[int] = set()
    leads: set[int] = set()
    for lead in sorted(range(len(streams)), key=lambda index: _lead_order(streams[index])):
        if lead in merged:
            continue
        leads.add(lead)
        same_name = names == names[lead]
        overlaps = (starts < ends[lead]) & (ends > starts[lead])
        candidates = [
            index
            for index in np.flatnonzero(same_name | (overlaps & dated & dated[lead])).tolist()
            if index not in leads and sensors[index].isdisjoint(sensors[lead])
        ]
        matched_by_name = {sensors[index] for index in candidates if same_name[index]}
        for index in candidates:
            if not same_name[index]:
                namesakes = np.flatnonzero(names == names[index])
                has_a_lead = any(sensors[namesake] == sensors[lead] for namesake in namesakes)
                if has_a_lead or sensors[index] in matched_by_name:
                    continue
            _check_zones(streams[index], streams[lead])
            if overlaps[index]:
                _merge(streams[index], streams[lead])
                merged.add(index)
            else:
                streams[index].note(
                    f"it cannot be joined with {streams[lead].name}: they share no time on a clock."
                    " See 'time-column'.",
                    doubt=True,
                )
    return [streams[lead] for lead in sorted(leads)]


def _time_span(stream: Stream) -> tuple[float, float]:
    if stream.clock is None:
        return np.nan, np.nan
    return stream.clock.seconds.min(), stream.clock.seconds.max()


def _lead_order(stream: Stream) -> tuple[float, list[str]]:
    """Sorts the fastest clock first, to one figure."""
    step = float(f"{stream.clock.step:.1g}") if stream.clock else np.inf
    return step, sorted(stream.signals)


def _merge(source: Stream, lead: Stream) -> None:
    """Add the signals, roles and problems of `source` to `lead`, at the lead's times."""
    assert source.clock and lead.clock
    _check_order(source, lead)
    times = _spread_over_ticks(source.clock)
    lead_times = _spread_over_ticks(lead.clock)
    # For each of the lead's rows: the source's rows around it, and whether it was recording then.
    before = (np.searchsorted(times, lead_times, "right") - 1).clip(0)
    after = (before + 1).clip(max=len(times) - 1)
    started = lead_times >= times[0]
    distance = np.minimum(np.abs(lead_times - times[before]), np.abs(times[after] - lead_times))
    no_pause = times[after] - times[before] <= GAP * source.clock.step
    covered = (distance <= source.clock.step) | (started & (before < after) & no_pause)

    for modality, signal in source.signals.items():
        target = _signal_to_fill(source, lead, modality, covered)
        for channel, values in enumerate(signal.T):
            known = ~np.isnan(values)
            if known.any():
                interpolated = np.interp(lead_times[covered], times[known], values[known])
                target[covered, channel] = interpolated
        lead.joined.add(modality)
    _add_roles(source, lead, before, covered)


def _add_roles(source: Stream, lead: Stream, before: Array, covered: Array) -> None:
    """`before` is the source's row for each of the lead's, which holds where `covered` is true."""
    lead.plan = ReadingPlan.joined([lead.plan, source.plan])
    lead.roles.multi_label |= source.roles.multi_label
    if source.roles.label and lead.roles.label is None:
        lead.roles.label = _at_rows(source.roles.label, before, covered)
    elif source.roles.label and lead.roles.label and covered.any():
        source_labels = np.array(source.roles.label.texts)[source.roles.label.codes[before]]
        lead_labels = np.array(lead.roles.label.texts)[lead.roles.label.codes]
        if np.mean((source_labels != lead_labels)[covered]) > 0.5:
            raise UserError(
                f"{source.path} and {lead.name} give the same times different labels. Correct one."
            )
    if source.roles.group and lead.roles.group is None:
        lead.roles.group = source.roles.group.take(before)
    if source.roles.side and lead.roles.side is None:
        lead.roles.side = source.roles.side.take(before)
    lead.problems += source.problems


def _signal_to_fill(source: Stream, lead: Stream, modality: str, rows: Array) -> Array:
    """The lead's array for a modality of `source`. Another file may have filled other rows."""
    channels = source.channels[modality]
    if lead.channels.setdefault(modality, channels) != channels:
        raise UserError(
            f"{source.path} has other columns of '{modality}' than the files beside it."
        )
    blank = np.full((len(rows), len(channels)), np.nan, "f4")
    signal = lead.signals.setdefault(modality, blank)
    if rows.any() and np.mean(~np.isnan(signal[rows, 0])) > 0.5:
        raise UserError(
            f"{source.path} and another file both have '{modality}' for the time of {lead.name}."
            " Name the files of one recording alike but for the sensor, or set 'ignore'."
        )
    return signal


def _at_rows(words: Words, rows: Array, filled: Array) -> Words:
    """The cells at `rows`, and empty ones where `filled` is false."""
    codes = np.where(filled, words.codes[rows], len(words.texts))
    return Words([*words.texts, ""], codes).take(np.arange(len(codes)))


def _spread_over_ticks(clock: Clock) -> Array:
    """A clock's times, with the rows that share a time spread evenly over that tick."""
    starts = np.r_[0, np.flatnonzero(clock.steps) + 1]
    sizes = np.diff(starts, append=len(clock.seconds))
    shares = (np.arange(len(clock.seconds)) - starts.repeat(sizes)) / sizes.repeat(sizes)
    longest = np.nan_to_num(clock.step, posinf=0)
    durations = np.diff(clock.seconds[starts], append=np.inf).clip(0, longest)
    return np.asarray(clock.seconds + shares * durations.repeat(sizes))
