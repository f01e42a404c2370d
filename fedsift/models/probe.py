"""A narrow space for runs with noise, found from made-up samples so that it costs no privacy.

Noise grows with the number of dimensions, and most of an embedding's dimensions repeat each other.
So signals keep the directions in which the embeddings of random signals vary most, nearly whitened,
and so do the curves of a stored table's frame. Nothing can stand in for images, text or sound.
"""

from functools import lru_cache

import numpy as np

from fedsift.common.records import Array
from fedsift.models import layers
from fedsift.models.bank import bank_for
from fedsift.models.layers import Affine, Layer
from fedsift.models.spaces import curves
from fedsift.values import Shape

SAMPLES = 1500
WHITENING = 0.375
"""Each direction is divided by its variance to this power. A half would whiten fully."""


def narrowing(shape: Shape) -> list[Layer]:
    """The layers from a signal's embedding, or a table's columns, to the narrow space."""
    channels = len(shape.channels)
    if shape.kind == "table":
        before, length = curves(channels), 0
    else:
        before, length = (), 128 if shape.ragged else min(shape.length, 256)
    centre, directions = _directions(channels, length)
    return [*before, Affine(bias=-centre), Affine(weight=directions[:, : shape.size])]


@lru_cache(maxsize=16)
def _directions(channels: int, length: int) -> tuple[Array, Array]:
    """The made-up embeddings' mean and scaled principal directions. A table has no length."""
    random = np.random.RandomState(0)
    if length:
        signals = [signal(random, max(length, 8), channels) for _ in range(SAMPLES)]
        embeddings = bank_for(channels).embed(signals).astype("f8")
    else:
        embeddings = layers.apply(curves(channels), random.randn(SAMPLES, channels))
        embeddings = embeddings.astype("f4").astype("f8")
    variances, directions = np.linalg.eigh(np.cov(embeddings.T))
    variances, directions = variances[::-1], directions[:, ::-1]
    directions *= np.sign(random.randn(len(directions)) @ directions)
    scales = (variances.clip(0) + 1e-4 * variances[0]) ** -WHITENING
    return embeddings.mean(axis=0).astype("f4"), (directions * scales).astype("f4")


def signal(random: np.random.RandomState, length: int, channels: int) -> Array:
    """Coloured noise with a rhythm, in related channels of any strength and level."""

    def varying(between: float, within: float) -> Array:
        return between * random.randn() + within * random.randn(channels)

    frequencies = (np.fft.rfftfreq(length) + 1 / length)[:, None]
    log_tempo = random.uniform(np.log(2 / length), -1)
    rhythm = np.exp(-(((np.log(frequencies) - log_tempo) / 0.2) ** 2))
    spectrum = frequencies ** -(0.6 + varying(0.5, 0.2)) * (1 + 3 * random.rand() * rhythm)
    spectrum[0] = 0
    real, imaginary = random.randn(2, *spectrum.shape)
    waves = np.fft.irfft(spectrum * (real + 1j * imaginary), length, axis=0)
    waves += 0.6 * waves[:, :3] @ random.randn(min(channels, 3), channels)
    strength = np.exp(varying(0.8, 0.4) - 0.8)
    level = random.rand() * random.randn(channels)
    return np.asarray(waves / waves.std(axis=0) * strength + level, "f4")
