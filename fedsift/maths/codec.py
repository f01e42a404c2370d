"""Quantising differences between weights into small blobs whose size is known beforehand.

Both ends know the names and shapes of the arrays, so a blob has no header. Matrices and kernels
are rounded to `bits` per number, in blocks that share one scale. Vectors and scalars (biases,
BatchNorm statistics, counters) are few and sensitive, and always travel as float32.
"""

import math

import numpy as np

from fedsift.common.records import Array, Weights

BLOCK = 256


def encode(difference: Weights, bits: int) -> bytes:
    """Pack the arrays in order of name. Rounding errs by at most `max(|block|) / (2**bits - 2)`."""
    return b"".join(_encode(difference[name], bits) for name in sorted(difference))


def decode(blob: bytes, like: Weights, bits: int) -> Weights:
    """Unpack arrays shaped as in `like`. Raises ValueError unless the blob fits and is finite."""
    if len(blob) != size(like, bits):
        raise ValueError(f"it has {len(blob)} bytes where its shapes need {size(like, bits)}")
    difference = {}
    rest = memoryview(blob)
    for name in sorted(like):
        length = _size(like[name], bits)
        with np.errstate(invalid="ignore", over="ignore"):
            difference[name] = _decode(rest[:length], like[name], bits)
        if not np.isfinite(difference[name]).all():
            raise ValueError("it holds NaN or infinity")
        rest = rest[length:]
    return difference


def size(like: Weights, bits: int) -> int:
    """The length in bytes of the blob for arrays of these shapes."""
    return sum(_size(array, bits) for array in like.values())


def compress(difference: Weights, owed: Weights | None, bits: int) -> tuple[bytes, Weights]:
    """Encode with error feedback: add the earlier residual, `owed`, and return the new one too."""
    corrected = add(difference, owed) if owed else difference
    blob = encode(corrected, bits)
    if bits == 32 or not all(np.isfinite(array).all() for array in corrected.values()):
        return blob, {}
    return blob, subtract(corrected, decode(blob, corrected, bits))


def subtract(new: Weights, old: Weights) -> Weights:
    return {name: np.asarray(np.subtract(new[name], old[name], dtype="f4")) for name in old}


def add(weights: Weights, difference: Weights) -> Weights:
    """The sum, in the types of `weights`: a counter stays an integer, a scalar an array."""
    total = {}
    for name, array in weights.items():
        exact = array + difference[name]
        total[name] = np.asarray(exact if array.dtype.kind == "f" else np.rint(exact), array.dtype)
    return total


def _is_exact(array: Array, bits: int) -> bool:
    return bits == 32 or array.ndim < 2


def _block_count(array: Array) -> int:
    return math.ceil(array.size / BLOCK)


def _max_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _size(array: Array, bits: int) -> int:
    if _is_exact(array, bits):
        return 4 * array.size
    return 4 * _block_count(array) + math.ceil(array.size * bits / 8)


def _encode(array: Array, bits: int) -> bytes:
    """Pack one array: a float32 scale for each block, then a code of `bits` for each number."""
    values = array.astype("<f4").ravel()
    if _is_exact(array, bits):
        return values.tobytes()
    max_level = _max_level(bits)
    blocks = np.pad(values, (0, -values.size % BLOCK)).reshape(-1, BLOCK)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(max_level)
    with np.errstate(invalid="ignore", divide="ignore"):  # a block of zeros, or a diverged one
        levels = np.nan_to_num(blocks / scales).round().clip(-max_level, max_level)
    codes = (levels + max_level).astype("u1").ravel()
    if bits == 4:  # two codes to a byte
        codes = codes[0::2] << 4 | codes[1::2]
    padded = scales.astype("<f4").tobytes() + codes.tobytes()
    return padded[: _size(array, bits)]


def _decode(data: memoryview, like: Array, bits: int) -> Array:
    if _is_exact(like, bits):
        return np.frombuffer(data, "<f4").reshape(like.shape)
    scales = np.frombuffer(data, "<f4", _block_count(like))
    codes = np.frombuffer(data, "u1", offset=scales.nbytes)
    if bits == 4:
        codes = np.stack([codes >> 4, codes & 15], axis=1).ravel()
    levels = codes[: like.size].astype("f4") - _max_level(bits)
    values: Array = levels * np.repeat(scales, BLOCK)[: like.size]
    return values.reshape(like.shape)
