"""Made-up machines, whose sensors move together, and whose faults are known."""

import numpy as np
import pandas as pd

SENSORS = ["current", "flow", "pressure", "temperature"]
_MIXING = np.array([[1, 0.8, 0.5, 0], [0, 0.6, 0.5, 0], [0, 0, 0.7, 0], [0, 0, 0, 1]])


def readings(machine, n=400, seed=0):
    """Independent rows about the machine's own level."""
    level = np.random.default_rng(machine).normal(50, 1.5, 4)
    noise = np.random.default_rng([machine, seed, 1]).normal(size=(n, 4))
    return pd.DataFrame(level + noise @ _MIXING, columns=SENSORS).round(3)


def fleet(count=4, n=400):
    return {f"m{machine}": readings(machine, n) for machine in range(count)}


def vibration(machine, n=100, seed=0):
    """(n, 32, 3) windows of a hum, whose loudness varies."""
    rng = np.random.default_rng([machine, seed])
    hum = np.sin(0.9 * np.arange(32)[:, None] + rng.uniform(0, 6.3, (n, 1, 3)))
    loudness = np.exp(rng.normal(0.1 * machine, 0.1, (n, 1, 1)))
    return (loudness * hum + rng.normal(0, 0.3, hum.shape)).astype("f4")
