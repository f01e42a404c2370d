"""What the coordinator sends."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedsift.protocol.terms import (
    ByteCount,
    Content,
    Delivery,
    HeadStart,
    Moments,
    Parcel,
    Payload,
    Plan,
    Pooled,
    Reading,
    Schema,
    Token,
    nbytes,
)


class Request(Content):
    purpose = "control"
    message_type: ClassVar[str]

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Describe(Request):
    message_type = "query.describe"

    version: int
    reading: Reading
    sums: bool = False
    """The run will add up sums, so its frame needs more moments."""


class Setup(Request):
    schema_: Schema
    plan: Plan


class Draft(Setup):
    message_type = "query.draft"

    parts: list[str]
    most: int
    """The bytes that the site's budget leaves for the answer."""


class Sign(Setup):
    message_type = "query.sign"

    room: ByteCount = 0
    """For sums, the bytes that the site's budget leaves for the answer."""


class Step(Request):
    """A request that moves the site's store from generation `base` to `base + 1`.

    A repeated or abandoned step names the same base again, which undoes it.
    """

    round: int = 0
    base: int = 0
    committed: int = 0
    """The generation in the coordinator's checkpoint. Older ones can go."""
    deliveries: list[Delivery] = []
    parcels: list[Parcel] = []
    advice: dict[str, float] = {}
    """What the strategy has concluded from all sites' `trials`."""

    def payloads(self) -> Iterator[Payload]:
        yield from (("encoder", each.part, each.payload_bytes()) for each in self.deliveries)
        yield from (("arrays", each.part, nbytes(each.arrays)) for each in self.parcels)


class Enrol(Step):
    message_type = "evaluate.enrol"

    scales: dict[str, Moments]
    """Moments of each modality's embeddings over the federation."""
    head_starts: dict[str, HeadStart]
    pooled: dict[str, Pooled] = {}

    def payloads(self) -> Iterator[Payload]:
        yield from super().payloads()
        yield from (("head-start", m, len(each.pack())) for m, each in self.head_starts.items())
        yield from (("head-start", m, len(each.pack())) for m, each in self.pooled.items())


class Offer(Step):
    message_type = "train.offer"

    upload: list[str] = []
    """Parts to send along with the bids."""
    room: ByteCount = 0
    """The bytes that the site's budget leaves for a recipe's own arrays."""


class Collect(Step):
    message_type = "train.collect"

    upload: list[str]
    room: ByteCount = 0


class Close(Step):
    message_type = "evaluate.close"


class Notice(Request):
    """Words for the site's owner: how a visit ended, or why a run goes on without the site."""

    message_type = "query.notice"

    outcome: Literal["served", "refused", "early"]
    text: Annotated[str, Field(max_length=2000)]
    ends_visit: bool = False


# ---- A visit to a standing federation, whose data, classes and frame change ----


class Greet(Describe):
    message_type = "query.greet"

    edition: Token
    """Of the site's data, as the coordinator has it."""


class Contribute(Sign):
    message_type = "query.contribute"

    modalities: list[str]


class Refit(Enrol):
    message_type = "evaluate.refit"

    setup: Sign
    stamp: Token
    """Names all that the site is sent here, so that it need not be sent again."""


class Finish(Close):
    message_type = "evaluate.finish"

    stamp: Token
    """The same, with the advice."""


VISITING = (Greet, Contribute, Refit, Finish)
REQUESTS: tuple[type[Request], ...] = (
    *(Describe, Draft, Sign, Enrol, Offer, Collect, Close, Notice),
    *VISITING,
)
