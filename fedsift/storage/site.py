"""The records in a site's store."""

import hashlib

from fedsift.common.records import Finite, Memory, Record
from fedsift.values import FinalScores, Moments, Prior, Schema, Terms, Total


class Agreement(Record):
    """The terms of a run, and hashes of the data that it began with. The hashes stay here."""

    terms: Terms
    labelled: str
    unlabelled: str | None
    """None if it was not recorded."""


class Received(Record):
    """The totals that the site has been told."""

    sites: int
    totals: list[Total]


class Enrolment(Record):
    """All that the site's model takes from other sites, but for trained encoders."""

    schema_: Schema
    received: Received = Received(sites=1, totals=[])
    counted: list[int] = []
    scales: dict[str, Moments] = {}
    priors: dict[str, Prior] = {}


class Generation(Record):
    """The site's encoders after one step."""

    shared: dict[str, list[dict[str, Finite]]] = {}
    """For each part, the coordinator's weights: one set per candidate."""
    trained: dict[str, dict[str, Finite]] = {}
    owed: dict[str, dict[str, Finite]] = {}
    """What rounding has left out of earlier uploads."""
    private: dict[str, dict[str, Finite]] = {}
    """The layers that the recipe keeps at the site."""
    memory: dict[str, Memory] = {}
    received: dict[str, dict[str, Finite]] = {}
    outbox: dict[str, dict[str, Finite]] = {}
    """A recipe's own state, the arrays that it was sent, and those that wait to be collected."""


class Visit(Record):
    """Where the site stands in a standing federation."""

    state: str = ""
    """A hash of the data and the owner's settings. It stays here; the edition stands for it."""
    local: str = ""
    """The same, with the rows that are held back."""
    edition: str = ""
    enrolled: str = ""
    closed: str = ""
    """The stamps of the last such steps."""
    model: str = ""
    """A hash of the model that `closed` stands for."""
    logged: int = 0
    """Where this visit starts in the log. Budgets count from there."""
    count: int = 0


class Spent(Record):
    """The numbers that have left, by item and then by table."""

    numbers: dict[str, dict[str, int]] = {}


class Released(Record):
    """The rows behind what a site has sent. Rows and patients are known by their hashes."""

    state: str
    """A hash of the data, for which alone `rows` and `test` hold."""
    rows: Finite
    test: Finite
    """The positions of the rows that it tells of, and of all test rows."""
    sides: Finite
    """(patients, 2): each one's hash, and 1 if it is held out."""
    sets: dict[str, list[Finite]]
    """For each class and the like, its (rows, 2) rows and patients in the last few editions."""


class Erasures(Record):
    """A standing federation's, as its coordinator has sealed them."""

    seals: list[bytes] = []
    applied: int = 0
    """How many there were when a model was last installed."""


class Vector(Record):
    """The site's part of a statistic, packed."""

    packed: bytes


class Answered(Record):
    """A step of a secure sum, and the answer that it got."""

    request: bytes
    reply: bytes


class Scorecard(Record):
    """Left in a simulated site's store, which lies in the output folder. It is in no message."""

    counts: dict[str, int]
    scores: FinalScores


def study_id(terms: Terms) -> str:
    """The name under which an owner approves these terms.

    From 1 on, the rules of reading differ only in which samples are held out.
    """
    reading = terms.reading.but(rules=min(terms.reading.rules, 1))
    return hashlib.sha256(terms.but(reading=reading).pack()).hexdigest()[:24]
