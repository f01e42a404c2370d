"""sift's methods. All but the last end in the same prior, and so in the same model at a site.

SiteSums        each site's own sums. The coordinator groups the sites, and sends each a prior
NoisySiteSums   the same, which a visitor works out from its own noisy statistics
ExactTotals     statistics that can be masked. Each site works its prior out from their totals
NoisyTotals     the same, from statistics that one patient can move only so far
GroupMeans      class means alone, where the fusion cannot use sums
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from fedsift.common.records import Array
from fedsift.models.designs import architecture
from fedsift.models.inputs import Inputs, no_inputs
from fedsift.models.model import Model, Origin
from fedsift.privacy.vectors import Arrays
from fedsift.schema import frame
from fedsift.storage.checkpoint import Checkpoint
from fedsift.values import (
    ClassMeans,
    Contribution,
    Factor,
    Moments,
    Pooled,
    Profile,
    Schema,
    Shape,
    WideSummary,
)
from strategies.method import Adapter, Enrolled, Method, NoisedAlone
from strategies.pool import Pool
from strategies.sift import config, new_classes
from strategies.sift.estimators import tuning, wide
from strategies.sift.estimators.agreement import at_odds
from strategies.sift.estimators.contributing import by_impact, with_scatters, with_wide
from strategies.sift.estimators.group_means import MeansPool
from strategies.sift.estimators.learner import SiftLearner, learner_from, model_from
from strategies.sift.estimators.pooling import SumsPool
from strategies.sift.estimators.tuning import Hyperparameters, Rehearsal
from strategies.sift.statistics import additive, exact, noisy, noisy_estimates
from strategies.site.learner import Learner
from strategies.statistic import Room, Statistic, Totals

_DOUBTED = (
    ". Check its labels, and how its sensors are worn. It gets the others' sums, and its own are"
    " not used"
)
_NO_SUMS = (
    "it gets no other site's sums, so it can learn from them only in rounds. They or their classes"
    " are too small, they withhold its modalities, or its budget-down is too small"
)


class FromSums(Method):
    """What the methods with sums share."""

    framed = True
    most_trials = (Rehearsal.blank().packed().size, 3 * len(config.MIXES))

    def statistics(self, layout: Schema) -> list[Statistic]:
        return additive.statistics(layout, self.terms)

    def adapter(self, model: Model, inputs: Inputs, unlabelled: Inputs) -> Adapter:
        learner = learner_from(model.origin.but(terms=self.terms), inputs, unlabelled)
        tuned = Hyperparameters(**model.origin.hyperparameters)
        if len(unlabelled.samples) and not (tuned.em_schedule and learner.labels.exclusive):
            note = "unlabelled samples did not help this federation; they move no mean."
            return Adapter(learner, [note])
        return Adapter(learner, [])

    def with_classes(self, model: Model, added: list[str]) -> Model:
        return new_classes.with_classes(model, added)

    def tune(self, trials: Sequence[Array]) -> dict[str, float]:
        return tuning.tuned(tuning.tally(trials))._asdict()

    def uses_unlabelled(self, schema: Schema) -> bool:
        return not schema.multi_label

    def fitted(self, enrolled: Enrolled, schema: Schema, pooled: dict[str, Pooled]) -> Learner:
        """A site's learner, from the other sites' sums."""
        return self._classifier(enrolled, schema, pooled)

    def _classifier(
        self, enrolled: Enrolled, schema: Schema, pooled: dict[str, Pooled]
    ) -> SiftLearner:
        fitted = additive.fitted(enrolled.totals, enrolled.others)
        fitted = {
            name: fit for name, fit in fitted.items() if name in pooled or not self.terms.noised
        }
        return SiftLearner(enrolled.site, *enrolled.inputs(schema), self.terms, pooled, fitted)

    def shared(
        self, origin: Origin, nothing: Inputs, pooled: dict[str, list[Pooled]], totals: Totals
    ) -> Model | None:
        """The shared model, from all sites' sums and then each group's."""
        if any(len(sums) > 1 for sums in pooled.values()):  # no one group's encoder suits everyone
            tuned = Hyperparameters(**origin.hyperparameters)
            tuned = tuned._replace(sums_weight=1.0, encoder_weight=0.0)
            origin = origin.but(hyperparameters=tuned._asdict())
        models = {name: fit.model for name, fit in additive.fitted(totals).items()}
        return model_from(origin.but(pooled=pooled, additive=models), nothing)

    def _wary(self, enrolled: Enrolled, schema: Schema, pooled: dict[str, Pooled]) -> SiftLearner:
        """Under noise: the model with the federation's sums, or the site's own if that is better.

        The sums are taken if they bring classes that the site must know, or labels that it lacks.
        Otherwise cross-validation decides, and a tie goes to its own. A modality of which the sums
        say nothing keeps the site's own frame.
        """
        shapes = enrolled.shapes()
        pooled = {name: sums for name, sums in pooled.items() if name in shapes}

        def with_sums(chosen: dict[str, Pooled]) -> SiftLearner:
            local = {name: frame.framed(shapes[name]) for name in shapes if name not in chosen}
            moments = {name: scale for name, scale in schema.moments.items() if name not in local}
            mixed = schema.but(modalities=schema.modalities | local, moments=moments)
            return self._classifier(enrolled, mixed, chosen)

        joined = with_sums(pooled)
        counts = joined.targets.sum(axis=0)
        if not pooled or not counts.any() or (joined.uniform and not counts.all()):
            return joined
        alone = with_sums({})
        return joined if joined.held_out_hits() > alone.held_out_hits() else alone


class SiteSums(FromSums):
    def contribute(
        self, inputs: Inputs, room: int, numbers: Mapping[str, Room]
    ) -> dict[str, Contribution]:
        contributions = super().contribute(inputs, room, numbers)
        if not len(inputs.samples.train_rows):
            return contributions
        contributions = with_scatters(contributions, inputs, room, numbers, self.ranked)
        if not self.wants_wide(inputs):
            return contributions
        return with_wide(contributions, inputs, room, numbers)

    def wants_wide(self, inputs: Inputs) -> bool:
        """Among sites that need each other's classes, wide sums add nothing."""
        return self.terms.training.prior != "uniform" or bool(inputs.targets.any(axis=0).all())

    def ranked(self, inputs: Inputs, modalities: list[str]) -> list[str]:
        """The order in which modalities get a share of a small budget."""
        return by_impact(inputs, self.terms, modalities)

    def learner(self, enrolled: Enrolled) -> Learner:
        return self.fitted(enrolled, enrolled.schema, _pooled_in(enrolled))

    def largest_contributions(self, site: Profile, schema: Schema) -> dict[str, Contribution]:
        contributions = super().largest_contributions(site, schema)
        for name, contribution in contributions.items():
            width = schema.modalities[name].size
            contribution.scatter = Factor.blank(width, rank=width)
            if contribution.signature and (width := wide.width_of(schema, name)):
                classes = contribution.signature.classes
                contribution.wide = WideSummary.blank(classes, width, config.WIDE_RANK_UP)
        return contributions

    def smallest_contributions(self, site: Profile, schema: Schema) -> dict[str, Contribution]:
        """One modality's sums, without the directions of its scatter."""
        bare = [
            (name, contribution.but(scatter=Factor.blank(schema.modalities[name].size, rank=0)))
            for name, contribution in super().largest_contributions(site, schema).items()
        ]
        return dict([max(bare, key=lambda entry: len(entry[0].encode()) + len(entry[1].pack()))])

    def accepts(self, contribution: Contribution, shape: Shape, classes: int) -> bool:
        scatter = contribution.scatter
        width = len(scatter.diagonal) if scatter else None
        if width != (shape.size if contribution.signature else None):
            return False
        if sums := contribution.wide:
            signed = contribution.signature.classes if contribution.signature else None
            if (sums.width, sums.classes) != (shape.wide_width, signed):
                return False
        return super().accepts(contribution.but(scatter=None, wide=None), shape, classes)

    def doubts(
        self, contributions: Mapping[str, Mapping[str, Contribution]], schema: Schema
    ) -> dict[str, str]:
        return {site: f"{how}{_DOUBTED}" for site, how in at_odds(contributions, schema).items()}

    def pool(self, schema: Schema, scale: Moments | None) -> Pool:
        return SumsPool(schema)

    def review(self, state: Checkpoint, round: int, trials: Sequence[Array]) -> None:
        """The run has settled when the encoders' lead has not grown for a few rounds."""
        if round:
            tuned, lead = tuning.after_round(trials, Hyperparameters(**state.hyperparameters))
            state.hyperparameters = tuned._asdict()
            best_lead, since = state.memory.get("best lead", (0.0, 0))
            if lead >= best_lead + config.PROGRESS:
                since = round
                state.memory["best lead"] = lead, since
            state.settled = round - since >= config.PATIENCE
        else:
            state.settled = not tuning.can_judge_rounds(tuning.tally(trials))
        if any(_NO_SUMS in member.notes for member in state.members.values()):
            state.settled = False
        signed = {name for member in state.members.values() for name in member.contributions}
        if signed <= self.untrained(state.schema_):
            state.settled = True

    def untrained(self, schema: Schema) -> set[str]:
        """Tables. Their heads add nothing to the sums, and their updates could give rows away."""
        if architecture(self.terms.training, "table") != "head":
            return set()
        return {name for name, shape in schema.modalities.items() if shape.kind == "table"}

    def shared_model(
        self, nothing: Inputs, origin: Origin, pools: Mapping[str, Pool], totals: Totals
    ) -> Model | None:
        """It keeps each group's sums too, for `fedsift adapt` to choose from."""
        pooled = {
            name: pool.for_anyone()
            for name, pool in pools.items()
            if isinstance(pool, SumsPool) and pool.group_sizes
        }
        return self.shared(origin, nothing, pooled, totals)

    def notes_without_priors(self) -> list[str]:
        return [_NO_SUMS]


class NoisySiteSums(SiteSums):
    def local_statistics(self, layout: Schema) -> list[Statistic]:
        return noisy.statistics(layout)

    def noised_profile(self, profile: Profile, alone: NoisedAlone) -> Profile:
        layout = Schema(
            classes=profile.classes,
            multi_label=profile.multi_label,
            modalities=profile.modalities,
            moments={},
        )
        schema = alone(layout, ["scales"]).schema
        scaled = {name: schema.modalities[name].but(frame_width=0) for name in schema.moments}
        return profile.but(modalities=profile.modalities | scaled, moments=schema.moments)

    def noised_contributions(self, schema: Schema, alone: NoisedAlone) -> dict[str, Contribution]:
        return noisy_estimates.contributions(alone(schema, ["reach", "means", "spread", "scatter"]))

    def learner(self, enrolled: Enrolled) -> Learner:
        return self._wary(enrolled, enrolled.schema, _pooled_in(enrolled))


class _FromTotals(FromSums, ABC):
    """The coordinator sees no site's own sums, so there is one group."""

    hidden_because: str

    @abstractmethod
    def pooled(self, totals: Totals, arrays: dict[str, Arrays]) -> dict[str, Pooled]:
        """What `arrays`, the totals with or without one site, say of each modality."""

    def shared_model(
        self, nothing: Inputs, origin: Origin, pools: Mapping[str, Pool], totals: Totals
    ) -> Model | None:
        pooled = {name: [sums] for name, sums in self.pooled(totals, totals.arrays).items()}
        if not pooled:
            return None
        known = no_inputs(totals.schema, nothing.reading, sorted(pooled), {})
        return self.shared(origin, known, pooled, totals)

    def notes(self, totals: Totals) -> list[str]:
        unknown = totals.schema.modalities.keys() - self.pooled(totals, totals.arrays).keys()
        return [
            f"the sums say nothing of {name!r}, since {self.hidden_because}; each site learns it"
            " alone"
            for name in sorted(unknown)
        ]


class ExactTotals(_FromTotals):
    hidden_because = "too few sites or samples have it"

    def statistics(self, layout: Schema) -> list[Statistic]:
        return exact.statistics(layout) + super().statistics(layout)

    def pooled(self, totals: Totals, arrays: dict[str, Arrays]) -> dict[str, Pooled]:
        return exact.pooled(totals, arrays)

    def learner(self, enrolled: Enrolled) -> Learner:
        pooled = self.pooled(enrolled.totals, enrolled.others)
        return self.fitted(enrolled, enrolled.totals.schema, pooled)


class NoisyTotals(_FromTotals):
    hidden_because = "noise hides it"

    def statistics(self, layout: Schema) -> list[Statistic]:
        return noisy.statistics(layout) + super().statistics(layout)

    def pooled(self, totals: Totals, arrays: dict[str, Arrays]) -> dict[str, Pooled]:
        return noisy_estimates.pooled(totals, arrays)

    def learner(self, enrolled: Enrolled) -> Learner:
        pooled = self.pooled(enrolled.totals, enrolled.others)
        return self._wary(enrolled, enrolled.totals.schema, pooled)


class GroupMeans(Method):
    """All learning is in the rounds. With a head start, heads replay their group's class means."""

    prior_in_loss = True

    def pool(self, schema: Schema, scale: Moments | None) -> Pool:
        return MeansPool(len(schema.classes), scale) if scale and self.plan.head_start else Pool()

    def learner(self, enrolled: Enrolled) -> Learner:
        learner = super().learner(enrolled)
        for name, prior in enrolled.priors.items():
            if isinstance(prior, ClassMeans):
                learner.class_means[name] = np.where(prior.known[:, None], prior.means, np.nan)
        return learner


def _pooled_in(enrolled: Enrolled) -> dict[str, Pooled]:
    return {name: prior for name, prior in enrolled.priors.items() if isinstance(prior, Pooled)}
