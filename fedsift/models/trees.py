"""Ensembles of decision trees: fitted by scikit-learn, and then kept as plain arrays."""

from typing import Any, Self

import numpy as np

from fedsift import chunks
from fedsift.labelling import Labelling
from fedsift.records import Array, Finite, Record

TREES = 100
LEAST_VOTE = 0.03
"""Added to the trees' votes, so that they cannot rule a class out."""
BESIDE_TREES = 0.3
"""The weight of a discriminant's logits beside the trees'."""


class Trees(Record):
    """Fitted to one-hot targets by squared error. That is Gini, and it covers several labels."""

    roots: Finite
    children: Finite
    """(nodes, 2). A leaf is its own child."""
    features: Finite
    thresholds: Finite
    values: Finite
    """(nodes, classes)"""

    @classmethod
    def extra(cls, columns: Array, targets: Array, count: int = TREES) -> Self | None:
        """Extremely randomised trees, or None if they cannot have two samples of each class."""
        from sklearn.ensemble import ExtraTreesRegressor

        rows = chunks.some(np.arange(len(targets)), TREES * targets.shape[1])
        if not len(rows) >= 2 * targets.any(axis=0).sum() > 0:
            return None
        forest = ExtraTreesRegressor(count, max_features="sqrt", random_state=0)
        arrays = cls.arrays(forest, columns[rows], targets[rows])
        kinds = {"children": "i4", "features": "i4", "thresholds": "f4", "values": "f2"}
        return cls(**arrays | {name: arrays[name].astype(kind) for name, kind in kinds.items()})

    @staticmethod
    def arrays(forest: Any, inputs: Array, targets: Array) -> dict[str, Array]:
        """The fields for a scikit-learn forest, once it is fitted to these samples."""
        forest.fit(inputs, targets.astype("f8") if targets.shape[1] > 1 else targets[:, 0])
        trees = [estimator.tree_ for estimator in forest.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = []
        for root, tree in zip(roots, trees, strict=True):
            below = np.c_[tree.children_left, tree.children_right]
            children.append(root + np.where(below < 0, np.arange(len(below))[:, None], below))
        return {
            "roots": roots,
            "children": np.concatenate(children),
            "features": np.concatenate([tree.feature for tree in trees]).clip(0),
            "thresholds": np.concatenate([tree.threshold for tree in trees]),
            "values": np.concatenate([tree.value[:, :, 0] for tree in trees]),
        }

    def votes(self, inputs: Array) -> Array:
        """(samples, classes): the mean over the trees of the leaf that each sample reaches."""
        cells = len(self.roots) * self.values.shape[1]
        return np.concatenate(
            [self._votes(inputs[rows]) for rows in chunks.batches(len(inputs), cells)]
        )

    def logits(self, inputs: Array, labels: Labelling) -> Array:
        return labels.logits(self.votes(inputs), LEAST_VOTE)

    def _votes(self, inputs: Array) -> Array:
        nodes = np.tile(self.roots, (len(inputs), 1))
        while True:
            asked = np.take_along_axis(inputs, self.features[nodes], axis=1)
            following = self.children[nodes, (asked > self.thresholds[nodes]).astype(int)]
            if np.array_equal(following, nodes):
                return self.values[nodes].mean(axis=1, dtype="f8")
            nodes = following
