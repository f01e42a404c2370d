"""The terms of an additive model of a table: each column as a line that may bend, and its gaps."""

from functools import cache
from typing import Literal, Self

import numpy as np

from fedsift.common.records import Array, Finite, Record
from fedsift.schema import frame, tables
from fedsift.values import Moments

SQUASH = 2.0
"""Values are drawn in from about this many deviations on, so that no outlier has much leverage."""


@cache
def _normal_quadrature() -> tuple[Array, Array]:
    return np.polynomial.hermite_e.hermegauss(99)


class AdditiveTerms(Record):
    """From standardised cells z, with NaN for a gap, to the terms

        straight   x = squash * asinh(z / squash), and 0 in a gap
        gaps       1 where a cell of these columns is missing
        hinges     relu(x - knot) - slope x - offset, for each knot of each bent column

    The slope and the offset take the straight part out of a hinge, if the column is normal.
    """

    kind: Literal["terms"] = "terms"
    squash: float = SQUASH
    gaps: list[int]
    bent: list[int]
    knots: Finite
    slopes: Finite
    offsets: Finite

    @classmethod
    def of(cls, channels: list[str], scale: Moments, knots: tuple[float, ...]) -> Self:
        """The terms that follow from a table's frame. Only numbers with several values bend."""
        counts = scale.channel_counts
        has_gaps = (counts > 0) & (counts < scale.count)
        firsts = [positions[0] for positions in tables.by_column(channels).values()]
        is_number = np.array([not tables.category_of(name) for name in channels])
        bends = is_number & ~frame.is_binary(scale) & (scale.variance > 0) & bool(knots)

        cells, weights = _normal_quadrature()
        straight = SQUASH * np.arcsinh(cells / SQUASH)
        hinges = np.maximum(straight[:, None] - knots, 0)
        return cls(
            gaps=[column for column in firsts if has_gaps[column]],
            bent=np.flatnonzero(bends).tolist(),
            knots=np.array(knots, "f4"),
            slopes=((weights * straight) @ hinges / (weights @ straight**2)).astype("f4"),
            offsets=(weights @ hinges / weights.sum()).astype("f4"),
        )

    @property
    def hinges(self) -> int:
        return len(self.bent) * len(self.knots)

    def apply(self, values: Array) -> Array:
        straight = self.squash * np.arcsinh(np.nan_to_num(values) / self.squash)
        bent = straight[:, self.bent, None]
        hinges = np.maximum(bent - self.knots, 0) - self.slopes * bent - self.offsets
        gaps = np.isnan(values[:, self.gaps])
        return np.c_[straight, gaps, hinges.reshape(len(values), self.hinges)]
