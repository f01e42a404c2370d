"""What is normal at a site: one Gaussian, which borrows from the fleet as far as it must.

With n samples of its own, a site gives the fleet's covariance the weight

    w = BORROWED / (BORROWED + n)

Correlations are mixed in that proportion. Variances are mixed by their logarithms, and only as far
as chance could have put the site's own off, since one noisy machine can make the fleet's a thousand
times a quiet one's. The mean is a random effect, as in `posterior.py`, so with no samples the
Gaussian is as wide as the whole fleet. Some of that width stays while w is large: a channel in
which machines differ, such as a temperature, is likely to move in this one too.
"""

import numpy as np
from scipy.linalg import eigh

from fedsift.common.records import Array
from fedsift.models.gaussian import Gaussian
from strategies.sift import config
from strategies.sift.estimators.posterior import UnpackedPrior


def gaussian_of(points: Array, fleet: UnpackedPrior | None) -> Gaussian:
    """`fleet` has one class. There must be a fleet, or else two points."""
    count, width = points.shape
    mean = points.sum(axis=0, dtype="f8") / max(count, 1)
    gaps = points - mean
    within = _within(gaps.T @ gaps, max(count - 1, 0), fleet)

    deviations = np.sqrt(within.diagonal())
    outer = np.outer(deviations, deviations)
    between = fleet.between / outer if fleet else np.eye(width)
    spread, basis = eigh(between.astype("f8"), within / outer)
    basis /= deviations[:, None]

    # Along each direction the noise has a variance of one, and sites' means have `spread`.
    usual = fleet.means[0] if fleet else mean
    spread = spread.clip(0) + config.LEAST_SPREAD if fleet else np.full(width, 1e9)
    own_share = count * spread / (count * spread + 1)
    centre = usual @ basis + own_share * ((mean - usual) @ basis)
    unseen = config.UNSEEN_RANGE * _borrowed_share(max(count - 1, 0), fleet) ** 2
    variances = 1 + np.maximum(1 - own_share, unseen) * spread
    return Gaussian(
        basis=basis.astype("f4"),
        means=centre[None].astype("f4"),
        variances=variances[None].astype("f4"),
        known=np.ones(1, bool),
    )


def _within(scatter: Array, degrees: int, fleet: UnpackedPrior | None) -> Array:
    """The covariance of a site's samples about its mean."""
    own = scatter / max(degrees, 1)
    variances, correlations, evidence = own.diagonal(), _correlations(own), float(degrees)
    if fleet:
        weight = _borrowed_share(degrees, fleet)
        usual = _with_floor(fleet.within.diagonal())
        if degrees:
            variances = variances + weight**2 * usual / config.QUIETEST
            by_chance = np.exp(3 * np.sqrt(2 / degrees))
            usual = usual.clip(variances / by_chance, variances * by_chance)
        variances = variances ** (1 - weight) * usual**weight
        correlations = (1 - weight) * correlations + weight * _correlations(fleet.within)
        evidence += min(config.BORROWED, fleet.degrees_of_freedom)

    width = len(own)
    shrinkage = config.NORMAL_SHRINKAGE + config.NORMAL_HARDNESS * width / max(evidence, 1)
    deviations = np.sqrt(_with_floor(variances))
    return (correlations + shrinkage * np.eye(width)) * np.outer(deviations, deviations)


def _borrowed_share(degrees: int, fleet: UnpackedPrior | None) -> float:
    if not fleet:
        return 0.0
    worth = min(config.BORROWED, max(fleet.degrees_of_freedom, 1))
    return worth / (worth + degrees)


def _correlations(covariance: Array) -> Array:
    deviations = np.sqrt(_with_floor(covariance.diagonal()), dtype="f8")
    correlations = covariance / np.outer(deviations, deviations)
    np.fill_diagonal(correlations, 1)
    return correlations


def _with_floor(variances: Array) -> Array:
    """A dimension that never moved may move by a hundredth of the usual deviation."""
    return np.asarray(variances + 1e-4 * np.median(variances) + 1e-8)
