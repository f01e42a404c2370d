"""Summaries of samples: what one site contributes, and what it is given of the others'."""

from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift.common.records import Finite, Record
from fedsift.values.names import Natural
from fedsift.values.schema import Moments


class Signature(Record):
    """Class means with their counts; or, for some baselines, a mean or a subspace."""

    vectors: Finite
    classes: list[Natural] = []
    counts: list[Annotated[Natural, Field(ge=1)]] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.vectors.ndim != 2 or not self.vectors.size or np.abs(self.vectors).max() > 1e15:
            raise ValueError("a signature is a matrix of moderate numbers")
        if not len(self.counts) == len(self.classes) == len(set(self.classes)):
            raise ValueError("a signature has one count per class")
        return self


class Factor(Record):
    """A symmetric matrix: its diagonal, and the rows of a triangular factor in 6 bits a number."""

    diagonal: Finite
    steps: Finite
    """For each row, what one level is worth."""
    codes: Finite
    """The upper triangle, row by row, as packed bits."""

    @classmethod
    def blank(cls, width: int, rank: int) -> Self:
        """A matrix of zeros that is as large on the wire as any of this width and rank."""
        return cls(
            diagonal=np.zeros(width, "f4"),
            steps=np.zeros(rank, "f4"),
            codes=np.zeros(_code_bytes(width, rank), "u1"),
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        width, rank = self.diagonal.size, self.steps.size
        shapes = self.diagonal.shape, self.steps.shape, self.codes.shape
        if rank > width or shapes != ((width,), (rank,), (_code_bytes(width, rank),)):
            raise ValueError("a factor's arrays do not match")
        if self.codes.dtype != "u1" or not 0 <= self.diagonal.min() <= self.diagonal.max() <= 1e30:
            raise ValueError("a factor is out of range")
        if np.abs(self.steps).max(initial=0) > 1:
            raise ValueError("a factor is larger than its diagonal allows")
        return self


def _entries(width: int, rank: int) -> int:
    return rank * width - rank * (rank - 1) // 2


def _code_bytes(width: int, rank: int) -> int:
    return (6 * _entries(width, rank) + 7) // 8


class Quantised(Record):
    """A matrix in a few bits a number, in even steps between each column's ends."""

    rows: Natural
    bits: Annotated[int, Field(ge=1, le=8)]
    ends: Finite
    """(2, columns), in 16 bits"""
    codes: Finite

    @classmethod
    def blank(cls, rows: int, columns: int, bits: int) -> Self:
        codes = np.zeros((rows * columns * bits + 7) // 8, "u1")
        return cls(rows=rows, bits=bits, ends=np.zeros((2, columns), "f2"), codes=codes)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.ends.shape[1]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ends.dtype != "f2" or self.ends.ndim != 2 or len(self.ends) != 2:
            raise ValueError("a quantised matrix has two ends for each column")
        size = (self.rows * self.ends.shape[1] * self.bits + 7) // 8
        if self.codes.dtype != "u1" or self.codes.shape != (size,):
            raise ValueError("a quantised matrix's codes do not match its shape")
        return self


class WideSummary(Record):
    """Class means of wide features, with the diagonal and the leading directions of the scatter."""

    MEAN_BITS: ClassVar[int] = 6
    DIRECTION_BITS: ClassVar[int] = 4

    classes: Annotated[list[Natural], Field(min_length=1)]
    counts: list[Annotated[int, Field(ge=1, le=2**48)]]
    means: Quantised
    """(classes, width)"""
    log_squares: Quantised
    """(width, 1)"""
    directions: Quantised
    """(width, rank), over the roots of that diagonal"""

    @classmethod
    def blank(cls, classes: list[int], width: int, rank: int) -> Self:
        """One of zeros that is as large on the wire as any of these sizes."""
        return cls(
            classes=classes,
            counts=[2**31] * len(classes),
            means=Quantised.blank(len(classes), width, cls.MEAN_BITS),
            log_squares=Quantised.blank(width, 1, 8),
            directions=Quantised.blank(width, rank, cls.DIRECTION_BITS),
        )

    @property
    def width(self) -> int:
        return self.means.shape[1]

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.means.rows == len(self.counts) == len(self.classes) == len(set(self.classes)):
            raise ValueError("a wide summary has one count and one mean per class")
        if self.log_squares.shape != (self.width, 1) or self.directions.rows != self.width:
            raise ValueError("a wide summary's arrays do not match")
        return self


class Contribution(Record):
    """What one site tells of one modality. A site without labels has only moments."""

    signature: Signature | None = None
    moments: Moments | None = None
    """Of the embeddings, over the samples whose class is large enough for a signature."""
    scatter: Factor | None = None
    """The sum of (x - m)(x - m)' over those samples, with m the mean of x's class."""
    wide: WideSummary | None = None

    @property
    def numbers(self) -> int:
        """How many it holds."""
        count = self.moments.numbers if self.moments else 0
        if self.signature:
            count += self.signature.vectors.size + len(self.signature.counts)
        if self.scatter:
            width, rank = self.scatter.diagonal.size, self.scatter.steps.size
            count += width + rank + _entries(width, rank)
        if self.wide:
            count += self.wide.width * (len(self.wide.classes) + 1 + self.wide.rank)
        return count


class Pooled(Record):
    """What the other sites' sums say of one modality, in the frame's space.

    With several labels per sample each label is two classes here: with it, and then without.
    """

    counts: Finite
    means: Finite
    """(classes, width)"""
    support: Finite
    """How many sites each mean is worth. Zero: the class has none."""
    within: Factor
    """The covariance about a site's own class mean."""
    degrees_of_freedom: float
    between: Factor
    """The covariance of sites' class means about `means`."""
    wide: WideSummary | None = None


class ClassMeans(Record):
    """A group's class means for one modality, in standardised embedder space."""

    means: Finite
    """(classes, width)"""
    known: Finite
    """Which classes have a mean."""


Prior = Pooled | ClassMeans
"""What a site is given of the other sites' contributions to one modality."""


class Total(Record):
    """The sum of one statistic, packed as `fedsift.privacy.vectors` does. Empty if it failed."""

    vector: bytes
    sites: Natural
    threshold: Annotated[int, Field(ge=1)]
    """So many sites' shares make up the noise in full."""
