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
from fedsift.data.samples import Samples
from fedsift.data.splits import FOLDS, folds
from fedsift.maths import metrics
from fedsift.maths.labelling import SELDOM, Labelling
from fedsift.models import embedders
from fedsift.models.discriminant import Discriminant
from fedsift.models.inputs import Inputs
from fedsift.models.trees import BESIDE_TREES, Trees
from fedsift.schema import frame
from fedsift.schema.agreement import united
from fedsift.values import Reading, Schema, Shape

SHRINKAGES = (0.1, 1.0, 10.0)
"""Added to the variance of each standardised dimension."""
WIDEST = 2048
"""Of all modalities together. Past it, each is projected."""
MARGIN = 1.5
"""Standard errors by which a challenger must win, in a sign test. With signals it is twice that,
since neighbouring windows are right or wrong together."""


class _Read(NamedTuple):
    embeddings: Array
    """All modalities side by side, with NaN for a missing one."""
    columns: Array
    """All tables side by side."""

    def take(self, rows: Array) -> "_Read":
        return _Read(self.embeddings[rows], self.columns[rows])


class Alone:
    def __init__(
        self,
        sites: Sequence[Samples],
        classes: list[str],
        multi_label: bool,
        reading: Reading,
        uniform: bool,
    ) -> None:
        """`sites` are training samples. From more than one site, this is the pooled yardstick."""
        sites, self._reading = [without_wild(site) for site in sites], reading
        self._schema = schema = _own_schema(sites, classes, multi_label, reading)
        read = _Read(*map(np.concatenate, zip(*map(self._read, sites), strict=True)))
        targets = np.concatenate([site.targets(classes) for site in sites])
        fold, hits = np.concatenate([folds(site.targets(classes)) for site in sites]), []
        for held in (fold == each for each in range(FOLDS)):
            if 0 < held.sum() < len(held):
                rows = chunks.some(np.flatnonzero(held), 4 * len(classes))
                fitted = _Candidates(schema, read.take(~held), targets[~held], uniform)
                hits.append(
                    [metrics.hits(targets[rows], d) for d in fitted.decisions(read.take(rows))]
                )
        right = np.concatenate(hits, axis=1).astype(int) if hits else np.zeros((1, 0))
        margin = MARGIN * (1 + any(shape.kind == "signal" for shape in schema.modalities.values()))
        changes = right - right[0]
        self._best = int(
            np.argmax(changes.sum(axis=1) - margin * np.abs(changes).sum(axis=1) ** 0.5)
        )
        self._fitted = _Candidates(schema, read, targets, uniform)

    def decisions(self, samples: Samples) -> Array:
        read, batches = (
            self._read(samples),
            chunks.batches(len(samples), 4 * len(self._schema.classes)),
        )
        return np.concatenate([self._fitted.decisions(read.take(b))[self._best] for b in batches])

    def _read(self, samples: Samples) -> _Read:
        inputs, shapes = Inputs(samples, self._schema, self._reading, {}), self._schema.modalities
        each = [np.where(inputs.present(m)[:, None], inputs.embeddings(m), np.nan) for m in shapes]
        tables = [inputs.columns(m) for m in shapes if shapes[m].kind == "table"]
        return _Read(np.hstack(each), np.hstack([np.empty((len(samples), 0), "f4"), *tables]))


class _Candidates:
    def __init__(self, schema: Schema, read: _Read, targets: Array, uniform: bool) -> None:
        self._labels, self._seen = schema.labelling, targets.sum(axis=0) > 0
        self._never_none = bool(np.mean(~targets.any(axis=1)) < SELDOM)
        self._prior = self._labels.log_prior(targets) * (not uniform)
        self._ends = np.cumsum([shape.size for shape in schema.modalities.values()])[:-1]
        self._each = [
            Discriminant.fit(points[has], targets[has], self._labels)
            for points, has in self._modalities(read)
        ]
        self._trees = Trees.extra(read.columns, targets, 50) if read.columns.size else None
        known = frame.moments(read.embeddings)
        self._scale = known.but(variance=frame.floored(known.variance))
        features = frame.standardise(read.embeddings, self._scale)
        self._joint = _joint(features, targets, self._labels, self._prior)

    def decisions(self, read: _Read) -> list[Array]:
        """Of each candidate, the usual one first."""
        labels = self._labels
        total, count = (
            np.zeros((len(read.columns), len(self._seen))),
            np.zeros((len(read.columns), 1)),
        )
        for fitted, (points, has) in zip(self._each, self._modalities(read), strict=True):
            total += (
                has[:, None] * fitted.scores(np.nan_to_num(points), labels)[:, : len(self._seen)]
            )
            count += has[:, None]
        separate = total / np.maximum(count, 1) + self._prior
        trees = self._trees.logits(read.columns, labels) if self._trees else separate
        features = frame.standardise(read.embeddings, self._scale)
        joint = [features @ weights.T + bias for weights, bias in self._joint]
        return [
            self._decide(each)
            for each in (trees + BESIDE_TREES * separate, trees, separate, *joint)
        ]

    def _decide(self, logits: Array) -> Array:
        logits = np.where(self._seen, logits, -np.inf)
        decisions = np.zeros(logits.shape, bool) if self._labels.exclusive else logits > 0
        decisions[np.arange(len(logits)), logits.argmax(axis=1)] |= self._never_none
        return decisions

    def _modalities(self, read: _Read) -> list[tuple[Array, Array]]:
        return [(each, ~np.isnan(each[:, 0])) for each in np.split(read.embeddings, self._ends, 1)]


def _joint(
    features: Array, targets: Array, labels: Labelling, prior: Array
) -> list[tuple[Array, Array]]:
    """Weights and biases for each shrinkage. With several labels they are ridge regressions.

    With covariance = A'A for orthogonal rows A, (A'A + s I)^-1 = (I - A' (AA' + s I)^-1 A) / s.
    """
    counts, found = targets.sum(axis=0), []
    means = (sparse.csr_array(targets).T @ features / np.maximum(counts, 1)[:, None]).astype("f4")
    if labels.exclusive:
        features -= means[targets.argmax(axis=1)]
    if len(features) < features.shape[1]:
        axes = eigh(features @ features.T, driver="evd")[1].T @ features / len(features) ** 0.5
    else:
        values, vectors = eigh(features.T @ features / len(features), driver="evd")
        axes = (vectors * np.sqrt(values.clip(0))).T
    for shrinkage in SHRINKAGES:
        weights = (means - means @ axes.T / ((axes**2).sum(axis=1) + shrinkage) @ axes) / shrinkage
        if labels.exclusive:
            found.append((weights, prior - (weights * means).sum(axis=1) / 2))
        else:
            shares = counts / len(features)
            found.append((weights * shares[:, None], shares - 0.5))
    return found


def _own_schema(
    sites: Sequence[Samples], classes: list[str], multi_label: bool, reading: Reading
) -> Schema:
    shapes: dict[str, Shape] = {}
    moments = {}
    for name in sorted({m for site in sites for m, c in site.columns.items() if c.present.any()}):
        columns = [site.columns[name] for site in sites if name in site.columns]
        columns = [column for column in columns if column.present.any()]
        shapes |= united([{name: embedders.describe(c, reading)} for c in columns])
        columns = [column.aligned(shapes[name]) for column in columns]
        if columns[0].channels:
            each = [frame.moments(c.readings(np.flatnonzero(c.present))) for c in columns]
            moments[name] = frame.pool(each).but(limit=frame.LIMIT)
    for name, shape in shapes.items():
        usual = frame.TABLE_WIDTH if shape.kind == "table" else shape.width
        shapes[name] = shape.but(frame_width=min(usual, WIDEST // len(shapes)))
    return Schema(classes=classes, multi_label=multi_label, modalities=shapes, moments=moments)
