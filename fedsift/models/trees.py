"""Ensembles of decision trees: fitted by scikit-learn, and then kept as plain arrays."""

from typing import Any, Self

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling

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
        rows = chunks.some(np.arange(len(targets)), TREES * targets.shape[1])
        if not len(rows) >= 2 * targets.any(axis=0).sum() > 0:
            return None
        arrays = cls.arrays(_extra_trees(columns[rows], targets[rows], count))
        kinds = {"children": "i4", "features": "i4", "thresholds": "f4", "values": "f2"}
        return cls(**arrays | {name: arrays[name].astype(kind) for name, kind in kinds.items()})

    @staticmethod
    def arrays(trees: list[Any]) -> dict[str, Array]:
        """The fields for scikit-learn's fitted trees."""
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


def _extra_trees(columns: Array, targets: Array, count: int) -> list[Any]:
    """The trees of an ExtraTreesRegressor, which spends most of a small fit on copying settings."""
    from sklearn import config_context
    from sklearn.tree import ExtraTreeRegressor

    columns, targets, random = columns.astype("f4"), targets.astype("f8"), np.random.RandomState(0)
    grower, trees = ExtraTreeRegressor(max_features="sqrt", random_state=random), []
    with config_context(skip_parameter_validation=True):
        for seed in random.randint(2**31 - 1, size=count):
            random.seed(seed)
            trees.append(grower.fit(columns, targets, check_input=False).tree_)
    return trees
