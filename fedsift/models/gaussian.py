"""A Gaussian head: each class has a mean and a diagonal covariance, in a basis that all share."""

from typing import Literal

import numpy as np

from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import labelling


class Gaussian(Record):
    """Scores a class by the log-density per dimension of a Student's t.

    Unlike a normal density, that does not grow overconfident far from every class, so no one
    modality can shout down the others:

        d = mean((x basis - means)^2 / variances)
        score = -(1 + tail) log(1 + d / tail) - volume mean(log variances)
    """

    kind: Literal["gaussian"] = "gaussian"
    basis: Finite
    """(width, directions)"""
    means: Finite
    variances: Finite
    """(classes, directions). With several labels, each is two classes: with it, then without."""
    known: Finite
    """Which classes have a mean."""
    multi_label: bool = False
    tail: float = 1.0
    """Student's degrees of freedom, per dimension."""
    volume: float = 0.0
    """The share of the log-determinant that counts."""
    weight: float = 1.0
    """On the scores."""

    def apply(self, values: Array) -> Array:
        """Logits. A class without a mean ties with the best, which leaves it to other experts."""
        scores = -(1 + self.tail) * np.log1p(self.distances(values) / self.tail)
        scores -= self.volume * np.log(self.variances).mean(axis=1)
        return labelling(self.multi_label).contrast(self.weight * scores, self.known)

    def distances(self, values: Array) -> Array:
        """d for each sample and class."""
        return self.distances_in_basis(values @ self.basis)

    def distances_in_basis(self, points: Array) -> Array:
        precisions = 1 / self.variances
        centre = self.means[self.known].mean(axis=0)  # or float32 would lose the differences
        points = points - centre
        means = self.means - centre
        distances = points**2 @ precisions.T - 2 * points @ (means * precisions).T
        return (distances + (means**2 * precisions).sum(axis=1)).clip(0) / means.shape[1]
