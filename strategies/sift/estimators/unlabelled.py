"""Moving a site's class means by its unlabelled samples, through expectation-maximisation."""

from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from strategies.sift import config
from strategies.sift.config import EMSchedule
from strategies.sift.estimators.posterior import Posterior
from strategies.sift.estimators.sums import Sums


class Points(NamedTuple):
    """Samples without their labels: for each modality the embeddings, and which samples have it."""

    embeddings: dict[str, Array]
    present: dict[str, Array]

    @classmethod
    def of(cls, inputs: Inputs, rows: Array) -> Self:
        names = inputs.samples.columns
        embeddings = {name: inputs.embeddings(name)[rows] for name in names}
        return cls(embeddings, {name: inputs.present(name)[rows] for name in names})

    def followed_by(self, other: "Points") -> "Points":
        names = self.embeddings
        return Points(
            {
                name: np.concatenate([self.embeddings[name], other.embeddings[name]])
                for name in names
            },
            {name: np.concatenate([self.present[name], other.present[name]]) for name in names},
        )


def scores(gaussians: dict[str, Gaussian], points: Points) -> Array:
    """(samples, classes): the mean over the modalities that each sample has."""
    total = sum(
        points.present[name][:, None] * gaussian.apply(points.embeddings[name])
        for name, gaussian in gaussians.items()
    )
    return total / np.maximum(sum(points.present[name] for name in gaussians), 1)[:, None]


def guessed(gaussians: dict[str, Gaussian], points: Points, log_prior: Array) -> Array:
    """(samples, classes): the chance of each class."""
    return _balanced(config.SHARPNESS * scores(gaussians, points), log_prior)


def adapted(
    posteriors: dict[str, Posterior], schedule: EMSchedule, points: Points, log_prior: Array
) -> dict[str, Gaussian]:
    """Each modality's Gaussian, once it has learned from these samples.

    A guess is of one class, so with several labels nothing is learned.
    """
    gaussians = {name: posterior.gaussian() for name, posterior in posteriors.items()}
    usable = [not posteriors[name].multi_label and points.present[name].any() for name in gaussians]
    if not any(usable):
        return gaussians

    for step in range(schedule.steps):
        guesses = guessed(gaussians, points, log_prior)
        guesses /= 1 + guesses.sum(axis=0) / schedule.most_samples
        refits = schedule.refits_covariance and step == schedule.steps - 1
        for name, posterior in posteriors.items():
            present = points.present[name]
            embeddings = points.embeddings[name][present].astype("f8")
            refit_axes = refits and bool(present.any())
            sums = _with_guesses(posterior.local, embeddings, guesses[present], refit_axes)
            moved = posterior.with_sums(sums, refit_axes)
            # Guesses give no mean to a class that had none.
            counted = sums._replace(counts=sums.counts * gaussians[name].known)
            gaussians[name] = moved.with_sums(counted, refit_axes=False).gaussian()
    return gaussians


def _with_guesses(labelled: Sums, embeddings: Array, guesses: Array, with_scatter: bool) -> Sums:
    """The sums of the labelled samples, and of others in proportion to their guessed classes."""
    counts = labelled.counts + guesses.sum(axis=0)
    means = labelled.counts[:, None] * labelled.means + guesses.T @ embeddings
    means /= np.maximum(counts, 1e-12)[:, None]
    if not with_scatter:
        return labelled._replace(counts=counts, means=means)
    squares = (labelled.means.T * labelled.counts) @ labelled.means + embeddings.T @ embeddings
    scatter = labelled.scatter + squares - (means.T * counts) @ means
    return Sums(counts, means, scatter, max(counts.sum() - np.count_nonzero(counts > 0.5), 0))


def _balanced(logits: Array, log_prior: Array) -> Array:
    """Guesses, drawn towards the expected class shares so that no class swallows another."""
    shares = ONE_LABEL.probabilities(log_prior.astype("f8"))
    guesses = ONE_LABEL.probabilities(logits.astype("f8") + log_prior)
    for _ in range(config.BALANCING_STEPS):
        guesses *= shares / (guesses.mean(axis=0) + 1e-9)
        guesses /= guesses.sum(axis=1, keepdims=True)
    return guesses
