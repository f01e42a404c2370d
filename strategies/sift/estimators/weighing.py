"""A site's weight for each modality's experts: the federation's mix, moved by its own samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.models.fusion import Evidence
from strategies.sift import config
from strategies.sift.estimators.site_model import Pull, SiteModel


class Mix(NamedTuple):
    """The weights of a modality's three experts."""

    sharpness: float
    local: float
    linear: float


def weights_of(mix: Mix, model: SiteModel) -> Array:
    """(modalities, experts). A table's additive model takes the place of its Gaussian."""
    weights = np.tile(np.array(mix, "f8"), (len(model.modalities), 1))
    for index, name in enumerate(model.modalities):
        if fit := model.additive.get(name):
            linear = mix.linear * fit.model.trust
            weights[index] = mix.sharpness * max(1 - linear, 0), mix.local, linear
    return weights


def losses(
    mixes: Sequence[Mix],
    model: SiteModel,
    evidence: Evidence,
    prior: Array,
    targets: Array,
    pull: Pull | None = None,
) -> Array:
    """The loss under each mix. `prior` has a row for each sample, or one for all.

    With a `pull`, it is less what the site would gain by shifting the prior, to second order.
    """
    labels, terms = model.labels, _terms(evidence)
    weights = np.array([weights_of(mix, model).ravel() for mix in mixes], "f4")
    distinct, positions = np.unique(weights * terms.any(axis=1), axis=0, return_inverse=True)
    stiffness = None if pull is None else _stiffness(prior, pull, labels)
    free = 1 - labels.exclusive / max(
        targets.shape[1], 2
    )  # to shift all of a softmax's classes does nothing
    results = np.zeros(len(distinct))
    for index, row in enumerate(distinct):
        logits = (row @ terms).reshape(targets.shape) + prior
        results[index] = labels.loss(logits, targets)
        if stiffness is not None:
            chances = labels.probabilities(logits)
            curvatures = (chances * (1 - chances)).sum(axis=0) / free + stiffness
            gain = ((chances - targets).sum(axis=0) ** 2 / curvatures).sum() / 2
            results[index] -= min(gain, results[index] / 2)
    return results.clip(0)[positions.ravel()]


def refined(model: SiteModel, mix: Mix, uniform: bool, pull: Pull) -> tuple[Array, Array]:
    """(modalities, experts) weights, and a shift of the prior, by cross-validation."""
    evidence, classes = model.held_out(uniform)
    usual = weights_of(mix, model)
    terms = _terms(evidence) * usual.reshape(-1, 1)
    targets = model.targets[model.judged][:, classes]
    prior = model.prior_without_each(pull)[:, classes]

    penalties = np.full(usual.shape, config.WEIGHT_PENALTY)
    penalties[[name in model.additive for name in model.modalities]] = config.ADDITIVE_PENALTY
    penalties = np.r_[penalties.ravel(), _stiffness(prior, pull, model.labels)]
    factors, fitted_shift = _fitted(terms, targets, prior, penalties, model.labels)
    shift = np.zeros(len(classes))
    if not uniform:
        shift[classes] = fitted_shift
    return usual * factors.reshape(usual.shape), shift


def _stiffness(prior: Array, pull: Pull, labels: Labelling) -> Array:
    """The penalty on each class's shift: the curvature of the samples that the prior is worth."""
    chances = labels.probabilities(prior).mean(axis=0)
    return 1 + (pull.seen + config.SHIFT_SAMPLES) * chances * (1 - chances)


def _terms(evidence: Evidence) -> Array:
    """(modalities * experts, samples * classes): what each weight multiplies."""
    terms = evidence.logits * evidence.shares()[..., None, None]
    return np.moveaxis(terms, 0, 2).reshape(terms.shape[1] * terms.shape[2], -1)


def _fitted(
    terms: Array, targets: Array, prior: Array, penalties: Array, labels: Labelling
) -> tuple[Array, Array]:
    """The factors and the shift that minimise

    loss(factors . terms + prior + shift) + penalties . (log factors, shift)^2 / 2
    """
    from scipy.optimize import minimize

    def objective(values: Array) -> tuple[float, Array]:
        factors, shift = np.exp(values[: len(terms)]), values[len(terms) :]
        logits = (factors @ terms).reshape(targets.shape) + prior + shift
        residuals = labels.probabilities(logits) - targets
        gradient = np.r_[factors * (terms @ residuals.ravel()), residuals.sum(axis=0)]
        penalty = float(penalties @ values**2) / 2
        return labels.loss(logits, targets) + penalty, gradient + penalties * values

    bounds = [(-config.WEIGHT_RANGE, config.WEIGHT_RANGE)] * len(penalties)
    result = minimize(objective, np.zeros(len(penalties)), jac=True, bounds=bounds)
    return np.exp(result.x[: len(terms)]), result.x[len(terms) :]
