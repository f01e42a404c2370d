"""The methods without class sums: for regression and survival, and for scoring a given model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedsift.common.words import some
from fedsift.data.samples import CENSORED, EVENT, VALUE
from fedsift.errors import UserError
from fedsift.inference import validation
from fedsift.models.inputs import Inputs, no_inputs
from fedsift.models.model import Model, Origin
from fedsift.models.training import Parts
from fedsift.schema import agreement
from fedsift.values import Profile, Schema
from strategies.method import Adapter, Enrolled, Method
from strategies.outcomes import Magnitude, Outcomes, odd_sites
from strategies.pool import Pool
from strategies.sift.estimators.additive import Fitted
from strategies.sift.estimators.outcome_learner import OutcomeLearner, Shared
from strategies.sift.statistics import additive, exact
from strategies.sift.statistics.exact_results import Scores
from strategies.sift.statistics.shared_fit import Errors, FollowUp, shared_fusion
from strategies.site.learner import Fit, Learner
from strategies.statistic import Statistic, Totals


class OutcomeTotals(Method):
    """Each modality has an additive model, which is fitted from totals, plain or masked."""

    framed = True

    def schema(self, founders: Sequence[Profile]) -> Schema:
        classes = [VALUE] if self.terms.reading.task == "regression" else [CENSORED, EVENT]
        if len(founders) > 1 and not any(classes[-1] in site.classes for site in founders):
            raise UserError("No site has an event. Check the labels, and the setting 'event'.")
        return super().schema(founders).but(classes=classes)

    def statistics(self, layout: Schema) -> list[Statistic]:
        last = Errors() if self.terms.reading.task == "regression" else FollowUp()
        statistics = [Magnitude(), Outcomes(), *additive.statistics(layout, self.terms), last]
        return [*exact.scales(layout), *statistics, Scores()] if self.terms.masked else statistics

    def learner(self, enrolled: Enrolled) -> Learner:
        totals, others = enrolled.totals, enrolled.others
        fusions = shared_fusion(totals, totals.arrays), shared_fusion(totals, others)
        shared = Shared(additive.fitted(totals, others) if fusions[0] else {}, *fusions)
        inputs, unlabelled = enrolled.inputs(totals.schema)
        if not (len(inputs.samples) or shared.fusion):
            raise UserError(f"Site '{enrolled.site}' has no labels, and no other site could share.")
        return OutcomeLearner(enrolled.site, inputs, unlabelled, self.terms, shared)

    def adapter(self, model: Model, inputs: Inputs, unlabelled: Inputs) -> Adapter:
        if not len(inputs.samples):
            raise UserError(
                f"This model adapts only to labels. Add some to {inputs.samples.source}."
            )
        fits = {name: Fitted(shared) for name, shared in model.origin.additive.items()}
        shared = Shared(fits, model.origin.shared_fusion)
        return Adapter(OutcomeLearner("", inputs, unlabelled, self.terms, shared), [])

    def shared_model(
        self, nothing: Inputs, origin: Origin, pools: Mapping[str, Pool], totals: Totals
    ) -> Model | None:
        shared = Shared(additive.fitted(totals), shared_fusion(totals, totals.arrays))
        if not (shared.fits and shared.fusion):
            return None
        known = no_inputs(totals.schema, nothing.reading, sorted(shared.fits), {})
        return (
            OutcomeLearner("", known, known, self.terms, shared).fit({}).finished().but(counts=[])
        )

    def notes(self, totals: Totals) -> list[str]:
        fits = additive.fitted(totals) if shared_fusion(totals, totals.arrays) else {}
        remedy = "" if self.terms.masked else ". Under secure-sum=true their rows count together"
        notes = [
            f"there is no shared model of {name!r}, and each site learns it alone: the sites have"
            f" too few patients or events to send its sums{remedy}"
            for name in sorted(totals.schema.modalities.keys() - fits.keys())
        ]
        if odd := odd_sites(totals):
            what = "label" if self.terms.reading.task == "regression" else "time followed"
            notes.append(f"the {what} seems to be in other units at {some(odd)}. Check them")
        return notes


class Validation(Method):
    """Sites score the model in the terms. Nothing is fitted, and only scores leave."""

    def schema(self, founders: Sequence[Profile]) -> Schema:
        model = validation.model_in(self.terms)
        shapes = {"the model": model.shapes} | {site.name: site.modalities for site in founders}
        if conflicts := agreement.conflicts(shapes, {}):
            raise UserError("\n".join(conflicts))
        return model.schema_

    def statistics(self, layout: Schema) -> list[Statistic]:
        return [Scores()] if self.terms.masked else []

    def learner(self, enrolled: Enrolled) -> Learner:
        model = validation.model_in(self.terms)
        labelled, _ = enrolled.inputs(model.schema_)
        nothing = model.inputs(labelled.samples)
        return _Scoring(enrolled.site, nothing, nothing, self.terms)

    def shared_model(
        self, nothing: Inputs, origin: Origin, pools: Mapping[str, Pool], totals: Totals
    ) -> None:
        return None


class _Scoring(Learner):
    def fit(self, weights: Parts, round: int = 0) -> Fit:
        return _Given(self, weights, round)


@dataclass
class _Given(Fit):
    def model(self) -> Model:
        return validation.model_in(self.learner.terms)

    def finished(self) -> Model:
        return self.model()
