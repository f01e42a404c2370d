"""Exact discrete Gaussian noise from OpenDP, which draws on the system's randomness."""

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array


def require_sampler() -> None:
    require("opendp", "Noise for epsilon")


def discrete_gaussian(count: int, sigma: float) -> Array:
    require_sampler()
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    space = domains.vector_domain(domains.atom_domain(T="i64")), metrics.l2_distance(T="f64")
    return np.array(measurements.make_gaussian(*space, scale=sigma)([0] * count), "i8")
