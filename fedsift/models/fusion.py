"""A site's private model over what its encoders say.

Every fusion works in two steps. `inputs` turns evidence into one block of numbers per modality,
and `combine` turns the blocks into probabilities. Shapley values swap blocks between samples.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize

from fedsift.metrics import decide
from fedsift.models import link
from fedsift.records import Array, Finite, Record

ENCODER, HEAD_START, OWN = range(3)
USUAL_WEIGHTS = np.array([1.0, 0.5, 1.0])
"""Of the encoder, the head start and the site's own model, until held-out samples disagree."""
SELF_SUFFICIENT = 4.0
"""At this many samples per class, all of whose variance lies between sites, a site trusts its own
model as much as the federation's."""
_STIFFNESS = 4.0
_LINEAR_STIFFNESS = 10.0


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


class Weighted(Record):
    """A weight per modality and expert, plus the site's class prior.

    The site's own model only shifts probability among the classes that the site has seen, so it
    cannot crowd out the others. With so few weights, held near their usual values, a handful of
    held-out samples cannot do much harm.
    """

    kind: Literal["weighted"] = "weighted"
    multi_label: bool
    weights: Finite
    prior: Finite
    seen: Finite
    own_share: float
    """Among the seen classes, the own model's say against that of the two shared experts."""

    def fit(self, evidence: Evidence, targets: Array, offset: Array) -> Self:
        """Adapt the weights on samples that no expert was fitted to."""
        if not len(targets):
            return self
        classes = slice(None) if self.multi_label else self.seen
        says = np.array([1 - self.own_share, 1 - self.own_share, self.own_share])
        terms = (evidence.logits * (evidence.shares()[..., None] * says)[..., None])[..., classes]
        terms = terms.reshape(len(terms), self.weights.size, -1).astype("f8")
        usual, targets, offset = self.weights.ravel(), targets[:, classes], offset[classes]

        def objective(change: Array) -> tuple[float, Array]:
            weights = usual * np.exp(change)
            logits = weights @ terms + offset
            errors = link.probabilities(logits, self.multi_label) - targets
            slope = weights * np.einsum("nkc,nc->k", terms, errors)
            penalty = _STIFFNESS / 2 * float(change @ change)
            return link.loss(
                logits, targets, self.multi_label
            ) + penalty, slope + _STIFFNESS * change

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
        if self.multi_label or self.seen.all():
            return link.probabilities(np.where(self.seen, mixed, shared), self.multi_label)
        found = link.probabilities(shared, multi_label=False)
        among_seen = link.probabilities(mixed[:, self.seen], multi_label=False)
        found[:, self.seen] = found[:, self.seen].sum(axis=1, keepdims=True) * among_seen
        return found


def own_share(counts: Array, individuality: float) -> float:
    """Large when sites really differ and even the site's smaller classes have many samples.

    It rises steeply, since a model of a few samples is overconfident and none are held out.
    """
    seen = counts[counts > 0]
    telling = individuality * len(seen) / max(np.sum(1 / seen), 1e-9)
    return float(max(0.03, telling**3 / (telling**3 + SELF_SUFFICIENT**3)))


class Linear(Record):
    """Logistic regression on the encoders' outputs, shrunk towards their plain mean."""

    kind: Literal["linear"] = "linear"
    multi_label: bool
    weights: Finite
    """(encoders, classes, classes)"""
    bias: Finite

    @classmethod
    def plain(cls, encoders: int, classes: int, multi_label: bool) -> Self:
        weights = np.tile(np.eye(classes, dtype="f4"), (encoders, 1, 1))
        return cls(multi_label=multi_label, weights=weights, bias=np.zeros(classes, "f4"))

    def fit(self, evidence: Evidence, targets: Array, offset: Array, prior: Array) -> Self:
        """Fit under the training samples' log prior, `offset`; then answer under `prior`."""
        classes = len(self.bias)
        outputs = self._outputs(evidence).reshape(len(targets), -1)
        design = np.c_[outputs, np.full(len(targets), _LINEAR_STIFFNESS**0.5)]
        plain = outputs @ self.weights.reshape(-1, classes) + offset

        def objective(change: Array) -> tuple[float, Array]:
            logits = plain + design @ change.reshape(-1, classes)
            slope = design.T @ (link.probabilities(logits, self.multi_label) - targets)
            penalty = _LINEAR_STIFFNESS / 2 * float(change @ change)
            loss = link.loss(logits, targets, self.multi_label)
            return loss + penalty, slope.ravel() + _LINEAR_STIFFNESS * change

        change = _minimise(objective, design.shape[1] * classes).reshape(-1, classes)
        return self.but(
            weights=(self.weights + change[:-1].reshape(self.weights.shape)).astype("f4"),
            bias=(prior + change[-1] * design[0, -1]).astype("f4"),
        )

    def inputs(self, evidence: Evidence) -> Array:
        return (self._outputs(evidence).swapaxes(0, 1) @ self.weights).swapaxes(0, 1)

    def combine(self, inputs: Array) -> Array:
        return link.probabilities(inputs.sum(axis=1) + self.bias, self.multi_label)

    def _outputs(self, evidence: Evidence) -> Array:
        logits = evidence.logits[:, :, ENCODER]
        if not self.multi_label:
            logits = logits - logits.mean(axis=2, keepdims=True)
        return logits * evidence.shares()[..., None]


class Forest(Record):
    """MFedMC's fusion: ten trees over the encoders' predicted labels, kept as plain arrays."""

    kind: Literal["forest"] = "forest"
    multi_label: bool
    roots: Finite
    children: Finite
    """(nodes, 2). A leaf is its own child."""
    features: Finite
    thresholds: Finite
    values: Finite

    @classmethod
    def fit(cls, evidence: Evidence, targets: Array, multi_label: bool, seed: int) -> Self:
        # Squared error on one-hot targets is the Gini criterion, and it covers several labels too.
        from sklearn.ensemble import RandomForestRegressor

        labels = _predicted_labels(evidence, multi_label).reshape(len(targets), -1)
        forest = RandomForestRegressor(10, max_features="sqrt", random_state=seed)
        forest.fit(labels, targets.astype("f8") if targets.shape[1] > 1 else targets[:, 0])
        trees = [estimator.tree_ for estimator in forest.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = []
        for root, tree in zip(roots, trees, strict=True):
            below = np.c_[tree.children_left, tree.children_right]
            children.append(root + np.where(below < 0, np.arange(len(below))[:, None], below))
        return cls(
            multi_label=multi_label,
            roots=roots,
            children=np.concatenate(children),
            features=np.concatenate([tree.feature for tree in trees]).clip(0),
            thresholds=np.concatenate([tree.threshold for tree in trees]),
            values=np.concatenate([tree.value[:, :, 0] for tree in trees]),
        )

    def inputs(self, evidence: Evidence) -> Array:
        return _predicted_labels(evidence, self.multi_label)

    def combine(self, inputs: Array) -> Array:
        rows = np.ascontiguousarray(inputs.reshape(len(inputs), -1))
        keys = rows.view(f"V{rows.strides[0]}").ravel()
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        distinct, nodes = rows[first], np.tile(self.roots, (len(first), 1))
        while True:
            asked = np.take_along_axis(distinct, self.features[nodes], axis=1)
            following = self.children[nodes, (asked > self.thresholds[nodes]).astype(int)]
            if np.array_equal(following, nodes):
                return self.values[nodes].mean(axis=1)[inverse]
            nodes = following


Fusion = Weighted | Linear | Forest


def _predicted_labels(evidence: Evidence, multi_label: bool) -> Array:
    """A missing modality votes as the others do together, since the trees never saw a gap."""
    logits = evidence.logits[:, :, ENCODER]
    together = (logits * evidence.shares()[..., None]).sum(axis=1, keepdims=True)
    logits = np.where(evidence.present[..., None], logits, together)
    if multi_label:
        return decide(link.probabilities(logits, True), True).astype("i2")
    return np.asarray(logits.argmax(axis=2, keepdims=True), "i2")


def _minimise(
    objective: Callable[[Array], tuple[float, Array]], size: int, bound: float | None = None
) -> Array:
    bounds = [(-bound, bound)] * size if bound else None
    options = {"maxiter": 40, "ftol": 1e-5}
    found = minimize(
        objective, np.zeros(size), method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    return found.x
