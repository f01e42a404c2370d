"""Distances between sites, from their signatures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedsift.common.records import Array
from fedsift.values import Moments, Signature

EPS = 1e-3
_BLOCK_ROWS = 256


def by_class(signatures: Sequence[Signature]) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each class: its number, the sites that hold it, their means and their counts."""
    holders: dict[int, list[tuple[int, Array, int]]] = defaultdict(list)
    for site, signature in enumerate(signatures):
        for label, mean, count in zip(
            signature.classes, signature.vectors, signature.counts, strict=True
        ):
            holders[label].append((site, mean, count))
    for label in sorted(holders):
        sites, means, counts = zip(*holders[label], strict=True)
        yield label, np.array(sites), np.array(means, "f8"), np.array(counts, "f8")


def within_variance(signatures: Sequence[Signature], scale: Moments) -> Array:
    """Each dimension's variance within a site's class: the total less that between their means."""
    sample_count = sum(sum(signature.counts) for signature in signatures)
    between_scatter = sum(
        np.dot(signature.counts, (signature.vectors - scale.mean) ** 2) for signature in signatures
    )
    floor = 1e-3 * scale.variance + 1e-12
    return np.maximum(scale.variance - between_scatter / sample_count, floor)


def overlap_aware(
    signatures: Sequence[Signature], alpha: float = 1.0, beta: float = 100.0
) -> Array:
    """FMCL's distances between sites, (sites, sites), from the cosines of their class means.

        w[c]     = the smaller of the two sites' shares of class c;  overlap = sum of w
        distance = sum of w[c] (1 - cosine[c]) / overlap * min(overlap^-alpha, beta)

    With `alpha` 0, the overlap does not scale the distance. A zero mean is at cosine distance 1
    from everything. Pairs with no shared class get min(2 P95, P99) of the others, or 1 if no two
    sites share a class.
    """
    from scipy.spatial.distance import squareform

    site_count = len(signatures)
    site_sizes = np.array([sum(signature.counts) for signature in signatures])
    classes = []
    for _, sites, class_means, counts in by_class(signatures):
        shares = np.zeros(site_count, "f4")  # a site that lacks the class keeps zeros
        shares[sites] = counts / site_sizes[sites]
        means = np.zeros((site_count, class_means.shape[1]), "f4")
        means[sites] = class_means
        classes.append((shares, means, np.linalg.norm(means, axis=1)))

    distances = np.empty((site_count, site_count), "f4")
    for start in range(0, site_count, _BLOCK_ROWS):  # the upper triangle, a few rows at a time
        rows = slice(start, start + _BLOCK_ROWS)
        columns = slice(start, None)
        weighted_sum = np.zeros(distances[rows, columns].shape, "f4")
        overlap = np.zeros_like(weighted_sum)
        for shares, means, norms in classes:
            weights = np.minimum(shares[rows, None], shares[columns])
            cosines = means[rows] @ means[columns].T / (norms[rows, None] * norms[columns] + EPS)
            weighted_sum += weights * (1 - cosines)
            overlap += weights
        penalty = np.minimum(np.maximum(overlap, EPS) ** -alpha, beta)
        block = weighted_sum / (overlap + EPS) * penalty
        distances[rows, columns] = np.where(overlap > 0, block.clip(0), np.nan)

    pairs = squareform(distances, checks=False)
    del distances
    disjoint = np.isnan(pairs)
    if disjoint.all():
        pairs[:] = 1
    elif disjoint.any():
        p95, p99 = np.percentile(pairs[~disjoint], [95, 99])
        pairs[disjoint] = min(2 * p95, p99)
    return squareform(pairs)


def cosine(vectors: Array) -> Array:
    """The cosine distances between rows: exactly symmetric, with a zero diagonal."""
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    distances = np.triu((1 - directions @ directions.T).clip(0), 1)
    return distances + distances.T


def smallest_angle(bases: Sequence[Array]) -> Array:
    """The smallest principal angle, in degrees, between subspaces with orthonormal rows."""
    rank = max(len(basis) for basis in bases)
    padded = np.array([np.pad(basis, ((0, rank - len(basis)), (0, 0))) for basis in bases], "f8")
    largest_cosines = [np.linalg.svd(padded @ basis.T, compute_uv=False)[:, 0] for basis in padded]
    angles = np.triu(np.degrees(np.arccos(np.clip(largest_cosines, 0, 1))), 1)
    return angles + angles.T
