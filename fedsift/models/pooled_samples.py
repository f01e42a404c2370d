"""Training samples in one place, as the features that the usual tools take."""

from collections.abc import Sequence

import numpy as np

from fedsift.common.records import Array
from fedsift.data.checks.outliers import without_wild
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.models import embedders
from fedsift.models.inputs import Inputs
from fedsift.models.tools import Features
from fedsift.schema import frame
from fedsift.schema.agreement import united
from fedsift.values import Reading, Schema, Shape

WIDEST = 2048
"""Of all modalities' embeddings together. Past it, each is projected."""


class PooledSamples:
    def __init__(
        self, sites: Sequence[Samples], classes: list[str], multi_label: bool, reading: Reading
    ) -> None:
        ordered = (site.take(site.in_content_order(np.arange(len(site)))) for site in sites)
        self.sites = [without_wild(site) for site in ordered]
        self._reading = reading
        self.schema = _schema_of(self.sites, classes, multi_label, reading)
        embeddings, wide, cells = zip(*map(self.features_of, self.sites), strict=True)
        self.features = Features(_stacked(embeddings), _stacked(wide), np.concatenate(cells))

    def features_of(self, samples: Samples) -> Features:
        inputs = Inputs(samples, self.schema, self._reading)
        features = Features([], [], np.empty((len(samples), 0), "f4"))
        for name, shape in self.schema.modalities.items():
            present = inputs.present(name)[:, None]
            features.embeddings.append(np.where(present, inputs.embeddings(name), np.nan))
            if shape.wide_width:
                features.wide.append(np.where(present, inputs.wide(name), np.nan))
            elif shape.kind == "table":
                features.wide.append(features.embeddings[-1])
            if shape.kind == "table":
                features = features._replace(cells=np.c_[features.cells, inputs.cells(name)])
        return features


def _stacked(by_site: Sequence[list[Array]]) -> list[Array]:
    return [np.concatenate(blocks) for blocks in zip(*by_site, strict=True)]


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
        width = min(shape.width, WIDEST // len(by_modality))
        shapes[name] = frame.framed(shape, len(by_modality)).but(frame_width=width)
        if shape.channels:
            aligned = [column.aligned(shape) for column in columns]
            readings = (column.readings(np.flatnonzero(column.present)) for column in aligned)
            moments[name] = frame.pool([*map(frame.moments, readings)]).but(limit=frame.LIMIT)
    return Schema(classes=classes, multi_label=multi_label, modalities=shapes, moments=moments)
