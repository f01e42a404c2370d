"""Samples as the arrays that encoders read, each made when first needed."""

import tempfile
from dataclasses import dataclass, field

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.images import read_pixels
from fedsift.data.samples import Column, Samples, resample
from fedsift.models.embedders import embed
from fedsift.models.probe import narrowed
from fedsift.schema import tables
from fedsift.schema.frame import coordinates, standardise
from fedsift.values import Moments, Reading, Schema


@dataclass
class Inputs:
    """Every array has a row for each sample, with zeros where the sample lacks the modality."""

    samples: Samples
    schema: Schema
    reading: Reading
    scales: dict[str, Moments]
    made_up: bool = False
    _made: dict[tuple[str, str | int], Array] = field(default_factory=dict, init=False)
    _columns: dict[str, Column] = field(default_factory=dict, init=False)

    def of(self, samples: Samples, made_up: bool = False) -> "Inputs":
        """Other samples, read in the same way."""
        return Inputs(samples, self.schema, self.reading, self.scales, made_up)

    def present(self, modality: str) -> Array:
        return self.column(modality).present

    def categories(self, modality: str) -> Array:
        """Which channels stand for a category."""
        return np.array(
            [bool(tables.category_of(c)) for c in self.schema.modalities[modality].channels]
        )

    def columns(self, modality: str) -> Array:
        """A table's columns, standardised."""
        shape, moments = self.schema.modalities[modality], self.schema.moments.get(modality)
        if (modality, "columns") not in self._made:
            made = embed(self.column(modality), shape, moments, self.reading)
            self._made[modality, "columns"] = made
        return self._made[modality, "columns"]

    def embeddings(self, modality: str) -> Array:
        """In the frame's space, if the run has one."""
        shape, moments = self.schema.modalities[modality], self.schema.moments.get(modality)
        if (modality, "embeddings") not in self._made:
            made = embed(self.column(modality), shape, moments, self.reading, self.made_up)
            if shape.frame_width:
                made = standardise(made, self.schema.wide.get(modality))
                made = (narrowed if shape.probed else coordinates)(made, shape)
                made = made * self.present(modality)[:, None]
            self._made[modality, "embeddings"] = made
        return self._made[modality, "embeddings"]

    def features(self, modality: str) -> Array:
        """Embeddings, standardised over the federation."""
        if (modality, "features") not in self._made:
            features = standardise(self.embeddings(modality), self.scales.get(modality))
            self._made[modality, "features"] = features * self.present(modality)[:, None]
        return self._made[modality, "features"]

    def raw(self, modality: str, rows: Array, side: int) -> Array:
        """(n, channels, time) for a signal, (n, 3, side, side) for an image, else features."""
        kind = self.schema.modalities[modality].kind
        if kind not in ("signal", "image"):
            return self.features(modality)[rows]
        if (modality, side) not in self._made:
            made = self._signals(modality) if kind == "signal" else self._pixels(modality, side)
            self._made[modality, side] = made
        batch = np.asarray(self._made[modality, side][rows])
        if kind == "signal":
            return batch
        return (batch.astype("f4") / 64 - 2) * self.present(modality)[rows, None, None, None]

    def column(self, modality: str) -> Column:
        if modality not in self._columns:
            shape, column = self.schema.modalities[modality], self.samples.columns.get(modality)
            column = column or Column(shape.kind, np.full(len(self.samples), None))
            self._columns[modality] = column.aligned(shape)
        return self._columns[modality]

    def _signals(self, modality: str) -> Array:
        shape, column = self.schema.modalities[modality], self.column(modality)
        signals = np.zeros((len(self.samples), len(shape.channels), shape.length), "f4")
        for row in np.flatnonzero(column.present):
            signal = standardise(column.values[row], self.schema.moments.get(modality))
            signals[row] = resample(signal, shape.length).T
        return signals

    def _pixels(self, modality: str, side: int) -> Array:
        """Decoded once into a nameless file, so that memory does not grow with the images."""
        column = self.column(modality)
        with tempfile.TemporaryFile() as file:
            pixels = np.memmap(file, "u1", "w+", shape=(len(self.samples), 3, side, side))
        for row in np.flatnonzero(column.present):
            pixels[row] = read_pixels(column.values[row], side).transpose(2, 0, 1)
        return pixels
