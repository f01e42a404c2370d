"""A linear discriminant on thousands of features, from sums that hold only a few directions."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import solve

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.models.layers import Affine

LEAST_WITHIN = 0.05
"""The share of a feature's variance that is taken to lie within classes, at least."""
ROUNDING = 0.005
"""A feature that varies by less than this is not magnified."""
SHRINKAGE = 0.02
LEFTOVER = 2.0
"""The covariance's diagonal grows by the first times its mean eigenvalue, and by the second times
the variance that its directions leave out."""
MARGIN = 4.0
"""Logits are scaled down until a class's mean leads its nearest rival by this much on average."""


class WideSums(NamedTuple):
    """Of some samples with one label each."""

    counts: Array
    means: Array
    """(classes, width)"""
    squares: Array
    """(width,): the diagonal of the scatter about those means."""
    directions: Array
    """(any, width): directions' directions is part of that scatter."""

    @classmethod
    def of(cls, features: Array, targets: Array, most_directions: int) -> Self:
        """The directions hold the whole scatter, or if they cannot, an even choice of residuals."""
        (samples, width), members = features.shape, sparse.csr_array(targets).astype("f4")
        counts = targets.sum(axis=0).astype("f8")
        means = (members.T @ features / np.maximum(counts, 1)[:, None]).astype("f4")
        is_narrow = width < min(samples, most_directions)
        squares, scatter = np.zeros(width), np.zeros((width, width) if is_narrow else ())
        for rows in chunks.batches(samples, width):
            residuals = features[rows] - members[rows] @ means
            squares += (residuals**2).sum(axis=0)
            scatter += residuals.T @ residuals if is_narrow else 0
        if is_narrow:
            values, axes = np.linalg.eigh(scatter)
            return cls(counts, means, squares, (axes * np.sqrt(values.clip(0))).T.astype("f4"))
        rows = np.linspace(0, samples - 1, min(samples, most_directions)).astype(int)
        return cls(counts, means, squares, features[rows] - members[rows] @ means)

    def joined(self, other: "WideSums") -> "WideSums":
        """The sums of both sets of samples."""
        counts = self.counts + other.counts
        gaps = self.means - other.means
        shares = self.counts / np.maximum(counts, 1)
        return WideSums(
            counts=counts,
            means=other.means + shares[:, None].astype("f4") * gaps,
            squares=self.squares + other.squares + (shares * other.counts) @ gaps**2,
            directions=np.concatenate([self.directions, other.directions]),
        )

    def scales(self) -> Array:
        """What each feature is multiplied by: the root of its Fisher ratio over its deviation.

        Ratios that differ no more than chance would make them are drawn together.
        """
        samples, classes = self.counts.sum(), np.count_nonzero(self.counts)
        centre = self.counts @ self.means / samples
        between = self.counts @ (self.means - centre) ** 2 / samples
        within = self.squares / max(samples - classes, 1)
        within = within + LEAST_WITHIN * (within + between) + ROUNDING**2
        ratios = between / within + 1e-9
        by_chance = 2 * ratios.mean() ** 2 / max(classes - 1, 1)
        trust = np.clip(4 * (1 - by_chance / max(ratios.var(), 1e-30)), 0, 1)
        return np.sqrt((trust * ratios + (1 - trust) * ratios.mean()) / within).astype("f4")

    def discriminant(self) -> Affine:
        """Logits without a prior. A class that has no mean gets a middling one.

        With directions D, and the rest of the covariance as f I, the inverse is by Woodbury:

            (D'D + f I)^-1 = (I - D' (D D' + f I)^-1 D) / f
        """
        known = self.counts > 0
        samples, width = self.counts.sum(), len(self.squares)
        scales = self.scales()
        centre = self.means[known].mean(axis=0)
        means = (self.means[known] - centre) * scales
        directions = self.directions * (scales / np.float32(samples**0.5))

        gram = (directions @ directions.T).astype("f8")
        trace = self.squares @ scales**2 / samples
        floor = SHRINKAGE * max(trace, np.trace(gram)) / min(samples, width)
        floor += LEFTOVER * max(trace - np.trace(gram), 0) / width + 1e-3 * np.mean(scales > 0)
        along = solve(gram + floor * np.eye(len(gram)), directions @ means.T, assume_a="pos")
        weights = (means - along.T.astype("f4") @ directions) / floor

        scores = means @ weights.T - (weights * means).sum(axis=1) / 2
        leads = scores.diagonal()[:, None] - scores + np.diag(np.full(len(scores), np.inf))
        sharpness = min(1.0, MARGIN / max(leads.min(axis=1).mean(), 1e-9))
        weight = np.zeros((width, len(known)))
        weight[:, known] = sharpness * (weights * scales).T
        offsets = -sharpness * (weights * means).sum(axis=1) / 2
        bias = -centre @ weight
        bias[known] += offsets - offsets.mean()
        return Affine(weight=weight.astype("f4"), bias=bias.astype("f4"))
