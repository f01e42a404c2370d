"""Turning signatures into each group's class means, and the spread of sites around them."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array
from fedsift.protocol import Signature
from fedsift.schema.frame import standardise
from fedsift.values import HeadStart, Moments
from strategies.maths.distances import by_class, within_variance

BORROWED = 0.25
"""What the other groups' mean is worth, in sites of one's own group."""


def head_starts(
    signatures: Sequence[Signature], labels: Array, scale: Moments, classes: int
) -> list[HeadStart]:
    """A group that lacks a class takes the other groups' mean, moved by its usual offset."""
    groups, width = labels.max() + 1, len(scale.mean)
    sums, weights = np.zeros((groups, classes, width)), np.zeros((groups, classes))
    support = np.zeros((groups, classes))
    deviations, freedom, noise = [], 0, 0.0
    within = float(np.mean(within_variance(signatures, scale) / (scale.variance + 1e-12)))
    for label, sites, raw, counts in by_class(signatures):
        means = standardise(raw, scale).clip(-1e3, 1e3)
        trust = counts / (counts + 5)  # a mean of few samples is noisy; no site outweighs all
        for group in np.unique(labels[sites]):
            inside = labels[sites] == group
            sums[group, label] = trust[inside] @ means[inside]
            weights[group, label], support[group, label] = trust[inside].sum(), inside.sum()
            deviations.append(means[inside] - sums[group, label] / weights[group, label])
            freedom += inside.sum() - 1
            noise += (inside.sum() - 1) * np.mean(within / counts[inside])
    spread, scales, rest = _factor(np.concatenate(deviations) / np.sqrt(max(freedom, 1)), freedom)
    between = max(sum((d**2).sum() for d in deviations) / width - noise, 0) / max(freedom, 1)

    starts = []
    for group in range(groups):
        own = sums[group] / np.maximum(weights[group], 1e-9)[:, None]
        elsewhere = np.delete(weights, group, axis=0).sum(axis=0)
        others = np.delete(sums, group, axis=0).sum(axis=0) / np.maximum(elsewhere, 1e-9)[:, None]
        both = (support[group] > 0) & (elsewhere > 0)
        lacking = (support[group] == 0) & (elsewhere > 0)
        own[lacking] = others[lacking] + ((own - others)[both].mean(axis=0) if both.any() else 0)
        starts.append(
            HeadStart(
                means=own.astype("f2"),
                support=(support[group] + BORROWED * lacking).astype("f4"),
                spread=spread,
                scales=scales,
                rest=rest,
                individuality=float(between / (between + within + 1e-12)) if freedom else 0.5,
            )
        )
    return starts


def _factor(deviations: Array, freedom: int) -> tuple[Array, Array, float]:
    """The leading directions of `deviations`, in 8 bits, and the variance left per dimension."""
    rows, width = deviations.shape
    deviations = deviations.astype("f8")
    if rows > width:
        variances, vectors = np.linalg.eigh(deviations.T @ deviations)
        directions = (vectors * np.sqrt(variances.clip(0))).T[::-1]
    else:
        _, lengths, vectors = np.linalg.svd(deviations, full_matrices=False)
        directions = lengths[:, None] * vectors
    kept = directions[: min(HeadStart.MOST_RANK, freedom)]
    scales = np.maximum(np.abs(kept).max(axis=1, initial=0) / 127, 1e-12)
    rest = float((directions[len(kept) :] ** 2).sum() / width)
    return np.rint(kept / scales[:, None]).astype("i1"), scales.astype("f4"), rest
