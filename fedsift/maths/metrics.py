"""Scores from counts. Sites count; the coordinator adds the counts up and divides.

Targets are boolean (samples, classes) matrices throughout, with one or several labels per row.
"""

import numpy as np
from scipy.special import expit

from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling

LEAST_CHANCE = 1e-7
"""A smaller probability counts as this in a log loss, since 32 bits round it away."""
BINS = 64
BIN_EDGES = expit(np.sinh(np.linspace(-4, 4, BINS - 1)))
"""Bin edges, evenly spaced in asinh(logit): fine near one half, yet they rank confident answers."""
BIN_LOGITS = np.sinh((np.arange(BINS) - (BINS - 1) / 2) * 8 / (BINS - 2))
"""The middle of each bin."""


def hits(targets: Array, decisions: Array) -> Array:
    """Which samples are right. With several labels, every one must be."""
    return (targets == decisions).all(axis=1)


def majority(targets: Array) -> Array:
    """The most frequent row; on a tie, the one with the earliest class."""
    packed = np.packbits(~targets, axis=1)
    _, first_rows, counts = np.unique(packed, axis=0, return_index=True, return_counts=True)
    return targets[first_rows[counts.argmax()]]


def histograms(targets: Array, probabilities: Array) -> Array:
    """(classes, 2, BINS): each class's probabilities, binned for its negatives and positives."""
    counts = np.zeros((targets.shape[1], 2, BINS), "i4")
    bins = np.searchsorted(BIN_EDGES, probabilities)
    np.add.at(counts, (np.arange(targets.shape[1]), targets.astype(int), bins), 1)
    return counts


def log_losses(targets: Array, probabilities: Array, labels: Labelling) -> Array:
    """Each sample's, in nats. With several labels it is the mean over them."""
    if labels.exclusive:
        return -np.log((probabilities * targets).sum(axis=1, dtype="f8").clip(LEAST_CHANCE, 1))
    given = np.where(targets, probabilities, 1 - probabilities).astype("f8")
    return -np.log(given.clip(LEAST_CHANCE, 1)).mean(axis=1)


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def macro_f1(counts: Array) -> float | None:
    """Mean F1 from confusion counts, over the classes that occur or are predicted."""
    if counts.ndim == 3:  # multi-label: (class, true, predicted)
        true_positives = counts[:, 1, 1]
        errors = counts[:, 0, 1] + counts[:, 1, 0]
    else:
        true_positives = counts.diagonal()
        errors = counts.sum(axis=0) + counts.sum(axis=1) - 2 * true_positives
    present = true_positives + errors > 0
    if not present.any():
        return None
    return float(np.mean(2 * true_positives[present] / (2 * true_positives + errors)[present]))


def auc(counts: Array) -> float | None:
    """Mean one-vs-rest area under the ROC curve, from `histograms`. Scores in one bin are tied."""
    negatives = counts[:, 0].astype("f8")
    positives = counts[:, 1].astype("f8")
    pairs = negatives.sum(axis=1) * positives.sum(axis=1)
    if not pairs.any():
        return None
    wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0]))
