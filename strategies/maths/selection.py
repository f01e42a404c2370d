"""Ranking a site's encoders for upload."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array

Numbers = Sequence[float] | Array


def scaled(values: Numbers) -> Array:
    """Min-max scaling. Values that are all equal become 0."""
    array = np.array(values, "f8")
    spread = np.ptp(array)
    return (array - array.min()) / spread if spread else np.zeros_like(array)


def priority(
    impact: Numbers,
    size: Numbers,
    recency: Numbers,
    weights: tuple[float, float, float] = (1 / 3, 1 / 3, 1 / 3),
) -> Array:
    """MFedMC's priority of a site's modalities: a weighted sum of impact, smallness and recency."""
    terms = [scaled(impact), 1 - scaled(size), np.array(recency, "f8")]
    return np.dot(weights, terms)


def best(scores: Numbers, count: int) -> list[int]:
    """The indices of the `count` highest scores. On a tie, the earlier wins."""
    ranking = np.argsort(-np.asarray(scores), kind="stable")
    return ranking[:count].tolist()


def share_of(count: int, share: float) -> int:
    """The nearest whole number to that share of `count`, and at least one."""
    return max(1, round(share * count))
