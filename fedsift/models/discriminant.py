"""Linear discriminant analysis with a shrunk covariance, for few samples in many dimensions."""

from typing import Literal, Self

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling

SHRINKAGE = 0.05
"""The share of the mean variance that is added to every dimension's."""
DEGREES_OF_FREEDOM = 4.0
MOST_EXPONENT = 25.0
"""Caps (width + degrees) / 2, since an embedding has far fewer free dimensions than its width."""


class Discriminant(Record):
    """Scores class c by the log-likelihood of a multivariate Student's t:

        score[c] = -exponent * log(degrees_of_freedom + mahalanobis(x, means[c])^2 / radii[c])

    Unlike a normal density, that does not grow overconfident on a sample that is far from
    everything, so no one modality can shout down the others.
    """

    kind: Literal["discriminant"] = "discriminant"
    means: Finite
    """(classes, width). With several labels a last row, which each is judged against, is of all."""
    radii: Finite
    """Each class's squared distances are divided by this. Zero: the class has no mean."""
    basis: Finite
    """(rank, width). With `floor`, the inverse covariance: (I - basis' basis) / floor."""
    floor: float
    exponent: float
    degrees_of_freedom: float
    multi_label: bool

    @classmethod
    def fit(cls, features: Array, targets: Array, labels: Labelling) -> Self:
        """Fit to features at any scale."""
        features = features.astype("f8")
        members = sparse.csr_array(targets).astype("f8")
        counts = members.sum(axis=0)
        means = members.T @ features / np.maximum(counts, 1)[:, None]
        overall_mean = features.sum(axis=0) / max(len(features), 1)
        variance = float(features.var(axis=0).mean()) if len(features) else 0.0

        residuals = features  # made in place, since it can be large
        labels_each = members.sum(axis=1)[:, None]
        for rows in chunks.batches(*features.shape):
            class_mean = members[rows] @ means / np.maximum(labels_each[rows], 1)
            residuals[rows] -= np.where(labels_each[rows], class_mean, overall_mean)
        residuals /= np.sqrt(max(len(residuals) - int(np.count_nonzero(counts)), 1))

        radii = (counts > 0).astype("f8")
        if not labels.exclusive:
            means = np.r_[means, overall_mean[None]]
            radii = np.r_[radii, 1]
        width = features.shape[1]
        floor = SHRINKAGE * (np.vdot(residuals, residuals) / width)
        floor = max(floor, 1e-3 * variance) if floor else variance or 1.0
        return cls(
            means=means.astype("f4"),
            radii=radii,
            basis=_woodbury(residuals, floor).astype("f4"),
            floor=floor,
            exponent=min(MOST_EXPONENT, (width + DEGREES_OF_FREEDOM) / 2),
            degrees_of_freedom=DEGREES_OF_FREEDOM,
            multi_label=not labels.exclusive,
        )

    def apply(self, values: Array) -> Array:
        """Logits. A class without a mean gets a middling one, which leaves it to other experts."""
        known = self.radii > 0
        if not known.any():
            return np.zeros((len(values), len(known)), "f4")
        scores = -self.exponent * np.log(self.degrees_of_freedom + self.distances(values))
        if self.multi_label:
            return np.asarray((scores - scores[:, -1:])[:, :-1] * known[:-1], "f4")
        return np.asarray((scores - scores[:, known].mean(axis=1, keepdims=True)) * known, "f4")

    def distances(self, values: Array) -> Array:
        """(samples, means): squared, and over each mean's radius."""
        points = values.astype("f8")
        means = self.means.astype("f8")
        along_basis = _squared_distances(points @ self.basis.T, means @ self.basis.T)
        distances = (_squared_distances(points, means) - along_basis).clip(0) / self.floor
        return np.asarray(distances / np.where(self.radii > 0, self.radii, 1))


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
