"""Setting detectors' limits so that a stated share of ordinary samples is flagged.

The limit is a quantile of held-out scores (cross-conformal, Vovk 2015). Samples are held out in
stretches, since neighbours in time are too alike. A sample is flagged if any modality is, so one
quantile is taken, of each sample's worst standardised score.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.models.unfamiliar.detector import Detector

FEWEST = 6
"""Held-out scores. With fewer, a detector keeps its rough limits."""
USUAL_SPREAD = 0.4
"""Of the logarithms of scores, until a site's own samples say otherwise."""
PRIOR_SCORES = 2
"""What that guess is worth."""
TAIL = 12
"""The most scores that a tail is fitted to."""
TAIL_POWER = 1.3
"""Between an exponential tail and a normal one."""
HALF_TRUST = 40.0
"""With this many held-out scores, the limit from them counts as much as one from elsewhere."""
_LARGEST_LOG = 30.0
"""Of a factor, so that limits fit in 32 bits."""


class Uncalibrated(NamedTuple):
    detector: Detector
    held_out: Array
    """Each sample's score from a Gaussian that was fitted without it. NaN if it has none."""
    checked: Array | bool = True
    """The classes that those are of. The others' limits are not narrowed."""


def calibrated(rough: Mapping[str, Uncalibrated], rate: float) -> dict[str, Detector]:
    """Each modality's detector. Their `held_out` scores are of the same samples."""
    factors = limit_factors({name: entry.held_out for name, entry in rough.items()}, rate)
    detectors = {}
    for name, (detector, held_out, checked) in rough.items():
        factor = factors.get(name, 1.0)
        if factor < 1:
            factor **= trust(int(np.count_nonzero(~np.isnan(held_out))), rate)
        if detector.limits is not None:
            limits = detector.limits * np.where(checked, factor, max(factor, 1.0))
            detector = detector.but(limits=limits.astype("f4"))
        detectors[name] = detector
    return detectors


def trust(count: int, rate: float) -> float:
    """The weight of a limit from so many scores. A lower rate needs more of them."""
    half = max(HALF_TRUST, 0.4 / rate)
    return count**2 / (count**2 + half**2)


def limit_factors(held_out: Mapping[str, Array], rate: float) -> dict[str, float]:
    """For each modality with enough scores, the score at which to flag."""
    centres, spreads, standardised = {}, {}, {}
    for name, scores in held_out.items():
        logs = np.log(scores + 1e-6)
        known = logs[~np.isnan(logs)]
        if len(known) < FEWEST:
            continue
        centres[name], upper = np.quantile(known, [0.5, 0.95])
        observed = (upper - centres[name]) / 1.645
        spreads[name] = np.average([observed, USUAL_SPREAD], weights=[len(known), PRIOR_SCORES])
        standardised[name] = (logs - centres[name]) / spreads[name]
    if not standardised:
        return {}

    worst = np.fmax.reduce([*standardised.values()])
    joint = threshold(worst[~np.isnan(worst)], rate)
    factors = {}
    for name, own in standardised.items():
        # Bonferroni's limit is always enough. With it, a glitch blinds no other modality.
        limit = min(joint, threshold(own[~np.isnan(own)], rate / len(standardised)))
        factors[name] = float(np.exp(min(centres[name] + limit * spreads[name], _LARGEST_LOG)))
    return factors


def threshold(scores: Array, rate: float) -> float:
    """The value that a new score exceeds with this chance. Scores are in about unit deviations.

    A new score is above the k-th largest of n with chance k / (n + 1). For a smaller rate, the k
    largest are taken to exceed the next by exponential amounts, once their distance from the median
    is raised to `TAIL_POWER`. If those amounts add up to S, then

        chance(excess > x) = (1 + x / S)^-k
    """
    count, descending = len(scores), np.sort(scores)[::-1]
    rank = rate * (count + 1)
    if rank >= 2:
        return float(np.interp(rank, np.arange(1, count + 1), descending))
    middle, tail = np.median(scores), min(TAIL, (count - 1) // 2)
    powers = (descending[: tail + 1] - middle) ** TAIL_POWER
    excess = (powers[:tail] - powers[tail]).sum() + PRIOR_SCORES
    growth = ((tail + 1) / rank) ** (1 / (tail + PRIOR_SCORES))
    return float(middle + (powers[tail] + excess * max(growth - 1, 0)) ** (1 / TAIL_POWER))
