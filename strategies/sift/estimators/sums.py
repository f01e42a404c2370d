"""One site's sums, and those of several sites, to which one can be added and from which taken.

For samples x of class c, with count n[c] and mean m[c], the scatter is sum (x - m[c])(x - m[c])'.
Counts, n m and the scatter add up over sites to those of a linear discriminant on the pooled data,
but for how the sites' means differ, which is kept apart (compare Fed3R, arXiv:2406.01116).
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.values import Contribution, Schema
from strategies.maths import factors
from strategies.sift import config


class Sums(NamedTuple):
    """Of one site and modality. With several labels, each is two classes: with it, and without."""

    counts: Array
    means: Array
    """(classes, width)"""
    scatter: Array
    """(width, width). With several labels it is about the mean of all samples."""
    degrees_of_freedom: float

    @classmethod
    def of(cls, embeddings: Array, targets: Array, labels: Labelling) -> Self:
        samples, width = embeddings.shape
        members = sparse.csr_array(labels.sides(targets))
        counts = members.sum(axis=0).astype("f8")
        means = members.T @ embeddings.astype("f8") / np.maximum(counts, 1)[:, None]
        overall_mean = embeddings.sum(axis=0, dtype="f8") / max(samples, 1)
        scatter = np.zeros((width, width))
        for rows in chunks.batches(samples, width):
            centres = members[rows] @ means if labels.exclusive else overall_mean
            residuals = embeddings[rows] - centres
            scatter += residuals.T @ residuals
        fitted_means = int(np.count_nonzero(counts)) if labels.exclusive else 1
        return cls(counts, means, scatter, max(samples - fitted_means, 0))

    @classmethod
    def received(cls, contribution: Contribution, schema: Schema) -> Self | None:
        """The sums in a contribution, if it has any."""
        sides, moments = cls.class_means(contribution, schema), contribution.moments
        if not (sides and moments and contribution.scatter):
            return None
        counts, means = sides
        fitted_means = np.count_nonzero(counts)
        degrees = moments.count - 1 if schema.multi_label else counts.sum() - fitted_means
        return cls(counts, means, factors.matrix(contribution.scatter), degrees)

    @staticmethod
    def class_means(contribution: Contribution, schema: Schema) -> tuple[Array, Array] | None:
        """Only the counts and the means in it."""
        signature, moments = contribution.signature, contribution.moments
        if not (signature and moments):
            return None
        counts = np.zeros(len(schema.classes))
        counts[signature.classes] = signature.counts
        means = np.zeros((len(counts), len(moments.mean)))
        means[signature.classes] = signature.vectors
        if not schema.multi_label:
            return counts, means

        counts_without = (moments.count - counts).clip(0)
        means_without = moments.count * moments.mean.astype("f8") - counts[:, None] * means
        means_without *= ((counts_without > 0) / np.maximum(counts_without, 1))[:, None]
        return np.r_[counts, counts_without], np.r_[means, means_without]


@dataclass(frozen=True)
class SummedSites:
    """Every field is a plain sum over sites, so their order does not matter."""

    counts: Array
    scatter: Array
    degrees_of_freedom: float
    # In the rest, each site's class mean is one observation, weighted by the trust in it.
    trust: Array
    trust_squared: Array
    means: Array
    """sum trust m"""
    products: Array
    """sum trust m m', over the classes too"""
    noise: Array
    """sum trust / n: how much of `products` is sampling noise, in units of the covariance"""

    @classmethod
    def of(cls, sums: Sums) -> Self:
        trust = sums.counts / (sums.counts + config.HALF_TRUST)
        return cls(
            counts=sums.counts,
            scatter=sums.scatter,
            degrees_of_freedom=sums.degrees_of_freedom,
            trust=trust,
            trust_squared=trust**2,
            means=trust[:, None] * sums.means,
            products=(sums.means.T * trust) @ sums.means,
            noise=trust / np.maximum(sums.counts, 1),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in vars(self)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, name) - getattr(other, name) for name in vars(self)))

    def class_means(self) -> tuple[Array, Array]:
        """The means over sites, and how many sites each is worth: (sum trust)^2 / sum trust^2."""
        known = self.counts > 0.5
        trust = np.where(known, self.trust, 1)
        support = known * trust**2 / np.where(known, self.trust_squared, 1)
        return self.means * (known / trust)[:, None], support
