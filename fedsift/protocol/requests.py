"""What the coordinator sends."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedsift import limits
from fedsift.common.records import Finite, Record
from fedsift.protocol.content import VERSION, Content, Payload, Seals, nbytes
from fedsift.values import ByteCount, Moments, Natural, Peer, Prior, Schema, Terms, Token, Total

Stage = Annotated[int, Field(ge=0, le=limits.STATISTICS)]
"""A statistic's position among those of the run."""


class Request(Content):
    message_type: ClassVar[str]
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Describe(Request):
    message_type = "query.describe"
    version: int = VERSION
    terms: Terms
    founding: bool = False
    """The frame is still to be made, which needs more moments."""
    edition: Token = ""
    """In a visit: that of the site's data, as the coordinator has it."""
    erasures: Seals = []
    """In a visit: the federation's, sealed. The site keeps them."""


class Setup(Request):
    """A request that names the schema."""

    schema_: Schema


class Draft(Setup):
    message_type = "query.draft"
    parts: list[str]
    room: int
    """The bytes that the site's budget leaves for the answer."""


class Sign(Setup):
    message_type = "query.sign"
    modalities: list[str]
    room: ByteCount


class Briefing(Setup):
    """A request that brings the totals so far, from the `first` that the site lacks."""

    sites: Annotated[int, Field(ge=1, le=limits.SITES)] = 1
    """The most sites that a total may have."""
    first: Stage = 0
    totals: list[Total] = []


class Compute(Briefing):
    message_type = "query.compute"
    stage: Stage
    inbox: list[bytes] = []
    """In a secure sum, each peer's envelope for this site. Empty from one that sent none."""


class Delivery(Record):
    """Brings a site's copy of one part of an encoder up to date."""

    part: str
    group: int = 0
    snapshot: dict[str, Finite] | None = None
    """The weights in full. An empty snapshot is a head of zeros."""
    steps: list[bytes] = []
    """Or the coded differences since the version that the site holds."""


class Parcel(Record):
    """A strategy's own arrays for one part. They replace the ones that the site had."""

    part: str
    arrays: dict[str, Finite]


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
    hyperparameters: dict[str, float] = {}
    """What the method has chosen, from all sites' trials."""
    stamp: Token = ""
    """In a visit: names all that the site is sent here, so that it need not be sent again."""

    def payloads(self) -> Iterator[Payload]:
        for delivery in self.deliveries:
            size = sum(map(len, delivery.steps)) + nbytes(delivery.snapshot or {})
            yield "encoder", delivery.part, size
        for parcel in self.parcels:
            yield "arrays", parcel.part, nbytes(parcel.arrays)


class Enrol(Step, Briefing):
    message_type = "evaluate.enrol"
    counted: list[Stage] = []
    """The totals that have this site's part in them."""
    scales: dict[str, Moments] = {}
    """Moments of each modality's embeddings over the federation."""
    priors: dict[str, Prior] = {}

    def payloads(self) -> Iterator[Payload]:
        yield from super().payloads()
        for modality, prior in self.priors.items():
            yield "head-start", modality, len(prior.pack())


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
    text: Annotated[str, Field(max_length=limits.NOTICE_LENGTH)]
    ends_visit: bool = False


class SecureStep(Request):
    """A step of the secure sum of one statistic."""

    stage: Stage


class Advertise(SecureStep):
    message_type = "query.advertise"


class Share(SecureStep):
    message_type = "query.share"
    peers: Annotated[list[Peer], Field(max_length=limits.SUMMED_SITES)]
    threshold: int


class Confirm(SecureStep):
    message_type = "query.confirm"
    survivors: list[Natural]
    """The positions of the peers whose vectors came."""


class Unmask(SecureStep):
    message_type = "query.unmask"
    signatures: list[tuple[Natural, bytes]]


REQUESTS: tuple[type[Request], ...] = (
    *(Describe, Compute, Draft, Sign, Enrol, Offer, Collect, Close, Notice),
    *(Advertise, Share, Confirm, Unmask),
)
