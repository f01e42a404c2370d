"""Fitting a detector: how far from its class a sample may lie.

The distance is Mahalanobis's (Lee et al., arXiv:1807.03888). Its limits need no held-out samples,
since the mean distance follows from the covariance W that it was fitted to. With `basis` A, and n
samples behind W:

    seen = trace(A' W A),  for a new sample  seen / (1 - seen / n)

That errs on the wide side. A site with enough samples narrows it by cross-validation.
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
from fedsift.models.unfamiliar.detector import Detector, channel_sizes
from fedsift.models.unfamiliar.faults import Faults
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
"""The fewest samples of a class whose held-out distances may narrow its limit."""
MARGIN = 1.25
MARGIN_PER_MODALITY = 0.35
TAIL = 1.5
"""The limit is then their median, times the margin, times exp(TAIL s), where s is the deviation
of their logarithms."""
MOST_FAULTS = 24
MISTAKEN = 0.02
"""The share of the site's own samples that a fault may be taken for."""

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


def around(gaussian: Gaussian, spread: Spread, samples: Labelled, held_out: Array) -> Detector:
    """The detector around a model's own Gaussian.

    `held_out` are the distances of the samples, each from a Gaussian fitted without it.
    """
    detector = Detector(
        reach=_reach(samples.inputs, samples.modality),
        gaussian=gaussian,
        limits=_limits(gaussian, spread, samples, held_out),
    )
    faults = _faults(samples._replace(sides=samples.sides & gaussian.known))
    if not faults:
        return detector
    sound = _as_if_new(gaussian, samples, held_out)
    # New samples lie off a class's mean by its error, 1/n of a distance, and so do the faults.
    counts = samples.sides.sum(axis=0).clip(HELD_OUT)
    distances = gaussian.distances_in_basis(sound) * (1 + 2 / counts)
    nearest = distances[:, gaussian.known].min(axis=1, keepdims=True)
    spoiled = faults.beside(gaussian)
    return _with_faults(detector, spoiled, spoiled.distances_in_basis(sound) < nearest)


def from_samples(inputs: Inputs, modality: str, sides: Array, uniform: bool) -> Detector:
    """The detector from a site's own samples, and the federation's variances if the run has those.

    Under a `uniform` prior the site expects classes that it lacks, and leaves room for them.
    """
    rows = chunks.some(np.flatnonzero(inputs.present(modality)), 2 * WIDTH)
    common = inputs.scales.get(modality)
    seen = sides[rows].any(axis=0)
    if not common and len(rows) < PRIOR_SAMPLES + seen.sum():
        return Detector(reach=_reach(inputs, modality))

    sides = sides[rows][:, seen]
    samples = Labelled(inputs, modality, rows, np.c_[sides, np.zeros(len(rows), bool)])
    gaussian, spread = _fitted(samples.embeddings, sides, common)
    expects_others = (uniform and not seen.all()) or len(rows) < HALF_TRUST
    faults = None if expects_others else _faults(samples)  # another class may be like any fault
    held_out, mistaken = _cross_validated(samples.embeddings, sides, common, faults)
    limits = _limits(gaussian, spread, samples, held_out)

    # The Gaussian's last class stands for whatever else the federation has.
    variances = gaussian.variances.copy()
    if common:
        variances[-1] = frame.floored(common.variance) @ gaussian.basis**2
        widest = np.maximum(common.variance, spread.within.diagonal()) @ gaussian.basis**2
        limits = limits.clip(max=OTHERS_LIMIT * max(widest.mean(), variances[-1].mean()))
        limits[-1] = OTHERS_LIMIT
    else:  # other classes are taken to lie as far off as the site's own do from each other
        apart = gaussian.means[:-1].var(axis=0).sum() if seen.any() else 0
        limits[-1] = limits[-1] * (1 if apart else 10) + 3 * OTHERS_LIMIT * apart / WIDTH
    gaussian = gaussian.but(variances=variances, known=np.r_[gaussian.known[:-1], expects_others])
    detector = Detector(reach=_reach(inputs, modality), gaussian=gaussian, limits=limits)
    return _with_faults(detector, faults.beside(gaussian), mistaken) if faults else detector


def _cross_validated(
    points: Array, sides: Array, common: Moments | None, faults: Faults | None
) -> tuple[Array, Array]:
    """Each sample's distances when it is held out, and which faults it is then mistaken for."""
    held_out = np.full((len(points), sides.shape[1] + 1), np.nan)
    mistaken: list[Array] = []
    if sides.sum(axis=0).max(initial=0) >= HELD_OUT:
        fold_of = folds(sides)
        for fold in range(FOLDS):
            inside = fold_of == fold
            gaussian, _ = _fitted(points[~inside], sides[~inside], common)
            held_out[inside] = gaussian.distances(points[inside])
            if faults:
                nearest = held_out[inside, :-1].min(axis=1, keepdims=True)
                mistaken.extend(faults.beside(gaussian).distances(points[inside]) < nearest)
    return held_out, np.array(mistaken)


def _with_faults(detector: Detector, faults: Gaussian, mistaken: Array) -> Detector:
    """Add the faults that the limits would let pass, unless sound samples are taken for them."""
    classes, limits = detector.gaussian, detector.limits
    assert classes and limits is not None
    known = classes.known
    apart = (classes.distances_in_basis(faults.means)[:, known] / limits[known]).min(axis=1)
    useful = np.flatnonzero((mistaken.mean(axis=0) <= MISTAKEN) & (apart < 1))
    kept = useful[np.argsort(apart[useful], kind="stable")[:MOST_FAULTS]]
    gaussian = classes.but(
        means=np.r_[classes.means, faults.means[kept]],
        variances=np.r_[classes.variances, faults.variances[kept]],
        known=np.r_[known, np.zeros(len(kept), bool)],
    )
    return detector.but(gaussian=gaussian, faults=len(kept))


def _faults(samples: Labelled) -> Faults | None:
    """The faults of a signal that has samples enough to check them on."""
    schema, modality = samples.inputs.schema, samples.modality
    is_scaled_signal = schema.modalities[modality].kind == "signal" and modality in schema.moments
    if is_scaled_signal and samples.sides.sum(axis=0).max() >= HELD_OUT:
        return Faults.of(*samples)
    return None


def _as_if_new(gaussian: Gaussian, samples: Labelled, held_out: Array) -> Array:
    """The samples in the basis, each moved as far from its class as it was when held out."""
    chosen = chunks.some(np.flatnonzero(samples.sides.any(axis=1)), sum(gaussian.means.shape))
    side = samples.sides[chosen].argmax(axis=1)
    gaps = samples.embeddings[chosen] @ gaussian.basis - gaussian.means[side]
    fitted = np.mean(gaps**2 / gaussian.variances[side], axis=1) + 1e-12
    stretch = np.sqrt(np.fmax(held_out[chosen, side] / fitted, 1))
    return np.asarray(gaussian.means[side] + gaps * stretch[:, None])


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


def _limits(gaussian: Gaussian, spread: Spread, samples: Labelled, held_out: Array) -> Array:
    """The largest distance from each class."""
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
    checked = np.flatnonzero(counts >= HELD_OUT)
    if not len(checked):
        return np.asarray(widening * limits, "f4")

    logs = [
        np.log(held_out[samples.sides[:, side], side] + 0.03 * expected[side]) for side in checked
    ]
    medians = np.exp([np.median(values) for values in logs])
    gaps = np.concatenate([values - np.median(values) for values in logs])
    deviation = (len(gaps) * np.quantile(gaps, 0.84) + 4) / (len(gaps) + 10)  # shrunk towards 0.4
    modalities = len(samples.inputs.samples.columns)
    margin = (MARGIN + MARGIN_PER_MODALITY * modalities) * np.exp(TAIL * deviation)
    margin += (OTHERS_LIMIT - margin).clip(0) * (1 - trust[checked]) ** 2
    limits *= np.clip(1.5 * np.median(medians / expected[checked]), min(widening, 1.5), widening)
    limits[checked] = np.minimum(limits[checked], margin * medians)
    return np.asarray(limits, "f4")


def _reach(inputs: Inputs, modality: str) -> Array | None:
    """How many deviations out each channel may lie. One with no scale has no limit."""
    scale = inputs.schema.moments.get(modality)
    if not scale:
        return None
    furthest = np.nan_to_num(channel_sizes(inputs, modality)).max(axis=0, initial=0)
    furthest = 2 ** np.ceil(np.log2(furthest.clip(1)))  # it is one sample's value
    # A rare category is many deviations out by nature.
    channels = inputs.schema.modalities[modality].channels
    binary = frame.is_share(scale) | [bool(tables.category_of(name)) for name in channels]
    zero_or_one = np.maximum(np.abs(scale.mean), np.abs(1 - scale.mean)) / frame.deviation(scale)
    reach = np.maximum(REACH, 2 * np.maximum(furthest, zero_or_one * binary)).clip(max=1e18)
    return np.where(scale.channel_counts > 0, reach, 1e18).astype("f4")
