"""Distances between sites, from their signatures."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial.distance import squareform

from fedsift.common.records import Array
from fedsift.protocol import Signature
from fedsift.values import Moments

EPS = 1e-3
_BLOCK = 256


def by_class(signatures: Sequence[Signature]) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each class: its number, the sites that hold it, their means and their counts."""
    held: dict[int, list[tuple[int, Array, int]]] = {}
    for site, signature in enumerate(signatures):
        for label, mean, count in zip(
            signature.classes, signature.vectors, signature.counts, strict=True
        ):
            held.setdefault(label, []).append((site, mean, count))
    for label in sorted(held):
        sites, means, counts = zip(*held[label], strict=True)
        yield label, np.array(sites), np.array(means, "f8"), np.array(counts, "f8")


def within_variance(signatures: Sequence[Signature], scale: Moments) -> Array:
    """Per dimension, the variance about a site's own class mean: the total less the rest."""
    total = sum(sum(each.counts) for each in signatures)
    between = sum(np.dot(each.counts, (each.vectors - scale.mean) ** 2) for each in signatures)
    return np.maximum(scale.variance - between / total, 1e-3 * scale.variance + 1e-12)


def overlap_aware(
    signatures: Sequence[Signature], alpha: float = 1.0, beta: float = 100.0
) -> Array:
    """FMCL's distance. With `alpha` 0, the overlap between two sites does not scale it.

    A zero mean is at cosine distance 1 from everything. Pairs with no shared class get
    min(2 P95, P99) of the others, or 1 if no two sites share a class.
    """
    count = len(signatures)
    totals = np.array([sum(signature.counts) for signature in signatures])
    classes = []
    for _, sites, means, counts in by_class(signatures):
        shares, dense = np.zeros(count, "f4"), np.zeros((count, means.shape[1]), "f4")
        shares[sites], dense[sites] = counts / totals[sites], means
        classes.append((shares, dense, np.linalg.norm(dense, axis=1)))

    distances = np.empty((count, count), "f4")
    for start in range(0, count, _BLOCK):  # the upper triangle, a few rows at a time
        rows, rest = slice(start, start + _BLOCK), slice(start, None)
        weighted = np.zeros(distances[rows, rest].shape, "f4")
        overlap = np.zeros_like(weighted)
        for shares, means, lengths in classes:
            common = np.minimum(shares[rows, None], shares[rest])
            cosine = means[rows] @ means[rest].T / (lengths[rows, None] * lengths[rest] + EPS)
            weighted += common * (1 - cosine)
            overlap += common
        block = weighted / (overlap + EPS) * np.minimum(np.maximum(overlap, EPS) ** -alpha, beta)
        distances[rows, rest] = np.where(overlap > 0, block.clip(0), np.nan)

    pairs = squareform(distances, checks=False)
    del distances
    unknown = np.isnan(pairs)
    if unknown.any():
        p95, p99 = np.percentile(pairs[~unknown], [95, 99]) if not unknown.all() else (1, 1)
        pairs[unknown] = min(2 * p95, p99)
    return squareform(pairs)


def cosine(vectors: Array) -> Array:
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    distances = np.triu((1 - units @ units.T).clip(0), 1)
    return distances + distances.T


def smallest_angle(bases: Sequence[Array]) -> Array:
    """The smallest principal angle, in degrees, between subspaces with orthonormal rows."""
    rank = max(len(basis) for basis in bases)
    padded = np.array([np.pad(basis, ((0, rank - len(basis)), (0, 0))) for basis in bases], "f8")
    closest = [np.linalg.svd(padded @ basis.T, compute_uv=False)[:, 0] for basis in padded]
    angles = np.triu(np.degrees(np.arccos(np.clip(closest, 0, 1))), 1)
    return angles + angles.T
