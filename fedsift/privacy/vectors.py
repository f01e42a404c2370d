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
    """One array of a sum, in fixed point."""

    shape: tuple[int, ...]
    bits: int = 48
    """Only the total must fit into these, with its sign. What is added on the way may wrap."""
    step: float | Array = 2.0**-16
    """What one level is worth."""
    bound: float | None = None
    """The greatest length by which one unit of privacy can move the array. Noise needs this."""
    about: str = ""
    """What it holds, for the owner who previews a study."""

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """Its bytes on the wire."""
        return (self.length * self.bits + 7) // 8


class Format:
    """The fields of one sum. Vectors are uint64, of which only each field's own bits count."""

    def __init__(self, fields: Mapping[Key, Field]) -> None:
        self.fields = dict(fields)
        self.size = sum(field.size for field in fields.values())
        self.length = 0
        self._spans = {}
        for key, field in fields.items():
            self._spans[key] = slice(self.length, self.length + field.length)
            self.length += field.length

    def encode(self, arrays: Arrays) -> Array:
        """The vector of these arrays. A field that is not given is zero."""
        levels = np.zeros(self.length, "i8")
        for key, values in arrays.items():
            exact = np.reshape(values, self.fields[key].shape) / self.fields[key].step
            levels[self._spans[key]] = np.rint(exact).clip(-(2.0**62), 2.0**62).ravel()
        return levels.view("u8")

    def decode(self, vector: Array) -> Arrays:
        arrays = {}
        for key, field in self.fields.items():
            unused = 64 - field.bits
            signed = (vector[self._spans[key]] << np.uint64(unused)).view("i8") >> unused
            arrays[key] = signed.reshape(field.shape).astype("f8") * field.step
        return arrays

    def pack(self, vector: Array) -> bytes:
        pieces = []
        for key, field in self.fields.items():
            octets = vector[self._spans[key]].astype(">u8").view("u1").reshape(-1, 8)
            bits = np.unpackbits(octets, axis=1)[:, -field.bits :]
            pieces.append(np.packbits(bits).tobytes())
        return b"".join(pieces)

    def unpack(self, blob: bytes) -> Array:
        if len(blob) != self.size:
            raise ValueError("a sum has the wrong length")
        vector = np.zeros(self.length, "u8")
        start = 0
        for key, field in self.fields.items():
            octets = np.frombuffer(blob, "u1", field.size, start)
            bits = np.unpackbits(octets, count=field.length * field.bits).reshape(-1, field.bits)
            words = np.packbits(np.pad(bits, ((0, 0), (64 - field.bits, 0))), axis=1)
            vector[self._spans[key]] = words.view(">u8").ravel()
            start += field.size
        return vector
