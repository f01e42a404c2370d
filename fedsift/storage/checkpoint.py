"""All that the coordinator of a run knows, as one value.

OUT/checkpoint   that value, as of the last whole round or step of a sum
OUT/closing      the scores of the last close
"""

from fedsift.common.records import Finite, Memory, Record
from fedsift.config.settings import Config
from fedsift.values import (
    Budget,
    Contribution,
    FinalScores,
    Moments,
    Peer,
    Profile,
    Schema,
    Terms,
    Total,
)


class GroupWeights(Record):
    """One group's weights for one part, and the history that brings a site up to date."""

    weights: dict[str, Finite]
    version: int = 0
    published: dict[str, Finite] | None = None
    """What sites hold, where rounding makes it differ from `weights`."""
    steps: list[bytes] = []
    """The latest coded differences, as many as are together smaller than a snapshot."""
    arrays: dict[str, Finite] = {}
    arrays_version: int = 0
    """The strategy's own arrays for the group's sites, and how often it has set them."""


class PartState(Record):
    """A modality's encoder across the federation: who is in which group, and each one's weights."""

    members: dict[str, int]
    encoders: list[GroupWeights]
    memory: Memory = {}


class Member(Record):
    profile: Profile
    budget: Budget
    contributions: dict[str, Contribution] = {}
    notes: list[str] = []
    """What the method wants people to know about the site."""
    doubted: bool = False
    """Its labels disagree with the others', so nothing that rests on them is used."""
    totals_held: int = 0
    """How many of the totals the site has."""
    generation: int = 0
    """The site's steps that the coordinator has seen answered. Zero: it must be enrolled."""
    committed: int = 0
    held: dict[str, dict[str, int]] = {}
    """For each part, the version that the site holds of each group's encoder."""
    parcels: dict[str, tuple[int, int]] = {}
    """For each part, the group and version of the strategy's arrays that the site holds."""
    last_used: dict[str, int] = {}
    """For each part, the round in which the site's upload was last averaged."""
    correct: int = 0


class Traffic(Record):
    up: int = 0
    down: int = 0
    unbooked: tuple[int, int] = (0, 0)
    """Bytes of undone rounds and reconnections. Budgets count them; the summary does not."""


class OpenSum(Record):
    """A secure sum under way. Each field is filled by one exchange."""

    peers: list[Peer] = []
    threshold: int = 0
    envelopes: dict[str, list[bytes]] = {}
    masked: bytes = b""
    survivors: list[str] = []
    signatures: list[tuple[int, bytes]] = []


class Sums(Record):
    """The statistics that have been summed so far."""

    sites: int = 1
    """How many of the founders could add to them."""
    totals: list[Total] = []
    counted: list[list[str]] = []
    """The sites in each total."""
    current: OpenSum = OpenSum()
    parts: dict[str, dict[str, bytes]] = {}
    """In a plain run, each site's part of the statistics that are reported by site."""


class Checkpoint(Record):
    run: str
    config: Config
    terms: Terms
    schema_: Schema
    sums: Sums = Sums()
    round: int = 0
    scales: dict[str, Moments] = {}
    members: dict[str, Member] = {}
    parts: dict[str, PartState] = {}
    notes: list[str] = []
    """What people should know about the groups."""
    memory: Memory = {}
    hyperparameters: dict[str, float] = {}
    settled: bool = False
    """The method has found that more rounds would not help."""
    served: list[str] = []
    """In a run with no rounds: the sites that have their final model, and sent no scores."""
    traffic: dict[str, Traffic] = {}
    journal: dict[str, int] = {}
    """How many bytes of each journal file belong to committed rounds. Empty until enrolment."""
    ledger: list[tuple[str, str, str, int, int]] = []
    """Rows that are in no file yet."""


class Closing(Record):
    """The scores of a close, so that closing again need ask only those who missed it."""

    run: str
    round: int
    scores: dict[str, FinalScores]
