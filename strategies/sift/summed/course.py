"""The sums of a run, in order. Each may build on the totals of those before it.

The coordinator and every site hold the same totals, and work the frame and the model out from them
by this same code. So a site is sent nothing else.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.privacy.vectors import Arrays, Field, Format, Key
from fedsift.protocol import FinalScores
from fedsift.values import Plan, Pooled, Privacy, Reading, Schema, Total
from strategies.sift import trials
from strategies.sift.adapting import blank_model, unfitted

OPTIONAL = ("trials", "scores")
"""A run goes on without these, and any site may add to them."""


class Outcome(NamedTuple):
    """What a site's model has shown, for the optional sums."""

    trials: Array | None
    scores: FinalScores | None
    tested: int


class Course(ABC):
    STAGES: ClassVar[tuple[str, ...]]

    def __init__(
        self, layout: Schema, plan: Plan, reading: Reading, privacy: Privacy, sites: int
    ) -> None:
        """`layout` is a schema with no scales yet."""
        self.layout, self.plan, self.reading = layout, plan, reading
        self.privacy, self.sites = privacy, sites
        self.labels, self.schema = layout.labelling, layout
        self.sides = len(layout.classes) * (1 if self.labels.exclusive else 2)
        scaled = any(shape.channels for shape in layout.modalities.values())
        self.stages = [stage for stage in self.STAGES if scaled or stage not in self.scaling()]
        self.totals: list[Total] = []
        self.found: dict[str, Arrays] = {}
        self._formats: dict[str, Format] = {}

    @abstractmethod
    def scaling(self) -> tuple[str, ...]:
        """The stages that only signals and tables need."""

    @abstractmethod
    def fields(self, stage: str) -> dict[Key, Field]: ...

    @abstractmethod
    def learn(self, stage: str) -> None:
        """Draw from a new total what later stages build on."""

    @abstractmethod
    def pooled(self, found: dict[str, Arrays]) -> dict[str, Pooled]:
        """For each modality of which these totals say anything."""

    def advice(self) -> dict[str, float]:
        return trials.Advice()._asdict()

    @property
    def stage(self) -> str:
        """The next."""
        return self.stages[len(self.totals)]

    def format(self, stage: str) -> Format:
        if stage not in self._formats:
            self._formats[stage] = Format(self.fields(stage))
        return self._formats[stage]

    def take(self, totals: Sequence[Total]) -> None:
        for total in totals:
            stage, form = self.stage, self.format(self.stage)
            self.found[stage] = form.decode(form.unpack(total.vector or bytes(form.size)))
            self.totals.append(total)
            self.learn(stage)

    def without(self, own: dict[str, bytes]) -> dict[str, Arrays]:
        """The totals less one site's vectors, which leaves the other sites' and all the noise."""
        found = dict(self.found)
        for stage, total in zip(self.stages, self.totals, strict=False):
            if stage in own:
                form = self.format(stage)
                found[stage] = form.decode(form.unpack(total.vector) - form.unpack(own[stage]))
        return found

    def inputs(self, samples: Samples, schema: Schema | None = None) -> Inputs:
        return Inputs(samples, schema or self.schema, self.reading, {})

    def shared_model(self) -> Model | None:
        if not (pooled := self.pooled(self.found)):
            return None
        plain = blank_model(self.schema, self.plan, self.reading, sorted(pooled))
        sums = {name: [each] for name, each in pooled.items()}
        return unfitted(plain.but(pooled=sums, advice=self.advice()))
