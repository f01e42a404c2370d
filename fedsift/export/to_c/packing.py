"""Matrices in a few bits a number, as `runtime.c` reads them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedsift.common.records import Array

_SCALES = ((np.arange(256, dtype="u4") + 256) << 21).view("f4")
"""What each byte stands for as a row's scale: from 2^-63 to 1.75, four to the octave."""


@dataclass(frozen=True)
class Packed:
    """value[row, column] = codes[row, column] * the row's scale * the column's scale"""

    codes: Array
    row_scales: Array
    """Positions in `_SCALES`."""
    column_scales: Array
    bits: int

    @classmethod
    def of(cls, matrix: Array, bits: int, keeps_sums: bool = False) -> Self:
        """If it `keeps_sums`, a row that adds up to zero still does. A kernel needs that."""
        sizes, top = np.abs(matrix).astype("f8"), 2 ** (bits - 1) - 1
        if keeps_sums:
            top -= 1
            columns = np.full(matrix.shape[1], sizes.max(initial=0))
        else:
            columns = sizes.max(axis=0, initial=0)
        columns = np.where(columns > 1e-30, columns, 1)
        rows = np.searchsorted(_SCALES, (sizes / columns).max(axis=1, initial=0))
        steps = (columns / top).astype("f4")
        exact = matrix / _SCALES[rows, None].astype("f8") / steps
        codes = np.diff(np.rint(exact.cumsum(axis=1)), prepend=0) if keeps_sums else np.rint(exact)
        return cls(codes.astype("i4"), rows.astype("u1"), steps, bits)

    @cached_property
    def values(self) -> Array:
        return np.asarray(self.codes * _SCALES[self.row_scales, None] * self.column_scales)

    def code_bytes(self) -> Array:
        """Lowest bit first, and with room at the end to read three bytes at any code."""
        unsigned = self.codes.reshape(-1, 1) + 2 ** (self.bits - 1)
        bits = (unsigned >> np.arange(self.bits) & 1).astype("u1")
        return np.r_[np.packbits(bits, bitorder="little"), np.zeros(2, "u1")]
