"""A site's private model over what its encoders and other experts say.

Every fusion works in two steps. `blocks` turns evidence into one block of numbers per branch, and
`combine` turns the blocks into probabilities. Shapley values swap blocks between samples.
"""

from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling, labelling
from fedsift.models.trees import Trees

ENCODER = 0
"""The encoder's position among a branch's experts."""
LINEAR_L2_PENALTY = 10.0
"""On the difference from the plain mean of the encoders' logits."""
FOREST_TREES = 10
UNSEEN_SAMPLES = 5
"""Made-up samples of each class that a forest's site lacks. Every tree is likely to draw one."""


class Evidence(NamedTuple):
    logits: Array
    """(samples, branches, experts, classes)"""
    present: Array
    """(samples, branches)"""

    def take(self, rows: Array) -> "Evidence":
        return Evidence(self.logits[rows], self.present[rows])

    def shares(self) -> Array:
        """Weights that average over the branches that each sample has."""
        counts = np.maximum(self.present.sum(axis=1, keepdims=True), 1)
        return np.asarray(self.present / counts, "f4")


class BaseFusion(Record):
    additive: ClassVar[bool] = True
    """`combine` depends only on the sum of the blocks."""

    multi_label: bool

    @property
    def labels(self) -> Labelling:
        return labelling(self.multi_label)

    def blocks(self, evidence: Evidence) -> Array:
        raise NotImplementedError

    def combine(self, blocks: Array) -> Array:
        raise NotImplementedError

    def outputs(self, evidence: Evidence) -> Array:
        """Probabilities, if the labels are classes."""
        return self.combine(self.blocks(evidence))

    def decide(self, probabilities: Array) -> Array:
        return self.labels.decide(probabilities)

    def reads_encoder(self, branch: int) -> bool:
        return True


class Blend(BaseFusion):
    """A weighted sum of every branch's experts, plus the class prior.

    What `local_weights` add only moves probability among the classes that the site has seen, so a
    site's own model cannot crowd out the others.
    """

    kind: Literal["blend"] = "blend"
    weights: Finite
    local_weights: Finite
    """Both (branches, experts)"""
    prior: Finite
    seen: Finite
    bias: Finite | None = None
    """Added beside the prior, to calibrate the experts."""
    unknown: Finite | None = None
    """For each class, a probability that it gets whatever the experts say."""
    temperature: float = 1.0
    """The logits are divided by this, which changes no decision."""
    never_none: bool = False
    """With several labels: training samples seldom had none, so the likeliest is always given."""

    def blocks(self, evidence: Evidence) -> Array:
        """(samples, branches, 2, classes): for all classes, and for the seen ones."""
        blocks = []
        for weights in (self.weights, self.local_weights):
            shares = evidence.shares()[..., None] * weights
            blocks.append((evidence.logits * shares[..., None]).sum(axis=2))
        return np.stack(blocks, axis=2).astype("f4")

    def combine(self, blocks: Array) -> Array:
        total = blocks.sum(axis=1)
        shared = total[:, 0] + self.offsets
        moved = shared + total[:, 1]
        if self.keeps_share and total[:, 1].any():
            before = logsumexp(shared[:, self.seen], axis=1)
            after = logsumexp(moved[:, self.seen], axis=1)
            moved += (before - after)[:, None]
        known = self.labels.probabilities(np.where(self.seen, moved, shared) / self.temperature)
        return known if self.unknown is None else known * (1 - self.unknown.sum()) + self.unknown

    @property
    def offsets(self) -> Array:
        return self.prior if self.bias is None else self.prior + self.bias

    @property
    def keeps_share(self) -> bool:
        """Whether the seen classes compete with others, and so must keep their joint share."""
        return self.labels.exclusive and 0 < self.seen.sum() < len(self.seen)

    def decide(self, probabilities: Array) -> Array:
        decisions = self.labels.decide(probabilities)
        if self.never_none:
            decisions[np.arange(len(decisions)), probabilities.argmax(axis=1)] = True
        return decisions

    def reads_encoder(self, branch: int) -> bool:
        return bool(self.weights[branch, ENCODER] or self.local_weights[branch, ENCODER])


class Linear(BaseFusion):
    """Logistic regression on the encoders' outputs, shrunk towards their plain mean."""

    kind: Literal["linear"] = "linear"
    weights: Finite
    """(branches, classes, classes)"""
    bias: Finite

    @classmethod
    def plain(cls, branches: int, classes: int, multi_label: bool) -> Self:
        """The mean of the encoders' logits."""
        weights = np.tile(np.eye(classes, dtype="f4"), (branches, 1, 1))
        return cls(multi_label=multi_label, weights=weights, bias=np.zeros(classes, "f4"))

    def fit(self, evidence: Evidence, targets: Array, offset: Array, prior: Array) -> Self:
        """Fit under the training samples' log prior, `offset`; then answer under `prior`."""
        classes = len(self.bias)
        outputs = self._outputs(evidence).reshape(len(targets), -1)
        bias_column = LINEAR_L2_PENALTY**0.5  # this large, the bias is hardly penalised
        design = np.c_[outputs, np.full(len(targets), bias_column)]
        plain = outputs @ self.weights.reshape(-1, classes) + offset

        def objective(change: Array) -> tuple[float, Array]:
            logits = plain + design @ change.reshape(-1, classes)
            gradient = design.T @ (self.labels.probabilities(logits) - targets)
            penalty = LINEAR_L2_PENALTY / 2 * float(change @ change)
            loss = self.labels.loss(logits, targets)
            return loss + penalty, gradient.ravel() + LINEAR_L2_PENALTY * change

        change = minimise(objective, design.shape[1] * classes).reshape(-1, classes)
        return self.but(
            weights=(self.weights + change[:-1].reshape(self.weights.shape)).astype("f4"),
            bias=(prior + change[-1] * bias_column).astype("f4"),
        )

    def fit_bias(self, evidence: Evidence, targets: Array) -> Self:
        """Fit only the bias, so that each class is predicted about as often as it occurs.

        Adding the log prior instead would count twice what the encoders have learned of it.
        """
        plain = self.blocks(evidence).sum(axis=1).astype("f8")

        def objective(bias: Array) -> tuple[float, Array]:
            gradient = (self.labels.probabilities(plain + bias) - targets).sum(axis=0)
            return self.labels.loss(plain + bias, targets) + bias @ bias / 2, gradient + bias

        return self.but(bias=minimise(objective, len(self.bias)).astype("f4"))

    def blocks(self, evidence: Evidence) -> Array:
        return (self._outputs(evidence).swapaxes(0, 1) @ self.weights).swapaxes(0, 1)

    def combine(self, blocks: Array) -> Array:
        return self.labels.probabilities(blocks.sum(axis=1) + self.bias)

    def _outputs(self, evidence: Evidence) -> Array:
        return self.labels.centred(evidence.logits[:, :, ENCODER]) * evidence.shares()[..., None]


class Forest(BaseFusion):
    """MFedMC's fusion: a random forest over the encoders' predicted labels."""

    additive = False

    kind: Literal["forest"] = "forest"
    trees: Trees

    @classmethod
    def fit(
        cls, evidence: Evidence, targets: Array, labels: Labelling, seed: int, uniform: bool = False
    ) -> Self:
        """Fit the forest.

        With a `uniform` prior, the leaves are freed of the site's class frequencies, and a class
        that the site lacks is answered when the encoders agree on it.
        """
        from sklearn.ensemble import RandomForestRegressor

        if uniform:
            evidence, targets = _with_unanimous_votes(evidence, targets)
        votes = _votes(evidence, labels).reshape(len(targets), -1)
        forest = RandomForestRegressor(FOREST_TREES, max_features="sqrt", random_state=seed)
        forest.fit(votes, targets.astype("f8") if targets.shape[1] > 1 else targets[:, 0])
        trees = Trees.of([estimator.tree_ for estimator in forest.estimators_])
        if uniform:
            trees = trees.but(values=labels.shifted(trees.values, -labels.log_prior(targets)))
        return cls(multi_label=not labels.exclusive, trees=trees)

    def blocks(self, evidence: Evidence) -> Array:
        return _votes(evidence, self.labels)

    def combine(self, blocks: Array) -> Array:
        """Few combinations of votes occur, so the trees are asked once for each."""
        rows = np.ascontiguousarray(blocks.reshape(len(blocks), -1))
        keys = rows.view(f"V{rows.strides[0]}").ravel()
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return self.trees.apply(rows[first])[inverse]


def minimise(
    objective: Callable[[Array], tuple[float, Array]], size: int, bound: float | None = None
) -> Array:
    """A few steps of L-BFGS from zero, on a function that returns its value and its gradient."""
    from scipy.optimize import minimize

    result = minimize(
        objective,
        np.zeros(size),
        method="L-BFGS-B",
        jac=True,
        bounds=[(-bound, bound)] * size if bound else None,
        options={"maxiter": 40, "ftol": 1e-5},
    )
    return result.x


def _votes(evidence: Evidence, labels: Labelling) -> Array:
    """Each encoder's vote. A missing one votes as the others do together: no tree saw a gap."""
    logits = evidence.logits[:, :, ENCODER]
    together = (logits * evidence.shares()[..., None]).sum(axis=1, keepdims=True)
    return labels.votes(np.where(evidence.present[..., None], logits, together))


def _with_unanimous_votes(evidence: Evidence, targets: Array) -> tuple[Evidence, Array]:
    """Add made-up samples of each unseen class, on which all encoders agree."""
    unseen = np.eye(targets.shape[1], dtype=bool)[~targets.any(axis=0)]
    unseen = unseen.repeat(UNSEEN_SAMPLES, axis=0)
    shape = (len(unseen), *evidence.logits.shape[1:])
    logits = np.broadcast_to(np.where(unseen, 1, -1)[:, None, None], shape).astype("f4")
    present = np.ones(shape[:2], bool)
    together = Evidence(np.r_[evidence.logits, logits], np.r_[evidence.present, present])
    return together, np.r_[targets, unseen]
