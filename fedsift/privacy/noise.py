"""Exact discrete Gaussian noise from OpenDP, which draws on the system's randomness."""

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array


def require_sampler() -> None:
    require("opendp", "Noise for epsilon")


def discrete_gaussian(count: int, sigma: float) -> Array:
    """Draw `count` independent integers with mean zero and scale `sigma`."""
    require_sampler()
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    integer_vectors = domains.vector_domain(domains.atom_domain(T="i64"))
    add_noise = measurements.make_gaussian(integer_vectors, metrics.l2_distance(T="f64"), sigma)
    return np.array(add_noise([0] * count), "i8")
