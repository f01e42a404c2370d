"""Joining the files of several sensors into one recording, by their clocks."""

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.reading.channels import recording_name
from fedsift.data.reading.clocks import GAP, Clock
from fedsift.data.reading.streams import Stream
from fedsift.errors import UserError


def join(streams: list[Stream]) -> list[Stream]:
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


def _lead_order(stream: Stream) -> tuple[bool, float, list[str]]:
    """Sorts the fastest clock first, to one figure, and files of labels alone last."""
    step = float(f"{stream.clock.step:.1g}") if stream.clock else np.inf
    return not stream.signals, step, sorted(stream.signals)


def _merge(source: Stream, lead: Stream) -> None:
    """Add the signals, roles and problems of `source` to `lead`, at the lead's times."""
    assert source.clock and lead.clock
    backwards = source.clock.steps < 0
    if backwards.any():
        row = source.lines[backwards.argmax() + 1]
        raise UserError(
            f"{source.path}, row {row}: time steps back, so it cannot be joined with {lead.name}."
            " Sort it, or split it there."
        )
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

    if source.roles.label and lead.roles.label is None:
        labelled = covered if source.signals else started  # a list of labels marks only changes
        lead.roles.label = _at_rows(source.roles.label, before, labelled)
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
    # Only the lead need have the columns that settings such as 'label-column' name.
    lead.problems += [
        problem for problem in source.problems if "-column' names" not in problem.cause
    ]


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
