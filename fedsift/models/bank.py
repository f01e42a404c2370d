"""The embedder for signals: a frozen bank of random convolutions, in NumPy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsift.common.records import Array, Finite, Record

IDENTITY = "bank-1"
KERNELS = 32
TAPS = 7
DILATIONS = (1, 2, 4, 8)
FLOOR = 0.01
"""Responses that vary by less than this share of a channel's deviation are sensor noise."""


class ConvolutionBank(Record):
    """Convolutions, each pooled over time by its mean ReLU and by its log deviation."""

    batch: ClassVar[int] = 256

    identity: str
    kernels: Finite
    """(dilations, kernels, channels, taps)"""
    biases: Finite
    """(dilations, kernels)"""
    dilations: list[int]
    floor: float
    """Added to a deviation before its logarithm is taken."""

    @property
    def width(self) -> int:
        return 2 * self.biases.size

    def span(self, dilation: int) -> int:
        """The steps that a kernel covers at this dilation."""
        return dilation * (self.kernels.shape[-1] - 1) + 1

    def shortest(self, dilation: int) -> int:
        """The length to which a shorter signal is mirrored, so that it has responses to pool."""
        return self.span(dilation) + self.kernels.shape[-1]

    def embed(self, values: Sequence[Array]) -> Array:
        """(n, width) from standardised (time, channels) signals of any lengths."""
        embeddings = np.empty((len(values), self.width), "f4")
        for rows, signals in by_length(values, self.kernels.shape[1]):
            embeddings[rows] = self._pool(signals)
        return embeddings

    def _pool(self, signals: Array) -> Array:
        pooled = []
        for dilation, kernels, biases in zip(
            self.dilations, self.kernels, self.biases, strict=True
        ):
            padded = signals
            missing = self.shortest(dilation) - signals.shape[1]
            if missing > 0:
                padded = np.pad(signals, ((0, 0), (0, missing), (0, 0)), "symmetric")
            patches = sliding_window_view(padded, self.span(dilation), axis=1)[..., ::dilation]
            filters = kernels.reshape(len(kernels), -1)
            responses = patches.reshape(*patches.shape[:2], -1) @ filters.T
            average = np.full(responses.shape[1], 1 / responses.shape[1], "f4")
            pooled.append(average @ np.maximum(responses + biases, 0))
            responses -= (average @ responses)[:, None]
            pooled.append(np.log(np.sqrt(average @ (responses * responses)) + self.floor))
        return np.concatenate(pooled, axis=1)


def by_length(values: Sequence[Array], kernels: int) -> Iterator[tuple[list[int], Array]]:
    """Batches of signals of one length, whose responses stay inside the processor's cache."""
    rows_of = defaultdict(list)
    for row, signal in enumerate(values):
        rows_of[signal.shape].append(row)
    for (length, channels), rows in rows_of.items():
        step = max(1, 2**17 // (length * max(kernels, 8 * channels)))
        for start in range(0, len(rows), step):
            batch = rows[start : start + step]
            yield batch, np.array([values[row] for row in batch], "f4")


def channels_read(random: np.random.RandomState, shape: tuple[int, int, int]) -> Array:
    """(dilations, kernels, channels): the few channels that each kernel reads."""
    most_read = max(3, shape[2] // 8)
    return random.rand(*shape).argsort() < random.randint(1, most_read + 1, (*shape[:2], 1))


@cache
def bank_for(channels: int) -> ConvolutionBank:
    """The bank that every site uses for this many channels. Each kernel reads a few of them."""
    random = np.random.RandomState(0)  # the only NumPy stream that is frozen across versions
    shape = (len(DILATIONS), KERNELS, channels)
    reads = channels_read(random, shape)
    kernels = (random.randn(*shape, TAPS) * reads[..., None]).reshape(*shape[:2], -1)
    kernels /= np.linalg.norm(kernels, axis=2, keepdims=True)
    return ConvolutionBank(
        identity=IDENTITY,
        kernels=kernels.reshape(*shape, TAPS).astype("f4"),
        biases=(0.5 * random.randn(*shape[:2])).astype("f4"),
        dilations=list(DILATIONS),
        floor=FLOOR,
    )
