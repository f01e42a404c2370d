"""A site's Gaussian for one modality: the federation's sums as a prior, and its own as data.

The model is probabilistic LDA (Ioffe 2006) with sites as the random effect. For class c at a site,

    x = usual[c] + offset + deviation[c] + noise

The noise has the covariance W. The site's offset, common to its classes, and each class's deviation
share the covariance B between sites. In a basis where W is the identity and B is diagonal, every
dimension is its own small problem. So a class with many samples here has the site's own mean, and
one with none has the federation's, moved by the site's offset, and a wider variance.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh

from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.models.sift import Gaussian
from fedsift.schema.frame import floored
from fedsift.values import Pooled
from strategies.sift import factors
from strategies.sift.sums import Sums

SHRINKAGE = 0.02
HARDNESS = 0.1
"""W's diagonal grows by SHRINKAGE + HARDNESS * (variance within / between classes) * width / n.
The closer the classes lie, the more of what separates their means is sampling noise."""
SEVERAL_SHRINKAGE = 0.1
"""With several labels W holds the signal too. This grows by (width / n)^1.5 once n is less."""
OWN_SCATTER, OWN_SCATTER_HALF = 0.5, 100.0
"""The weight of the site's own scatter in W rises to the first, and is half that at the second."""
BETWEEN, BETWEEN_FLOOR = 0.7, 8.0
"""B is scaled by the first. The second, over B's degrees of freedom, is added to every direction
as a share of the mean, since few sites show few of the ways in which sites can differ."""
OFFSET = 0.3
"""The share of B that is common to a site's classes."""
CORRELATED = 0.2
"""The share of B that more samples do not average out, as they come from a few sessions."""


@dataclass(frozen=True)
class Prior:
    """`Pooled`, with its matrices unpacked."""

    counts: Array
    means: Array
    support: Array
    within: Array
    freedom: float
    between: Array

    @classmethod
    def of(cls, pooled: Pooled | None, classes: int, width: int) -> Self:
        if pooled is None:
            none, square = np.zeros(classes), np.zeros((width, width))
            return cls(none, np.zeros((classes, width)), none, square, 0, square)
        within, between = factors.matrix(pooled.within), factors.matrix(pooled.between)
        return cls(pooled.counts, pooled.means, pooled.support, within, pooled.freedom, between)


def joined(prior: Prior, own: Sums, sent: Pooled | None) -> Pooled:
    """The others' sums, as `sent`, with the site's own as one more site."""
    support, freedom = prior.support + (own.counts > 0), prior.freedom + own.freedom
    means = prior.support[:, None] * prior.means + own.means
    if sent and own.freedom < prior.freedom:  # it would change little, and costs a factoring
        within = sent.within
    else:
        scatter = prior.freedom * prior.within + own.scatter
        within = factors.factor(scatter / max(freedom, 1), len(scatter))
    return Pooled(
        counts=(prior.counts + own.counts).astype("f4"),
        means=(means / np.maximum(support, 1)[:, None]).astype("f4"),
        support=support.astype("f4"),
        within=within,
        freedom=freedom,
        between=sent.between if sent else factors.factor(np.diag(within.diagonal), 0),
    )


class Axes(NamedTuple):
    basis: Array
    """(width, width), with basis' W basis = I"""
    spread: Array
    """The diagonal of basis' B basis"""


def axes(prior: Prior, own: Sums, labels: Labelling) -> Axes:
    freedom = max(own.freedom + prior.freedom, 1)
    share = max(OWN_SCATTER * own.freedom / (own.freedom + OWN_SCATTER_HALF), own.freedom / freedom)
    within = (1 - share) * prior.within + share * own.scatter / max(own.freedom, 1)
    counts = prior.counts + own.counts
    centres = np.where(prior.support[:, None] > 0, prior.means, own.means)
    apart = np.average((centres - counts @ centres / counts.sum()) ** 2, axis=0, weights=counts)
    noise = within.diagonal() + prior.between.diagonal()
    unit = floored(noise if noise.sum() > 1e-6 * apart.sum() else apart)  # one sample a class
    hardness = min(np.sum(within.diagonal() / unit) / (np.sum(apart / unit) + 1e-9), 1e3)
    shrinkage = SHRINKAGE + HARDNESS * hardness * len(unit) / freedom
    if not labels.exclusive:
        shrinkage = SEVERAL_SHRINKAGE * max(len(unit) / freedom, 1) ** 1.5
    within = within + np.diag(shrinkage * unit)
    spread, basis = eigh(prior.between.astype("f4"), within.astype("f4"), driver="gvd")
    floor = BETWEEN_FLOOR / max((prior.support - 1).clip(0).sum(), 1)
    return Axes(basis, BETWEEN * (spread.clip(0) + floor * spread.clip(0).mean()) + 1e-9)


def gaussian(
    prior: Prior, axes: Axes, counts: Array, means: Array, apart: bool = False
) -> Gaussian:
    """The posterior of each class's mean, given `counts` samples with these `means` at the site.

    A site that stands `apart` from the federation keeps its own means as they are.
    """
    basis, spread = axes
    usual, support = prior.means.astype("f8") @ basis, prior.support[:, None]
    # Prior variance of usual + deviation: the deviation's, and the error of the federation's mean.
    deviation = spread * (1 - OFFSET + 1 / np.maximum(support, 1))
    informative = (support > 0) & ~(apart & (counts > 0))[:, None]
    deviation = np.where(informative, deviation + 1 / np.maximum(prior.counts, 1)[:, None], 1e9)
    gaps = means @ basis - usual
    precision = 1 / (deviation + CORRELATED * spread + 1 / np.maximum(counts, 1e-12)[:, None])
    offset_variance = 1 / (1 / (OFFSET * spread) + precision.sum(axis=0))
    offset, own = offset_variance * (precision * gaps).sum(axis=0), deviation * precision
    variances = 1 + (1 - own) * deviation + (1 - own) ** 2 * offset_variance
    known = (prior.support > 0) | (counts > 0)
    return Gaussian(
        basis=basis,
        means=(usual + offset + own * (gaps - offset)).astype("f4"),
        variances=np.where(known[:, None], variances, 1).astype("f4"),
        known=known,
    )
