"""The yardstick: what a competent user gets from labelled samples in one place, with no federation.

The usual choice is a blend of discriminants and, for tables, extra trees. Its challengers are each
discriminant alone, logistic regression and boosting. Each is calibrated on held-out samples, and a
challenger is taken if its log loss there is less. The scales are these samples' own.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.maths.labelling import SELDOM, SMOOTHING
from fedsift.models import tools
from fedsift.models.pooled_samples import PooledSamples
from fedsift.models.tools import Features, Fitted, Tool
from fedsift.schema import frame
from fedsift.values import Reading

TREES = 48
HELD_OUT_TREES = 10
ENOUGH_HELD_OUT = 1000
"""No further fold is tried once there are this many held-out samples."""
SHARPNESSES = 1.4 ** np.arange(-8, 5)
"""What a candidate's logits may be multiplied by."""
MARGIN = 1.0
FEW_HELD_OUT = 300
VERY_FEW_HELD_OUT = 50
"""The standard errors by which a challenger must win on fewer held-out samples than the second.
It is thrice that on fewer than the third; and with signals, since neighbouring windows are right or
wrong together."""

Blend = Mapping[str, float]
"""A candidate: the weight of each tool's logits."""


def _tools(trees: int) -> dict[str, Tool]:
    return {
        "discriminants": tools.discriminants,
        "wide": tools.wide_discriminants,
        "trees": partial(tools.extra_trees, count=trees),
        "boosting": tools.boosting,
        **{f"logistic {p}": partial(tools.logistic, penalty=p) for p in (5.0, 100.0)},
    }


class Alone:
    def __init__(
        self,
        sites: Sequence[Samples],
        classes: list[str],
        multi_label: bool,
        reading: Reading,
        uniform: bool,
    ) -> None:
        """Fit to these training samples. From more than one site, this is the pooled yardstick."""
        pooled = PooledSamples(sites, classes, multi_label, reading)
        sites, features = pooled.sites, pooled.features
        self._schema, self._features = pooled.schema, pooled.features_of
        self._labels = labels = self._schema.labelling
        targets = np.concatenate([site.targets(classes) for site in sites])
        fold_of = np.concatenate([folds(site.targets(classes)) for site in sites])

        self._seen: Array = targets.sum(axis=0) > 0
        self._samples = len(targets)
        self._never_none = bool(np.mean(~targets.any(axis=1)) < SELDOM)
        self._prior = labels.log_prior(targets) * (not uniform)
        self.blend = self._best_blend(features, targets, fold_of)
        available = _tools(TREES)
        self._fitted = {name: available[name](features, targets, labels) for name in self.blend}

    def probabilities(self, samples: Samples) -> Array:
        """Classes that it has not seen share what half a sample is worth."""
        batches = []
        for rows in chunks.batches(len(samples), frame.WIDE_TOGETHER + len(self._seen)):
            features = self._features(samples.take(rows, keep_empty=True))
            logits = _blended(self.blend, _logits(self._fitted, features), len(rows)) + self._prior
            batches.append(self._labels.probabilities(np.where(self._seen, logits, -np.inf)))
        probabilities = np.concatenate(batches)
        if self._seen.all():
            return probabilities
        unseen = SMOOTHING / (self._samples + 1)
        if not self._labels.exclusive:
            return np.where(self._seen, probabilities, unseen)
        return np.where(self._seen, probabilities * (1 - unseen), unseen / (~self._seen).sum())

    def decide(self, probabilities: Array) -> Array:
        decisions = self._labels.decide(probabilities)
        decisions[np.arange(len(decisions)), probabilities.argmax(axis=1)] |= self._never_none
        return decisions

    def _usual(self) -> Blend:
        kinds = {shape.kind for shape in self._schema.modalities.values()}
        if not self._labels.exclusive:
            return {"trees": 1.0, "discriminants": 0.3 if "table" in kinds else 1.0}
        if kinds == {"table"}:
            return {"trees": 0.6, "wide": 1.0}
        return {"trees": 0.6, "wide": 1.0, "discriminants": 0.3 if "signal" in kinds else 1.0}

    def _best_blend(self, features: Features, targets: Array, fold_of: Array) -> Blend:
        by_fold: list[dict[str, Array]] = []
        rows: list[Array] = []
        priors = []
        for fold in range(FOLDS):
            held_out = fold_of == fold
            if sum(map(len, rows)) >= ENOUGH_HELD_OUT or not 0 < held_out.sum() < len(held_out):
                continue
            training, known = features.take(~held_out), targets[~held_out]
            fitted = {
                name: tool(training, known, self._labels)
                for name, tool in _tools(HELD_OUT_TREES).items()
            }
            rows.append(chunks.some(np.flatnonzero(held_out), 16 * targets.shape[1]))
            by_fold.append(_logits(fitted, features.take(rows[-1])))
            prior = np.where(known.any(axis=0), self._labels.log_prior(known), -20)
            priors.append(np.tile(prior, (len(rows[-1]), 1)))
        if not rows:
            return self._usual()

        names = [name for name in by_fold[0] if all(name in logits for logits in by_fold)]
        logits = {name: np.concatenate([fold[name] for fold in by_fold]) for name in names}
        prior, targets = np.concatenate(priors), targets[np.concatenate(rows)]
        # Rows that are held out at random flatter extra trees, so those never stand alone.
        candidates = [self._usual(), *({name: 1.0} for name in names if name != "trees")]
        calibrated = [self._calibrated(blend, logits, prior, targets) for blend in candidates]

        gains = calibrated[0][1] - np.array([losses for _, losses in calibrated])
        has_signals = any(shape.kind == "signal" for shape in self._schema.modalities.values())
        margin = MARGIN * (len(targets) < FEW_HELD_OUT)
        if has_signals or len(targets) < VERY_FEW_HELD_OUT:
            margin = 3 * MARGIN
        return calibrated[np.argmax(gains.sum(axis=1) - margin * np.linalg.norm(gains, axis=1))][0]

    def _calibrated(
        self, blend: Blend, logits: Mapping[str, Array], prior: Array, targets: Array
    ) -> tuple[Blend, Array]:
        """The blend at its best sharpness, and each sample's loss. Doubt keeps it near one."""
        blended = _blended(blend, logits, len(targets))
        losses = [
            metrics.log_losses(
                targets, self._labels.probabilities(factor * blended + prior), self._labels
            )
            for factor in SHARPNESSES
        ]
        best = np.argmin(np.sum(losses, axis=1) + np.log(SHARPNESSES) ** 2)
        return {name: SHARPNESSES[best] * weight for name, weight in blend.items()}, losses[best]


def _logits(fitted: Mapping[str, Fitted | None], features: Features) -> dict[str, Array]:
    return {name: tool(features) for name, tool in fitted.items() if tool}


def _blended(blend: Blend, logits: Mapping[str, Array], samples: int) -> Array:
    weighted = (weight * logits[name] for name, weight in blend.items() if name in logits)
    return sum(weighted, np.zeros((samples, 1)))
