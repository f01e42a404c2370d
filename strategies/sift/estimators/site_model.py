"""What a site can tell from the others' sums and its labelled samples, and how well."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.discriminant import Discriminant
from fedsift.models.experts import Chain, expert_logits
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Layer, Logits
from fedsift.models.trees import BESIDE_TREES, LEAST_VOTE, Trees
from fedsift.values import Pooled
from strategies.sift import config
from strategies.sift.estimators.posterior import Posterior, UnpackedPrior
from strategies.sift.estimators.sums import Sums

GAUSSIAN, LOCAL = 0, 1
"""The two experts of each modality: the one from the sums, and the site's own."""


class CrossValidation(NamedTuple):
    logits: Array
    """(judged, modalities, experts, classes), each from experts fitted without its fold."""
    apart: set[str]
    """The modalities in which the others' class means mislead the site. It keeps its own."""
    distances: Array
    """(judged, modalities, sides): from the site's own class means, likewise."""


class SiteModel:
    def __init__(self, inputs: Inputs, targets: Array, pooled: dict[str, Pooled]) -> None:
        self.inputs, self.targets = inputs, targets
        self.labels = inputs.schema.labelling
        self.modalities = sorted(inputs.samples.columns)
        self.seen = targets.sum(axis=0) > 0
        self.per_class = len(targets) / max(self.seen.sum(), 1)
        self.checkable = self.per_class >= 2 * FOLDS
        """There are samples enough for cross-validation to mean something."""
        self.judged = chunks.some(np.arange(len(targets)), targets.shape[1])
        self.present = np.stack([inputs.present(name)[self.judged] for name in self.modalities], 1)
        shapes = inputs.schema.modalities
        self._priors = {
            name: UnpackedPrior.of(pooled.get(name), inputs.schema.sides, shapes[name].size)
            for name in self.modalities
        }

    @cached_property
    def posteriors(self) -> dict[str, Posterior]:
        """From all the site's labelled samples."""
        posteriors = self.posteriors_from(np.ones(len(self.targets), bool))
        apart = self.cross_validation.apart
        return {name: replace(posteriors[name], apart=name in apart) for name in posteriors}

    @cached_property
    def local_experts(self) -> dict[str, list[Chain]]:
        """From all the site's labelled samples."""
        every = np.ones(len(self.targets), bool)
        return {name: self._local_expert(name, every) for name in self.modalities}

    def posteriors_from(self, chosen: Array) -> dict[str, Posterior]:
        """The posterior from the chosen samples, for each modality of which anything is known."""
        posteriors = {}
        for name, prior in self._priors.items():
            rows = chosen & self.inputs.present(name)
            sums = Sums.of(self.inputs.embeddings(name)[rows], self.targets[rows], self.labels)
            if sums.counts.any() or prior.support.any():
                posteriors[name] = Posterior.of(prior, sums, not self.labels.exclusive)
        return posteriors

    def class_prior(self, uniform: bool, blind: bool = False) -> Array:
        """The prior as logits. A site without labels, or `blind` to them, has the federation's."""
        targets = self.targets[:0] if blind else self.targets
        counts = targets.sum(axis=0)
        others = np.max([prior.counts for prior in self._priors.values()], axis=0)
        if self.labels.exclusive:
            logits = np.log((counts if len(targets) else others) + config.PSEUDO_COUNT)
            if uniform:
                logits[:] = 0
            return (
                np.where(counts + others > 0, logits, config.RULED_OUT) if others.any() else logits
            )

        having, lacking = np.split(others, 2)
        usual = (having + SMOOTHING) / (having + lacking + 2 * SMOOTHING)
        rates = (counts + config.PRIOR_SAMPLES * usual) / (len(targets) + config.PRIOR_SAMPLES)
        return self.labels.logits(np.where(counts + having > 0, 0.5, rates) if uniform else rates)

    def prior_without_each(self, uniform: bool) -> Array:
        """The prior for each judged sample, in which its own label has no part."""
        if uniform or not self.labels.exclusive:
            return self.class_prior(uniform)
        return np.log(self.targets.sum(axis=0) - self.targets[self.judged] + config.PSEUDO_COUNT)

    @cached_property
    def cross_validation(self) -> CrossValidation:
        size = len(self.judged), len(self.modalities)
        logits = np.zeros((*size, 2, self.targets.shape[1]), "f4")
        logits_apart = np.zeros_like(logits[:, :, GAUSSIAN])
        distances = np.zeros((*size, self.inputs.schema.sides), "f4")

        fold_of = folds(self.targets)
        for fold in np.unique(fold_of[self.judged]):
            posteriors = self.posteriors_from(fold_of != fold)
            inside = fold_of[self.judged] == fold
            rows = self.judged[inside]
            for index, name in enumerate(self.modalities):
                local = self._local_expert(name, fold_of != fold)
                logits[inside, index, LOCAL] = expert_logits([local], self.inputs, rows)[:, 0]
                if posterior := posteriors.get(name):
                    embeddings = self.inputs.embeddings(name)[rows]
                    logits[inside, index, GAUSSIAN] = posterior.gaussian().apply(embeddings)
                    gaussian_apart = replace(posterior, apart=True).gaussian()
                    logits_apart[inside, index] = gaussian_apart.apply(embeddings)
                    distances[inside, index] = gaussian_apart.distances(embeddings)

        apart = set()
        for index, name in enumerate(self.modalities):
            changes = self._hits(logits_apart[:, index]) - self._hits(logits[:, index, GAUSSIAN])
            changes = changes[self.present[:, index]]
            if changes.sum() > config.APART * np.abs(changes).sum() ** 0.5:  # a sign test
                apart.add(name)
                logits[:, index, GAUSSIAN] = logits_apart[:, index]
        return CrossValidation(logits, apart, distances)

    def _hits(self, scores: Array) -> Array:
        """One for each judged sample that a Gaussian's scores get right, else zero."""
        logits = config.SHARPNESS * scores + self.class_prior(uniform=False)
        decisions = self.labels.decide(self.labels.probabilities(logits))
        return metrics.hits(self.targets[self.judged], decisions).astype(int)

    def _local_expert(self, modality: str, chosen: Array) -> list[Chain]:
        """A model that owes nothing to other sites, for the kinds that differ most by site."""
        kind = self.inputs.schema.modalities[modality].kind
        rows = chosen & self.inputs.present(modality)
        if kind not in ("table", "signal") or not rows.any():
            return []
        targets, chains = self.targets[rows], []
        if kind == "table" and (trees := Trees.extra(self.inputs.columns(modality)[rows], targets)):
            logits = Logits(floor=LEAST_VOTE, multi_label=not self.labels.exclusive)
            layers: list[Layer] = [trees, logits]
            chains.append(Chain(modality=modality, source="columns", layers=layers))
        if self.checkable and self.labels.exclusive:
            head = Discriminant.fit(self.inputs.embeddings(modality)[rows], targets, self.labels)
            weight = BESIDE_TREES if chains else 1.0
            chains.append(
                Chain(modality=modality, source="embeddings", layers=[head], weight=weight)
            )
        return chains
