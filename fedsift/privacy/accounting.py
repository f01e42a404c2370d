"""Privacy spent, as zero-concentrated differential privacy (Bun and Steinke, arXiv:1605.02065).

Gaussian noise of deviation sigma, on a vector that one unit can move by at most `sensitivity` in
length, costs rho = sensitivity^2 / (2 sigma^2). The same holds for discrete Gaussian noise, and
costs add up. Canonne, Kamath and Steinke (arXiv:2004.00010) turn a total into (epsilon, delta):

    epsilon = min over a > 1 of  a rho + log(1 - 1 / a) - (log delta + log a) / (a - 1)

For example, epsilon 1 at delta 1e-5 is rho 0.0306, or sigma 4.05 for a sensitivity of one.
"""

from functools import lru_cache

import numpy as np

_ORDERS = 1 + np.geomspace(1e-3, 1e6, 20_000)
"""The Renyi orders `a` to try. Each gives a valid bound, so a grid never understates epsilon."""


def epsilon_of(rho: float, delta: float) -> float:
    """The epsilon at `delta` that a total cost of `rho` amounts to."""
    if not rho:
        return 0.0
    bounds = _ORDERS * rho + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    return max(float(bounds.min()), 0.0)


@lru_cache
def rho_of(epsilon: float, delta: float) -> float:
    """The largest rho within (epsilon, delta), less a hair so that its shares cannot round over."""
    from scipy.optimize import brentq

    root = brentq(lambda rho: epsilon_of(rho, delta) - epsilon, 0, 2 * epsilon + 1, xtol=1e-300)
    return float(root) * (1 - 1e-9)


def sigma_of(rho: float, sensitivity: float) -> float:
    """The standard deviation of the Gaussian noise that costs `rho`."""
    return float(sensitivity / np.sqrt(2 * rho))
