"""Telling that a sample is unlike what a model learned from, one modality at a time.

It is unfamiliar if one of its channels is far out of range, or if its embedding is further from
every class than that class's samples usually are. The second is a Mahalanobis distance (Lee et al.,
arXiv:1807.03888). Its limits need no held-out samples, since the mean distance follows from the
covariance W that it was fitted to. With `basis` A, and n samples behind W:

    seen = trace(A' W A),  for a new sample  seen / (1 - seen / n)

That errs on the wide side. A site with enough samples narrows it by cross-validation.
A signal is also unfamiliar if it lies nearer to one of the `faults` than to any class.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.data.splits import FOLDS, folds
from fedsift.models.faults import Faults
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Gaussian
from fedsift.schema import frame
from fedsift.values import Moments

REACH = 8.0
"""Deviations that any channel may lie from the frame's mean; or twice as far as the site's do."""
OWN_LIMIT, OTHERS_LIMIT = 3.0, 3.6
"""Times a class's usual squared distance, if the site has many samples of it, and if none."""
OWN_HALF = 8.0
"""With this many samples, a class's distances at the site count as much as the covariance does."""
OWN_SITE = 0.3
"""The share of the covariance between sites that a site shows within its own classes."""
HELD_OUT = 2 * FOLDS
"""The fewest samples of a class whose held-out distances may narrow its limit."""
MARGIN, MARGIN_EACH, TAIL = 1.25, 0.35, 1.5
"""It is then their median, times a margin that grows with each modality, times exp(TAIL s), where s
is the deviation of their logarithms."""
WIDTH, SHRINKAGE, PRIOR_SAMPLES = 256, 0.2, 3.0
"""For a model without sums: the dimensions kept, what is added to each one's variance, and what the
federation's variances are worth beside the site's samples."""
FAULTS, MISTAKEN = 24, 0.02
"""The most faults kept, and the share of the site's own samples that one may be taken for."""


class Spread(NamedTuple):
    """Covariances of embeddings: about a site's own class means, and of those between sites."""

    within: Array
    between: Array
    samples: float


class Own(NamedTuple):
    """Some of a site's samples that have a modality, and which of the classes each is in."""

    inputs: Inputs
    modality: str
    rows: Array
    sides: Array


class Familiar(Record):
    reach: Finite | None = None
    """For each channel, the largest root mean square of its standardised values."""
    gaussian: Gaussian | None = None
    limits: Finite | None = None
    """The largest distance from each of its classes."""
    faults: int = 0
    """So many rows of the Gaussian follow its classes, with no limit and not `known`."""

    def flags(self, inputs: Inputs, modality: str) -> Array:
        found = np.zeros(len(inputs.samples), bool)
        if self.reach is not None:
            found |= (_sizes(inputs, modality) > self.reach).any(axis=1)
        if self.gaussian and self.limits is not None:
            known = np.flatnonzero(self.gaussian.known)
            for rows in chunks.batches(len(found), sum(self.gaussian.means.shape)):
                distances = self.gaussian.distances(inputs.embeddings(modality)[rows])
                classes = distances[:, known]
                found[rows] |= (classes > self.limits[known]).all(axis=1)
                if self.faults:
                    found[rows] |= distances[:, -self.faults :].min(axis=1) < classes.min(axis=1)
        return found & inputs.present(modality)

    @classmethod
    def around(cls, gaussian: Gaussian, spread: Spread, own: Own, held_out: Array) -> Self:
        """`held_out` are the distances of `own.rows`, each from a Gaussian fitted without it."""
        limits = _limits(gaussian, spread, own, held_out)
        plain = cls(reach=_reach(own.inputs, own.modality), gaussian=gaussian, limits=limits)
        if not (faults := _faults(own._replace(sides=own.sides & gaussian.known))):
            return plain
        sound, spoiled = _as_if_new(gaussian, own, held_out), faults.beside(gaussian)
        # New samples lie off a class's mean by its error, 1/n of a distance, and so do the faults.
        distances = gaussian.distances_in_basis(sound) * (1 + 2 / own.sides.sum(0).clip(HELD_OUT))
        nearest = distances[:, gaussian.known].min(axis=1, keepdims=True)
        return plain._with(spoiled, spoiled.distances_in_basis(sound) < nearest)

    @classmethod
    def without_sums(cls, inputs: Inputs, modality: str, sides: Array, uniform: bool) -> Self:
        """From the site's own samples, and the federation's variances if the run has those.

        Under a `uniform` prior the site expects classes that it lacks, and leaves room for them.
        """
        rows = chunks.some(np.flatnonzero(inputs.present(modality)), 2 * WIDTH)
        common, held = inputs.scales.get(modality), sides[rows].any(axis=0)
        if not common and len(rows) < PRIOR_SAMPLES + held.sum():
            return cls(reach=_reach(inputs, modality))
        points, sides = inputs.embeddings(modality)[rows], sides[rows][:, held]
        gaussian, spread = _fitted(points, sides, common)
        own = Own(inputs, modality, rows, np.c_[sides, np.zeros(len(rows), bool)])
        others = (uniform and not held.all()) or len(rows) < OWN_HALF
        faults = None if others else _faults(own)  # a class that it lacks may be like any fault
        held_out, mistaken = np.full((len(rows), len(gaussian.means)), np.nan), []
        enough = sides.sum(axis=0).max(initial=0) >= HELD_OUT
        for fold in (folds(sides) == each for each in range(FOLDS * bool(enough))):
            fitted = _fitted(points[~fold], sides[~fold], common)[0]
            held_out[fold] = fitted.distances(points[fold])
            if faults:
                nearest = held_out[fold, :-1].min(axis=1, keepdims=True)
                mistaken.extend(faults.beside(fitted).distances(points[fold]) < nearest)
        limits = _limits(gaussian, spread, own, held_out)
        variances = gaussian.variances.copy()
        if common:
            variances[-1] = frame.floored(common.variance) @ gaussian.basis**2
            widest = np.maximum(common.variance, spread.within.diagonal()) @ gaussian.basis**2
            limits = limits.clip(max=OTHERS_LIMIT * max(widest.mean(), variances[-1].mean()))
            limits[-1] = OTHERS_LIMIT
        else:  # other classes are taken to lie as far off as the site's own do from each other
            apart = gaussian.means[:-1].var(axis=0).sum() if held.any() else 0
            limits[-1] = limits[-1] * (1 if apart else 10) + 3 * OTHERS_LIMIT * apart / WIDTH
        gaussian = gaussian.but(variances=variances, known=np.r_[gaussian.known[:-1], others])
        plain = cls(reach=_reach(inputs, modality), gaussian=gaussian, limits=limits)
        return plain._with(faults.beside(gaussian), np.array(mistaken)) if faults else plain

    def _with(self, faults: Gaussian, mistaken: Array) -> Self:
        """Those that the limits would let pass, unless sound samples are `mistaken` for them."""
        assert self.gaussian and self.limits is not None
        classes, known = self.gaussian, self.gaussian.known
        apart = (classes.distances_in_basis(faults.means)[:, known] / self.limits[known]).min(1)
        worth = np.flatnonzero((mistaken.mean(axis=0) <= MISTAKEN) & (apart < 1))
        kept = worth[np.argsort(apart[worth], kind="stable")[:FAULTS]]
        gaussian = classes.but(
            means=np.r_[classes.means, faults.means[kept]],
            variances=np.r_[classes.variances, faults.variances[kept]],
            known=np.r_[known, np.zeros(len(kept), bool)],
        )
        return self.but(gaussian=gaussian, faults=len(kept))


def _faults(own: Own) -> Faults | None:
    """Only a signal has them, and only where there are samples enough to check them on."""
    schema = own.inputs.schema
    scaled = schema.modalities[own.modality].kind == "signal" and own.modality in schema.moments
    return Faults.of(*own) if scaled and own.sides.sum(axis=0).max() >= HELD_OUT else None


def _as_if_new(gaussian: Gaussian, own: Own, held_out: Array) -> Array:
    """Own samples in the basis, each moved as far from its class as it was when held out."""
    at = chunks.some(np.flatnonzero(own.sides.any(axis=1)), sum(gaussian.means.shape))
    side = own.sides[at].argmax(axis=1)
    gaps = own.inputs.embeddings(own.modality)[own.rows[at]] @ gaussian.basis - gaussian.means[side]
    fitted = np.mean(gaps**2 / gaussian.variances[side], axis=1) + 1e-12
    stretch = np.sqrt(np.fmax(held_out[at, side] / fitted, 1))
    return np.asarray(gaussian.means[side] + gaps * stretch[:, None])


def _fitted(points: Array, sides: Array, common: Moments | None) -> tuple[Gaussian, Spread]:
    """A class for each side, and a last one for whatever else the federation has."""
    scale, members = common or frame.moments(points), sparse.csr_array(sides).astype("f8")
    unit, width = np.sqrt(frame.floored(scale.variance), dtype="f8"), len(scale.mean)
    means = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
    held = members.sum(axis=1)[:, None]
    gaps = points - np.where(held, members @ means / np.maximum(held, 1), scale.mean)
    freedom = max(len(points) - len(means) * (held.max(initial=0) == 1), 0) + PRIOR_SAMPLES
    within = (gaps.T @ gaps + PRIOR_SAMPLES * np.diag(unit**2)) / freedom
    scaled = (within / unit / unit[:, None]).astype("f4")
    narrow = frame.projection(width, WIDTH) if width > WIDTH else None
    values, vectors = eigh(scaled if narrow is None else narrow.T @ scaled @ narrow, driver="evd")
    basis = (vectors if narrow is None else narrow @ vectors) / unit[:, None]
    basis /= np.sqrt(values + SHRINKAGE * values.mean())
    centres = (np.r_[means, scale.mean[None]] @ basis).astype("f4")
    gaussian = Gaussian(
        basis=basis.astype("f4"),
        means=centres,
        variances=np.ones_like(centres),
        known=np.ones(len(centres), bool),
    )
    return gaussian, Spread(within, np.zeros_like(within), freedom)


def _limits(gaussian: Gaussian, spread: Spread, own: Own, held_out: Array) -> Array:
    basis, counts = gaussian.basis.astype("f8"), own.sides.sum(axis=0)
    within, between = (np.sum(basis * (each @ basis), axis=0) for each in spread[:2])
    apart = np.where(counts, OWN_SITE, 1)[:, None] * between
    expected = np.mean((within + apart) / gaussian.variances, axis=1) + 1e-6
    distances = gaussian.distances(own.inputs.embeddings(own.modality)[own.rows])
    seen = (distances * own.sides).sum(axis=0) / np.maximum(counts - 1, 1) + 1e-3 * expected
    trust = (counts - 1).clip(0) / (counts + OWN_HALF)
    new = 1 / max(1 - within.sum() / max(spread.samples, 1), 0.1)
    limits = (
        seen**trust * expected ** (1 - trust) * (OTHERS_LIMIT + trust * (OWN_LIMIT - OTHERS_LIMIT))
    )
    if not len(checked := np.flatnonzero(counts >= HELD_OUT)):
        return np.asarray(new * limits, "f4")

    logs = [np.log(held_out[own.sides[:, at], at] + 0.03 * expected[at]) for at in checked]
    medians = np.array([*map(np.median, logs)])
    gaps = np.concatenate([each - median for each, median in zip(logs, medians, strict=True)])
    deviation = (len(gaps) * np.quantile(gaps, 0.84) + 4) / (len(gaps) + 10)
    margin = (MARGIN + MARGIN_EACH * len(own.inputs.samples.columns)) * np.exp(TAIL * deviation)
    margin += (OTHERS_LIMIT - margin).clip(0) * (1 - trust[checked]) ** 2
    limits *= np.clip(1.5 * np.median(np.exp(medians) / expected[checked]), min(new, 1.5), new)
    limits[checked] = np.minimum(limits[checked], margin * np.exp(medians))
    return np.asarray(limits, "f4")


def _reach(inputs: Inputs, modality: str) -> Array | None:
    """A rare category is many deviations out by nature. A channel with no scale has no limit."""
    if not (scale := inputs.schema.moments.get(modality)):
        return None
    furthest = np.nan_to_num(_sizes(inputs, modality)).max(axis=0, initial=0)
    either = np.maximum(np.abs(scale.mean), np.abs(1 - scale.mean)) / frame.deviation(scale)
    binary = frame.is_share(scale) | inputs.categories(modality)
    reach = np.maximum(REACH, 2 * np.maximum(furthest, either * binary)).clip(max=1e18)
    return np.where(scale.counts is None or scale.counts > 0, reach, 1e18).astype("f4")


def _sizes(inputs: Inputs, modality: str) -> Array:
    """(samples, channels), with NaN for what is missing."""
    column, scale = inputs.column(modality), inputs.schema.moments[modality]
    found = np.full((len(column.values), len(scale.mean)), np.nan, "f4")
    present, unit = np.flatnonzero(column.present), frame.deviation(scale)
    cells = column.values[:1].size if column.dense else chunks.CELLS
    for batch in chunks.batches(len(present), cells) if len(present) else ():
        rows = present[batch]
        values = column.values[rows] if column.dense else np.stack([*column.values[rows]])
        squares = np.square((values - scale.mean) / unit, dtype="f8")
        found[rows] = np.sqrt(squares.reshape(len(rows), -1, len(unit)).mean(axis=1))
    return found
