"""A site's Gaussian for one modality: the federation's sums as a prior, and its own as data.

The model is probabilistic LDA (Ioffe 2006) with sites as the random effect. For class c at a site,

    x = usual[c] + offset + deviation[c] + noise

The noise has the covariance W. The site's offset, common to its classes, and each class's deviation
share the covariance B between sites. In a basis where W is the identity and B is diagonal, every
dimension is its own small problem. So a class with many samples here has the site's own mean, and
one with none has the federation's, moved by the site's offset, and a wider variance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh

from fedsift.common.records import Array
from fedsift.models.gaussian import Gaussian
from fedsift.schema.frame import floored
from fedsift.values import Pooled
from strategies.maths import factors
from strategies.sift import config
from strategies.sift.estimators.sums import Sums


@dataclass(frozen=True)
class UnpackedPrior:
    """`Pooled`, with its matrices in full."""

    counts: Array
    means: Array
    support: Array
    within: Array
    degrees_of_freedom: float
    between: Array

    @classmethod
    def of(cls, pooled: Pooled | None, classes: int, width: int) -> Self:
        if pooled is None:
            none, square = np.zeros(classes), np.zeros((width, width))
            return cls(none, np.zeros((classes, width)), none, square, 0, square)
        return cls(
            counts=pooled.counts,
            means=pooled.means,
            support=pooled.support,
            within=factors.matrix(pooled.within),
            degrees_of_freedom=pooled.degrees_of_freedom,
            between=factors.matrix(pooled.between),
        )


class Axes(NamedTuple):
    basis: Array
    """(width, width), with basis' W basis = I"""
    spread: Array
    """The diagonal of basis' B basis"""


@dataclass(frozen=True)
class Posterior:
    prior: UnpackedPrior
    local: Sums
    """The site's own sums."""
    axes: Axes
    multi_label: bool
    apart: bool = False
    """The others' class means mislead the site, so it keeps its own as they are."""

    @classmethod
    def of(cls, prior: UnpackedPrior, local: Sums, multi_label: bool) -> Self:
        return cls(prior, local, _axes(prior, local, multi_label), multi_label)

    def with_sums(self, local: Sums, refit_axes: bool) -> Self:
        axes = _axes(self.prior, local, self.multi_label) if refit_axes else self.axes
        return replace(self, local=local, axes=axes)

    def gaussian(self) -> Gaussian:
        """The posterior of each class's mean, and the variance of a new sample about it."""
        prior, counts = self.prior, self.local.counts
        basis, spread = self.axes
        usual = prior.means.astype("f8") @ basis
        support = prior.support[:, None]

        # The prior variance of usual + deviation: the deviation's, and the error of the usual mean.
        deviation = spread * (1 - config.SITE_OFFSET + 1 / np.maximum(support, 1))
        deviation = deviation + 1 / np.maximum(prior.counts, 1)[:, None]
        informative = (support > 0) & ~(self.apart & (counts > 0))[:, None]
        deviation = np.where(informative, deviation, 1e9)

        gaps = self.local.means @ basis - usual
        sampling = 1 / np.maximum(counts, 1e-12)[:, None]
        correlated = config.CORRELATED + config.NEIGHBOURS * sampling
        precision = 1 / (deviation + correlated * spread + sampling)
        offset_variance = 1 / (1 / (config.SITE_OFFSET * spread) + precision.sum(axis=0))
        offset = offset_variance * (precision * gaps).sum(axis=0)
        local_share = deviation * precision
        variances = 1 + (1 - local_share) * deviation + (1 - local_share) ** 2 * offset_variance
        known = (prior.support > 0) | (counts > 0)
        most_weight = config.MULTI_LABEL_WEIGHT if self.multi_label else 1.0
        return Gaussian(
            basis=basis,
            means=(usual + offset + local_share * (gaps - offset)).astype("f4"),
            variances=np.where(known[:, None], variances, 1).astype("f4"),
            known=known,
            multi_label=self.multi_label,
            tail=config.TAIL,
            volume=0.0 if self.multi_label else config.VOLUME,
            weight=min(most_weight, len(basis) / (2 * config.SHARPNESS)),
        )

    def within(self) -> Array:
        """The covariance within classes, from the prior and the site together."""
        prior, local = self.prior, self.local
        scatter = prior.degrees_of_freedom * prior.within + local.scatter
        return scatter / max(prior.degrees_of_freedom + local.degrees_of_freedom, 1)

    def as_prior(self, received: Pooled | None) -> Pooled:
        """The prior as it was `received`, with this site as one more."""
        prior, local = self.prior, self.local
        support = prior.support + (local.counts > 0)
        means = prior.support[:, None] * prior.means + local.means
        if received and local.degrees_of_freedom < prior.degrees_of_freedom:
            within = received.within  # it would change little, and costs a factoring
        else:
            within = factors.factor(self.within(), len(prior.within))
        return Pooled(
            counts=(prior.counts + local.counts).astype("f4"),
            means=(means / np.maximum(support, 1)[:, None]).astype("f4"),
            support=support.astype("f4"),
            within=within,
            degrees_of_freedom=prior.degrees_of_freedom + local.degrees_of_freedom,
            between=received.between if received else factors.factor(np.diag(within.diagonal), 0),
            wide=received.wide if received else None,
        )


def _axes(prior: UnpackedPrior, local: Sums, multi_label: bool) -> Axes:
    local_degrees = local.degrees_of_freedom
    degrees = max(local_degrees + prior.degrees_of_freedom, 1)
    share = config.LOCAL_SCATTER * local_degrees / (local_degrees + config.LOCAL_SCATTER_HALF)
    share = max(share, local_degrees / degrees)
    within = (1 - share) * prior.within + share * local.scatter / max(local_degrees, 1)

    counts = prior.counts + local.counts
    centres = np.where(prior.support[:, None] > 0, prior.means, local.means)
    overall_mean = counts @ centres / counts.sum()
    of_classes = np.average((centres - overall_mean) ** 2, axis=0, weights=counts)
    of_noise = within.diagonal() + prior.between.diagonal()
    has_noise = of_noise.sum() > 1e-6 * of_classes.sum()  # one sample a class shows none
    variances = floored(of_noise if has_noise else of_classes)

    width = len(variances)
    if multi_label:
        growth = max(width / degrees, 1) ** config.MULTI_LABEL_POWER
        shrinkage = config.MULTI_LABEL_SHRINKAGE * growth
    else:
        hardness = np.sum(within.diagonal() / variances) / (np.sum(of_classes / variances) + 1e-9)
        shrinkage = config.SHRINKAGE + config.HARDNESS * min(hardness, 1e3) * width / degrees
    ratios = of_classes / variances + 1e-9
    relevance = np.sqrt(ratios / ratios.mean() + config.LEAST_RELEVANCE)
    within = within + np.diag(shrinkage * variances / relevance)

    spread, basis = eigh(prior.between.astype("f4"), within.astype("f4"), driver="gvd")
    spread = spread.clip(0)
    floor = config.BETWEEN_FLOOR / max((prior.support - 1).clip(0).sum(), 1)
    return Axes(basis, config.BETWEEN_SCALE * (spread + floor * spread.mean()) + 1e-9)
