"""Cutting sites into groups, given the distances between them."""

from dataclasses import dataclass

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import counted

MOST_GROUPS = 10


@dataclass(frozen=True)
class Grouping:
    labels: Array
    """Each site's group, numbered from 0 in order of first appearance."""
    reason: str
    """Why this many groups, for the report."""
    distances: Array | None = None
    """Between sites. A late joiner goes to the group that is nearest on average."""
    unmet: str = ""
    """A setting that could not be met, in words."""


def one_group(count: int, reason: str, distances: Array | None = None) -> Grouping:
    return Grouping(np.zeros(count, int), reason, distances)


def agglomerate(
    distances: Array, linkage: str = "average", k: int | None = None, at: float | None = None
) -> Grouping:
    """Cut at `k` groups, at distance `at`, or by FMCL's automatic rule.

    With fewer sites than `k`, each is its own group. The silhouette of one group counts as 0.
    """
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    count = len(distances)
    pairs = squareform(distances, checks=False)
    if k is not None and k > count:
        unmet = f"k={k} cannot be met with {counted(count, 'site')} to group"
        return Grouping(np.arange(count), f"{unmet}, so K = {count}.", distances, unmet)
    if count < 2 or (k is None and not pairs.any()):
        return one_group(count, "The sites do not differ.", distances)
    tree = hierarchy.linkage(pairs, linkage)
    if k is not None:
        return Grouping(cut(tree, k), f"K = {k} was set.", distances)
    if at is not None:
        k = count - int((tree[:, 2] <= at).sum())
        return Grouping(cut(tree, k), f"The tree was cut at distance {at:g}.", distances)

    variation = float(pairs.std(dtype="f8") / pairs.mean(dtype="f8"))
    tried = range(1, min(MOST_GROUPS + 1, count - 1) + 1)
    silhouettes = {groups: silhouette(distances, cut(tree, groups)) for groups in tried}
    k, reason = choose_k(variation, silhouettes)
    return Grouping(cut(tree, k), reason, distances)


def choose_k(variation: float, silhouettes: dict[int, float]) -> tuple[int, str]:
    """The highest local maximum in a window set by the spread; with none, the best K up to 10."""
    if variation < 0.35:
        low, high = 1, 3
    elif variation < 0.70:
        low, high = 2, 6
    else:
        low, high = 3, MOST_GROUPS
    peaks = [
        k
        for k, score in silhouettes.items()
        if low <= k <= high and all(score > silhouettes.get(n, -np.inf) for n in (k - 1, k + 1))
    ]
    best = max(peaks or [k for k in silhouettes if k <= MOST_GROUPS], key=silhouettes.__getitem__)
    verdict = (
        "the highest local maximum there is" if peaks else "with no local maximum, the best is"
    )
    return best, (
        f"The distances vary by {variation:.2f} of their mean, so K = {low} to {high} was searched."
        f" Of the silhouettes, {verdict} {silhouettes[best]:.2f}, at K = {best}."
    )


def cut(tree: Array, k: int) -> Array:
    """Exactly `k` groups, even where merges tie."""
    from scipy.cluster import hierarchy

    if k > len(tree):
        return np.arange(k)
    ordered = tree.copy()
    ordered[:, 2] = np.arange(len(tree))
    return renumber(hierarchy.fcluster(ordered, len(tree) - k + 0.5, "distance"))


def renumber(labels: Array) -> Array:
    """Number the groups from 0, in order of first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def silhouette(distances: Array, labels: Array) -> float:
    """The mean silhouette. scikit-learn's would copy the matrix, and refuses one group."""
    sizes = np.bincount(labels)
    if len(sizes) < 2:
        return 0.0
    sums = distances @ np.eye(len(sizes), dtype=distances.dtype)[labels]
    home = (np.arange(len(labels)), labels)
    inside = sums[home] / np.maximum(sizes[labels] - 1, 1)
    means = sums / sizes
    means[home] = np.inf
    outside = means.min(axis=1)
    scores = (outside - inside) / np.maximum(np.maximum(inside, outside), 1e-12)
    return float(np.where(sizes[labels] > 1, scores, 0).mean())
