"""A site's learning: what its encoders train on, and the fusion and model that they add up to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.models import encoders
from fedsift.models.designs import encoder_names
from fedsift.models.experts import Experts, bounded, has_any
from fedsift.models.fusion import ENCODER, Evidence, Forest, Linear
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, Origin
from fedsift.models.training import Encoder, Parts, TrainingJob
from fedsift.models.unfamiliar import fitting
from fedsift.models.unfamiliar.calibration import Uncalibrated, calibrated
from fedsift.models.unfamiliar.detector import Detector
from fedsift.privacy.small_cells import eligible
from fedsift.values import JOINT, Terms
from strategies.maths import shapley


class Learner:
    """Fuses the encoders' outputs, with no expert beside them."""

    def __init__(
        self,
        site: str,
        inputs: Inputs,
        unlabelled: Inputs,
        terms: Terms,
        prior_in_loss: bool = False,
    ) -> None:
        self.site, self.inputs, self.unlabelled, self.terms = site, inputs, unlabelled, terms
        self.labels = inputs.schema.labelling
        self.targets = inputs.targets
        self.judged = np.arange(len(self.targets))
        """The samples that losses, impacts and fusion go by."""
        self.uniform = terms.training.prior == "uniform"
        self.log_prior = self.labels.log_prior(self.targets)
        zeros = np.zeros_like(self.log_prior)
        self.prior = zeros if self.uniform else self.log_prior
        """What the site's model adds to its logits."""
        self.offset = self.log_prior if prior_in_loss else zeros
        """What is added to an encoder's logits in training."""
        self.class_means: dict[str, Array] = {}
        """For a modality's head to replay; NaN for a class that nobody signed."""
        self.hyperparameters: dict[str, float] = {}
        self._detectors: dict[str, Uncalibrated] = {}

    # ---- Training encoders ----

    def rows(self, encoder: Encoder) -> Array:
        """The samples that an encoder trains on."""
        return self.sendable(np.flatnonzero(has_any(encoder.modalities, self.inputs)), encoder)

    def sendable(self, rows: Array, encoder: Encoder) -> Array:
        """Without small classes, if the encoder is sent. Its update would hold their samples."""
        inputs, count = self.inputs, None
        while self.terms.plan.upload != "never" and count != (count := len(rows)):
            for name in encoder.modalities:
                having = inputs.present(name)[rows]
                kept = eligible(
                    self.targets, rows[having], inputs.patients(name), inputs.fewest(name)
                )
                rows = np.union1d(rows[~having], kept)
        return rows

    def job(self, encoder: Encoder, round: int) -> TrainingJob:
        rows = self.rows(encoder)
        return TrainingJob(
            training=self.terms.training,
            rows=rows,
            targets=self.targets[rows],
            offset=self.offset,
            rng=self.rng(round, encoder.name),
            class_means=self.class_means.get(encoder.name),
        )

    def loss(self, logits: Array, present: Array) -> float:
        """An encoder's mean loss, from its logits for the judged samples."""
        targets = self.targets[self.judged[present]]
        total = self.labels.loss(logits[present] + self.offset, targets)
        return max(total, 0) / max(int(present.sum()), 1)

    def rng(self, round: int, purpose: str) -> np.random.Generator:
        return generator(self.inputs.reading.seed, self.site, round, purpose)

    # ---- The model ----

    def fit(self, weights: Parts, round: int = 0) -> "Fit":
        return Fit(self, weights, round)

    def left_out(self) -> Model | None:
        """The model that this site would have got with no samples of its own, if it can tell."""
        return None

    def alone(self) -> Model | None:
        """For anomalies: the model that it would have got with no other site, if it has one."""
        return None

    def discount_class_shares(self) -> None:
        """Take the unlabelled samples to have the federation's class shares, if it knows them."""

    def experts(self) -> dict[str, Experts]:
        """For each modality, the experts beside its encoder."""
        return {}

    def held_out_logits(self) -> Array | None:
        """(judged, modalities, experts, classes), from experts fitted without the sample."""
        return None

    def fuse(self, fit: "Fit") -> Fusion:
        kind, targets = self.terms.plan.fusion, self.targets
        if kind == "forest" and len(targets):
            seed = int(self.rng(fit.round, "forest").integers(2**32))
            return Forest.fit(fit.evidence, targets, self.labels, seed, self.uniform)
        plain = Linear.plain(len(fit.branches), targets.shape[1], self.inputs.schema.multi_label)
        if not len(targets) or (kind == "sum" and self.uniform):
            return plain
        if kind == "sum":
            return plain.fit_bias(fit.evidence, targets)
        return plain.fit(fit.evidence, targets, self.log_prior, self.prior)

    def detectors(self) -> dict[str, Detector]:
        """Each modality's detector of unfamiliar samples. No encoder has a part in them."""
        rough = {name: self.detector(name) for name in sorted(self.inputs.samples.columns)}
        return calibrated(rough, self.inputs.reading.alarm_rate)

    def detector(self, modality: str) -> Uncalibrated:
        if modality not in self._detectors:
            inputs, sides = self.inputs, self.labels.sides(self.targets)
            if not len(sides):
                inputs, sides = self.unlabelled, np.ones((len(self.unlabelled.samples), 1), bool)
            self._detectors[modality] = fitting.from_samples(inputs, modality, sides, self.uniform)
        return self._detectors[modality]

    def with_sources(self, origin: Origin) -> Origin:
        """With the federation's sums and models, which a later `fedsift adapt` starts from."""
        return origin

    # ---- Trials: sums over training samples, from which the method tunes its hyperparameters ----

    def enrolment_trials(self, room: float) -> Array | None:
        """They may leave if no more than `room` of them differ from zero."""
        return None

    def round_trials(self, fit: "Fit") -> Array | None:
        return None


@dataclass
class Fit:
    """What follows from one set of weights. Each piece is worked out when first asked for."""

    learner: Learner
    weights: Parts
    """An encoder that has none here says nothing."""
    round: int = 0

    @cached_property
    def branches(self) -> list[str]:
        """The names of the encoders."""
        modalities = self.learner.inputs.samples.columns
        return encoder_names(self.learner.terms.training, modalities, self.round)

    @cached_property
    def evidence(self) -> Evidence:
        """What every encoder and expert says of the judged samples."""
        learner = self.learner
        inputs, rows = learner.inputs, learner.judged
        logits = np.zeros((len(rows), len(self.branches), 1, len(inputs.schema.classes)), "f4")
        present = np.zeros(logits.shape[:2], bool)
        for index, name in enumerate(self.branches):
            modalities = list(inputs.schema.modalities) if name == JOINT else [name]
            present[:, index] = has_any(modalities, inputs)[rows]
            if name in self.weights and len(rows):
                encoder = encoders.build(learner.terms.training, inputs.schema, name)
                logits[:, index, ENCODER] = encoder.logits(self.weights, inputs, rows)
        logits = bounded(logits)
        experts = learner.held_out_logits()
        if experts is not None:
            logits = np.concatenate([logits, experts], axis=2)
        return Evidence(logits, present)

    @cached_property
    def fusion(self) -> Fusion:
        return self.learner.fuse(self)

    def model(self) -> Model:
        """The model as far as it is needed to predict."""
        learner = self.learner
        origin = Origin(
            terms=learner.terms,
            round=self.round,
            weights=self.weights,
            hyperparameters=learner.hyperparameters,
        )
        return Model.of(learner.inputs, origin, learner.experts(), self.fusion)

    def finished(self) -> Model:
        """The model with what only its users need, which is not worth fitting in every round."""
        learner, model = self.learner, self.model()
        return model.but(
            detectors=learner.detectors(),
            counts=[*learner.targets.sum(axis=0).tolist(), len(learner.targets)],
            origin=learner.with_sources(model.origin),
        )

    def losses(self) -> list[float]:
        """Each encoder's mean loss. No other modality has a part in it."""
        logits, present = self.evidence
        return [
            self.learner.loss(logits[:, index, ENCODER], present[:, index])
            for index in range(len(self.branches))
        ]

    def impacts(self) -> Array:
        """Each branch's Shapley impact on the fusion."""
        rng = self.learner.rng(self.round, "shapley")
        rows = rng.permutation(len(self.evidence.present))[: shapley.SAMPLES]
        if not len(rows):
            return np.zeros(len(self.branches))
        blocks = self.fusion.blocks(self.evidence.take(rows))
        return shapley.impact(self.fusion.combine, blocks, rng, self.fusion.additive)
