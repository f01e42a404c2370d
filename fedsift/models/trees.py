"""Ensembles of decision trees: fitted by scikit-learn, and then kept as plain arrays."""

import zlib
from typing import Any, Literal, Self

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record

TREES = 64
MOST_LEAVES = 400
"""With more samples than this, leaves hold several. That is quicker, and no worse."""
TRIED = 0.4
"""The share of the columns that each split tries, within one to three times their number's root."""
LEAST_VOTE = 0.03
"""Added to the trees' votes before they become logits, so that they cannot rule a class out."""


class Trees(Record):
    """Fitted by squared error. On one-hot targets that is Gini, and it covers several labels."""

    kind: Literal["trees"] = "trees"
    roots: Finite
    children: Finite
    """(nodes, 2). A leaf is its own child."""
    features: Finite
    thresholds: Finite
    values: Finite
    """(nodes, classes)"""

    @classmethod
    def extra(
        cls, columns: Array, targets: Array, patients: Array, count: int = TREES, leaf: int = 1
    ) -> Self | None:
        """Fit extremely randomised trees, with at least `leaf` of the `patients` in each leaf.

        None if they cannot have two samples of each class, and two leaves.
        """
        rows = chunks.some(np.arange(len(targets)), TREES * targets.shape[1])
        classes = targets.any(axis=0).sum()
        _, whose, sizes = np.unique(patients[rows], return_inverse=True, return_counts=True)
        if not classes or len(rows) < 2 * classes or (leaf > 1 and len(sizes) < 2 * leaf):
            return None
        weights = 1 / sizes[whose] if leaf > 1 else np.ones(len(rows))
        trees = cls.of(_extra_trees(columns[rows], targets[rows], weights, count, leaf))
        return trees.but(
            children=trees.children.astype("i4"),
            features=trees.features.astype("i4"),
            thresholds=trees.thresholds.astype("f4"),
            values=trees.values.astype("f2"),
        )

    @classmethod
    def of(cls, fitted: list[Any]) -> Self:
        """Copy scikit-learn's fitted trees."""
        roots = np.cumsum([0] + [tree.node_count for tree in fitted[:-1]])
        children = []
        for root, tree in zip(roots, fitted, strict=True):
            below = np.c_[tree.children_left, tree.children_right]
            children.append(root + np.where(below < 0, np.arange(len(below))[:, None], below))
        return cls(
            roots=roots,
            children=np.concatenate(children),
            features=np.concatenate([tree.feature for tree in fitted]).clip(0),
            thresholds=np.concatenate([tree.threshold for tree in fitted]),
            values=np.concatenate([tree.value[:, :, 0] for tree in fitted]),
        )

    def apply(self, values: Array) -> Array:
        """(samples, classes): the mean over the trees of the leaf that each sample reaches."""
        batches = chunks.batches(len(values), len(self.roots) * self.values.shape[1])
        return np.concatenate([self._votes(values[rows]) for rows in batches])

    def _votes(self, inputs: Array) -> Array:
        nodes = np.tile(self.roots, (len(inputs), 1))
        while True:
            asked = np.take_along_axis(inputs, self.features[nodes], axis=1)
            following = self.children[nodes, (asked > self.thresholds[nodes]).astype(int)]
            if np.array_equal(following, nodes):
                return self.values[nodes].mean(axis=1, dtype="f8")
            nodes = following


def _extra_trees(
    columns: Array, targets: Array, weights: Array, count: int, leaf: int
) -> list[Any]:
    """The trees of an ExtraTreesRegressor, which spends most of a small fit on copying settings."""
    from sklearn import config_context
    from sklearn.tree import ExtraTreeRegressor

    columns = columns.astype("f4")
    targets = targets.astype("f8")
    # A threshold is drawn between a node's extremes, so it would give those away to whoever knows
    # the seed. Here `leaf` patients share each extreme, and the labels' order is the seed.
    low = _inner_minimum(columns, weights, leaf)
    high = -_inner_minimum(-columns, weights, leaf)
    columns = columns.clip(low, high)
    random = np.random.RandomState(zlib.crc32(targets.tobytes()) if leaf > 1 else 0)
    root = columns.shape[1] ** 0.5
    tried = int(max(root, min(TRIED * columns.shape[1], 3 * root)))
    if leaf > 1:  # a branch ends if every split that it tries makes too small a leaf
        tried = max(tried, min(columns.shape[1], 3))
    grower = ExtraTreeRegressor(
        max_features=tried,
        min_samples_leaf=max(len(targets) // MOST_LEAVES, leaf),
        min_weight_fraction_leaf=(leaf - 0.5) / weights.sum(),
        random_state=random,
    )
    unequal = None if (weights == 1).all() else weights  # each fit would check them anew
    trees = []
    with config_context(skip_parameter_validation=True):
        for seed in random.randint(2**31 - 1, size=count):
            random.seed(seed)
            trees.append(grower.fit(columns, targets, unequal, check_input=False).tree_)
    return trees


def _inner_minimum(columns: Array, weights: Array, patients: int) -> Array:
    """Each column's least value that has so many patients at it or below it."""
    order = np.argsort(columns, axis=0)
    ranks = (np.cumsum(weights[order], axis=0) < patients - 0.5).sum(axis=0)
    channels = np.arange(columns.shape[1])
    return np.asarray(columns[order[ranks, channels], channels])
