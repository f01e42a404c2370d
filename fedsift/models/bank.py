"""The embedder for signals: a frozen bank of random convolutions, in NumPy."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsift.common.records import Array

KERNELS = 32
TAPS = 7
DILATIONS = (1, 2, 4, 8)
WIDTH = 2 * KERNELS * len(DILATIONS)
FLOOR = 0.01
"""Responses that vary by less than this share of a channel's deviation are sensor noise."""


class Bank:
    """Each kernel reads a few channels, and is pooled by mean ReLU and by log deviation."""

    identity = "bank-1"
    width = WIDTH
    batch = 256

    def __init__(self, channels: int) -> None:
        random = np.random.RandomState(0)  # the only NumPy stream that is frozen across versions
        shape = (len(DILATIONS), KERNELS, channels)
        most = max(3, channels // 8)
        reads = random.rand(*shape).argsort() < random.randint(1, most + 1, (*shape[:2], 1))
        kernels = (random.randn(*shape, TAPS) * reads[..., None]).reshape(*shape[:2], -1)
        self.kernels = (kernels / np.linalg.norm(kernels, axis=2, keepdims=True)).astype("f4")
        self.biases = (0.5 * random.randn(*shape[:2])).astype("f4")

    def embed(self, values: Sequence[Array]) -> Array:
        """(n, WIDTH) from standardised (time, channels) signals of any lengths."""
        by_length = defaultdict(list)
        for row, signal in enumerate(values):
            by_length[len(signal)].append(row)
        embeddings = np.empty((len(values), WIDTH), "f4")
        for rows in by_length.values():
            step = max(1, 2**14 // values[rows[0]].size)  # stay inside the processor's cache
            for start in range(0, len(rows), step):
                chunk = rows[start : start + step]
                embeddings[chunk] = self._pool(np.array([values[row] for row in chunk], "f4"))
        return embeddings

    def _pool(self, signals: Array) -> Array:
        pooled = []
        for dilation, kernels, biases in zip(DILATIONS, self.kernels, self.biases, strict=True):
            span = dilation * (TAPS - 1) + 1
            short = max(0, span + TAPS - signals.shape[1])
            padded = (
                np.pad(signals, ((0, 0), (0, short), (0, 0)), "symmetric") if short else signals
            )
            patches = sliding_window_view(padded, span, axis=1)[..., ::dilation]
            responses = patches.reshape(*patches.shape[:2], -1) @ kernels.T
            average = np.full(responses.shape[1], 1 / responses.shape[1], "f4")
            pooled.append(average @ np.maximum(responses + biases, 0))
            responses -= (average @ responses)[:, None]
            pooled.append(np.log(np.sqrt(average @ (responses * responses)) + FLOOR))
        return np.concatenate(pooled, axis=1)
