"""Between logits and probabilities: softmax for one label per sample, sigmoid for several."""

import numpy as np
from scipy.special import expit, logit

from fedsift.records import Array

SMOOTHING = 0.5
"""Samples added to every class of a site's prior, which keeps unseen classes reachable."""


def probabilities(logits: Array, multi_label: bool) -> Array:
    if multi_label:
        return expit(logits)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def loss(logits: Array, targets: Array, multi_label: bool) -> float:
    """Cross-entropy, summed over samples. Its gradient is `probabilities - targets`."""
    if multi_label:
        return float((np.logaddexp(0, logits) - logits * targets).sum())
    return float(-log_softmax(logits)[targets].sum())


def log_prior(targets: Array, multi_label: bool) -> Array:
    counts = targets.sum(axis=0) + SMOOTHING
    if multi_label:
        return np.asarray(logit(counts / (len(targets) + 2 * SMOOTHING)), "f4")
    return np.asarray(np.log(counts / counts.sum()), "f4")
