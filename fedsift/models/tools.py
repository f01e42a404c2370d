"""The usual tools of someone who has labelled samples in one place.

Each is fitted to features and targets, and gives a function from features to logits that hold no
class prior. One that does not suit the data gives None.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.models.discriminant import Discriminant
from fedsift.models.fusion import minimise
from fedsift.models.trees import LEAST_VOTE, Trees
from fedsift.models.wide_discriminant import WideSums
from fedsift.schema import frame

WIDE_ROWS = 1500
"""The most residuals in a wide discriminant's covariance."""
BOOSTED_ROWS = 300
BOOSTED_CLASSES = 12
"""Boosting needs at least so many rows, and takes too long with more classes than this."""


class Features(NamedTuple):
    embeddings: list[Array]
    """For each modality, with NaN where a sample lacks it."""
    wide: list[Array]
    """Likewise, for each signal and table."""
    cells: Array
    """All tables side by side, with NaN in the gaps."""

    def take(self, rows: Array) -> "Features":
        embeddings, wide = ([block[rows] for block in blocks] for blocks in self[:2])
        return Features(embeddings, wide, self.cells[rows])


Fitted = Callable[[Features], Array]
Tool = Callable[[Features, Array, Labelling], Fitted | None]


def discriminants(features: Features, targets: Array, labels: Labelling) -> Fitted:
    """A shrunk discriminant for each modality, with their logits averaged."""
    heads = [
        Discriminant.fit(block[_has(block)], targets[_has(block)], labels).apply
        for block in features.embeddings
    ]
    return lambda given: _mean(heads, given.embeddings)


def wide_discriminants(features: Features, targets: Array, labels: Labelling) -> Fitted | None:
    """The same on wide features, each weighted by how well it tells the classes apart."""
    sums = [
        WideSums.of(block[_has(block)], targets[_has(block)], WIDE_ROWS) for block in features.wide
    ]
    usable = [index for index, part in enumerate(sums) if np.count_nonzero(part.counts) > 1]
    if not (usable and labels.exclusive):
        return None
    heads = [sums[index].discriminant().apply for index in usable]
    return lambda given: _mean(heads, [given.wide[index] for index in usable])


def logistic(features: Features, targets: Array, labels: Labelling, penalty: float) -> Fitted:
    """Logistic regression on all modalities, standardised, and on where a table has gaps."""
    has_gaps = np.isnan(features.cells).any(axis=0)

    def joined(given: Features) -> Array:
        return np.hstack([*given.embeddings, np.isnan(given.cells[:, has_gaps])])

    rows = chunks.some(np.arange(len(targets)), targets.shape[1])
    values, targets = joined(features.take(rows)), targets[rows]
    scale = frame.moments(values)
    values = frame.standardise(values, scale.but(variance=frame.floored(scale.variance)))
    prior = labels.log_prior(targets)

    def logits(flat: Array, standardised: Array) -> Array:
        weights = flat.reshape(-1, len(prior)).astype("f4")
        return standardised @ weights[1:] + weights[0]

    def objective(flat: Array) -> tuple[float, Array]:
        fitted = logits(flat, values) + prior
        residuals = labels.probabilities(fitted) - targets
        gradient = np.vstack([residuals.sum(axis=0), values.T @ residuals]).ravel()
        loss = labels.loss(fitted.astype("f8"), targets) + float(penalties @ flat**2) / 2
        return loss, gradient + penalties * flat

    penalties = np.repeat(np.r_[0.1, np.full(values.shape[1], penalty)], len(prior))
    flat = minimise(objective, len(penalties))
    scale = scale.but(variance=frame.floored(scale.variance))
    return lambda given: logits(flat, frame.standardise(joined(given), scale))


def extra_trees(features: Features, targets: Array, labels: Labelling, count: int) -> Fitted | None:
    trees = features.cells.size and Trees.extra(
        np.nan_to_num(features.cells), targets, np.arange(len(targets)), count
    )
    if not trees:
        return None
    prior = labels.logits(targets.mean(axis=0), LEAST_VOTE)
    return lambda given: labels.logits(trees.apply(np.nan_to_num(given.cells)), LEAST_VOTE) - prior


def boosting(features: Features, targets: Array, labels: Labelling) -> Fitted | None:
    """scikit-learn's histogram boosting, with more and larger trees for more rows."""
    varied = np.flatnonzero(targets.any(axis=0) & ~targets.all(axis=0))
    read = np.flatnonzero(~np.isnan(features.cells).all(axis=0))
    is_fit = len(targets) >= BOOSTED_ROWS and 0 < len(varied) <= BOOSTED_CLASSES
    if not (is_fit and 0 < len(read) <= frame.TABLE_WIDTH):
        return None
    from sklearn.ensemble import HistGradientBoostingClassifier

    rows = chunks.some(np.arange(len(targets)), len(read))
    cells, targets = features.cells[rows][:, read], targets[rows]
    outcomes = [targets.argmax(axis=1)] if labels.exclusive else targets.T[varied]
    settings = boosting_settings(len(rows))
    models = [
        HistGradientBoostingClassifier(**settings).fit(cells, outcome) for outcome in outcomes
    ]

    def fitted(given: Features) -> Array:
        chances = np.tile(targets.mean(axis=0), (len(given.cells), 1))
        for label, model in zip(varied, models, strict=False):
            predicted = model.predict_proba(given.cells[:, read])
            if labels.exclusive:
                chances[:, model.classes_] = predicted
            else:
                chances[:, label] = predicted[:, -1]
        return labels.logits(chances, 1e-6) - labels.logits(targets.mean(axis=0), 1e-6)

    return fitted


def boosting_settings(rows: int) -> dict[str, Any]:
    return {
        "learning_rate": 0.12,
        "max_iter": int(rows**0.5),
        "max_leaf_nodes": int(np.clip(rows**0.5 / 6, 4, 31)),
        "l2_regularization": 3.0,
        "max_bins": 63,
        "early_stopping": False,
        "random_state": 0,
    }


def _has(block: Array) -> Array:
    return ~np.isnan(block[:, 0])


def _mean(heads: Sequence[Callable[[Array], Array]], blocks: list[Array]) -> Array:
    """The mean of the heads' logits, over the modalities that each sample has."""
    total = sum(
        _has(block)[:, None] * head(np.nan_to_num(block))
        for head, block in zip(heads, blocks, strict=True)
    )
    return total / np.maximum(sum(map(_has, blocks)), 1)[:, None]
