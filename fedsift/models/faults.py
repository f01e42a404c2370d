"""What a signal's embedding becomes when its sensor is turned, or gives only noise.

Such a sample often lies within a class's limit, which must leave room in every direction. But it
lies nearer still to the mean of samples that were spoiled in the same way (outlier exposure, as in
Hendrycks et al., arXiv:1812.04606). A site makes those means from a few samples of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.data.samples import Column, Samples
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Gaussian
from fedsift.schema import frame

CLASSES, EACH = 24, 4
"""The most classes that are turned, and the samples of each."""
LOUDNESS, NOISES = (0.25, 0.5, 1.0, 2.0), 32
"""Noise is made with these shares of each channel's deviation, this many times."""
TURNED_MARGIN = 1.15
"""How many times nearer to a turned class a sample must be. Some turns change next to nothing."""


class Faults(NamedTuple):
    noises: Array
    """The mean embedding of each loudness."""
    shifts: Array
    """How far each turn moves the embeddings of a class."""
    sides: list[int]
    """The class of each shift."""

    @classmethod
    def of(cls, inputs: Inputs, modality: str, rows: Array, sides: Array) -> Self:
        """`sides` says which class each of the site's `rows` is in."""
        column, scale = inputs.column(modality), inputs.schema.moments[modality]

        def centre(signals: Sequence[Array]) -> Array:
            made = replace(column, values=Column.of_items("signal", signals).values)
            samples = Samples("", [""] * len(signals), [()] * len(signals), {modality: made})
            return np.asarray(inputs.of(samples, made_up=True).embeddings(modality).mean(axis=0))

        size = NOISES, inputs.schema.modalities[modality].length, len(scale.mean)
        noise = generator(0, "noise").normal(size=size) * frame.deviation(scale)
        noises = np.array([centre([*(scale.mean + share * noise)]) for share in LOUDNESS])

        shifts, turned_sides, counts = [], [], sides.sum(axis=0) * (len(scale.mean) % 3 == 0)
        for side in np.argsort(-counts, kind="stable")[: min(CLASSES, np.count_nonzero(counts))]:
            own = rows[sides[:, side]]
            own = own[np.unique(np.linspace(0, len(own) - 1, EACH).astype(int))]
            upright = inputs.embeddings(modality)[own].mean(axis=0)
            for turned in zip(*map(_turns, column.values[own]), strict=True):
                shifts.append(centre(turned) - upright)
                turned_sides.append(side)
        return cls(noises, np.reshape(shifts, (-1, noises.shape[1])), turned_sides)

    def beside(self, classes: Gaussian) -> Gaussian:
        """Each fault as a class, in the basis of the sound ones."""
        turned = classes.means[self.sides] + self.shifts @ classes.basis
        margins = np.repeat([1, TURNED_MARGIN], [len(self.noises), len(turned)])[:, None]
        return classes.but(
            means=np.r_[self.noises @ classes.basis, turned].astype("f4"),
            variances=(classes.variances[classes.known].mean(axis=0) / margins).astype("f4"),
            known=np.ones(len(margins), bool),
        )


def _turns(signal: Array) -> Iterator[Array]:
    """A quarter turn about each axis, both ways. Each three channels are taken as x, y and z."""
    for one, other in ((0, 1), (1, 2), (2, 0)):
        for sign in (1, -1):
            turned = signal.reshape(len(signal), -1, 3).copy()
            turned[..., [one, other]] = turned[..., [other, one]] * [sign, -sign]
            yield turned.reshape(signal.shape)
