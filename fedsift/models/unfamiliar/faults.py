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
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.schema import frame

TURNED_CLASSES = 24
TURNED_SAMPLES = 4
"""The most classes that are turned, and the samples of each."""
LOUDNESSES = (0.25, 0.5, 1.0, 2.0)
NOISE_SAMPLES = 32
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
        """Make the faults from the site's `rows`. `sides` says which class each is in."""
        column = inputs.column(modality)
        scale = inputs.schema.moments[modality]

        def mean_embedding(signals: Sequence[Array]) -> Array:
            made_up = replace(column, values=Column.of_items("signal", signals).values)
            samples = Samples("", [""] * len(signals), [()] * len(signals), {modality: made_up})
            return np.asarray(inputs.of(samples, made_up=True).embeddings(modality).mean(axis=0))

        size = NOISE_SAMPLES, inputs.schema.modalities[modality].length, len(scale.mean)
        noise = generator(0, "noise").normal(size=size) * frame.deviation(scale)
        noises = [mean_embedding([*(scale.mean + loudness * noise)]) for loudness in LOUDNESSES]

        counts = sides.sum(axis=0)
        turnable = np.count_nonzero(counts) if len(scale.mean) % 3 == 0 else 0
        shifts, turned_sides = [], []
        for side in np.argsort(-counts, kind="stable")[: min(TURNED_CLASSES, turnable)]:
            members = rows[sides[:, side]]
            spaced = np.linspace(0, len(members) - 1, TURNED_SAMPLES).astype(int)
            chosen = members[np.unique(spaced)]
            upright = inputs.embeddings(modality)[chosen].mean(axis=0)
            for turned in zip(*map(_turns, column.values[chosen]), strict=True):
                shifts.append(mean_embedding(turned) - upright)
                turned_sides.append(side)
        return cls(np.array(noises), np.reshape(shifts, (-1, len(noises[0]))), turned_sides)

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
    for first, second in ((0, 1), (1, 2), (2, 0)):
        for sign in (1, -1):
            turned = signal.reshape(len(signal), -1, 3).copy()
            turned[..., [first, second]] = turned[..., [second, first]] * [sign, -sign]
            yield turned.reshape(signal.shape)
