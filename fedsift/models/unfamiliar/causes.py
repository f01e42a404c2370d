"""Why a sample is far from normal: which channel is off, and whether it got there by drifting."""

import numpy as np

from fedsift.common.records import Array
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine
from fedsift.models.unfamiliar.detector import Detector, channel_sizes
from fedsift.schema import tables

MEMORY = 30
"""The samples over which the recent level is averaged."""
CALM = 5
"""After a jump, so many samples in a row must be near that level before it moves again."""


def channels_off(detector: Detector, inputs: Inputs, modality: str, rows: Array) -> list[str]:
    """For each sample, the channel or column without which it would be nearest to normal.

    That is the reconstruction-based contribution of Alcala and Qin (2009). A channel that is out of
    its range comes first. An image, a text or a sound has no channels, and is named whole.
    """
    shape = inputs.schema.modalities[modality]
    if detector.reach is None or len(shape.channels) < 2:
        return [shape.channels[0] if shape.channels and shape.named else modality] * len(rows)
    excess = np.nan_to_num(channel_sizes(inputs, modality, rows) / detector.reach)
    chosen = excess.argmax(axis=1)
    within_range = excess.max(axis=1) <= 1
    reads = _dimensions_reading(inputs, modality)
    if detector.gaussian and reads is not None and within_range.any():
        gaps = _whitened_gaps(detector, inputs, modality, rows[within_range])
        whitening = detector.gaussian.basis / np.sqrt(detector.gaussian.variances[0])
        remainders = [_remainder(gaps, whitening[dimensions]) for dimensions in reads]
        chosen[within_range] = np.argmin(remainders, axis=0)
    if shape.named:
        return [tables.column_of(shape.channels[index]) for index in chosen]
    return [f"{modality}[{index}]" for index in chosen]


class RecentLevel:
    """Follows one modality's samples in time, but not across a jump.

    A sample that is far from normal and near this level has drifted. One that is far from both has
    jumped, and stays a fault for as long as it stays away.
    """

    def __init__(self, detector: Detector, modality: str) -> None:
        self._detector, self._modality = detector, modality
        self._level: Array | float = 0.0
        self._calm_for = CALM

    def jumped(self, inputs: Inputs) -> Array:
        """Whether each of the next samples is beyond the limit from the recent level."""
        detector, rows = self._detector, np.arange(len(inputs.samples))
        jumped = np.zeros(len(rows), bool)
        if detector.reach is not None:
            jumped |= (channel_sizes(inputs, self._modality, rows) > detector.reach).any(axis=1)
        if detector.limits is None:
            return jumped
        gaps = _whitened_gaps(detector, inputs, self._modality, rows)
        for row in np.flatnonzero(inputs.present(self._modality)):
            step = gaps[row] - self._level
            jumped[row] |= step @ step / len(step) > detector.limits[0]
            self._calm_for = 0 if jumped[row] else self._calm_for + 1
            if self._calm_for >= CALM:
                self._level = self._level + step / MEMORY
        return jumped


def _whitened_gaps(detector: Detector, inputs: Inputs, modality: str, rows: Array) -> Array:
    gaussian = detector.gaussian
    assert gaussian
    points = inputs.embeddings(modality)[rows] @ gaussian.basis
    return np.asarray((points - gaussian.means[0]) / np.sqrt(gaussian.variances[0]), "f8")


def _dimensions_reading(inputs: Inputs, modality: str) -> Array | None:
    """(channels, dimensions): which depend on each channel. None if a projection mixes them all."""
    embedding = inputs.embedding(modality)
    if any(isinstance(layer, Affine) and layer.weight is not None for layer in embedding.layers):
        return None
    if embedding.bank is None:
        return np.eye(len(inputs.schema.modalities[modality].channels), dtype=bool)
    reads = embedding.bank.kernels.any(axis=3)
    return np.asarray(np.concatenate([reads, reads], axis=1).reshape(-1, reads.shape[2]).T)


def _remainder(gaps: Array, directions: Array) -> Array:
    """The mean square of the gaps, outside of the span of these directions."""
    span, _ = np.linalg.qr(directions.T.astype("f8"))
    left = (gaps**2).sum(axis=1) - ((gaps @ span) ** 2).sum(axis=1)
    return np.asarray(left / max(gaps.shape[1] - len(directions), 1))
