"""The terms that requests and replies share."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift import limits
from fedsift.common.records import Finite, Record, Weights
from fedsift.maths.labelling import Labelling, labelling

VERSION = 4
RULES = 1
"""By which files are read and embedded today. A model or a run keeps those it began with."""
JOINT = "(joint)"
"""The part of a joint encoder that belongs to no single modality."""

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Natural = Annotated[int, Field(ge=0, le=limits.SAMPLES)]
ByteCount = Annotated[int, Field(ge=0, le=limits.BUDGET)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")]
Kind = Literal["image", "signal", "table", "text", "audio"]
Payload = tuple[str, str, int]
"""Purpose, modality and bytes of one item in a message, for the ledger."""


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
    rules: Annotated[int, Field(ge=0, le=RULES)] = 0
    label_column: list[str] = []
    group_column: list[str] = []
    split_column: list[str] = []
    time_column: list[str] = []
    text: list[str] = []
    categories: list[str] = []
    missing: list[str] = []
    rate: Annotated[float, Field(ge=0)] = 0.0
    folders: str = ""
    frames: Literal["", "first", "middle"] = ""
    stable: bool = False
    """For noise: no sample has a say in another's split, categories or rounding."""

    @property
    def legacy(self) -> bool:
        """Formats 1 and 2: every column of words is text, only `time` is a clock, a channel's
        modality ends at its last underscore, and an image's top folder is its class."""
        return self.rules == 0


class Shape(Record):
    """The form of one modality. Sites must agree on it."""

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

    @property
    def size(self) -> int:
        return self.frame_width or self.width

    @property
    def named(self) -> bool:
        """Named channels are in alphabetical order. Others are numbered as they came."""
        return not "".join(self.channels).isdigit()

    @property
    def flexible(self) -> bool:
        """Sites may hold different channels of it, as `fedsift.schema.tables` describes."""
        return self.kind == "table" and self.named


def same_rate(one: float, other: float) -> bool:
    """Within the tenth by which cheap devices miss their nominal rate."""
    return max(one, other) <= 1.1 * min(one, other)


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
    wide: dict[str, Moments] = {}
    """An embedding is standardised before it is projected, or its largest dimensions take over."""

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


class Privacy(Record):
    """How a run hides each site's sums."""

    epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None
    delta: Annotated[float, Field(ge=1e-30, le=0.01)]
    secure_sum: bool
    classes: Annotated[list[Name], Field(max_length=limits.CLASSES)] = []

    @model_validator(mode="after")
    def _hides(self) -> Self:
        if not (self.epsilon or self.secure_sum):
            raise ValueError("privacy needs noise or a secure sum")
        return self


class Total(Record):
    """The result of one sum, packed as `fedsift.privacy.vectors` does. Empty if it failed."""

    vector: bytes
    sites: Natural
    threshold: Annotated[int, Field(ge=1)]
    """So many sites' shares make up the noise in full."""


class Credential(Record):
    key: Annotated[str, Field(max_length=1000)]
    endorsement: bytes
    """The authority's signature on a site's name and public key."""


class Plan(Record):
    """What a strategy asks of sites: a recipe, and the choices that every recipe offers."""

    recipe: str = ""
    """The class that the site runs, as module:name. Empty for the plain one."""
    options: dict[str, Any] = {}
    """The strategy's options, if it has a recipe of its own."""

    signature: Literal["none", "classes", "sums", "mean", "subspace"] = "none"
    """'sums' is 'classes' in the frame's space, with the scatter about the class means."""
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


class Factor(Record):
    """A symmetric matrix: its diagonal, and the rows of a triangular factor in 6 bits a number."""

    diagonal: Finite
    steps: Finite
    """For each row, what one level is worth."""
    codes: Finite
    """The upper triangle, row by row, as packed bits."""

    @classmethod
    def blank(cls, width: int, rank: int) -> Self:
        """A matrix of zeros that is as large on the wire as any of this width and rank."""
        diagonal, steps = np.zeros(width, "f4"), np.zeros(rank, "f4")
        return cls(diagonal=diagonal, steps=steps, codes=np.zeros(_code_bytes(width, rank), "u1"))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        width, rank = self.diagonal.size, self.steps.size
        shapes = self.diagonal.shape, self.steps.shape, self.codes.shape
        if rank > width or shapes != ((width,), (rank,), (_code_bytes(width, rank),)):
            raise ValueError("a factor's arrays do not match")
        if self.codes.dtype != "u1" or not 0 <= self.diagonal.min() <= self.diagonal.max() <= 1e30:
            raise ValueError("a factor is out of range")
        if np.abs(self.steps).max(initial=0) > 1:
            raise ValueError("a factor is larger than its diagonal allows")
        return self


def _code_bytes(width: int, rank: int) -> int:
    return -(-6 * (rank * width - rank * (rank - 1) // 2) // 8)


class Pooled(Record):
    """What the other sites' sums say of one modality, in the frame's space.

    With several labels per sample each label is two classes here: with it, and then without.
    """

    counts: Finite
    means: Finite
    """(classes, width)"""
    support: Finite
    """How many sites each mean is worth. Zero: the class has none."""
    within: Factor
    freedom: float
    """The covariance about a site's own class mean, and its degrees of freedom."""
    between: Factor
    """The covariance of sites' class means about `means`."""


class Delivery(Record):
    """Brings a site's copy of one part of an encoder up to date."""

    part: str
    group: int = 0
    snapshot: dict[str, Finite] | None = None
    """The weights in full. An empty snapshot is a head of zeros."""
    steps: list[bytes] = []
    """Or the coded differences since the version that the site holds."""

    def payload_bytes(self) -> int:
        return sum(map(len, self.steps)) + nbytes(self.snapshot or {})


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


def nbytes(arrays: Weights) -> int:
    return sum(array.nbytes for array in arrays.values())
