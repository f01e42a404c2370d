"""Ranking a site's encoders for upload."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array


def scaled(values: Sequence[float]) -> Array:
    """Min-max scaling. Values that are all equal become 0."""
    array = np.array(values, "f8")
    spread = np.ptp(array)
    return (array - array.min()) / spread if spread else np.zeros_like(array)


def priority(
    impact: Sequence[float],
    size: Sequence[float],
    recency: Sequence[float],
    weights: tuple[float, float, float] = (1 / 3, 1 / 3, 1 / 3),
) -> Array:
    """MFedMC's priority of a site's modalities: a weighted sum of impact, smallness and recency."""
    terms = [scaled(impact), 1 - scaled(size), np.array(recency, "f8")]
    return np.dot(weights, terms)


def best(scores: Sequence[float] | Array, count: int) -> list[int]:
    """The indices of the `count` highest scores. On a tie, the earlier wins."""
    ranking = np.argsort(-np.asarray(scores), kind="stable")
    return ranking[:count].tolist()
