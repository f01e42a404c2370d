"""What the coordinator sends."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedsift import limits
from fedsift.common.records import Record
from fedsift.protocol.replies import Advert
from fedsift.values import (
    ByteCount,
    Content,
    Credential,
    Delivery,
    HeadStart,
    Moments,
    Name,
    Natural,
    Parcel,
    Payload,
    Plan,
    Pooled,
    Privacy,
    Reading,
    Schema,
    Token,
    Total,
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
    privacy: Privacy | None = None
    strategy: str = ""
    rounds: int = 0
    plan: Plan | None = None
    """What the study will ask for, so that an owner can approve it first."""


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


# ---- A sum under masks, under noise, or both. Without masks, `Add` is its only step ----


class Stage(Request):
    stage: Annotated[int, Field(ge=0, le=16)]


def context_of(run: str, stage: int) -> bytes:
    return f"{run} {stage}".encode()


class Peer(Record):
    name: Name
    advert: Advert
    credential: Credential | None


class Advertise(Stage):
    message_type = "query.advertise"


class Share(Stage):
    message_type = "query.share"

    peers: Annotated[list[Peer], Field(max_length=limits.SUMMED_SITES)]
    threshold: int


class Briefing(Setup):
    """The schema is only a layout. All else follows from the totals."""

    sites: Annotated[int, Field(ge=1, le=limits.SITES)]
    first: Natural
    totals: list[Total]
    """From the `first` that the site lacks."""
    counted: list[Natural]
    """The stages whose totals have this site's part in them."""


class Add(Briefing, Stage):
    message_type = "query.add"

    inbox: list[bytes]
    """Each peer's envelope for this site. Empty from one that sent none."""


class Confirm(Stage):
    message_type = "query.confirm"

    survivors: list[Natural]
    """The positions of the peers whose vectors came."""


class Unmask(Stage):
    message_type = "query.unmask"

    signatures: list[tuple[Natural, bytes]]


class Conclude(Briefing):
    message_type = "evaluate.conclude"


SUMMING = (Advertise, Share, Add, Confirm, Unmask, Conclude)
VISITING = (Greet, Contribute, Refit, Finish)
ROUNDS = (Describe, Draft, Sign, Enrol, Offer, Collect, Close)
REQUESTS: tuple[type[Request], ...] = (*ROUNDS, *VISITING, *SUMMING, Notice)
