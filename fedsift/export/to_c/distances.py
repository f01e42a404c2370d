"""Squared distances to class means, without the square matrix that is most of a model.

Under one precision P, the distances to two means differ by a term that is linear in the sample.
Those terms tell the classes apart, and are kept almost exactly. Only the distance to the nearest
mean then needs P, and for that the covariance is cut to its leading directions and an even rest, as
in probabilistic PCA. The few directions in which classes differ in precision are kept separately.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_c.packing import Packed
from fedsift.models.discriminant import Discriminant
from fedsift.models.gaussian import Gaussian

_SAME_PRECISION = 0.05
"""A direction in which no class's precision is off by more than this share counts as shared."""


@dataclass(frozen=True)
class Shared:
    means: Packed
    pulls: Packed
    """Both (width, classes). The linear terms are point @ pulls + offsets."""
    offsets: Array
    axes: Packed
    precisions: Array
    rest: float
    """The precision along each axis, and across them all."""
    factors: Array
    """On each class's distance."""

    @classmethod
    def of(cls, precision: Array, means: Array, factors: Array, rank: int, bits: int) -> Self:
        precisions, axes = np.linalg.eigh(precision)
        rank = min(rank, len(precisions))
        # Part of every variance is only shrinkage, and the samples lie in what is beyond that.
        others = precisions[rank:] if rank < len(precisions) else precisions[-1:]
        rest = np.average(others, weights=1 / others - 0.8 / others.max())
        kept = Packed.of(axes[:, :rank], bits)
        # Rounding lets a little of each axis pass for the rest, which would count it twice.
        leaks = axes[:, :rank] - kept.values @ (kept.values.T @ axes[:, :rank])
        pulls = precision @ means.T
        return cls(
            means=Packed.of(means.T, min(bits + 3, 16)),
            pulls=Packed.of(-2 * pulls, min(bits + 6, 16)),
            offsets=(means.T * pulls).sum(axis=0),
            axes=kept,
            precisions=precisions[:rank] - rest * (leaks**2).sum(axis=0),
            rest=float(rest),
            factors=factors,
        )

    def distances(self, points: Array) -> Array:
        linear = points @ self.pulls.values + self.offsets
        gaps = points - self.means.values.T[linear.argmin(axis=1)]
        along = gaps @ self.axes.values
        across = gaps - along @ self.axes.values.T
        least = along**2 @ self.precisions + self.rest * (across**2).sum(axis=1)
        return np.asarray(self.factors * (linear + (least - linear.min(axis=1))[:, None]))


@dataclass(frozen=True)
class Separate:
    basis: Packed
    means: Packed
    precisions: Packed
    """Both (directions, classes)"""

    def distances(self, points: Array) -> Array:
        along, means = points @ self.basis.values, self.means.values.astype("f8")
        precisions = self.precisions.values.astype("f8")
        squares = along.astype("f8") ** 2 @ precisions - 2 * along @ (means * precisions)
        return np.asarray(squares + (means**2 * precisions).sum(axis=0))


@dataclass(frozen=True)
class Distances:
    """The sum of two parts, on the points (values - centre) * scale."""

    centre: Packed
    scale: Packed
    shared: Shared | None
    separate: Separate | None
    count: int

    @classmethod
    def of_gaussian(cls, gaussian: Gaussian, rank: int, directions: int, bits: int) -> Self:
        basis, known = gaussian.basis.astype("f8"), gaussian.known
        width, size = basis.shape
        precisions = 1 / gaussian.variances.astype("f8") / size
        usual = np.median(precisions[known], axis=0)
        means = gaussian.means @ np.linalg.pinv(basis)
        centre, scale = _frame(means[known], basis**2 @ usual)
        basis, means = basis / scale.values, (means - centre.values.T) * scale.values.T

        shared, chosen = None, np.arange(size)
        if size == width > max(rank, directions):
            factors = np.median(precisions / usual, axis=1)
            shared = Shared.of((basis * usual) @ basis.T, means, factors, rank, bits)
            misfit = np.abs(np.log(precisions / usual / factors[:, None]))[known].max(axis=0)
            chosen = np.argsort(-misfit)[:directions]
            chosen = chosen[misfit[chosen] > _SAME_PRECISION]
            precisions = precisions - np.outer(factors, usual)

        separate = None
        if len(chosen):
            packed = Packed.of(basis[:, chosen], min(bits + 2, 16) if shared else 16)
            of_means = Packed.of((means @ packed.values).T, 16)
            separate = Separate(packed, of_means, Packed.of(precisions[:, chosen].T, 16))
        return cls(centre, scale, shared, separate, len(means))

    @classmethod
    def of_discriminant(cls, discriminant: Discriminant, rank: int, bits: int) -> Self:
        basis, known = discriminant.basis.astype("f8"), discriminant.radii > 0
        precision = (np.eye(basis.shape[1]) - basis.T @ basis) / discriminant.floor
        centre, scale = _frame(discriminant.means[known], precision.diagonal())
        means = (discriminant.means - centre.values.T) * scale.values.T * known[:, None]
        factors = 1 / np.where(known, discriminant.radii, 1)
        shared = Shared.of(precision / scale.values / scale.values.T, means, factors, rank, bits)
        return cls(centre, scale, shared, None, len(means))

    def apply(self, values: Array) -> Array:
        points = (values - self.centre.values.T) * self.scale.values.T
        parts = [part.distances(points) for part in (self.shared, self.separate) if part]
        return np.asarray(np.sum(parts, axis=0).clip(0))


def _frame(means: Array, precisions: Array) -> tuple[Packed, Packed]:
    """A centre, and scales under which each dimension has about the same precision."""
    centre = means.sum(axis=0) / max(len(means), 1)
    scale = np.sqrt(precisions.clip(1e-12 * precisions.max()))
    return Packed.of(centre[:, None], 8), Packed.of(scale[:, None], 4)
