"""Aligning tables by name, when sites hold different columns and categories.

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

_SEPARATOR = " == "
BUCKETS = [f"H{number:03}" for number in range(256)]
"""Under epsilon these stand for categories, so that no name need leave a site."""


def bucket(category: str) -> str:
    """The hash bucket that stands for a category."""
    return BUCKETS[hashlib.sha256(category.encode()).digest()[0]]


def channel(column: str, category: str) -> str:
    """The name of a category's one-hot channel."""
    return f"{column}{_SEPARATOR}{category}"[: limits.NAME_LENGTH]


def column_of(channel: str) -> str:
    return channel.partition(_SEPARATOR)[0]


def category_of(channel: str) -> str:
    """The category in a channel's name. A numeric channel has the empty one."""
    return channel.partition(_SEPARATOR)[2]


def by_column(channels: Iterable[str]) -> dict[str, list[int]]:
    """The positions of each column's channels."""
    positions = defaultdict(list)
    for position, name in enumerate(channels):
        positions[column_of(name)].append(position)
    return dict(positions)


def aligned(values: Array, channels: Sequence[str], wanted: Sequence[str]) -> Array:
    """Rearrange the values of `channels` into `wanted`. Absent columns are NaN, categories 0."""
    if list(channels) == list(wanted):
        return values
    sources, present = _match_channels(channels, wanted)
    padded = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)  # source -1 is all NaN
    table = padded[:, sources]
    table[:, ~present] = np.where(np.isnan(table[:, ~present]), np.nan, 0)
    return table


def aligned_moments(moments: Moments, channels: Sequence[str], wanted: Sequence[str]) -> Moments:
    """The moments that `aligned` values would have."""
    if list(channels) == list(wanted):
        return moments
    sources, present = _match_channels(channels, wanted)
    counts = np.append(moments.channel_counts, 0)[sources]  # source -1 has no samples
    return moments.but(
        mean=np.where(present, moments.mean[sources], 0),
        variance=np.where(present, moments.variance[sources], 0),
        counts=None if (counts == moments.count).all() else counts,
    )


def _match_channels(channels: Sequence[str], wanted: Sequence[str]) -> tuple[Array, Array]:
    """For each wanted channel, the position of its source, and whether it is itself present.

    The source of an absent channel is another of the same column, or else -1.
    """
    channel_positions = {name: position for position, name in enumerate(channels)}
    column_positions = {column_of(name): position for position, name in enumerate(channels)}
    sources = [
        channel_positions.get(name, column_positions.get(column_of(name), -1)) for name in wanted
    ]
    present = [name in channel_positions for name in wanted]
    return np.array(sources, int), np.array(present, bool)
