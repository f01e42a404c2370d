"""Arrays in a few bits a number."""

import numpy as np

from fedsift.common.records import Array
from fedsift.values import Quantised


def packed(levels: Array, bits: int) -> Array:
    """Whole numbers from 0 to 2^bits - 1, one after the other in so many bits each."""
    return np.packbits(np.unpackbits(levels.astype("u1").reshape(-1, 1), axis=1)[:, -bits:])


def unpacked(codes: Array, bits: int, count: int) -> Array:
    rows = np.unpackbits(codes, count=bits * count).reshape(-1, bits)
    return np.packbits(rows, axis=1)[:, 0] >> (8 - bits)


def quantised(matrix: Array, bits: int) -> Quantised:
    """Each number as one of the even steps from its column's least to its greatest."""
    ends = np.array([matrix.min(axis=0), matrix.max(axis=0)]).clip(-6e4, 6e4).astype("f2")
    low, high = ends.astype("f4")
    shares = ((matrix - low) / np.maximum(high - low, 1e-30)).clip(0, 1)
    codes = packed(np.rint(shares * (2**bits - 1)), bits)
    return Quantised(rows=len(matrix), bits=bits, ends=ends, codes=codes)


def restored(matrix: Quantised) -> Array:
    low, high = matrix.ends.astype("f4")
    levels = unpacked(matrix.codes, matrix.bits, matrix.rows * len(low))
    return low + levels.reshape(matrix.rows, len(low)) * ((high - low) / (2**matrix.bits - 1))
