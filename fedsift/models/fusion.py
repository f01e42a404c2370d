"""A site's private model over what its encoders say.

Every fusion works in two steps. `inputs` turns evidence into one block of numbers per modality,
and `combine` turns the blocks into probabilities. Shapley values swap blocks between samples.
"""

from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize

from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import ONE_LABEL, Labelling, labelling
from fedsift.models.trees import Trees

ENCODER, HEAD_START, OWN = range(3)
USUAL_WEIGHTS = np.array([1.0, 0.5, 1.0])
"""Of the encoder, the head start and the site's own model, until held-out samples disagree."""
SELF_SUFFICIENT = 4.0
"""At this many samples per class, all of whose variance lies between sites, a site trusts its own
model as much as the federation's."""
WEIGHTED_L2_PENALTY = 4.0
"""On the logarithm of each weight over its usual value."""
LINEAR_L2_PENALTY = 10.0
"""On the difference from the plain mean of the encoders' logits."""


class Evidence(NamedTuple):
    logits: Array
    """(samples, encoders, experts, classes). Only weighted fusion has more than one expert."""
    present: Array
    """(samples, encoders)"""

    def take(self, rows: Array) -> "Evidence":
        return Evidence(self.logits[rows], self.present[rows])

    def shares(self) -> Array:
        """Weights that average over the modalities that each sample has."""
        return np.asarray(
            self.present / np.maximum(self.present.sum(axis=1, keepdims=True), 1), "f4"
        )


class BaseFusion(Record):
    multi_label: bool

    additive: ClassVar[bool] = True
    """`combine` depends only on the sum of the blocks."""

    @classmethod
    def of(cls, labels: Labelling, **fields: object) -> Self:
        return cls.model_validate({"multi_label": not labels.exclusive, **fields})

    @property
    def labels(self) -> Labelling:
        return labelling(self.multi_label)

    def decide(self, probabilities: Array) -> Array:
        return self.labels.decide(probabilities)


class Weighted(BaseFusion):
    """A weight per modality and expert, plus the site's class prior.

    The site's own model only shifts probability among the classes that the site has seen, so it
    cannot crowd out the others. With so few weights, held near their usual values, a handful of
    held-out samples cannot do much harm.
    """

    kind: Literal["weighted"] = "weighted"
    weights: Finite
    prior: Finite
    seen: Finite
    own_share: float
    """Among the seen classes, the own model's weight against that of the two shared experts."""

    def fit(self, evidence: Evidence, targets: Array, offset: Array) -> Self:
        """Adapt the weights on samples that no expert was fitted to."""
        if not len(targets):
            return self
        classes = self.seen if self.labels.exclusive else slice(None)
        mix = np.array([1 - self.own_share, 1 - self.own_share, self.own_share])
        terms = (evidence.logits * (evidence.shares()[..., None] * mix)[..., None])[..., classes]
        terms = terms.reshape(len(terms), self.weights.size, -1).astype("f8")
        usual, targets, offset = self.weights.ravel(), targets[:, classes], offset[classes]

        def objective(change: Array) -> tuple[float, Array]:
            weights = usual * np.exp(change)
            logits = weights @ terms + offset
            errors = self.labels.probabilities(logits) - targets
            slope = weights * np.einsum("nkc,nc->k", terms, errors)
            penalty = WEIGHTED_L2_PENALTY / 2 * float(change @ change)
            return self.labels.loss(logits, targets) + penalty, slope + WEIGHTED_L2_PENALTY * change

        change = _minimise(objective, len(usual), bound=5.0)
        return self.but(weights=self.weights * np.exp(change).reshape(self.weights.shape))

    def inputs(self, evidence: Evidence) -> Array:
        terms = evidence.logits * (evidence.shares()[..., None] * self.weights)[..., None]
        blocks = [terms[:, :, ENCODER] + terms[:, :, HEAD_START], terms[:, :, OWN]]
        return np.stack(blocks, axis=2).astype("f4")

    def combine(self, inputs: Array) -> Array:
        total = inputs.sum(axis=1)
        shared = total[:, 0] + self.prior
        mixed = shared + self.own_share * (total[:, 1] - total[:, 0])
        if not self.labels.exclusive or self.seen.all():
            return self.labels.probabilities(np.where(self.seen, mixed, shared))
        found = ONE_LABEL.probabilities(shared)
        among_seen = ONE_LABEL.probabilities(mixed[:, self.seen])
        found[:, self.seen] = found[:, self.seen].sum(axis=1, keepdims=True) * among_seen
        return found


def own_share(counts: Array, individuality: float) -> float:
    """Large when sites really differ and even the site's smaller classes have many samples.

        n^3 / (n^3 + SELF_SUFFICIENT^3),  n = individuality * harmonic mean of the class counts

    It rises steeply, since a model of a few samples is overconfident and none are held out.
    """
    seen = counts[counts > 0]
    effective = individuality * len(seen) / max(np.sum(1 / seen), 1e-9)
    return float(max(0.03, effective**3 / (effective**3 + SELF_SUFFICIENT**3)))


class Linear(BaseFusion):
    """Logistic regression on the encoders' outputs, shrunk towards their plain mean."""

    kind: Literal["linear"] = "linear"
    weights: Finite
    """(encoders, classes, classes)"""
    bias: Finite

    @classmethod
    def plain(cls, encoders: int, classes: int, labels: Labelling) -> Self:
        weights = np.tile(np.eye(classes, dtype="f4"), (encoders, 1, 1))
        return cls.of(labels, weights=weights, bias=np.zeros(classes, "f4"))

    def fit(self, evidence: Evidence, targets: Array, offset: Array, prior: Array) -> Self:
        """Fit under the training samples' log prior, `offset`; then answer under `prior`."""
        classes = len(self.bias)
        outputs = self._outputs(evidence).reshape(len(targets), -1)
        design = np.c_[outputs, np.full(len(targets), LINEAR_L2_PENALTY**0.5)]
        plain = outputs @ self.weights.reshape(-1, classes) + offset

        def objective(change: Array) -> tuple[float, Array]:
            logits = plain + design @ change.reshape(-1, classes)
            slope = design.T @ (self.labels.probabilities(logits) - targets)
            penalty = LINEAR_L2_PENALTY / 2 * float(change @ change)
            loss = self.labels.loss(logits, targets)
            return loss + penalty, slope.ravel() + LINEAR_L2_PENALTY * change

        change = _minimise(objective, design.shape[1] * classes).reshape(-1, classes)
        return self.but(
            weights=(self.weights + change[:-1].reshape(self.weights.shape)).astype("f4"),
            bias=(prior + change[-1] * design[0, -1]).astype("f4"),
        )

    def fit_bias(self, evidence: Evidence, targets: Array) -> Self:
        """Only the bias, so that each class is predicted about as often as it occurs.

        Adding the log prior instead would count twice what the encoders have learned of it.
        """
        plain = self.inputs(evidence).sum(axis=1).astype("f8")

        def objective(bias: Array) -> tuple[float, Array]:
            slope = (self.labels.probabilities(plain + bias) - targets).sum(axis=0)
            return self.labels.loss(plain + bias, targets) + bias @ bias / 2, slope + bias

        return self.but(bias=_minimise(objective, len(self.bias)).astype("f4"))

    def inputs(self, evidence: Evidence) -> Array:
        return (self._outputs(evidence).swapaxes(0, 1) @ self.weights).swapaxes(0, 1)

    def combine(self, inputs: Array) -> Array:
        return self.labels.probabilities(inputs.sum(axis=1) + self.bias)

    def _outputs(self, evidence: Evidence) -> Array:
        return self.labels.centred(evidence.logits[:, :, ENCODER]) * evidence.shares()[..., None]


class Forest(BaseFusion, Trees):
    """MFedMC's fusion: ten trees over the encoders' predicted labels, kept as plain arrays."""

    kind: Literal["forest"] = "forest"
    additive = False

    @classmethod
    def fit(
        cls, evidence: Evidence, targets: Array, labels: Labelling, seed: int, uniform: bool = False
    ) -> Self:
        """With a `uniform` prior, the leaves are freed of the site's class frequencies, and a
        class that the site lacks is answered when the encoders agree on it.
        """
        from sklearn.ensemble import RandomForestRegressor

        if uniform:
            evidence, targets = _with_unanimous_votes(evidence, targets)
        votes = _votes(evidence, labels).reshape(len(targets), -1)
        forest = RandomForestRegressor(10, max_features="sqrt", random_state=seed)
        forest.fit(votes, targets.astype("f8") if targets.shape[1] > 1 else targets[:, 0])
        arrays = cls.arrays([each.tree_ for each in forest.estimators_])
        if uniform:
            arrays["values"] = labels.shifted(arrays["values"], -labels.log_prior(targets))
        return cls.of(labels, **arrays)

    def inputs(self, evidence: Evidence) -> Array:
        return _votes(evidence, self.labels)

    def combine(self, inputs: Array) -> Array:
        rows = np.ascontiguousarray(inputs.reshape(len(inputs), -1))
        keys = rows.view(f"V{rows.strides[0]}").ravel()
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return self.votes(rows[first])[inverse]


def _votes(evidence: Evidence, labels: Labelling) -> Array:
    """A missing modality votes as the others do together, since the trees never saw a gap."""
    logits = evidence.logits[:, :, ENCODER]
    together = (logits * evidence.shares()[..., None]).sum(axis=1, keepdims=True)
    return labels.votes(np.where(evidence.present[..., None], logits, together))


def _with_unanimous_votes(evidence: Evidence, targets: Array) -> tuple[Evidence, Array]:
    """Five made-up samples of each unseen class, so that every tree is likely to draw one."""
    unseen = np.eye(targets.shape[1], dtype=bool)[~targets.any(axis=0)].repeat(5, axis=0)
    shape = (len(unseen), *evidence.logits.shape[1:])
    logits = np.broadcast_to(np.where(unseen, 1, -1)[:, None, None], shape).astype("f4")
    present = np.ones(shape[:2], bool)
    together = Evidence(np.r_[evidence.logits, logits], np.r_[evidence.present, present])
    return together, np.r_[targets, unseen]


def _minimise(
    objective: Callable[[Array], tuple[float, Array]], size: int, bound: float | None = None
) -> Array:
    bounds = [(-bound, bound)] * size if bound else None
    options = {"maxiter": 40, "ftol": 1e-5}
    found = minimize(
        objective, np.zeros(size), method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    return found.x
