"""Streams cut into windows that span no change of label and no pause, or taken whole."""

from collections.abc import Collection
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
from fedsift.data.numbering import Numbered
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.roles import absent_roles
from fedsift.data.reading.outcomes import mean_labels
from fedsift.data.reading.roles import held_out
from fedsift.data.reading.signals import resampled, rows_per_step, usual_rate
from fedsift.data.reading.streams import Stream, in_one_unit
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading, ReadingPlan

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


def next_window(stream: Stream, reading: Reading, expected: Expected) -> tuple[int, int, float]:
    """The first row, the length and the rate of the window that the stream is too short for."""
    stretch = _stretches(stream, reading)[-1]
    rate = _model_rate(stream.channels, expected) or reading.rate
    length, stride = _window_in_rows(rows_per_step(stretch.rate, rate), reading)
    whole_windows = len(_offsets(stretch, length, stride))
    return stretch.start + round(whole_windows * stride), length, stretch.rate


def _model_rate(modalities: Collection[str], expected: Expected | None) -> float:
    """The highest rate at which a model takes any of these modalities. Zero if there is none."""
    shapes = expected.shapes if expected else {}
    return max((shapes[name].rate for name in modalities if name in shapes), default=0)


def cut_into_windows(source: Path, stream: Stream, reading: Reading, expected: Expected) -> Samples:
    units = in_one_unit([stream], expected)
    return cut_up(source, [stream], reading, expected, units, ReadingPlan(sample="window"))


def cut_up(
    source: Path,
    streams: list[Stream],
    reading: Reading,
    expected: Expected | None,
    units: dict[str, str],
    plan: ReadingPlan,
) -> Samples:
    """Bring streams to one rate, and make a sample of each window, or of each whole stream."""
    are_whole = plan.sample == "file"
    channels = _channels(streams)
    stretches = [_stretches(stream, reading) for stream in streams]
    recorded_rate = _usual_rate(list(chain(*stretches)))
    model_rate = _model_rate(channels, expected)
    rate = model_rate or reading.rate or recorded_rate
    cut = _whole if are_whole else _cut
    cuts = [cut(*pair, rate, reading) for pair in zip(streams, stretches, strict=True)]
    problems = [problem for stream in streams for problem in stream.problems]
    plan = ReadingPlan.joined([plan, *(stream.plan for stream in streams)])
    problems += absent_roles(str(source), plan.decisions, reading) if not expected else []
    if rate and not recorded_rate:
        cause = f"no clock tells its rate; it is taken to be {rate:g} Hz."
        problems.append(Problem(str(source), cause, fatal=False, doubt=bool(model_rate)))

    counts = [len(cut.starts) for cut in cuts]
    if 4 * sum(counts) * reading.window * sum(map(len, channels.values())) > limits.ARRAY_BYTES:
        raise UserError(f"{source}: its windows are over the limit of 4 GiB. Raise 'stride'.")
    columns = {}
    for name, names in sorted(channels.items()):
        if are_whole:
            takes = [_take(*pair, name, rate) for pair in zip(streams, stretches, strict=True)]
            values = Column.of_items("signal", takes).values
        else:
            values = _windows(streams, cuts, name, len(names), reading.window)
        column = Column("signal", values, names, rate, units.get(name, ""))
        if column.present.any():
            columns[name] = column

    # A window has the label, the group and the side of its first row.
    labels, groups, sides, lines = [], [], [], []
    for stream, (rows, row_counts) in zip(streams, cuts, strict=True):
        roles = stream.roles
        if reading.task == "regression" and roles.label:
            labels += mean_labels(roles.label, rows, row_counts)
        else:
            labels += roles.labels(rows)
        groups += roles.group.take(rows).tolist() if roles.group else [""] * len(rows)
        lines.append(stream.lines[rows])
        if roles.side and len(rows):
            sides.append(roles.side.take(rows))
    all_have_sides = len(sides) == np.count_nonzero(counts)
    if sides and not all_have_sides:
        cause = "only some recordings have a split. Give all or none."
        problems.append(Problem(str(source), cause))

    stream_of = np.repeat(np.arange(len(streams)), counts)
    starts = np.concatenate([cut.starts for cut in cuts])
    lengths = np.concatenate([cut.lengths for cut in cuts])
    offsets = np.cumsum([0, *(len(stream.lines) for stream in streams)])
    site_starts = starts + offsets[stream_of]  # as if the streams were laid end to end
    files = [f"{stream.path}, row " for stream in streams]
    paths = [stream.name.as_posix() for stream in streams]
    return Samples(
        source=str(source),
        ids=paths if are_whole else Numbered([f"{path}:" for path in paths], starts, stream_of),
        places=Numbered(files, np.concatenate(lines), stream_of),
        labels=labels,
        columns=columns,
        test=held_out(Words.joined(sides), reading) if all_have_sides else None,
        groups=groups if any(groups) else None,
        spans=None if are_whole else np.c_[site_starts, site_starts + lengths],
        times=_times(streams, cuts) if expected and not are_whole else None,
        multi_label=any(stream.roles.multi_label for stream in streams),
        problems=problems,
        plan=plan,
    )


def _times(streams: list[Stream], cuts: list[_Cuts]) -> Array:
    """(windows, 2). They are objects, since some recordings may have dates and others numbers."""
    times = []
    for stream, (starts, lengths) in zip(streams, cuts, strict=True):
        rows = np.c_[starts, starts + lengths - 1]
        times.append((stream.clock.readings(rows) if stream.clock else rows).astype(object))
    return np.concatenate(times)


def _channels(streams: list[Stream]) -> dict[str, list[str]]:
    """Each modality's channels, which must be the same in every stream that has it."""
    channels: dict[str, list[str]] = {}
    for stream in streams:
        if not stream.signals:
            raise UserError(
                f"{stream.path} has no channels. Add columns such as acc_x, acc_y; or, if each row"
                " is a sample, set sample=row; or name it in 'ignore'."
            )
        for modality, names in stream.channels.items():
            if channels.setdefault(modality, names) != names:
                raise UserError(
                    f"{stream.path} has the columns {names}; others have {channels[modality]}."
                    " Give all files the same ones, or name the odd ones in 'ignore'."
                )
    return channels


def _stretches(stream: Stream, reading: Reading) -> list[_Stretch]:
    clock = stream.clock
    count = len(stream.lines)
    breaks = [np.array([0, count])]
    label = None if reading.task == "regression" else stream.roles.label
    for words in (label, stream.roles.group, stream.roles.side):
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


def _whole(stream: Stream, stretches: list[_Stretch], rate: float, reading: Reading) -> _Cuts:
    if stream.roles.label and len(stream.roles.label.filled) > 1 and reading.task != "regression":
        raise UserError(f"{stream.path} has several labels, so it is no one sample. See 'sample'.")
    return _Cuts(np.zeros(1, int), np.array([len(stream.lines)]))


def _take(stream: Stream, stretches: list[_Stretch], modality: str, rate: float) -> Array | None:
    """A modality's whole signal, at `rate`."""
    if modality not in stream.signals:
        return None
    try:
        length = round(len(stream.lines) / rows_per_step(_usual_rate(stretches), rate))
    except UserError as error:
        raise UserError(f"{stream.path}: {error}") from None
    return resampled(fill_gaps(stream.signals[modality]), max(length, 1))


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
