"""Ratios of two sums, with 95 % intervals by the delta method.

Each site gives three numbers for a ratio: its two sums, and the variance of

    sum of numerators - ratio * sum of denominators

over its patients. All three add up over the sites, which count as fixed.
"""

import math
from typing import Literal, NamedTuple, TypedDict

import numpy as np
from scipy.special import expit, logit

from fedsift.common.records import Array
from fedsift.maths.intervals import Z

Scale = Literal["plain", "log", "logit"]
"""The one on which an interval is symmetric."""


class Figure(TypedDict):
    value: float
    low: float | None
    high: float | None


class Ratio(NamedTuple):
    """Each sample's part in a ratio."""

    numerators: Array
    denominators: Array
    of_pairs: bool = False
    """Pairs are counted, each at both its samples, which doubles every sample's influence."""

    def sums(self, patients: Array) -> Array:
        numerator, denominator = self.numerators.sum(), self.denominators.sum()
        if not denominator:
            return np.zeros(3)
        departures = self.numerators - numerator / denominator * self.denominators
        by_patient = np.bincount(np.unique(patients, return_inverse=True)[1], departures)
        variance = by_patient @ by_patient * len(by_patient) / max(len(by_patient) - 1, 1)
        return np.array([numerator, denominator, variance * (4 if self.of_pairs else 1)])


def figure(sums: Array, scale: Scale) -> Figure | None:
    """None with nothing to divide by. Without any variance there is no interval."""
    numerator, denominator, variance = sums.tolist()
    if denominator <= 0:
        return None
    return with_interval(numerator / denominator, math.sqrt(max(variance, 0)) / denominator, scale)


def with_interval(value: float, error: float, scale: Scale) -> Figure:
    is_at_an_end = (scale != "plain" and value <= 0) or (scale == "logit" and value >= 1)
    if error <= 1e-12 * abs(value) or is_at_an_end:
        return Figure(value=value, low=None, high=None)
    reach = Z * error * np.array([-1, 1])
    if scale == "log":
        low, high = value * np.exp((reach / value).clip(-50, 50))
    elif scale == "logit":
        low, high = expit(logit(value) + reach / (value * (1 - value)))
    else:
        low, high = value + reach
    return Figure(value=value, low=float(low), high=float(high))
