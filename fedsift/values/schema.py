"""What a federation's data looks like: classes, each modality's shape, and the shared scales."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift import limits
from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling, labelling
from fedsift.values.names import Kind, Name, Natural


class Shape(Record):
    """The form of one modality. Sites must agree on it.

    Visitors keep a hash of its `repr`, so a new field must stay out of that.
    """

    kind: Kind
    channels: Annotated[list[Name], Field(max_length=limits.CHANNELS)] = []
    """Names of a signal's channels or of a table's columns."""
    length: Natural = 0
    ragged: bool = False
    """The signals differ in length, and `length` is their median."""
    rate: Annotated[float, Field(ge=0, le=1e12)] = 0.0
    """A signal's steps per second. Zero if no clock tells."""
    unit: Literal["", "g", "mg", "m/s²", "deg/s", "rad/s", "µT", "nT", "gauss"] = ""
    """As a recording's headers state it. In a schema, empty if sites state different ones."""
    embedder: Annotated[str, Field(max_length=64)] = ""
    """A digest of the embedder's weights and preprocessing."""
    width: Annotated[int, Field(ge=0, le=limits.CHANNELS)] = 0
    """The length of an embedding."""
    frame_width: Annotated[int, Field(ge=0, le=limits.CHANNELS)] = 0
    """Its length once it is mapped into the frame's space. Zero if the run uses it as it is."""
    probed: bool = False
    """That space is the narrow one of `fedsift.models.probe`."""
    revision: Annotated[int, Field(ge=0, le=1, repr=False)] = 0
    """How the frame is made. Sums hold only in their own frame, so each keeps its revision. In 0, a
    table's space is random curves, and there is neither an additive model nor wide features."""
    wide_width: Annotated[int, Field(ge=0, le=limits.CHANNELS, repr=False)] = 0
    """The number of wide features beside the frame's space: a signal's, or a wide table's."""

    @property
    def size(self) -> int:
        """The length of the vectors that a model is fitted to."""
        return self.frame_width or self.width

    @property
    def is_curved(self) -> bool:
        """Whether it is a table in random curves, whose exact sums can be solved for its rows."""
        return self.kind == "table" and self.frame_width > 0 and not (self.revision or self.probed)

    @property
    def named(self) -> bool:
        """Whether the channels have names, in alphabetical order. Others are only numbered."""
        return not "".join(self.channels).isdigit()

    @property
    def flexible(self) -> bool:
        """Whether sites may hold different channels of it. See `fedsift.schema.tables`."""
        return self.kind == "table" and self.named


def same_rate(first: float, second: float) -> bool:
    """Whether two rates lie within the tenth by which cheap devices miss their nominal rate."""
    return max(first, second) <= 1.1 * min(first, second)


class Moments(Record):
    """Mean and variance of each channel, over `count` samples."""

    count: Annotated[int, Field(ge=1, le=2**48)]
    mean: Finite
    variance: Finite
    counts: Finite | None = None
    """Where values are missing, how many each channel has. One with none has no mean."""
    partial: bool = False
    """The samples may lack some class. In a frame: so may those that sites were compared with."""
    limit: float = 0.0
    """In a frame: a value this many deviations from the mean counts as missing."""

    @property
    def channel_counts(self) -> Array:
        """How many values each channel has."""
        return np.full(len(self.mean), self.count) if self.counts is None else self.counts

    @property
    def numbers(self) -> int:
        gaps = np.count_nonzero(self.channel_counts < self.count)
        return int(1 + 2 * np.count_nonzero(self.channel_counts) + gaps)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mean.ndim != 1 or self.mean.shape != self.variance.shape:
            raise ValueError("moments are two vectors of one length")
        if (self.variance < 0).any() or max(abs(self.mean).max(), self.variance.max()) > 1e30:
            raise ValueError("moments are out of range")
        if self.counts is not None and not (
            self.counts.shape == self.mean.shape
            and 0 <= self.counts.min() <= self.counts.max() <= self.count
        ):
            raise ValueError("moments have a count for each channel")
        return self


class Schema(Record):
    classes: list[str]
    multi_label: bool
    modalities: dict[str, Shape]
    moments: dict[str, Moments]
    """The scales of signal channels and table columns."""
    wide: dict[str, Moments] = {}
    """The scales of embeddings that are projected. Unscaled, their largest dimensions take over."""

    @property
    def labelling(self) -> Labelling:
        return labelling(self.multi_label)

    @property
    def has_two_classes(self) -> bool:
        """Whether each sample has one of two, so that the chance of one is a risk."""
        return len(self.classes) == 2 and not self.multi_label

    @property
    def sides(self) -> int:
        """The number of classes. With several labels each counts twice: with it, and without."""
        return len(self.classes) * (2 if self.multi_label else 1)
