"""A linear head on the embedder, trained in NumPy by Nesterov's full-batch gradient descent.

With the features scaled to a mean squared length of one, and w the weights on those, it minimises

    mean cross-entropy + L2_PENALTY / 2 * |w|^2 + pull / 2 * |w - anchor|^2

At that scale a step of 1 / (1 + pull) is stable for any embedder, so there is no learning rate.
"""

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array, Weights
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models.inputs import Inputs
from fedsift.models.training import Parts, TrainingJob
from fedsift.values import Schema

STEPS_PER_EPOCH = 10
MOMENTUM = 0.8
L2_PENALTY = 1e-3
REPLAYED_CLASSES = 8
"""With more classes than this, each step replays a random few."""


class Head:
    def __init__(self, schema: Schema, modality: str, distinct: bool = False) -> None:
        """If `distinct`, each draw of initial weights differs, as candidates must."""
        self.name = modality
        self.modalities = [modality]
        self.parts = [modality]
        self._distinct = distinct
        self._labels = schema.labelling
        self._classes = len(schema.classes)
        self._width = schema.modalities[modality].size
        # The bias is the weight of one more feature, sized to learn at the pace of the others.
        self._constant = np.float32(0.3 * self._width**0.5)

    def initial(self, rng: np.random.Generator) -> Parts:
        """Zeros, which cost nothing to deliver, or else noise."""
        weight = np.zeros((self._classes, self._width), "f4")
        if self._distinct:
            weight += rng.normal(0, self._width**-0.5, weight.shape)
        return {self.name: {"weight": weight, "bias": np.zeros(self._classes, "f4")}}

    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array:
        arrays = weights[self.name]
        return inputs.features(self.name)[rows] @ arrays["weight"].T + arrays["bias"]

    def train(self, weights: Parts, inputs: Inputs, job: TrainingJob) -> Parts:
        features = self._extended(inputs.features(self.name)[job.rows])
        squared_length = max(float(np.mean(features**2)) * features.shape[1], self._width)
        anchor = self._matrix((job.anchor or weights)[self.name])
        replay = None
        if job.class_means is not None and self._labels.exclusive:
            replay = _Replay(features, job.targets, self._extended(job.class_means))

        head = self._matrix(weights[self.name])
        velocity = np.zeros_like(head)
        for _ in range(STEPS_PER_EPOCH * job.training.epochs):
            ahead = head + MOMENTUM * velocity
            errors = self._errors(features @ ahead.T + job.offset, job)
            gradient = errors.T @ features / len(features)
            if replay:
                gradient += replay.gradient(ahead, job.rng)
            if job.gradient:
                by_name = {"weight": gradient[:, :-1], "bias": gradient[:, -1] / self._constant}
                by_name = job.gradient(self._parts(ahead), {self.name: by_name})[self.name]
                gradient = np.c_[by_name["weight"], by_name["bias"] * self._constant].astype("f4")
            penalty = job.pull * (ahead - anchor) + L2_PENALTY * ahead
            velocity = MOMENTUM * velocity - (gradient / squared_length + penalty) / (1 + job.pull)
            head += velocity
        return self._parts(head)

    def _errors(self, logits: Array, job: TrainingJob) -> Array:
        """The gradient of the summed loss with respect to the logits."""
        if job.loss is None:
            return self._labels.probabilities(logits) - job.targets
        require("torch", "A recipe's own loss")
        from fedsift.models.network import loss_gradient

        return len(logits) * loss_gradient(job.loss, logits, job.targets)

    def _extended(self, features: Array) -> Array:
        return np.asarray(np.c_[features, np.full(len(features), self._constant)], "f4")

    def _matrix(self, weights: Weights) -> Array:
        return np.c_[weights["weight"], weights["bias"] / self._constant]

    def _parts(self, matrix: Array) -> Parts:
        return {self.name: {"weight": matrix[:, :-1], "bias": matrix[:, -1] * self._constant}}


class _Replay:
    """Made-up samples of every class: a real sample's offset from its class mean, on another mean.

    Every site then trains on a balanced problem with nearly the same answer, however skewed its
    own labels are, so sites do not pull the shared head apart.
    """

    def __init__(self, features: Array, targets: Array, class_means: Array) -> None:
        self._known = np.flatnonzero(~np.isnan(class_means).any(axis=1))
        self._class_means = class_means
        labels = targets.argmax(axis=1)
        usable = np.isin(labels, self._known)
        self._offsets = features[usable] - class_means[labels[usable]]

    def gradient(self, head: Array, rng: np.random.Generator) -> Array | float:
        if not len(self._offsets):
            return 0.0
        classes = rng.permutation(self._known)[:REPLAYED_CLASSES]
        means = self._class_means[classes]
        logits = (means @ head.T)[:, None] + self._offsets @ head.T
        errors = ONE_LABEL.probabilities(logits)
        errors[np.arange(len(classes)), :, classes] -= 1
        total = errors.sum(axis=0).T @ self._offsets + errors.sum(axis=1).T @ means
        return total / (len(classes) * len(self._offsets))
