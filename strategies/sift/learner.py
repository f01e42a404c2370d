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
from fedsift.models.model import Fusion, Model, expert_logits, gather
from fedsift.models.sift import Blend, Posterior
from fedsift.models.trees import Trees
from fedsift.protocol import Plan, Pooled
from fedsift.records import Array
from strategies.sift.posterior import Prior, axes
from strategies.sift.sums import Sums
from strategies.sift.trials import MIXES, PSEUDO_COUNTS, SHARPNESSES, Advice, Rehearsal
from strategies.sift.unlabelled import WAYS, Belief, Way, adapted, scores
from strategies.site.learner import Fit, Learner

TREE_WEIGHT, TREE_HALF = 0.5, 10.0
"""The trees' usual weight rises to the first, and is half that at the second's samples a class."""
L2_PENALTY = 10.0
"""On the logarithm of each expert's weight over its usual value."""
PRIOR_SAMPLES = 20
"""With several labels, what the federation's rates are worth beside the site's own samples."""
RULED_OUT = -30.0
"""The log prior of a class of which nothing is known."""


class SiftLearner(Learner):
    def __init__(
        self, site: str, inputs: Inputs, unlabelled: Inputs, plan: Plan, pooled: dict[str, Pooled]
    ) -> None:
        super().__init__(site, inputs, plan, {})
        self._unlabelled, self._pooled = unlabelled, pooled
        self._modalities, self._classes = sorted(inputs.samples.columns), self.targets.shape[1]
        self.judged = chunks.some(self.judged, self._classes)
        self._seen, self._held_out = self.targets.sum(axis=0) > 0, last_fifth(self.targets)
        self._fitted: dict[Advice, tuple[dict[str, Posterior], Blend]] = {}

    # ---- The model from the sums ----

    def from_sums(self) -> tuple[dict[str, Posterior], Blend]:
        """Each modality's experts, and their fusion, in which no encoder has a part yet."""
        advice = Advice(**self.advice)._replace(sums=1, encoders=0)
        if advice not in self._fitted:
            uniform, way = self.plan.prior == "uniform", WAYS[int(advice.way)]
            prior = self._class_prior(self.targets, uniform, advice.pseudo)
            rows = chunks.some(np.arange(len(self._unlabelled.samples)), self._classes)
            beliefs, trees = self._whole
            gaussians = adapted(beliefs, way, self._unlabelled, rows, prior)
            experts = {m: Posterior(gaussian=gaussians.get(m), trees=trees[m]) for m in trees}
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
        return self._beliefs(every), self._trees(every)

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

    def _class_prior(self, targets: Array, uniform: bool, pseudo_count: float) -> Array:
        """Logits. With no `targets`, the classes are expected as often as in the federation."""
        counts = targets.sum(axis=0)
        others = np.max([prior.counts for prior in self._priors.values()], axis=0)
        if not self.labels.exclusive:
            having, lacking = np.split(others, 2)
            usual = (having + 0.5) / (having + lacking + 1)
            rates = (counts + PRIOR_SAMPLES * usual) / (len(targets) + PRIOR_SAMPLES)
            rates = np.where(counts + having > 0, 0.5, rates) if uniform else rates
            return np.log(rates / (1 - rates))
        expected = np.log((counts if len(targets) else others) + pseudo_count) * (not uniform)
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
            never_none=bool(advice.never_none and self.targets.any(axis=1).all()),
        )
        if per_class < 2 * FOLDS:
            return blend
        # Under a uniform prior the site's labels are no fair sample, so only its classes count.
        own_only = self.plan.prior == "uniform" and self.labels.exclusive
        classes = self._seen if own_only else np.ones(self._classes, bool)
        local = self._class_prior(self.targets, False, advice.pseudo)[classes]
        shares = Evidence(self._out_of_fold, self._present).shares()[..., None, None]
        terms = (self._out_of_fold * shares * blend.weights[:, 1:, None])[..., classes]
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
    def _out_of_fold(self) -> Array:
        """(judged, modalities, 2, classes): the experts' logits, fitted without each fold."""
        fold = folds(self.targets)
        found = np.zeros((len(self.judged), len(self._modalities), 2, self._classes), "f4")
        for each in np.unique(fold[self.judged]):
            gaussians = adapted(self._beliefs(fold != each), WAYS[0], self.inputs, fold[:0], fold)
            trees, inside = self._trees(fold != each), fold[self.judged] == each
            experts = {m: Posterior(gaussian=gaussians.get(m), trees=trees[m]) for m in trees}
            found[inside] = expert_logits(experts, self.inputs, self.judged[inside])
        return found

    def rehearse(self) -> Array | None:
        """Take the site for a new one that knows only the others' sums."""
        found, rows = Rehearsal.blank(), self.judged
        found.counts[:] = self._held_out.sum(), not self.targets.any(axis=1).all()
        beliefs, targets = self._beliefs(np.zeros(len(self.targets), bool)), self.targets[rows]
        if not beliefs or not len(rows):
            return found.packed() if len(rows) else None
        uniform = self.plan.prior == "uniform"
        prior = self._class_prior(targets[:0], uniform, 1)

        def blind(way: Way) -> Array:
            return scores(adapted(beliefs, way, self.inputs, rows, prior), self.inputs, rows)

        def losses(logits: Array, prior: Array) -> list[float]:
            return [self.labels.loss(each * logits + prior, targets) for each in SHARPNESSES]

        plain = blind(WAYS[0])
        for index, way in enumerate(WAYS):
            logits = blind(way) if way.steps and self.labels.exclusive else plain
            found.blind_losses[index] = losses(logits, prior)
            answers = (SHARPNESSES[found.blind_losses[index].argmin()] * logits + prior).argmax(1)
            found.right[index] = targets[np.arange(len(rows)), answers].sum()
        for index, pseudo_count in enumerate(PSEUDO_COUNTS):
            own = self._class_prior(self.targets, uniform, pseudo_count)
            if (
                self.labels.exclusive and not uniform
            ):  # a sample's own label is no part of its prior
                own = np.log(self.targets.sum(axis=0) - targets + pseudo_count)
            found.losses[index] = losses(plain, own)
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
        return gather(used, weights, self.inputs, self.judged, self._out_of_fold)

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        return self.blend()

    def blend(self) -> Blend:
        advice = Advice(**self.advice)
        return self._mixed(advice.sums, advice.encoders)

    def validate(self, fit: Fit) -> Array | None:
        """(2, mixes): loss and wrong answers on samples that neither experts nor encoders saw."""
        held = self._held_out[self.judged]
        if not held.any():
            return None
        evidence, targets, found = fit.evidence.take(held), self.targets[self.judged[held]], []
        for blend in (self._mixed(*mix) for mix in MIXES):
            logits = blend.logits(blend.inputs(evidence))
            right = metrics.hits(targets, blend.decide(self.labels.probabilities(logits)))
            found.append((max(self.labels.loss(logits, targets), 0), (~right).sum()))
        return np.array(found, "f4").T

    def _mixed(self, sums: float, encoders: float) -> Blend:
        blend = self.from_sums()[1]
        return blend.but(weights=blend.weights * sums + [encoders, 0, 0])

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        pooled = {name: [each] for name, each in self._pooled.items()}
        model = super().model(weights, fusion, round)
        return model.but(experts=self.from_sums()[0], pooled=pooled, advice=self.advice)
