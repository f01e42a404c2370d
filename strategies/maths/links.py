"""Links: how an additive model's scores meet the labels. Its fitting knows nothing else of them."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import helmert

from fedsift.common.records import Array
from fedsift.maths.cox import PartialLikelihood
from fedsift.maths.labelling import Labelling
from fedsift.models.layers import LARGEST_EXPONENT


class Derivatives(NamedTuple):
    """Of each row's loss, by its scores."""

    losses: Array
    residuals: Array
    """(rows, outputs): the gradients"""
    variances: Array
    """(rows,): the traces of the Hessians"""
    curvature: Array
    """(outputs, outputs): the weighted sum of the Hessians"""


class Link(Protocol):
    outputs: int
    to_logits: Array
    """(outputs, what an expert gives)"""

    def derivatives(self, scores: Array, targets: Array, weights: Array) -> Derivatives: ...


class ClassLink:
    """The softmax, or with several labels a sigmoid for each."""

    def __init__(self, labels: Labelling, classes: int) -> None:
        self.labels = labels
        self.to_logits: Array = helmert(classes) if labels.exclusive else np.eye(classes)
        """(outputs, classes). A softmax needs one output fewer than it has classes."""
        self.outputs = len(self.to_logits)

    def derivatives(self, scores: Array, targets: Array, weights: Array) -> Derivatives:
        chances = self.labels.probabilities(scores @ self.to_logits)
        variances = chances * (1 - chances)
        if self.labels.exclusive:
            given = np.where(targets, chances, 1)
            curvature = np.diag(weights @ chances) - (chances.T * weights) @ chances
        else:
            given = np.where(targets, chances, 1 - chances)
            curvature = np.diag(weights @ variances)
        return Derivatives(
            losses=-np.log(given.clip(1e-300)).sum(axis=1),
            residuals=(chances - targets) @ self.to_logits.T,
            variances=variances.sum(axis=1),
            curvature=self.to_logits @ curvature @ self.to_logits.T,
        )


class NumberLink:
    """Squared error, in deviations of the label. Targets are as `Samples.truth` has them."""

    outputs, to_logits = 1, np.eye(1)

    def __init__(self, mean: float, deviation: float) -> None:
        self.mean, self.deviation = mean, deviation

    def derivatives(self, scores: Array, targets: Array, weights: Array) -> Derivatives:
        residuals = scores - (targets[:, :1] - self.mean) / self.deviation
        curvature = np.full((1, 1), weights.sum())
        return Derivatives(residuals[:, 0] ** 2 / 2, residuals, np.ones(len(scores)), curvature)


class LogLink(NumberLink):
    """The same error, for a label whose mean is multiplied by each term:

        label = mean * exp(rate * score),  rate = deviation / mean

    Near a score of zero it is the plain link. The variances are Gauss and Newton's.
    """

    @property
    def rate(self) -> float:
        return self.deviation / self.mean

    def derivatives(self, scores: Array, targets: Array, weights: Array) -> Derivatives:
        slopes = np.exp((self.rate * scores).clip(max=LARGEST_EXPONENT))
        errors = (self.mean * slopes - targets[:, :1]) / self.deviation
        variances = slopes[:, 0] ** 2
        curvature = np.full((1, 1), weights @ variances)
        return Derivatives(errors[:, 0] ** 2 / 2, errors * slopes, variances, curvature)


class CoxLink:
    """Cox's partial likelihood, with the rows as one stratum. It takes no weights.

    Its Hessian is not a sum over rows. The variances are those of the Poisson model that has the
    same gradient.
    """

    outputs, to_logits = 1, np.eye(1)

    def derivatives(self, scores: Array, targets: Array, weights: Array) -> Derivatives:
        times, events = targets.T
        likelihood = PartialLikelihood(scores[:, 0], times, events)
        expected = likelihood.expected
        residuals = (expected - events)[:, None]
        return Derivatives(likelihood.losses, residuals, expected, np.full((1, 1), events.sum()))
