"""Averaging updates in memory that does not grow with their number."""

from collections.abc import Iterable

import numpy as np

from fedsift.common.records import Array, Weights


def weighted_mean(updates: Iterable[tuple[Weights, float]]) -> Weights:
    """A running mean in float64. Give it a generator, and it holds one update at a time."""
    sums: Weights = {}
    total = 0.0
    for arrays, weight in updates:
        total += weight
        for name, array in arrays.items():
            sums[name] = sums.get(name, 0) + np.multiply(array, weight, dtype="f8")
    return {name: np.asarray(array / total) for name, array in sums.items()}


def is_learned(name: str) -> bool:
    """Whether gradients move this array: it is no counter and no running statistic."""
    return "running_" not in name and "tracked" not in name


def flatten(arrays: Weights) -> Array:
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays) if is_learned(name)])


def norm(arrays: Weights) -> float:
    return float(np.sqrt(sum(np.square(array, dtype="f8").sum() for array in arrays.values())))
