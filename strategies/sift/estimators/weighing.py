"""A site's weight for each modality's Gaussian and own model."""

import numpy as np
from scipy.optimize import minimize

from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.models.fusion import Evidence
from strategies.sift import config
from strategies.sift.estimators.site_model import SiteModel


def weights(model: SiteModel, sharpness: float, uniform: bool) -> tuple[Array, float]:
    """(modalities, experts) weights, and a temperature. Cross-validation moves them, if it can."""
    local = config.LOCAL_WEIGHT * model.per_class / (model.per_class + config.LOCAL_WEIGHT_HALF)
    usual = np.tile([sharpness, local], (len(model.modalities), 1))
    if not model.checkable:
        return usual * (config.CAUTION if model.per_class else 1), 1.0

    # Under a uniform prior the site's labels are no fair sample, so only its classes count.
    classes = model.seen | (not (uniform and model.labels.exclusive))
    logits = model.cross_validation.logits
    shares = Evidence(logits, model.present).shares()
    terms = (logits * (shares[..., None] * usual)[..., None])[..., classes]
    targets = model.targets[model.judged][:, classes]
    prior = model.class_prior(uniform=False)[classes]

    factors = _factors(terms, targets, prior, model.labels)
    fused = np.einsum("nmec,me->nc", terms, factors) + prior
    losses = [
        model.labels.loss(fused / temperature, targets) for temperature in config.TEMPERATURES
    ]
    return usual * factors, float(config.TEMPERATURES[np.argmin(losses)])


def _factors(terms: Array, targets: Array, prior: Array, labels: Labelling) -> Array:
    """Minimise loss(sum of factor * term + prior) + WEIGHT_PENALTY / 2 * |log factors|^2."""
    flat = np.moveaxis(terms, 0, 2).reshape(-1, targets.size)

    def objective(logs: Array) -> tuple[float, Array]:
        logits = (np.exp(logs) @ flat).reshape(targets.shape) + prior
        gradient = np.exp(logs) * (flat @ (labels.probabilities(logits) - targets).ravel())
        penalty = config.WEIGHT_PENALTY / 2 * float(logs @ logs)
        return labels.loss(logits, targets) + penalty, gradient + config.WEIGHT_PENALTY * logs

    bounds = [(-config.WEIGHT_RANGE, config.WEIGHT_RANGE)] * len(flat)
    result = minimize(objective, np.zeros(len(flat)), jac=True, bounds=bounds)
    return np.exp(result.x).reshape(terms.shape[1:3])
