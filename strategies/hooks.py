"""What a strategy's hooks are shown, and what a scheduler asks of a strategy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedsift.common.records import Weights
from fedsift.config.settings import Config, Settings
from fedsift.values import Moments, Signature, Terms
from strategies.maths.grouping import Grouping
from strategies.parts import Part


@dataclass(frozen=True)
class Cohort:
    """The sites that signed one modality, in order of name."""

    modality: str
    sites: list[str]
    signatures: list[Signature]
    scale: Moments | None
    """Of the modality's embeddings, over the federation."""
    classes: int
    rng: np.random.Generator


@dataclass(frozen=True)
class Bid:
    """One site's offer of one encoder."""

    site: str
    modality: str
    group: int
    samples: int
    """The site's training samples that have the modality."""
    size: int
    """The bytes that the upload would take."""
    loss: float
    impact: float
    """Shapley impact on the site's fusion, if the plan asks for it."""
    drift: float
    waited: int
    """Rounds since this site's upload of this modality was last used."""


@dataclass(frozen=True)
class Round:
    number: int
    bids: list[Bid]
    """In order of site and modality. Bids that the site's budget cannot cover are not here."""
    rng: np.random.Generator
    memory: dict[Any, Any] = field(default_factory=dict)
    """Like `Part.memory`, for what belongs to no one part."""


@dataclass(frozen=True)
class Update:
    """An upload that has passed every check."""

    site: str
    samples: int
    difference: Callable[[], Weights] = field(repr=False)
    """Decodes it: the site's trained weights less the group's."""
    arrays: Weights = field(default_factory=dict, repr=False)
    """What the recipe sent with it. They are finite; their names and shapes are not checked."""


class Hooks(Protocol):
    """A strategy, as a scheduler sees it. `strategies.base` explains each of these."""

    name: str
    settings: Settings

    def config(self) -> Config: ...

    def run_terms(self, standing: bool = False) -> Terms: ...

    def check(self, sites: dict[str, list[str]], complete: bool) -> None: ...

    def group(self, cohort: Cohort) -> Grouping: ...

    def select(self, round: Round) -> list[Bid]: ...

    def average(self, round: Round, part: Part, updates: list[Update]) -> None: ...
