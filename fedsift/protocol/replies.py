"""All that a site ever sends: one of these records, or a `Refusal` code with a fixed sentence.

No reply has a field for a sample, a per-sample value or fusion.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated

from pydantic import Field

from fedsift.common.records import Finite, Record
from fedsift.protocol.content import VERSION, Content, Payload, Seals, nbytes
from fedsift.values import (
    Advert,
    ByteCount,
    Contribution,
    FinalScores,
    Name,
    Natural,
    Profile,
    Token,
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
    DISK = 104
    """Its disk is full or failing. It may do better later."""


class Reply(Content):
    pass


class Description(Reply):
    purpose = "description"
    version: int = VERSION
    profile: Profile | None
    """None in a visit, if the coordinator has this edition's."""
    spent: tuple[ByteCount, ByteCount]
    """Bytes sent and received in this run by the site's own log, undone rounds included."""
    edition: Token = ""
    """In a visit: random, and drawn anew when the site's data or its owner's settings change."""
    enrolled: Token = ""
    closed: Token = ""
    """In a visit: the stamps of the last such steps whose results the site's store still has."""
    erasures: Seals = []
    """In a visit: those that the site has kept, and that the coordinator no longer names."""


class Summand(Reply):
    """The site's part of a statistic. Its length follows from the schema and earlier totals."""

    purpose = "signature"
    vector: bytes
    """Empty from a visitor that has too little epsilon left."""
    statistic: str = ""


class Initial(Reply):
    """Seeded or pretrained weights that have seen no data: for each part, one per candidate."""

    purpose = "initial-weights"
    weights: dict[Name, list[dict[str, Finite]]]
    """Empty if they would not fit the budget."""
    sizes: dict[Name, ByteCount]


class Signatures(Reply):
    purpose = "signature"
    contributions: dict[Name, Contribution]

    def payloads(self) -> Iterator[Payload]:
        for modality, contribution in self.contributions.items():
            if contribution.signature:
                yield "signature", modality, len(contribution.but(moments=None).pack())


class Scores(Reply):
    purpose = "scores"
    correct: Natural = 0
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
    updates: dict[Name, bytes] = {}
    """For each part, the coded difference between the trained and the shared weights."""
    arrays: dict[Name, dict[Name, Finite]] = {}
    """For each of those parts, what the recipe sends with it: SCAFFOLD's control variate."""

    def payloads(self) -> Iterator[Payload]:
        for part, blob in self.updates.items():
            yield "encoder", part, len(blob)
        for part, arrays in self.arrays.items():
            yield "arrays", part, nbytes(arrays)


class Bids(Scores, Uploads):
    purpose = "bid"
    bids: dict[Name, RawBid] = {}


class Closed(Reply):
    """The site has its model."""

    purpose = "scores"
    scores: FinalScores | None = None
    """None under a secure sum or noise."""
    rho: Annotated[float, Field(ge=0)] = 0.0
    """Under noise, the privacy that the site has spent in this run."""


class Keys(Reply):
    purpose = "masking"
    advert: Advert


class Shares(Reply):
    """For each peer, a share of the site's seeds that only that peer can read."""

    purpose = "masking"
    envelopes: list[bytes]


class Confirmation(Reply):
    purpose = "masking"
    signature: bytes


class Reveal(Reply):
    """For each peer, one of the two shares that it sent."""

    purpose = "masking"
    shares: list[bytes]
