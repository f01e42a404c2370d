"""Typed records that hold arrays, and their one binary form: MessagePack, never pickle."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgpack
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainValidator

from fedsift import limits

Array = NDArray[Any]
Weights = dict[str, Array]

_DTYPES = {"<f2", "<f4", "<f8", "|i1", "|u1", "<i4", "<i8", "|b1"}


def _finite_array(value: Any) -> Array:
    if isinstance(value, list):
        try:
            dtype, shape, data = value
            if dtype not in _DTYPES:
                raise ValueError("an array has an unknown element type")
            value = np.frombuffer(data, dtype).reshape(shape)
        except TypeError:
            raise ValueError("an array is malformed") from None
    if not isinstance(value, np.ndarray):
        raise ValueError("an array was expected")
    if not np.isfinite(value).all():
        raise ValueError("an array holds NaN or infinity")
    return value


Finite = Annotated[Array, PlainValidator(_finite_array)]


def misfit(arrays: Any, like: Weights) -> str | None:
    """Why `arrays` lack the names or shapes of `like`, if they do."""
    if not isinstance(arrays, Mapping):
        return f"a dict of arrays by name was expected, not a {type(arrays).__name__}"
    if missing := like.keys() - arrays.keys():
        return f"{min(missing)!r} is missing"
    if unknown := arrays.keys() - like.keys():
        return f"there is no {min(map(str, unknown))!r}"
    for name, array in like.items():
        if np.shape(arrays[name]) != array.shape:
            return f"{name!r} has the shape {np.shape(arrays[name])}, not {array.shape}"
        if np.asarray(arrays[name]).dtype.kind not in "biuf":
            return f"{name!r} is not real numbers"
    return None


def sendable(arrays: Weights) -> Weights:
    """Copies of the arrays that a record can hold. Raises ValueError, saying why, if it cannot."""
    copies = {name: np.array(array) for name, array in arrays.items()}
    for name, array in copies.items():
        if not isinstance(name, str) or not 0 < len(name) <= limits.NAME_LENGTH:
            raise ValueError(f"{name!r} is no name for an array")
        if array.dtype.str not in _DTYPES:
            raise ValueError(f"{name!r} is {array.dtype}. Use floats, int8, int32, int64 or bool")
    return copies


def storable(value: Any) -> Any:
    """`value` as it comes back from disk: lists for tuples, Python's numbers, writable arrays.

    Raises ValueError if it holds anything that cannot be stored.
    """
    match value:
        case np.generic():
            return storable(value.item())
        case None | bool() | float() | str() | bytes():
            return value
        case int() if -(2**63) <= value < 2**64:
            return value
        case np.ndarray() if value.dtype.kind in "biuf":
            return value if value.flags.writeable else value.copy()
        case [str(dtype), [*shape], bytes(data)]:
            return np.frombuffer(data, dtype).reshape(shape).copy()
        case list() | tuple():
            return [storable(item) for item in value]
        case dict() if all(isinstance(key, str | int | np.integer) for key in value):
            return {storable(key): storable(item) for key, item in value.items()}
    raise ValueError(
        f"it holds a {type(value).__name__} that cannot be stored. Use numbers, text and NumPy"
        " arrays, in lists or in dicts whose keys are text or whole numbers"
    )


Memory = Annotated[dict[Any, Any], PlainValidator(storable)]
"""A strategy's own state. It is kept on disk, and is in no message."""


class Record(BaseModel):
    """A value that is checked whenever it is built or unpacked."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def pack(self) -> bytes:
        """The record's bytes. Optional fields that are empty are left out."""
        packed: bytes = msgpack.packb(self, default=_plain)
        return packed

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """The inverse of `pack`. Raises ValueError for anything else."""
        return cls.model_validate(msgpack.unpackb(data))

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked again."""
        return self.model_validate(dict(self) | changes)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, value.tobytes()]
    fields = type(value).model_fields
    return {name: item for name, item in value if not _is_blank(item, fields[name].default)}


def _is_blank(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray) and not value and value == default
