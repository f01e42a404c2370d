"""Continuous recordings, cut into windows that span no change of label and no pause."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsift import limits
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.columns import Column, fill_gaps
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import Numbered
from fedsift.data.reading.joining import join
from fedsift.data.reading.roles import held_out
from fedsift.data.reading.signals import resampled, rows_per_step, usual_rate
from fedsift.data.reading.streams import Stream, in_one_unit, read_stream
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading, Shape

_ROWS_FOR_A_RATE = 200
"""Rows from which a stretch's own rate can be told. A shorter one has its file's."""


class _Stretch(NamedTuple):
    """Rows with no pause, and no change of label, group or split."""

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
    """Read files as windows. For a model, a file that cannot be read spoils no other."""
    base = source.parent if source.is_file() else source
    streams, broken = [], []
    for file in files:
        try:
            stream = read_stream(Sheet(file, reading), file.relative_to(base))
            faults = [problem for problem in stream.problems if problem.fatal and known]
        except (UserError, OSError) as error:
            if not known or len(files) == 1:
                raise
            faults = [Problem("", str(error))]
        broken += [replace(problem, rows=()) for problem in faults]
        if not faults:
            streams.append(stream)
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
    stretch = _stretches(stream)[-1]
    rate = _model_rate(stream.channels, known) or reading.rate
    length, stride = _window_in_rows(rows_per_step(stretch.rate, rate), reading)
    whole_windows = len(_offsets(stretch, length, stride))
    return stretch.start + round(whole_windows * stride), length, stretch.rate


def _model_rate(modalities: Collection[str], known: Mapping[str, Shape] | None) -> float:
    """The highest rate at which a model takes any of these modalities. Zero if there is none."""
    shapes = known or {}
    return max((shapes[name].rate for name in modalities if name in shapes), default=0)


def cut_into_windows(
    source: Path, streams: list[Stream], reading: Reading, known: Mapping[str, Shape] | None
) -> Samples:
    """Bring streams to one unit and one rate, join them, and make a sample of each window."""
    units = in_one_unit(streams, {name: shape.unit for name, shape in (known or {}).items()})
    if not reading.legacy:
        streams = join(streams)
    channels = _channels(streams)
    stretches = [_stretches(stream) for stream in streams]
    recorded_rate = _usual_rate(list(chain(*stretches)))
    model_rate = _model_rate(channels, known)
    rate = model_rate or reading.rate or recorded_rate
    cuts = [_cut(*pair, rate, reading) for pair in zip(streams, stretches, strict=True)]
    problems = [problem for stream in streams for problem in stream.problems]
    if rate and not recorded_rate:
        cause = f"no clock tells its rate; it is taken to be {rate:g} Hz."
        problems.append(Problem(str(source), cause, fatal=False, doubt=bool(model_rate)))

    counts = [len(cut.starts) for cut in cuts]
    if 4 * sum(counts) * reading.window * sum(map(len, channels.values())) > limits.ARRAY_BYTES:
        raise UserError(f"{source}: its windows are over the limit of 4 GiB. Raise 'stride'.")
    columns = {}
    for name, names in sorted(channels.items()):
        values = _windows(streams, cuts, name, len(names), reading.window)
        column = Column("signal", values, names, rate, units.get(name, ""))
        if column.present.any():
            columns[name] = column

    # A window has the label, the group and the side of its first row.
    labels, groups, sides, lines = [], [], [], []
    for stream, (rows, _) in zip(streams, cuts, strict=True):
        roles = stream.roles
        labels += roles.labels(rows)
        groups += roles.group.take(rows).tolist() if roles.group else [""] * len(rows)
        lines.append(stream.lines[rows])
        if roles.side and len(rows):
            sides.append(roles.side.take(rows))
    all_have_sides = len(sides) == np.count_nonzero(counts)
    if sides and not all_have_sides:
        cause = "only some recordings have a split. Give all or none."
        problems.append(Problem(str(source), cause))
    if not reading.legacy:
        problems += _unrelated_rows(streams)
        problems += _simultaneous_files(streams)

    stream_of = np.repeat(np.arange(len(streams)), counts)
    starts = np.concatenate([cut.starts for cut in cuts])
    lengths = np.concatenate([cut.lengths for cut in cuts])
    offsets = np.cumsum([0, *(len(stream.lines) for stream in streams)])
    site_starts = starts + offsets[stream_of]  # as if the streams were laid end to end
    files = [f"{stream.path}, row " for stream in streams]
    return Samples(
        source=str(source),
        ids=Numbered([f"{stream.name.as_posix()}:" for stream in streams], starts, stream_of),
        places=Numbered(files, np.concatenate(lines), stream_of),
        labels=labels,
        columns=columns,
        test=held_out(Words.joined(sides), reading) if all_have_sides else None,
        groups=groups if any(groups) else None,
        spans=np.c_[site_starts, site_starts + lengths],
        multi_label=reading.multi_label and any(stream.roles.label for stream in streams),
        problems=problems,
    )


def _channels(streams: list[Stream]) -> dict[str, list[str]]:
    """Each modality's channels, which must be the same in every stream that has it."""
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
    clock = stream.clock
    count = len(stream.lines)
    breaks = [np.array([0, count])]
    for words in (stream.roles.label, stream.roles.group, stream.roles.side):
        if words:
            breaks.append(np.flatnonzero(np.diff(words.codes)) + 1)
    if clock:
        breaks.append(clock.pauses)
    edges = np.unique(np.concatenate(breaks)).tolist()
    if clock is None:
        return [_Stretch(start, end, 0.0) for start, end in pairwise(edges)]
    unpaused = pairwise([0, *clock.pauses.tolist(), count])
    runs = [_Stretch(start, end, clock.rate(start, end)) for start, end in unpaused]
    file_rate = _usual_rate(runs) or stream.rate
    stretches = []
    for start, end in pairwise(edges):
        rate = clock.rate(start, end) if end - start >= _ROWS_FOR_A_RATE else 0
        stretches.append(_Stretch(start, end, rate or file_rate))
    return stretches


def _usual_rate(stretches: list[_Stretch]) -> float:
    rates = [stretch.rate for stretch in stretches]
    return usual_rate(rates, [stretch.end - stretch.start for stretch in stretches])


def _window_in_rows(ratio: float, reading: Reading) -> tuple[int, float]:
    """A window's length and stride in a stream's rows, at `ratio` rows for each step."""
    return max(2, round(reading.window * ratio)), max(reading.stride * ratio, 1)


def _offsets(stretch: _Stretch, length: int, stride: float) -> Array:
    """Where each whole window starts, counted from the start of the stretch."""
    return np.arange(0, stretch.end - stretch.start - length + 0.5, stride).round().astype(int)


def _cut(stream: Stream, stretches: list[_Stretch], rate: float, reading: Reading) -> _Cuts:
    """Place a stream's windows, and note what is left out or must be resampled to `rate`."""
    starts = [np.zeros(0, int)]
    lengths = [np.zeros(0, int)]
    rows_left_out = 0
    resampled_from = 0.0
    for stretch in stretches:
        try:
            ratio = rows_per_step(stretch.rate, rate)
        except UserError as error:
            raise UserError(f"{stream.path}, row {stream.lines[stretch.start]}: {error}") from None
        length, stride = _window_in_rows(ratio, reading)
        if stretch.end - stretch.start < length:
            rows_left_out += stretch.end - stretch.start
            continue
        offsets = _offsets(stretch, length, stride)
        starts.append(stretch.start + offsets)
        lengths.append(np.full(len(offsets), length))
        if ratio != 1:
            resampled_from = stretch.rate
    if rows_left_out and not stream.open_ended:
        cause = f"{rows_left_out} rows lie in stretches shorter than a window and are left out."
        stream.note(cause)
    if resampled_from:
        stream.note(f"it is resampled from {resampled_from:.3g} Hz to {rate:g} Hz.")
    return _Cuts(np.concatenate(starts), np.concatenate(lengths))


def _windows(
    streams: list[Stream], cuts: list[_Cuts], modality: str, channels: int, window: int
) -> Array:
    """Gather one modality's windows as (n, window, channels), with NaN where it is absent."""
    counts = [len(cut.starts) for cut in cuts]
    values = np.full((sum(counts), window, channels), np.nan, "f4")
    parts = np.split(values, np.cumsum(counts)[:-1])
    for stream, (starts, lengths), part in zip(streams, cuts, parts, strict=True):
        if modality not in stream.signals:
            continue
        for length in np.unique(lengths).tolist():
            views = sliding_window_view(stream.signals[modality], (length, channels))[:, 0]
            chosen = np.flatnonzero(lengths == length)
            for batch in chunks.batches(len(chosen), length * channels):
                windows = views[starts[chosen[batch]]]
                _fill_window_gaps(windows, joined=modality in stream.joined)
                part[chosen[batch]] = resampled(windows, window)
    return values


def _fill_window_gaps(windows: Array, joined: bool) -> None:
    """Fill gaps in place. A joined sensor that was off for over a tenth of a window is absent."""
    for row in np.flatnonzero(np.isnan(windows).any(axis=(1, 2))):
        absent = joined and np.isnan(windows[row]).all(axis=1).mean() > 0.1
        windows[row] = np.nan if absent else fill_gaps(windows[row])


def _unrelated_rows(streams: list[Stream]) -> Iterator[Problem]:
    """Doubt files that look like tables: no clock, no sensor with several axes, no continuity."""
    for stream in streams:
        single_channels = all(len(names) == 1 for names in stream.channels.values())
        if stream.clock is None and len(stream.signals) > 1 and single_channels:
            rows = np.nan_to_num(np.hstack([signal[:5000] for signal in stream.signals.values()]))
            if (np.diff(rows, axis=0).var(axis=0) >= rows.var(axis=0)).all():
                yield Problem.doubting(
                    str(stream.path),
                    "it is read as a recording, but has no clock and its rows look unrelated."
                    " If each is a sample, name the file samples.csv.",
                )


def _simultaneous_files(streams: list[Stream]) -> Iterator[Problem]:
    """Doubt files in one folder that have the same channels for the same time."""
    dated = [
        (stream.clock.seconds, stream)
        for stream in streams
        if stream.clock and stream.clock.dated and not stream.roles.group
    ]
    dated.sort(key=lambda pair: pair[0][0])
    for (earlier_times, earlier), (later_times, later) in pairwise(dated):
        overlap = later_times[0] < earlier_times[len(earlier_times) // 2]
        same_folder = earlier.name.parent == later.name.parent
        if overlap and same_folder and earlier.signals.keys() & later.signals.keys():
            yield Problem.doubting(
                str(later.path),
                f"it has the same channels as {earlier.name} for the same time. If they are"
                " different sensors, give their columns different names; if different people, a"
                " group.",
            )
