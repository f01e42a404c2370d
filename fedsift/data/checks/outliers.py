"""Numbers that cannot be measurements, such as -9999, and sites that use other units."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.data.samples import Labels, Problem, Samples
from fedsift.schema import agreement, frame

GAP = 10.0
"""A wild value lies this many times as far from the median as any sound one. A heavy tail, or the
bursts of a sensor that mostly rests, leave no such gap."""
RARE = 0.02
"""Values beyond a gap are wild if they are this rare, or look like codes. Others are a cluster."""
_SUBSAMPLE = 4_000
_CODE = re.compile(r"9{2,}\d?(\.9+\d?)?|3276[78]|65535|214748\d{4}|429496\d{4}")
"""Nines, and the largest integers of 16 and 32 bits."""


def bounds(readings: Array) -> tuple[Array, Array]:
    """For each channel of (n, channels), the limits of its sound values; infinite if all are."""
    low = np.full(readings.shape[1], -np.inf)
    high = np.full(readings.shape[1], np.inf)
    for channel, values in enumerate(readings.T):
        if len(values) > 2 * _SUBSAMPLE and _is_clearly_tame(values):
            continue
        values = values[np.isfinite(values)].astype("f8")
        if len(values) < 5:
            continue
        median = np.median(values)
        distances = np.abs(values - median)
        distances = distances[distances > 0]  # so that a column of mostly zeros has a spread
        spread = np.quantile(distances, 0.5, method="lower") if len(distances) else 0
        if not spread or distances.max() <= frame.LIMIT * spread:
            continue
        far = np.sort(distances[distances >= spread])
        before_gap = (far[1:] > GAP * far[:-1]) & (far[1:] > frame.LIMIT * spread)
        for reach in far[:-1][before_gap]:
            wild = values[np.abs(values - median) > reach]
            if len(wild) <= max(2, RARE * len(values)) or _are_codes(wild):
                low[channel] = median - 2 * reach
                high[channel] = median + 2 * reach
                break
    return low, high


def _is_clearly_tame(values: Array) -> bool:
    """Whether the extremes lie well inside the limit, going by the quartiles of a subsample."""
    values = np.ascontiguousarray(values)
    subsample = np.sort(values[np.linspace(0, len(values) - 1, _SUBSAMPLE).astype(int)])
    known = np.count_nonzero(~np.isnan(subsample))
    low, high = subsample[known // 4], subsample[3 * known // 4]
    reach = max(np.fmax.reduce(values) - low, high - np.fmin.reduce(values))
    return bool(reach < frame.LIMIT / 4 * (high - low) and known > _SUBSAMPLE / 10)


def _are_codes(values: Array) -> bool:
    return all(_CODE.fullmatch(f"{abs(value):.10g}"[:12]) for value in np.unique(values.round(2)))


def _column_bounds(column: Column, labels: Sequence[Labels]) -> tuple[Array, Array]:
    """A column's `bounds`. In a table, far values that are the mark of one class are sound."""
    low, high = bounds(column.readings(np.flatnonzero(column.present)))
    if column.kind != "table":
        return low, high
    for channel in np.flatnonzero(np.isfinite(high)):
        values = column.values[:, channel]
        rows = np.flatnonzero(_outside(values, low[channel], high[channel]))
        label, count = Counter(labels[row] for row in rows.tolist()).most_common(1)[0]
        marks_class = label and count >= max(2, 0.8 * len(rows), 0.6 * labels.count(label))
        if marks_class and not _are_codes(values[rows].astype("f8")):
            low[channel], high[channel] = -np.inf, np.inf
    return low, high


def _outside(values: Array, low: float, high: float) -> Array:
    return (values < low) | (values > high)


def tamed(column: Column, labels: Sequence[Labels]) -> tuple[Column, list[str]]:
    """The column with its wild values taken as missing, and the channels that had some."""
    if not column.channels:
        return column, []
    low, high = _column_bounds(column, labels)
    names = [column.channels[channel] for channel in np.flatnonzero(np.isfinite(high))]
    if names:
        column = column.within(low, high)
    return column, names


def without_wild(samples: Samples) -> Samples:
    """The samples with their wild values taken as missing."""
    columns = {name: tamed(column, samples.labels)[0] for name, column in samples.columns.items()}
    return replace(samples, columns=columns)


def wild_cells(samples: Samples) -> Iterator[Problem]:
    """A doubt for each channel that has wild values, at the first of them."""
    for name, column in samples.columns.items():
        if not (column.channels and column.present.any()):
            continue
        low, high = _column_bounds(column, samples.labels)
        for channel in np.flatnonzero(np.isfinite(high)).tolist():
            rows = _rows_outside(column, channel, low[channel], high[channel])
            values = np.atleast_1d(column.values[rows[0]][..., channel])
            example = values[_outside(values, low[channel], high[channel])][0]
            cause = (
                f"{example:g} in '{column.channels[channel]}' of '{name}' is far from all other"
                f" values, and is taken as missing ({len(rows)} such samples)."
            )
            yield Problem.doubting(samples.where(rows[0]), cause)


def _rows_outside(column: Column, channel: int, low: float, high: float) -> list[int]:
    """The samples that have a value outside the bounds in one channel."""
    if column.dense:
        values = column.values[..., channel].reshape(len(column.values), -1)
        return np.flatnonzero(_outside(values, low, high).any(axis=1)).tolist()
    rows = np.flatnonzero(column.present).tolist()
    return [row for row in rows if _outside(column.values[row][..., channel], low, high).any()]


def in_other_units(sites: Mapping[str, Samples]) -> list[Problem]:
    """What the coordinator will say of these sites' scales, for `check` to say beforehand."""
    modalities = sorted({name for site in sites.values() for name in site.columns})
    return [problem for modality in modalities for problem in _odd_scales(sites, modality)]


def _odd_scales(sites: Mapping[str, Samples], modality: str) -> Iterator[Problem]:
    """Compare each site's moments of one modality with those of the frame that all would make."""
    columns = {
        name: site.columns[modality]
        for name, site in sites.items()
        if modality in site.columns and site.columns[modality].channels
    }
    if len(columns) < 2:
        return
    shape = agreement.united([{modality: column.shape()} for column in columns.values()])[modality]
    classes = {label for site in sites.values() for label in site.classes}
    moments, channels = {}, {}
    for name, whole in columns.items():
        column = _tamed_subsample(whole, sites[name].labels).aligned(shape)
        if column.present.any():
            readings = column.readings(np.flatnonzero(column.present))
            lacks_classes = set(sites[name].classes) < classes
            moments[name] = frame.moments(readings).but(partial=lacks_classes)
            channels[name] = column.channels
    if not moments:
        return
    common = frame.build(list(moments.values()))
    for name in moments:
        if cause := frame.oddness(moments[name], common, modality, channels[name]):
            yield Problem.doubting(sites[name].source, f"{cause}.")


def _tamed_subsample(column: Column, labels: Sequence[Labels]) -> Column:
    """Enough of a column's samples for their moments, without wild values."""
    rows = chunks.some(np.flatnonzero(column.present), 40 * max(column.shape().length, 1))
    subsample = replace(column, values=column.values[rows])
    return tamed(subsample, [labels[row] for row in rows])[0]
