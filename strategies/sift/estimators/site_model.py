"""What a site can tell from the others' sums and its labelled samples, and how well."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.discriminant import Discriminant
from fedsift.models.experts import Chain, expert_logits
from fedsift.models.fusion import Evidence
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine, Layer, Logits, Softmax
from fedsift.models.trees import LEAST_VOTE, TREES, Trees
from fedsift.models.wide_discriminant import WideSums
from fedsift.values import Pooled
from strategies.sift import config
from strategies.sift.estimators import wide
from strategies.sift.estimators.additive import Fitted
from strategies.sift.estimators.posterior import Posterior, UnpackedPrior
from strategies.sift.estimators.sums import Sums

GAUSSIAN, LOCAL, LINEAR = EXPERTS = 0, 1, 2
"""A modality's experts: the Gaussian from the sums, the site's own model, and a linear model. That
is the federation's additive model of a table, or a discriminant on wide features."""


class Pull(NamedTuple):
    """What the federation's class shares are worth beside a site's labels, in samples."""

    seen: float = 0
    unseen: float = 0
    """For the classes that the site has, and for those that it lacks."""


NO_PULL = Pull()


class CrossValidation(NamedTuple):
    logits: Array
    """(judged, modalities, experts, classes), each from experts fitted without its fold."""
    apart: set[str]
    """The modalities in which the others' class means mislead the site. It keeps its own."""
    distances: Array
    """(judged, modalities, sides): from the site's own class means, likewise."""


class SiteModel:
    def __init__(
        self,
        inputs: Inputs,
        targets: Array,
        pooled: Mapping[str, Pooled],
        additive: Mapping[str, Fitted],
    ) -> None:
        self.inputs, self.targets, self.additive = inputs, targets, additive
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
        self._wide = {
            name: wide.received(sums.wide, targets.shape[1])
            for name, sums in pooled.items()
            if sums.wide
        }

    @cached_property
    def posteriors(self) -> dict[str, Posterior]:
        """From all the site's labelled samples."""
        posteriors = self.posteriors_from(np.ones(len(self.targets), bool))
        apart = self.cross_validation.apart
        return {name: replace(posteriors[name], apart=name in apart) for name in posteriors}

    def can_check(self, uniform: bool) -> bool:
        """Under a uniform prior only the site's own classes can be checked, against each other."""
        has_rivals = self.seen.sum() > 1 or not (uniform and self.labels.exclusive)
        return bool(self.checkable and has_rivals)

    def held_out(self, uniform: bool) -> tuple[Evidence, Array]:
        """The cross-validated evidence, and the classes that it is of."""
        classes = self.seen | (not (uniform and self.labels.exclusive))
        return Evidence(self.cross_validation.logits[..., classes], self.present), classes

    def judges_every_class(self, modality: str, uniform: bool) -> bool:
        """Whether the linear expert may set the site's own classes against the others.

        A discriminant favours those whose means the site has moved. That is checked only if the
        site's labels are a fair sample.
        """
        if modality in self.additive:
            return True
        if modality not in self._wide or (uniform and self.seen.any()):
            return False
        lacking = (self._priors[modality].counts > 0) & (self._wide[modality].counts == 0)
        return not (lacking & ~self.seen).any()

    def posteriors_from(self, chosen: Array) -> dict[str, Posterior]:
        """The posterior from the chosen samples, for each modality of which anything is known."""
        posteriors = {}
        for name, prior in self._priors.items():
            rows = chosen & self.inputs.present(name)
            sums = Sums.of(self.inputs.embeddings(name)[rows], self.targets[rows], self.labels)
            if sums.counts.any() or prior.support.any():
                posteriors[name] = Posterior.of(prior, sums, not self.labels.exclusive)
        return posteriors

    def class_prior(self, uniform: bool, pull: Pull = NO_PULL, blind: bool = False) -> Array:
        """The prior as logits. A site without labels, or `blind` to them, has the federation's."""
        targets = self.targets[:0] if blind else self.targets
        counts, others = targets.sum(axis=0), self._others_counts
        logits = self._prior_from(counts, len(targets), pull)
        if not self.labels.exclusive:
            return np.where(uniform & (counts + others[: len(counts)] > 0), 0, logits)
        if uniform:
            logits[:] = 0
        return np.where(counts + others > 0, logits, config.RULED_OUT) if others.any() else logits

    def unknown_shares(self) -> Array | None:
        """The probability of each class of which only the name is known, if there are any."""
        others = self._others_counts
        counts = self.targets.sum(axis=0) + others[: self.targets.shape[1]]
        if counts.all() or not (self.labels.exclusive and others.any()):
            return None
        return ((counts == 0) / (counts.sum() + 2 * len(counts))).astype("f4")

    def prior_without_each(self, pull: Pull) -> Array:
        """The prior for each judged sample, in which its own label has no part."""
        counts = self.targets.sum(axis=0) - self.targets[self.judged]
        return self._prior_from(counts, len(self.targets) - 1, pull)

    @cached_property
    def _others_counts(self) -> Array:
        return np.max([prior.counts for prior in self._priors.values()], axis=0)

    def _prior_from(self, counts: Array, samples: int, pull: Pull) -> Array:
        others = self._others_counts
        if self.labels.exclusive:
            shares = (others + config.WITHHELD) / (others + config.WITHHELD).sum()
            borrowed = np.where(counts > 0, *pull) * shares if samples else others
            return np.log(counts + borrowed + config.PSEUDO_COUNT)
        having, lacking = np.split(others, 2)
        usual = (having + SMOOTHING) / (having + lacking + 2 * SMOOTHING)
        worth = pull.seen + config.PRIOR_SAMPLES
        return self.labels.logits((counts + worth * usual) / (samples + worth))

    @cached_property
    def cross_validation(self) -> CrossValidation:
        size = len(self.judged), len(self.modalities)
        logits = np.zeros((*size, len(EXPERTS), self.targets.shape[1]), "f4")
        logits_apart = np.zeros_like(logits[:, :, GAUSSIAN])
        distances = np.zeros((*size, self.inputs.schema.sides), "f4")

        fold_of = folds(self.targets)
        for fold in np.unique(fold_of[self.judged]):
            posteriors = self.posteriors_from(fold_of != fold)
            inside = fold_of[self.judged] == fold
            rows = self.judged[inside]
            for index, name in enumerate(self.modalities):
                local = self.local_expert(name, fold_of != fold, config.HELD_OUT_TREES)
                linear = self.linear_expert(name, fold_of != fold)
                logits[inside, index, LOCAL:] = expert_logits([local, linear], self.inputs, rows)
                if posterior := posteriors.get(name):
                    embeddings = self.inputs.embeddings(name)[rows]
                    logits[inside, index, GAUSSIAN] = posterior.gaussian().apply(embeddings)
                    gaussian_apart = replace(posterior, apart=True).gaussian()
                    logits_apart[inside, index] = gaussian_apart.apply(embeddings)
                    distances[inside, index] = gaussian_apart.distances(embeddings)

        apart = set()
        for index, name in enumerate(self.modalities):
            logits[:, index, LINEAR] -= self.optimism(name, self.judged)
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

    def linear_expert(
        self, modality: str, chosen: Array, guessed: WideSums | None = None
    ) -> list[Chain]:
        """The additive model, or else the discriminant from the others' and the chosen samples.

        `guessed` are the sums of unlabelled samples, by their likeliest class.
        """
        if modality in self.additive:
            return [self.additive[modality].model.chain]
        if self._has_wide(modality):
            return self._weighted_discriminant(modality, "wide", chosen, guessed)
        return []

    def optimism(self, modality: str, rows: Array) -> Array:
        """What these samples have added to the linear expert's logits for themselves."""
        fit = self.additive.get(modality)
        if not (fit and fit.optimism and len(rows)):
            return np.zeros(self.targets[rows].shape, "f4")
        return fit.optimism(self.inputs, rows)

    def local_expert(self, modality: str, chosen: Array, trees: int = TREES) -> list[Chain]:
        """A model that owes nothing to other sites, for the kinds that differ most by site."""
        kind = self.inputs.schema.modalities[modality].kind
        if kind == "signal":
            return self._own_discriminant(modality, chosen)
        rows = chosen & self.inputs.present(modality)
        targets = self.targets[rows]
        if kind != "table" or not rows.any():
            return []
        columns, patients = self.inputs.columns(modality), self.inputs.patients(modality)
        leaf = self.inputs.fewest(modality)  # a smaller one would show its patients
        forest = Trees.extra(columns[rows], targets, patients[rows], trees, leaf)
        if not forest:
            return []
        layers = [forest, *self._as_evidence(targets.mean(axis=0), LEAST_VOTE)]
        chains = [Chain(modality=modality, source="columns", layers=layers)]
        if self.labels.exclusive and not (modality in self.additive or self._has_wide(modality)):
            # Rows that are held out at random flatter trees, so the two are not weighed apart.
            linear = self._weighted_discriminant(modality, "embeddings", chosen)
            chains += [chain.but(weight=config.BESIDE_TREES) for chain in linear]
        return chains

    def _has_wide(self, modality: str) -> bool:
        return wide.width_of(self.inputs.schema, modality) > 0

    def _weighted_discriminant(
        self,
        modality: str,
        source: Literal["embeddings", "wide"],
        chosen: Array,
        guessed: WideSums | None = None,
    ) -> list[Chain]:
        rows, others = chosen & self.inputs.present(modality), self._wide.get(modality)
        features = getattr(self.inputs, source)(modality)[rows]
        own = WideSums.of(features, self.targets[rows], config.WIDE_ROWS)
        own = own.joined(guessed) if guessed else own
        if np.count_nonzero(own.counts + (others.counts if others else 0)) < 2:
            return []
        even = np.full(self.targets.shape[1], 1 / self.targets.shape[1])
        layers: list[Layer] = [wide.discriminant(own, others), Softmax()]
        layers += self._as_evidence(even, config.LEAST_CHANCE)
        return [Chain(modality=modality, source=source, layers=layers)]

    def _as_evidence(self, shares: Array, floor: float) -> list[Layer]:
        """From probabilities under these class shares to logits that hold no prior."""
        logits = Logits(floor=floor, multi_label=not self.labels.exclusive)
        return [logits, Affine(bias=-logits.apply(shares).astype("f4"))]

    def _own_discriminant(self, modality: str, chosen: Array) -> list[Chain]:
        rows = chosen & self.inputs.present(modality)
        if not (rows.any() and self.checkable and self.labels.exclusive):
            return []
        embeddings = self.inputs.embeddings(modality)[rows]
        head = Discriminant.fit(embeddings, self.targets[rows], self.labels)
        return [Chain(modality=modality, source="embeddings", layers=[head])]
