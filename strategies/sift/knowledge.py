"""What a site can tell from the others' sums and its labelled samples, and how well."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.models.discriminant import Discriminant
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Posterior
from fedsift.models.trees import Trees
from fedsift.values import Pooled
from strategies.sift.posterior import Prior, axes
from strategies.sift.sums import Sums
from strategies.sift.unlabelled import SHARPNESS, Belief

PSEUDO_COUNT = 0.2
"""Added to a site's count of each class, for its prior."""
PRIOR_SAMPLES = 20
"""With several labels, what the federation's rates are worth beside the site's own samples."""
RULED_OUT = -30.0
"""The log prior of a class of which nothing is known."""
APART = 2.0
"""The standard errors by which a site's own class means must win, in a sign test."""


class CrossValidation(NamedTuple):
    logits: Array
    """(judged, modalities, 2, classes), each from experts that were fitted without its fold."""
    apart: set[str]
    """The modalities in which the others' class means mislead the site. It keeps its own."""
    distances: Array
    """(judged, modalities, sides): from each Gaussian's means, likewise."""


class Knowledge:
    def __init__(self, inputs: Inputs, targets: Array, pooled: dict[str, Pooled]) -> None:
        self.inputs, self.labels = inputs, inputs.schema.labelling
        self.targets = targets
        self.modalities = sorted(inputs.samples.columns)
        self.seen = self.targets.sum(axis=0) > 0
        self.per_class = len(self.targets) / max(self.seen.sum(), 1)
        self.checkable = self.per_class >= 2 * FOLDS
        self.judged = chunks.some(np.arange(len(self.targets)), self.targets.shape[1])
        self.present = np.stack([inputs.present(m)[self.judged] for m in self.modalities], axis=1)
        classes, shapes = self.labels.sides(self.targets[:0]).shape[1], inputs.schema.modalities
        self._priors = {
            m: Prior.of(pooled.get(m), classes, shapes[m].size) for m in self.modalities
        }

    @cached_property
    def whole(self) -> tuple[dict[str, Belief], dict[str, Posterior]]:
        """From all the site's labelled samples: its beliefs, and its own models."""
        every, apart = np.ones(len(self.targets), bool), self.cross_validation.apart
        beliefs = {m: each._replace(apart=m in apart) for m, each in self.beliefs(every).items()}
        return beliefs, self._own(every)

    def beliefs(self, chosen: Array) -> dict[str, Belief]:
        """From the chosen samples, for each modality of which anything is known."""
        found = {}
        for name, prior in self._priors.items():
            rows = chosen & self.inputs.present(name)
            own = Sums.of(self.inputs.embeddings(name)[rows], self.targets[rows], self.labels)
            if own.counts.any() or prior.support.any():
                found[name] = Belief(prior, own, axes(prior, own, self.labels))
        return found

    def class_prior(self, uniform: bool, blind: bool = False) -> Array:
        """Logits. A site without labels, or `blind` to them, expects the federation's shares."""
        targets = self.targets[:0] if blind else self.targets
        counts = targets.sum(axis=0)
        others = np.max([prior.counts for prior in self._priors.values()], axis=0)
        if self.labels.exclusive:
            expected = np.log((counts if len(targets) else others) + PSEUDO_COUNT) * (not uniform)
            return np.where(counts + others > 0, expected, RULED_OUT) if others.any() else expected
        having, lacking = np.split(others, 2)
        usual = (having + 0.5) / (having + lacking + 1)
        rates = (counts + PRIOR_SAMPLES * usual) / (len(targets) + PRIOR_SAMPLES)
        return self.labels.logits(np.where(counts + having > 0, 0.5, rates) if uniform else rates)

    def prior_without_each(self, uniform: bool) -> Array:
        """For the judged samples, so that a sample's own label is no part of its prior."""
        if uniform or not self.labels.exclusive:
            return self.class_prior(uniform)
        return np.log(self.targets.sum(axis=0) - self.targets[self.judged] + PSEUDO_COUNT)

    @cached_property
    def cross_validation(self) -> CrossValidation:
        fold, names = folds(self.targets), self.modalities
        found = np.zeros((len(self.judged), len(names), 2, self.targets.shape[1]), "f4")
        own = np.zeros_like(found[:, :, 0])
        distances = np.zeros((*own.shape[:2], self.labels.sides(self.targets[:0]).shape[1]), "f4")
        for each in np.unique(fold[self.judged]):
            beliefs, models = self.beliefs(fold != each), self._own(fold != each)
            inside = fold[self.judged] == each
            for index, name in enumerate(names):
                belief, asked = beliefs.get(name), (self.inputs, name, self.judged[inside])
                usual = models[name].but(gaussian=belief and belief.gaussian())
                alone = Posterior(gaussian=belief and belief._replace(apart=True).gaussian())
                found[inside, index] = usual.logits(*asked)
                own[inside, index] = alone.logits(*asked)[:, 0]
                if alone.gaussian:
                    points = self.inputs.embeddings(name)[self.judged[inside]]
                    distances[inside, index] = alone.gaussian.distances(points)
        apart = set()
        for index, name in enumerate(names):
            changes = 1.0 * self._hits(own[:, index]) - self._hits(found[:, index, 0])
            changes = changes[self.present[:, index]]
            if changes.sum() > APART * np.abs(changes).sum() ** 0.5:
                apart.add(name)
                found[:, index, 0] = own[:, index]
        return CrossValidation(found, apart, distances)

    def _hits(self, scores: Array) -> Array:
        found = self.labels.probabilities(SHARPNESS * scores + self.class_prior(uniform=False))
        return metrics.hits(self.targets[self.judged], self.labels.decide(found))

    def _own(self, chosen: Array) -> dict[str, Posterior]:
        """Models that owe nothing to other sites, for the kinds that differ most by site."""
        found = dict.fromkeys(self.modalities, Posterior())
        for name in self.modalities:
            rows, kind = (
                chosen & self.inputs.present(name),
                self.inputs.schema.modalities[name].kind,
            )
            if kind == "table" and rows.any():
                trees = Trees.extra(self.inputs.columns(name)[rows], self.targets[rows])
                found[name] = Posterior(trees=trees)
            if (
                kind in ("table", "signal")
                and rows.any()
                and self.checkable
                and self.labels.exclusive
            ):
                own = Discriminant.fit(
                    self.inputs.embeddings(name)[rows], self.targets[rows], self.labels
                )
                found[name] = found[name].but(discriminant=own)
        return found
