"""sift's grouping: one group, unless sites' data differ by far more than chance would have it."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from fedsift.common.records import Array
from fedsift.protocol import Signature
from fedsift.values import Moments
from strategies.maths.distances import by_class, within_variance
from strategies.maths.grouping import MOST_GROUPS, Grouping, cut, one_group, renumber, silhouette

LEAST_GAIN = 0.35
"""The share of the variance between sites that groups must explain to be worth their cost."""
TRIALS = 39
_TRIAL_SITES = 64

Held = list[tuple[Array, Array]]
"""For each class, the sites that hold it and their means."""


def find_groups(
    signatures: Sequence[Signature], scale: Moments, rng: np.random.Generator
) -> Grouping:
    """Compare sites class by class, so that their mix of labels plays no part.

    The chance level comes from the same search on noise: each class's means drawn anew from one
    Gaussian, as widely spread as the real ones, but with no clumps and no pattern across classes.
    """
    count = len(signatures)
    held = _in_units_of_noise(signatures, scale)
    distances = _distances(held, count)
    labels = _best_split(held, distances)
    if not labels.any():
        return one_group(count, "No groups stand out, or there are too few sites.", distances)
    gain, typical = _gains(held, labels)
    found = f"The best split, into {labels.max() + 1}, explains {gain:.0%} of how sites differ"
    if gain < LEAST_GAIN:
        return one_group(count, f"{found}; groups need {LEAST_GAIN:.0%}.", distances)

    few = min(count, _TRIAL_SITES)  # chance explains less of more sites, so this is cautious
    place = rng.permutation(count)
    sample = [(place[s][place[s] < few], means[place[s] < few]) for s, means in held]
    chances = []
    for _ in range(TRIALS):
        noise = [(sites, _noise_like(means, rng)) for sites, means in sample if len(sites) > 1]
        chances.append(_gains(noise, _best_split(noise, _distances(noise, few)))[1])
    chance = float(np.quantile(chances, 0.9))
    found += f", and {typical:.0%} in the average class"
    if typical <= chance + 1e-6:
        return one_group(count, f"{found}, but noise reaches {chance:.0%}.", distances)
    return Grouping(labels, f"{found}; in noise that is only {chance:.0%}.", distances)


def _in_units_of_noise(signatures: Sequence[Signature], scale: Moments) -> Held:
    """Each dimension is divided by how much samples vary about their own site's class mean."""
    within = within_variance(signatures, scale)
    return [
        (sites, ((means - means.mean(axis=0)) / np.sqrt(within)).astype("f4"))
        for _, sites, means, _ in by_class(signatures)
        if len(sites) > 1
    ]


def _distances(held: Held, count: int) -> Array:
    """Relative to what is usual for the classes that a pair shares; 1 if it shares none."""
    found, usual = np.zeros((2, count, count), "f4")
    dense = np.zeros(count, "f4")
    for sites, means in held:
        lengths = (means**2).sum(axis=1)
        typical = 2 * means.var(axis=0, ddof=1).sum()
        dense[:] = 0
        dense[sites] = 1
        for start in range(0, len(sites), 256):
            rows = slice(start, start + 256)
            squared = np.zeros((len(sites[rows]), count), "f4")
            squared[:, sites] = lengths[rows, None] + lengths - 2 * means[rows] @ means.T
            found[sites[rows]] += squared
            usual[sites[rows]] += typical * dense
    ratios = np.divide(found.clip(0, out=found), usual, out=found, where=usual > 0)
    ratios[usual == 0] = 1
    return squareform(np.sqrt(squareform(ratios, checks=False)))


def _best_split(held: Held, distances: Array) -> Array:
    """Of Ward's cuts, tidied, the one with the best silhouette."""
    count = len(distances)
    fewest = 3 if count >= 6 else 2
    splits = [np.zeros(count, int)]
    if count >= 2 * fewest and held:
        tree = hierarchy.linkage(squareform(distances, checks=False), "ward")
        most = min(MOST_GROUPS, count // fewest + 1)
        splits += [_tidy(held, cut(tree, k), distances, fewest) for k in range(2, most + 1)]
    return max(splits, key=lambda labels: silhouette(distances, labels))


def _tidy(held: Held, labels: Array, distances: Array, fewest: int) -> Array:
    """Dissolve groups that are too small, and move each site to the group that fits it best."""
    for _ in range(3):
        large = np.bincount(labels) >= fewest
        if large.sum() < 2:
            return np.zeros_like(labels)
        members = np.eye(len(large), dtype="f4")[labels]
        misfit = 1e-3 * distances @ members / np.maximum(members.sum(axis=0), 1)  # breaks ties
        for sites, means in held:
            misfit[sites] += _misfit(means, members[sites])
        moved = renumber(np.where(large, misfit, np.inf).argmin(axis=1))
        if np.array_equal(moved, labels):
            break
        labels = moved
    return labels if np.bincount(labels).min() >= fewest else np.zeros_like(labels)


def _misfit(means: Array, members: Array) -> Array:
    """(sites, groups): for one class, the squared distance to the mean of a group's other sites.

    Where the group has no other site with the class, all other sites stand in.
    """
    members = np.c_[members, np.ones(len(means), "f4")]
    sizes, sums = members.sum(axis=0), members.T @ means
    # x - (sum - x) / (size - 1) for a member and x - sum / size otherwise share one numerator.
    numerators = sizes**2 * (means**2).sum(axis=1)[:, None] - 2 * sizes * (means @ sums.T)
    others = sizes - members
    squared = (numerators + (sums**2).sum(axis=1)) / np.maximum(others, 1) ** 2
    return np.where(others > 0, squared, squared[:, -1:])[:, :-1]


def _gains(held: Held, labels: Array) -> tuple[float, float]:
    """The share of variance that groups explain: over all classes, and in the average class."""
    within, overall, freedom = [], [], []
    for sites, means in held:
        groups = [means[labels[sites] == group] for group in np.unique(labels[sites])]
        if len(groups) < len(sites):
            freedom.append(len(sites) - len(groups))
            within.append(sum(len(g) * g.var(axis=0).sum() for g in groups) / freedom[-1])
            overall.append(means.var(axis=0, ddof=1).sum() + 1e-12)
    if not freedom:
        return 0.0, 0.0
    pooled = np.dot(within, freedom) / np.dot(overall, freedom)
    return float(1 - pooled), float(1 - np.average(np.divide(within, overall), weights=freedom))


def _noise_like(means: Array, rng: np.random.Generator) -> Array:
    """Draws from the one Gaussian that has the covariance of `means`."""
    mixing = rng.standard_normal((len(means), len(means)), "f4") / np.float32(len(means) - 1) ** 0.5
    return mixing @ (means - means.mean(axis=0))
