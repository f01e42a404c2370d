"""A narrow space for runs with noise, found from made-up samples so that it costs no privacy.

Noise grows with the number of dimensions, and most of an embedding's dimensions repeat each other.
So signals and tables keep the directions in which the embeddings of random signals and rows vary
most, nearly whitened. Nothing can stand in for images, text or sound, which are only projected.

Saved models depend on all of this. RandomState is the only stream that is frozen across versions.
"""

from functools import lru_cache

import numpy as np

from fedsift.common.records import Array
from fedsift.models.bank import Bank
from fedsift.schema import frame
from fedsift.values import Shape

SAMPLES = 1500
WHITENING = 0.375
"""Each direction is divided by its variance to this power. A half would whiten fully."""


def narrowed(embeddings: Array, shape: Shape) -> Array:
    """(n, shape.size) from (n, shape.width), centred on the made-up samples."""
    if shape.kind not in ("signal", "table"):
        return frame.coordinates(embeddings, shape)
    if shape.kind == "table":
        embeddings = frame.curved(embeddings, frame.TABLE_WIDTH)
    centre, directions = directions_of(shape)
    return (embeddings - centre) @ directions


def directions_of(shape: Shape) -> tuple[Array, Array]:
    """For a signal or a table: the centre, and a column for each direction."""
    length = 0 if shape.kind == "table" else 128 if shape.ragged else min(shape.length, 256)
    centre, directions = _directions(len(shape.channels), length)
    return centre, directions[:, : shape.size]


@lru_cache(maxsize=16)
def _directions(channels: int, length: int) -> tuple[Array, Array]:
    random = np.random.RandomState(0)
    if length:
        bank = Bank(channels)
        made = [bank.embed([_signal(random, max(length, 8), channels)]) for _ in range(SAMPLES)]
    else:
        made = [frame.curved(random.randn(SAMPLES, channels), frame.TABLE_WIDTH)]
    embeddings = np.concatenate(made, dtype="f8")
    variances, directions = (each[..., ::-1] for each in np.linalg.eigh(np.cov(embeddings.T)))
    directions *= np.sign(random.randn(len(directions)) @ directions)
    scales = (variances.clip(0) + 1e-4 * variances[0]) ** -WHITENING
    return embeddings.mean(axis=0).astype("f4"), (directions * scales).astype("f4")


def _signal(random: np.random.RandomState, length: int, channels: int) -> Array:
    """Coloured noise with a rhythm, in related channels of any strength and level."""

    def varying(between: float, within: float) -> Array:
        return between * random.randn() + within * random.randn(channels)

    frequencies = (np.fft.rfftfreq(length) + 1 / length)[:, None]
    rhythm = np.exp(-(((np.log(frequencies) - random.uniform(np.log(2 / length), -1)) / 0.2) ** 2))
    spectrum = frequencies ** -(0.6 + varying(0.5, 0.2)) * (1 + 3 * random.rand() * rhythm)
    spectrum[0] = 0
    real, imaginary = random.randn(2, *spectrum.shape)
    waves = np.fft.irfft(spectrum * (real + 1j * imaginary), length, axis=0)
    waves += 0.6 * waves[:, :3] @ random.randn(min(channels, 3), channels)
    strength, level = np.exp(varying(0.8, 0.4) - 0.8), random.rand() * random.randn(channels)
    return np.asarray(waves / waves.std(axis=0) * strength + level, "f4")
