"""Subsampling and batching rows, so that an array with a row per sample stays small."""

import numpy as np
from numpy.typing import NDArray

CELLS = 2_000_000
"""The number of elements that one such array should stay within."""


def some(rows: NDArray[np.intp], cells_each: int) -> NDArray[np.intp]:
    """An evenly spaced subsample of `rows` that fits into `CELLS`, at `cells_each` per row."""
    max_rows = max(CELLS // cells_each, 1)
    if len(rows) <= max_rows:
        return rows
    return rows[np.linspace(0, len(rows) - 1, max_rows).astype(int)]


def batches(count: int, cells_each: int) -> list[NDArray[np.intp]]:
    """Split `range(count)` into batches that fit into `CELLS`. There is always at least one."""
    needed = count * cells_each // CELLS + 1
    return np.array_split(np.arange(count), min(needed, max(count, 1)))
