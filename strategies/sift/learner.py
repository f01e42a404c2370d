"""sift at a site: from the others' sums and its own samples to its model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

from fedsift import chunks, metrics
from fedsift.data.splits import FOLDS, folds, last_fifth
from fedsift.frame import standardise
from fedsift.models.encoders import Encoder, Lesson, Parts
from fedsift.models.fusion import Evidence
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, gather
from fedsift.models.sift import Blend, Posterior
from fedsift.models.trees import Trees
from fedsift.protocol import Plan, Pooled
from fedsift.records import Array
from strategies.sift.posterior import Prior, axes
from strategies.sift.sums import Sums
from strategies.sift.trials import MIXES, SHARPNESSES, Advice, Rehearsal
from strategies.sift.unlabelled import SHARPNESS, WAYS, Belief, Points, adapted, scores
from strategies.site.learner import Fit, Learner

TREE_WEIGHT, TREE_HALF = 0.5, 10.0
"""The trees' usual weight rises to the first, and is half that at the second's samples a class."""
L2_PENALTY = 10.0
"""On the logarithm of each expert's weight over its usual value."""
CAUTION = 0.6
"""On every weight at a site with a few neighbouring samples a class, and so nothing to check by."""
PSEUDO_COUNT = 0.2
"""Added to a site's count of each class, for its prior."""
APART = 2.0
"""Standard errors, in a sign test."""
PRIOR_SAMPLES = 20
"""With several labels, what the federation's rates are worth beside the site's own samples."""
RULED_OUT = -30.0
"""The log prior of a class of which nothing is known."""


class SiftLearner(Learner):
    def __init__(
        self, site: str, inputs: Inputs, unlabelled: Inputs, plan: Plan, pooled: dict[str, Pooled]
    ) -> None:
        super().__init__(site, inputs, plan, {})
        self._pooled = pooled
        self._modalities, self._classes = sorted(inputs.samples.columns), self.targets.shape[1]
        self._unlabelled = (
            unlabelled,
            chunks.some(np.arange(len(unlabelled.samples)), self._classes),
        )
        self._ways = WAYS if self.labels.exclusive else WAYS[:1] * len(WAYS)
        self.judged = chunks.some(self.judged, self._classes)
        self._seen, self._held_out = self.targets.sum(axis=0) > 0, last_fifth(self.targets)
        self._fitted: dict[Advice, tuple[dict[str, Posterior], Blend]] = {}

    # ---- The model from the sums ----

    def from_sums(self) -> tuple[dict[str, Posterior], Blend]:
        """Each modality's experts, and their fusion, in which no encoder has a part yet."""
        advice = Advice(**self.advice)._replace(sums=1, encoders=0)
        if advice not in self._fitted:
            uniform, way = self.plan.prior == "uniform", self._ways[int(advice.way)]
            prior = self._class_prior(self.targets, uniform)
            beliefs, trees = self._whole
            gaussians = adapted(beliefs, way, Points.of(self._unlabelled), prior)
            experts = {m: Posterior(gaussian=gaussians.get(m), trees=trees[m]) for m in trees}
            if not len(self.targets) and not advice.shares:
                prior = self._class_prior(self.targets, uniform=True)
            self._fitted = {advice: (experts, self._weighed(advice, prior))}
        return self._fitted[advice]

    @cached_property
    def _priors(self) -> dict[str, Prior]:
        classes = self._classes * (1 if self.labels.exclusive else 2)
        sizes = {m: self.inputs.schema.modalities[m].size for m in self._modalities}
        return {m: Prior.of(self._pooled.get(m), classes, size) for m, size in sizes.items()}

    @cached_property
    def _whole(self) -> tuple[dict[str, Belief], dict[str, Trees | None]]:
        every = np.ones(len(self.targets), bool)
        beliefs = {
            m: b._replace(apart=m in self._checked[1]) for m, b in self._beliefs(every).items()
        }
        return beliefs, self._trees(every)

    def _beliefs(self, chosen: Array) -> dict[str, Belief]:
        """From the chosen training samples, for each modality of which anything is known."""
        found = {}
        for name, prior in self._priors.items():
            rows = chosen & self.inputs.present(name)
            own = Sums.of(self.inputs.embeddings(name)[rows], self.targets[rows], self.labels)
            if own.counts.any() or prior.support.any():
                found[name] = Belief(prior, own, axes(prior, own, self.labels))
        return found

    def _trees(self, chosen: Array) -> dict[str, Trees | None]:
        found: dict[str, Trees | None] = dict.fromkeys(self._modalities)
        for name in self._modalities:
            rows = chosen & self.inputs.present(name)
            if self.inputs.schema.modalities[name].kind == "table" and rows.any():
                found[name] = Trees.extra(self.inputs.columns(name)[rows], self.targets[rows])
        return found

    def _class_prior(self, targets: Array, uniform: bool) -> Array:
        """Logits. With no `targets`, the classes are expected as often as in the federation."""
        counts = targets.sum(axis=0)
        others = np.max([prior.counts for prior in self._priors.values()], axis=0)
        if not self.labels.exclusive:
            having, lacking = np.split(others, 2)
            usual = (having + 0.5) / (having + lacking + 1)
            rates = (counts + PRIOR_SAMPLES * usual) / (len(targets) + PRIOR_SAMPLES)
            rates = np.where(counts + having > 0, 0.5, rates) if uniform else rates
            return np.log(rates / (1 - rates))
        expected = np.log((counts if len(targets) else others) + PSEUDO_COUNT) * (not uniform)
        return np.where(counts + others > 0, expected, RULED_OUT)

    def _weighed(self, advice: Advice, prior: Array) -> Blend:
        per_class = len(self.targets) / max(self._seen.sum(), 1)
        sharpness = advice.sharpness if len(self.targets) else advice.blind
        usual = [0, sharpness, TREE_WEIGHT * per_class / (per_class + TREE_HALF)]
        blend = Blend(
            multi_label=not self.labels.exclusive,
            weights=np.tile(usual, (len(self._modalities), 1)),
            prior=prior.astype("f4"),
            seen=self._seen,
            never_none=bool(advice.never_none),
        )
        if per_class < 2 * FOLDS:
            return blend.but(weights=blend.weights * (CAUTION if per_class else 1))
        # Under a uniform prior the site's labels are no fair sample, so only its classes count.
        own_only = self.plan.prior == "uniform" and self.labels.exclusive
        classes = self._seen if own_only else np.ones(self._classes, bool)
        local = self._class_prior(self.targets, False)[classes]
        shares = Evidence(self._checked[0], self._present).shares()[..., None, None]
        terms = (self._checked[0] * shares * blend.weights[:, 1:, None])[..., classes]
        factors = self._reweighted(terms, self.targets[self.judged][:, classes], local)
        return blend.but(weights=blend.weights * np.c_[np.ones(len(factors)), factors])

    def _reweighted(self, terms: Array, targets: Array, prior: Array) -> Array:
        """(modalities, 2): factors on the experts' `terms` that give the least penalised loss."""
        flat = (
            terms.reshape(len(terms), -1, terms.shape[-1]).swapaxes(0, 1).reshape(-1, targets.size)
        )

        def objective(logs: Array) -> tuple[float, Array]:
            logits = (np.exp(logs) @ flat).reshape(targets.shape) + prior
            slope = np.exp(logs) * (flat @ (self.labels.probabilities(logits) - targets).ravel())
            penalty = L2_PENALTY / 2 * float(logs @ logs)
            return self.labels.loss(logits, targets) + penalty, slope + L2_PENALTY * logs

        found = minimize(objective, np.zeros(len(flat)), jac=True, bounds=[(-3, 3)] * len(flat))
        return np.exp(found.x).reshape(-1, 2)

    @cached_property
    def _present(self) -> Array:
        return np.stack([self.inputs.present(m)[self.judged] for m in self._modalities], axis=1)

    @cached_property
    def _checked(self) -> tuple[Array, set[str]]:
        """The experts' logits, fitted without each sample's fold, and where the site is apart.

        The logits are (judged, modalities, 2, classes). The site is apart in a modality if its own
        class means are right where the federation's are wrong, clearly more often than the reverse.
        """
        fold, names = folds(self.targets), self._modalities
        found = np.zeros((len(self.judged), len(names), 2, self._classes), "f4")
        own = np.zeros_like(found[:, :, 0])
        for each in np.unique(fold[self.judged]):
            beliefs, trees = self._beliefs(fold != each), self._trees(fold != each)
            inside = fold[self.judged] == each
            for index, name in enumerate(names):
                belief, asked = beliefs.get(name), (self.inputs, name, self.judged[inside])
                usual = Posterior(gaussian=belief and belief.gaussian(), trees=trees[name])
                alone = Posterior(gaussian=belief and belief._replace(apart=True).gaussian())
                found[inside, index], own[inside, index] = (
                    usual.logits(*asked),
                    alone.logits(*asked)[:, 0],
                )
        apart = set()
        for index, name in enumerate(names):
            usual_hits, own_hits = (self._hits(each[:, index]) for each in (found[:, :, 0], own))
            changes = (1.0 * own_hits - usual_hits)[self._present[:, index]]
            if changes.sum() > APART * np.abs(changes).sum() ** 0.5:
                apart.add(name)
                found[:, index, 0] = own[:, index]
        return found, apart

    def _hits(self, scores: Array) -> Array:
        logits = SHARPNESS * scores + self._class_prior(self.targets, uniform=False)
        decisions = self.labels.decide(self.labels.probabilities(logits))
        return metrics.hits(self.targets[self.judged], decisions)

    def rehearse(self) -> Array | None:
        """Take the site for a new one that knows only the others' sums, and no label."""
        found, labels, targets = Rehearsal.blank(), self.labels, self.targets[self.judged]
        found.counts[:] = len(self.targets), self._held_out.sum(), (~self.targets.any(axis=1)).sum()
        if not len(targets):
            return None
        if not (beliefs := self._beliefs(np.zeros(len(self.targets), bool))):
            return found.packed()
        uniform = self.plan.prior == "uniform"
        even, usual = (self._class_prior(targets[:0], each) for each in (True, uniform))
        own = self._class_prior(self.targets, uniform)
        if labels.exclusive and not uniform:  # a sample's own label is no part of its prior
            own = np.log(self.targets.sum(axis=0) - targets + PSEUDO_COUNT)
        asked = Points.of((self.inputs, self.judged))
        everything = Points.of((self.inputs, self.judged), self._unlabelled)

        def losses(logits: Array, prior: Array) -> list[float]:
            return [labels.loss(each * logits + prior, targets) for each in SHARPNESSES]

        for index, way in enumerate(self._ways):
            logits = scores(adapted(beliefs, way, everything, usual), asked, labels)
            found.blind_losses[index] = losses(logits, even), losses(logits, usual)
            shares, sharpness = divmod(found.blind_losses[index].argmin(), len(SHARPNESSES))
            answers = (SHARPNESSES[sharpness] * logits + (even, usual)[shares]).argmax(axis=1)
            found.right[index] = targets[np.arange(len(targets)), answers].sum()
            if not index:
                found.losses[:] = losses(logits, own)
        return found.packed().clip(0)

    # ---- The encoders that rounds train ----

    def rows(self, encoder: Encoder) -> Array:
        return chunks.some(np.flatnonzero(self.having(encoder) & ~self._held_out), self._classes)

    def lesson(self, encoder: Encoder, round: int) -> Lesson:
        lesson, pooled = super().lesson(encoder, round), self._pooled.get(encoder.name)
        if not (self.plan.replay and pooled and self.labels.exclusive):
            return lesson
        centres = standardise(pooled.means, self.inputs.scales.get(encoder.name))
        return replace(lesson, centres=np.where(pooled.support[:, None] > 0, centres, np.nan))

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        return gather(used, weights, self.inputs, self.judged, self._checked[0])

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        return self.blend()

    def blend(self) -> Blend:
        advice = Advice(**self.advice)
        return self._mixed(advice.sums, advice.encoders)

    def validate(self, fit: Fit) -> Array | None:
        """(2, mixes): held-out samples that each mix puts right, and that it puts wrong."""
        held = self._held_out[self.judged]
        if not held.any():
            return None
        evidence, targets = fit.evidence.take(held), self.targets[self.judged[held]]
        blends = [self._mixed(*mix) for mix in MIXES]
        right = np.array(
            [metrics.hits(targets, b.decide(b.combine(b.inputs(evidence)))) for b in blends]
        )
        return np.array([(right > right[0]).sum(axis=1), (right < right[0]).sum(axis=1)], "f4")

    def _mixed(self, sums: float, encoders: float) -> Blend:
        blend = self.from_sums()[1]
        return blend.but(weights=blend.weights * sums + [encoders, 0, 0])

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        pooled = {name: [each] for name, each in self._pooled.items()}
        model = super().model(weights, fusion, round)
        return model.but(experts=self.from_sums()[0], pooled=pooled, advice=self.advice)
