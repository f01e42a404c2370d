"""Fitting a classifier's detector: roughly how far from its class a sample may lie.

The distance is Mahalanobis's (Lee et al., arXiv:1807.03888). Rough limits need no held-out
samples, since the mean distance follows from the covariance W that it was fitted to. With `basis`
A, and n samples behind W:

    seen = trace(A' W A),  for a new sample  seen / (1 - seen / n)

That errs on the wide side. Where a site has enough samples, `calibration` then sets the limits.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.splits import FOLDS, folds
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.models.spaces import projection
from fedsift.models.unfamiliar.calibration import Uncalibrated
from fedsift.models.unfamiliar.detector import Detector, channel_sizes
from fedsift.schema import frame, tables
from fedsift.values import Moments

REACH = 8.0
"""Deviations that any channel may lie from the frame's mean; or at least twice as far as the
site's do."""
LOCAL_LIMIT = 3.0
OTHERS_LIMIT = 3.6
"""Times a class's usual squared distance, if the site has many samples of it, and if none."""
HALF_TRUST = 8.0
"""With this many samples, a class's distances at the site count as much as the covariance does."""
WITHIN_SITE = 0.3
"""The share of the covariance between sites that a site shows within its own classes."""
HELD_OUT = 2 * FOLDS
"""The fewest samples of a class whose held-out distances may set its limit."""

# For a model without sums:
WIDTH = 256
"""The dimensions that are kept."""
SHRINKAGE = 0.2
"""The share of the mean variance that is added to each one's."""
PRIOR_SAMPLES = 3.0
"""What the federation's variances are worth beside the site's samples."""


class Spread(NamedTuple):
    """Covariances of embeddings: about a site's own class means, and of those between sites."""

    within: Array
    between: Array
    samples: float


class Labelled(NamedTuple):
    """Some of a site's samples that have a modality, and which of the classes each is in."""

    inputs: Inputs
    modality: str
    rows: Array
    sides: Array

    @property
    def embeddings(self) -> Array:
        return self.inputs.embeddings(self.modality)[self.rows]


def around(gaussian: Gaussian, spread: Spread, samples: Labelled, held_out: Array) -> Uncalibrated:
    """The detector around a model's own Gaussian.

    `held_out` are the distances of the samples, each from a Gaussian fitted without it.
    """
    limits, checked = _limits(gaussian, spread, samples, held_out)
    detector = Detector(
        reach=reach(samples.inputs, samples.modality), gaussian=gaussian, limits=limits
    )
    scores = np.full(len(samples.inputs.samples), np.nan)
    if checked.any():
        is_judged = samples.sides[:, checked].any(axis=1)
        ratios = held_out[is_judged][:, checked] / limits[checked]
        scores[samples.rows[is_judged]] = ratios.min(axis=1)
    return Uncalibrated(detector, scores, checked)


def from_samples(inputs: Inputs, modality: str, sides: Array, uniform: bool) -> Uncalibrated:
    """The detector from a site's own samples, and the federation's variances if the run has those.

    Under a `uniform` prior the site expects classes that it lacks, and leaves room for them.
    """
    rows = chunks.some(np.flatnonzero(inputs.present(modality)), 2 * WIDTH)
    common = inputs.scales.get(modality)
    seen = sides[rows].any(axis=0)
    if not common and len(rows) < PRIOR_SAMPLES + seen.sum():
        return Uncalibrated(Detector(reach=reach(inputs, modality)), np.full(len(sides), np.nan))

    sides = sides[rows][:, seen]
    samples = Labelled(inputs, modality, rows, np.c_[sides, np.zeros(len(rows), bool)])
    gaussian, spread = _fitted(samples.embeddings, sides, common)
    rough = around(gaussian, spread, samples, _cross_validated(samples.embeddings, sides, common))
    assert rough.detector.limits is not None
    limits = rough.detector.limits.copy()

    # The Gaussian's last class stands for whatever else the federation has.
    variances = gaussian.variances.copy()
    if common:
        variances[-1] = frame.floored(common.variance) @ gaussian.basis**2
        widest = np.maximum(common.variance, spread.within.diagonal()) @ gaussian.basis**2
        most = OTHERS_LIMIT * max(widest.mean(), variances[-1].mean())
        limits = np.where(rough.checked, limits, limits.clip(max=most)).astype("f4")
        limits[-1] = OTHERS_LIMIT
    else:  # other classes are taken to lie as far off as the site's own do from each other
        apart = gaussian.means[:-1].var(axis=0).sum() if seen.any() else 0
        limits[-1] = limits[-1] * (1 if apart else 10) + 3 * OTHERS_LIMIT * apart / WIDTH
    expects_others = (uniform and not seen.all()) or len(rows) < HALF_TRUST
    gaussian = gaussian.but(variances=variances, known=np.r_[gaussian.known[:-1], expects_others])
    return rough._replace(detector=rough.detector.but(gaussian=gaussian, limits=limits))


def _cross_validated(points: Array, sides: Array, common: Moments | None) -> Array:
    """Each sample's distances when it is held out."""
    held_out = np.full((len(points), sides.shape[1] + 1), np.nan)
    if sides.sum(axis=0).max(initial=0) >= HELD_OUT:
        fold_of = folds(sides)
        for fold in range(FOLDS):
            inside = fold_of == fold
            gaussian, _ = _fitted(points[~inside], sides[~inside], common)
            held_out[inside] = gaussian.distances(points[inside])
    return held_out


def _fitted(points: Array, sides: Array, common: Moments | None) -> tuple[Gaussian, Spread]:
    """A Gaussian with a class for each side, and a last one at the overall mean."""
    scale = common or frame.moments(points)
    deviations = np.sqrt(frame.floored(scale.variance), dtype="f8")
    members = sparse.csr_array(sides).astype("f8")
    means = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
    sides_each = members.sum(axis=1)[:, None]
    gaps = points - np.where(sides_each, members @ means / np.maximum(sides_each, 1), scale.mean)
    fitted_means = len(means) if sides_each.max(initial=0) == 1 else 0
    degrees_of_freedom = max(len(points) - fitted_means, 0) + PRIOR_SAMPLES
    within = (gaps.T @ gaps + PRIOR_SAMPLES * np.diag(deviations**2)) / degrees_of_freedom

    scaled = (within / deviations / deviations[:, None]).astype("f4")
    if len(scaled) > WIDTH:
        narrowing = projection(len(scaled), WIDTH)
        variances, directions = eigh(narrowing.T @ scaled @ narrowing, driver="evd")
        directions = narrowing @ directions
    else:
        variances, directions = eigh(scaled, driver="evd")
    basis = directions / deviations[:, None]
    basis /= np.sqrt(variances + SHRINKAGE * variances.mean())

    centres = (np.r_[means, scale.mean[None]] @ basis).astype("f4")
    gaussian = Gaussian(
        basis=basis.astype("f4"),
        means=centres,
        variances=np.ones_like(centres),
        known=np.ones(len(centres), bool),
    )
    return gaussian, Spread(within, np.zeros_like(within), degrees_of_freedom)


def _limits(
    gaussian: Gaussian, spread: Spread, samples: Labelled, held_out: Array
) -> tuple[Array, Array]:
    """Roughly the largest distance from each class, and which classes have held-out distances."""
    basis = gaussian.basis.astype("f8")
    counts = samples.sides.sum(axis=0)
    within = np.sum(basis * (spread.within @ basis), axis=0)
    between = np.sum(basis * (spread.between @ basis), axis=0)
    apart = np.where(counts, WITHIN_SITE, 1)[:, None] * between
    expected = np.mean((within + apart) / gaussian.variances, axis=1) + 1e-6

    distances = gaussian.distances(samples.embeddings)
    seen = (distances * samples.sides).sum(axis=0) / np.maximum(counts - 1, 1) + 1e-3 * expected
    trust = (counts - 1).clip(0) / (counts + HALF_TRUST)
    factor = OTHERS_LIMIT + trust * (LOCAL_LIMIT - OTHERS_LIMIT)
    limits = seen**trust * expected ** (1 - trust) * factor
    widening = 1 / max(1 - within.sum() / max(spread.samples, 1), 0.1)  # for a new sample
    checked = counts >= HELD_OUT
    if not checked.any():
        return np.asarray(widening * limits, "f4"), checked

    medians = [np.median(held_out[samples.sides[:, side], side]) for side in checked.nonzero()[0]]
    usual = medians + 0.03 * expected[checked]
    limits *= np.clip(1.5 * np.median(usual / expected[checked]), min(widening, 1.5), widening)
    limits[checked] = LOCAL_LIMIT * usual
    return np.asarray(limits, "f4"), checked


def reach(inputs: Inputs, modality: str) -> Array | None:
    """How many deviations out each channel may lie. One with no scale has no limit."""
    scale = inputs.schema.moments.get(modality)
    if not scale:
        return None
    sizes = channel_sizes(inputs, modality, np.arange(len(inputs.samples)))
    furthest = np.nan_to_num(sizes).max(axis=0, initial=0)
    furthest = 2 ** np.ceil(np.log2(furthest.clip(1)))  # it is one sample's value
    # A rare category is many deviations out by nature.
    channels = inputs.schema.modalities[modality].channels
    binary = frame.is_share(scale) | [bool(tables.category_of(name)) for name in channels]
    zero_or_one = np.maximum(np.abs(scale.mean), np.abs(1 - scale.mean)) / frame.deviation(scale)
    limits = np.maximum(REACH, 2 * np.maximum(furthest, zero_or_one * binary)).clip(max=1e18)
    return np.where(scale.channel_counts > 0, limits, 1e18).astype("f4")
