"""The yardstick: what a competent user gets from labelled samples in one place, with no federation.

The candidates are a linear discriminant on all modalities' embeddings at four strengths of
shrinkage, and for tables also extra trees and the mean of both. The one with the least squared
error on three held-out stretches of each class is fitted to everything. The scales are its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from fedsift import chunks, frame
from fedsift.data.outliers import without_wild
from fedsift.data.samples import Samples
from fedsift.data.splits import FOLDS, folds
from fedsift.labelling import Labelling
from fedsift.models import embedders
from fedsift.models.inputs import Inputs
from fedsift.models.trees import Trees
from fedsift.protocol import Reading, Schema, Shape
from fedsift.records import Array

SHRINKAGES = (0.1, 0.01, 1.0, 10.0)
"""Added to the variance of each standardised dimension. Of equals, the first wins."""
WIDEST = 2048
"""Of all modalities together. Past it, each is projected."""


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
        self._schema = _own_schema(sites, classes, multi_label, reading)
        labels, read = self._schema.labelling, [self._read(site) for site in sites]
        targets = np.concatenate([site.targets(classes) for site in sites])
        features = np.concatenate([each for each, _ in read])
        tables = np.concatenate([each for _, each in read])
        variances = np.nanvar(features, axis=0)
        self._centre, self._unit = np.nanmean(features, axis=0), np.sqrt(frame.floored(variances))
        features = self._scaled(features)
        self._never_none = bool(targets.any(axis=1).all())

        def fit(rows: Array) -> _Candidates:
            trees = Trees.extra(tables[rows], targets[rows], 50) if tables.size else None
            return _Candidates(
                labels, _linear(features[rows], targets[rows], labels, uniform), trees
            )

        fold = np.concatenate([folds(site.targets(classes)) for site in sites])
        errors = np.zeros(len(SHRINKAGES) + 2)
        for held in (fold == each for each in range(FOLDS)):
            if 0 < held.sum() < len(held):
                rows, fitted = chunks.some(np.flatnonzero(held), 4 * len(classes)), fit(~held)
                for index in range(len(errors)):
                    found = fitted.probabilities(index, features[rows], tables[rows])
                    errors[index] += ((found - targets[rows]) ** 2).sum()
        self._best, self._fitted = int(errors.argmin()), fit(np.ones(len(fold), bool))

    def decisions(self, samples: Samples) -> Array:
        features, tables = self._read(samples)
        features, decisions = self._scaled(features), []
        for rows in chunks.batches(len(samples), len(self._schema.classes)):
            found = self._fitted.probabilities(self._best, features[rows], tables[rows])
            decisions.append(self._schema.labelling.decide(found))
            decisions[-1][np.arange(len(rows)), found.argmax(axis=1)] |= self._never_none
        return np.concatenate(decisions)

    def _read(self, samples: Samples) -> tuple[Array, Array]:
        """All embeddings side by side, with NaN for a missing modality; and all tables' columns."""
        inputs, shapes = Inputs(samples, self._schema, self._reading, {}), self._schema.modalities
        features = [
            np.where(inputs.present(m)[:, None], inputs.embeddings(m), np.nan) for m in shapes
        ]
        tables = [inputs.columns(m) for m in shapes if shapes[m].kind == "table"]
        return np.hstack(features), np.hstack([np.empty((len(samples), 0), "f4"), *tables])

    def _scaled(self, features: Array) -> Array:
        return np.nan_to_num((features - self._centre) / self._unit).astype("f4")


@dataclass(frozen=True)
class _Candidates:
    labels: Labelling
    linear: list[tuple[Array, Array]]
    trees: Trees | None

    def probabilities(self, index: int, features: Array, tables: Array) -> Array:
        """Of one of the linear models; or after them, of the trees, and of trees and the first."""
        if index >= len(self.linear):
            first = self.probabilities(0, features, tables)
            votes = self.trees.votes(tables) if self.trees else first
            return votes if index == len(self.linear) else (votes + first) / 2
        weights, bias = self.linear[index]
        scores = features @ weights.T + bias
        return self.labels.probabilities(scores) if self.labels.exclusive else scores.clip(0, 1)


def _linear(
    features: Array, targets: Array, labels: Labelling, uniform: bool
) -> list[tuple[Array, Array]]:
    """Weights and biases for each shrinkage. With several labels they are ridge regressions.

    With covariance = A'A for orthogonal rows A, (A'A + s I)^-1 = (I - A' (AA' + s I)^-1 A) / s.
    """
    counts, centre = targets.sum(axis=0), features.mean(axis=0)
    features = features - centre
    means = (sparse.csr_array(targets).T @ features / np.maximum(counts, 1)[:, None]).astype("f4")
    if labels.exclusive:
        features = features - means[targets.argmax(axis=1)]
    if len(features) < features.shape[1]:
        axes = eigh(features @ features.T, driver="evd")[1].T @ features / len(features) ** 0.5
    else:
        values, vectors = eigh(features.T @ features / len(features), driver="evd")
        axes = (vectors * np.sqrt(values.clip(0))).T
    shares, found = counts / len(features), []
    prior = np.where(counts > 0, 0 if uniform else np.log(shares + 1e-12), -1e9)
    for shrinkage in SHRINKAGES:
        weights = (means - means @ axes.T / ((axes**2).sum(axis=1) + shrinkage) @ axes) / shrinkage
        if labels.exclusive:
            bias = prior - (weights * means).sum(axis=1) / 2
        else:
            weights, bias = weights * shares[:, None], shares
        found.append((weights, (bias - weights @ centre).astype("f4")))
    return found


def _own_schema(
    sites: Sequence[Samples], classes: list[str], multi_label: bool, reading: Reading
) -> Schema:
    shapes: dict[str, Shape] = {}
    moments = {}
    for name in sorted({m for site in sites for m, c in site.columns.items() if c.present.any()}):
        columns = [site.columns[name] for site in sites if name in site.columns]
        columns = [column for column in columns if column.present.any()]
        shapes[name] = embedders.describe(columns[0], reading)
        if columns[0].channels:
            each = [frame.moments(c.readings(np.flatnonzero(c.present))) for c in columns]
            moments[name] = frame.pool(each).but(limit=frame.LIMIT)
    for name, shape in shapes.items():
        usual = frame.TABLE_WIDTH if shape.kind == "table" else shape.width
        shapes[name] = shape.but(frame_width=min(usual, WIDEST // len(shapes)))
    return Schema(classes=classes, multi_label=multi_label, modalities=shapes, moments=moments)
