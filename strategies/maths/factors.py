"""A covariance in 6 bits a number.

It is scaled to a unit diagonal and cut down to its leading directions. Those are rotated into a
triangular factor R with R'R near the matrix, which halves their size and, unlike rounding the
matrix itself, keeps it positive. The diagonal travels exactly, and restores what was cut.
"""

import numpy as np
from scipy.linalg import eigh, qr

from fedsift.common.records import Array
from fedsift.models.quantising import packed, unpacked
from fedsift.schema.frame import floored
from fedsift.values import Factor

_BITS = 6
_LEVELS = 2 ** (_BITS - 1) - 1
"""On either side of zero."""


def factor(matrix: Array, rank: int) -> Factor:
    diagonal, width = matrix.diagonal().clip(0), len(matrix)
    rank = min(rank, width) if diagonal.any() else 0
    rows: Array = np.zeros((0, width))
    if rank:
        deviations = np.sqrt(floored(diagonal))
        values, vectors = eigh(
            (matrix / deviations / deviations[:, None]).astype("f4"), driver="evd"
        )
        leading = (vectors * np.sqrt(values.clip(0))).T[::-1][:rank]
        (rows,) = qr(leading, mode="r")
    steps = np.abs(rows).max(axis=1, initial=1e-30) / _LEVELS
    levels = np.rint(rows / steps[:, None])[np.triu_indices(rank, m=width)] + _LEVELS
    codes = packed(levels, _BITS)
    return Factor(diagonal=diagonal.astype("f4"), steps=steps.astype("f4"), codes=codes)


def matrix(factor: Factor) -> Array:
    diagonal = factor.diagonal
    rows = np.zeros((len(factor.steps), len(diagonal)))
    upper = np.triu_indices(len(rows), m=len(diagonal))
    rows[upper] = unpacked(factor.codes, _BITS, len(upper[0])).astype("f8") - _LEVELS
    rows *= factor.steps[:, None] * np.sqrt(floored(diagonal.astype("f8")))
    product = rows.T @ rows
    return product + np.diag((diagonal - product.diagonal()).clip(0))


def rank_within(width: int, room: float, most: int) -> int:
    """The most directions that add no more than `room` bytes to a factor of none."""
    ranks = np.arange(min(most, width) + 1)
    entries = ranks * width - ranks * (ranks - 1) / 2
    sizes = _BITS / 8 * entries + 4 * ranks + np.where(ranks, 16, 0)  # codes, steps, their headers
    return int(ranks[sizes <= room].max(initial=0))
