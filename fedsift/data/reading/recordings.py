"""Continuous recordings, cut into windows that span no change of label and no pause."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsift import limits
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.roles import held_out
from fedsift.data.reading.signals import resampled, rows_per_step, usual_rate
from fedsift.data.reading.streams import Stream, in_one_unit, join, read_stream
from fedsift.data.samples import Column, Numbered, Problem, Samples, fill_gaps
from fedsift.errors import UserError
from fedsift.values import Reading, Shape

_ENOUGH = 200
"""Rows from which a stretch's own rate can be told. A shorter one has its file's."""


class _Stretch(NamedTuple):
    start: int
    end: int
    rate: float


class _Cuts(NamedTuple):
    """A stream's windows, in its own rows."""

    starts: Array
    lengths: Array


def read_recordings(
    source: Path, files: list[Path], reading: Reading, known: Mapping[str, Shape] | None
) -> Samples:
    """For a model, a file that cannot be read is a problem that spoils no other."""
    base, streams, broken = source.parent if source.is_file() else source, [], []
    for file in files:
        try:
            stream = read_stream(Sheet(file, reading), file.relative_to(base))
            faults = [problem for problem in stream.problems if problem.fatal and known]
        except (UserError, OSError) as error:
            if not known or len(files) == 1:
                raise
            faults = [Problem("", str(error))]
        broken += [replace(problem, rows=()) for problem in faults]
        streams += [] if faults else [stream]
    if not streams:
        return Samples(str(source), [], [], {}, problems=broken)
    samples = cut_into_windows(source, streams, reading, known)
    if not len(samples) and not any(problem.fatal for problem in samples.problems):
        raise UserError(
            f"{source}: no stretch with one label is {reading.window} rows long. Set a smaller"
            " 'window'; or, if each row is a sample, name the file samples.csv."
        )
    return replace(samples, problems=samples.problems + broken)


def next_window(
    stream: Stream, reading: Reading, known: Mapping[str, Shape]
) -> tuple[int, int, float]:
    """The first row, the length and the rate of the window that the stream is too short for."""
    start, end, own = _stretches(stream)[-1]
    rows = rows_per_step(own, _wanted_rate(stream.channels, known) or reading.rate)
    length, stride = max(2, round(reading.window * rows)), max(reading.stride * rows, 1)
    return (
        start + round(len(np.arange(0, end - start - length + 0.5, stride)) * stride),
        length,
        own,
    )


def _wanted_rate(modalities: Collection[str], known: Mapping[str, Shape] | None) -> float:
    return max((shape.rate for m, shape in (known or {}).items() if m in modalities), default=0)


def cut_into_windows(
    source: Path, streams: list[Stream], reading: Reading, known: Mapping[str, Shape] | None
) -> Samples:
    units = in_one_unit(streams, {name: shape.unit for name, shape in (known or {}).items()})
    streams = streams if reading.legacy else join(streams)
    channels = _channels(streams)
    stretches = [_stretches(stream) for stream in streams]
    every = [stretch for each in stretches for stretch in each]
    usual = usual_rate([s.rate for s in every], [s.end - s.start for s in every])
    wanted = _wanted_rate(channels, known)
    rate = wanted or reading.rate or usual
    cuts = [_cut(*pair, rate, reading) for pair in zip(streams, stretches, strict=True)]
    problems = [problem for stream in streams for problem in stream.problems]
    if rate and not usual:
        problems.append(
            Problem(
                str(source),
                f"no clock tells its rate; it is taken to be {rate:g} Hz.",
                False,
                bool(wanted),
            )
        )

    counts = [len(each.starts) for each in cuts]
    if 4 * sum(counts) * reading.window * sum(map(len, channels.values())) > limits.ARRAY_BYTES:
        raise UserError(f"{source}: its windows are over the limit of 4 GiB. Raise 'stride'.")
    used = [(s, c.starts) for s, c in zip(streams, cuts, strict=True) if len(c.starts)]
    sides = [s.roles.side.take(rows) for s, rows in used if s.roles.side]
    if 0 < len(sides) < len(used):
        problems.append(
            Problem(str(source), "only some recordings have a split. Give all or none.")
        )
    groups = [
        g
        for s, rows in used
        for g in (s.roles.group.take(rows).tolist() if s.roles.group else [""] * len(rows))
    ]
    which = np.repeat(np.arange(len(streams)), counts)
    starts, lengths = (np.concatenate(each) for each in zip(*cuts, strict=True))
    begun = starts + np.cumsum([0, *(len(stream.lines) for stream in streams)])[which]
    columns = {
        name: Column(
            "signal",
            _windows(streams, cuts, name, len(names), reading.window),
            names,
            rate,
            units.get(name, ""),
        )
        for name, names in sorted(channels.items())
    }
    return Samples(
        source=str(source),
        ids=Numbered([f"{stream.name.as_posix()}:" for stream in streams], starts, which),
        places=Numbered(
            [f"{stream.path}, row " for stream in streams],
            np.concatenate([s.lines[c.starts] for s, c in zip(streams, cuts, strict=True)]),
            which,
        ),
        labels=[labels for stream, rows in used for labels in stream.roles.labels(rows)],
        columns={name: column for name, column in columns.items() if column.present.any()},
        test=held_out(Words.joined(sides), reading) if len(sides) == len(used) else None,
        groups=groups if any(groups) else None,
        spans=np.c_[begun, begun + lengths],
        multi_label=reading.multi_label and any(stream.roles.label for stream in streams),
        problems=[*problems, *_doubts(streams)] if not reading.legacy else problems,
    )


def _channels(streams: list[Stream]) -> dict[str, list[str]]:
    channels: dict[str, list[str]] = {}
    for stream in streams:
        if not stream.signals:
            raise UserError(
                f"{stream.path} has no channels. Add columns such as acc_x, acc_y; or, if each row"
                " is a sample, name the file samples.csv; or name it in 'ignore'."
            )
        for modality, names in stream.channels.items():
            if channels.setdefault(modality, names) != names:
                raise UserError(
                    f"{stream.path} has the columns {names}; others have {channels[modality]}."
                    " Give all files the same ones, or name the odd ones in 'ignore'."
                )
    return channels


def _stretches(stream: Stream) -> list[_Stretch]:
    clock, roles, count = stream.clock, stream.roles, len(stream.lines)
    changes = [
        np.flatnonzero(np.diff(m.codes)) + 1 for m in (roles.label, roles.group, roles.side) if m
    ]
    edges = np.unique(
        np.concatenate([[0, count], *changes, clock.pauses if clock else [0]])
    ).tolist()
    if clock is None:
        return [_Stretch(start, end, 0.0) for start, end in pairwise(edges)]
    runs = list(pairwise([0, *clock.pauses.tolist(), count]))
    usual = usual_rate([clock.rate(*run) for run in runs], [end - start for start, end in runs])
    usual = usual or stream.rate
    return [
        _Stretch(start, end, (clock.rate(start, end) if end - start >= _ENOUGH else 0) or usual)
        for start, end in pairwise(edges)
    ]


def _cut(stream: Stream, stretches: list[_Stretch], rate: float, reading: Reading) -> _Cuts:
    """At another rate, a window and a stride are as many seconds, and so another number of rows."""
    starts, lengths, short, other = [np.zeros(0, int)], [np.zeros(0, int)], 0, 0.0
    for start, end, own in stretches:
        try:
            rows = rows_per_step(own, rate)
        except UserError as error:
            raise UserError(f"{stream.path}, row {stream.lines[start]}: {error}") from None
        length = max(2, round(reading.window * rows))
        if end - start < length:
            short += end - start
            continue
        steps = np.arange(0, end - start - length + 0.5, max(reading.stride * rows, 1))
        starts.append(start + steps.round().astype(int))
        lengths.append(np.full(len(steps), length))
        other = own if rows != 1 else other
    if short and not stream.open_ended:
        stream.note(f"{short} rows lie in stretches shorter than a window and are left out.")
    if other:
        stream.note(f"it is resampled from {other:.3g} Hz to {rate:g} Hz.")
    return _Cuts(np.concatenate(starts), np.concatenate(lengths))


def _windows(
    streams: list[Stream], cuts: list[_Cuts], modality: str, channels: int, window: int
) -> Array:
    values = np.full((sum(len(each.starts) for each in cuts), window, channels), np.nan, "f4")
    first = 0
    for stream, (starts, lengths) in zip(streams, cuts, strict=True):
        for length in np.unique(lengths).tolist() if modality in stream.signals else ():
            views = sliding_window_view(stream.signals[modality], (length, channels))[:, 0]
            chosen = np.flatnonzero(lengths == length)
            for batch in chunks.batches(len(chosen), length * channels):
                cut = views[starts[chosen[batch]]]
                for row in np.flatnonzero(np.isnan(cut).any(axis=(1, 2))):
                    absent = (
                        modality in stream.joined and np.isnan(cut[row]).all(axis=1).mean() > 0.1
                    )
                    cut[row] = np.nan if absent else fill_gaps(cut[row])
                values[first + chosen[batch]] = resampled(cut, window)
        first += len(starts)
    return values


def _doubts(streams: list[Stream]) -> Iterator[Problem]:
    """Files that may be no recordings, or different sensors under one name."""
    for stream in streams:
        if (
            stream.clock is None
            and len(stream.signals) > 1
            and all(len(c) == 1 for c in stream.channels.values())
        ):
            rows = np.nan_to_num(np.hstack([signal[:5000] for signal in stream.signals.values()]))
            if (np.diff(rows, axis=0).var(axis=0) >= rows.var(axis=0)).all():
                cause = "it is read as a recording, but has no clock and its rows look unrelated."
                yield Problem.doubting(
                    str(stream.path), f"{cause} If each is a sample, name the file samples.csv."
                )
    dated = [
        (s.clock.seconds, s) for s in streams if s.clock and s.clock.dated and not s.roles.group
    ]
    for (times, one), (later, other) in pairwise(sorted(dated, key=lambda pair: pair[0][0])):
        if (
            later[0] < times[len(times) // 2]
            and set(one.signals) & set(other.signals)
            and one.name.parent == other.name.parent
        ):
            yield Problem.doubting(
                str(other.path),
                f"it has the same channels as {one.name} for the same time. If they are different"
                " sensors, give their columns different names; if different people, a group.",
            )
