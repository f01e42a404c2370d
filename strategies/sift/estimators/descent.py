"""From summed gradients to the pooled model's coefficients, by L-BFGS from a rough curvature.

Where the summed gradient is zero the model is that of the pooled rows, whatever curvature led
there. So the Hessian is only taken to be the Kronecker product of the terms' second moments and the
link's curvature (Martens and Grosse 2015), and each pair of gradients corrects it. Coefficients are
(terms, outputs), and the first term is the intercept.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from strategies.sift import config


class Evaluation(NamedTuple):
    """The summed loss and its derivatives at one point, without the penalty."""

    point: Array
    loss: float
    gradient: Array
    curvature: Array
    """(outputs, outputs)"""
    squared_rows: float = 0
    """If the loss is half a squared error, whose variance is unknown: of how many rows."""


class Inverse(NamedTuple):
    """The inverse of the rough Hessian with the penalty, along its eigenvectors."""

    term_axes: Array
    output_axes: Array
    shrinking: Array
    """(terms, outputs): the share of each direction's precision that is the penalty's."""
    roots: Array
    """Of the penalties, by which the terms are scaled."""

    def times(self, gradient: Array) -> Array:
        rotated = self.term_axes.T @ (gradient / self.roots) @ self.output_axes
        return self.term_axes @ (rotated * self.shrinking) @ self.output_axes.T / self.roots

    def for_each_row(self, matrix: Array, residuals: Array) -> Array:
        """x' inverse (x r'), for each row x of terms and its residuals r."""
        leverages = (matrix @ (self.term_axes / self.roots)) ** 2 @ self.shrinking
        return (leverages * (residuals @ self.output_axes)) @ self.output_axes.T

    def errors(self, matrix: Array, outputs: Array) -> Array:
        """The standard error of x' coefficients c, for each row x of terms and the vector c."""
        along_terms = (matrix @ (self.term_axes / self.roots)) ** 2
        return np.sqrt(along_terms @ self.shrinking @ (outputs @ self.output_axes) ** 2)

    def fixed(self) -> Array:
        """For each term, how many of its coefficients the data fix."""
        return self.term_axes**2 @ (1 - self.shrinking).sum(axis=1)


class Descent:
    def __init__(self, start: Array, moments: Array, kinds: Array) -> None:
        """`kinds` has 0 for the intercept, and one number for all terms that share a penalty."""
        self.point = start
        """The best guess, at which the next gradient is wanted."""
        self.converged = False
        self.history: list[Evaluation] = []
        self.noise_share = 0.0
        """How much of the gradient's variance is added noise, and not sampling."""
        self.dispersion = 1.0
        """The loss over the negative log-likelihood."""
        self._moments, self._kinds = moments, kinds
        self._strengths = np.r_[config.LEAST_PENALTY, np.full(kinds.max(), config.USUAL_PENALTY)]
        self._longest_step = config.LONGEST_STEP

    @property
    def penalties(self) -> Array:
        """(terms, 1): the precision of each coefficient's prior. Noise calls for more."""
        return self._strengths[self._kinds, None] * self.dispersion / (1 - self.noise_share)

    def take(self, latest: Evaluation, noise: float = 0.0) -> None:
        """Step on from the best point so far. `noise` is its deviation in the gradient."""
        self.history.append(latest)
        best = min(self.history, key=self._objective)
        if best is not latest:
            self._longest_step /= 2
        sampling = np.trace(best.curvature) / len(best.curvature) * self._moments.diagonal().mean()
        self.noise_share = min(noise**2 / (noise**2 + sampling + 1e-12), 0.999)

        inverse = self.inverse(best.curvature)
        if rows := best.squared_rows:
            degrees_of_freedom = max(rows - inverse.fixed().sum(), rows / 2)
            self.dispersion = max(2 * best.loss / degrees_of_freedom, config.LEAST_DISPERSION)
            inverse = self.inverse(best.curvature)
        self._by_evidence(best.point + self._step(best, inverse, noise), inverse.fixed())
        step = self._step(best, self.inverse(best.curvature), noise)
        self.point = best.point + step
        gain = -np.vdot(step, best.gradient + self.penalties * best.point) / 2
        self.converged = best is latest and gain < config.LEAST_GAIN * step.size * self.dispersion

    def inverse(self, curvature: Array) -> Inverse:
        roots = np.sqrt(self.penalties.clip(1e-9))
        of_terms, term_axes = np.linalg.eigh(self._moments / roots / roots.T)
        of_outputs, output_axes = np.linalg.eigh(curvature)
        shrinking = 1 / (1 + np.outer(of_terms.clip(0), of_outputs.clip(1e-3)))
        return Inverse(term_axes, output_axes, shrinking, roots)

    def _objective(self, evaluation: Evaluation) -> float:
        return evaluation.loss + float((self.penalties * evaluation.point**2).sum()) / 2

    def _step(self, origin: Evaluation, inverse: Inverse, noise: float) -> Array:
        """The two-loop recursion. A pair of gradients that differ only by noise is left out."""
        pairs = []
        for before, after in pairwise(self.history):
            moved, changed = after.point - before.point, after.gradient - before.gradient
            is_clear = np.sqrt(np.mean(changed**2)) > config.CLEAR_CHANGE * noise
            if is_clear and np.vdot(moved, changed) > 0:
                pairs.append((moved, changed + self.penalties * moved))

        direction = origin.gradient + self.penalties * origin.point
        shares = []
        for moved, changed in reversed(pairs):
            shares.append(np.vdot(moved, direction) / np.vdot(moved, changed))
            direction = direction - shares[-1] * changed
        direction = inverse.times(direction)
        if pairs:  # the latest shows by how much the rough curvature is off in all
            moved, changed = pairs[-1]
            direction *= np.vdot(moved, changed) / np.vdot(changed, inverse.times(changed))
        for (moved, changed), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - np.vdot(changed, direction) / np.vdot(moved, changed)) * moved

        length = np.sqrt(abs(np.vdot(direction, self._moments @ direction)) / direction.shape[1])
        return -direction * min(1, self._longest_step / max(length, 1e-12))

    def _by_evidence(self, point: Array, fixed: Array) -> None:
        """MacKay's rule: a penalty is the number of fixed coefficients over their sum of squares.

        One more coefficient of the usual size keeps it finite.
        """
        counts = np.bincount(self._kinds, fixed)
        squares = np.bincount(self._kinds, (point**2).sum(axis=1))
        self._strengths[1:] = ((counts + 1) / (squares + 1 / config.USUAL_PENALTY))[1:]
