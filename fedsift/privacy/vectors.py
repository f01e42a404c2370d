"""Named arrays as one vector of integers that wrap around, so that masks can cancel exactly."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array

Key = tuple[str, str]
"""A modality, or "" for the whole site, and what is summed."""
Arrays = dict[Key, Array]


class Field(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    """Only the total must fit into these, with its sign. What is added on the way may wrap."""
    step: float | Array = 1.0
    """What one level is worth."""


class Format:
    """Vectors are uint64, of which only each field's own bits count."""

    def __init__(self, fields: Mapping[Key, Field]) -> None:
        self.fields, self._spans, self.length = dict(fields), {}, 0
        for key, field in fields.items():
            self._spans[key] = slice(self.length, self.length + math.prod(field.shape))
            self.length = self._spans[key].stop
        self.size = sum(map(_bytes, fields.values()))

    def encode(self, arrays: Arrays) -> Array:
        """A field that is not given is zero."""
        levels = np.zeros(self.length, "i8")
        for key, values in arrays.items():
            exact = np.reshape(values, self.fields[key].shape) / self.fields[key].step
            levels[self._spans[key]] = np.rint(exact).clip(-(2.0**62), 2.0**62).ravel()
        return levels.view("u8")

    def decode(self, vector: Array) -> Arrays:
        found = {}
        for key, (shape, bits, step) in self.fields.items():
            signed = (vector[self._spans[key]] << np.uint64(64 - bits)).view("i8") >> (64 - bits)
            found[key] = signed.reshape(shape).astype("f8") * step
        return found

    def pack(self, vector: Array) -> bytes:
        pieces = []
        for key, field in self.fields.items():
            octets = vector[self._spans[key]].astype(">u8").view("u1").reshape(-1, 8)
            pieces.append(np.packbits(np.unpackbits(octets, axis=1)[:, -field.bits :]).tobytes())
        return b"".join(pieces)

    def unpack(self, blob: bytes) -> Array:
        if len(blob) != self.size:
            raise ValueError("a sum has the wrong length")
        vector, start = np.zeros(self.length, "u8"), 0
        for key, field in self.fields.items():
            count, octets = math.prod(field.shape), np.frombuffer(blob, "u1", _bytes(field), start)
            bits = np.unpackbits(octets, count=count * field.bits).reshape(count, field.bits)
            whole = np.packbits(np.pad(bits, ((0, 0), (64 - field.bits, 0))), axis=1)
            vector[self._spans[key]], start = whole.view(">u8").ravel(), start + len(octets)
        return vector


def _bytes(field: Field) -> int:
    return -(-math.prod(field.shape) * field.bits // 8)
