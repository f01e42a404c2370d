"""Moving a site's class means by its unlabelled samples, through expectation-maximisation."""

import math
from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import ONE_LABEL, Labelling
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Gaussian
from strategies.sift.posterior import Axes, Prior, axes, gaussian
from strategies.sift.sums import Sums

SHARPNESS = 15.0
"""What a Gaussian's score per dimension is multiplied by, until a rehearsal finds better."""
BALANCING_STEPS = 5


class Way(NamedTuple):
    steps: int
    most: float
    """The most samples that the guesses of one class may count as."""
    reshapes: bool
    """The guesses also shape the covariance."""


WAYS = (Way(0, 0, False), Way(3, 2, False), Way(5, math.inf, True))
"""From leaving the samples unused to trusting them fully."""


class Belief(NamedTuple):
    """All that a site's Gaussian for one modality is made from."""

    prior: Prior
    own: Sums
    axes: Axes
    apart: bool = False

    def gaussian(self) -> Gaussian:
        return gaussian(self.prior, self.axes, self.own.counts, self.own.means, self.apart)


class Points(NamedTuple):
    """Samples without their labels: for each modality the embeddings, and which samples have it."""

    embeddings: dict[str, Array]
    present: dict[str, Array]

    @classmethod
    def of(cls, *sources: tuple[Inputs, Array]) -> Self:
        """From some rows of each of these inputs, in order."""
        names = sources[0][0].samples.columns
        return cls(
            {
                m: np.concatenate([each.embeddings(m)[rows] for each, rows in sources])
                for m in names
            },
            {m: np.concatenate([each.present(m)[rows] for each, rows in sources]) for m in names},
        )


def scores(gaussians: dict[str, Gaussian], points: Points, labels: Labelling) -> Array:
    """(samples, classes): the mean over the modalities that each sample has."""
    total = sum(
        points.present[name][:, None] * each.logits(points.embeddings[name], labels)
        for name, each in gaussians.items()
    )
    return total / np.maximum(sum(points.present[name] for name in gaussians), 1)[:, None]


def adapted(
    beliefs: dict[str, Belief], way: Way, points: Points, log_prior: Array, labels: Labelling
) -> dict[str, Gaussian]:
    """Each modality's Gaussian, once it has learned from these samples. A guess is of one class."""
    found = {name: belief.gaussian() for name, belief in beliefs.items()}
    usable = labels.exclusive and any(points.present[name].any() for name in found)
    for step in range(way.steps * usable):
        guesses = _balanced(SHARPNESS * scores(found, points, ONE_LABEL), log_prior)
        guesses /= 1 + guesses.sum(axis=0) / way.most
        for name, (prior, own, basis, apart) in beliefs.items():
            has = points.present[name]
            embeddings, weights = points.embeddings[name][has].astype("f8"), guesses[has]
            counts = own.counts + weights.sum(axis=0)
            means = own.counts[:, None] * own.means + weights.T @ embeddings
            means /= np.maximum(counts, 1e-12)[:, None]
            if way.reshapes and step == way.steps - 1 and has.any():
                squares = (own.means.T * own.counts) @ own.means + embeddings.T @ embeddings
                scatter = own.scatter + squares - (means.T * counts) @ means
                freedom = max(counts.sum() - np.count_nonzero(counts > 0.5), 0)
                basis = axes(prior, Sums(counts, means, scatter, freedom), ONE_LABEL)
            found[name] = gaussian(prior, basis, counts * found[name].known, means, apart)
    return found


def _balanced(logits: Array, log_prior: Array) -> Array:
    """Guesses, drawn towards the expected class shares so that no class swallows another.

    These are a few of Sinkhorn's steps. More would force the shares on a site that has others.
    """
    shares = ONE_LABEL.probabilities(log_prior.astype("f8"))
    guesses = ONE_LABEL.probabilities(logits.astype("f8") + log_prior)
    for _ in range(BALANCING_STEPS):
        guesses *= shares / (guesses.mean(axis=0) + 1e-9)
        guesses /= guesses.sum(axis=1, keepdims=True)
    return guesses
