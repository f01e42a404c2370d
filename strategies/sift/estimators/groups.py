"""sift's grouping: one group, unless sites' data differ by far more than chance would have it."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array
from fedsift.values import Moments, Signature
from strategies.maths.distances import by_class, within_variance
from strategies.maths.grouping import MOST_GROUPS, Grouping, cut, one_group, renumber, silhouette
from strategies.sift import config

_BLOCK = 256
"""Rows of the distance matrix that are worked on at a time."""

Classes = list[tuple[Array, Array]]
"""For each class, the sites that hold it and their means."""


def find_groups(
    signatures: Sequence[Signature], scale: Moments, rng: np.random.Generator
) -> Grouping:
    """Group the sites, comparing them class by class so that their mix of labels plays no part."""
    count = len(signatures)
    classes = _in_units_of_noise(signatures, scale)
    distances = _distances(classes, count)
    labels = _best_split(classes, distances)
    if not labels.any():
        return one_group(count, "No groups stand out, or there are too few sites.", distances)

    gain, mean_gain = _gains(classes, labels)
    reason = f"The best split, into {labels.max() + 1}, explains {gain:.0%} of how sites differ"
    if gain < config.GROUP_GAIN:
        return one_group(count, f"{reason}; groups need {config.GROUP_GAIN:.0%}.", distances)

    chance = _gain_by_chance(classes, count, rng)
    reason += f", and {mean_gain:.0%} in the average class"
    if mean_gain <= chance + 1e-6:
        return one_group(count, f"{reason}, but noise reaches {chance:.0%}.", distances)
    return Grouping(labels, f"{reason}; in noise that is only {chance:.0%}.", distances)


def _gain_by_chance(classes: Classes, count: int, rng: np.random.Generator) -> float:
    """What the same search explains of noise.

    Each class's means are drawn anew from one Gaussian, as widely spread as the real ones, but with
    no clumps and no pattern across classes.
    """
    drawn = min(count, config.CHANCE_SITES)
    places = rng.permutation(count)
    sample = []
    for sites, means in classes:
        kept = places[sites] < drawn
        if kept.sum() > 1:
            sample.append((places[sites][kept], means[kept]))

    gains = []
    for _ in range(config.CHANCE_DRAWS):
        noise = [(sites, _noise_like(means, rng)) for sites, means in sample]
        _, mean_gain = _gains(noise, _best_split(noise, _distances(noise, drawn)))
        gains.append(mean_gain)
    return float(np.quantile(gains, config.CHANCE_QUANTILE))


def _in_units_of_noise(signatures: Sequence[Signature], scale: Moments) -> Classes:
    """The class means, centred and divided by how much samples vary about their own site's."""
    deviations = np.sqrt(within_variance(signatures, scale))
    return [
        (sites, ((means - means.mean(axis=0)) / deviations).astype("f4"))
        for _, sites, means, _ in by_class(signatures)
        if len(sites) > 1
    ]


def _distances(classes: Classes, count: int) -> Array:
    """Distances relative to what is usual for the classes that a pair shares; 1 if it has none."""
    from scipy.spatial.distance import squareform

    squared, usual = np.zeros((2, count, count), "f4")
    for sites, means in classes:
        lengths = (means**2).sum(axis=1)
        typical = np.zeros(count, "f4")
        typical[sites] = 2 * means.var(axis=0, ddof=1).sum()
        for start in range(0, len(sites), _BLOCK):
            rows = slice(start, start + _BLOCK)
            block = np.zeros((len(sites[rows]), count), "f4")
            block[:, sites] = lengths[rows, None] + lengths - 2 * means[rows] @ means.T
            squared[sites[rows]] += block
            usual[sites[rows]] += typical
    ratios = np.divide(squared.clip(0, out=squared), usual, out=squared, where=usual > 0)
    ratios[usual == 0] = 1
    return squareform(np.sqrt(squareform(ratios, checks=False)))


def _best_split(classes: Classes, distances: Array) -> Array:
    """Of Ward's cuts, tidied, the one with the best silhouette."""
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    count = len(distances)
    smallest = config.SMALLEST_GROUP if count >= 2 * config.SMALLEST_GROUP else 2
    splits = [np.zeros(count, int)]
    if count >= 2 * smallest and classes:
        tree = hierarchy.linkage(squareform(distances, checks=False), "ward")
        most = min(MOST_GROUPS, count // smallest + 1)
        splits += [_tidy(classes, cut(tree, k), distances, smallest) for k in range(2, most + 1)]
    return max(splits, key=lambda labels: silhouette(distances, labels))


def _tidy(classes: Classes, labels: Array, distances: Array, smallest: int) -> Array:
    """Dissolve groups that are too small, and move each site to the group that fits it best."""
    for _ in range(config.REASSIGNMENTS):
        large = np.bincount(labels) >= smallest
        if large.sum() < 2:
            return np.zeros_like(labels)
        members = np.eye(len(large), dtype="f4")[labels]
        misfit = 1e-3 * distances @ members / np.maximum(members.sum(axis=0), 1)  # breaks ties
        for sites, means in classes:
            misfit[sites] += _misfit(means, members[sites])
        moved = renumber(np.where(large, misfit, np.inf).argmin(axis=1))
        if np.array_equal(moved, labels):
            break
        labels = moved
    return labels if np.bincount(labels).min() >= smallest else np.zeros_like(labels)


def _misfit(means: Array, members: Array) -> Array:
    """(sites, groups): for one class, the squared distance to the mean of a group's other sites.

    Where the group has no other site with the class, all other sites stand in.
    """
    members = np.c_[members, np.ones(len(means), "f4")]
    sizes = members.sum(axis=0)
    sums = members.T @ means
    # x - (sum - x) / (size - 1) for a member and x - sum / size otherwise share one numerator.
    numerators = sizes**2 * (means**2).sum(axis=1)[:, None] - 2 * sizes * (means @ sums.T)
    others = sizes - members
    squared = (numerators + (sums**2).sum(axis=1)) / np.maximum(others, 1) ** 2
    return np.where(others > 0, squared, squared[:, -1:])[:, :-1]


def _gains(classes: Classes, labels: Array) -> tuple[float, float]:
    """The share of variance that groups explain: over all classes, and in the average class."""
    within, overall, degrees = [], [], []
    for sites, means in classes:
        groups = [means[labels[sites] == group] for group in np.unique(labels[sites])]
        if len(groups) < len(sites):
            degrees.append(len(sites) - len(groups))
            squares = sum(len(group) * group.var(axis=0).sum() for group in groups)
            within.append(squares / degrees[-1])
            overall.append(means.var(axis=0, ddof=1).sum() + 1e-12)
    if not degrees:
        return 0.0, 0.0
    unexplained = np.dot(within, degrees) / np.dot(overall, degrees)
    mean_unexplained = np.average(np.divide(within, overall), weights=degrees)
    return float(1 - unexplained), float(1 - mean_unexplained)


def _noise_like(means: Array, rng: np.random.Generator) -> Array:
    """Draws from the one Gaussian that has the covariance of `means`."""
    mixing = rng.standard_normal((len(means), len(means)), "f4") / np.float32(len(means) - 1) ** 0.5
    return mixing @ (means - means.mean(axis=0))
