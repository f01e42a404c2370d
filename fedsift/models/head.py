"""A linear head on the embedder, trained in NumPy by accelerated full-batch gradient descent."""

import numpy as np

from fedsift.models import link
from fedsift.models.encoders import Lesson, Parts
from fedsift.models.inputs import Inputs
from fedsift.protocol import Plan, Schema
from fedsift.records import Array

STEPS_PER_EPOCH = 10
MOMENTUM = 0.8
STEP = 1.0
"""In units of one over the mean squared length of a feature vector."""
DECAY = 1e-3
REPLAYED_CLASSES = 8
"""With more classes than this, each step replays a random few."""


class Head:
    def __init__(self, plan: Plan, schema: Schema, modality: str) -> None:
        self.name, self.modalities, self.parts = modality, [modality], [modality]
        self._plan, self._multi_label = plan, schema.multi_label
        self._shape = (len(schema.classes), schema.modalities[modality].width)

    def initial(self, rng: np.random.Generator) -> Parts:
        """Zeros, which cost nothing to deliver. Candidates must differ, so they get noise."""
        weight = np.zeros(self._shape, "f4")
        if self._plan.candidates > 1:
            weight += rng.normal(0, self._shape[1] ** -0.5, self._shape)
        return {self.name: {"weight": weight, "bias": np.zeros(self._shape[0], "f4")}}

    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array:
        own = weights[self.name]
        return inputs.features(self.name)[rows] @ own["weight"].T + own["bias"]

    def train(self, weights: Parts, inputs: Inputs, lesson: Lesson) -> Parts:
        # The bias is the weight of one more feature, sized to learn at the pace of the others.
        constant = np.float32(0.3 * self._shape[1] ** 0.5)
        features = _extend(inputs.features(self.name)[lesson.rows], constant)
        own = weights[self.name]
        start = np.c_[own["weight"], own["bias"] / constant]
        length = max(float(np.mean(features**2)) * features.shape[1], self._shape[1])
        replay = None
        if lesson.centres is not None and not self._multi_label:
            replay = _Replay(features, lesson.targets, _extend(lesson.centres, constant))

        head, velocity = start.copy(), np.zeros_like(start)
        for _ in range(STEPS_PER_EPOCH * self._plan.epochs):
            ahead = head + MOMENTUM * velocity
            found = link.probabilities(features @ ahead.T + lesson.offset, self._multi_label)
            gradient = (found - lesson.targets).T @ features / len(features)
            if replay:
                gradient += replay.gradient(ahead, lesson.rng)
            pull = min(self._plan.proximal / length, 1) * (ahead - start) + DECAY * ahead
            velocity = MOMENTUM * velocity - STEP * (gradient / length + pull)
            head += velocity
        return {self.name: {"weight": head[:, :-1], "bias": head[:, -1] * constant}}


class _Replay:
    """Made-up samples of every class: a real sample's offset from its class mean, on another mean.

    Every site then trains on a balanced problem with nearly the same answer, however skewed its
    own labels are, so sites do not pull the shared head apart.
    """

    def __init__(self, features: Array, targets: Array, centres: Array) -> None:
        self._known = np.flatnonzero(~np.isnan(centres).any(axis=1))
        self._centres = centres
        labels = targets.argmax(axis=1)
        usable = np.isin(labels, self._known)
        self._offsets = features[usable] - centres[labels[usable]]

    def gradient(self, head: Array, rng: np.random.Generator) -> Array | float:
        if not len(self._offsets):
            return 0.0
        classes = rng.permutation(self._known)[:REPLAYED_CLASSES]
        centres = self._centres[classes]
        logits = (centres @ head.T)[:, None] + self._offsets @ head.T
        errors = link.probabilities(logits, multi_label=False)
        errors[np.arange(len(classes)), :, classes] -= 1
        total = errors.sum(axis=0).T @ self._offsets + errors.sum(axis=1).T @ centres
        return total / (len(classes) * len(self._offsets))


def _extend(features: Array, constant: np.float32) -> Array:
    return np.asarray(np.c_[features, np.full(len(features), constant)], "f4")
