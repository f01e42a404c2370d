"""A site's model of what is normal, with limits for the stated rate of false alarms.

A site with many samples sets its limits on held-out stretches of them. One with few takes them from
the fleet's rehearsals: each site fits a model to only its first few samples, and counts how far its
later ones lie from that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import NORMAL
from fedsift.errors import UserError
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine
from fedsift.models.model import Fusion, Model, Origin
from fedsift.models.stack import Alarm
from fedsift.models.training import Parts
from fedsift.models.unfamiliar import calibration, fitting
from fedsift.models.unfamiliar.detector import Detector
from fedsift.schema import frame
from fedsift.values import Pooled, Terms
from strategies.sift import config
from strategies.sift.estimators.normal import gaussian_of
from strategies.sift.estimators.posterior import UnpackedPrior
from strategies.site.learner import Fit, Learner

SIZES = (0, 5, 10, 20, 40, 80, 160)
"""The numbers of samples that are rehearsed with."""
EDGES = np.geomspace(2**-3, 2**10, 79)
"""Of the bins in which distances are counted."""
TRIALS_SHAPE = len(SIZES), len(EDGES) - 1
_MOST_COUNTED = 200
"""Samples of one site, so that no large site sets the limits alone."""


class AnomalyLearner(Learner):
    def __init__(
        self, site: str, inputs: Inputs, terms: Terms, pooled: Mapping[str, Pooled]
    ) -> None:
        inputs = _centred(inputs)
        nothing = inputs.of(inputs.samples.take([], keep_empty=True))
        super().__init__(site, inputs, nothing, terms)
        self._received, self._count = pooled, len(inputs.samples)
        self._modalities = sorted(inputs.samples.columns)
        normal = inputs.schema.classes.index(NORMAL)
        self._fleet = {name: _of_class(sums, normal) for name, sums in pooled.items()}

    def fit(self, weights: Parts, round: int = 0) -> Fit:
        return _AnomalyFit(self, weights, round)

    def fuse(self, fit: Fit) -> Fusion:
        return Alarm()

    def alone(self) -> Model | None:
        if max(self.inputs.present(name).sum() for name in self._modalities) < calibration.FEWEST:
            return None
        return AnomalyLearner(self.site, self.inputs, self.terms, {}).fit({}).model()

    def with_sources(self, origin: Origin) -> Origin:
        return origin.but(pooled={name: [sums] for name, sums in self._received.items()})

    def detectors(self) -> dict[str, Detector]:
        rate = self.inputs.reading.alarm_rate
        own = calibration.limit_factors(self._held_out, rate)
        detectors = {}
        for name, gaussian in self._gaussians.items():
            detectors[name] = Detector(reach=fitting.reach(self.inputs, name))
            if gaussian:
                limit = self._limit(own.get(name), int(self.inputs.present(name).sum()))
                detectors[name] = detectors[name].but(gaussian=gaussian, limits=np.full(1, limit))
        return detectors

    def enrolment_trials(self, room: float) -> Array | None:
        """For each of `SIZES`: how many later samples lie at each distance from that model."""
        counts = np.zeros(TRIALS_SHAPE, "f4")
        for index, size in enumerate(SIZES):
            if not self._fleet or self._count < size + calibration.FEWEST:
                break
            first = np.arange(self._count) < size
            spaced = np.linspace(size, self._count - 1, _MOST_COUNTED).astype(int)
            distances = [self._distances(name, first, np.unique(spaced)) for name in self._fleet]
            worst = np.fmax.reduce(distances)
            counts[index] = np.histogram(worst[~np.isnan(worst)].clip(*EDGES[[0, -1]]), EDGES)[0]
            if np.count_nonzero(counts) > room:
                counts[index] = 0
        return counts if counts.any() else None

    def _limit(self, own: float | None, count: int) -> float:
        """Between the site's own limit and the fleet's, by how many samples the rate calls for."""
        rehearsed = {size: self.hyperparameters.get(f"limit at {size}") for size in SIZES}
        limits = {size: limit for size, limit in rehearsed.items() if limit}
        if not limits:
            return own or fitting.OTHERS_LIMIT
        logs = np.interp(np.log1p(count), np.log1p([*limits]), np.log([*limits.values()]))
        if own is None:
            return float(np.exp(logs))
        share = calibration.trust(count, self.inputs.reading.alarm_rate)
        return float(own**share * np.exp(logs) ** (1 - share))

    @cached_property
    def _gaussians(self) -> dict[str, Gaussian | None]:
        everything = np.ones(self._count, bool)
        gaussians = {name: self._gaussian(name, everything) for name in self._modalities}
        if not any(gaussians.values()):
            raise UserError(
                f"{self.inputs.samples.source} has too few normal samples to train on, and no other"
                f" site's to borrow. It takes {calibration.FEWEST}."
            )
        return gaussians

    @cached_property
    def _held_out(self) -> dict[str, Array]:
        """Each sample's distance from the Gaussian of the other stretches."""
        held_out = {name: np.full(self._count, np.nan) for name in self._modalities}
        if self._count < calibration.FEWEST:
            return held_out
        fold_of = np.arange(self._count) * config.NORMAL_FOLDS // self._count
        for fold in np.unique(fold_of):
            rows = np.flatnonzero(fold_of == fold)
            for name in self._modalities:
                held_out[name][rows] = self._distances(name, fold_of != fold, rows)
        return held_out

    def _distances(self, modality: str, chosen: Array, rows: Array) -> Array:
        """Of these rows from the Gaussian of the chosen samples. NaN where there is none."""
        gaussian = self._gaussian(modality, chosen)
        if gaussian is None:
            return np.full(len(rows), np.nan)
        distances = gaussian.distances(self.inputs.embeddings(modality)[rows])[:, 0]
        return np.where(self.inputs.present(modality)[rows], distances, np.nan)

    def _gaussian(self, modality: str, chosen: Array) -> Gaussian | None:
        embeddings, fleet = self.inputs.embeddings(modality), self._fleet.get(modality)
        rows = np.flatnonzero(chosen & self.inputs.present(modality))
        if not fleet and len(rows) < calibration.FEWEST - 1:
            return None
        return gaussian_of(embeddings[chunks.some(rows, embeddings.shape[1])], fleet)


class _AnomalyFit(Fit):
    def model(self) -> Model:
        """Its detectors give its answers."""
        return super().model().but(detectors=self.learner.detectors())


def tally(rehearsals: Sequence[Array]) -> Array:
    sound = (counts.clip(0, _MOST_COUNTED) for counts in rehearsals if counts.shape == TRIALS_SHAPE)
    return sum(sound, np.zeros(TRIALS_SHAPE))


def fleet_limits(counts: Array, rate: float) -> dict[str, float]:
    """From all sites' rehearsals, the limit for a site with each of `SIZES`. Zero if unknown."""
    limits = {}
    for size, row in zip(SIZES, np.rint(counts).astype(int).clip(0), strict=True):
        # The samples in a bin are taken to be spread evenly over it.
        places = np.interp(np.arange(row.sum()) + 0.5, np.r_[0, row.cumsum()], np.log(EDGES))
        factors = calibration.limit_factors({"": np.exp(places)}, rate)
        limits[f"limit at {size}"] = factors.get("", 0.0)
    return limits


def _centred(inputs: Inputs) -> Inputs:
    """With tables centred on the site's own means, so that a gap counts as what is usual here.

    A first layer shifts them back into the frame, where the fleet's sums are.
    """
    moments, embeddings = dict(inputs.schema.moments), dict(inputs.saved)
    for name in inputs.samples.columns.keys() & moments.keys():
        if inputs.schema.modalities[name].kind != "table" or not inputs.present(name).any():
            continue
        scale, embedding = moments[name], inputs.embedding(name)
        shift = frame.moments(inputs.cells(name)).mean
        moments[name] = scale.but(mean=(scale.mean + shift * frame.deviation(scale)).astype("f4"))
        embeddings[name] = embedding.but(layers=[Affine(bias=shift), *embedding.layers])
    return replace(inputs, schema=inputs.schema.but(moments=moments), saved=embeddings)


def _of_class(pooled: Pooled, index: int) -> UnpackedPrior:
    one = slice(index, index + 1)
    pooled = pooled.but(
        counts=pooled.counts[one], means=pooled.means[one], support=pooled.support[one]
    )
    return UnpackedPrior.of(pooled, 1, pooled.means.shape[1])
