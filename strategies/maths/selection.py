"""Ranking encoders by what they are worth."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array


def scaled(values: Sequence[float]) -> Array:
    """Min-max scaling. Values that are all equal become 0."""
    array = np.array(values, "f8")
    return (array - array.min()) / (np.ptp(array) or 1)


def priority(
    impact: Sequence[float],
    size: Sequence[float],
    recency: Sequence[float],
    weights: tuple[float, float, float] = (1 / 3, 1 / 3, 1 / 3),
) -> Array:
    """MFedMC's priority of each of one site's modalities."""
    terms = [scaled(impact), 1 - scaled(size), np.array(recency, "f8")]
    return np.dot(weights, terms)


def best(scores: Sequence[float] | Array, count: int) -> list[int]:
    """The positions of the highest scores. Of equals, the earlier wins."""
    return [int(index) for index in np.argsort(-np.asarray(scores), kind="stable")[:count]]
