"""What every format of image needs: a limit on its size, one frame, and eight bits."""

from itertools import product

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.errors import UserError

TOO_LARGE = f"it is over the limit of {limits.PIXELS:,} pixels. Scale it down or tile it."


def chosen_frame(count: int, choice: str) -> int:
    if count > 1 and not choice:
        raise UserError(
            f"it has {count} frames or pages. Set frames=middle or frames=first, or save each as a"
            " file, in a folder for its patient."
        )
    return count // 2 if choice == "middle" else 0


def stretched(values: Array, low: float | None = None, high: float | None = None) -> Array:
    """Scale `low` to `high` onto bytes; by default, the values' own range. NaN is black."""
    if low is None or high is None:
        low, high = _robust_range(values)
    scaled = (values.clip(low, high) - np.float32(low)) * (255 / (np.float32(high - low) or 1))
    return np.nan_to_num(scaled).round().astype("u1")


def _robust_range(values: Array) -> tuple[float, float]:
    """The range without up to three far-off values at either end: no-data codes and hot pixels."""
    levels = np.unique(values[np.abs(values) < 1e30]).astype("f8")
    for below, above in sorted(product(range(4), repeat=2), key=sum, reverse=True):
        if len(levels) >= 8 + below + above:
            core = levels[below : len(levels) - above]
            far = 3 * (core[-1] - core[0])
            low_gap = not below or core[0] - levels[below - 1] > far
            high_gap = not above or levels[-above] - core[-1] > far
            if low_gap and high_gap:
                return core[0], core[-1]
    return (levels[0], levels[-1]) if len(levels) else (0.0, 0.0)
