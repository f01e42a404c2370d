"""What requests and replies have in common: a version, and their entries in the ledger."""

from collections.abc import Iterator
from typing import ClassVar

from fedsift.common.records import Record, Weights

VERSION = 6

Payload = tuple[str, str, int]
"""Purpose, modality and bytes of one item in a message."""


class Content(Record):
    """A whole message."""

    purpose: ClassVar[str] = "control"
    """The ledger's word for the bytes that `payloads` does not list."""

    def payloads(self) -> Iterator[Payload]:
        return iter(())


def nbytes(arrays: Weights) -> int:
    return sum(array.nbytes for array in arrays.values())
