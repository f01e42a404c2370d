"""The yardstick: what a competent user gets from labelled samples in one place, with no federation.

The usual choice is a shrunk discriminant for each modality, with their scores averaged, and for
tables extra trees beside it. Its challengers are each of those on its own, and one discriminant on
all modalities together at three shrinkages. A challenger is taken if it is clearly better on three
held-out stretches of each class. The scales are these samples' own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.checks.outliers import without_wild
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.maths.labelling import SELDOM, Labelling
from fedsift.models import embedders
from fedsift.models.discriminant import Discriminant
from fedsift.models.inputs import Inputs
from fedsift.models.trees import BESIDE_TREES, LEAST_VOTE, Trees
from fedsift.schema import frame
from fedsift.schema.agreement import united
from fedsift.values import Reading, Schema, Shape

SHRINKAGES = (0.1, 1.0, 10.0)
"""Added to the variance of each standardised dimension."""
TREES = 50
WIDEST = 2048
"""Of all modalities together. Past it, each is projected."""
MARGIN = 1.5
"""Standard errors by which a challenger must win, in a sign test. With signals it is twice that,
since neighbouring windows are right or wrong together."""


class _Features(NamedTuple):
    embeddings: Array
    """All modalities side by side, with NaN for a missing one."""
    columns: Array
    """All tables side by side."""

    def take(self, rows: Array) -> "_Features":
        return _Features(self.embeddings[rows], self.columns[rows])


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
        sites = [without_wild(site) for site in sites]
        self._reading = reading
        self._uniform = uniform
        self._schema = _schema_of(sites, classes, multi_label, reading)

        by_site = [self._features(site) for site in sites]
        features = _Features(*map(np.concatenate, zip(*by_site, strict=True)))
        targets = np.concatenate([site.targets(classes) for site in sites])
        fold_of = np.concatenate([folds(site.targets(classes)) for site in sites])
        self._best = self._best_candidate(features, targets, fold_of)
        self._candidates = _Candidates(self._schema, features, targets, uniform)

    def decisions(self, samples: Samples) -> Array:
        features = self._features(samples)
        batches = chunks.batches(len(samples), 4 * len(self._schema.classes))
        return np.concatenate(
            [self._candidates.decisions(features.take(rows))[self._best] for rows in batches]
        )

    def _best_candidate(self, features: _Features, targets: Array, fold_of: Array) -> int:
        hits = []
        for fold in range(FOLDS):
            held_out = fold_of == fold
            if not 0 < held_out.sum() < len(held_out):
                continue
            rows = chunks.some(np.flatnonzero(held_out), 4 * targets.shape[1])
            training = features.take(~held_out)
            fitted = _Candidates(self._schema, training, targets[~held_out], self._uniform)
            candidates = fitted.decisions(features.take(rows))
            hits.append([metrics.hits(targets[rows], decisions) for decisions in candidates])
        if not hits:
            return 0

        right = np.concatenate(hits, axis=1).astype(int)
        changes = right - right[0]
        has_signals = any(shape.kind == "signal" for shape in self._schema.modalities.values())
        margin = 2 * MARGIN if has_signals else MARGIN
        return int(np.argmax(changes.sum(axis=1) - margin * np.abs(changes).sum(axis=1) ** 0.5))

    def _features(self, samples: Samples) -> _Features:
        inputs = Inputs(samples, self._schema, self._reading)
        embeddings = []
        columns = [np.empty((len(samples), 0), "f4")]
        for name, shape in self._schema.modalities.items():
            present = inputs.present(name)[:, None]
            embeddings.append(np.where(present, inputs.embeddings(name), np.nan))
            if shape.kind == "table":
                columns.append(inputs.columns(name))
        return _Features(np.hstack(embeddings), np.hstack(columns))


class _Candidates:
    """The usual learner and its challengers, all fitted to the same samples."""

    def __init__(self, schema: Schema, features: _Features, targets: Array, uniform: bool) -> None:
        labels = self._labels = schema.labelling
        self._seen = targets.sum(axis=0) > 0
        self._never_none = bool(np.mean(~targets.any(axis=1)) < SELDOM)
        log_prior = labels.log_prior(targets)
        self._prior = np.zeros_like(log_prior) if uniform else log_prior
        self._ends = np.cumsum([shape.size for shape in schema.modalities.values()])[:-1]

        self._discriminants = [
            Discriminant.fit(embeddings[present], targets[present], labels)
            for embeddings, present in self._by_modality(features)
        ]
        self._trees = None
        if features.columns.size:
            self._trees = Trees.extra(features.columns, targets, TREES)
        scale = frame.moments(features.embeddings)
        self._scale = scale.but(variance=frame.floored(scale.variance))
        standardised = frame.standardise(features.embeddings, self._scale)
        self._joint = _joint_discriminants(standardised, targets, labels, self._prior)

    def decisions(self, features: _Features) -> list[Array]:
        """The decisions of each candidate, the usual one first."""
        total = np.zeros((len(features.columns), len(self._seen)))
        count = np.zeros((len(features.columns), 1))
        for discriminant, (embeddings, present) in zip(
            self._discriminants, self._by_modality(features), strict=True
        ):
            total += present[:, None] * discriminant.apply(np.nan_to_num(embeddings))
            count += present[:, None]
        separate = total / np.maximum(count, 1) + self._prior

        trees = separate
        if self._trees:
            trees = self._labels.logits(self._trees.apply(features.columns), LEAST_VOTE)
        standardised = frame.standardise(features.embeddings, self._scale)
        joint = [standardised @ weights.T + bias for weights, bias in self._joint]
        candidates = [trees + BESIDE_TREES * separate, trees, separate, *joint]
        return [self._decide(logits) for logits in candidates]

    def _decide(self, logits: Array) -> Array:
        logits = np.where(self._seen, logits, -np.inf)
        decisions = np.zeros(logits.shape, bool) if self._labels.exclusive else logits > 0
        decisions[np.arange(len(logits)), logits.argmax(axis=1)] |= self._never_none
        return decisions

    def _by_modality(self, features: _Features) -> list[tuple[Array, Array]]:
        """Each modality's embeddings, and which samples have it."""
        blocks = np.split(features.embeddings, self._ends, axis=1)
        return [(block, ~np.isnan(block[:, 0])) for block in blocks]


def _joint_discriminants(
    features: Array, targets: Array, labels: Labelling, prior: Array
) -> list[tuple[Array, Array]]:
    """Weights and biases for each shrinkage. With several labels they are ridge regressions.

    With covariance = A'A for orthogonal rows A, (A'A + s I)^-1 = (I - A' (AA' + s I)^-1 A) / s.
    """
    counts = targets.sum(axis=0)
    means = (sparse.csr_array(targets).T @ features / np.maximum(counts, 1)[:, None]).astype("f4")
    if labels.exclusive:
        features -= means[targets.argmax(axis=1)]
    if len(features) < features.shape[1]:
        _, vectors = eigh(features @ features.T, driver="evd")
        axes = vectors.T @ features / len(features) ** 0.5
    else:
        values, vectors = eigh(features.T @ features / len(features), driver="evd")
        axes = (vectors * np.sqrt(values.clip(0))).T

    fitted = []
    for shrinkage in SHRINKAGES:
        weights = (means - means @ axes.T / ((axes**2).sum(axis=1) + shrinkage) @ axes) / shrinkage
        if labels.exclusive:
            fitted.append((weights, prior - (weights * means).sum(axis=1) / 2))
        else:
            shares = counts / len(features)
            fitted.append((weights * shares[:, None], shares - 0.5))
    return fitted


def _schema_of(
    sites: Sequence[Samples], classes: list[str], multi_label: bool, reading: Reading
) -> Schema:
    """A schema with these samples' own scales."""
    by_modality: dict[str, list[Column]] = {}
    for site in sites:
        for name, column in site.columns.items():
            if column.present.any():
                by_modality.setdefault(name, []).append(column)

    shapes: dict[str, Shape] = {}
    moments = {}
    for name, columns in sorted(by_modality.items()):
        shape = united([{name: embedders.describe(column, reading)} for column in columns])[name]
        width = frame.TABLE_WIDTH if shape.kind == "table" else shape.width
        shapes[name] = shape.but(frame_width=min(width, WIDEST // len(by_modality)))
        if shape.channels:
            aligned = [column.aligned(shape) for column in columns]
            readings = (column.readings(np.flatnonzero(column.present)) for column in aligned)
            moments[name] = frame.pool([*map(frame.moments, readings)]).but(limit=frame.LIMIT)
    return Schema(classes=classes, multi_label=multi_label, modalities=shapes, moments=moments)
