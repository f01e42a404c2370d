"""All that a site ever sends: one of these records, or a `Refusal` code with a fixed sentence.

No reply has a field for a sample, a per-sample value or fusion.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift import limits
from fedsift.common.records import Finite, Record
from fedsift.values import (
    Budget,
    ByteCount,
    Content,
    Factor,
    Moments,
    Name,
    Natural,
    Payload,
    Shape,
    Token,
    nbytes,
)


class Refusal(IntEnum):
    """Why a site answers with an error. The codes lie clear of Flower's own."""

    MISTAKE = 100
    """A simulated site found a mistake in the user's data or settings. It ends the run."""
    UNABLE = 101
    """A deployed site cannot or may not do this. The details stay in its own log."""
    NO_STORE = 102
    HELD = 103
    """Its owner has not approved the study yet."""


class Reply(Content):
    by_modality: ClassVar[tuple[str, ...]] = ()
    """The fields with an entry for each modality or part that is made from its values."""


class Description(Reply):
    purpose = "description"
    by_modality = ("moments", "wide", "wild")

    version: int
    name: Name
    peers: Annotated[int, Field(ge=0, le=limits.SITES)]
    """How many sites a simulation has. Zero from a deployed site."""
    n_train: Natural
    """Labelled training samples."""
    n_unlabelled: Natural = 0
    n_test: Natural
    classes: Annotated[list[Name], Field(max_length=limits.CLASSES)]
    n_classes: Natural = 0
    """How many of those it has training samples of."""
    multi_label: bool
    modalities: Annotated[dict[Name, Shape], Field(min_length=1, max_length=limits.MODALITIES)]
    moments: dict[Name, Moments]
    """Of signal channels and table columns."""
    wide: dict[Name, Moments] = {}
    """Of embeddings that the frame will project."""
    wild: dict[Name, Annotated[list[Name], Field(max_length=limits.CHANNELS)]] = {}
    """The channels that hold a value such as -9999. Neither the value nor its sample is named."""
    private: list[Name]
    """Modalities from which nothing but the shape will be sent."""
    budget: Budget
    spent: tuple[ByteCount, ByteCount]
    """Bytes sent and received in this run by the site's own log, undone rounds included."""
    contributes: bool = False
    fewest_sites: Annotated[int, Field(ge=0, le=limits.SITES)] = 0
    grouped: bool = False
    """With a secure sum or noise, there are no counts or moments, but these: whether it will add to
    the sums, the smallest sum that its owner allows, and whether its unit of privacy is a group."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, moments in self.moments.items():
            shape = self.modalities.get(name)
            if shape is None or len(moments.mean) != len(shape.channels):
                raise ValueError("moments do not match the channels")
        for name, moments in self.wide.items():
            if name not in self.modalities or len(moments.mean) != self.modalities[name].width:
                raise ValueError("moments do not match the embedding")
        return self


class Greeting(Reply):
    purpose = "description"

    edition: Token
    """Random, and drawn anew when the site's data or its owner's settings change."""
    refitted: Token
    finished: Token
    """The stamps of the last such requests that the site's store still has the results of."""
    description: Description | None = None
    """None if the coordinator has this edition's."""


class Initial(Reply):
    """Seeded or pretrained weights that have seen no data: for each part, one per candidate."""

    purpose = "initial-weights"

    weights: dict[Name, list[dict[str, Finite]]]
    """Empty if they would not fit the budget."""
    sizes: dict[Name, ByteCount]


class Signature(Record):
    """Class means with their counts; or, for some baselines, a mean or a subspace."""

    vectors: Finite
    classes: list[Natural] = []
    counts: list[Annotated[Natural, Field(ge=1)]] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.vectors.ndim != 2 or not self.vectors.size or np.abs(self.vectors).max() > 1e15:
            raise ValueError("a signature is a matrix of moderate numbers")
        if not len(self.counts) == len(self.classes) == len(set(self.classes)):
            raise ValueError("a signature has one count per class")
        return self


class Signatures(Reply):
    purpose = "signature"
    by_modality = ("signatures", "moments", "scatters")

    signatures: dict[Name, Signature]
    moments: dict[Name, Moments]
    """Of the embeddings, over the samples whose class is large enough for a signature."""
    scatters: dict[Name, Factor] = {}
    """The sum of (x - m)(x - m)' over those samples, with m the mean of x's class."""

    def payloads(self) -> Iterator[Payload]:
        yield from (("signature", m, len(each.pack())) for m, each in self.signatures.items())
        yield from (("signature", m, len(each.pack())) for m, each in self.scatters.items())


class Scores(Reply):
    purpose = "scores"

    correct: Natural
    """Test samples that the site's model gets right. Shown to people, never to a strategy."""
    trials: Finite | None = None
    """Counts and losses of ways to predict, each summed over the site's training samples."""


class RawBid(Record):
    samples: Natural
    """The training samples that have the part's modality."""
    loss: Annotated[float, Field(ge=0, le=1e9)]
    impact: Annotated[float, Field(ge=0, le=1e9)] = 0.0
    drift: Annotated[float, Field(ge=-1, le=3)] = 0.0
    """Cosine distance of the site's own weights from the shared ones, with `keep_trained`."""
    candidate: Natural = 0


class Uploads(Reply):
    purpose = "control"
    by_modality: ClassVar[tuple[str, ...]] = ("updates", "arrays")

    updates: dict[Name, bytes] = {}
    """For each part, the coded difference between the trained and the shared weights."""
    arrays: dict[Name, dict[Name, Finite]] = {}
    """For each of those parts, what the recipe sends with it: SCAFFOLD's control variate."""

    def payloads(self) -> Iterator[Payload]:
        yield from (("encoder", part, len(blob)) for part, blob in self.updates.items())
        yield from (("arrays", part, nbytes(arrays)) for part, arrays in self.arrays.items())


class Bids(Scores, Uploads):
    purpose = "bid"
    by_modality = ("bids", *Uploads.by_modality)

    bids: dict[Name, RawBid] = {}


class FinalScores(Scores):
    """Counts over the site's test samples."""

    alone_correct: Natural
    majority_correct: Natural
    rare: Natural
    rare_correct: Natural
    confusion: Finite
    """(true, predicted) counts; with several labels per sample, (class, true, predicted)."""
    histograms: Finite
    """(class, is that class, bin) counts of the predicted probability."""
    gained: Natural | None = None
    """The samples that the model gets right, and training alone does not."""
    design_effect: Annotated[float, Field(ge=1, le=limits.BUDGET)] = 1.0
    """How many test samples are worth an independent one, where patients have several."""
    rho: Annotated[float, Field(ge=0)] = 0.0
    """From a visitor under epsilon, whose counts are all zero: the privacy spent here."""


# ---- A sum under masks, under noise, or both ----

_Key = Annotated[bytes, Field(min_length=32, max_length=32)]


class Advert(Reply):
    """Public keys for one sum."""

    purpose = "masking"

    cipher_key: _Key
    mask_key: _Key
    modalities: Annotated[list[Name], Field(max_length=limits.MODALITIES)]
    fewest: Annotated[int, Field(ge=2, le=limits.SUMMED_SITES)]
    signature: bytes = b""


class Shares(Reply):
    """For each peer, a share of the site's seeds that only that peer can read."""

    purpose = "masking"

    envelopes: list[bytes]


class Summand(Reply):
    """The site's part of a sum. Its length follows from the layout and from earlier totals."""

    purpose = "signature"

    vector: bytes


class Confirmation(Reply):
    purpose = "masking"

    signature: bytes


class Reveal(Reply):
    """For each peer, one of the two shares that it sent."""

    purpose = "masking"

    shares: list[bytes]


class Ready(Reply):
    """The site has its model."""

    purpose = "control"
