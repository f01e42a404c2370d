"""A covariance in 6 bits a number.

It is scaled to a unit diagonal and cut down to its leading directions. Those are rotated into a
triangular factor R with R'R near the matrix, which halves their size and, unlike rounding the
matrix itself, keeps it positive. The diagonal travels exactly, and restores what was cut.
"""

import numpy as np
from scipy.linalg import eigh, qr

from fedsift.common.records import Array
from fedsift.schema.frame import floored
from fedsift.values import Factor

LEVELS = 31


def factor(matrix: Array, rank: int) -> Factor:
    diagonal, width = matrix.diagonal().clip(0), len(matrix)
    unit, rank = np.sqrt(floored(diagonal)), min(rank, width) if diagonal.any() else 0
    scaled = (matrix / unit / unit[:, None]).astype("f4")
    rows: Array = np.zeros((0, width))
    if rank:
        values, vectors = eigh(scaled, driver="evd")
        (rows,) = qr((vectors * np.sqrt(values.clip(0))).T[::-1][:rank], mode="r")
    steps = np.abs(rows).max(axis=1, initial=1e-30) / LEVELS
    levels = np.rint(rows / steps[:, None])[np.triu_indices(rank, m=width)] + LEVELS
    codes = np.packbits(np.unpackbits(levels.astype("u1")[:, None], axis=1)[:, 2:])
    return Factor(diagonal=diagonal.astype("f4"), steps=steps.astype("f4"), codes=codes)


def matrix(factor: Factor) -> Array:
    rows, diagonal = np.zeros((len(factor.steps), len(factor.diagonal))), factor.diagonal
    upper = np.triu_indices(len(rows), m=len(diagonal))
    bits = np.unpackbits(factor.codes, count=6 * len(upper[0])).reshape(-1, 6)
    rows[upper] = (np.packbits(bits, axis=1)[:, 0] >> 2).astype("f8") - LEVELS
    rows *= factor.steps[:, None] * np.sqrt(floored(diagonal.astype("f8")))
    found = rows.T @ rows
    return found + np.diag((diagonal - found.diagonal()).clip(0))


def rank_within(width: int, room: float, most: int) -> int:
    """The most directions that add no more than `room` bytes to a factor of none."""
    ranks = np.arange(min(most, width) + 1)
    sizes = 0.75 * (ranks * width - ranks * (ranks - 1) / 2) + 4 * ranks + 16 * (ranks > 0)
    return int(ranks[sizes <= room].max(initial=0))
