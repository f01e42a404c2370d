"""A site's contribution, and totals to which contributions can be added and from which taken.

For samples x of class c, with count n[c] and mean m[c], the scatter is sum (x - m[c])(x - m[c])'.
Counts, n m and the scatter add up over sites to those of a linear discriminant on the pooled data,
but for how the sites' means differ, which the totals keep apart (compare Fed3R, arXiv:2406.01116).
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.protocol import Signature
from fedsift.values import Factor, Moments
from strategies.sift import factors

TRUST = 20.0
"""Between sites, a class mean of n samples counts as n / (n + TRUST) of an observation."""


class Sums(NamedTuple):
    """Of one site and modality. With several labels, each is two classes: with it, and without."""

    counts: Array
    means: Array
    """(classes, width)"""
    scatter: Array
    """(width, width). With several labels it is about the mean of all samples."""
    freedom: float

    @classmethod
    def of(cls, embeddings: Array, targets: Array, labels: Labelling) -> Self:
        members = sparse.csr_array(labels.sides(targets))
        counts, width = members.sum(axis=0).astype("f8"), embeddings.shape[1]
        means = members.T @ embeddings.astype("f8") / np.maximum(counts, 1)[:, None]
        overall = embeddings.sum(axis=0, dtype="f8") / max(len(embeddings), 1)
        scatter = np.zeros((width, width))
        for rows in chunks.batches(len(embeddings), width):
            residuals = embeddings[rows] - (members[rows] @ means if labels.exclusive else overall)
            scatter += residuals.T @ residuals
        centres = int(np.count_nonzero(counts)) if labels.exclusive else 1
        return cls(counts, means, scatter, max(len(embeddings) - centres, 0))

    @classmethod
    def received(
        cls,
        signature: Signature,
        moments: Moments,
        scatter: Factor,
        classes: int,
        labels: Labelling,
    ) -> Self:
        counts, means = np.zeros(classes), np.zeros((classes, len(moments.mean)))
        counts[signature.classes], means[signature.classes] = signature.counts, signature.vectors
        if labels.exclusive:
            return cls(counts, means, factors.matrix(scatter), counts.sum() - len(signature.counts))
        others = (moments.count - counts).clip(0)
        rest = moments.count * moments.mean.astype("f8") - counts[:, None] * means
        rest *= ((others > 0) / np.maximum(others, 1))[:, None]
        both = np.r_[counts, others], np.r_[means, rest]
        return cls(*both, factors.matrix(scatter), moments.count - 1)


@dataclass(frozen=True)
class Totals:
    """Every field is a plain sum over sites, so their order does not matter."""

    counts: Array
    scatter: Array
    freedom: float
    # In the rest, each site's class mean is one observation, so that no site outweighs the others.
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
        trust = sums.counts / (sums.counts + TRUST)
        return cls(
            counts=sums.counts,
            scatter=sums.scatter,
            freedom=sums.freedom,
            trust=trust,
            trust_squared=trust**2,
            means=trust[:, None] * sums.means,
            products=(sums.means.T * trust) @ sums.means,
            noise=trust / np.maximum(sums.counts, 1),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) - getattr(other, f.name) for f in fields(self)))

    def class_means(self) -> tuple[Array, Array]:
        """The means over sites, and how many sites each is worth: (sum trust)^2 / sum trust^2."""
        held = self.counts > 0.5
        trust, squared = np.where(held, self.trust, 1), np.where(held, self.trust_squared, 1)
        return self.means * (held / trust)[:, None], held * trust**2 / squared
