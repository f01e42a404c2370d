"""Numbers that cannot be measurements, such as -9999, and sites that use other units."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from fedsift import frame
from fedsift.data.samples import Column, Problem, Samples
from fedsift.records import Array

GAP = 10.0
"""A wild value lies this many times as far from the median as any sound one. A heavy tail, or the
bursts of a sensor that mostly rests, leave no such gap."""
CODES = 3
RARE = 0.02
"""Wild values are a few repeated codes, or rare. Anything else beyond a gap is a cluster."""


def bounds(readings: Array) -> tuple[Array, Array]:
    """For each channel of (n, channels), the limits of its sound values; infinite if all are."""
    low, high = np.full((2, readings.shape[1]), np.inf) * [[-1], [1]]
    for channel, values in enumerate(readings.T):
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
            wild = far[last + 1 :]
            if len(wild) <= RARE * len(values) or len(np.unique(wild)) <= CODES:
                low[channel], high[channel] = median - 2 * far[last], median + 2 * far[last]
                break
    return low, high


def tamed(column: Column) -> tuple[Column, list[str]]:
    """The column with its wild values taken as missing, and the channels that had some."""
    if not column.channels:
        return column, []
    low, high = bounds(column.readings(np.flatnonzero(column.present)))
    names = [column.channels[channel] for channel in np.flatnonzero(np.isfinite(high))]
    return column.within(low, high) if names else column, names


def without_wild(samples: Samples) -> Samples:
    return replace(samples, columns={name: tamed(c)[0] for name, c in samples.columns.items()})


def wild_cells(samples: Samples) -> Iterator[Problem]:
    """A note for each channel that has wild values, at the first of them."""
    for name, column in samples.columns.items():
        rows = np.flatnonzero(column.present) if column.channels else np.arange(0)
        low, high = bounds(column.readings(rows)) if len(rows) else (np.zeros(0),) * 2
        for channel in np.flatnonzero(np.isfinite(high)):
            cells = (
                (row, np.atleast_1d(column.values[row][..., channel])) for row in rows.tolist()
            )
            wild = [(row, v[(v < low[channel]) | (v > high[channel])]) for row, v in cells]
            (row, values), *others = [(row, values) for row, values in wild if len(values)]
            cause = (
                f"{values[0]:g} in '{column.channels[channel]}' of '{name}' is far from all other"
                f" values, and is taken as missing ({1 + len(others)} such samples)."
            )
            yield Problem(samples.where(row), cause, fatal=False)


def in_other_units(sites: Mapping[str, Samples]) -> list[Problem]:
    """What the coordinator will say of these sites' scales, for `check` to say beforehand."""
    problems, classes = [], {label for site in sites.values() for label in site.classes}
    for modality in sorted({name for site in sites.values() for name in site.columns}):
        columns = {n: s.columns[modality] for n, s in sites.items() if modality in s.columns}
        moments = {
            name: frame.moments(tamed(column)[0].readings(np.flatnonzero(column.present)))
            for name, column in columns.items()
            if column.channels and column.present.any()
        }
        moments = {n: m.but(partial=set(sites[n].classes) < classes) for n, m in moments.items()}
        common = frame.build(list(moments.values())) if moments else None
        for name, own in moments.items():
            if common and (cause := frame.oddness(own, common, modality, columns[name].channels)):
                problems.append(Problem(sites[name].source, f"{cause}.", fatal=False))
    return problems
