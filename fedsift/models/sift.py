"""The pieces of a saved sift model. `strategies/sift` has the maths that fits them."""

from typing import Literal

import numpy as np
from scipy.special import logsumexp

from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import Labelling
from fedsift.models.discriminant import Discriminant
from fedsift.models.fusion import ENCODER, HEAD_START, OWN, BaseFusion, Evidence
from fedsift.models.inputs import Inputs
from fedsift.models.trees import BESIDE_TREES, Trees

TAIL = 0.3
"""Student's degrees of freedom, per dimension."""
VOLUME = 0.25
"""The share of the log-determinant that counts, since most dimensions hold only noise."""


class Gaussian(Record):
    """Each class has a mean and a diagonal covariance, in a basis that they all share.

    Its score is the log-density per dimension of a Student's t, which does not grow overconfident
    far from every class, so that no one modality can shout down the others:

        d = mean((x basis - means)^2 / variances)
        score = -(1 + TAIL) log(1 + d / TAIL) - VOLUME mean(log variances)
    """

    basis: Finite
    """(width, width)"""
    means: Finite
    variances: Finite
    """(classes, width). With several labels, each is two classes: with it, and then without."""
    known: Finite
    """The classes that have a mean."""

    def distances(self, embeddings: Array) -> Array:
        """(samples, classes): d."""
        return self.distances_in_basis(embeddings @ self.basis)

    def distances_in_basis(self, points: Array) -> Array:
        weights = 1 / self.variances
        centre = self.means[self.known].mean(axis=0)  # or float32 would lose the differences
        points, means = points - centre, self.means - centre
        distances = points**2 @ weights.T - 2 * points @ (means * weights).T
        return (distances + (means**2 * weights).sum(axis=1)).clip(0) / means.shape[1]

    def logits(self, embeddings: Array, labels: Labelling) -> Array:
        """A class without a mean ties with the best, which leaves it to other modalities."""
        volumes = np.log(self.variances).mean(axis=1) * labels.exclusive
        scores = -(1 + TAIL) * np.log1p(self.distances(embeddings) / TAIL) - VOLUME * volumes
        return labels.contrast(scores, self.known)


class Posterior(Record):
    """What a site believes of one modality: the federation's knowledge, fitted to its own."""

    gaussian: Gaussian | None = None
    trees: Trees | None = None
    discriminant: Discriminant | None = None
    """From the site's own samples only: both for a table, the discriminant for a signal."""

    def logits(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        """(samples, 2, classes), with zeros for an expert that is not there."""
        labels = inputs.schema.labelling
        found = np.zeros((len(rows), 2, len(inputs.schema.classes)), "f4")
        if self.gaussian:
            found[:, 0] = self.gaussian.logits(inputs.embeddings(modality)[rows], labels)
        if self.trees:
            found[:, 1] = self.trees.logits(inputs.columns(modality)[rows], labels)
        if self.discriminant:
            scores = self.discriminant.scores(inputs.embeddings(modality)[rows], labels)
            found[:, 1] += scores * (BESIDE_TREES if self.trees else 1)
        return found


class Blend(BaseFusion):
    """A weight for each modality's encoder, Gaussian and own model, plus the site's class prior.

    The own models only move probability among the classes that the site has seen.
    """

    kind: Literal["blend"] = "blend"
    weights: Finite
    """(modalities, 3)"""
    prior: Finite
    seen: Finite
    temperature: float = 1.0
    """The logits are divided by this, which changes no decision."""
    never_none: bool = False
    """With several labels: training samples seldom had none, so the likeliest is always given."""

    def inputs(self, evidence: Evidence) -> Array:
        terms = evidence.logits * (evidence.shares()[..., None] * self.weights)[..., None]
        blocks = [terms[:, :, ENCODER] + terms[:, :, HEAD_START], terms[:, :, OWN]]
        return np.stack(blocks, axis=2).astype("f4")

    def logits(self, inputs: Array) -> Array:
        total = inputs.sum(axis=1)
        shared = total[:, 0] + self.prior
        moved = shared + total[:, 1]
        if self.labels.exclusive and 0 < self.seen.sum() < len(self.seen) and total[:, 1].any():
            before, after = (logsumexp(each[:, self.seen], axis=1) for each in (shared, moved))
            moved += (before - after)[:, None]
        return np.where(self.seen, moved, shared)

    def combine(self, inputs: Array) -> Array:
        return self.labels.probabilities(self.logits(inputs) / self.temperature)

    def decide(self, probabilities: Array) -> Array:
        decisions = self.labels.decide(probabilities)
        if self.never_none:
            decisions[np.arange(len(decisions)), probabilities.argmax(axis=1)] = True
        return decisions
