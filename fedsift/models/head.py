"""A linear head on the embedder, trained in NumPy by Nesterov's full-batch gradient descent.

With the features scaled to a mean squared length of one, and w the weights on those, it minimises

    mean cross-entropy + L2_PENALTY / 2 * |w|^2 + pull / 2 * |w - anchor|^2

At that scale a step of 1 / (1 + pull) is stable for any embedder, so there is no learning rate.
"""

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array, Weights
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models.encoders import Lesson, Parts
from fedsift.models.inputs import Inputs
from fedsift.values import Plan, Schema

STEPS_PER_EPOCH = 10
MOMENTUM = 0.8
L2_PENALTY = 1e-3
REPLAYED_CLASSES = 8
"""With more classes than this, each step replays a random few."""


class Head:
    def __init__(self, plan: Plan, schema: Schema, modality: str) -> None:
        self.name, self.modalities, self.parts = modality, [modality], [modality]
        self._plan, self._labels = plan, schema.labelling
        self._shape = (len(schema.classes), schema.modalities[modality].size)
        # The bias is the weight of one more feature, sized to learn at the pace of the others.
        self._constant = np.float32(0.3 * self._shape[1] ** 0.5)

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
        features = _extend(inputs.features(self.name)[lesson.rows], self._constant)
        start, anchor = (self._matrix(w[self.name]) for w in (weights, lesson.anchor or weights))
        length = max(float(np.mean(features**2)) * features.shape[1], self._shape[1])
        replay = None
        if lesson.centres is not None and self._labels.exclusive:
            replay = _Replay(features, lesson.targets, _extend(lesson.centres, self._constant))

        head, velocity = start.copy(), np.zeros_like(start)
        for _ in range(STEPS_PER_EPOCH * self._plan.epochs):
            ahead = head + MOMENTUM * velocity
            errors = self._errors(features @ ahead.T + lesson.offset, lesson)
            gradient = errors.T @ features / len(features)
            if replay:
                gradient += replay.gradient(ahead, lesson.rng)
            if lesson.gradient:
                slope = {"weight": gradient[:, :-1], "bias": gradient[:, -1] / self._constant}
                slope = lesson.gradient(self._parts(ahead), {self.name: slope})[self.name]
                gradient = np.c_[slope["weight"], slope["bias"] * self._constant].astype("f4")
            penalty = lesson.pull * (ahead - anchor) + L2_PENALTY * ahead
            velocity = MOMENTUM * velocity - (gradient / length + penalty) / (1 + lesson.pull)
            head += velocity
        return self._parts(head)

    def _errors(self, logits: Array, lesson: Lesson) -> Array:
        """The gradient of the summed loss with respect to the logits."""
        if lesson.loss is None:
            return self._labels.probabilities(logits) - lesson.targets
        require("torch", "A recipe's own loss")
        from fedsift.models.network import loss_gradient

        return len(logits) * loss_gradient(lesson.loss, logits, lesson.targets)

    def _matrix(self, weights: Weights) -> Array:
        return np.c_[weights["weight"], weights["bias"] / self._constant]

    def _parts(self, matrix: Array) -> Parts:
        return {self.name: {"weight": matrix[:, :-1], "bias": matrix[:, -1] * self._constant}}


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
        errors = ONE_LABEL.probabilities(logits)
        errors[np.arange(len(classes)), :, classes] -= 1
        total = errors.sum(axis=0).T @ self._offsets + errors.sum(axis=1).T @ centres
        return total / (len(classes) * len(self._offsets))


def _extend(features: Array, constant: np.float32) -> Array:
    return np.asarray(np.c_[features, np.full(len(features), constant)], "f4")
