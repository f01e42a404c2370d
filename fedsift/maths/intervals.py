"""95 % intervals for shares, gains and areas under ROC curves.

Samples of one patient are right or wrong together. So each sample has the number of its *unit*,
and variances are of the units' totals.
"""

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from fedsift.common.records import Array

Interval = tuple[float, float]
Z = float(ndtri(0.975))


def wilson(share: float, count: float) -> Interval:
    """Wilson's score interval (1927). For 7 of 13 it is 0.29 to 0.77."""
    pull = Z**2 / count
    half = (pull * (share * (1 - share) + pull / 4)) ** 0.5
    low, high = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return float(low) if share else 0.0, float(high) if share < 1 else 1.0


def design_effect(values: Array, units: Array) -> float:
    """How many samples are worth one independent sample, for the mean of these values.

    As in Korn and Graubard (1998), it grows by (t / z)^2 since few units estimate it roughly. If
    the values are all alike, each unit is taken to be one sample repeated.
    """
    sizes = np.unique(units, return_counts=True)[1]
    if len(sizes) == len(values):
        return 1.0
    gaps = values - values.mean()
    if len(sizes) == 1 or not gaps.any():
        return float(sizes @ sizes / len(values))
    effect = _squared_totals(gaps, units) / (gaps @ gaps)
    return float(min(max(effect, 1) * (stdtrit(len(sizes) - 1, 0.975) / Z) ** 2, len(values)))


def share(hits: Array, units: Array) -> Interval:
    return wilson(float(hits.mean()), len(hits) / design_effect(1.0 * hits, units))


def gain(tested: int, right: int, alone: int, gained: int | None, effect: float = 1) -> Interval:
    """Of (right - alone) / tested, by Bonett and Price's interval for paired shares (2012).

    `gained` samples are right, and wrong alone. If that is unknown, as many as can be.
    """
    gained = min(right, tested - alone) if gained is None else gained
    count = tested / effect + 2
    up, down = ((each / effect + 1) / count for each in (gained, gained - right + alone))
    half = Z * ((up + down - (up - down) ** 2) / count) ** 0.5
    return max(up - down - half, -1.0), min(up - down + half, 1.0)


def auc(scores: Array, positive: Array, units: Array) -> tuple[float, Interval]:
    """DeLong's variance (1988), by units as Obuchowski has it (1997), on the logit scale.

    Where there is no variance to go by, it is a share of the smaller side's units.
    """
    influence, sides = np.zeros(len(scores)), []
    for side, sign in ((~positive, -1), (positive, 1)):
        others, own = np.sort(sign * scores[~side]), sign * scores[side]
        places = sum(np.searchsorted(others, own, end) for end in ("left", "right"))
        area = float(np.mean(wins := places / 2 / len(others)))
        sides.append(count := len(np.unique(units[side])))
        influence[side] = (wins - area) / len(own) * (count / max(count - 1, 1)) ** 0.5
    deviation = float(np.linalg.norm(np.bincount(units, influence)))
    if min(sides) < 2 or deviation < 1e-12:
        return area, wilson(area, min(sides))
    half = stdtrit(min(sides) - 1, 0.975) * deviation / (area * (1 - area))
    return area, (float(expit(logit(area) - half)), float(expit(logit(area) + half)))


def _squared_totals(gaps: Array, units: Array) -> float:
    totals, count = np.bincount(units, gaps), len(np.unique(units))
    return float(totals @ totals * count / (count - 1))
