"""Keeping arrays of samples by classes small, however many there are of both."""

import numpy as np
from numpy.typing import NDArray

CELLS = 2_000_000


def some(rows: NDArray[np.intp], cells_each: int) -> NDArray[np.intp]:
    """As many of the rows as fit into `CELLS`, evenly spread."""
    most = max(CELLS // cells_each, 1)
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def batches(count: int, cells_each: int) -> list[NDArray[np.intp]]:
    """All rows, in batches that fit into `CELLS`. There is always at least one batch."""
    return np.array_split(np.arange(count), min(count * cells_each // CELLS + 1, max(count, 1)))
