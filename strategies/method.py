"""A method: what sites tell of their data before any round, and the model that follows from it.

Sites can tell two kinds of thing. A *statistic* is summed over the sites, by any aggregator. A
*contribution* is one site's own summary of a modality, by which it can be grouped. Both ends build
the same method from a run's terms. As it stands here, it has no statistics, and its contributions
are the signatures that the plan asks for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.common.references import resolve_class
from fedsift.common.words import some
from fedsift.errors import UserError
from fedsift.models.designs import encoder_names, uses_embeddings
from fedsift.models.fusion import Linear
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model, Origin
from fedsift.models.unfamiliar import fitting
from fedsift.privacy.vectors import Arrays
from fedsift.schema import agreement, frame
from fedsift.storage.checkpoint import Checkpoint
from fedsift.values import (
    Contribution,
    Moments,
    Prior,
    Profile,
    Schema,
    Shape,
    Signature,
    Terms,
    Total,
)
from strategies import effects
from strategies.aggregation import Query
from strategies.pool import Pool
from strategies.site import summaries
from strategies.site.learner import Learner
from strategies.site.weighted import WeightedLearner
from strategies.statistic import Room, Statistic, Totals

NoisedAlone = Callable[[Schema, Sequence[str]], Totals]
"""Gives a site's own noisy sums of these local statistics, as far as its owner's epsilon allows."""


@dataclass(frozen=True)
class Enrolled:
    """What a site fits its own model to. None of it leaves."""

    site: str
    schema: Schema
    priors: dict[str, Prior]
    totals: Totals
    others: dict[str, Arrays]
    """The totals without the site's own part."""
    inputs: Callable[[Schema], tuple[Inputs, Inputs]]
    """The labelled and the unlabelled samples under a schema, with the site's own scales where it
    has other units or the schema has none."""
    shapes: Callable[[], dict[str, Shape]]
    """The site's modalities, as it would describe them to nobody but itself."""


class Adapter(NamedTuple):
    learner: Learner
    notes: list[str]


class Method:
    framed: ClassVar[bool] = False
    """Embeddings are mapped into the frame's space."""
    prior_in_loss: ClassVar[bool] = False
    """The site's class prior is added to the logits in training, so no encoder need learn it."""
    most_trials: ClassVar[tuple[int, int]] = (0, 0)
    """How many numbers a site reports for tuning: at enrolment, and in each round."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self.plan = terms, terms.plan
        self.options: Any = SimpleNamespace(**terms.options)

    def schema(self, founders: Sequence[Profile]) -> Schema:
        """That of a cohort with these founders. Raises UserError if they cannot have one."""
        return agreement.build(founders, self.framed)

    # ---- Statistics ----

    def statistics(self, layout: Schema) -> list[Statistic]:
        """Those that are summed over the sites, in order."""
        return []

    def local_statistics(self, layout: Schema) -> list[Statistic]:
        """Those that a site sums alone under noise, to make its contributions from."""
        return []

    def totals(
        self,
        layout: Schema,
        sites: int,
        noise: Callable[[Query, Total], float],
        local: bool = False,
    ) -> Totals:
        """Empty totals of the method's and the strategy's statistics, or of the local ones."""
        extra = [resolve_class(name, Statistic)() for name in self.terms.statistics]  # type: ignore[type-abstract]
        summed = [*effects.statistics(self.terms), *self.statistics(layout), *extra]
        summed.sort(key=lambda statistic: statistic.phase)
        kept = self.local_statistics(layout)
        weights = {statistic.name: statistic.budget_weight for statistic in [*kept, *summed]}
        names = [statistic.name for statistic in [*kept, *summed]]
        if len(names) > limits.STATISTICS:
            raise UserError(f"A run has up to {limits.STATISTICS} statistics.")
        for name in weights:
            if names.count(name) > 1:
                raise UserError(f"Two of this run's statistics are named '{name}'. Rename yours.")
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        return Totals(kept if local else summed, shares, self.terms, layout, sites, noise)

    # ---- At a site ----

    def contribute(
        self, inputs: Inputs, room: int, numbers: Mapping[str, Room]
    ) -> dict[str, Contribution]:
        """A contribution for each modality of `inputs`, in no more than `room` bytes together."""
        by_class = self.plan.signature == "classes"
        labelled = len(inputs.samples.train_rows) > 0
        contributions = {}
        for name in inputs.samples.columns:
            embedded = uses_embeddings(self.terms.training, inputs.schema, name)
            scaled = by_class or (labelled and (embedded or self.plan.fusion == "weighted"))
            rows = np.flatnonzero(inputs.present(name))
            contributions[name] = Contribution(
                signature=self.signature(inputs, name, rows) if labelled else None,
                moments=frame.moments(inputs.embeddings(name)[rows]) if scaled else None,
            )
        return {
            name: sent for name, sent in contributions.items() if sent.signature or sent.moments
        }

    def signature(self, inputs: Inputs, modality: str, rows: Array) -> Signature | None:
        match self.plan.signature:
            case "classes":
                embeddings = inputs.embeddings(modality)[rows]
                return summaries.class_means(embeddings, inputs.targets[rows])
            case "mean":
                vectors = self.vectors(inputs, modality, rows)
                return Signature(vectors=vectors.mean(axis=0, keepdims=True))
            case "subspace":
                # As many vectors as samples would span the samples themselves.
                rank = min(
                    self.subspace_rank, inputs.headcount(modality) // inputs.fewest(modality)
                )
                vectors = self.vectors(inputs, modality, rows)
                return Signature(vectors=np.linalg.svd(vectors, full_matrices=False).Vh[:rank])
        return None

    @property
    def subspace_rank(self) -> int:
        return 3

    def vectors(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        """What a mean or a subspace is made of."""
        return inputs.embeddings(modality)[rows]

    def vector_width(self, shape: Shape) -> int:
        return shape.size

    def noised_profile(self, profile: Profile, alone: NoisedAlone) -> Profile:
        """A visitor's profile under noise, with what its local statistics say of its scales."""
        return profile

    def noised_contributions(self, schema: Schema, alone: NoisedAlone) -> dict[str, Contribution]:
        """A visitor's contributions under noise. Its local statistics are all that they rest on."""
        return {}

    def learner(self, enrolled: Enrolled) -> Learner:
        return self._learner(enrolled.site, *enrolled.inputs(enrolled.schema))

    def adapter(self, model: Model, inputs: Inputs, unlabelled: Inputs) -> Adapter:
        """The learner that fits a saved model to a site that took no part."""
        if not len(inputs.samples):
            raise UserError(
                "Only a model from sift's sums can adapt without labels. Label some of"
                f" {inputs.samples.source}."
            )
        note = "this model has no sums, so only its fusion is fitted, on labelled samples."
        return Adapter(self._learner("", inputs, unlabelled), [note])

    def with_classes(self, model: Model, added: list[str]) -> Model:
        """A model from which `adapter` can learn these classes too."""
        raise UserError(
            f"The model lacks the class '{added[0]}', and only one from sift's sums can learn a new"
            f" class. Spell it as one of {some(model.classes)}, or remove its samples."
        )

    def _learner(self, site: str, inputs: Inputs, unlabelled: Inputs) -> Learner:
        weighted = self.plan.fusion == "weighted" and len(inputs.samples)
        kind = WeightedLearner if weighted else Learner
        return kind(site, inputs, unlabelled, self.terms, self.prior_in_loss)

    # ---- At the coordinator ----

    def largest_contributions(self, site: Profile, schema: Schema) -> dict[str, Contribution]:
        """Contributions of zeros, as large as any that the site could send."""
        rows = {"none": 0, "mean": 1, "subspace": self.subspace_rank, "classes": len(site.classes)}
        count = rows[self.plan.signature]
        contributions = {}
        for name in site.modalities:
            shape = schema.modalities[name]
            contributions[name] = Contribution(moments=summaries.largest_moments(shape.size))
            if count:
                contributions[name].signature = Signature(
                    vectors=np.zeros((count, self.vector_width(shape)), "f4"),
                    classes=list(range(len(schema.classes), len(schema.classes) + count)),
                    counts=[limits.SAMPLES] * count,
                )
        return contributions

    def smallest_contributions(self, site: Profile, schema: Schema) -> dict[str, Contribution]:
        """The same, for the least that a site with a small budget can cut them down to."""
        return self.largest_contributions(site, schema)

    def accepts(self, contribution: Contribution, shape: Shape, classes: int) -> bool:
        """Whether a contribution has the parts and the sizes that the method expects."""
        signature, moments = contribution.signature, contribution.moments
        if contribution.scatter or contribution.wide:
            return False
        if moments and len(moments.mean) != shape.size:
            return False
        if signature is None:
            return True
        rows, width = signature.vectors.shape
        if self.plan.signature == "none" or width != self.vector_width(shape):
            return False
        if self.plan.signature != "classes":
            return True
        return bool(moments) and rows == len(signature.classes) and max(signature.classes) < classes

    def doubts(
        self, contributions: Mapping[str, Mapping[str, Contribution]], schema: Schema
    ) -> dict[str, str]:
        """The sites whose labels are not to be trusted, each with a note. Both maps are by name."""
        return {}

    def pool(self, schema: Schema, scale: Moments | None) -> Pool:
        """An empty pool for one modality. `scale` is of its embeddings, over the federation."""
        return Pool()

    def tune(self, trials: Sequence[Array]) -> dict[str, float]:
        """The hyperparameters that follow from the sites' trials at enrolment."""
        return {}

    def review(self, state: Checkpoint, round: int, trials: Sequence[Array]) -> None:
        """After enrolment and each round, revise `state.hyperparameters` and `state.settled`."""

    def untrained(self, schema: Schema) -> set[str]:
        """The modalities whose encoders are not asked for under `rounds=auto`."""
        return set()

    def shared_model(
        self, nothing: Inputs, origin: Origin, pools: Mapping[str, Pool], totals: Totals
    ) -> Model | None:
        """The model that belongs to no site. `nothing` are inputs without samples."""
        schema = nothing.schema
        branches = len(encoder_names(self.terms.training, schema.modalities, origin.round))
        fusion = Linear.plain(branches, len(schema.classes), schema.multi_label)
        no_sides = np.zeros((0, 1), bool)
        detectors = {
            name: fitting.from_samples(nothing, name, no_sides, uniform=True).detector
            for name in schema.modalities
        }
        return Model.of(nothing, origin, {}, fusion).but(detectors=detectors)

    def uses_unlabelled(self, schema: Schema) -> bool:
        return False

    def notes_without_priors(self) -> list[str]:
        """What people should know about a site that got nothing of the others' contributions."""
        return []

    def notes(self, totals: Totals) -> list[str]:
        """What people should know about the totals."""
        return []


def method_of(terms: Terms) -> Method:
    return resolve_class(terms.method, Method)(terms) if terms.method else Method(terms)
