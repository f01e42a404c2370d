"""The test for unfamiliar samples, as a model holds it."""

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.schema import frame


class Detector(Record):
    """Flags a sample that has a channel far out of range, or that lies far from every class.

    A signal is also flagged if it lies nearer to a known fault than to any class.
    """

    reach: Finite | None = None
    """For each channel, the largest root mean square of its standardised values."""
    gaussian: Gaussian | None = None
    limits: Finite | None = None
    """The largest distance from each of its classes."""
    faults: int = 0
    """So many rows of the Gaussian follow its classes, with no limit and not `known`."""

    def flags(self, inputs: Inputs, modality: str) -> Array:
        flags = np.zeros(len(inputs.samples), bool)
        if self.reach is not None:
            flags |= (channel_sizes(inputs, modality) > self.reach).any(axis=1)
        if self.gaussian and self.limits is not None:
            known = np.flatnonzero(self.gaussian.known)
            for rows in chunks.batches(len(flags), sum(self.gaussian.means.shape)):
                distances = self.gaussian.distances(inputs.embeddings(modality)[rows])
                to_classes = distances[:, known]
                flags[rows] |= (to_classes > self.limits[known]).all(axis=1)
                if self.faults:
                    to_faults = distances[:, -self.faults :]
                    flags[rows] |= to_faults.min(axis=1) < to_classes.min(axis=1)
        return flags & inputs.present(modality)


def channel_sizes(inputs: Inputs, modality: str) -> Array:
    """(samples, channels): the root mean square of standardised values, or NaN if missing."""
    column = inputs.column(modality)
    scale = inputs.schema.moments[modality]
    sizes = np.full((len(column.values), len(scale.mean)), np.nan, "f4")
    present = np.flatnonzero(column.present)
    if not len(present):
        return sizes
    cells = column.values[:1].size if column.dense else chunks.CELLS
    for batch in chunks.batches(len(present), cells):
        rows = present[batch]
        values = column.values[rows] if column.dense else np.stack([*column.values[rows]])
        squares = np.square((values - scale.mean) / frame.deviation(scale), dtype="f8")
        sizes[rows] = np.sqrt(squares.reshape(len(rows), -1, len(scale.mean)).mean(axis=1))
    return sizes
