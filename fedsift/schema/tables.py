"""Tables whose sites hold different columns and categories, laid over each other by name.

A numeric column is one channel. A column of words has a channel of zeros and ones for each
category, named `pain == typical`. Yes and no are the numbers 1 and 0, in a channel that bears the
column's own name, so they match a site that writes those numbers.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.values import Moments

_IS = " == "
BUCKETS = [f"H{number:03}" for number in range(256)]
"""Under epsilon these stand for categories, so that no name need leave a site."""


def bucket(category: str) -> str:
    return BUCKETS[hashlib.sha256(category.encode()).digest()[0]]


def channel(column: str, category: str) -> str:
    return f"{column}{_IS}{category}"[: limits.NAME_LENGTH]


def column_of(channel: str) -> str:
    return channel.partition(_IS)[0]


def category_of(channel: str) -> str:
    """Empty for a numeric channel."""
    return channel.partition(_IS)[2]


def by_column(channels: Iterable[str]) -> dict[str, list[int]]:
    """The positions of each column's channels."""
    found = defaultdict(list)
    for position, name in enumerate(channels):
        found[column_of(name)].append(position)
    return dict(found)


def aligned(values: Array, own: Sequence[str], wanted: Sequence[str]) -> Array:
    """(n, wanted) from (n, own). A column that is not here is NaN, and a category that isn't, 0."""
    if list(own) == list(wanted):
        return values
    sources, same = _sources(own, wanted)
    found = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)[:, sources]
    found[:, ~same] = np.where(np.isnan(found[:, ~same]), np.nan, 0)
    return found


def aligned_moments(moments: Moments, own: Sequence[str], wanted: Sequence[str]) -> Moments:
    """The moments that `aligned` values would have."""
    if list(own) == list(wanted):
        return moments
    sources, same = _sources(own, wanted)
    counts = np.full(len(own), moments.count) if moments.counts is None else moments.counts
    counts = np.append(counts, 0)[sources]
    return moments.but(
        mean=np.where(same, moments.mean[sources], 0),
        variance=np.where(same, moments.variance[sources], 0),
        counts=None if (counts == moments.count).all() else counts,
    )


def _sources(own: Sequence[str], wanted: Sequence[str]) -> tuple[Array, Array]:
    """For each wanted channel: itself, another of its column, or -1; and whether it is itself."""
    exact = {name: position for position, name in enumerate(own)}
    akin = {column_of(name): position for position, name in enumerate(own)}
    sources = [exact.get(name, akin.get(column_of(name), -1)) for name in wanted]
    return np.array(sources, int), np.array([name in exact for name in wanted], bool)
