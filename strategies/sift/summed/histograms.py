"""Finding a scale under noise, with no range given: histograms over every order of magnitude."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from fedsift.common.records import Array
from fedsift.data.samples import Column
from fedsift.schema import frame, tables
from fedsift.values import Moments, Shape

MAGNITUDES = 2.0 ** (np.arange(-63, 64) / 2)
VALUES = np.r_[0, MAGNITUDES, -MAGNITUDES]
"""The middle of each bin. A table with named columns has a bin for each hashed category too."""
DISTANCES = 2.0 ** (np.arange(-16, 24) / 2)
CLEAR, FAINT = 4.5, 2.0
"""Deviations of the noise by which a count must stand out: among all bins, and near a clear one."""


def bins_of(shape: Shape) -> int:
    return len(VALUES) + len(tables.BUCKETS) * shape.flexible


def of_values(column: Column, layout: Shape, weights: Array) -> Array:
    """(channels, bins). A sample's votes in one channel add up to at most its weight.

    A window votes by halves for its mean less and plus its deviation, which keeps both moments.
    """
    found = np.zeros((len(layout.channels), bins_of(layout)))

    def vote(channel: int, values: Array, weights: Array) -> None:
        known = np.isfinite(values)
        found[channel, : len(VALUES)] += np.bincount(
            _bin(values[known]), weights[known], len(VALUES)
        )

    rows = np.flatnonzero(column.present)
    if column.kind == "signal":
        ends = np.zeros((2, len(rows), len(layout.channels)))
        for at, window in enumerate(column.values[row].astype("f8") for row in rows):
            ends[:, at] = window.mean(axis=0) + np.outer([-1, 1], window.std(axis=0))
        for channel in range(len(found)):
            vote(channel, ends[:, :, channel].ravel(), np.tile(weights[rows] / 2, 2))
        return found
    own = tables.by_column(column.channels if layout.flexible else layout.channels)
    for channel, name in enumerate(layout.channels):
        left = weights.copy()
        for at in sorted(own.get(name, ()), reverse=True):  # its categories, and then its number
            if layout.flexible and (bucket := tables.category_of(column.channels[at])):
                has = column.values[:, at] == 1
                found[channel, len(VALUES) + tables.BUCKETS.index(bucket)] += left[has].sum()
                left[has] = 0
            else:
                vote(channel, column.values[:, at].astype("f8"), left)
    return found


def scales(layout: Shape, counts: Array, noise: float) -> tuple[Shape, Moments | None]:
    """The shape with the categories that stand out, and the scales of the channels that do."""
    found: dict[str, tuple[float, float, float]] = {}
    numbers, buckets = np.split(counts, [len(VALUES)], axis=1)
    for name, values, categories in zip(layout.channels, numbers, buckets, strict=True):
        own = _moments(values, noise)
        if not own[0] and layout.kind == "signal":  # its channels are likely to be alike
            own = _moments(numbers.sum(axis=0), noise * len(numbers) ** 0.5)
        clear = np.flatnonzero(categories > max(CLEAR * noise, 0.5))
        if own[0] or not layout.flexible:
            found[name] = own
        whole = categories[clear].sum() + own[0]
        for at in clear:
            share = min(categories[at] / whole, 0.9)
            found[tables.channel(name, tables.BUCKETS[at])] = whole, share, share * (1 - share)
    names = sorted(found) if layout.flexible else layout.channels
    known, mean, variance = np.array([found[name] for name in names]).reshape(-1, 3).T
    if not known.any():
        return layout, None
    known = np.ceil(known).astype("i8")
    moments = Moments(
        count=known.max(),
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=known * (known > 0),
        partial=True,
        limit=frame.LIMIT,
    )
    return layout.but(
        channels=names, width=len(names) if layout.kind == "table" else layout.width
    ), moments


def of_distances(distances: Array, weights: Array) -> Array:
    edges = DISTANCES[:-1] * 2**0.25
    return np.bincount(np.searchsorted(edges, distances), weights, len(DISTANCES))


def usual_distance(counts: Array) -> float:
    """The geometric mean near the fullest stretch of bins."""
    peak = int(uniform_filter1d(counts, 3, mode="constant").argmax())
    near = slice(max(peak - 2, 0), peak + 3)
    return float(np.exp(np.average(np.log(DISTANCES[near]), weights=counts[near].clip(1e-9))))


def _bin(values: Array) -> Array:
    size = np.searchsorted(MAGNITUDES * 2**-0.25, np.abs(values))
    return size + len(MAGNITUDES) * ((values < 0) & (size > 0))


def _moments(counts: Array, noise: float) -> tuple[float, float, float]:
    """The number of values, their mean and their variance. Zeros if the noise hides them.

    One false count among the largest bins would ruin the variance. So the largest magnitude that
    clearly has values is found first, and all above it is left out.
    """
    noise, signed = max(noise, 0.01), counts[1:].reshape(2, -1)
    rows = np.r_[signed, signed.sum(axis=0, keepdims=True) / 2**0.5]
    evidence = [uniform_filter1d(rows, n, mode="constant") * n**0.5 / noise for n in (1, 3, 7)]
    strongest = np.max(evidence, axis=(0, 1))
    if strongest.max() < CLEAR:
        return 0.0, 0.0, 0.0
    top = int(np.flatnonzero(strongest >= CLEAR)[-1])
    while top and evidence[0][:, top].max() < FAINT and strongest[top - 1] >= CLEAR:
        top -= 1
    sizes = np.r_[-1, np.tile(np.arange(len(MAGNITUDES)), 2)]
    near = (sizes <= top) & ((sizes > top - 8) | (sizes < 0))
    kept = counts * (counts > noise * np.where(near, FAINT, CLEAR - 1)) * (sizes <= top)
    if not kept[1:].any():
        return 0.0, 0.0, 0.0
    mean = np.average(VALUES, weights=kept)
    within = (0.1 * VALUES) ** 2
    return kept.sum(), mean, np.average((VALUES - mean) ** 2 + within, weights=kept)
