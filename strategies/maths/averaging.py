"""Averaging updates in memory that does not grow with their number."""

from collections.abc import Iterable

import numpy as np

from fedsift.common.records import Array, Weights


def weighted_mean(updates: Iterable[tuple[Weights, float]]) -> Weights:
    """The weighted mean in float64. Given a generator, it holds one update at a time."""
    sums: Weights = {}
    total_weight = 0.0
    for arrays, weight in updates:
        total_weight += weight
        for name, array in arrays.items():
            sums[name] = sums.get(name, 0) + np.multiply(array, weight, dtype="f8")
    return {name: np.asarray(array / total_weight) for name, array in sums.items()}


def is_learned(name: str) -> bool:
    """Whether gradients move this array: it is no counter and no running statistic."""
    return "running_" not in name and "tracked" not in name


def flatten(arrays: Weights) -> Array:
    """The learned arrays as one vector, in order of name."""
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays) if is_learned(name)])


def norm(arrays: Weights) -> float:
    """The L2 norm over all the arrays, learned or not."""
    return float(np.sqrt(sum(np.square(array, dtype="f8").sum() for array in arrays.values())))
