"""Moving a site's class means by its unlabelled samples, through expectation-maximisation."""

import math
from typing import NamedTuple

import numpy as np

from fedsift.labelling import ONE_LABEL
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Gaussian
from fedsift.records import Array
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


def scores(gaussians: dict[str, Gaussian], inputs: Inputs, rows: Array) -> Array:
    """(samples, classes): the mean over the modalities that each sample has."""
    total, count = np.zeros((len(rows), len(inputs.schema.classes)), "f4"), np.zeros((len(rows), 1))
    for name, each in gaussians.items():
        present = inputs.present(name)[rows, None]
        total += present * each.logits(inputs.embeddings(name)[rows], inputs.schema.labelling)
        count += present
    return total / np.maximum(count, 1)


def adapted(
    beliefs: dict[str, Belief], way: Way, inputs: Inputs, rows: Array, log_prior: Array
) -> dict[str, Gaussian]:
    """Each modality's Gaussian, once these rows have been used without their labels."""
    found = {m: gaussian(b.prior, b.axes, b.own.counts, b.own.means) for m, b in beliefs.items()}
    if not len(rows) or not inputs.schema.labelling.exclusive:
        return found
    for step in range(way.steps):
        guesses = _balanced(SHARPNESS * scores(found, inputs, rows), log_prior)
        guesses /= 1 + guesses.sum(axis=0) / way.most
        for name, (prior, own, basis) in beliefs.items():
            has = inputs.present(name)[rows]
            points, weights = inputs.embeddings(name)[rows[has]].astype("f8"), guesses[has]
            counts = own.counts + weights.sum(axis=0)
            means = own.counts[:, None] * own.means + weights.T @ points
            means /= np.maximum(counts, 1e-12)[:, None]
            if way.reshapes and step == way.steps - 1 and len(points):
                squares = own.scatter + (own.means.T * own.counts) @ own.means + points.T @ points
                freedom = max(counts.sum() - np.count_nonzero(counts > 0.5), 0)
                both = Sums(counts, means, squares - (means.T * counts) @ means, freedom)
                basis = axes(prior, both, ONE_LABEL)
            found[name] = gaussian(prior, basis, counts * (found[name].known), means)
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
