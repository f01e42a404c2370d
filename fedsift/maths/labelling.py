"""All that differs between single-label and multi-label classification.

Logits and probabilities are (samples, classes). Targets and decisions are boolean, of that shape.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, logit

from fedsift.common.records import Array

SMOOTHING = 0.5
"""Samples added to every class of a site's prior, which keeps unseen classes reachable."""
SELDOM = 0.05
"""If a smaller share of training samples has no label, a multi-label model always gives one."""


class Labelling(ABC):
    exclusive: bool
    """The classes compete: a sample has exactly one."""

    @abstractmethod
    def probabilities(self, logits: Array) -> Array: ...

    @abstractmethod
    def logits(self, probabilities: Array, floor: float = 0) -> Array:
        """The inverse of `probabilities`, after `floor` is added to that of every outcome."""

    @abstractmethod
    def sides(self, targets: Array) -> Array:
        """(samples, sides): membership in the sets of samples that a generative model fits."""

    @abstractmethod
    def contrast(self, scores: Array, known: Array) -> Array:
        """Logits from each side's log-likelihood. A side that is not `known` stays neutral."""

    @abstractmethod
    def loss(self, logits: Array, targets: Array) -> float:
        """Cross-entropy, summed over samples. Its gradient is `probabilities - targets`."""

    @abstractmethod
    def log_prior(self, targets: Array) -> Array:
        """The logits of a model that knows only how frequent each class is."""

    @abstractmethod
    def shifted(self, probabilities: Array, by: Array) -> Array:
        """The probabilities once `by` is added to their logits. Zero stays zero."""

    @abstractmethod
    def centred(self, logits: Array) -> Array:
        """The logits without whatever the probabilities do not depend on."""

    @abstractmethod
    def decide(self, probabilities: Array) -> Array:
        """The predicted classes, as a boolean matrix."""

    @abstractmethod
    def lead(self, probabilities: Array) -> Array:
        """Each sample's margin: how far its decision is ahead of the next most probable one."""

    @abstractmethod
    def votes(self, logits: Array) -> Array:
        """The decision as a few small integers along the last axis."""

    @abstractmethod
    def confusion(self, targets: Array, decisions: Array) -> Array: ...


class OneLabel(Labelling):
    """Softmax, and the most probable class."""

    exclusive = True

    def probabilities(self, logits: Array) -> Array:
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def logits(self, probabilities: Array, floor: float = 0) -> Array:
        return np.log(probabilities + floor)

    def sides(self, targets: Array) -> Array:
        return targets

    def contrast(self, scores: Array, known: Array) -> Array:
        return np.where(known, scores - scores[:, known].max(axis=1, keepdims=True), 0)

    def loss(self, logits: Array, targets: Array) -> float:
        shifted = logits - logits.max(axis=-1, keepdims=True)
        log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        return float(-log_probabilities[targets].sum())

    def log_prior(self, targets: Array) -> Array:
        counts = targets.sum(axis=0) + SMOOTHING
        return np.asarray(np.log(counts / counts.sum()), "f4")

    def shifted(self, probabilities: Array, by: Array) -> Array:
        odds = probabilities * np.exp(by)
        return odds / odds.sum(axis=-1, keepdims=True)

    def centred(self, logits: Array) -> Array:
        return logits - logits.mean(axis=-1, keepdims=True)

    def decide(self, probabilities: Array) -> Array:
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])

    def lead(self, probabilities: Array) -> Array:
        ranked = np.sort(probabilities, axis=1)
        runner_up = ranked[:, -2] if ranked.shape[1] > 1 else 0
        return ranked[:, -1] - runner_up

    def votes(self, logits: Array) -> Array:
        return np.asarray(logits.argmax(axis=-1, keepdims=True), "i2")

    def confusion(self, targets: Array, decisions: Array) -> Array:
        """(true, predicted) counts."""
        class_count = targets.shape[1]
        counts = np.zeros((class_count, class_count), "i4")
        if len(targets):
            np.add.at(counts, (targets.argmax(axis=1), decisions.argmax(axis=1)), 1)
        return counts


class SeveralLabels(Labelling):
    """A sigmoid per class, and every class that is more likely than not."""

    exclusive = False

    def probabilities(self, logits: Array) -> Array:
        return expit(logits)

    def logits(self, probabilities: Array, floor: float = 0) -> Array:
        return np.log((probabilities + floor) / (1 - probabilities + floor))

    def sides(self, targets: Array) -> Array:
        """Two sides per class: first the samples with each label, then those without it."""
        return np.c_[targets, ~targets]

    def contrast(self, scores: Array, known: Array) -> Array:
        with_label, without_label = np.split(scores, 2, axis=1)
        both_known = known.reshape(2, -1).all(axis=0)
        return (with_label - without_label) * both_known

    def loss(self, logits: Array, targets: Array) -> float:
        return float((np.logaddexp(0, logits) - logits * targets).sum())

    def log_prior(self, targets: Array) -> Array:
        counts = targets.sum(axis=0) + SMOOTHING
        return np.asarray(logit(counts / (len(targets) + 2 * SMOOTHING)), "f4")

    def shifted(self, probabilities: Array, by: Array) -> Array:
        return expit(logit(probabilities) + by)

    def centred(self, logits: Array) -> Array:
        return logits

    def decide(self, probabilities: Array) -> Array:
        return probabilities > 0.5

    def lead(self, probabilities: Array) -> Array:
        return np.abs(2 * probabilities - 1).min(axis=1)

    def votes(self, logits: Array) -> Array:
        return self.decide(expit(logits)).astype("i2")

    def confusion(self, targets: Array, decisions: Array) -> Array:
        """(class, true, predicted) counts."""
        counts = np.zeros((targets.shape[1], 2, 2), "i4")
        for true, predicted in np.ndindex(2, 2):
            counts[:, true, predicted] = ((targets == true) & (decisions == predicted)).sum(axis=0)
        return counts


ONE_LABEL = OneLabel()
SEVERAL_LABELS = SeveralLabels()


def labelling(multi_label: bool) -> Labelling:
    return SEVERAL_LABELS if multi_label else ONE_LABEL
