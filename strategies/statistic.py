"""Statistics: arrays that each site computes from its samples, and that are summed over the sites.

A statistic knows neither how it is summed nor when sites are asked. So one that states a `bound`
for each field works plain, under a secure sum, under noise and in visits.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple

from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.models.inputs import Inputs
from fedsift.privacy.vectors import Arrays, Field, Format, Key
from fedsift.values import FinalScores, Schema, Terms, Total
from strategies.aggregation import Query

LEVELS = 2**20
"""Under noise: to the length by which one unit can move a whole statistic."""


class Phase(IntEnum):
    """When a statistic is summed. A run fails without one of the first phase, and no other."""

    BEFORE_MODEL = 0
    REFINING = 1
    """Before the model too, which can do without it. It must leave each site's budget enough,
    and while it has no fields no site is asked."""
    AFTER_ENROLMENT = 2
    AFTER_CLOSE = 3


class Room(NamedTuple):
    """How many numbers may leave of a modality: over the run, and from here on. Past that, the site
    holds back all that a reply has of it."""

    total: float
    left: float


@dataclass(frozen=True)
class SiteData:
    """All that a statistic sees of a site. The owner's policy has been applied to it."""

    samples: Samples
    """The labelled training samples, without the classes, modalities and values that may not be
    used."""
    classes: int
    """How many classes the site has training samples of, however few."""
    weights: Array
    """One for each sample. Under noise, a unit's samples share a weight of one."""
    rooms: Mapping[str, Room]
    rooms_before: Callable[[str], Mapping[str, Room]]
    """As they were for an earlier statistic, by its name."""
    withheld: int
    """Of complete rows: how many more the site has, which may not be used."""
    inputs: Callable[[Schema], Inputs]
    """The same samples, as a model reads them."""
    trials: Callable[[], Array | None]
    scores: Callable[[dict[str, float]], FinalScores]
    """What the site's own model gives: its trials, and its scores under some hyperparameters.
    Neither is there under noise."""


def bounded_field(shape: tuple[int, ...], squared_bound: float, share: float, about: str) -> Field:
    """A field that takes this share of its statistic's budget. Finer steps get less noise."""
    step = (squared_bound / share) ** 0.5 / LEVELS
    return Field(shape, step=step, bound=squared_bound**0.5, about=about)


class Statistic(ABC):
    name: str
    about: ClassVar[str] = ""
    """What it holds, for the owner who previews a study. Without it, each field says."""
    phase: ClassVar[Phase] = Phase.BEFORE_MODEL
    needs: ClassVar[Literal["nothing", "secure-sum", "epsilon"]] = "nothing"
    """The protection without which a site does not let it leave."""
    budget_weight: ClassVar[float] = 5.0
    """Under noise, the run's privacy budget is shared out in proportion to these."""
    rows: ClassVar[Literal["training", "test", "complete"]] = "training"
    """The samples that it is given. The complete ones are a table's rows that have every value."""
    by_site: ClassVar[bool] = False
    """In a plain run, the coordinator keeps each site's part for the report."""
    from_every_site: ClassVar[bool] = False
    """Sites without labels and late joiners add to it too."""

    @abstractmethod
    def fields(self, totals: "Totals") -> dict[Key, Field]:
        """The arrays that are summed. They follow from the schema and the earlier totals."""

    @abstractmethod
    def compute(self, site: SiteData, totals: "Totals") -> Arrays:
        """One site's part. A field that is left out is zero."""

    def learn(self, totals: "Totals") -> None:  # noqa: B027
        """Once its total is in: revise the schema or the hyperparameters, at both ends."""

    def report(self, totals: "Totals") -> dict[str, Any]:
        """Entries for the run's summary."""
        return {}


class Totals:
    """The totals so far of a sequence of statistics.

    The coordinator and every site hold the same totals, and work the rest out from them by the same
    code. So a site need be sent nothing else.
    """

    def __init__(
        self,
        statistics: Sequence[Statistic],
        shares: Mapping[str, float],
        terms: Terms,
        layout: Schema,
        sites: int,
        noise: Callable[[Query, Total], float],
    ) -> None:
        self.statistics, self.shares, self.terms = statistics, shares, terms
        self.layout = layout
        """The schema as it was before any total."""
        self.schema = layout
        self.hyperparameters: dict[str, float] = {}
        self.sites = sites
        """The most sites that a total may have."""
        self.taken: dict[str, Total] = {}
        self.arrays: dict[str, Arrays] = {}
        self.derived: dict[Any, Any] = {}
        """What statistics have learned from their totals, and keep for later ones."""
        self.parts: Mapping[str, Mapping[str, bytes]] = {}
        """At the coordinator of a plain run: the sites' packed parts of some statistics."""
        self._noise = noise
        self._queries: dict[str, Query] = {}
        agreed = terms.but(rounds=0).pack() + layout.pack() + b"%d" % sites
        self._basis = hashlib.sha256(agreed)

    def __getitem__(self, name: str) -> Arrays:
        return self.arrays[name]

    def __len__(self) -> int:
        return len(self.taken)

    @property
    def next(self) -> Statistic | None:
        return self.statistics[len(self)] if len(self) < len(self.statistics) else None

    def query(self) -> Query:
        """What an aggregator needs to know of the next statistic."""
        statistic = self.statistics[len(self)]
        name = statistic.name
        if name not in self._queries:
            format = Format(statistic.fields(self))
            basis = self._basis.digest()
            self._queries[name] = Query(name, len(self), format, self.shares[name], basis)
        return self._queries[name]

    def basis_id(self) -> str:
        """Names the next statistic's schema and fields. Parts that share it can be added."""
        fields = repr(self.query().format.fields).encode()
        return hashlib.sha256(self.schema.pack() + fields).hexdigest()[:16]

    def take(self, total: Total) -> None:
        """Take the total of the next statistic. One that failed counts as zeros."""
        statistic, format = self.statistics[len(self)], self.query().format
        vector = format.unpack(total.vector or bytes(format.size))
        self.arrays[statistic.name] = format.decode(vector)
        self.taken[statistic.name] = total
        self._basis.update(total.pack())
        statistic.learn(self)

    def noise(self, name: str, key: Key) -> float:
        """The deviation of the noise in each number of one field of a total."""
        query = self._queries[name]
        return float(self._noise(query, self.taken[name]) * query.format.fields[key].step)

    def without(self, vectors: Mapping[str, bytes]) -> dict[str, Arrays]:
        """The totals less one site's exact vectors. That leaves the others' and all the noise."""
        arrays = dict(self.arrays)
        for name, vector in vectors.items():
            format = self._queries[name].format
            rest = format.unpack(self.taken[name].vector) - format.unpack(vector)
            arrays[name] = format.decode(rest)
        return arrays

    def by_site(self, name: str) -> dict[str, Arrays]:
        """Each site's part of a statistic. Nothing, where only the total is known."""
        format, parts = self._queries[name].format, self.parts.get(name, {})
        return {site: format.decode(format.unpack(vector)) for site, vector in parts.items()}

    def report(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for statistic in self.statistics[: len(self)]:
            entries |= statistic.report(self)
        return json.loads(json.dumps(entries, default=lambda array: array.tolist()))
