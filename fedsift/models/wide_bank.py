"""A signal's wide features: random kernels that span the window, whatever its length.

They depend on no data, so every site has the same. Dilations up to the window's length, and shares
of steps above a threshold, are from ROCKET and MiniRocket (Dempster et al., arXiv:2012.08791).
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fedsift.common.records import Array, Finite, Record
from fedsift.models.bank import by_length, channels_read

DILATIONS = 8
TAPS = 9
POOLS = 8
FEWEST_RESPONSES = 48
"""A stride leaves at least this many to pool."""


class WideBank(Record):
    """Each kernel's response r, and z = (r - its mean) / its deviation, is pooled over time by

        mean relu(r + bias),  log deviation,  max z
        the shares of steps with r just above zero, r above a threshold, and z above another
        mean relu(z) cos(pi k t) for k = 1, 2 and t from 0 to 1, which say where it responds

    A share counts a step in part while it is within `ramp` deviations of the threshold, so that
    rounding cannot tip it. The signal is mirrored at both ends.
    """

    kernels: Finite
    """(dilations, kernels, 2 * channels, taps): of the channels, and then of their differences."""
    dilations: list[int]
    strides: list[int]
    """For each dilation, the steps between responses. Those of a long kernel change slowly."""
    biases: Finite
    """(dilations, kernels)"""
    thresholds: Finite
    """(dilations, 2, kernels)"""
    floor: float = 1e-4
    """Added to each deviation, since a smaller one may be rounding."""
    ramp: float = 0.05

    @property
    def width(self) -> int:
        return POOLS * self.biases.size

    def reach(self, dilation: int) -> int:
        """The steps that a kernel covers on either side."""
        return dilation * (self.kernels.shape[-1] // 2)

    def embed(self, values: Sequence[Array]) -> Array:
        """(n, width) from standardised (time, channels) signals of any lengths."""
        features = np.empty((len(values), self.width), "f4")
        for rows, signals in by_length(values, self.kernels.shape[1]):
            features[rows] = self._pool(signals)
        return features

    def _pool(self, signals: Array) -> Array:
        length = signals.shape[1]
        differences = np.diff(signals, axis=1, prepend=signals[:, :1])
        sources = np.concatenate([signals, differences], axis=2)

        pooled = []
        for index, (dilation, stride) in enumerate(zip(self.dilations, self.strides, strict=True)):
            kernels, steps = self.kernels[index], np.arange(0, length, stride)
            offsets = dilation * np.arange(kernels.shape[-1]) - self.reach(dilation)
            patches = sources.take(mirrored(steps[:, None] + offsets, length), axis=1)
            patches = patches.reshape(len(signals) * len(steps), -1)
            responses = patches @ kernels.transpose(2, 1, 0).reshape(-1, len(kernels))
            responses = responses.reshape(len(signals), len(steps), -1)
            pooled += self._pools(responses, index, np.pi * (steps + 0.5) / length)
        return np.concatenate(pooled, axis=1)

    def _pools(self, responses: Array, index: int, phases: Array) -> list[Array]:
        """Each pool of one dilation's (n, steps, kernels) responses, as (n, kernels)."""
        biases, (of_response, of_z) = self.biases[index], self.thresholds[index]
        average = np.full(len(phases), 1 / len(phases), "f4")
        cosines = (np.cos(np.outer([1, 2], phases)) * average).astype("f4")

        mean = average @ responses
        gaps = responses - mean[:, None]
        deviation = np.sqrt(average @ (gaps * gaps)) + self.floor
        z = gaps / deviation[:, None]
        pools = [average @ np.maximum(responses + biases, 0), np.log(deviation), z.max(axis=1)]
        levels = [(threshold - mean) / deviation for threshold in (self.floor / 10, of_response)]
        for level in (*levels, of_z[None]):
            above = z - level[:, None]
            pools.append(average @ above.clip(0, self.ramp, out=above) / self.ramp)
        return [*pools, *(cosines @ np.maximum(z, 0)).swapaxes(0, 1)]


def mirrored(steps: Array, length: int) -> Array:
    """The step of a signal that each stands for, if it goes on in mirror images at both ends."""
    within_period = steps % (2 * length)
    return np.minimum(within_period, 2 * length - 1 - within_period)


@lru_cache(maxsize=16)
def wide_bank_for(channels: int, length: int, width: int) -> WideBank:
    """The bank that every site uses for signals of this shape. A kernel reads a few channels."""
    random = np.random.RandomState(0)  # the only NumPy stream that is frozen across versions
    shape = DILATIONS, width // (DILATIONS * POOLS)
    taps = random.randn(*shape, channels, TAPS)
    sees_level = np.arange(shape[1]) % 8 < 2
    taps[:, ~sees_level] -= taps[:, ~sees_level].mean(axis=-1, keepdims=True)
    taps *= channels_read(random, (*shape, channels))[..., None]
    taps /= np.sqrt((taps**2).sum(axis=(2, 3), keepdims=True))
    kernels = np.zeros((*shape, 2 * channels, TAPS), "f4")
    kernels[:, ::2, :channels] = taps[:, ::2]
    kernels[:, 1::2, channels:] = taps[:, 1::2]

    of_any_size = np.sign(random.randn(*shape)) * np.exp(random.uniform(-5, 1, shape))
    thresholds = np.stack([of_any_size, 0.8 * random.randn(*shape)], axis=1)
    longest = max((length - 1) / (TAPS - 1), 1)
    dilations = np.floor(np.geomspace(1, longest, DILATIONS) + 1e-6).astype(int).tolist()
    return WideBank(
        kernels=kernels,
        dilations=dilations,
        strides=[_stride(dilation, length) for dilation in dilations],
        biases=(0.5 * random.randn(*shape)).astype("f4"),
        thresholds=thresholds.astype("f4"),
    )


def _stride(dilation: int, length: int) -> int:
    """About the dilation. It shares no factor with that, so every step is still read."""
    strides = range(min(dilation + 1, length // FEWEST_RESPONSES), 1, -1)
    return next((stride for stride in strides if math.gcd(stride, dilation) == 1), 1)
