"""The test for unfamiliar samples, as a model holds it."""

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.schema import frame


class Detector(Record):
    """Scores how far a sample lies from every class, or out of range. The limit is one."""

    reach: Finite | None = None
    """For each channel, the largest root mean square of its standardised values."""
    gaussian: Gaussian | None = None
    limits: Finite | None = None
    """The largest distance from each of its classes."""
    faults: int = 0
    """So many rows of the Gaussian follow its classes. A sample must be nearer to a class."""

    def scores(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        """Zero for a sample that lacks the modality."""
        scores = np.zeros(len(rows))
        if self.reach is not None:
            excess = np.square(channel_sizes(inputs, modality, rows) / self.reach, dtype="f8")
            scores = np.nan_to_num(excess).max(axis=1, initial=0)
            scores[scores <= 1] = 0
        if self.gaussian:
            for batch in chunks.batches(len(rows), sum(self.gaussian.means.shape)):
                distances = self.gaussian.distances(inputs.embeddings(modality)[rows[batch]])
                scores[batch] = np.maximum(scores[batch], self._of_distances(distances))
        return scores * inputs.present(modality)[rows]

    def flags(self, inputs: Inputs, modality: str) -> Array:
        return self.scores(inputs, modality, np.arange(len(inputs.samples))) > 1

    def _of_distances(self, distances: Array) -> Array:
        assert self.gaussian and self.limits is not None
        known = np.flatnonzero(self.gaussian.known)
        scores = (distances[:, known] / self.limits[known]).min(axis=1)
        if self.faults:
            to_faults = distances[:, -self.faults :].min(axis=1)
            scores = np.maximum(scores, distances[:, known].min(axis=1) / (to_faults + 1e-30))
        return np.asarray(scores)


def channel_sizes(inputs: Inputs, modality: str, rows: Array) -> Array:
    """(rows, channels): the root mean square of standardised values, or NaN if missing."""
    column = inputs.column(modality)
    scale = inputs.schema.moments[modality]
    sizes = np.full((len(rows), len(scale.mean)), np.nan, "f4")
    present = np.flatnonzero(column.present[rows])
    if not len(present):
        return sizes
    cells = column.values[:1].size if column.dense else chunks.CELLS
    for batch in chunks.batches(len(present), cells):
        values = column.values[rows[present[batch]]]
        values = values if column.dense else np.stack([*values])
        squares = np.square((values - scale.mean) / frame.deviation(scale), dtype="f8")
        by_step = squares.reshape(len(values), -1, len(scale.mean))
        sizes[present[batch]] = np.sqrt(by_step.mean(axis=1))
    return sizes
