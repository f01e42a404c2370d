"""What an aggregator offers, and what it is given at either end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from fedsift.common.records import Array
from fedsift.config.policy import Policy
from fedsift.errors import RunError, UserError
from fedsift.privacy.vectors import Format
from fedsift.protocol import Reply, Request, SecureStep
from fedsift.storage.checkpoint import OpenSum
from fedsift.storage.store import Store
from fedsift.values import Credential, Total

R = TypeVar("R", bound=Reply)


class Query(NamedTuple):
    """All that an aggregator knows of a statistic."""

    name: str
    """Noise is drawn only once for each name."""
    stage: int
    format: Format
    share: float
    """Of the run's privacy budget."""
    basis: bytes
    """A hash of the terms, the schema and the totals that the statistic builds on."""


@dataclass(frozen=True)
class Participant:
    """A site, as its half of an aggregator sees it."""

    name: str
    store: Store
    policy: Policy
    keys: Path | None
    """Its bundle. A simulated site has none."""
    modalities: list[str]
    """Those that it may add."""


Summand = Callable[[Collection[str], int], Array]
"""Computes a site's vector, given the modalities to add and how many sites share the noise."""


class TooFewError(RunError):
    """Too few sites are there for a sum."""


class Exchange(Protocol):
    """The coordinator's line to the sites, for one statistic."""

    run: str
    min_sites: Mapping[str, int]
    """The sites that may add to it, and the smallest secure sum that each allows."""
    quorum: int
    """How many of them must answer."""
    credentials: Mapping[str, Credential]
    progress: OpenSum

    def save(self) -> None:
        """Make `progress` last, so that a resumed run asks the same again."""

    def summands(self, inboxes: Mapping[str, list[bytes]], needed: int) -> dict[str, bytes]:
        """The packed vectors of at least `needed` of these sites. Raises TooFewError."""

    def ask(
        self,
        requests: Mapping[str, Request],
        kind: type[R],
        size: int,
        needed: int,
        valid: Callable[[R], bool] = ...,
    ) -> dict[str, R]:
        """Valid replies of about `size` bytes from at least `needed` sites. Raises TooFewError."""


class Aggregator(ABC):
    rho = 0.0
    """The privacy that a whole run spends."""

    # ---- At a site ----

    @abstractmethod
    def send(
        self, site: Participant, query: Query, summand: Summand, inbox: Sequence[bytes]
    ) -> Array:
        """The vector that may leave the site."""

    def answer(self, site: Participant, request: SecureStep) -> Reply:
        """Answer a step that belongs to the aggregator's own protocol."""
        raise UserError("The coordinator asks for a step of a secure sum in a run without one.")

    def releases(self, site: Participant) -> dict[str, float]:
        """The privacy that the site has spent in this run, by the name of each query."""
        return {}

    def affords(self, site: Participant, rho: float) -> bool:
        """Whether the site's owner lets it spend this much more."""
        return True

    # ---- At the coordinator ----

    def check(self, min_sites: Mapping[str, int]) -> None:  # noqa: B027
        """Raise UserError if these sites cannot be summed at all."""

    @abstractmethod
    def total(self, exchange: Exchange, query: Query) -> tuple[Total, list[str]]:
        """The total, and the sites that are in it."""

    # ---- At both ----

    def noise(self, query: Query, total: Total) -> float:
        """The deviation of the noise in each number of a total, in levels."""
        return 0.0
