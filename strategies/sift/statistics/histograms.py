"""Finding a scale under noise, with no range given: histograms over every order of magnitude."""

from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.schema import frame, tables
from fedsift.values import Moments, Shape
from strategies.sift import config

MAGNITUDES = 2.0 ** (np.arange(-63, 64) / 2)
VALUES = np.r_[0, MAGNITUDES, -MAGNITUDES]
"""The middle of each bin. A table with named columns has a bin for each hashed category too."""
DISTANCES = 2.0 ** (np.arange(-16, 24) / 2)
_HALF_BIN = 2**0.25


class _Channel(NamedTuple):
    """What a histogram says of a channel. Zeros if the noise hides it."""

    samples: float = 0.0
    mean: float = 0.0
    variance: float = 0.0


def bins_of(shape: Shape) -> int:
    return len(VALUES) + len(tables.BUCKETS) if shape.flexible else len(VALUES)


def of_values(column: Column, layout: Shape, weights: Array) -> Array:
    """(channels, bins). A sample's votes in one channel add up to at most its weight."""
    if column.kind == "signal":
        return _of_windows(column, weights)
    votes = np.zeros((len(layout.channels), bins_of(layout)))
    columns = tables.by_column(column.channels if layout.flexible else layout.channels)
    for channel, name in enumerate(layout.channels):
        unspent = weights.copy()
        for position in sorted(columns.get(name, ()), reverse=True):  # categories, then a number
            values = column.values[:, position]
            if layout.flexible and (bucket := tables.category_of(column.channels[position])):
                votes[channel, len(VALUES) + tables.BUCKETS.index(bucket)] += unspent[
                    values == 1
                ].sum()
                unspent[values == 1] = 0
            else:
                votes[channel, : len(VALUES)] += _votes(values.astype("f8"), unspent)
    return votes


def _of_windows(column: Column, weights: Array) -> Array:
    """A window gives half a vote each to its mean ± its deviation, which keeps both moments."""
    rows = np.flatnonzero(column.present)
    ends = np.zeros((2, len(rows), len(column.channels)))
    for index, row in enumerate(rows):
        window = column.values[row].astype("f8")
        ends[:, index] = window.mean(axis=0) + np.outer([-1, 1], window.std(axis=0))
    halves = np.tile(weights[rows] / 2, 2)
    return np.array([_votes(values.ravel(), halves) for values in np.moveaxis(ends, 2, 0)])


def _votes(values: Array, weights: Array) -> Array:
    known = np.isfinite(values)
    bins = np.searchsorted(MAGNITUDES / _HALF_BIN, np.abs(values[known]))
    bins[(values[known] < 0) & (bins > 0)] += len(MAGNITUDES)
    return np.bincount(bins, weights[known], len(VALUES))


def scales(layout: Shape, counts: Array, noise: float) -> tuple[Shape, Moments | None]:
    """The shape with the categories that stand out, and the scales of the channels that do."""
    channels: dict[str, _Channel] = {}
    numbers, buckets = np.split(counts, [len(VALUES)], axis=1)
    for name, values, categories in zip(layout.channels, numbers, buckets, strict=True):
        number = _channel(values, noise)
        if not number.samples and layout.kind == "signal":  # its channels are likely to be alike
            number = _channel(numbers.sum(axis=0), noise * len(numbers) ** 0.5)
        if number.samples or not layout.flexible:
            channels[name] = number
        clear = np.flatnonzero(categories > max(config.CLEAR_BIN * noise, 0.5))
        samples = categories[clear].sum() + number.samples
        for bucket in clear:
            share = min(categories[bucket] / samples, config.LARGEST_CATEGORY)
            category = tables.channel(name, tables.BUCKETS[bucket])
            channels[category] = _Channel(samples, share, share * (1 - share))

    names = sorted(channels) if layout.flexible else layout.channels
    known, mean, variance = np.array([channels[name] for name in names]).reshape(-1, 3).T
    if not known.any():
        return layout, None
    known = np.ceil(known).astype("i8").clip(0)
    moments = Moments(
        count=known.max(),
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=known,
        partial=True,
        limit=frame.LIMIT,
    )
    width = len(names) if layout.kind == "table" else layout.width
    return layout.but(channels=names, width=width), moments


def of_distances(distances: Array, weights: Array) -> Array:
    edges = DISTANCES[:-1] * _HALF_BIN
    return np.bincount(np.searchsorted(edges, distances), weights, len(DISTANCES))


def usual_distance(counts: Array) -> float:
    """The geometric mean near the fullest stretch of bins."""
    from scipy.ndimage import uniform_filter1d

    peak = int(uniform_filter1d(counts, 3, mode="constant").argmax())
    near = slice(max(peak - 2, 0), peak + 3)
    return float(np.exp(np.average(np.log(DISTANCES[near]), weights=counts[near].clip(1e-9))))


def _channel(counts: Array, noise: float) -> _Channel:
    """The number of values in a histogram, their mean and their variance.

    One false count among the largest bins would ruin the variance. So the largest magnitude that
    clearly has values is found first, and all above it is left out.
    """
    from scipy.ndimage import uniform_filter1d

    clear, faint = config.CLEAR_BIN, config.FAINT_BIN
    noise = max(noise, 0.01)
    by_sign = counts[1:].reshape(2, -1)
    rows = np.r_[by_sign, by_sign.sum(axis=0, keepdims=True) / 2**0.5]
    evidence = [
        uniform_filter1d(rows, bins, mode="constant") * bins**0.5 / noise
        for bins in config.BIN_WINDOWS
    ]
    strongest = np.max(evidence, axis=(0, 1))
    if strongest.max() < clear:
        return _Channel()
    top = int(np.flatnonzero(strongest >= clear)[-1])
    while top and evidence[0][:, top].max() < faint and strongest[top - 1] >= clear:
        top -= 1

    magnitudes = np.r_[-1, np.tile(np.arange(len(MAGNITUDES)), 2)]
    near = (magnitudes > top - config.NEAR_BINS) | (magnitudes < 0)
    kept = counts * (counts > noise * np.where(near, faint, clear - 1)) * (magnitudes <= top)
    if not kept[1:].any():
        return _Channel()
    mean = np.average(VALUES, weights=kept)
    squares = (VALUES - mean) ** 2 + (config.BIN_DEVIATION * VALUES) ** 2
    return _Channel(kept.sum(), mean, np.average(squares, weights=kept))
