"""sift at a site: its model under the coordinator's advice, and its part in the rounds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import last_fifth
from fedsift.maths import metrics
from fedsift.models.encoders import Encoder, Lesson, Parts
from fedsift.models.familiar import Familiar, Own, Spread
from fedsift.models.fusion import Evidence
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, gather
from fedsift.models.sift import Blend, Posterior
from fedsift.schema.frame import standardise
from fedsift.values import Plan, Pooled
from strategies.sift import trials, weighing
from strategies.sift.knowledge import Knowledge
from strategies.sift.posterior import joined
from strategies.sift.trials import MIXES, Advice
from strategies.sift.unlabelled import SHARPNESS, WAYS, Points, adapted
from strategies.site.learner import Fit, Learner


class SiftLearner(Learner):
    def __init__(
        self, site: str, inputs: Inputs, unlabelled: Inputs, plan: Plan, pooled: dict[str, Pooled]
    ) -> None:
        super().__init__(site, inputs, unlabelled, plan, {})
        self._pooled, self._known = pooled, Knowledge(inputs, self.targets, pooled)
        self.judged, self._held_out = self._known.judged, last_fifth(self.targets)
        self._classes, self._uniform = self.targets.shape[1], plan.prior == "uniform"
        rows = chunks.some(np.arange(len(unlabelled.samples)), self._classes)
        self._unlabelled = unlabelled, rows
        self._fitted: dict[Advice, tuple[dict[str, Posterior], Blend]] = {}

    # ---- The model ----

    def from_sums(self) -> tuple[dict[str, Posterior], Blend]:
        """Each modality's experts, and their fusion, in which no encoder has a part yet."""
        advice = Advice(**self.advice)._replace(sums=1, encoders=0)
        if advice not in self._fitted:
            self._fitted = {advice: (self._experts(advice), self._fusion(advice))}
        return self._fitted[advice]

    def blend(self) -> Blend:
        advice = Advice(**self.advice)
        return self._mixed(advice.sums, advice.encoders)

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        return self.blend()

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        model = super().model(weights, fusion, round)
        return model.but(experts=self.from_sums()[0], pooled=self._with_own, advice=self.advice)

    def familiar(self, modality: str) -> Familiar:
        if not (gaussian := self.from_sums()[0][modality].gaussian):
            return super().familiar(modality)
        prior, own, *_ = self._known.whole[0][modality]
        within = (prior.freedom * prior.within + own.scatter) / max(prior.freedom + own.freedom, 1)
        samples = (prior.counts + own.counts).sum() / (
            1 if self.labels.exclusive else self._classes
        )
        at = self._known.modalities.index(modality)
        has = self._known.present[:, at]
        rows, held_out = self.judged[has], self._known.cross_validation.distances[has, at]
        mine = Own(self.inputs, modality, rows, self.labels.sides(self.targets[rows]))
        return Familiar.around(gaussian, Spread(within, prior.between, samples), mine, held_out)

    @cached_property
    def _with_own(self) -> dict[str, list[Pooled]]:
        """What a later `fedsift adapt` starts from."""
        beliefs = self._known.whole[0]
        return {
            m: [joined(each.prior, each.own, self._pooled.get(m))] for m, each in beliefs.items()
        }

    def _experts(self, advice: Advice) -> dict[str, Posterior]:
        (beliefs, own), prior = self._known.whole, self._known.class_prior(self._uniform)
        points = Points.of(self._unlabelled)
        gaussians = adapted(beliefs, WAYS[int(advice.way)], points, prior, self.labels)
        return {name: each.but(gaussian=gaussians.get(name)) for name, each in own.items()}

    def _fusion(self, advice: Advice) -> Blend:
        blind = not len(self.targets)
        found, temperature = weighing.weights(
            self._known, advice.blind if blind else max(advice.sharpness, SHARPNESS), self._uniform
        )
        return Blend.of(
            self.labels,
            weights=np.c_[np.zeros(len(found)), found],
            prior=self._known.class_prior(self._uniform or (blind and not advice.shares)).astype(
                "f4"
            ),
            seen=self._known.seen,
            temperature=temperature,
            never_none=bool(advice.never_none),
        )

    def _mixed(self, sums: float, encoders: float) -> Blend:
        blend = self.from_sums()[1]
        if not self._pooled and not (self._known.checkable and self._known.seen.all()):
            encoders = max(
                encoders, 1
            )  # they are all that it has of other sites, and it needs them
        return blend.but(weights=blend.weights * sums + [encoders, 0, 0])

    # ---- Trials ----

    def rehearse(self) -> Array | None:
        if not len(self.targets):
            return None
        held_out = int(self._held_out.sum())
        return trials.rehearse(self._known, self._unlabelled, self._uniform, held_out).packed()

    def validate(self, fit: Fit) -> Array | None:
        """(2, mixes): held-out samples that each mix puts right, and that it puts wrong."""
        held = self._held_out[self.judged]
        if not held.any():
            return None
        evidence, targets = fit.evidence.take(held), self.targets[self.judged[held]]
        blends = (self._mixed(*mix) for mix in MIXES)
        decisions = (each.decide(each.combine(each.inputs(evidence))) for each in blends)
        right = np.array([metrics.hits(targets, each) for each in decisions])
        return np.array([(right > right[0]).sum(axis=1), (right < right[0]).sum(axis=1)], "f4")

    # ---- The encoders that rounds train ----

    def rows(self, encoder: Encoder) -> Array:
        return chunks.some(np.flatnonzero(self.having(encoder) & ~self._held_out), self._classes)

    def lesson(self, encoder: Encoder, round: int) -> Lesson:
        lesson, pooled = super().lesson(encoder, round), self._pooled.get(encoder.name)
        if not (self.plan.replay and pooled):
            return lesson
        centres = standardise(pooled.means, self.inputs.scales.get(encoder.name))
        return replace(lesson, centres=np.where(pooled.support[:, None] > 0, centres, np.nan))

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        return gather(used, weights, self.inputs, self.judged, self._known.cross_validation.logits)
