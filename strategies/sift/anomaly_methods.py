"""The methods of `task=anomaly`: sift's sums of one class, in a plain run or under a secure sum."""

from collections.abc import Mapping, Sequence

from fedsift.common.records import Array
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model, Origin
from fedsift.storage.checkpoint import Checkpoint
from fedsift.values import Contribution, Pooled, Schema
from strategies.method import Adapter, Enrolled
from strategies.sift import methods
from strategies.sift.estimators import anomaly_learner
from strategies.sift.estimators.anomaly_learner import AnomalyLearner
from strategies.sift.statistics import exact
from strategies.sift.statistics.exact_results import Scores, Trials
from strategies.statistic import Statistic, Totals


class _OfNormal(methods.FromSums):
    most_trials = (anomaly_learner.tally([]).size, 0)

    def adapter(self, model: Model, inputs: Inputs, unlabelled: Inputs) -> Adapter:
        return Adapter(self._from_origin(model.origin, inputs), [])

    def tune(self, trials: Sequence[Array]) -> dict[str, float]:
        return anomaly_learner.fleet_limits(
            anomaly_learner.tally(trials), self.terms.reading.alarm_rate
        )

    def review(self, state: Checkpoint, round: int, trials: Sequence[Array]) -> None:
        state.settled = True

    def fitted(
        self, enrolled: Enrolled, schema: Schema, pooled: dict[str, Pooled]
    ) -> AnomalyLearner:
        inputs, _ = enrolled.inputs(schema)
        return AnomalyLearner(enrolled.site, inputs, self.terms, pooled)

    def shared(
        self, origin: Origin, nothing: Inputs, pooled: dict[str, list[Pooled]], totals: Totals
    ) -> Model | None:
        if not pooled:
            return None
        origin = origin.but(pooled={name: sums[:1] for name, sums in pooled.items()}, weights={})
        return self._from_origin(origin, nothing).fit({}).model().but(origin=origin)

    def _from_origin(self, origin: Origin, inputs: Inputs) -> AnomalyLearner:
        held = inputs.samples.columns.keys() & origin.pooled.keys()
        pooled = {name: origin.pooled[name][0] for name in sorted(held)}
        learner = AnomalyLearner("", inputs, self.terms, pooled)
        learner.hyperparameters = origin.hyperparameters
        return learner


class NormalSums(_OfNormal, methods.SiteSums):
    def statistics(self, layout: Schema) -> list[Statistic]:
        return []

    def wants_wide(self, inputs: Inputs) -> bool:
        return False

    def ranked(self, inputs: Inputs, modalities: list[str]) -> list[str]:
        return modalities

    def doubts(
        self, contributions: Mapping[str, Mapping[str, Contribution]], schema: Schema
    ) -> dict[str, str]:
        return {}

    def notes_without_priors(self) -> list[str]:
        return ["it gets no other site's sums, so it learns what is normal alone"]


class NormalTotals(_OfNormal, methods.ExactTotals):
    def statistics(self, layout: Schema) -> list[Statistic]:
        return [*exact.sums(layout), _Rehearsals(), Scores()]


class _Rehearsals(Trials):
    tally = staticmethod(anomaly_learner.tally)

    def learn(self, totals: Totals) -> None:
        counts, rate = totals[self.name]["", "trials"], totals.terms.reading.alarm_rate
        totals.hyperparameters = anomaly_learner.fleet_limits(counts, rate)
