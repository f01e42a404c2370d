"""Scores from counts. Sites count; the coordinator adds the counts up and divides.

Targets are boolean (samples, classes) matrices throughout, with one or several labels per row.
"""

import numpy as np
from scipy.special import expit

from fedsift.common.records import Array

BINS = 64
_EDGES = expit(np.sinh(np.linspace(-4, 4, BINS - 1)))
"""Even in the asinh of the logit: fine near one half, yet able to rank confident answers."""


def hits(targets: Array, decisions: Array) -> Array:
    """Which samples are right. With several labels, every one must be."""
    return (targets == decisions).all(axis=1)


def majority(targets: Array) -> Array:
    """The most frequent row; on a tie, the one with the earliest class."""
    packed = np.packbits(~targets, axis=1)
    _, first, counts = np.unique(packed, axis=0, return_index=True, return_counts=True)
    return targets[first[counts.argmax()]]


def histograms(targets: Array, probabilities: Array) -> Array:
    counts = np.zeros((targets.shape[1], 2, BINS), "i4")
    bins = np.searchsorted(_EDGES, probabilities)
    np.add.at(counts, (np.arange(targets.shape[1]), targets.astype(int), bins), 1)
    return counts


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def macro_f1(counts: Array) -> float | None:
    """Mean F1 over the classes that occur or are predicted."""
    if counts.ndim == 3:
        right, wrong = counts[:, 1, 1], counts[:, 0, 1] + counts[:, 1, 0]
    else:
        right = counts.diagonal()
        wrong = counts.sum(axis=0) + counts.sum(axis=1) - 2 * right
    used = right + wrong > 0
    return float(np.mean(2 * right[used] / (2 * right + wrong)[used])) if used.any() else None


def auc(counts: Array) -> float | None:
    """Mean one-against-the-rest area under the ROC curve. Scores in one bin count as tied."""
    negative, positive = counts[:, 0].astype("f8"), counts[:, 1].astype("f8")
    pairs = negative.sum(axis=1) * positive.sum(axis=1)
    wins = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None
