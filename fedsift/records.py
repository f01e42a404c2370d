"""Typed records that hold arrays, and their one binary form: MessagePack, never pickle."""

from typing import Annotated, Any, Self

import msgpack
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainValidator

Array = NDArray[Any]
Weights = dict[str, Array]

_DTYPES = {"<f2", "<f4", "<f8", "|i1", "|u1", "<i4", "<i8", "|b1"}


def _array(value: Any) -> Array:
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


Finite = Annotated[Array, PlainValidator(_array)]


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
    return {k: v for k, v in value if not _is_blank(v, fields[k].default)}


def _is_blank(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray) and not value and value == default
