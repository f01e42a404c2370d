"""sift at a site: its model under the federation's hyperparameters, and its part in the rounds."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import last_fifth
from fedsift.maths import metrics
from fedsift.models.experts import Chain, Experts, has_any
from fedsift.models.fusion import ENCODER, Blend, Evidence
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, Origin
from fedsift.models.training import Encoder
from fedsift.models.unfamiliar import fitting
from fedsift.models.unfamiliar.calibration import Uncalibrated
from fedsift.models.wide_discriminant import WideSums
from fedsift.schema.frame import floored, standardise
from fedsift.values import Pooled, Terms
from strategies.sift import config
from strategies.sift.estimators import tuning, weighing, wide
from strategies.sift.estimators.additive import Fitted, from_other_sites
from strategies.sift.estimators.site_model import LINEAR, LOCAL, Pull, SiteModel
from strategies.sift.estimators.tuning import Hyperparameters
from strategies.sift.estimators.unlabelled import Points, adapted, guessed
from strategies.sift.estimators.weighing import Mix
from strategies.site.learner import Fit, Learner


class SiftLearner(Learner):
    def __init__(
        self,
        site: str,
        inputs: Inputs,
        unlabelled: Inputs,
        terms: Terms,
        pooled: Mapping[str, Pooled],
        additive: Mapping[str, Fitted],
    ) -> None:
        super().__init__(site, inputs, unlabelled, terms, prior_in_loss=True)
        self._received = pooled
        self._model = SiteModel(inputs, self.targets, pooled, additive)
        self.judged = self._model.judged
        self._held_out = last_fifth(self.targets)
        """The samples that no encoder trains on."""
        self._classes = self.targets.shape[1]
        self._fitted: dict[Hyperparameters, tuple[dict[str, Gaussian], Blend]] = {}
        self._experts: dict[tuple[str, int], list[Chain]] = {}
        for name, prior in pooled.items():
            means = standardise(prior.means, inputs.scales.get(name))
            self.class_means[name] = np.where(prior.support[:, None] > 0, means, np.nan)

    # ---- The model ----

    def experts(self) -> dict[str, Experts]:
        """An expert without weight is not fitted, and not kept."""
        gaussians, blend = self._from_sums()
        weights = (blend.weights + blend.local_weights)[:, ENCODER + 1 :]
        experts = {}
        for name, (gaussian, local, linear) in zip(self._model.modalities, weights, strict=True):
            experts[name] = [
                [Chain(modality=name, source="embeddings", layers=[gaussians[name]])]
                if gaussian and name in gaussians
                else [],
                self._expert(name, LOCAL) if local else [],
                self._expert(name, LINEAR) if linear else [],
            ]
        return experts

    def _expert(self, modality: str, kind: int) -> list[Chain]:
        if (modality, kind) not in self._experts:
            everything = np.ones(len(self.targets), bool)
            if kind == LOCAL:
                chains = self._model.local_expert(modality, everything)
            else:
                chains = self._model.linear_expert(modality, everything, self._guessed(modality))
            self._experts[modality, kind] = chains
        return self._experts[modality, kind]

    def _guessed(self, modality: str) -> WideSums | None:
        """The unlabelled samples' wide sums, if they have moved the Gaussians."""
        schedule = config.EM_SCHEDULES[int(Hyperparameters(**self.hyperparameters).em_schedule)]
        gaussians, blend = self._from_sums()
        points, rows = self._unlabelled_points, self._unlabelled_rows
        has_wide = wide.width_of(self.inputs.schema, modality) > 0
        if not (schedule.steps and has_wide and gaussians and points.present[modality].any()):
            return None
        present = points.present[modality]
        likeliest = guessed(gaussians, points, blend.prior)[present].argmax(axis=1)
        features = self.unlabelled.wide(modality)[rows[present]]
        return WideSums.of(features, np.eye(self._classes, dtype=bool)[likeliest], config.WIDE_ROWS)

    def held_out_logits(self) -> Array:
        return self._model.cross_validation.logits

    def fuse(self, fit: Fit) -> Fusion:
        tuned = Hyperparameters(**self.hyperparameters)
        return self._mixed(tuned.sums_weight, tuned.encoder_weight)

    def detector(self, modality: str) -> Uncalibrated:
        gaussians, _ = self._from_sums()
        if modality not in gaussians:
            return super().detector(modality)
        model = self._model
        posterior = model.posteriors[modality]
        samples = (posterior.prior.counts + posterior.local.counts).sum()
        if not self.labels.exclusive:  # each sample is counted once for each label
            samples /= self._classes
        spread = fitting.Spread(posterior.within(), posterior.prior.between, samples)

        index = model.modalities.index(modality)
        present = model.present[:, index]
        rows = self.judged[present]
        labelled = fitting.Labelled(
            self.inputs, modality, rows, self.labels.sides(self.targets[rows])
        )
        held_out = model.cross_validation.distances[present, index]
        return fitting.around(gaussians[modality], spread, labelled, held_out)

    def with_sources(self, origin: Origin) -> Origin:
        pooled = {
            name: [posterior.as_prior(self._received.get(name))]
            for name, posterior in self._model.posteriors.items()
        }
        additive = {name: fit.model for name, fit in self._model.additive.items()}
        return origin.but(pooled=pooled, additive=additive)

    def left_out(self) -> Model | None:
        additive = from_other_sites(self._model.additive)
        if self.terms.standing or self.terms.noised or not (self._received or additive):
            return None
        nothing = self.inputs.of(self.inputs.samples.take([], keep_empty=True))
        learner = SiftLearner(self.site, nothing, nothing, self.terms, self._received, additive)
        learner.hyperparameters = self.hyperparameters | {"sums_weight": 1.0, "encoder_weight": 0.0}
        return learner.fit({}).model()

    def discount_class_shares(self) -> None:
        tuned, count = Hyperparameters(**self.hyperparameters), len(self.unlabelled.samples)
        pulls = {"pull": tuned.pull + count, "unseen_pull": tuned.unseen_pull + count}
        self.hyperparameters = self.hyperparameters | pulls

    def held_out_hits(self) -> int:
        """How many training samples the model gets right in cross-validation."""
        fit = Fit(self, {})
        decisions = fit.fusion.decide(fit.fusion.outputs(fit.evidence))
        return int(metrics.hits(self.targets[self.judged], decisions).sum())

    def _from_sums(self) -> tuple[dict[str, Gaussian], Blend]:
        """Each modality's Gaussian, and the fusion in which no encoder has a part yet."""
        tuned = Hyperparameters(**self.hyperparameters)._replace(sums_weight=1, encoder_weight=0)
        if tuned not in self._fitted:
            schedule = config.EM_SCHEDULES[int(tuned.em_schedule)]
            prior = self._model.class_prior(self.uniform, Pull(tuned.pull, tuned.unseen_pull))
            gaussians = adapted(self._model.posteriors, schedule, self._unlabelled_points, prior)
            self._fitted = {tuned: (gaussians, self._blend(tuned))}
            self._experts = {key: kept for key, kept in self._experts.items() if key[1] == LOCAL}
        return self._fitted[tuned]

    def _blend(self, tuned: Hyperparameters) -> Blend:
        model, uniform, pull = self._model, self.uniform, Pull(tuned.pull, tuned.unseen_pull)
        weights, shift = weighing.weights_of(self._unchecked(tuned), model), np.zeros(1)
        for_all = weights * [1, 0, 0]
        if model.can_check(uniform):
            mix = Mix(tuned.sharpness, tuned.local_weight, tuned.linear_weight)
            weights, shift = weighing.refined(model, mix, uniform, pull)
            if uniform and not model.seen.all():  # only its own classes have been checked
                weights = np.maximum(weights, for_all)
            else:
                for_all = weights * [1, 0, 0]
        judges_all = [model.judges_every_class(name, uniform) for name in model.modalities]
        for_all[:, LINEAR] = weights[:, LINEAR] * judges_all

        no_encoder = np.zeros(len(weights))
        is_even = uniform or not (len(self.targets) or tuned.blind_shares)
        return Blend(
            multi_label=not self.labels.exclusive,
            weights=np.c_[no_encoder, for_all],
            local_weights=np.c_[no_encoder, weights - for_all],
            prior=model.class_prior(is_even, pull).astype("f4"),
            bias=shift.astype("f4"),
            seen=model.seen,
            unknown=model.unknown_shares(),
            never_none=bool(tuned.never_none),
        )

    def _unchecked(self, tuned: Hyperparameters) -> Mix:
        """The mix at a site with too few labels to check one: what served sites without any."""
        per_class = self._model.per_class
        local = config.LOCAL_WEIGHT * per_class / (per_class + config.LOCAL_WEIGHT_HALF)
        if len(self.unlabelled.samples):
            return Mix(tuned.blind_sharpness, local, tuned.blind_linear_weight)
        return Mix(tuned.shared_sharpness, local, tuned.shared_linear_weight)

    def _mixed(self, sums_weight: float, encoder_weight: float) -> Blend:
        _, blend = self._from_sums()
        if not self._received and not (self._model.checkable and self._model.seen.all()):
            # The encoders are all that it has of other sites, and it needs them.
            alone = Hyperparameters(**self.hyperparameters).encoder_sharpness
            encoder_weight = max(encoder_weight, 1 if len(self.targets) else alone)
        weights = blend.weights * sums_weight
        weights[:, ENCODER] = encoder_weight
        return blend.but(weights=weights, local_weights=blend.local_weights * sums_weight)

    @cached_property
    def _unlabelled_rows(self) -> Array:
        return chunks.some(np.arange(len(self.unlabelled.samples)), self._classes)

    @cached_property
    def _unlabelled_points(self) -> Points:
        return Points.of(self.unlabelled, self._unlabelled_rows)

    # ---- Trials and rounds ----

    def enrolment_trials(self, room: float) -> Array | None:
        if not len(self.targets):
            return None
        held_out = int(self._held_out.sum())
        rehearsal = tuning.rehearse(self._model, self._unlabelled_points, self.uniform, held_out)
        for grid in (rehearsal.blind_losses, rehearsal.losses):  # zeros favour no mix
            if np.count_nonzero(rehearsal.packed()) > room:
                grid[:] = 0
        return rehearsal.packed()

    def round_trials(self, fit: Fit) -> Array | None:
        """(3, mixes): the held-out samples that each mix puts right, and that it puts wrong; and
        the encoders' loss at each of their sharpnesses."""
        if not len(self.targets):
            return None
        held_out = self._held_out[self.judged]
        evidence, targets = fit.evidence.take(held_out), self.targets[self.judged[held_out]]
        hits = []
        for mix in config.MIXES:
            blend = self._mixed(*mix)
            hits.append(metrics.hits(targets, blend.decide(blend.outputs(evidence))))
        right = np.array(hits)
        changes = (right > right[0]).sum(axis=1), (right < right[0]).sum(axis=1)
        return np.array([*changes, self._encoder_losses(fit.evidence)], "f4")

    def _encoder_losses(self, evidence: Evidence) -> list[float]:
        """The encoders may have seen these samples, so one more counts as wrong (Platt 1999)."""
        logits = (evidence.logits[:, :, ENCODER] * evidence.shares()[..., None]).sum(axis=1)
        targets = self.targets[self.judged]
        others = np.roll(targets, 1, axis=1) if self.labels.exclusive else ~targets
        losses = []
        for sharpness in config.ENCODER_SHARPNESSES:
            sharpened = sharpness * logits + self.log_prior
            if_wrong = self.labels.loss(sharpened, others) / len(targets)
            losses.append(max(self.labels.loss(sharpened, targets) + if_wrong, 0))
        return losses

    def rows(self, encoder: Encoder) -> Array:
        trainable = has_any(encoder.modalities, self.inputs) & ~self._held_out
        return self.sendable(chunks.some(np.flatnonzero(trainable), self._classes), encoder)


def learner_from(origin: Origin, inputs: Inputs, unlabelled: Inputs) -> SiftLearner:
    """A learner with the sums of the group whose class means lie nearest to the site's samples."""
    nearest = {
        name: min(origin.pooled[name], key=lambda sums: _distance(sums, name, inputs, unlabelled))
        for name in inputs.samples.columns
        if name in origin.pooled
    }
    nearest = {name: sums.but(wide=origin.pooled[name][0].wide) for name, sums in nearest.items()}
    additive = {name: Fitted(model) for name, model in origin.additive.items()}
    learner = SiftLearner("", inputs, unlabelled, origin.terms, nearest, additive)
    learner.hyperparameters = origin.hyperparameters
    return learner


def model_from(origin: Origin, nothing: Inputs) -> Model:
    """The model of a site with no samples, from the first sums of each modality."""
    learner = learner_from(origin, nothing, nothing)
    model = Fit(learner, origin.weights, origin.round).model()
    return model.but(detectors=learner.detectors(), origin=origin)


def _distance(pooled: Pooled, modality: str, labelled: Inputs, unlabelled: Inputs) -> float:
    """The summed distance of each sample to its own class's mean, or else to the nearest."""
    deviations = np.sqrt(floored(pooled.within.diagonal))
    means = pooled.means.astype("f8") / deviations
    total = 0.0
    for inputs in (labelled, unlabelled):
        rows = chunks.some(np.flatnonzero(inputs.present(modality)), len(means))
        points = inputs.embeddings(modality)[rows] / deviations
        distances = (means**2).sum(axis=1) - 2 * points @ means.T
        allowed = np.tile(pooled.support > 0, (len(rows), 1))
        if inputs is labelled and not inputs.schema.multi_label:
            allowed &= inputs.targets[rows]
        total += np.where(allowed, distances, np.inf).min(axis=1)[allowed.any(axis=1)].sum()
    return total
