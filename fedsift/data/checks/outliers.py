"""Numbers that cannot be measurements, such as -9999, and sites that use other units."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Column, Labels, Problem, Samples
from fedsift.schema import agreement, frame

GAP = 10.0
"""A wild value lies this many times as far from the median as any sound one. A heavy tail, or the
bursts of a sensor that mostly rests, leave no such gap."""
RARE = 0.02
_GLANCE = 4_000
_CODE = re.compile(r"9{2,}\d?(\.9+\d?)?|3276[78]|65535|214748\d{4}|429496\d{4}")
"""Values beyond a gap are wild if they are rare, or look like codes. Others are a cluster."""


def bounds(readings: Array) -> tuple[Array, Array]:
    """For each channel of (n, channels), the limits of its sound values; infinite if all are."""
    low, high = np.full((2, readings.shape[1]), np.inf) * [[-1], [1]]
    for channel, values in enumerate(readings.T):
        if len(values) > 2 * _GLANCE and _is_tame(values):
            continue
        values = values[np.isfinite(values)].astype("f8")
        if len(values) < 5:
            continue
        median = np.median(values)
        distances = np.abs(values - median)
        distances = distances[distances > 0]  # so that a column of mostly zeros has a spread
        usual = np.quantile(distances, 0.5, method="lower") if len(distances) else 0
        if not usual or distances.max() <= frame.LIMIT * usual:
            continue
        far = np.sort(distances[distances >= usual])
        for last in np.flatnonzero((far[1:] > GAP * far[:-1]) & (far[1:] > frame.LIMIT * usual)):
            wild = values[np.abs(values - median) > far[last]]
            if len(wild) <= max(2, RARE * len(values)) or _are_codes(wild):
                low[channel], high[channel] = median - 2 * far[last], median + 2 * far[last]
                break
    return low, high


def _is_tame(values: Array) -> bool:
    """Whether the extremes lie well inside the limit, going by some of the values."""
    values = np.ascontiguousarray(values)
    some = np.sort(values[np.linspace(0, len(values) - 1, _GLANCE).astype(int)])
    known = np.count_nonzero(~np.isnan(some))
    low, high = some[known // 4], some[3 * known // 4]
    reach = max(np.fmax.reduce(values) - low, high - np.fmin.reduce(values))
    return bool(reach < frame.LIMIT / 4 * (high - low) and known > _GLANCE / 10)


def _are_codes(values: Array) -> bool:
    return all(_CODE.fullmatch(f"{abs(value):.10g}"[:12]) for value in np.unique(values.round(2)))


def _column_bounds(column: Column, labels: Sequence[Labels]) -> tuple[Array, Array]:
    """In a table, far values that most of one class has, and hardly any other, mark that class."""
    low, high = bounds(column.readings(np.flatnonzero(column.present)))
    for channel in np.flatnonzero(np.isfinite(high)) if column.kind == "table" else ():
        values = column.values[:, channel]
        rows = np.flatnonzero((values < low[channel]) | (values > high[channel]))
        ((label, count),) = Counter(labels[row] for row in rows.tolist()).most_common(1)
        marks = label and count >= max(2, 0.8 * len(rows), 0.6 * labels.count(label))
        if marks and not _are_codes(values[rows].astype("f8")):
            low[channel], high[channel] = -np.inf, np.inf
    return low, high


def tamed(column: Column, labels: Sequence[Labels]) -> tuple[Column, list[str]]:
    """The column with its wild values taken as missing, and the channels that had some."""
    if not column.channels:
        return column, []
    low, high = _column_bounds(column, labels)
    names = [column.channels[channel] for channel in np.flatnonzero(np.isfinite(high))]
    return column.within(low, high) if names else column, names


def without_wild(samples: Samples) -> Samples:
    return replace(
        samples, columns={name: tamed(c, samples.labels)[0] for name, c in samples.columns.items()}
    )


def wild_cells(samples: Samples) -> Iterator[Problem]:
    """A note for each channel that has wild values, at the first of them."""
    for name, column in samples.columns.items():
        rows = np.flatnonzero(column.present) if column.channels else np.arange(0)
        low, high = _column_bounds(column, samples.labels) if len(rows) else (np.zeros(0),) * 2
        for channel in np.flatnonzero(np.isfinite(high)):
            if column.dense:
                own = column.values[..., channel].reshape(len(column.values), -1)
                rows = np.flatnonzero(((own < low[channel]) | (own > high[channel])).any(axis=1))
            cells = (
                (row, np.atleast_1d(column.values[row][..., channel])) for row in rows.tolist()
            )
            wild = [(row, v[(v < low[channel]) | (v > high[channel])]) for row, v in cells]
            (row, values), *others = [(row, values) for row, values in wild if len(values)]
            cause = (
                f"{values[0]:g} in '{column.channels[channel]}' of '{name}' is far from all other"
                f" values, and is taken as missing ({1 + len(others)} such samples)."
            )
            yield Problem.doubting(samples.where(row), cause)


def in_other_units(sites: Mapping[str, Samples]) -> list[Problem]:
    """What the coordinator will say of these sites' scales, for `check` to say beforehand."""
    problems, classes = [], {label for site in sites.values() for label in site.classes}
    for modality in sorted({name for site in sites.values() for name in site.columns}):
        holders = {
            n: s for n, s in sites.items() if modality in s.columns and s.columns[modality].channels
        }
        if len(holders) < 2:
            continue
        shape = agreement.united([{"": s.columns[modality].shape()} for s in holders.values()])[""]
        columns = {
            name: _some(site.columns[modality], site.labels).aligned(shape)
            for name, site in holders.items()
        }
        moments = {
            name: frame.moments(column.readings(np.flatnonzero(column.present)))
            for name, column in columns.items()
            if column.present.any()
        }
        moments = {n: m.but(partial=set(sites[n].classes) < classes) for n, m in moments.items()}
        common = frame.build(list(moments.values())) if moments else None
        for name, own in moments.items():
            if common and (cause := frame.oddness(own, common, modality, columns[name].channels)):
                problems.append(Problem.doubting(sites[name].source, f"{cause}."))
    return problems


def _some(column: Column, labels: Sequence[Labels]) -> Column:
    """Enough of its samples for their moments, without wild values."""
    rows = chunks.some(np.flatnonzero(column.present), 40 * max(column.shape().length, 1))
    return tamed(replace(column, values=column.values[rows]), [labels[row] for row in rows])[0]
