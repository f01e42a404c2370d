"""What requests and replies have in common: a version, and their entries in the ledger."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from fedsift import limits
from fedsift.common.records import Record, Weights

VERSION = 6

Payload = tuple[str, str, int]
"""Purpose, modality and bytes of one item in a message."""
Seals = Annotated[list[Annotated[bytes, Field(max_length=4096)]], Field(max_length=limits.SITES)]
"""Erasures that only the coordinator can read."""


class Content(Record):
    """A whole message."""

    purpose: ClassVar[str] = "control"
    """The ledger's word for the bytes that `payloads` does not list."""

    def payloads(self) -> Iterator[Payload]:
        return iter(())


def nbytes(arrays: Weights) -> int:
    return sum(array.nbytes for array in arrays.values())
