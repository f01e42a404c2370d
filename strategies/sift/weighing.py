"""A site's weight for each modality's Gaussian and own model."""

import numpy as np
from scipy.optimize import minimize

from fedsift.common.records import Array
from fedsift.maths.labelling import Labelling
from fedsift.models.fusion import Evidence
from strategies.sift.knowledge import Knowledge

OWN_WEIGHT, OWN_HALF = 0.5, 10.0
"""An own model's weight rises to the first, and is half that at the second's samples a class."""
L2_PENALTY = 10.0
"""On the logarithm of each weight over its usual value."""
CAUTION = 0.6
"""On every weight at a site with a few neighbouring samples a class, and so nothing to check by."""
TEMPERATURES = 1.15 ** np.arange(8)
"""None sharpens: held-out neighbours of the training samples are easier than new samples are."""


def weights(known: Knowledge, sharpness: float, uniform: bool) -> tuple[Array, float]:
    """(modalities, 2) weights, and a temperature. Cross-validation moves them, if it can."""
    own = OWN_WEIGHT * known.per_class / (known.per_class + OWN_HALF)
    usual = np.tile([sharpness, own], (len(known.modalities), 1))
    if not known.checkable:
        return usual * (CAUTION if known.per_class else 1), 1.0
    # Under a uniform prior the site's labels are no fair sample, so only its classes count.
    classes = known.seen | (not (uniform and known.labels.exclusive))
    logits = known.cross_validation.logits
    shares = Evidence(logits, known.present).shares()
    terms = (logits * (shares[..., None] * usual)[..., None])[..., classes]
    targets, prior = known.targets[known.judged], known.class_prior(uniform=False)
    targets, prior = targets[:, classes], prior[classes]
    factors = _factors(terms, targets, prior, known.labels)
    fused = np.einsum("nmec,me->nc", terms, factors) + prior
    losses = [known.labels.loss(fused / each, targets) for each in TEMPERATURES]
    return usual * factors, float(TEMPERATURES[np.argmin(losses)])


def _factors(terms: Array, targets: Array, prior: Array, labels: Labelling) -> Array:
    """Minimises loss(sum of factor * term + prior) + L2_PENALTY / 2 * |log factors|^2."""
    flat = np.moveaxis(terms, 0, 2).reshape(-1, targets.size)

    def objective(logs: Array) -> tuple[float, Array]:
        logits = (np.exp(logs) @ flat).reshape(targets.shape) + prior
        slope = np.exp(logs) * (flat @ (labels.probabilities(logits) - targets).ravel())
        penalty = L2_PENALTY / 2 * float(logs @ logs)
        return labels.loss(logits, targets) + penalty, slope + L2_PENALTY * logs

    found = minimize(objective, np.zeros(len(flat)), jac=True, bounds=[(-3, 3)] * len(flat))
    return np.exp(found.x).reshape(-1, 2)
