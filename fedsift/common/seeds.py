"""Randomness that depends on names and round numbers, never on node ids or arrival order."""

import hashlib

import numpy as np


def generator(seed: int, *keys: str | int) -> np.random.Generator:
    """An independent stream for each `(seed, *keys)`, the same in every process."""
    digest = hashlib.sha256(repr((seed, *keys)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))
