"""The seeded layers that map embeddings into the frame's space.

Every site must draw the same ones. RandomState is the only stream that is frozen across versions.
"""

from functools import lru_cache

import numpy as np

from fedsift.common.records import Array
from fedsift.models.layers import Affine, Layer, Pointwise


@lru_cache(maxsize=16)
def curves(columns: int, width: int = 256) -> tuple[Layer, ...]:
    """A table's space in a stored frame of revision 0.

    It is the columns with their tails drawn in, and soft steps along one to three at a time.
    """
    straight = min(columns, width // 2)
    kept = np.eye(columns) if straight == columns else projection(columns, straight)

    random = np.random.RandomState(0)
    steps = width - straight
    reads = random.rand(steps, columns).argsort() < random.randint(1, 4, (steps, 1))
    slopes = random.randn(steps, columns) * reads
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
    offsets = 0.8 * random.randn(steps)

    mixing = Affine(
        weight=np.c_[kept, slopes.T].astype("f4"),
        bias=np.r_[np.zeros(straight), offsets].astype("f4"),
    )
    return Pointwise(function="arcsinh"), mixing, Pointwise(function="tanh", first=straight)


@lru_cache(maxsize=4)
def projection(given: int, width: int) -> Array:
    """Random orthonormal directions. Their signs are fixed, since QR leaves them to the library."""
    directions, triangle = np.linalg.qr(np.random.RandomState(0).randn(given, width))
    return (directions * np.sign(triangle.diagonal())).astype("f4")
