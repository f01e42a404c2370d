"""95 % confidence intervals for proportions, paired gains and areas under ROC curves.

Samples of one patient are right or wrong together. So `units` gives each sample the number of its
cluster, and variances are of the clusters' totals.
"""

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from fedsift.common.records import Array

Interval = tuple[float, float]
Z = float(ndtri(0.975))


def wilson(share: float, count: float) -> Interval:
    """Wilson's score interval (1927). For 7 of 13 it is 0.29 to 0.77."""
    shrinkage = Z**2 / count
    centre = share + shrinkage / 2
    half_width = (shrinkage * (share * (1 - share) + shrinkage / 4)) ** 0.5
    low = float((centre - half_width) / (1 + shrinkage)) if share else 0.0
    high = float((centre + half_width) / (1 + shrinkage)) if share < 1 else 1.0
    return low, high


def design_effect(values: Array, units: Array) -> float:
    """How many samples are worth one independent sample, for the mean of these values.

    As in Korn and Graubard (1998), it grows by (t / z)^2 since few units estimate it roughly. If
    the values are all alike, each unit is taken to be one sample repeated.
    """
    _, unit_sizes = np.unique(units, return_counts=True)
    unit_count = len(unit_sizes)
    if unit_count == len(values):
        return 1.0
    residuals = values - values.mean()
    if unit_count == 1 or not residuals.any():
        return float(unit_sizes @ unit_sizes / len(values))
    unit_totals = np.bincount(units, residuals)
    clustered_variance = float(unit_totals @ unit_totals * unit_count / (unit_count - 1))
    effect = max(clustered_variance / (residuals @ residuals), 1)
    correction = (stdtrit(unit_count - 1, 0.975) / Z) ** 2
    return float(min(effect * correction, len(values)))


def share(hits: Array, units: Array) -> Interval:
    """Wilson's interval for the proportion of `hits`, at their effective sample size."""
    effective_count = len(hits) / design_effect(hits.astype("f8"), units)
    return wilson(float(hits.mean()), effective_count)


def gain(tested: int, right: int, alone: int, gained: int | None, effect: float = 1) -> Interval:
    """Bonett and Price's interval (2012) for the paired difference (right - alone) / tested.

    `gained` counts the samples that are right, but wrong when training alone. If it is unknown,
    the largest possible count gives the widest interval. `effect` is the design effect.
    """
    if gained is None:
        gained = min(right, tested - alone)
    lost = gained - right + alone
    count = tested / effect + 2
    p_gained = (gained / effect + 1) / count
    p_lost = (lost / effect + 1) / count
    difference = p_gained - p_lost
    half_width = Z * ((p_gained + p_lost - difference**2) / count) ** 0.5
    return max(difference - half_width, -1.0), min(difference + half_width, 1.0)


def auc(scores: Array, positive: Array, units: Array) -> tuple[float, Interval]:
    """The area under the ROC curve, and its interval on the logit scale.

    The variance is DeLong's (1988), clustered by unit as Obuchowski has it (1997). Where there is
    no variance to go by, the interval is Wilson's, for the units of the class that has fewer.
    """
    influence = np.zeros(len(scores))
    unit_counts = []
    for members, sign in ((~positive, -1), (positive, 1)):
        member_scores = sign * scores[members]
        other_scores = np.sort(sign * scores[~members])
        beaten = np.searchsorted(other_scores, member_scores, "left")
        beaten_or_tied = np.searchsorted(other_scores, member_scores, "right")
        placements = (beaten + beaten_or_tied) / 2 / len(other_scores)
        area = float(np.mean(placements))  # the same from either class
        unit_count = len(np.unique(units[members]))
        unit_counts.append(unit_count)
        correction = (unit_count / max(unit_count - 1, 1)) ** 0.5
        influence[members] = (placements - area) / len(member_scores) * correction
    standard_error = float(np.linalg.norm(np.bincount(units, influence)))
    fewest_units = min(unit_counts)
    if fewest_units < 2 or standard_error < 1e-12:
        return area, wilson(area, fewest_units)
    half_width = stdtrit(fewest_units - 1, 0.975) * standard_error / (area * (1 - area))
    return area, (float(expit(logit(area) - half_width)), float(expit(logit(area) + half_width)))
