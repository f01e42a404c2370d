"""Ridge regression and ridge Cox regression, with the penalty that does best on held-out rows."""

from collections.abc import Iterator

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import FOLDS
from fedsift.maths.cox import PartialLikelihood
from fedsift.models.fusion import minimise
from fedsift.models.layers import Affine, Layer, Standardise
from fedsift.schema import frame
from fedsift.values import Moments

PENALTIES = 10.0 ** np.arange(-1, 5.1, 0.5)
COX_PENALTIES = (1000.0, 100.0, 30.0, 10.0, 3.0)


def held_out(count: int) -> Iterator[Array]:
    """Each fold as a mask. It is a stretch, since neighbours in time are too alike."""
    folds = np.arange(count) * FOLDS // max(count, 1)
    return (folds == fold for fold in range(min(FOLDS, count)) if count > 1)


def ridge(features: Array, numbers: Array) -> tuple[list[Layer], Array]:
    """The fit, and each row's prediction without its fold. Features may have gaps."""
    scale, values = _standardised(features)
    predictions = np.zeros((len(numbers), len(PENALTIES)))
    for fold in held_out(len(numbers)):
        weights, biases = _ridge_path(values[~fold], numbers[~fold])
        predictions[fold] = values[fold] @ weights + biases
    best = np.argmin(((predictions - numbers[:, None]) ** 2).sum(axis=0) - 1e-9 * PENALTIES)
    weights, biases = _ridge_path(values, numbers)
    return _layers(weights[:, best], biases[best], scale), predictions[:, best]


def cox(features: Array, truth: Array) -> list[Layer]:
    """The penalty goes by the cross-validated partial likelihood of Verweij and van Houwelingen."""
    scale, values = _standardised(features)
    losses = np.zeros(len(COX_PENALTIES))
    for fold in held_out(len(truth)):
        for index, penalty in enumerate(COX_PENALTIES):
            scores = values @ _cox_weights(values[~fold], truth[~fold], penalty)
            losses[index] += PartialLikelihood(scores, *truth.T).losses.sum()
            losses[index] -= PartialLikelihood(scores[~fold], *truth[~fold].T).losses.sum()
    return _layers(_cox_weights(values, truth, COX_PENALTIES[losses.argmin()]), 0, scale)


def _ridge_path(values: Array, numbers: Array) -> tuple[Array, Array]:
    """(features, penalties) weights, and a bias for each penalty."""
    rows = chunks.some(np.arange(len(numbers)), max(values.shape[1] // 4, 1))
    centre, mean = values[rows].mean(axis=0), numbers[rows].mean()
    left, sizes, right = np.linalg.svd(values[rows] - centre, full_matrices=False)
    along = left.T @ (numbers[rows] - mean) * sizes
    weights = right.T @ (along[:, None] / (sizes[:, None] ** 2 + PENALTIES))
    return weights, mean - centre @ weights


def _cox_weights(values: Array, truth: Array, penalty: float) -> Array:
    def objective(weights: Array) -> tuple[float, Array]:
        likelihood = PartialLikelihood(values @ weights, *truth.T)
        gradient = values.T @ (likelihood.expected - truth[:, 1]) + penalty * weights
        return likelihood.losses.sum() + penalty * (weights @ weights) / 2, gradient

    return minimise(objective, values.shape[1])


def _standardised(features: Array) -> tuple[Moments, Array]:
    scale = frame.moments(features)
    scale = scale.but(variance=frame.floored(scale.variance))
    return scale, frame.standardise(features, scale)


def _layers(weights: Array, bias: float, scale: Moments) -> list[Layer]:
    affine = Affine(weight=weights[:, None].astype("f4"), bias=np.full(1, bias, "f4"))
    return [Standardise(scale=scale), affine]
