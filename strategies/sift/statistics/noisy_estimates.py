"""From the noisy totals to class means and a covariance, allowing for the noise that they hold."""

from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.privacy.vectors import Arrays
from fedsift.values import Contribution, Moments, Pooled, Schema, Signature
from strategies.maths import factors
from strategies.sift import config
from strategies.sift.statistics import histograms
from strategies.statistic import Totals


class Estimates(NamedTuple):
    counts: Array
    """Zero where noise hides a class."""
    means: Array
    errors: Array
    """For each class, the variance of the noise in each dimension of its mean."""
    covariance: Array


def pooled(totals: Totals, arrays: dict[str, Arrays]) -> dict[str, Pooled]:
    """What `arrays`, the totals with or without one site, say of each modality."""
    result = {}
    for name in sorted({name for name, _ in arrays["scatter"]}):
        counts, means, errors, covariance = estimates(totals, arrays, name)
        if not counts.any():
            continue
        width = len(covariance)
        error = np.average(errors, weights=counts) * np.eye(width)
        result[name] = Pooled(
            counts=counts.astype("f4"),
            means=means.astype("f4"),
            support=(config.ASSUMED_SITES * (counts > 0)).astype("f4"),
            within=factors.factor((1 - config.ASSUMED_BETWEEN) * covariance, width),
            degrees_of_freedom=min(config.ASSUMED_SAMPLES, counts.sum()),
            between=factors.factor(config.ASSUMED_BETWEEN * covariance + error, width),
        )
    return result


def contributions(totals: Totals) -> dict[str, Contribution]:
    """One site's own noisy totals, in the form of a plain site's sums."""
    result = {}
    for name in sorted({name for name, _ in totals.arrays.get("scatter", ())}):
        counts, means, _, covariance = estimates(totals, totals.arrays, name)
        classes = np.flatnonzero(counts[: len(totals.schema.classes)])
        if not len(classes):
            continue
        samples = int(np.ceil(counts.sum() / sides_each(totals.schema)))
        mean = np.average(means, axis=0, weights=counts)
        variance = covariance.diagonal() + np.average((means - mean) ** 2, axis=0, weights=counts)
        result[name] = Contribution(
            signature=Signature(
                vectors=means[classes].astype("f4"),
                classes=classes.tolist(),
                counts=np.ceil(counts[classes]).astype(int).tolist(),
            ),
            moments=Moments(count=samples, mean=mean.astype("f4"), variance=variance.astype("f4")),
            scatter=factors.factor(covariance * samples, len(covariance)),
        )
    return result


def estimates(totals: Totals, arrays: dict[str, Arrays], modality: str) -> Estimates:
    last, clipped_at = arrays["scatter"], radius(totals, "spread", modality)
    counts = _counts(totals, arrays, modality)
    divisors = np.maximum(counts, 1)
    shifts = clipped_at * last[modality, "sums"] / divisors[:, None] * (counts > 0)[:, None]
    errors = (clipped_at * totals.noise("scatter", (modality, "sums")) / divisors) ** 2

    width = shifts.shape[1]
    samples = max(counts.sum() / sides_each(totals.schema), 1)
    upper, weights = upper_triangle(width)
    products = np.zeros((width, width))
    products[upper] = products[upper[::-1]] = last[modality, "products"] / weights
    covariance = clipped_at**2 * products / samples
    if not totals.schema.multi_label:
        covariance -= (shifts.T * counts) @ shifts / samples
    noise = totals.noise("scatter", (modality, "products"))
    edge = clipped_at**2 * noise / samples * np.sqrt(2 * width)
    means = rough_means(totals, modality) + shifts
    return Estimates(counts, means, errors, _denoised(covariance, edge, clipped_at))


def radius(totals: Totals, statistic: str, modality: str) -> float:
    """The usual distance in a statistic's histogram."""
    return histograms.usual_distance(totals[statistic][modality, "distances"])


def rough_means(totals: Totals, modality: str) -> Array:
    """(sides, width). With several labels, every side has the mean of all samples."""
    counts, sums = totals["means"][modality, "counts"], totals["means"][modality, "sums"]
    least = config.CLEAR_CLASS * totals.noise("means", (modality, "counts"))
    overall_mean = sums.sum(axis=0) / max(counts.sum(), least, 1)
    class_means = sums / np.maximum(counts, 1)[:, None]
    is_clear = (counts > least) & (not totals.schema.multi_label)
    return radius(totals, "reach", modality) * np.where(
        is_clear[:, None], class_means, overall_mean
    )


def sides_each(schema: Schema) -> int:
    """The number of sides that every sample is on."""
    return len(schema.classes) if schema.multi_label else 1


def upper_triangle(width: int) -> tuple[tuple[Array, ...], Array]:
    """A symmetric matrix's upper triangle, and the factors that make it as long as the whole."""
    upper = np.triu_indices(width)
    return upper, np.where(upper[0] == upper[1], 1, 2**0.5)


def _counts(totals: Totals, arrays: dict[str, Arrays], modality: str) -> Array:
    """The class counts. Two statistics have them, and are weighed if they are of the same sites."""
    key = modality, "counts"
    first_noise, last_noise = totals.noise("means", key), totals.noise("scatter", key)
    share = 0.0
    if totals.taken["means"].sites == totals.taken["scatter"].sites:
        share = last_noise**2 / (last_noise**2 + first_noise**2)
    counts = share * arrays["means"][key] + (1 - share) * arrays["scatter"][key]
    return counts * (counts > max(config.CLEAR_CLASS * last_noise * (1 - share) ** 0.5, 0.5))


def _denoised(covariance: Array, edge: float, clipped_at: float) -> Array:
    """The covariance without what the noise has added to its eigenvalues.

    Noise alone has eigenvalues up to `edge`, and lifts a true one v to v + edge^2 / 4v. Those below
    the edge are lost, and share what the others leave of the squared radius.
    """
    values, vectors = np.linalg.eigh(covariance)
    clear = (values > edge) * (values + np.sqrt((values**2 - edge**2).clip(0))) / 2
    lost = max(clipped_at**2 - clear.sum(), config.LEAST_LOST_VARIANCE * clipped_at**2)
    floor = min(edge / 2, lost / len(values))
    return (vectors * np.maximum(clear, floor)) @ vectors.T
