"""A site's learning: lessons for its encoders, and the fusion and model that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.models.encoders import Encoder, Lesson, Parts
from fedsift.models.familiar import Familiar
from fedsift.models.fusion import ENCODER, Evidence, Forest, Linear
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, gather
from fedsift.values import HeadStart, Plan
from strategies.maths import shapley


class Learner:
    def __init__(
        self,
        site: str,
        inputs: Inputs,
        unlabelled: Inputs,
        plan: Plan,
        head_starts: dict[str, HeadStart],
    ) -> None:
        self.unlabelled = unlabelled
        self.site, self.inputs, self.plan, self.head_starts = site, inputs, plan, head_starts
        self.labels = inputs.schema.labelling
        self.targets = inputs.samples.targets(inputs.schema.classes)
        self.judged = np.arange(len(self.targets))
        """The samples that losses, impacts and fusion go by."""
        self.advice: dict[str, float] = {}
        self.log_prior = self.labels.log_prior(self.targets)
        self.prior = self.log_prior * (plan.prior == "local")
        self._familiar: dict[str, Familiar] = {}

    def having(self, encoder: Encoder) -> Array:
        """Which samples have any of the encoder's modalities."""
        return np.asarray(np.any([self.inputs.present(m) for m in encoder.modalities], axis=0))

    def rows(self, encoder: Encoder) -> Array:
        """The samples that the encoder trains on."""
        return np.flatnonzero(self.having(encoder))

    def lesson(self, encoder: Encoder, round: int) -> Lesson:
        rows, centres = self.rows(encoder), None
        if self.plan.replay and (shared := self.head_starts.get(encoder.name)):
            centres = np.where(shared.support[:, None] > 0, shared.means, np.nan)
        offset = self.log_prior * self.plan.prior_in_loss
        return Lesson(rows, self.targets[rows], offset, self.rng(round, encoder.name), centres)

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        return gather(used, weights, self.inputs, self.judged, None)

    def loss(self, evidence: Evidence, encoder: int) -> float:
        """One encoder's mean loss. No other modality has a part in it."""
        present = evidence.present[:, encoder]
        logits = evidence.logits[present, encoder, ENCODER]
        logits = logits + self.log_prior * self.plan.prior_in_loss
        return max(self.labels.loss(logits, self.targets[self.judged[present]]), 0) / max(
            int(present.sum()), 1
        )

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        uniform = self.plan.prior == "uniform"
        if self.plan.fusion == "forest" and len(self.targets):
            seed = int(self.rng(round, "forest").integers(2**32))
            return Forest.fit(evidence, self.targets, self.labels, seed, uniform)
        plain = Linear.plain(evidence.present.shape[1], self.targets.shape[1], self.labels)
        if not len(self.targets) or (self.plan.fusion == "sum" and uniform):
            return plain
        if self.plan.fusion == "sum":
            return plain.fit_bias(evidence, self.targets)
        return plain.fit(evidence, self.targets, self.log_prior, self.prior)

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        return Model(
            schema_=self.inputs.schema,
            plan=self.plan,
            reading=self.inputs.reading,
            round=round,
            modalities=sorted(self.inputs.samples.columns),
            scales=self.inputs.scales,
            weights=weights,
            experts={},
            fusion=fusion,
        )

    def familiar(self, modality: str) -> Familiar:
        """No encoder has a part in it, so it is fitted once."""
        if modality not in self._familiar:
            inputs, sides = self.inputs, self.labels.sides(self.targets)
            if not len(sides):
                inputs, sides = self.unlabelled, np.ones((len(self.unlabelled.samples), 1), bool)
            uniform = self.plan.prior == "uniform"
            self._familiar[modality] = Familiar.without_sums(inputs, modality, sides, uniform)
        return self._familiar[modality]

    def rehearse(self) -> Array | None:
        """Numbers for the strategy to review at enrolment: at most 96, about training samples."""
        return None

    def validate(self, fit: "Fit") -> Array | None:
        """The same in each round: at most 16."""
        return None

    def rng(self, round: int, purpose: str) -> np.random.Generator:
        return generator(self.inputs.reading.seed, self.site, round, purpose)


@dataclass
class Fit:
    """What follows from one set of weights. Each piece is worked out when first asked for."""

    learner: Learner
    used: Sequence[Encoder]
    weights: Parts
    round: int

    @cached_property
    def evidence(self) -> Evidence:
        return self.learner.evidence(self.used, self.weights)

    @cached_property
    def fusion(self) -> Fusion:
        return self.learner.fuse(self.evidence, self.round)

    def model(self) -> Model:
        return self.learner.model(self.weights, self.fusion, self.round)

    def finished(self) -> Model:
        """With what only its users need, which is not worth fitting in every round."""
        learner, model = self.learner, self.model()
        counts = [*learner.targets.sum(axis=0).tolist(), len(learner.targets)]
        return model.but(familiar={m: learner.familiar(m) for m in model.modalities}, counts=counts)

    def losses(self) -> list[float]:
        return [self.learner.loss(self.evidence, index) for index in range(len(self.used))]

    def impacts(self) -> Array:
        rng = self.learner.rng(self.round, "shapley")
        evidence = self.evidence.take(
            rng.permutation(len(self.evidence.present))[: shapley.SAMPLES]
        )
        if not len(evidence.present):
            return np.zeros(len(self.used))
        return shapley.impact(
            self.fusion.combine, self.fusion.inputs(evidence), rng, self.fusion.additive
        )
