"""Running a modality's frozen embedder: on each sample once, then from a cache on disk."""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.errors import UserError
from fedsift.models.bank import ConvolutionBank, bank_for
from fedsift.models.cache import Cache
from fedsift.schema.frame import standardise
from fedsift.values import Kind, Moments, Reading, Shape

FEWEST_CACHED = 4
"""Fewer signals than this at a time come from a stream, which must not fill the disk."""


class Embedder(Protocol):
    @property
    def identity(self) -> str:
        """Equal at two sites exactly when weights and preprocessing are."""

    @property
    def width(self) -> int: ...

    @property
    def batch(self) -> int: ...

    def embed(self, values: Sequence[Any]) -> Array: ...


def describe(column: Column, reading: Reading) -> Shape:
    """The column's shape, with its embedder's identity. A table is its own embedding."""
    shape = column.shape()
    if shape.kind == "table":
        return shape.but(width=len(shape.channels))
    embedder = _embedder(shape, reading)
    return shape.but(embedder=embedder.identity, width=embedder.width)


def embed(
    column: Column,
    shape: Shape,
    moments: Moments | None,
    reading: Reading,
    bank: ConvolutionBank | None = None,
) -> Array:
    """(n, width), with zeros for samples that lack the modality."""
    embeddings = np.zeros((len(column.values), shape.width), "f4")
    rows = np.flatnonzero(column.present).tolist()
    if not rows:
        return embeddings
    if shape.kind == "table":
        return standardise(column.values, moments)

    def compute(embedder: Embedder, batch: list[int]) -> None:
        values = [column.values[row] for row in batch]
        if shape.kind == "signal":
            values = standardised_signals(values, moments)
        embeddings[batch] = embedder.embed(values)
        if not np.isfinite(embeddings[batch]).all():
            raise UserError("The embedder gave NaN or infinity. Try precision=float32.")

    if shape.kind == "signal" and len(rows) < FEWEST_CACHED:
        compute(_checked(shape, reading, bank), rows)
        return embeddings

    method = f"{shape.embedder} {reading.precision}".encode() + (moments.pack() if moments else b"")
    keys = {row: hashlib.sha256(method + column.digests[row]).digest()[:20] for row in rows}
    with Cache() as cached:
        missing = []
        for row, key in keys.items():
            vector = cached.get(key, shape.width)
            if vector is None:
                missing.append(row)
            else:
                embeddings[row] = vector
        if missing:
            embedder = _checked(shape, reading, bank)
            for start in range(0, len(missing), embedder.batch):
                batch = missing[start : start + embedder.batch]
                compute(embedder, batch)
                cached.put({keys[row]: embeddings[row] for row in batch})
            cached.trim(in_use=embeddings.nbytes)
    return embeddings


def standardised_signals(signals: Sequence[Array] | Array, moments: Moments | None) -> list[Array]:
    """Signals of any lengths, standardised in one call."""
    if not len(signals):
        return []
    ends = np.cumsum([len(signal) for signal in signals])
    return np.split(standardise(np.concatenate(signals), moments), ends[:-1])


def check_identity(embedder: Embedder, shape: Shape, reading: Reading) -> None:
    if embedder.identity != shape.embedder:
        name = reading.embedders.get(shape.kind, "for signals")
        raise UserError(
            f"The embedder {name} is not the one that the run used. Restore it. A model of format"
            " 1 needs that run's version of transformers too."
        )


def _checked(shape: Shape, reading: Reading, bank: ConvolutionBank | None) -> Embedder:
    embedder = bank or _embedder(shape, reading)
    check_identity(embedder, shape, reading)
    return embedder


def _embedder(shape: Shape, reading: Reading) -> Embedder:
    if shape.kind == "signal":
        return bank_for(len(shape.channels))
    return _pretrained(shape.kind, reading.embedders[shape.kind], reading.precision, reading.rules)


@cache
def _pretrained(kind: Kind, name: str, precision: str, rules: int) -> Embedder:
    require("torch", f"Embedding {kind} data")
    from fedsift.models.pretrained import Pretrained

    return Pretrained(kind, name, precision == "auto", rules)
