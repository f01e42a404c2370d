"""Samples as the arrays that models read, each made when first needed."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.columns import Column, resample
from fedsift.data.formats.images import read_pixels
from fedsift.data.samples import Samples
from fedsift.models import layers
from fedsift.models.embedders import embed, standardised_signals
from fedsift.models.embedding import Embedding, embedding_of
from fedsift.schema.frame import standardise, with_gaps
from fedsift.values import Moments, Reading, Schema


@dataclass
class Inputs:
    """Every array has a row for each sample, with zeros where the sample lacks the modality."""

    samples: Samples
    schema: Schema
    reading: Reading
    scales: dict[str, Moments] = field(default_factory=dict)
    """Of each modality's embeddings, over the federation."""
    saved: dict[str, Embedding] = field(default_factory=dict)
    """A saved model's embeddings. In a run, they follow from the schema."""
    _arrays: dict[tuple[str, str | int], Array] = field(default_factory=dict, init=False)
    _columns: dict[str, Column] = field(default_factory=dict, init=False)

    def of(self, samples: Samples) -> "Inputs":
        """Other samples, read in the same way."""
        return replace(self, samples=samples)

    @property
    def targets(self) -> Array:
        return self.samples.targets(self.schema.classes)

    @property
    def truth(self) -> Array:
        """What is to be predicted: the targets, or else the outcomes."""
        return self.samples.truth if self.reading.task else self.targets

    @property
    def score_count(self) -> int:
        """How many scores an expert gives for a sample: one for each class, or else one."""
        return 1 if self.reading.task else len(self.schema.classes)

    def embedding(self, modality: str) -> Embedding:
        keeps_tails = self.reading.task == "anomaly"
        return self.saved.get(modality) or embedding_of(self.schema, modality, keeps_tails)

    def column(self, modality: str) -> Column:
        """The values as they were read, with the schema's channels."""
        if modality not in self._columns:
            shape = self.schema.modalities[modality]
            absent = Column(shape.kind, np.full(len(self.samples), None))
            self._columns[modality] = self.samples.columns.get(modality, absent).aligned(shape)
        return self._columns[modality]

    def values(self, modality: str) -> Array:
        """The same of a table, as an array even if no sample has it."""
        column, width = self.column(modality), len(self.schema.modalities[modality].channels)
        return column.values if column.dense else np.full((len(self.samples), width), np.nan, "f4")

    def present(self, modality: str) -> Array:
        return self.column(modality).present

    def patients(self, modality: str) -> Array:
        """Whom each sample is of, as far as this modality goes."""
        return self.samples.patients(self.schema.modalities[modality].kind)

    def headcount(self, modality: str) -> int:
        return len(np.unique(self.patients(modality)[self.present(modality)]))

    def fewest(self, modality: str) -> int:
        return self.reading.fewest(self.schema.modalities[modality].kind)

    def columns(self, modality: str) -> Array:
        """A table's columns, standardised."""
        return self._once(modality, "columns", lambda: self._embedded(modality))

    def cells(self, modality: str) -> Array:
        """The same, with NaN for what is missing."""
        column = self.column(modality)
        if not column.dense:  # no sample has it
            return np.full_like(self.columns(modality), np.nan)
        scale = self.schema.moments.get(modality)
        return self._once(modality, "cells", lambda: with_gaps(column.values, scale))

    def wide(self, modality: str) -> Array:
        """The wide features: a table's columns, or what a signal's wide bank gives."""
        bank = self.embedding(modality).wide_bank
        if bank is None:
            return self.columns(modality)

        def compute() -> Array:
            values, scale = self.column(modality).values, self.schema.moments.get(modality)
            features = np.zeros((len(values), bank.width), "f4")
            present = np.flatnonzero(self.present(modality))
            for batch in chunks.batches(len(present), bank.width):
                rows = present[batch]
                features[rows] = bank.embed(standardised_signals(values[rows], scale))
            return features

        return self._once(modality, "wide", compute)

    def embeddings(self, modality: str) -> Array:
        """The embeddings, in the frame's space if the run has one."""

        def compute() -> Array:
            values = layers.apply(self.embedding(modality).layers, self._embedded(modality))
            values[~self.present(modality)] = 0
            return values

        return self._once(modality, "embeddings", compute)

    def features(self, modality: str) -> Array:
        """The embeddings, standardised over the federation."""

        def compute() -> Array:
            values = standardise(self.embeddings(modality), self.scales.get(modality))
            return values * self.present(modality)[:, None]

        return self._once(modality, "features", compute)

    def raw(self, modality: str, rows: Array, side: int) -> Array:
        """(n, channels, time) for a signal, (n, 3, side, side) for an image, else features."""
        kind = self.schema.modalities[modality].kind
        if kind == "signal":
            return self._once(modality, "signals", lambda: self._signals(modality))[rows]
        if kind == "image":
            pixels = self._once(modality, side, lambda: self._pixels(modality, side))[rows]
            scaled = np.asarray(pixels, "f4") / 64 - 2
            return scaled * self.present(modality)[rows, None, None, None]
        return self.features(modality)[rows]

    def _once(self, modality: str, kind: str | int, compute: Callable[[], Array]) -> Array:
        if (modality, kind) not in self._arrays:
            self._arrays[modality, kind] = compute()
        return self._arrays[modality, kind]

    def _embedded(self, modality: str) -> Array:
        shape = self.schema.modalities[modality]
        moments = self.schema.moments.get(modality)
        bank = self.embedding(modality).bank
        return embed(self.column(modality), shape, moments, self.reading, bank)

    def _signals(self, modality: str) -> Array:
        shape = self.schema.modalities[modality]
        column = self.column(modality)
        signals = np.zeros((len(self.samples), len(shape.channels), shape.length), "f4")
        for row in np.flatnonzero(column.present):
            signal = standardise(column.values[row], self.schema.moments.get(modality))
            signals[row] = resample(signal, shape.length).T
        return signals

    def _pixels(self, modality: str, side: int) -> Array:
        """Decode the images into a nameless file, so that memory does not grow with them."""
        column = self.column(modality)
        with tempfile.TemporaryFile() as file:
            pixels = np.memmap(file, "u1", "w+", shape=(len(self.samples), 3, side, side))
        for row in np.flatnonzero(column.present):
            pixels[row] = read_pixels(column.values[row], side).transpose(2, 0, 1)
        return pixels


def no_inputs(
    schema: Schema, reading: Reading, modalities: list[str], scales: dict[str, Moments]
) -> Inputs:
    """The inputs of a site that has these modalities, and no samples."""
    columns = {name: Column(schema.modalities[name].kind, np.full(0, None)) for name in modalities}
    return Inputs(Samples("", [], [], columns), schema, reading, scales)
