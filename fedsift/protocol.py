"""Everything that crosses the network.

The coordinator sends a `Request`, and the site answers with one `Reply`:

    Describe -> Description    once per connection
    Draft    -> Initial        once, from one site, for encoders that are networks
    Sign     -> Signatures     once
    Enrol    -> Scores         once
    Offer    -> Bids           each round
    Collect  -> Uploads        each round, from chosen sites only
    Close    -> FinalScores    once

The replies in the last section are all that a site ever sends, apart from a `Refusal` code with
a fixed sentence. No reply has a field for a sample, a per-sample value or fusion.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift import limits
from fedsift.labelling import Labelling, labelling
from fedsift.records import Finite, Record, Weights

VERSION = 2
JOINT = "(joint)"
"""The part of a joint encoder that belongs to no single modality."""

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Natural = Annotated[int, Field(ge=0, le=limits.SAMPLES)]
ByteCount = Annotated[int, Field(ge=0, le=limits.BUDGET)]
Kind = Literal["image", "signal", "table", "text", "audio"]
Payload = tuple[str, str, int]
"""Purpose, modality and bytes of one item in a message, for the ledger."""


class Refusal(IntEnum):
    """Why a site answers with an error. The codes lie clear of Flower's own."""

    MISTAKE = 100
    """A simulated site found a mistake in the user's data or settings. It ends the run."""
    UNABLE = 101
    """A deployed site cannot or may not do this. The details stay in its own log."""
    NO_STORE = 102


# ---- Terms that both sides use -------------------------------------------------------------


class Reading(Record):
    """How every site reads and embeds its data."""

    seed: int
    window: Annotated[int, Field(ge=2)]
    stride: Annotated[int, Field(ge=1)]
    ignore: list[str]
    multi_label: bool
    embedders: dict[Kind, str]
    precision: Literal["auto", "float32"]
    min_class_size: int


class Shape(Record):
    """The form of one modality. Sites must agree on it."""

    kind: Kind
    channels: Annotated[list[Name], Field(max_length=limits.CHANNELS)] = []
    """Names of a signal's channels or of a table's columns."""
    length: Natural = 0
    ragged: bool = False
    """The signals differ in length, and `length` is their median."""
    embedder: Annotated[str, Field(max_length=64)] = ""
    """A digest of the embedder's weights and preprocessing."""
    width: Annotated[int, Field(ge=0, le=limits.CHANNELS)] = 0
    """The length of an embedding."""

    @property
    def named(self) -> bool:
        """Named channels are in alphabetical order. Others are numbered as they came."""
        return not "".join(self.channels).isdigit()


class Moments(Record):
    """Mean and variance of each channel, over `count` samples."""

    count: Annotated[int, Field(ge=1, le=2**48)]
    mean: Finite
    variance: Finite
    counts: Finite | None = None
    """Where values are missing, how many each channel has. One with none has no mean."""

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
    """What the federation holds. Fixed once the founding sites have described themselves."""

    classes: list[str]
    multi_label: bool
    modalities: dict[str, Shape]
    moments: dict[str, Moments]

    @property
    def labelling(self) -> Labelling:
        return labelling(self.multi_label)


class Budget(Record):
    """Limits on a site's payload bytes. None is no limit."""

    up: ByteCount | None
    down: ByteCount | None
    round_up: ByteCount | None
    round_down: ByteCount | None

    def within(self, other: "Budget") -> "Budget":
        """The smaller of each limit."""
        pairs = {key: (value, getattr(other, key)) for key, value in self}
        return Budget(
            **{
                k: min((v for v in pair if v is not None), default=None)
                for k, pair in pairs.items()
            }
        )


class Plan(Record):
    """What a strategy asks of sites: a recipe, and the choices that every recipe offers."""

    recipe: str = ""
    """The class that the site runs, as module:name. Empty for the plain one."""
    options: dict[str, Any] = {}
    """The strategy's options, if it has a recipe of its own."""

    signature: Literal["none", "classes", "mean", "subspace"] = "none"
    signature_of: Literal["embedder", "raw", "untrained"] = "embedder"
    subspace_rank: int = 3
    head_start: bool = False
    """The enrolment brings a classifier made from the group's signatures."""

    encoder: str
    signal_encoder: Literal["cnn", "head"] = "cnn"
    """What signals get when `encoder` does not name something for them."""
    joint: Literal["inputs", "features", "decisions"] | None = None
    """Train one encoder over all modalities, which it fuses at this depth."""
    joint_from: int = 0
    """Before this round, each branch of a joint encoder is its modality's own encoder."""
    candidates: Annotated[int, Field(ge=1)] = 1
    """Hold this many encoders per modality, and use the one with the lowest loss."""

    train: Literal["before-bid", "on-collect"] = "before-bid"
    upload: Literal["with-offer", "on-collect", "never"] = "on-collect"
    keep_trained: bool = False
    """Keep what was trained here until the coordinator delivers something newer."""
    impact: bool = False
    """Put Shapley impact in the bid."""

    image_size: int
    epochs: int
    batch_size: int
    optimizer: Literal["adam", "sgd"]
    learning_rate: float
    proximal: float = 0.0
    """Adds `proximal / 2 * |w - shared|^2` to the loss."""
    prior_in_loss: bool = False
    """Add the site's class prior to the logits in training, so the encoder need not learn it."""
    replay: bool = False
    """Train heads on the other classes too, by moving samples onto the group's class means."""

    fusion: Literal["weighted", "linear", "forest", "sum"] = "linear"
    prior: Literal["local", "uniform"]
    bits: Literal[4, 8, 32] = 32


class HeadStart(Record):
    """A group's classifier before any training, in standardised embedder space."""

    MOST_RANK: ClassVar[int] = 96
    """The most directions of spread that are sent. The rest becomes one number."""

    means: Finite
    """(classes, width)"""
    support: Finite
    """How many sites stand behind each mean. Zero: no site signed the class."""
    spread: Finite
    """(rank, width) int8. Its rows, times `scales`, factor the covariance between sites."""
    scales: Finite
    rest: float
    """The variance per dimension that the factor leaves out."""
    individuality: float
    """The share of a class's variance that lies between sites, beyond sampling noise."""


class Delivery(Record):
    """Brings a site's copy of one part of an encoder up to date."""

    part: str
    group: int = 0
    snapshot: dict[str, Finite] | None = None
    """The weights in full. An empty snapshot is a head of zeros."""
    steps: list[bytes] = []
    """Or the coded differences since the version that the site holds."""

    def payload_bytes(self) -> int:
        return sum(map(len, self.steps)) + _nbytes(self.snapshot or {})


class Parcel(Record):
    """A method's own arrays for one part. They replace the ones that the site had."""

    part: str
    arrays: dict[str, Finite]


class Content(Record):
    """A whole message."""

    purpose: ClassVar[str]
    """The ledger's word for the bytes that `payloads` does not list."""

    def payloads(self) -> Iterator[Payload]:
        return iter(())


# ---- What the coordinator sends ------------------------------------------------------------


class Request(Content):
    purpose = "control"
    message_type: ClassVar[str]

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Describe(Request):
    message_type = "query.describe"

    version: int
    reading: Reading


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

    def payloads(self) -> Iterator[Payload]:
        yield from (("encoder", each.part, each.payload_bytes()) for each in self.deliveries)
        yield from (("arrays", each.part, _nbytes(each.arrays)) for each in self.parcels)


class Enrol(Step):
    message_type = "evaluate.enrol"

    scales: dict[str, Moments]
    """Moments of each modality's embeddings over the federation."""
    head_starts: dict[str, HeadStart]

    def payloads(self) -> Iterator[Payload]:
        yield from super().payloads()
        yield from (("head-start", m, len(each.pack())) for m, each in self.head_starts.items())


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


# ---- What a site sends ---------------------------------------------------------------------


class Reply(Content):
    by_modality: ClassVar[tuple[str, ...]] = ()
    """The fields with an entry for each modality or part that is made from its values."""


class Description(Reply):
    purpose = "description"
    by_modality = ("moments",)

    version: int
    name: Name
    peers: Annotated[int, Field(ge=0, le=limits.SITES)]
    """How many sites a simulation has. Zero from a deployed site."""
    n_train: Annotated[Natural, Field(ge=1)]
    n_test: Natural
    classes: Annotated[list[Name], Field(min_length=1, max_length=limits.CLASSES)]
    multi_label: bool
    modalities: Annotated[dict[Name, Shape], Field(min_length=1, max_length=limits.MODALITIES)]
    moments: dict[Name, Moments]
    """Of signal channels and table columns."""
    private: list[Name]
    """Modalities from which nothing but the shape will be sent."""
    budget: Budget
    spent: tuple[ByteCount, ByteCount]
    """Bytes sent and received in this run by the site's own log, undone rounds included."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, moments in self.moments.items():
            shape = self.modalities.get(name)
            if shape is None or len(moments.mean) != len(shape.channels):
                raise ValueError("moments do not match the channels")
        return self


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
    by_modality = ("signatures", "moments")

    signatures: dict[Name, Signature]
    moments: dict[Name, Moments]
    """Of the embeddings, over the samples whose class is large enough for a signature."""

    def payloads(self) -> Iterator[Payload]:
        return (("signature", m, len(each.pack())) for m, each in self.signatures.items())


class Scores(Reply):
    purpose = "scores"

    correct: Natural
    """Test samples that the site's model gets right. Shown to people, never to a strategy."""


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
        yield from (("arrays", part, _nbytes(arrays)) for part, arrays in self.arrays.items())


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


def _nbytes(arrays: Weights) -> int:
    return sum(array.nbytes for array in arrays.values())


REQUESTS: tuple[type[Request], ...] = (Describe, Draft, Sign, Enrol, Offer, Collect, Close)
