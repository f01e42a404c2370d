"""A risk's discrimination, calibration and net benefit, from its binned counts.

Counts are (2, bins): of the samples without the event and with it, by predicted risk.
"""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedsift.common.records import Array
from fedsift.maths import intervals, metrics
from fedsift.scores.ratios import Figure, with_interval

CALIBRATION_GROUPS = 10
FEWEST_IN_GROUP = 20


def area(counts: Array, design_effect: float) -> tuple[float, float] | None:
    """The area under the ROC curve, and DeLong's standard error. Risks in one bin are tied."""
    negatives, positives = counts.astype("f8")
    if not (negatives.any() and positives.any()):
        return None
    value, variance = 0.0, 0.0
    for own, others in ((positives, negatives), (negatives[::-1], positives[::-1])):
        placements = (others.cumsum() - others / 2) / others.sum()
        value = float(own @ placements / own.sum())
        variance += own @ (placements - value) ** 2 / own.sum() / max(own.sum() - 1, 1)
    return value, float(np.sqrt(variance * design_effect))


def calibration_slope(counts: Array, design_effect: float) -> Figure | None:
    """Of the outcome's log odds on the predicted ones. None if the risks part the outcomes."""
    negatives, positives = (np.flatnonzero(side) for side in counts)
    if not (len(negatives) and len(positives)):
        return None
    if positives[0] >= negatives[-1] or negatives[0] >= positives[-1]:
        return None
    matrix = np.c_[np.ones(metrics.BINS), metrics.BIN_LOGITS]
    samples, coefficients = counts.sum(axis=0), np.zeros(2)
    for _ in range(50):
        risks = expit(matrix @ coefficients)
        covariance = np.linalg.pinv((matrix.T * (samples * risks * (1 - risks))) @ matrix)
        coefficients += (covariance @ matrix.T @ (counts[1] - samples * risks)).clip(-1, 1)
    error = float(np.sqrt(covariance[1, 1] * design_effect))
    return with_interval(float(coefficients[1]), error, "plain")


def curves(counts: Array, design_effect: float) -> dict[str, Any]:
    """The ROC, calibration and decision curves, each as rows of numbers."""
    above = np.c_[counts[:, ::-1].cumsum(axis=1)[:, ::-1], np.zeros(2)]
    roc = np.unique((above / above[:, :1]).T, axis=0)
    return {
        "roc": roc.round(4).tolist(),
        "calibration": _calibration(counts, design_effect),
        "decision": _decision(above),
    }


def _calibration(counts: Array, design_effect: float) -> list[list[float]]:
    """For groups of about equal size: the mean risk, the share with the event, and its interval."""
    samples = counts.sum(axis=0)
    count = int(np.clip(samples.sum() // FEWEST_IN_GROUP, 1, CALIBRATION_GROUPS))
    groups = ((samples.cumsum() - samples / 2) / samples.sum() * count).astype(int)
    groups = groups.clip(max=count - 1)
    rows = []
    for group in np.unique(groups[samples > 0]):
        sizes = samples * (groups == group)
        predicted = float(sizes @ expit(metrics.BIN_LOGITS) / sizes.sum())
        observed = float(counts[1] @ (groups == group) / sizes.sum())
        low, high = intervals.wilson(observed, sizes.sum() / design_effect)
        rows.append([round(value, 4) for value in (predicted, observed, low, high)])
    return rows


def _decision(above: Array) -> list[list[float]]:
    """For each threshold: the net benefit of treating by the model, and of treating all."""
    samples, rate = above[:, 0].sum(), above[1, 0] / above[:, 0].sum()
    thresholds = metrics.BIN_EDGES
    odds = np.exp(logit(thresholds.clip(1e-9, 1 - 1e-9)))
    by_model = (above[1, 1:-1] - odds * above[0, 1:-1]) / samples
    rows = np.c_[thresholds, by_model, rate - odds * (1 - rate)]
    is_useful = (thresholds >= min(0.01, rate / 10)) & (thresholds <= np.clip(6 * rate, 0.1, 0.9))
    return list(rows[is_useful].round(5).tolist())
