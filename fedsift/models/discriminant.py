"""Linear discriminant analysis from class means: the experts of weighted fusion."""

from typing import Self

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling
from fedsift.values import HeadStart

SHRINKAGE = 0.05
"""The share of the mean variance that is added to every dimension's."""
OWN_SHARE = 0.8
"""The weight of a site's own class mean against its group's, once it has many samples."""
UNSEEN_INFLATION = 0.25
"""How much further from its mean a sample lies when only other sites have seen its class,
if all variance lies between sites."""
MOST_EXPONENT = 25.0
"""Caps (width + degrees) / 2, since an embedding has far fewer free dimensions than its width."""
DEGREES_OF_FREEDOM = 4.0


class Discriminant(Record):
    """Scores class c by the log-likelihood of a multivariate Student's t:

        score[c] = -(width + degrees) / 2 * log(degrees + mahalanobis(x, means[c])^2 / radii[c])

    Unlike a Gaussian's, it does not grow overconfident on a
    sample that is far from everything, so no one modality can shout down the others.
    """

    means: Finite
    """(classes, width)"""
    radii: Finite
    """Each class's squared distances are divided by this. Zero: the class has no mean."""
    basis: Finite
    """(rank, width). With `floor`, the inverse covariance: (I - basis' basis) / floor."""
    floor: float

    @classmethod
    def fit(
        cls, features: Array, targets: Array, labels: Labelling, shared: HeadStart | None = None
    ) -> Self:
        """From a site's samples at any scale; or standardised, with its group's head start."""
        features, members = features.astype("f8"), sparse.csr_array(targets).astype("f8")
        counts = members.sum(axis=0)
        means = members.T @ features / np.maximum(counts, 1)[:, None]
        centre = features.sum(axis=0) / max(len(features), 1)
        held = members.sum(axis=1)[:, None]
        unit = float(features.var(axis=0).mean()) if len(features) else 0.0
        factor = features  # from here on it is the residuals, since it can be large
        for rows in chunks.batches(*features.shape):
            own_mean = members[rows] @ means / np.maximum(held[rows], 1)
            factor[rows] -= np.where(held[rows], own_mean, centre)
        factor /= np.sqrt(max(len(factor) - int((counts > 0).sum()), 1))
        radii, rest = (counts > 0).astype("f8"), 0.0
        if shared is not None:
            unit = 1.0
            effective = counts * shared.individuality
            own = np.where(shared.support, OWN_SHARE * effective / (effective + 1), 1)[:, None]
            means = own * means + (1 - own) * shared.means
            centre *= own.mean()
            borrowed = (counts == 0) & (shared.support > 0)
            inflation = UNSEEN_INFLATION * shared.individuality * labels.exclusive
            radii[borrowed] = 1 + inflation * (1 + 1 / shared.support[borrowed])
            factor, rest = np.r_[factor, shared.spread * shared.scales[:, None]], shared.rest
        if not labels.exclusive:  # each class is judged against the mean of all samples
            means, radii = np.r_[means, centre[None]], np.r_[radii, 1]
        floor = rest + SHRINKAGE * (rest + np.vdot(factor, factor) / factor.shape[1])
        floor = max(floor, 1e-3 * unit) if floor else unit or 1.0
        basis = _woodbury(factor, floor)
        return cls(means=means.astype("f4"), radii=radii, basis=basis.astype("f4"), floor=floor)

    @property
    def exponent(self) -> float:
        return float(min(MOST_EXPONENT, (self.means.shape[1] + DEGREES_OF_FREEDOM) / 2))

    def scores(self, features: Array, labels: Labelling) -> Array:
        """Logits. A class without a mean gets a middling one, which leaves it to the encoder."""
        known = self.radii > 0
        if not known.any():
            return np.zeros((len(features), len(known)), "f4")
        points, means = features.astype("f8"), self.means.astype("f8")
        along = _squared_distances(points @ self.basis.T, means @ self.basis.T)
        distances = (_squared_distances(points, means) - along).clip(0) / self.floor
        distances /= np.where(known, self.radii, 1)
        scores = -self.exponent * np.log(DEGREES_OF_FREEDOM + distances)
        if not labels.exclusive:
            return np.asarray((scores - scores[:, -1:])[:, :-1] * known[:-1], "f4")
        return np.asarray((scores - scores[:, known].mean(axis=1, keepdims=True)) * known, "f4")


def _woodbury(factor: Array, floor: float) -> Array:
    """The basis that inverts `factor' factor + floor I`, at a cost set by the smaller side."""
    rows, width = factor.shape
    if rows > width:
        factor = np.linalg.cholesky(factor.T @ factor + 1e-6 * floor * np.eye(width)).T
    if not rows:
        return factor
    gram = factor @ factor.T + floor * np.eye(len(factor))
    return solve_triangular(np.linalg.cholesky(gram), factor, lower=True)


def _squared_distances(points: Array, means: Array) -> Array:
    return (points**2).sum(1)[:, None] - 2 * points @ means.T + (means**2).sum(1)
